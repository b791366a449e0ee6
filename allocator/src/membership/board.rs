//! The adverts that one donor has heard, of which it keeps the cheapest and passes some on.
//!
//! They ride in the room that is left in SWIM's own datagrams. So they cost the same in a pool of
//! any size, and each donor knows a different sample of the cheap ones.

use std::time::{Duration, Instant};

use rand::RngExt;
use rand::rngs::SmallRng;
use swapmeet_protocol::{Advert, Price};

const LIFETIME: Duration = Duration::from_secs(10);
/// Of the cheapest for caches, and again of those for firm volumes.
const KEPT: usize = 8;
const PASSED_ON: usize = 3;

#[derive(Default)]
pub(super) struct Board {
    pub(super) own: Option<Advert>,
    /// With when each was heard.
    heard: Vec<(Advert, Instant)>,
}

impl Board {
    pub(super) fn hear(&mut self, adverts: Vec<Advert>, now: Instant) {
        let mut all = self.adverts(now);
        let is_own = |it: &Advert| self.own.as_ref().is_some_and(|own| own.donor == it.donor);
        all.extend(adverts.into_iter().filter(|it| it.age < LIFETIME && !is_own(it)));
        all.sort_by_key(|it| (it.donor.address, it.age));
        all.dedup_by_key(|it| it.donor.address);
        all.sort_by_key(|it| (it.price, it.age));
        let mut rest = all.split_off(all.len().min(KEPT));
        rest.sort_by_key(|it| (if it.free_bytes == 0 { Price::FIRM } else { it.ask }, it.age));
        self.heard =
            all.into_iter().chain(rest.into_iter().take(KEPT)).map(|it| (it, now)).collect();
    }

    pub(super) fn adverts(&self, now: Instant) -> Vec<Advert> {
        let aged = |(advert, heard): &(Advert, Instant)| Advert {
            age: advert.age + now.saturating_duration_since(*heard),
            ..advert.clone()
        };
        self.heard.iter().map(aged).filter(|it| it.age < LIFETIME).collect()
    }

    /// What to send, this donor's own first.
    pub(super) fn sample(&self, rng: &mut SmallRng, now: Instant) -> Vec<Advert> {
        let mut others = self.adverts(now);
        let draws = others.len().min(PASSED_ON);
        let drawn = (0..draws).map(|_| others.swap_remove(rng.random_range(..others.len())));
        self.own.clone().into_iter().chain(drawn).collect()
    }
}
