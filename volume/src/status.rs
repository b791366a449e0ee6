//! A volume's health, worked out from its map and its donors' reach.

use std::fmt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use swapmeet_protocol::{Bytes, Name};
use tokio::time::sleep;

use crate::Traffic;
use crate::control::Shared;
use crate::geometry::to_bytes;
use crate::map::{CopySet, DonorIndex, Map, Tenure};
use crate::steward::{Obstacle, Steward};

const LOG_INTERVAL: Duration = Duration::from_secs(1);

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
    /// What was written to slabs that have no copy left.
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
    /// Every slab has all its copies.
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
    pub(crate) fn of(shared: &Shared<Steward>) -> Self {
        let steward = shared.steward.borrow();
        let (map, mut held_bytes) = (&*steward.map, vec![0; steward.map.seats()]);
        for (number, slab) in map.slabs().enumerate() {
            for (_, copy) in slab.copies().each(CopySet::ALL) {
                held_bytes[copy.donor.0] += map.geometry.bytes_of(number);
            }
        }
        let describe = |(seat, donor, _): (DonorIndex, _, _)| {
            shared.describe(seat, donor, held_bytes[seat.0], map.reach(seat).is_whole())
        };
        let donors =
            steward.donors().filter(|&(_, _, is_listed)| is_listed).map(describe).collect();
        Self::new(
            map,
            donors,
            shared.traffic(),
            steward.shortfall_bytes(),
            steward.obstacle(Instant::now()),
        )
    }

    /// No donor has room for `shortfall_bytes` of it.
    fn new(
        map: &Map,
        donors: Vec<DonorStatus>,
        [reads, writes]: [Traffic; 2],
        shortfall_bytes: u64,
        obstacle: Option<Obstacle>,
    ) -> Self {
        let copies = map.geometry.copies();
        let (mut state, mut written_bytes, mut repair_bytes, mut lost_bytes) =
            (State::Healthy, 0, 0, 0);
        let (mut is_held_up, mut size_bytes) = (false, 0);
        for (number, slab) in
            map.slabs().enumerate().filter(|it| it.1.copies().tenure == Tenure::Offered)
        {
            size_bytes += map.geometry.bytes_of(number);
            let (held, written) = (slab.copies(), to_bytes(slab.written_pages()));
            let usable = map.usable(&held).len();
            state = state.max(State::of_slab(held.current.len(), usable, copies));
            written_bytes += written;
            if held.current.is_empty() {
                lost_bytes += written;
            } else {
                is_held_up |= map.awaits_record(slab, &held);
                repair_bytes +=
                    written * u64::from(copies).saturating_sub(usable).max(held.rebuilding.len());
            }
        }
        let (state, reason) = match obstacle {
            Some(it @ Obstacle::Deposed(_)) => (State::Failed, Some(it.to_string())),
            Some(it) if is_held_up && state < State::Waiting => {
                (State::Waiting, Some(it.to_string()))
            }
            _ => (state, reason(state, lost_bytes, shortfall_bytes, &donors)),
        };
        Self {
            state,
            reason,
            size_bytes,
            max_bytes: map.geometry.bytes(),
            copies,
            held_bytes: donors.iter().map(|donor| donor.held_bytes).sum(),
            written_bytes,
            repair_bytes,
            lost_bytes,
            checksum_errors: map.checksum_errors(),
            reads,
            writes,
            donors,
            cache: None,
        }
    }
}

fn reason(
    state: State,
    lost_bytes: u64,
    shortfall_bytes: u64,
    donors: &[DonorStatus],
) -> Option<String> {
    let away =
        donors.iter().filter(|it| !it.reachable && it.held_bytes > 0).map(|it| it.name.as_str());
    let away = Vec::from_iter(away).join(", ");
    let cause = if away.is_empty() {
        "some slabs lack a copy".into()
    } else {
        format!("cannot reach {away}")
    };
    Some(match state {
        State::Healthy => return None,
        State::Failed => format!("some slabs have no copy left, and {} is lost", Bytes(lost_bytes)),
        State::Waiting => cause,
        _ if shortfall_bytes > 0 => {
            format!("{cause}, and the pool lacks {} for repair", Bytes(shortfall_bytes))
        }
        _ => format!("{cause}, and repair is under way"),
    })
}

/// Queues cannot log, so this says what has happened to them.
pub(crate) async fn log_changes(shared: Rc<Shared<Steward>>) {
    let (mut last, mut last_errors) = ((State::Healthy, false), 0);
    loop {
        sleep(LOG_INTERVAL).await;
        let Status { state, reason, checksum_errors, .. } = Status::of(&shared);
        let is_short = shared.steward.borrow().shortfall_bytes() > 0;
        match reason {
            _ if (state, is_short) == last => {}
            Some(reason) => log::warn!("the volume is {state}: {reason}"),
            None if is_short => log::warn!("a donor wants its memory back, but no other has room"),
            None => log::info!("the volume is {state}"),
        }
        if checksum_errors > last_errors {
            log::warn!("{checksum_errors} copies of pages have failed their checksums so far");
        }
        (last, last_errors) = ((state, is_short), checksum_errors);
    }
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
