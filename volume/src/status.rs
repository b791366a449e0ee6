//! What a volume reports about itself. These are plain data, which each layout fills in.

use serde::{Deserialize, Serialize};
use swapmeet_protocol::{Name, State};
use swapmeet_queue::Traffic;

/// A volume's health and figures, as its worker reports them. The field names are part of `swapmeet
/// status --json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The state of the volume's worst slab.
    pub state: State,
    /// Why the volume is not healthy. `None` if it is.
    pub reason: Option<String>,
    /// The size that the volume offers now.
    pub size_bytes: u64,
    /// The size that the volume could grow to.
    pub max_bytes: u64,
    /// How many copies each slab should have.
    pub copies: u8,
    /// The memory that donors hold for the volume, counting every copy.
    pub held_bytes: u64,
    /// How much has been written and not discarded. For a cache, how much is cached.
    pub written_bytes: u64,
    /// How many bytes repair has yet to copy into the copies that are missing or being rebuilt.
    pub repair_bytes: u64,
    /// How many bytes repair has copied since the current worker started. A packed volume counts
    /// those as cleaned instead.
    #[serde(default)]
    pub repaired_bytes: u64,
    /// How much of the volume has yet to be searched for copies that differ, as after a crash.
    #[serde(default)]
    pub resync_bytes: u64,
    /// True if the named volume had never been attached before, and so began empty.
    #[serde(default)]
    pub is_new: bool,
    /// How much was lost with its last copy, and has not been written or discarded since.
    pub lost_bytes: u64,
    /// How often a copy of a page has failed its checksum.
    pub checksum_errors: u64,
    /// The reads that the current worker has served since it started.
    pub reads: Traffic,
    /// The writes that the current worker has served since it started.
    pub writes: Traffic,
    /// The donors that the volume uses.
    pub donors: Vec<DonorStatus>,
    /// What a GiB of the pool is worth on the volume's donors, in seconds of stall per second.
    /// `None` for a cache, and until a donor has said.
    #[serde(default)]
    pub pool_price: Option<f64>,
    /// The figures that only a cache has. `None` for swap and named volumes.
    #[serde(flatten)]
    pub cache: Option<CacheStatus>,
    /// The figures that only a packed volume has.
    #[serde(flatten)]
    pub packed: Option<PackedStatus>,
}

/// The part of a [`Status`] that only a packed volume has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PackedStatus {
    /// The size of the stored pages once they are compressed and sealed.
    pub compressed_bytes: u64,
    /// The strips of data and of parity in most of the volume's stripes, as in `4+1`.
    pub stripe: String,
    /// The bytes of the pool that each further byte takes in the long run, if it compresses as the
    /// stored ones do. The present cost may be far higher, because `--size` is held from the start.
    #[serde(default)]
    pub marginal_cost: f64,
    /// How many writes have failed because the pool had no room, since this worker started.
    pub refused_writes: u64,
    /// True while the volume needs to grow and the pool has no room for that.
    #[serde(default)]
    pub pool_is_full: bool,
    /// How much the cleaner has written again, after compression, since this worker started.
    pub cleaned_bytes: u64,
}

/// The part of a [`Status`] that only a cache has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CacheStatus {
    /// Pages that were read from donors.
    pub hits: u64,
    /// Pages that were read from the origin, the file or device behind the cache.
    pub misses: u64,
    /// The cache's bid for more memory: the seconds of stall per second that one more GiB would
    /// save.
    pub bid: f64,
    /// The stall that the cache assumes one miss to cause. Its bids scale with this.
    pub miss_cost_seconds: f64,
}

/// One donor, as a volume sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DonorStatus {
    /// The donor's name.
    pub name: Name,
    /// The transport to the donor: `none` until a queue has connected, `tcp` if any queue uses TCP,
    /// and otherwise `rdma`.
    pub transport: String,
    /// Why `transport` is not `rdma`. `None` if it is.
    pub why_not_rdma: Option<String>,
    /// The memory that the donor holds for this volume.
    pub held_bytes: u64,
    /// True if every queue has a connection to the donor.
    pub reachable: bool,
}
