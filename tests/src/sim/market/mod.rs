//! A simulator of the market, on the real samplers, tenants, indexes, controllers, ledgers and
//! gossip.
//!
//! A tenant is one cache that bids for slabs. Each scenario compares the market with an even split
//! of the memory and with the best fixed split: `traces.rs` for a few caches on recorded reads,
//! `zipf.rs` for many caches, and `firm.rs` for swap volumes. `replay.rs` uses the real programs.

mod caches;
mod curves;
mod firm;
mod gossip;
mod replay;
mod traces;
mod zipf;

pub use curves::{Trace, estimate_error};
pub use firm::firm_volumes;
pub use gossip::gossip_bytes_per_second;
pub use replay::replay;
pub use traces::tenants_on_traces;
pub use zipf::many_tenants;

const MIB: u64 = 1 << 20;
const SLAB_PAGES: u64 = super::pages::SLAB_PAGES;

/// What three ways of sharing the memory cost: misses per read, or seconds of stall per second.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// The cost with the memory split evenly.
    pub even: f64,
    /// The cost with the memory shared by the market.
    pub market: f64,
    /// The cost with the best split that never changes.
    pub best: f64,
    /// The share of the slabs that changed hands in the last minute, if that is known.
    pub moved: Option<f64>,
}

impl Outcome {
    /// The market's saving over an even split, as a share of the best split's saving. 1.0 means
    /// that the market does as well as the best split.
    pub fn gain(&self) -> f64 {
        (self.even - self.market) / (self.even - self.best)
    }
}

/// The least total cost of sharing at most `total` slabs. `costs[holder][slabs]` is that holder's
/// cost with that many slabs.
fn best_split(costs: &[Vec<f64>], total: usize) -> f64 {
    let add = |least: Vec<f64>, costs: &Vec<f64>| {
        let best = |size: usize| {
            (0..=size)
                .zip(costs)
                .map(|(own, cost)| least[size - own] + cost)
                .fold(f64::MAX, f64::min)
        };
        (0..=total).map(best).collect()
    };
    costs.iter().fold(vec![0.0; total + 1], add)[total]
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// A trace that mixes a few hot pages with a loop over `loop_mib` MiB, so that its miss-ratio
    /// curve has a slope and then a cliff.
    fn trace(loop_mib: u32, seed: u64) -> Trace {
        let (mut rng, mut pages) = (Rng::with_seed(seed), (0..loop_mib * 256).cycle());
        let read = |_| {
            if rng.bool() {
                1 << 20 | rng.u32(..4096) >> rng.u8(..8)
            } else {
                pages.next().unwrap()
            }
        };
        Trace((0..4 * loop_mib * 256).map(read).collect())
    }

    #[test]
    fn an_estimated_curve_is_close_to_the_exact_one() {
        assert!(estimate_error(&trace(500, 1)) < 0.02);
    }

    #[test]
    fn tenants_get_across_the_cliffs_that_pay_best() {
        let outcome =
            tenants_on_traces(&[trace(30, 1), trace(110, 2), trace(400, 3)], 192, 6_000_000);
        assert!(outcome.gain() > 0.85, "{outcome:?}");
    }

    #[test]
    fn many_tenants_come_close_to_the_best_split_through_a_shift_and_deaths() {
        for outcome in many_tenants(30, 32) {
            assert!(outcome.gain() > 0.9 && outcome.moved.unwrap() < 0.01, "{outcome:?}");
        }
    }

    #[test]
    fn firm_slabs_go_where_they_cost_least() {
        for outcome in firm_volumes() {
            assert!((0.85..=1.0).contains(&outcome.gain()), "{outcome:?}");
        }
    }

    #[test]
    fn gossip_costs_about_the_same_in_a_pool_ten_times_the_size() {
        assert!(gossip_bytes_per_second(200) < 2.0 * gossip_bytes_per_second(20));
    }
}
