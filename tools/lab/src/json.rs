//! The parts of swapmeet's JSON output that the lab reads. These types are deliberately separate
//! from swapmeet's own, so that renaming a JSON field fails a test.

#![expect(missing_docs, reason = "the fields are the product's interface")]

use serde::Deserialize;

/// The output of `swapmeet status NAME --json`.
#[derive(Debug, Deserialize)]
pub struct Status {
    pub kind: String,
    pub state: State,
    pub reason: Option<String>,
    pub device: String,
    pub worker_pid: u32,
    pub version: Option<String>,
    #[serde(default)]
    pub is_key_file_broken: bool,
    pub size_bytes: u64,
    pub max_bytes: u64,
    pub copies: u64,
    pub held_bytes: u64,
    pub written_bytes: u64,
    pub repair_bytes: u64,
    #[serde(default)]
    pub repaired_bytes: u64,
    #[serde(default)]
    pub resync_bytes: u64,
    #[serde(default)]
    pub is_new: bool,
    pub lost_bytes: u64,
    pub checksum_errors: u64,
    pub queue_allocations: u64,
    pub donors: Vec<DonorStatus>,
    #[serde(default)]
    pub hits: u64,
    #[serde(default)]
    pub misses: u64,
    pub bid: Option<f64>,
    #[serde(default)]
    pub compressed_bytes: u64,
    #[serde(default)]
    pub cleaned_bytes: u64,
    #[serde(default)]
    pub refused_writes: u64,
    pub stripe: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct DonorStatus {
    pub name: String,
    pub transport: String,
    pub why_not_rdma: Option<String>,
    pub held_bytes: u64,
    pub reachable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Healthy,
    Degraded,
    Waiting,
    Failed,
}

/// The output of `swapmeet pool --json`.
#[derive(Debug, Deserialize)]
pub struct PoolStatus {
    pub donors: Vec<PoolDonor>,
    pub volumes: Vec<PoolVolume>,
    #[serde(default)]
    pub totals: Totals,
    pub partial: Option<String>,
}

#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Totals {
    pub lend_bytes: u64,
    pub held_bytes: u64,
    pub free_bytes: u64,
    pub stored_bytes: u64,
    pub can_lose: usize,
}

#[derive(Debug, Deserialize)]
pub struct PoolDonor {
    pub name: String,
    pub address: String,
    pub zone: String,
    pub state: String,
    pub lend_bytes: u64,
    pub held_bytes: u64,
    pub ask: f64,
    pub version: Option<String>,
    #[serde(default)]
    pub keys: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct PoolVolume {
    pub name: String,
    pub kind: String,
    pub state: State,
    pub host: Option<String>,
    pub size_bytes: u64,
    pub copies: u64,
    pub donors: Vec<String>,
    pub tender: Option<String>,
    #[serde(default)]
    pub witnesses: Vec<String>,
    pub layout: Option<String>,
    pub held_bytes: Option<u64>,
    pub stored_bytes: Option<u64>,
    pub owner: Option<String>,
    pub version: Option<String>,
    #[serde(default)]
    pub keys: Vec<String>,
}

impl PoolStatus {
    /// The bytes that all the donors hold together.
    pub fn held_bytes(&self) -> u64 {
        self.donors.iter().map(|donor| donor.held_bytes).sum()
    }

    /// The names of the donors that are up, joined with no separator, as in `"abc"`.
    pub fn up(&self) -> String {
        self.donors.iter().filter(|it| it.state == "up").map(|it| it.name.as_str()).collect()
    }
}

/// The output of `swapmeet status --offload --json`.
#[derive(Debug, Deserialize)]
pub struct Offloading {
    pub paused: Option<String>,
    pub freed_bytes: u64,
    pub held_bytes: u64,
    pub saved_bytes: i64,
    pub cgroups: Vec<OffloadedCgroup>,
}

#[derive(Debug, Deserialize)]
pub struct OffloadedCgroup {
    pub name: String,
    pub state: String,
    pub reason: Option<String>,
    pub resident_bytes: u64,
    pub offloaded_bytes: u64,
    pub stall: f64,
    pub stalled_seconds: f64,
    pub price: Option<f64>,
}
