//! Estimates a cache's miss-ratio curve online, in fixed memory: how often an LRU cache of each
//! size would miss.
//!
//! This is spatial sampling, as in SHARDS (Waldspurger and others, FAST 2015), at several rates at
//! once. The first *level* sees every page, and each later level sees one in eight of the pages
//! that the level before it sees. A reuse is measured by the first level that remembers the page.
//! So hot pages, which would bias a sample, are counted exactly, and no rate has to be adjusted
//! when the workload changes.

mod stack;
#[cfg(test)]
mod tests;
mod valuation;

use std::time::Duration;

use self::stack::{DEPTH, Stack};
pub use self::valuation::Valuation;

const MAX_LEVELS: u32 = 6;
const BITS_PER_LEVEL: u32 = 3;
/// The number of bins in each level's histogram of reuse depths.
const BINS: usize = 384;

/// The half-life, in seconds, of the average rate of reads.
const RATE_HALF_LIFE: f64 = 5.0;
/// The half-life, in seconds, of the counts that give the curve its shape.
const HALF_LIFE: f64 = 30.0;
/// A level with no more reads than this decays by `SLOW_HALF_LIFE`. Otherwise it would keep too few
/// samples, and its part of the curve would be noise.
const MIN_READS: f32 = 8000.0;
const SLOW_HALF_LIFE: f64 = 600.0;

/// Samples a cache's accesses, to estimate its miss-ratio curve.
pub struct Sampler {
    levels: Vec<Level>,
    /// The reads since the last call to [`Self::pass`].
    reads: u64,
    reads_per_second: f64,
}

struct Level {
    stack: Stack,
    /// The decayed count of reads that this level sampled and no earlier level remembered.
    reads: f32,
    /// How many of those reads found their page in the stack, by its depth.
    reuses: [f32; BINS],
}

/// Miss ratios by the size of a cache.
#[derive(Clone, Debug, Default)]
pub struct Curve {
    /// Sizes in pages, in rising order, each with the miss ratio from there on.
    steps: Vec<(u64, f64)>,
    reads_per_second: f64,
}

impl Sampler {
    /// The most memory that a sampler takes.
    #[cfg(test)]
    const MAX_BYTES: usize = MAX_LEVELS as usize * (Stack::BYTES + size_of::<Level>());

    /// Makes a sampler for cache sizes of up to `max_pages`. The curve never extends beyond 1.5
    /// TiB.
    pub fn new(max_pages: u64) -> Self {
        let is_needed = |&level: &u32| level == 0 || max_pages_of(level - 1) < max_pages;
        let level = |_| Level { stack: Stack::new(), reads: 0.0, reuses: [0.0; BINS] };
        let levels = (0..MAX_LEVELS).filter(is_needed).map(level).collect();
        Self { levels, reads: 0, reads_per_second: 0.0 }
    }

    /// Records an access to `page`, without allocating. A write brings a page into the cache as a
    /// read does, but cannot miss.
    pub fn record(&mut self, mut page: u32, is_read: bool) {
        self.reads += u64::from(is_read);
        let mut is_unmeasured = is_read;
        for level in &mut self.levels {
            let depth = level.stack.touch(page);
            if is_unmeasured {
                level.reads += 1.0;
                depth.into_iter().for_each(|depth| level.reuses[depth * BINS / DEPTH] += 1.0);
                is_unmeasured = depth.is_none();
            }
            // Exactly one page in each group of eight neighbours goes on to the next level, so a
            // range of consecutive pages is sampled evenly.
            let group = page >> BITS_PER_LEVEL;
            if page % (1 << BITS_PER_LEVEL) != hash(group) >> (32 - BITS_PER_LEVEL) {
                return;
            }
            page = group;
        }
    }

    /// Returns the current curve, and decays the counts by `time`, the time since the last call.
    pub fn pass(&mut self, time: Duration) -> Curve {
        let seconds = time.as_secs_f64().max(f64::EPSILON);
        let left = |half_life: f64| 0.5f64.powf(seconds / half_life);
        let rate = std::mem::take(&mut self.reads) as f64 / seconds;
        self.reads_per_second = rate + (self.reads_per_second - rate) * left(RATE_HALF_LIFE);
        let curve = Curve { steps: self.steps(), reads_per_second: self.reads_per_second };
        for level in &mut self.levels {
            #[expect(clippy::cast_possible_truncation)]
            let left =
                left(if level.reads > MIN_READS { HALF_LIFE } else { SLOW_HALF_LIFE }) as f32;
            level.reuses.iter_mut().chain([&mut level.reads]).for_each(|count| *count *= left);
        }
        curve
    }

    fn steps(&self) -> Vec<(u64, f64)> {
        let (mut steps, mut miss_ratio, mut floor) = (Vec::new(), 1.0, 0);
        for (number, level) in (0..).zip(&self.levels) {
            let each = miss_ratio / f64::from(level.reads.max(1.0));
            for (bin, &reuses) in (1..).zip(&level.reuses).filter(|(_, reuses)| **reuses > 0.0) {
                miss_ratio = (miss_ratio - each * f64::from(reuses)).max(0.0);
                steps.push(((bin * max_pages_of(number) / BINS as u64).max(floor), miss_ratio));
            }
            floor = max_pages_of(number) + 1;
        }
        steps
    }
}

impl Curve {
    /// The estimated miss ratio of a cache that holds this many `pages`.
    pub fn miss_ratio(&self, pages: u64) -> f64 {
        let passed = &self.steps[..self.steps.partition_point(|step| step.0 <= pages)];
        passed.last().map_or(1.0, |step| step.1)
    }
}

/// The size, in pages, of the largest cache whose miss ratio `level` can estimate.
fn max_pages_of(level: u32) -> u64 {
    (DEPTH as u64) << (BITS_PER_LEVEL * level)
}

fn hash(number: u32) -> u32 {
    let mixed = (number ^ 0x5bd1_e995).wrapping_mul(0x85eb_ca6b);
    (mixed ^ mixed >> 15).wrapping_mul(0xc2b2_ae35)
}
