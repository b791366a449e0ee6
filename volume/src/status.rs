//! What a volume reports about itself. These are plain data, which each layout fills in.

use std::fmt;

use serde::{Deserialize, Serialize};
use swapmeet_protocol::Name;
use swapmeet_queue::Traffic;

/// How a volume is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The state of its worst slab.
    pub state: State,
    /// Why it is not healthy.
    pub reason: Option<String>,
    /// What it offers.
    pub size_bytes: u64,
    /// What it could grow to.
    pub max_bytes: u64,
    /// How many copies it should have.
    pub copies: u8,
    /// What donors hold for it, counting every copy.
    pub held_bytes: u64,
    /// What has been written and not discarded, or what a cache has in it.
    pub written_bytes: u64,
    /// What is left to copy.
    pub repair_bytes: u64,
    /// What was lost with its last copy, and has not been written or discarded since.
    pub lost_bytes: u64,
    /// How often a copy of a page has failed its checksum.
    pub checksum_errors: u64,
    /// Since its worker started.
    pub reads: Traffic,
    /// Likewise.
    pub writes: Traffic,
    /// The donors that it uses.
    pub donors: Vec<DonorStatus>,
    /// What only a cache has.
    #[serde(flatten)]
    pub cache: Option<CacheStatus>,
}

/// How a cache is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CacheStatus {
    /// Pages that were read from donors.
    pub hits: u64,
    /// Pages that were read from the origin.
    pub misses: u64,
    /// What it would pay for more, in seconds of stall per second and GiB.
    pub bid: f64,
    /// The stall that it takes a miss to cause.
    pub miss_cost_seconds: f64,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Every slab has all its copies, and could go on with any one of them.
    Healthy,
    /// Some slab has fewer.
    Degraded,
    /// Some slab has no reachable copy, or no witness to a change, and its I/O waits.
    Waiting,
    /// Some data is lost, or this host has lost the volume.
    Failed,
}

/// One donor, as a volume sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DonorStatus {
    /// Its name.
    pub name: Name,
    /// How it is reached: `tcp` if any queue uses that, `none` until one has connected, and else `rdma`.
    pub transport: String,
    /// Why that is not `rdma`.
    pub why_not_rdma: Option<String>,
    /// What it holds for this volume.
    pub held_bytes: u64,
    /// Whether every queue has a connection to it.
    pub reachable: bool,
}

impl State {
    /// Of a slab that should have so many `copies`. Of its `current` ones, the `usable` are in reach,
    /// and of those the `confirmed` are on donors that the volume could go on with alone.
    pub fn of_slab([current, usable, confirmed]: [u64; 3], copies: u8) -> Self {
        match usable {
            _ if current == 0 => Self::Failed,
            0 => Self::Waiting,
            _ if confirmed < copies.into() => Self::Degraded,
            _ => Self::Healthy,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Healthy => "healthy",
            Self::Degraded => "degraded",
            Self::Waiting => "waiting",
            Self::Failed => "failed",
        })
    }
}
