//! What each slab is worth to a cache: the slope of the convex hull of its miss-ratio curve.
//!
//! A curve can be flat up to a *cliff*, the size at which a looping workload first fits. A cache
//! that bid the slope of the curve itself would bid nothing there, and never grow across the cliff.

use std::time::Duration;

use swapmeet_protocol::Price;
use swapmeet_protocol::limits::PAGE_BYTES;

use super::Curve;

const PAGES_PER_GIB: f64 = ((1 << 30) / PAGE_BYTES) as f64;
/// Sizes on the curve are raised by one part in this many. Sampling may place a cliff too early,
/// and a cache that stops just short of a cliff gains nothing from the slabs that lead up to it.
const MARGIN_DIVISOR: u64 = 64;

/// A price for each slab, which falls as a cache grows.
#[derive(Clone, Debug, Default)]
pub struct Valuation {
    /// Sizes in slabs, in rising order, each with the price of the slabs up to there.
    edges: Vec<(u64, Price)>,
}

impl Valuation {
    /// Prices the slabs of a cache of up to `max_slabs`, each of `slab_pages`. A miss stalls the
    /// reader for `miss_cost`.
    pub fn new(curve: &Curve, miss_cost: Duration, slab_pages: u64, max_slabs: u64) -> Self {
        let slope = |from: (u64, f64), to: (u64, f64)| (from.1 - to.1) / (to.0 - from.0) as f64;
        let mut hull = vec![(0, 1.0)];
        for &(pages, miss_ratio) in &curve.steps {
            // A bin's upper end may exceed `max_slabs` even though the cache's whole origin (the
            // file or device being cached) fits. So a point just beyond the maximum still counts,
            // at the maximum.
            let slabs = (pages + pages / MARGIN_DIVISOR).div_ceil(slab_pages);
            let is_in_reach = (pages - pages / MARGIN_DIVISOR) / slab_pages <= max_slabs;
            let point = (slabs.min(max_slabs), miss_ratio);
            if !is_in_reach || max_slabs == 0 {
                break;
            }
            hull.pop_if(|last| last.0 == point.0);
            while let [.., before, last] = hull[..]
                && slope(before, last) <= slope(last, point)
            {
                hull.pop();
            }
            hull.push(point);
        }
        let stall = curve.reads_per_second * miss_cost.as_secs_f64();
        let price = |slope: f64| Price::new(slope * stall * PAGES_PER_GIB / slab_pages as f64);
        let edges = hull.array_windows().map(|&[from, to]| (to.0, price(slope(from, to))));
        Self { edges: edges.collect() }
    }

    /// The price of the slab that brings a cache to a size of `slabs`. The price is at least
    /// [`Price::LEAST`], since idle memory is always worth taking.
    pub fn price_of(&self, slabs: u64) -> Price {
        let edge = self.edges.get(self.edges.partition_point(|edge| edge.0 < slabs));
        edge.map_or(Price::LEAST, |edge| edge.1.max(Price::LEAST))
    }
}
