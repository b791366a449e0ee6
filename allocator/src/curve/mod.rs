//! Estimates online, in fixed memory, how an LRU cache of each size would miss.
//!
//! This is spatial sampling, as in SHARDS (Waldspurger and others, FAST 2015), at several rates at
//! once. The first *level* sees every page, and each of the others one in eight of those before it.
//! A reuse is measured by the first level that remembers the page. So hot pages, which would bias a
//! sample, are counted exactly, and no rate has to be adjusted when the workload changes.

mod stack;
#[cfg(test)]
mod tests;
mod valuation;

use std::time::Duration;

use self::stack::{DEPTH, Stack};
pub use self::valuation::Valuation;

const MAX_LEVELS: u32 = 6;
const BITS_PER_LEVEL: u32 = 3;
/// Each level counts its reuses by depth, in so many bins.
const BINS: usize = 384;

/// How fast the rate of reads is forgotten, and the shape of the curve.
const RATE_HALF_LIFE: f64 = 5.0;
const HALF_LIFE: f64 = 30.0;
/// A level that has seen fewer reads than this forgets slowly, or its part of the curve is noise.
const EVIDENCE: f32 = 8000.0;
const SLOW_HALF_LIFE: f64 = 600.0;

/// Watches the pages that a cache is asked for.
pub struct Sampler {
    levels: Vec<Level>,
    /// Since time last passed.
    reads: u64,
    reads_per_second: f64,
}

struct Level {
    stack: Stack,
    /// The reads of its pages that no earlier level remembered.
    reads: f32,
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
    /// The most memory that one takes.
    #[cfg(test)]
    const MAX_BYTES: usize = MAX_LEVELS as usize * (Stack::BYTES + size_of::<Level>());

    /// For caches of up to `max_pages`, or 1.5 TiB.
    pub fn new(max_pages: u64) -> Self {
        let is_needed = |&level: &u32| level == 0 || reach(level - 1) < max_pages;
        let level = |_| Level { stack: Stack::new(), reads: 0.0, reuses: [0.0; BINS] };
        let levels = (0..MAX_LEVELS).filter(is_needed).map(level).collect();
        Self { levels, reads: 0, reads_per_second: 0.0 }
    }

    /// A write brings a page in as a read does, but cannot miss. This never allocates.
    pub fn record(&mut self, mut page: u32, is_read: bool) {
        self.reads += u64::from(is_read);
        let mut is_unexplained = is_read;
        for level in &mut self.levels {
            let depth = level.stack.touch(page);
            if is_unexplained {
                level.reads += 1.0;
                depth.into_iter().for_each(|depth| level.reuses[depth * BINS / DEPTH] += 1.0);
                is_unexplained = depth.is_none();
            }
            // Exactly one of every eight neighbours goes on, so a run of pages is sampled evenly.
            let group = page >> BITS_PER_LEVEL;
            if page % (1 << BITS_PER_LEVEL) != scatter(group) >> (32 - BITS_PER_LEVEL) {
                return;
            }
            page = group;
        }
    }

    /// So much time has passed since the last call. Returns the curve as of now.
    pub fn pass(&mut self, time: Duration) -> Curve {
        let seconds = time.as_secs_f64().max(f64::EPSILON);
        let left = |half_life: f64| 0.5f64.powf(seconds / half_life);
        let rate = std::mem::take(&mut self.reads) as f64 / seconds;
        self.reads_per_second = rate + (self.reads_per_second - rate) * left(RATE_HALF_LIFE);
        let curve = Curve { steps: self.steps(), reads_per_second: self.reads_per_second };
        for level in &mut self.levels {
            #[expect(clippy::cast_possible_truncation)]
            let left = left(if level.reads > EVIDENCE { HALF_LIFE } else { SLOW_HALF_LIFE }) as f32;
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
                steps.push(((bin * reach(number) / BINS as u64).max(floor), miss_ratio));
            }
            floor = reach(number) + 1;
        }
        steps
    }
}

impl Curve {
    /// That of a cache of so many `pages`.
    pub fn miss_ratio(&self, pages: u64) -> f64 {
        let passed = &self.steps[..self.steps.partition_point(|step| step.0 <= pages)];
        passed.last().map_or(1.0, |step| step.1)
    }
}

/// The size of the largest cache that a level can speak for, in pages.
fn reach(level: u32) -> u64 {
    (DEPTH as u64) << (BITS_PER_LEVEL * level)
}

fn scatter(number: u32) -> u32 {
    let mixed = (number ^ 0x5bd1_e995).wrapping_mul(0x85eb_ca6b);
    (mixed ^ mixed >> 15).wrapping_mul(0xc2b2_ae35)
}
