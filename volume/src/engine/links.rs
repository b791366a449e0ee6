//! Which donors a queue can reach, and which of the others a write should still wait for.
//!
//! Going on without a copy makes it stale, which costs a repair. Waiting costs a pause. So a write
//! waits only where the fault was probably this host's, and a new connection is moments away.

use std::time::{Duration, Instant};

use swapmeet_transport::Fault;

use crate::map::DonorIndex;

/// Long enough for a donor that is there to be dialled again.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Links(Box<[Link]>);

#[derive(Clone, Copy)]
enum Link {
    Up { since: Instant, has_worked: bool },
    Down { awaited_until: Option<Instant> },
}

impl Links {
    pub(super) fn new(donors: usize) -> Self {
        Self(vec![Link::Down { awaited_until: None }; donors].into())
    }

    pub(super) fn is_up(&self, donor: DonorIndex) -> bool {
        matches!(self.0[donor.0], Link::Up { .. })
    }

    pub(super) fn is_awaited(&self, donor: DonorIndex, now: Instant) -> bool {
        matches!(self.0[donor.0], Link::Down { awaited_until: Some(until) } if now < until)
    }

    pub(super) fn came_up(&mut self, donor: DonorIndex, now: Instant) {
        // If no donor could be reached, this host was cut off, and the others will be back too.
        if self.0.iter().all(|link| matches!(link, Link::Down { .. })) {
            self.0.fill(Link::Down { awaited_until: Some(now + PATIENCE) });
        }
        self.0[donor.0] = Link::Up { since: now, has_worked: false };
    }

    pub(super) fn carried_a_transfer(&mut self, donor: DonorIndex) {
        if let Link::Up { has_worked, .. } = &mut self.0[donor.0] {
            *has_worked = true;
        }
    }

    pub(super) fn broke(&mut self, donor: DonorIndex, fault: Fault, now: Instant) {
        // A link that connects and then fails every transfer must not hold up writes for ever.
        let was_sound = matches!(
            self.0[donor.0],
            Link::Up { since, has_worked } if has_worked || now >= since + PATIENCE
        );
        let is_worth_waiting = was_sound && matches!(fault, Fault::Local(_));
        self.0[donor.0] = Link::Down { awaited_until: is_worth_waiting.then(|| now + PATIENCE) };
    }
}
