//! A simulator of offloading in a cluster whose hosts all lend and borrow.
//!
//! It runs the real [`Offload`], [`Shortage`] and [`Ask`], and the real rules for placing and
//! moving a slab. The kernel is a model (`workload.rs`), and so are the volumes: each is a number
//! of slabs on other hosts, with no stripes. Each host also has work of its own that reads files,
//! and that stalls less the more RAM is left for its page cache. `best.rs` works out the least
//! stall that any placement could have.

mod best;
mod host;
mod workload;

use std::time::{Duration, Instant};

use fastrand::Rng;
use swapmeet_allocator::{Offer, is_worth_moving, place_copy};
use swapmeet_protocol::Price;

use self::host::{Host, RAM_BYTES};
use super::market::Outcome;

const GIB: f64 = (1u64 << 30) as f64;
const SLAB_BYTES: f64 = GIB / 16.0;
const REFAULT_TIME: Duration = Duration::from_micros(100);
/// The default of `--stall`.
const BUDGET: f64 = 0.001;
const HOUR: u32 = 3600;

struct Cluster {
    hosts: Vec<Host>,
    /// For each host, the donor of each slab of its swap.
    slabs: Vec<Vec<usize>>,
    /// The bytes of the pool for each byte of swap.
    cost: f64,
    rng: Rng,
    now: Instant,
}

/// What has happened in the whole cluster over some time.
#[derive(Default)]
struct Totals {
    stalled_seconds: f64,
    /// The bytes of the pool that were written, by swapping out or by moving slabs.
    moved_bytes: f64,
}

/// Returns three outcomes for `hosts` hosts with two workloads each: for the second hour, for the
/// thirteenth, and for the day after that, in which each workload's hot set shifts once on average.
/// `even` is the stall without offloading, and `moved` is that of the worst minute.
pub fn offloading(hosts: usize, seed: u64) -> [Outcome; 3] {
    let mut cluster = Cluster::new(hosts, 0.5, seed);
    cluster.run(HOUR, 0.0);
    let early = cluster.measure(60, 0.0);
    cluster.run(10 * HOUR, 0.0);
    [early, cluster.measure(60, 0.0), cluster.measure(24 * 60, 1.0 / f64::from(24 * HOUR))]
}

impl Cluster {
    fn new(hosts: usize, cost: f64, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let slabs = vec![Vec::new(); hosts];
        let hosts = (0..hosts).map(|number| Host::new(number, &mut rng)).collect();
        Self { hosts, slabs, cost, rng, now: Instant::now() }
    }

    fn measure(&mut self, minutes: u32, shift_rate: f64) -> Outcome {
        let each = Vec::from_iter((0..minutes).map(|_| self.run(60, shift_rate)));
        let held_bytes: f64 = self.hosts.iter().map(|host| host.lent_bytes).sum();
        Outcome {
            even: self.hosts.iter().map(|host| host.files.stall(host.spare_bytes())).sum(),
            market: each.iter().map(|it| it.stalled_seconds).sum::<f64>() / f64::from(60 * minutes),
            best: best::least_stall(&self.hosts, self.cost),
            moved: Some(each.iter().map(|it| it.moved_bytes / held_bytes).fold(0.0, f64::max)),
        }
    }

