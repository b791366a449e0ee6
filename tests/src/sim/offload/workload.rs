//! A model of one cgroup's pages, and of the kernel that reclaims them.
//!
//! The pages fall into classes, and each page of a class is touched at random at that class's rate.
//! The kernel knows no more than each page's accessed bit, so it takes evenly from all idle pages.

#![expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "bytes are positive")]

use std::time::{Duration, Instant};

use fastrand::Rng;
use swapmeet_allocator::{Offload, Scan, Usage};
use swapmeet_protocol::limits::PAGE_BYTES;

use super::{BUDGET, GIB, REFAULT_TIME};

pub(super) const PAGE: f64 = PAGE_BYTES as f64;
/// How often a second a page of each class is touched: from the hot set down to once in a month.
const RATES: [f64; 9] = [0.1, 1e-2, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 4e-7];
/// The share of the hot set that goes cold in a shift, while as much of the coldest class goes hot.
const SHIFT: f64 = 0.1;

pub(super) struct Workload {
    /// From the hottest to the coldest.
    pub(super) classes: Vec<Class>,
    pub(super) offload: Offload,
    stalled: Duration,
}

pub(super) struct Class {
    pub(super) rate: f64,
    pub(super) bytes: f64,
    /// The part that is resident, with its accessed bits clear.
    idle_bytes: f64,
    offloaded_bytes: f64,
}

impl Workload {
    /// A workload of 6 to 12 GiB. A tenth to four tenths are in the coldest class, a tenth to a
    /// fifth are warm, and the rest is hot.
    pub(super) fn new(rng: &mut Rng) -> Self {
        let bytes = (6.0 + 6.0 * rng.f64()) * GIB;
        let (cold, warm) = (0.1 + 0.3 * rng.f64(), 0.1 + 0.1 * rng.f64());
        let weights = Vec::from_iter(RATES[2..].iter().map(|_| rng.f64()));
        let warm_shares = weights.iter().map(|it| warm * it / weights.iter().sum::<f64>());
        let shares = [1.0 - cold - warm].into_iter().chain(warm_shares).chain([cold]);
        let class = |(rate, share): (_, f64)| Class {
            rate,
            bytes: share * bytes,
            idle_bytes: 0.0,
            offloaded_bytes: 0.0,
        };
        let classes = RATES.into_iter().zip(shares).map(class).collect();
        Self { classes, offload: Offload::new(BUDGET), stalled: Duration::ZERO }
    }

    pub(super) fn bytes(&self) -> f64 {
        self.classes.iter().map(|it| it.bytes).sum()
    }

    pub(super) fn offloaded_bytes(&self) -> f64 {
        self.classes.iter().map(|it| it.offloaded_bytes).sum()
    }

    fn idle_bytes(&self) -> f64 {
        self.classes.iter().map(|it| it.idle_bytes).sum()
    }

    /// Touches pages for a second, and returns how many of them were swapped in.
    pub(super) fn work(&mut self, rng: &mut Rng) -> f64 {
        let mut swap_ins = 0.0;
        for Class { rate, idle_bytes, offloaded_bytes, .. } in &mut self.classes {
            let mut touch = |bytes: &mut f64| {
                let pages = (*bytes / PAGE * *rate + rng.f64()).floor();
                *bytes = (*bytes - pages * PAGE).max(0.0);
                pages
            };
            touch(idle_bytes);
            swap_ins += touch(offloaded_bytes);
        }
        self.stalled += REFAULT_TIME.mul_f64(swap_ins);
        swap_ins
    }

    pub(super) fn shift(&mut self) {
        let [hot, .., cold] = &mut self.classes[..] else { return };
        let share = (SHIFT * hot.bytes / cold.bytes).min(1.0);
        hot.idle_bytes += share * cold.idle_bytes;
        hot.offloaded_bytes += share * cold.offloaded_bytes;
        cold.idle_bytes *= 1.0 - share;
        cold.offloaded_bytes *= 1.0 - share;
    }

    /// Gives [`Self::offload`] the latest figures, and makes the scan that it asks for.
    pub(super) fn report(&mut self, now: Instant) {
        let swapped_bytes = self.offloaded_bytes() as u64;
        let resident_bytes = self.bytes() as u64 - swapped_bytes;
        self.offload.observe(Usage { resident_bytes, swapped_bytes, stalled: self.stalled }, now);
        match self.offload.next_scan(now) {
            Some(Scan::Clear) => {
                self.classes
                    .iter_mut()
                    .for_each(|it| it.idle_bytes = it.bytes - it.offloaded_bytes);
                self.offload.cleared(now, now);
            }
            Some(Scan::Count) => {
                self.offload.counted(self.idle_bytes() as u64, REFAULT_TIME, now, now)
            }
            None => {}
        }
    }

    /// Takes idle pages, and pages in use if there are too few of those.
    pub(super) fn reclaim(&mut self, bytes: f64) {
        let idle_bytes = self.idle_bytes();
        let of_idle = (bytes / idle_bytes).min(1.0);
        let of_rest =
            (bytes - idle_bytes).max(0.0) / (self.bytes() - self.offloaded_bytes() - idle_bytes);
        for class in &mut self.classes {
            let rest_bytes = class.bytes - class.offloaded_bytes - class.idle_bytes;
            class.offloaded_bytes += of_idle * class.idle_bytes + of_rest * rest_bytes;
            class.idle_bytes *= 1.0 - of_idle;
        }
    }
}
