//! Which donors a queue can reach, and which of the others a write should still wait for.
//!
//! Going on without a copy makes it stale, which costs a repair. Waiting costs a pause. So a write
//! waits only where the fault was probably this host's, and a new connection is moments away.

use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_queue::DonorIndex;
use swapmeet_transport::Fault;
use swapmeet_volume::SlabMap;

use crate::map::Map;

/// Long enough for a donor that is there to be dialled again.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Links {
    map: Arc<Map>,
    /// By donor.
    links: Box<[Link]>,
    /// The donor of the latest read. Reads keep to it where they can, and so travel in batches.
    pub(super) source: DonorIndex,
}

#[derive(Clone, Copy)]
enum Link {
    Up { since: Instant, has_worked: bool },
    Down { awaited_until: Option<Instant>, has_unfenced_writes: bool },
}

impl Links {
    pub(super) fn new(map: Arc<Map>) -> Self {
        let down = Link::Down { awaited_until: None, has_unfenced_writes: false };
        Self { links: vec![down; map.max_donors()].into(), map, source: DonorIndex(0) }
    }

    pub(super) fn is_up(&self, donor: DonorIndex) -> bool {
        matches!(self.links[donor.0], Link::Up { .. })
    }

    pub(super) fn takes_writes(&self, donor: DonorIndex) -> bool {
        self.is_up(donor) && !self.map.reachability(donor).has_unfenced_writes()
    }

    pub(super) fn is_awaited(&self, donor: DonorIndex, now: Instant) -> bool {
        matches!(self.links[donor.0], Link::Down { awaited_until: Some(until), .. } if now < until)
    }

    pub(super) fn came_up(&mut self, donor: DonorIndex, now: Instant) {
        // If no donor could be reached, this host was cut off, and the others will be back too.
        if self.links.iter().all(|link| matches!(link, Link::Down { .. })) {
            for link in &mut self.links {
                if let Link::Down { awaited_until, .. } = link {
                    *awaited_until = Some(now + PATIENCE);
                }
            }
        }
        if let Link::Down { has_unfenced_writes, .. } = self.links[donor.0] {
            self.links[donor.0] = Link::Up { since: now, has_worked: false };
            self.map.reachability(donor).came_up(has_unfenced_writes);
        }
    }

    pub(super) fn carried_a_transfer(&mut self, donor: DonorIndex) {
        if let Link::Up { has_worked, .. } = &mut self.links[donor.0] {
            *has_worked = true;
        }
    }

    pub(super) fn broke(&mut self, donor: DonorIndex, fault: Fault, now: Instant) {
        let Link::Up { since, has_worked } = self.links[donor.0] else { return };
        // A link that connects and then fails every transfer must not hold up writes for ever.
        let was_sound = has_worked || now >= since + PATIENCE;
        let is_worth_waiting = was_sound && matches!(fault, Fault::Local(_));
        let awaited_until = is_worth_waiting.then(|| now + PATIENCE);
        self.links[donor.0] = Link::Down { awaited_until, has_unfenced_writes: false };
        self.map.reachability(donor).broke();
    }

    /// A write that may have gone to `donor` is being given up, though its copy there still counts.
    pub(super) fn note_unfenced_writes(&mut self, donor: DonorIndex) {
        if let Link::Down { has_unfenced_writes: has_unfenced_writes @ false, .. } =
            &mut self.links[donor.0]
        {
            *has_unfenced_writes = true;
            self.map.reachability(donor).add_unfenced_writes();
        }
    }
}