    /// In each second, each workload's hot set shifts with the chance `shift_rate`.
    fn run(&mut self, seconds: u32, shift_rate: f64) -> Totals {
        let mut totals = Totals::default();
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            for number in 0..self.hosts.len() {
                let pool_price = self.pool_price(number);
                let host = &mut self.hosts[number];
                totals.stalled_seconds += host.work(shift_rate, &mut self.rng, self.now);
                totals.moved_bytes += self.cost * host.offload(pool_price, self.cost, self.now);
                self.resize_swap(number);
                totals.moved_bytes += self.give_ram_back(number);
            }
        }
        totals
    }

    /// The median ask of the donors that hold the swap of `borrower`.
    fn pool_price(&self, borrower: usize) -> Price {
        let mut donors = self.slabs[borrower].clone();
        donors.sort_unstable();
        donors.dedup();
        let mut asks = Vec::from_iter(donors.into_iter().map(|it| self.hosts[it].ask()));
        asks.sort();
        asks.get(asks.len() / 2).copied().unwrap_or_default()
    }

    /// Gives `borrower` the slabs that its offloaded pages need, and takes those that are spare.
    fn resize_swap(&mut self, borrower: usize) {
        let needed_slabs = self.hosts[borrower].offloaded_bytes() * self.cost / SLAB_BYTES;
        while (self.slabs[borrower].len() as f64) < needed_slabs {
            let donor = self.cheapest_donor([borrower; 2]).expect("the pool has room");
            self.slabs[borrower].push(donor);
            self.hosts[donor].lent_bytes += SLAB_BYTES;
        }
        while self.slabs[borrower].len() as f64 > needed_slabs + 2.0 {
            let donor = self.slabs[borrower].pop().expect("there are slabs");
            self.hosts[donor].lent_bytes -= SLAB_BYTES;
        }
    }

    /// Moves a slab away from `donor`, if it wants one back and another donor is cheaper. Returns
    /// the bytes moved.
    fn give_ram_back(&mut self, donor: usize) -> f64 {
        if self.hosts[donor].lent_bytes == 0.0 || !self.hosts[donor].take_wish(SLAB_BYTES) {
            return 0.0;
        }
        let mut places = self.slabs.iter().enumerate().filter_map(|(borrower, donors)| {
            Some((borrower, donors.iter().position(|&it| it == donor)?))
        });
        let (borrower, slab) = places.next().expect("what is lent has a borrower");
        let is_cheaper =
            |&to: &usize| is_worth_moving(self.hosts[donor].ask(), self.hosts[to].ask());
        let Some(to) = self.cheapest_donor([donor, borrower]).filter(is_cheaper) else {
            return 0.0;
        };
        self.slabs[borrower][slab] = to;
        self.hosts[donor].lent_bytes -= SLAB_BYTES;
        self.hosts[to].lent_bytes += SLAB_BYTES;
        SLAB_BYTES
    }

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    fn cheapest_donor(&self, except: [usize; 2]) -> Option<usize> {
        let offer = |host: &Host| Offer {
            name: host.name.clone(),
            zone: host.name.clone(),
            free_slabs: ((host.cache_room_bytes() - RAM_BYTES / 10.0) / SLAB_BYTES) as u64,
            ask: host.ask(),
            is_last_resort: false,
        };
        let offers = Vec::from_iter(self.hosts.iter().map(offer));
        let others = offers.iter().enumerate().filter(|(number, _)| !except.contains(number));
        place_copy(others.map(|(number, offer)| (number, offer, false)), &[])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hundred_hosts_come_close_to_the_best_placement_and_then_move_little() {
        let [early, settled, shifting] = offloading(100, 1);
        assert!(early.gain() > 0.25, "{early:?}");
        for outcome in [settled, shifting] {
            assert!((0.9..=1.0).contains(&outcome.gain()), "{outcome:?}");
            assert!(outcome.moved < Some(0.01), "{outcome:?}");
        }
    }

    #[test]
    fn no_workload_is_over_its_budget_in_any_minute_while_its_hot_set_stays() {
        let mut cluster = Cluster::new(10, 0.5, 2);
        for _ in 0..12 * HOUR {
            cluster.run(1, 0.0);
            let workloads = cluster.hosts.iter().flat_map(|host| &host.workloads);
            assert!(workloads.map(|it| it.offload.stall()).all(|stall| stall <= BUDGET));
        }
        assert!(cluster.hosts.iter().all(|host| host.offloaded_bytes() > GIB));
    }

    #[test]
    fn two_donors_do_not_pass_memory_to_and_fro() {
        for seed in 0..8 {
            let mut cluster = Cluster::new(2, 0.5, seed);
            cluster.run(12 * HOUR, 0.0);
            let moved_bytes = cluster.run(12 * HOUR, 0.0).moved_bytes;
            let held_bytes: f64 = cluster.hosts.iter().map(|host| host.lent_bytes).sum();
            assert!(moved_bytes < held_bytes / 2.0, "{moved_bytes} of {held_bytes} bytes");
            assert_eq!(Cluster::new(2, 2.0, seed).run(HOUR, 0.0).moved_bytes, 0.0);
        }
    }
}
