//! One queue's *links*, which are its connections to donors, and the transfers on them.
//!
//! Reads go around a donor that is late (see [`Pace`]).
//!
//! Invariants:
//!
//! - The store counts this queue as down for a donor exactly while the link is not up.
//! - The store's epoch for this queue is no later than that of any transfer in flight, so that no
//!   donor is told to free a slab which a transfer may still touch (G7).

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::time::Instant;

use swapmeet_queue::{Action, DonorIndex, Pace};
use swapmeet_transport::{Tag, Transfer};

use crate::store::Store;

pub(crate) struct Links {
    store: Arc<Store>,
    queue: usize,
    /// By donor index: whether the link is up.
    is_up: Box<[bool]>,
    pace: Pace,
    /// By tag: the transfer in flight, if there is one.
    flights: Box<[Option<Flight>]>,
    /// The time and the store's epoch at the start of this turn.
    now: Instant,
    epoch: u64,
}

#[derive(Clone, Copy)]
struct Flight {
    donor: DonorIndex,
    epoch: u64,
}

impl Links {
    /// The links of the queue with this `number`, which has up to `tags` transfers at once.
    pub(crate) fn new(store: Arc<Store>, number: u16, tags: Tag, now: Instant) -> Self {
        let donors = store.queues_down.len();
        Self {
            store,
            queue: number.into(),
            is_up: vec![false; donors].into(),
            pace: Pace::new(donors),
            flights: vec![None; tags.into()].into(),
            now,
            epoch: 0,
        }
    }

    /// Starts a turn. Call it before anything is looked up in the log.
    pub(crate) fn begin_turn(&mut self, now: Instant) {
        (self.now, self.epoch) = (now, self.store.epoch());
        let caught_up = &self.store.caught_up[self.queue];
        if caught_up.load(Relaxed) < self.epoch {
            let oldest = self.flights.iter().flatten().map(|flight| flight.epoch).min();
            caught_up.store(oldest.unwrap_or(self.epoch), Release);
        }
        self.pace.begin_turn(now);
    }

    pub(crate) fn is_up(&self, donor: DonorIndex) -> bool {
        self.is_up[donor.0]
    }

    /// True if the link to `donor` is up, and not late.
    pub(crate) fn is_prompt(&self, donor: DonorIndex) -> bool {
        self.is_up(donor) && !self.pace.is_late(donor, self.now)
    }

    pub(crate) fn in_flight(&self, donor: DonorIndex) -> usize {
        self.pace.in_flight(donor)
    }

    /// Starts `transfer` on the link to `donor`, which must be up.
    pub(crate) fn start(
        &mut self,
        donor: DonorIndex,
        transfer: Transfer,
        act: &mut dyn FnMut(Action),
    ) {
        self.pace.started(donor, self.now);
        self.flights[usize::from(transfer.tag)] = Some(Flight { donor, epoch: self.epoch });
        act(Action::Start(donor, transfer));
    }

    pub(crate) fn transfer_done(&mut self, tag: Tag, donor: DonorIndex) {
        self.flights[usize::from(tag)] = None;
        self.pace.finished(donor);
    }

    pub(crate) fn set_up(&mut self, donor: DonorIndex, is_up: bool) {
        let queues_down = &self.store.queues_down[donor.0];
        match (std::mem::replace(&mut self.is_up[donor.0], is_up), is_up) {
            (false, true) => _ = queues_down.fetch_sub(1, AcqRel),
            (true, false) => _ = queues_down.fetch_add(1, AcqRel),
            _ => {}
        }
    }

    /// Ends the transfers on the halted link to `donor`, and reports each one's tag to `failed`.
    pub(crate) fn halted(&mut self, donor: DonorIndex, mut failed: impl FnMut(Tag)) {
        self.pace.halted(donor);
        for (tag, flight) in (0..).zip(&mut self.flights) {
            if flight.take_if(|it| it.donor == donor).is_some() {
                failed(tag);
            }
        }
    }
}
