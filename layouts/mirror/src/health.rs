//! Works out a mirrored volume's state, and the reason for it.
//!
//! `healthy` promises that all but one of a slab's donors could die now and I/O would go on (G3 in
//! `docs/guarantees.md`). So a copy counts only if it is current and every queue is connected to
//! its donor. For a named volume the donor must also be *confirmed*: able to take the next record
//! by itself, as an acting donor. Otherwise no write could be acknowledged once the others had
//! died.

use std::collections::BTreeSet;
use std::time::Instant;

use swapmeet_protocol::Bytes;
use swapmeet_queue::{DonorIndex, to_bytes};
use swapmeet_volume::{RecordBlocker, State};

use crate::controller::MirrorController;
use crate::map::{CopySet, Provisioning, Tracking};

/// The health of a mirrored volume, summed up over its slabs.
#[derive(Debug)]
pub struct Health {
    /// The state of the volume's worst slab, or a worse one if pages are lost or records are
    /// blocked.
    pub state: State,
    /// True if some I/O waits for donors. `state` does not show that if it is `Failed`.
    pub(crate) is_waiting: bool,
    pub(crate) reason: Option<String>,
    pub(crate) size_bytes: u64,
    pub(crate) written_bytes: u64,
    pub(crate) repair_bytes: u64,
    pub(crate) lost_bytes: u64,
}

/// What keeps a volume from being healthy.
#[derive(Default)]
struct Causes {
    /// Donors that have a copy, and that some queue has no connection to.
    unreachable: BTreeSet<DonorIndex>,
    /// Donors that have a usable copy, but that are not *confirmed*: if the other donors died, no
    /// new record could become active on one of these alone.
    unconfirmed: BTreeSet<DonorIndex>,
    lacks_a_copy: bool,
    has_a_slab_without_copies: bool,
    /// True if writes to some slab wait for a record to become active (stored by every acting
    /// donor).
    awaits_record: bool,
}

impl Health {
    /// Works out the volume's health from every slab that is in use, which leaves out the areas
    /// that growing swap has not turned on.
    pub fn of(controller: &MirrorController, now: Instant) -> Self {
        let (map, mut causes) = (&**controller.map(), Causes::default());
        let wanted = map.geometry.copies();
        let mut health = Self {
            state: if controller.records().has_lost_pages() {
                State::Failed
            } else {
                State::Healthy
            },
            is_waiting: false,
            reason: None,
            size_bytes: 0,
            written_bytes: 0,
            repair_bytes: 0,
            lost_bytes: 0,
        };
        for (number, slab) in map.slabs().enumerate() {
            let copies = slab.copies();
            if copies.provisioning != Provisioning::Offered {
                continue;
            }
            let (usable, written_bytes) = (map.usable(&copies), to_bytes(slab.written_pages()));
            let confirmed = usable
                & copies
                    .on(|donor| controller.records().is_confirmed(donor, controller.donors(), now));
            let state =
                State::of_slab([copies.current, usable, confirmed].map(CopySet::len), wanted);
            health.state = health.state.max(state);
            health.is_waiting |= state == State::Waiting;
            health.size_bytes += map.geometry.bytes_of(number);
            health.written_bytes += written_bytes;
            if copies.current.is_empty() {
                health.lost_bytes += written_bytes;
                causes.has_a_slab_without_copies = true;
                continue;
            }
            let missing = u64::from(wanted).saturating_sub(usable.len());
            health.lost_bytes += to_bytes(map.checksums.lost_pages(number));
            let mut to_fill = missing.max(copies.rebuilding.len());
            if to_fill > 0 && matches!(copies.tracking, Tracking::Stale(_) | Tracking::CatchingUp) {
                health.repair_bytes += to_bytes(map.missed.count(map.geometry.pages_of(number)));
                to_fill -= 1;
            }
            health.repair_bytes += written_bytes * to_fill;

            let donors = |set| copies.each(set).map(|(_, copy)| copy.donor);
            let holders = copies.each_held().map(|(_, copy)| copy.donor);
            causes
                .unreachable
                .extend(holders.filter(|&it| !map.reachability(it).is_fully_connected()));
            causes.unconfirmed.extend(donors(usable - confirmed));
            causes.lacks_a_copy |= missing > 0;
            causes.awaits_record |= map.awaits_record(slab, &copies);
        }
        let record_blocker = controller.record_blocker(now).filter(|it| {
            causes.awaits_record
                || matches!(it, RecordBlocker::Superseded(_) | RecordBlocker::Displaced)
        });
        (health.state, health.reason) = match &record_blocker {
            Some(it @ RecordBlocker::Superseded(_)) => (State::Failed, Some(it.to_string())),
            Some(it @ RecordBlocker::Displaced) => {
                (health.state.max(State::Waiting), Some(it.to_string()))
            }
            Some(it) if health.state < State::Waiting => (State::Waiting, Some(it.to_string())),
            Some(it) if health.state == State::Failed && !health.is_waiting => (
                State::Failed,
                health
                    .explain(&causes, controller, now)
                    .map(|loss| format!("{loss}. Writes wait too: {it}")),
            ),
            _ => (health.state, health.explain(&causes, controller, now)),
        };
        health.is_waiting = match record_blocker {
            // The volume was taken over or deleted, so all I/O fails at once and none waits.
            Some(RecordBlocker::Superseded(_)) => false,
            Some(RecordBlocker::Silent(_) | RecordBlocker::Displaced) => true,
            Some(RecordBlocker::Orphaned) | None => {
                health.is_waiting || health.state == State::Waiting
            }
        };
        health
    }

    /// The reason for the state, in words for the user. `None` if the volume is healthy.
    fn explain(
        &self,
        causes: &Causes,
        controller: &MirrorController,
        now: Instant,
    ) -> Option<String> {
        let names =
            |donors: &BTreeSet<DonorIndex>| controller.donors().names(donors.iter().copied());
        let cause = match causes.unreachable.is_empty() {
            true => "some slabs lack a copy".to_owned(),
            false => format!("cannot reach {}", names(&causes.unreachable)),
        };
        let (lost, shortfall) =
            (Bytes(self.lost_bytes), Bytes(controller.planner().shortfall_bytes()));
        let waiting =
            if self.is_waiting { format!(". Other I/O waits: {cause}") } else { String::new() };
        Some(match self.state {
            State::Healthy => return None,
            State::Failed if controller.must_start_again(now) => format!(
                "no slab has a copy left, and {lost} is lost. It gets new ones once a donor has room, \
                 and every donor of the pool answers or is forgotten"
            ),
            State::Failed if causes.has_a_slab_without_copies => {
                format!("some slabs have no copy left, and {lost} is lost{waiting}")
            }
            State::Failed => {
                format!(
                    "{lost} is lost, and reading it fails until it is written or discarded{waiting}"
                )
            }
            State::Waiting => cause,
            State::Degraded if !causes.lacks_a_copy => format!(
                "every copy is there, but {} has yet to confirm the volume's record",
                names(&causes.unconfirmed)
            ),
            State::Degraded if shortfall.0 > 0 => {
                format!("{cause}, and the pool lacks {shortfall} for repair")
            }
            State::Degraded => format!("{cause}, and repair is under way"),
        })
    }
}
