//! One queue's *links*, which are its connections to donors, and the transfers on them.
//!
//! A link is *late* while it has transfers in flight and has finished none for much longer than is
//! usual for it. Reads then go around its donor, long before the connection's own deadline.
//!
//! Invariants:
//!
//! - The store counts this queue as down for a donor exactly while the link is not up.
//! - The store's epoch for this queue is no later than that of any transfer in flight, so that no
//!   donor is told to free a slab which a transfer may still touch (G7).

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::time::{Duration, Instant};

use swapmeet_queue::{Action, DonorIndex};
use swapmeet_transport::{Tag, Transfer};

use crate::store::Store;

/// The least and the most time without a finished transfer after which a link is late.
const MIN_PATIENCE: Duration = Duration::from_millis(20);
const MAX_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Links {
    store: Arc<Store>,
    queue: usize,
    /// By donor index.
    links: Box<[Link]>,
    /// By tag: the transfer in flight, if there is one.
    flights: Box<[Option<Flight>]>,
    /// The donors that have finished a transfer since the last turn.
    progressed: Vec<DonorIndex>,
    /// The time and the store's epoch at the start of this turn.
    now: Instant,
    epoch: u64,
}

#[derive(Clone, Copy)]
struct Link {
    is_up: bool,
    in_flight: usize,
    /// When the link last finished a transfer, or got one while it was idle.
    waiting_since: Instant,
    /// A moving average of how long the link takes to finish its next transfer.
    usual_wait: Duration,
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
        let down =
            Link { is_up: false, in_flight: 0, waiting_since: now, usual_wait: Duration::ZERO };
        Self {
            store,
            queue: number.into(),
            links: vec![down; donors].into(),
            flights: vec![None; tags.into()].into(),
            progressed: Vec::with_capacity(donors),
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
        for donor in self.progressed.drain(..) {
            let link = &mut self.links[donor.0];
            // One long silence counts only up to the patience, so that the next is noticed as soon.
            let wait = now.saturating_duration_since(link.waiting_since).min(link.patience());
            (link.usual_wait, link.waiting_since) = ((7 * link.usual_wait + wait) / 8, now);
        }
    }

    pub(crate) fn is_up(&self, donor: DonorIndex) -> bool {
        self.links[donor.0].is_up
    }

    /// True if the link to `donor` is up, and not late.
    pub(crate) fn is_prompt(&self, donor: DonorIndex) -> bool {
        let link = &self.links[donor.0];
        link.is_up && (link.in_flight == 0 || self.now < link.waiting_since + link.patience())
    }

    pub(crate) fn in_flight(&self, donor: DonorIndex) -> usize {
        self.links[donor.0].in_flight
    }

    /// Starts `transfer` on the link to `donor`, which must be up.
    pub(crate) fn start(
        &mut self,
        donor: DonorIndex,
        transfer: Transfer,
        act: &mut dyn FnMut(Action),
    ) {
        let link = &mut self.links[donor.0];
        if link.in_flight == 0 {
            link.waiting_since = self.now;
        }
        link.in_flight += 1;
        self.flights[usize::from(transfer.tag)] = Some(Flight { donor, epoch: self.epoch });
        act(Action::Start(donor, transfer));
    }

    pub(crate) fn transfer_done(&mut self, tag: Tag, donor: DonorIndex) {
        self.flights[usize::from(tag)] = None;
        self.links[donor.0].in_flight -= 1;
        if !self.progressed.contains(&donor) {
            self.progressed.push(donor);
        }
    }

    pub(crate) fn set_up(&mut self, donor: DonorIndex, is_up: bool) {
        let queues_down = &self.store.queues_down[donor.0];
        match (std::mem::replace(&mut self.links[donor.0].is_up, is_up), is_up) {
            (false, true) => _ = queues_down.fetch_sub(1, AcqRel),
            (true, false) => _ = queues_down.fetch_add(1, AcqRel),
            _ => {}
        }
    }

    /// Ends the transfers on the halted link to `donor`, and reports each one's tag to `failed`.
    pub(crate) fn halted(&mut self, donor: DonorIndex, mut failed: impl FnMut(Tag)) {
        self.links[donor.0].in_flight = 0;
        for (tag, flight) in (0..).zip(&mut self.flights) {
            if flight.take_if(|it| it.donor == donor).is_some() {
                failed(tag);
            }
        }
    }
}

impl Link {
    fn patience(&self) -> Duration {
        (8 * self.usual_wait).clamp(MIN_PATIENCE, MAX_PATIENCE)
    }
}
