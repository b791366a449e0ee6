//! A daemon's report on its volume, and the figures that are derived from it.

use serde::{Deserialize, Serialize};
use swapmeet_protocol::{FIRST_RELEASE, Kind, Name};
use swapmeet_volume::Status;

use crate::layouts::LayoutName;

/// What a daemon says about its volume. The field names are part of `swapmeet status --json`.
#[derive(Serialize, Deserialize)]
pub struct Report {
    /// The volume's name on this host.
    pub name: Name,
    /// What the volume is for.
    pub kind: Kind,
    /// The block device, or the NBD export's URI.
    pub device: String,
    /// The process id of the worker.
    pub worker_pid: u32,
    /// The worker's release.
    #[serde(default = "first_release")]
    pub version: Name,
    /// The fingerprint of each key that the daemon has, the one in use first.
    #[serde(default)]
    pub keys: Vec<String>,
    /// True if the daemon cannot read its key file, and goes on with the keys in its memory.
    #[serde(default)]
    pub is_key_file_broken: bool,
    /// How often the queue threads have allocated while serving, which should be never.
    pub queue_allocations: u64,
    /// The volume's health and figures.
    #[serde(flatten)]
    pub status: Status,
}

/// A [`Report`] as it crosses the daemon's socket. The first release cannot parse the kind
/// `scratch`, so a scratch volume is sent as swap with a flag, which that release ignores.
#[derive(Serialize, Deserialize)]
pub struct SentReport {
    #[serde(flatten)]
    report: Report,
    #[serde(default)]
    is_scratch: bool,
}

fn first_release() -> Name {
    Name::lossy(FIRST_RELEASE)
}

impl Report {
    /// The volume's layout. It is derived and not sent, because an older daemon does not name it.
    pub fn layout(&self) -> LayoutName {
        match self.kind {
            Kind::Cache => LayoutName::Cache,
            _ if self.status.packed.is_some() => LayoutName::Packed,
            _ => LayoutName::Mirrored,
        }
    }

    /// The bytes of the pool that the volume takes for each byte that it stores. `None` if it
    /// stores nothing.
    pub fn cost(&self) -> Option<f64> {
        let Status { held_bytes, written_bytes, .. } = self.status;
        (written_bytes > 0).then(|| held_bytes as f64 / written_bytes as f64)
    }
}

impl From<Report> for SentReport {
    fn from(report: Report) -> Self {
        let is_scratch = report.kind == Kind::Scratch;
        let kind = if is_scratch { Kind::Swap } else { report.kind };
        Self { report: Report { kind, ..report }, is_scratch }
    }
}

impl From<SentReport> for Report {
    fn from(SentReport { report, is_scratch }: SentReport) -> Self {
        Self { kind: if is_scratch { Kind::Scratch } else { report.kind }, ..report }
    }
}
