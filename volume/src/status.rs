//! What a volume reports of itself, and logs as it changes.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use swapmeet_protocol::{Identity, Name};
use swapmeet_queue::{DonorIndex, Traffic};
use tokio::time::sleep;

use crate::clock::now;
use crate::controller::MirrorController;
use crate::driver::{ControllerHandle, Driver};
use crate::health::Health;
use crate::map::CopySet;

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

impl Status {
    pub(crate) fn of(driver: &Driver<MirrorController>) -> Self {
        let controller = driver.controller().borrow();
        let (map, mut held_bytes) = (&*controller.map, vec![0; controller.map.seats()]);
        for (number, slab) in map.slabs().enumerate() {
            for (_, copy) in slab.copies().each(CopySet::ALL) {
                held_bytes[copy.donor.0] += map.geometry.bytes_of(number);
            }
        }
        let describe = |(seat, donor, _): (DonorIndex, &Identity, _)| {
            driver.donor_status(
                seat,
                &donor.name,
                held_bytes[seat.0],
                map.reachability(seat).is_whole(),
            )
        };
        let donors = Vec::from_iter(
            controller.donors().filter(|&(_, _, is_listed)| is_listed).map(describe),
        );
        let Health { state, reason, size_bytes, written_bytes, repair_bytes, lost_bytes, .. } =
            Health::of(&controller, now());
        let [reads, writes] = driver.traffic();
        Self {
            state,
            reason,
            size_bytes,
            max_bytes: map.geometry.bytes(),
            copies: map.geometry.copies(),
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

/// Queues cannot log, so this says what has happened to them.
pub(crate) async fn log_changes(handle: ControllerHandle<MirrorController>) {
    let (mut last, mut last_waiting, mut last_errors) = ((State::Healthy, false), String::new(), 0);
    loop {
        sleep(LOG_INTERVAL).await;
        let controller = handle.borrow();
        let Health { state, reason, .. } = Health::of(&controller, now());
        let lacks_room = state == State::Degraded && controller.shortfall_bytes() > 0;
        match reason {
            _ if (state, lacks_room) == last => {}
            Some(reason) => log::warn!("the volume is {state}: {reason}"),
            None => log::info!("the volume is {state}"),
        }
        let waiting = Vec::from_iter(controller.waiting_donors().map(Name::as_str)).join(", ");
        if waiting != last_waiting && !waiting.is_empty() {
            log::warn!("donor {waiting} wants its memory back, but no other has room");
        }
        let errors = controller.map.checksum_errors();
        if errors > last_errors {
            log::warn!("{errors} copies of pages have failed their checksums so far");
        }
        (last, last_waiting, last_errors) = ((state, lacks_room), waiting, errors);
    }
}

impl State {
    /// Of a slab that should have so many `copies`. Of its `current` ones, the `usable` are in reach,
    /// and of those the `confirmed` are on donors that the volume could go on with alone.
    pub(crate) fn of_slab([current, usable, confirmed]: [u64; 3], copies: u8) -> Self {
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
