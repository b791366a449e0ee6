//! A volume's health, worked out from its map and its donors' reach.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use swapmeet_protocol::{Bytes, Name};

use crate::geometry::to_bytes;
use crate::map::Map;

/// How a volume is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The state of its worst slab.
    pub state: State,
    /// Why it is not healthy.
    pub reason: Option<String>,
    /// What it offers.
    pub size_bytes: u64,
    /// How many copies it should have.
    pub copies: u8,
    /// What donors hold for it, counting every copy.
    pub held_bytes: u64,
    /// What has been written and not discarded.
    pub written_bytes: u64,
    /// What would have to be copied to make every copy current.
    pub repair_bytes: u64,
    /// How often a copy of a page has failed its checksum.
    pub checksum_errors: u64,
    /// The donors that it uses.
    pub donors: Vec<DonorStatus>,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Every slab has all its copies.
    Healthy,
    /// Some slab has fewer.
    Degraded,
    /// Some slab has no reachable copy, and its I/O waits.
    Waiting,
    /// Some data is lost.
    Failed,
}

/// One donor, as a volume sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DonorStatus {
    /// Its name.
    pub name: Name,
    /// How it is reached: `tcp` if any queue uses that, and else `rdma`.
    pub transport: String,
    /// Why that is `tcp`.
    pub why_not_rdma: Option<String>,
    /// What it holds for this volume.
    pub held_bytes: u64,
    /// Whether every queue has a connection to it.
    pub reachable: bool,
}

impl Status {
    pub(crate) fn new(map: &Map, donors: Vec<DonorStatus>) -> Self {
        let copies = map.geometry.copies();
        let (mut state, mut written_bytes, mut repair_bytes, mut lost_bytes) =
            (State::Healthy, 0, 0, 0);
        for slab in &map.slabs {
            let (current, written) = (slab.current(), to_bytes(slab.written_pages()));
            let usable = current & slab.copies_on(|donor| donors[donor.0].reachable);
            state = state.max(State::of_slab(current.len(), usable.len(), copies));
            written_bytes += written;
            if current.is_empty() {
                lost_bytes += written;
            } else {
                repair_bytes += written * (u64::from(copies) - current.len());
            }
        }
        Self {
            state,
            reason: reason(state, lost_bytes, &donors),
            size_bytes: map.geometry.bytes(),
            copies,
            held_bytes: donors.iter().map(|donor| donor.held_bytes).sum(),
            written_bytes,
            repair_bytes,
            checksum_errors: map.checksum_errors.load(Relaxed),
            donors,
        }
    }
}

fn reason(state: State, lost_bytes: u64, donors: &[DonorStatus]) -> Option<String> {
    let away: Vec<_> =
        donors.iter().filter(|it| !it.reachable).map(|it| it.name.as_str()).collect();
    Some(match state {
        State::Healthy => return None,
        State::Failed => format!("some slabs have no copy left, and {} is lost", Bytes(lost_bytes)),
        _ if away.is_empty() => "some copies missed writes and are stale".to_owned(),
        _ => format!("cannot reach {}", away.join(", ")),
    })
}

impl State {
    /// Of a slab with so many `current` copies, of which so many are `usable`.
    pub(crate) fn of_slab(current: u64, usable: u64, copies: u8) -> Self {
        match usable {
            _ if current == 0 => Self::Failed,
            0 => Self::Waiting,
            usable if usable < copies.into() => Self::Degraded,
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
