//! Decides when an area of packed swap is *recycled*: turned off, discarded whole and turned on.
//!
//! The kernel discards only whole free clusters, so a volume goes on storing *dead slots*: pages
//! that the kernel has freed. Nothing says which slots are dead. But `/proc/swaps` says how many
//! are live, and once an area is off, all of its slots are dead.
//!
//! An area's *excess* is what it stores beyond twice its live pages. When the excess of all areas
//! has been high for a while, a *round* recycles them one by one, the worst first.
//!
//! These rules keep recycling from churning:
//!
//! - Only an area with an excess is recycled, so more pages are discarded than are brought back.
//! - A round tries each area at most once.
//! - A rest follows each round. It ends early only if swap is quiet.

use std::time::{Duration, Instant};

/// A round begins only if the excess is above this.
const START_EXCESS_BYTES: u64 = 16 << 20;
/// A round ends once the areas that it has not tried have no more excess than this.
const END_EXCESS_BYTES: u64 = 4 << 20;
/// How long the excess must last before a round. The kernel's own discards may end it sooner.
const DELAY: Duration = Duration::from_secs(10);
/// Swap is quiet if its live and stored bytes have each moved by at most this much for `DELAY`.
const QUIET_BYTES: u64 = 1 << 20;
/// The shortest rest after a round.
const MIN_REST: Duration = Duration::from_secs(60);
/// A rest is at least this many times as long as its round.
const REST_PER_ROUND: u32 = 4;

/// What is in an area that is on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Contents {
    /// The slots that the kernel has in use.
    pub live_bytes: u64,
    /// The pages that the volume stores, live or dead, before compression.
    pub stored_bytes: u64,
}

/// The state that decides when to recycle which area of packed swap.
#[derive(Debug, Default)]
pub struct Recycling {
    round: Option<Round>,
    /// Since when the excess has been above `START_EXCESS_BYTES`.
    excess_since: Option<Instant>,
    rest_until: Option<Instant>,
    /// The contents of all areas when they last moved by more than `QUIET_BYTES`, and that time.
    last_moved: Option<(Contents, Instant)>,
}

#[derive(Debug)]
struct Round {
    start: Instant,
    /// True if swap was quiet when the round began. The round itself moves pages.
    began_quiet: bool,
    tried_areas: Vec<usize>,
}

impl Contents {
    fn excess_bytes(self) -> u64 {
        self.stored_bytes.saturating_sub(2 * self.live_bytes)
    }
}

impl Recycling {
    /// Returns the area to recycle now, if any. `areas` has `None` for each area that is off. The
    /// caller need not report whether it could recycle the area.
    pub fn decide(&mut self, areas: &[Option<Contents>], now: Instant) -> Option<usize> {
        let is_quiet = self.is_quiet(areas, now);
        let excess = |area: &usize| areas[*area].map_or(0, Contents::excess_bytes);
        if self.round.is_none() {
            let total: u64 = (0..areas.len()).map(|area| excess(&area)).sum();
            let since = self.excess_since.unwrap_or(now);
            self.excess_since = (total > START_EXCESS_BYTES).then_some(since);
            let is_rested = is_quiet || self.rest_until.is_none_or(|until| now >= until);
            if now < self.excess_since? + DELAY || !is_rested {
                return None;
            }
        }
        let round = self.round.get_or_insert(Round {
            start: now,
            began_quiet: is_quiet,
            tried_areas: Vec::new(),
        });
        let untried = (0..areas.len()).filter(|area| !round.tried_areas.contains(area));
        if untried.clone().map(|area| excess(&area)).sum::<u64>() > END_EXCESS_BYTES {
            let worst = untried.max_by_key(excess);
            round.tried_areas.extend(worst);
            return worst;
        }
        self.rest_until = Some(now + MIN_REST.max((now - round.start) * REST_PER_ROUND));
        (self.round, self.excess_since) = (None, None);
        None
    }

    /// True during a round that began while swap was in use.
    pub fn is_under_load(&self) -> bool {
        self.round.as_ref().is_some_and(|round| !round.began_quiet)
    }

    fn is_quiet(&mut self, areas: &[Option<Contents>], now: Instant) -> bool {
        let total = Contents {
            live_bytes: areas.iter().flatten().map(|area| area.live_bytes).sum(),
            stored_bytes: areas.iter().flatten().map(|area| area.stored_bytes).sum(),
        };
        let still = self.last_moved.filter(|(then, _)| {
            then.live_bytes.abs_diff(total.live_bytes) <= QUIET_BYTES
                && then.stored_bytes.abs_diff(total.stored_bytes) <= QUIET_BYTES
        });
        let (_, since) = *self.last_moved.insert(still.unwrap_or((total, now)));
        now >= since + DELAY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Decides once a second for `seconds`, and returns the second and area of each recycling.
    /// `mib_at` gives each area's live and stored MiB, which no recycling changes.
    fn recycled<const N: usize>(
        seconds: u64,
        mib_at: impl Fn(u64) -> [(u64, u64); N],
    ) -> Vec<(u64, usize)> {
        let (mut recycling, start) = (Recycling::default(), Instant::now());
        let decide = |second| {
            let areas = mib_at(second).map(|(live, stored)| {
                Some(Contents { live_bytes: live << 20, stored_bytes: stored << 20 })
            });
            Some((second, recycling.decide(&areas, start + Duration::from_secs(second))?))
        };
        (0..seconds).filter_map(decide).collect()
    }

    #[test]
    fn half_live_areas_and_small_or_passing_excesses_are_left_alone() {
        assert_eq!(recycled(100, |_| [(500, 1000), (0, 8), (1, 10)]), []);
        assert_eq!(recycled(100, |second| [(0, if second % 9 == 0 { 0 } else { 100 })]), []);
    }

    #[test]
    fn a_round_takes_the_worst_area_first_and_tries_each_once() {
        let areas = |_| [(10, 40), (90, 100), (0, 50), (0, 3)];
        assert_eq!(recycled(20, areas), [(10, 2), (11, 0)]);
    }

    #[test]
    fn a_round_knows_whether_it_began_under_load() {
        for (step_bytes, is_under_load) in [(0, false), (2 << 20, true)] {
            let (mut recycling, start) = (Recycling::default(), Instant::now());
            let is_chosen = |second| {
                let area = Contents { live_bytes: second * step_bytes, stored_bytes: 200 << 20 };
                recycling.decide(&[Some(area)], start + Duration::from_secs(second)).is_some()
            };
            assert!((0..20).any(is_chosen));
            assert_eq!(recycling.is_under_load(), is_under_load);
        }
    }

    #[test]
    fn busy_swap_rests_between_rounds_until_it_is_quiet() {
        let busy_until = |end: u64| move |second: u64| [(second.min(end) % 2 * 5, 100)];
        assert_eq!(recycled(140, busy_until(140)), [(10, 0), (71, 0), (132, 0)]);
        assert_eq!(recycled(45, busy_until(30)), [(10, 0), (40, 0)]);
    }
}
