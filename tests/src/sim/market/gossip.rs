//! Carries the donors' gossip, and with it their prices.

use std::time::{Duration, Instant};

use fastrand::Rng;
use swapmeet_allocator::Membership;
use swapmeet_protocol::Key;

use crate::sim::donor::Donor;
use crate::sim::world::World;

/// What IPv4 and UDP add to a datagram.
const HEADER_BYTES: u64 = 28;

pub(super) struct Gossip {
    members: Vec<Membership>,
    next_advert: Instant,
    sent_bytes: u64,
}

impl Gossip {
    /// Starts gossip among `donors`, which are running and all know each other.
    pub(super) fn new(donors: &[Donor], now: Instant) -> Self {
        let mut members = Vec::from_iter(
            donors.iter().map(|it| Membership::new(it.identity.clone(), &Key::NONE.into())),
        );
        let all = Vec::from_iter(members.iter().map(Membership::own));
        members.iter_mut().for_each(|member| member.assume(all.clone(), now));
        Self { members, next_advert: now, sent_bytes: 0 }
    }

    pub(super) fn pass(&mut self, donors: &mut [Donor], now: Instant) {
        if now >= self.next_advert {
            self.next_advert += Duration::from_secs(1);
            for (member, donor) in self.members.iter_mut().zip(&mut *donors) {
                donor
                    .ledger
                    .iter_mut()
                    .for_each(|it| it.set_adverts(member.advertise(it.describe().advert(), now)));
            }
        }
        // Each donor gets two turns, so that a ping is answered within a step.
        for from in
            (0..donors.len()).chain(0..donors.len()).filter(|&it| donors[it].ledger.is_some())
        {
            self.members[from].handle_time(now);
            while let Some((to, datagram)) = self.members[from].poll_datagram(now) {
                self.sent_bytes += HEADER_BYTES + datagram.len() as u64;
                if donors[usize::from(to.port())].ledger.is_some() {
                    self.members[usize::from(to.port())].handle_datagram(&datagram, now);
                }
            }
            while self.members[from].poll_news().is_some() {}
        }
    }
}

/// The bytes per second that one donor gossips in a stable pool of `donors` donors.
pub fn gossip_bytes_per_second(donors: u16) -> f64 {
    let mut world = World::new(Rng::with_seed(1), None, donors, 0);
    (0..donors).for_each(|donor| world.start_donor(donor.into(), 1 << 30));
    let mut gossip = Gossip::new(&world.donors, world.now);
    let mut minute = || {
        gossip.sent_bytes = 0;
        for _ in 0..600 {
            world.now += Duration::from_millis(100);
            gossip.pass(&mut world.donors, world.now);
        }
        gossip.sent_bytes as f64 / 60.0 / f64::from(donors)
    };
    minute();
    minute()
}
