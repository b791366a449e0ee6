//! Tells which of a queue's donors are *late*, so that reads can go around them.
//!
//! A donor is late while it has transfers in flight and has finished none for much longer than is
//! usual for it. That is long before the connection's own deadline. Lateness is only a hint: it
//! breaks no connection and makes no copy stale, so a false alarm costs one more read.

use std::time::{Duration, Instant};

use crate::api::DonorIndex;

/// The least and the most time without a finished transfer after which a donor is late.
const MIN_PATIENCE: Duration = Duration::from_millis(20);
const MAX_PATIENCE: Duration = Duration::from_secs(1);

/// How many transfers one queue has in flight with each donor, and how fast those finish.
pub struct Pace {
    /// By donor index.
    donors: Box<[Donor]>,
    /// The donors that have finished a transfer since the last turn.
    progressed: Vec<DonorIndex>,
}

#[derive(Clone, Copy, Default)]
struct Donor {
    in_flight: usize,
    /// When the donor last finished a transfer, or got one while it had none.
    waiting_since: Option<Instant>,
    /// A moving average of how long the donor takes to finish its next transfer.
    usual_wait: Duration,
}

impl Pace {
    /// Starts with no transfer in flight with any of the `donors`.
    pub fn new(donors: usize) -> Self {
        let progressed = Vec::with_capacity(donors);
        Self { donors: vec![Donor::default(); donors].into(), progressed }
    }

    /// Dates the transfers that have finished since the last turn. Call it first in each turn.
    pub fn begin_turn(&mut self, now: Instant) {
        for donor in self.progressed.drain(..) {
            let donor = &mut self.donors[donor.0];
            let since = donor.waiting_since.replace(now).unwrap_or(now);
            // One long silence counts only up to the patience, so that the next is noticed as soon.
            let wait = now.saturating_duration_since(since).min(donor.patience());
            donor.usual_wait = (7 * donor.usual_wait + wait) / 8;
        }
    }

    /// Counts a transfer that starts with `donor`.
    pub fn started(&mut self, donor: DonorIndex, now: Instant) {
        let donor = &mut self.donors[donor.0];
        if donor.in_flight == 0 {
            donor.waiting_since = Some(now);
        }
        donor.in_flight += 1;
    }

    /// Counts a transfer that `donor` has finished.
    pub fn finished(&mut self, donor: DonorIndex) {
        self.donors[donor.0].in_flight -= 1;
        if !self.progressed.contains(&donor) {
            self.progressed.push(donor);
        }
    }

    /// Forgets the transfers with `donor`, whose connection has been halted.
    pub fn halted(&mut self, donor: DonorIndex) {
        self.donors[donor.0].in_flight = 0;
    }

    /// How many transfers are in flight with `donor`.
    pub fn in_flight(&self, donor: DonorIndex) -> usize {
        self.donors[donor.0].in_flight
    }

    /// How long `donor` has lately taken to finish its next transfer.
    pub fn usual_wait(&self, donor: DonorIndex) -> Duration {
        self.donors[donor.0].usual_wait
    }

    /// True if `donor` has transfers in flight, and should have finished one by `now`.
    pub fn is_late(&self, donor: DonorIndex, now: Instant) -> bool {
        let donor = &self.donors[donor.0];
        donor.in_flight > 0 && donor.waiting_since.is_some_and(|it| now >= it + donor.patience())
    }
}

impl Donor {
    fn patience(&self) -> Duration {
        (8 * self.usual_wait).clamp(MIN_PATIENCE, MAX_PATIENCE)
    }
}
