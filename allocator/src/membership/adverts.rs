//! One donor's table of price adverts: keeps the cheapest that it has heard, and passes some on.
//!
//! Adverts travel in the spare room of SWIM's own datagrams. So they cost the same in a pool of any
//! size, and each donor knows a different sample of the cheap ones.

use std::time::{Duration, Instant};

use rand::RngExt;
use rand::rngs::SmallRng;
use swapmeet_protocol::{Advert, Price};

/// The age at which an advert is discarded.
const LIFETIME: Duration = Duration::from_secs(10);
/// How many adverts to keep with the lowest prices for caches, and how many more with the lowest
/// asks, for swap and named volumes.
const KEPT: usize = 8;
/// The most adverts of other donors in one datagram.
const PASSED_ON: usize = 3;

#[derive(Default)]
pub(super) struct AdvertTable {
    pub(super) own: Option<Advert>,
    /// Other donors' adverts, each with the time at which its `age` was correct.
    heard: Vec<(Advert, Instant)>,
}

impl AdvertTable {
    /// Merges `adverts`, keeping the newest from each donor, and then only the cheapest.
    pub(super) fn merge(&mut self, adverts: Vec<Advert>, now: Instant) {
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

    /// Chooses the adverts for one datagram: this donor's own, and then a few others at random.
    pub(super) fn sample(&self, rng: &mut SmallRng, now: Instant) -> Vec<Advert> {
        let mut others = self.adverts(now);
        let draws = others.len().min(PASSED_ON);
        let drawn = (0..draws).map(|_| others.swap_remove(rng.random_range(..others.len())));
        self.own.clone().into_iter().chain(drawn).collect()
    }
}
