//! The few pages that simulated users touch, and what they write there.

use std::ops::Range;

use fastrand::Rng;
use swapmeet_lab::PAGE;
use swapmeet_queue::{Command, Op};

pub(super) const SLAB_PAGES: u64 = super::SLAB_BYTES / PAGE as u64;

/// The ranges of pages that the scenarios use. Each range crosses a border between two slabs.
pub(super) const RUNS: [Range<u64>; 2] =
    [SLAB_PAGES - 3..SLAB_PAGES + 3, 3 * SLAB_PAGES - 3..3 * SLAB_PAGES + 3];

/// A random read, write or zeroing of up to three pages within one of [`RUNS`].
pub(super) fn draw(rng: &mut Rng) -> Command {
    draw_from(&RUNS, rng)
}

/// Like [`draw`], within one of `runs`.
pub(super) fn draw_from(runs: &[Range<u64>], rng: &mut Rng) -> Command {
    let run = runs[rng.usize(..runs.len())].clone();
    let start = rng.u64(run.clone());
    let op =
        [Op::Read, Op::Read, Op::Read, Op::Write, Op::Write, Op::Write, Op::Zero][rng.usize(..7)];
    Command { op, pages: start..run.end.min(start + rng.u64(1..=3)) }
}

/// The contents of `version` of `page`. Every 8-byte word holds both numbers, so that a stale,
/// misplaced or torn page is recognized. Version 0 is all zeros.
pub(super) fn stamp(page: u64, version: u32) -> Vec<u8> {
    let word = if version == 0 { 0 } else { page << 32 | u64::from(version) };
    word.to_le_bytes().repeat(PAGE / 8)
}

pub(super) fn slab_of(page: u64) -> usize {
    usize::try_from(page / SLAB_PAGES).expect("the volume is small")
}
