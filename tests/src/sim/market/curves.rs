//! Exact miss-ratio curves, and how close the sampler comes to them.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use swapmeet_allocator::Sampler;

use super::SLAB_PAGES;

/// The pages that a workload reads, in order.
pub struct Trace(pub Vec<u32>);

impl Trace {
    /// Reads xz-compressed lines of `PAGE` or `PAGE COUNT`.
    pub fn read(path: &Path) -> Result<Self> {
        let mut pages = Vec::new();
        for line in swapmeet_lab::text_of(Command::new("xz").arg("-dc").arg(path))?.lines() {
            let (first, count) = line.split_once(' ').unwrap_or((line, "1"));
            let [first, count] = [first, count]
                .map(|it| it.parse::<u32>().with_context(|| format!("{line:?} is no read")));
            pages.extend((first?..).take(count?.try_into()?));
        }
        Ok(Self(pages))
    }

    /// LRU's miss ratio with each number of slabs, up to the trace's footprint. The trace is played
    /// `loops` times, and only the last time counts.
    pub(super) fn exact_curve(&self, loops: usize) -> Vec<f64> {
        // A Fenwick tree marks the time of each page's latest read. The marks after a page's last
        // read count the distinct pages read since, which is its depth in the LRU stack.
        let (mut tree, mut latest) = (vec![0i64; loops * self.0.len()], HashMap::new());
        let count = |tree: &mut [i64], mut place: usize, change| {
            while let Some(node) = tree.get_mut(place) {
                (*node, place) = (*node + change, place | (place + 1));
            }
        };
        let mut hits = HashMap::<u64, u64>::new();
        for (time, page) in self.0.iter().cycle().take(tree.len()).enumerate() {
            if let Some(last) = latest.insert(page, time) {
                let nodes = std::iter::successors(Some(last + 1), |&end| {
                    Some(end & (end - 1)).filter(|&it| it > 0)
                });
                let depth = latest.len() as u64
                    - nodes.map(|end| tree[end - 1]).sum::<i64>().unsigned_abs();
                *hits.entry(depth / SLAB_PAGES + 1).or_default() +=
                    u64::from(time >= tree.len() - self.0.len());
                count(&mut tree, last, -1);
            }
            count(&mut tree, time, 1);
        }
        let mut misses = self.0.len() as u64;
        let miss_ratio = |slabs| {
            misses -= hits.get(&slabs).unwrap_or(&0);
            misses as f64 / self.0.len() as f64
        };
        (0..=(latest.len() as u64).div_ceil(SLAB_PAGES)).map(miss_ratio).collect()
    }
}

/// The mean absolute error of the sampler's miss-ratio curve after one pass of `trace`, over every
/// number of slabs up to the trace's footprint.
pub fn estimate_error(trace: &Trace) -> f64 {
    let mut sampler = Sampler::new(u64::MAX);
    trace.0.iter().for_each(|&page| sampler.record(page, true));
    let (curve, exact) = (sampler.pass(Duration::from_secs(1)), trace.exact_curve(1));
    let errors = (1..)
        .zip(&exact[1..])
        .map(|(slabs, exact)| (curve.miss_ratio(slabs * SLAB_PAGES) - exact).abs());
    errors.sum::<f64>() / (exact.len() - 1) as f64
}
