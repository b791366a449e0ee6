//! Decides when swap grows by another area, when it gives one back, and what it bids.
//!
//! A swap volume is divided into *areas*, which the kernel uses as separate swap devices. Each area
//! is either on, with its slabs held, or off, with none.
//!
//! ```text
//!      Grow: free swap is below the headroom
//! off ---------------------------------------> on
//!     <---------------------------------------
//!      Shrink: nearly empty, and not needed for `SHRINK_DELAY`
//! ```
//!
//! The *headroom* is the free swap to keep ahead of need. It grows with the swap in use and with
//! the rate at which swap fills. The caller carries out each [`Change`], and reports which areas
//! are on.
//!
//! Invariants:
//!
//! - The areas' ranges never change.
//! - The *base* areas, which cover `--size`, never shrink, and nothing grows unless they are all
//!   on. A mirrored volume has one base area, and a packed volume has a few.
//! - A shrink must leave 1.5 times the headroom, so that it does not cause the next growth.

mod recycling;

use std::ops::Range;
use std::time::{Duration, Instant};

use swapmeet_protocol::Price;

pub use self::recycling::{Contents, Recycling};

/// The most areas after the base. Linux allows fewer than 32 swap areas on the whole host.
const MAX_FURTHER_AREAS: u64 = 16;
/// The smallest size of an area after the base, except that the last may be shorter.
const MIN_STEP_BYTES: u64 = 8 << 20;
/// The most areas into which a packed volume's `--size` is divided.
const MAX_BASE_AREAS: u64 = 4;
/// The smallest of the areas into which a packed volume's `--size` is divided.
const MIN_BASE_AREA_BYTES: u64 = 4 << 20;
/// The smallest of a packed volume's further areas. Turning an area on takes about as long whatever
/// its size, so with smaller ones a small `--size` grows more slowly than swap fills.
const MIN_PACKED_STEP_BYTES: u64 = 32 << 20;
/// The least that a further area of a packed volume adds to the areas before it.
const MIN_GROWTH_PERCENT: u64 = 25;
/// The unit in which the kernel hands out and discards an area's slots.
const CLUSTER_BYTES: u64 = 2 << 20;
/// How long some area must have been spare before swap shrinks. After that, all spare areas are
/// given back one by one, with no further delay.
const SHRINK_DELAY: Duration = Duration::from_secs(10);
/// The headroom covers this many seconds of growth at the recent fill rate. The estimate of that
/// rate decays with the same time constant.
const FORECAST_SECONDS: f64 = 10.0;

/// A swap volume's division into areas, and the state that decides when to grow and shrink.
#[derive(Clone, Debug)]
pub struct Areas {
    /// Each area's range of bytes in the volume.
    ranges: Vec<Range<u64>>,
    /// How many areas, from the first on, cover `--size`.
    base_areas: usize,
    /// True if the volume stores only the pages that are written, dead slots included.
    is_packed: bool,
    /// Since when there has been an area that could be given back.
    spare_since: Option<Instant>,
    /// The bytes in use at the last decision, and the time of that decision.
    last: Option<(u64, Instant)>,
    /// The recent peak rate at which swap has filled.
    bytes_per_second: f64,
}

/// What to do to an area: one part of a swap volume, which the kernel uses as a swap device of its
/// own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// Get the slabs of the area with this index, at this bid, and turn the area on.
    Grow(usize, Price),
    /// Turn off the area with this index, and give its slabs back.
    Shrink(usize),
}

impl Areas {
    /// Divides a volume of `max_bytes`, of which the first area covers `base_bytes`. The same sizes
    /// must always give the same areas, because the state file relies on that.
    pub fn new(base_bytes: u64, max_bytes: u64, slab_bytes: u64) -> Self {
        let base = base_bytes.next_multiple_of(slab_bytes).min(max_bytes);
        let step = (max_bytes - base).div_ceil(MAX_FURTHER_AREAS).max(MIN_STEP_BYTES);
        let step = step.max(base / 2).next_multiple_of(slab_bytes);
        let starts =
            (0..).map(|n| base + n * step).take_while(|&start| start + (1 << 20) <= max_bytes);
        let further = starts.map(|start| start..max_bytes.min(start + step));
        let ranges = std::iter::once(0..base).chain(further).collect();
        Self::of(ranges, 1, false)
    }

    /// Divides a packed volume of `max_bytes`. A few areas cover `base_bytes`, so that one can be
    /// off while the others are on. Each further area is a fixed share of all that come before it,
    /// because the pool must hold room for a whole area before the area is turned on. The same
    /// sizes must always give the same areas, because a new worker finds them on.
    pub fn packed(base_bytes: u64, max_bytes: u64) -> Self {
        let base = base_bytes.min(max_bytes);
        let parts = (base / MIN_BASE_AREA_BYTES).clamp(1, MAX_BASE_AREAS);
        let part = base / parts / CLUSTER_BYTES * CLUSTER_BYTES;
        let end = |area| if area + 1 == parts { base } else { (area + 1) * part };
        let mut ranges = Vec::from_iter((0..parts).map(|area| area * part..end(area)));
        let further = (MIN_GROWTH_PERCENT..)
            .map(|percent| geometric_ranges(base..max_bytes, percent))
            .find(|further| further.len() as u64 <= MAX_FURTHER_AREAS);
        let base_areas = ranges.len();
        ranges.extend(further.into_iter().flatten());
        Self::of(ranges, base_areas, true)
    }

    fn of(ranges: Vec<Range<u64>>, base_areas: usize, is_packed: bool) -> Self {
        Self { ranges, base_areas, is_packed, spare_since: None, last: None, bytes_per_second: 0.0 }
    }

    /// How many areas, from the first on, cover `--size`.
    pub fn base_areas(&self) -> usize {
        self.base_areas
    }

    /// True if these areas were made by [`Self::packed`].
    pub fn is_packed(&self) -> bool {
        self.is_packed
    }

    /// The bid for the room of any area, given `used` as for [`Self::decide`].
    pub fn bid(&self, used: &[Option<u64>]) -> Price {
        let on = self.ranges.iter().zip(used).filter(|(_, used)| used.is_some());
        let offered: u64 = on.map(|(bytes, _)| bytes.end - bytes.start).sum();
        let taken = used.iter().flatten().sum::<u64>().min(offered);
        bid_for_room(taken, offered - taken)
    }

    /// Makes the next shrink wait for `SHRINK_DELAY` again, because the last one was refused.
    pub fn postpone_shrink(&mut self) {
        self.spare_since = None;
    }

    /// Each area's range of bytes in the volume.
    pub fn ranges(&self) -> &[Range<u64>] {
        &self.ranges
    }

    /// Returns the change to make now, if any. `used` has an entry for each area: its bytes in use,
    /// or `None` if the area is off.
    pub fn decide(&mut self, used: &[Option<u64>], now: Instant) -> Option<Change> {
        let expected = self.forecast_growth(used.iter().flatten().sum(), now);
        let bytes = |area: usize| self.ranges[area].end - self.ranges[area].start;
        let on = || (0..).zip(used).filter_map(|(area, used)| Some((area, (*used)?)));
        let offered: u64 = on().map(|(area, _)| bytes(area)).sum();
        let taken = on().map(|(_, used)| used).sum::<u64>().min(offered);
        // Grow before the room is needed, since growing itself takes memory and time.
        let base: u64 = (0..self.base_areas).map(bytes).sum();
        let headroom = (base / 2).max(taken / 4).max(expected.min(base.max(taken)));
        let is_spare = |&(area, used): &(usize, u64)| {
            area >= self.base_areas
                && used <= bytes(area) / 8
                && offered - taken >= bytes(area) + headroom * 3 / 2
        };
        let spare = on().filter(is_spare).last().map(|(area, _)| area);
        let since = self.spare_since.unwrap_or(now);
        self.spare_since = spare.and(Some(since));
        if offered - taken < headroom && used.get(..self.base_areas)?.iter().all(Option::is_some) {
            let area = used.iter().position(Option::is_none)?;
            return Some(Change::Grow(area, bid_for_room(taken, offered - taken)));
        }
        spare.filter(|_| now >= since + SHRINK_DELAY).map(Change::Shrink)
    }

    /// Updates the fill rate, and returns [`Self::expected_growth_bytes`].
    fn forecast_growth(&mut self, taken: u64, now: Instant) -> u64 {
        if let Some((before, then)) = self.last.replace((taken, now)) {
            let seconds = (now - then).as_secs_f64();
            let rate = taken.saturating_sub(before) as f64 / seconds.max(1.0);
            self.bytes_per_second =
                rate.max(self.bytes_per_second * (-seconds / FORECAST_SECONDS).exp());
        }
        self.expected_growth_bytes()
    }

    /// How many more bytes may be in use within `FORECAST_SECONDS` of the last decision.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    pub fn expected_growth_bytes(&self) -> u64 {
        (self.bytes_per_second * FORECAST_SECONDS) as u64
    }
}

/// Divides `bytes` into ranges that each add `percent` to all the bytes before them.
fn geometric_ranges(bytes: Range<u64>, percent: u64) -> Vec<Range<u64>> {
    let (mut ranges, mut start) = (Vec::new(), bytes.start);
    while bytes.end - start >= 1 << 20 {
        let step =
            (start / 100 * percent).max(MIN_PACKED_STEP_BYTES).next_multiple_of(CLUSTER_BYTES);
        let end = bytes.end.min(start.saturating_add(step));
        ranges.push(start..end);
        start = end;
    }
    ranges
}

/// The bid for more room for swap: the expected stall, divided by the GiB of swap that are still
/// free. A host whose swap is full stalls outright, one second per second, and the chance of that
/// is taken to be the fraction of swap in use.
pub fn bid_for_room(taken_bytes: u64, free_bytes: u64) -> Price {
    let chance = taken_bytes as f64 / (taken_bytes + free_bytes).max(1) as f64;
    Price::new(chance * f64::from(1 << 30) / free_bytes.max(1 << 20) as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn areas_cover_the_volume_in_whole_slabs_and_stay_few() {
        let cut = |base, max| Areas::new(base * MIB, max * MIB, 2 * MIB).ranges;
        assert_eq!(cut(17, 17), std::slice::from_ref(&(0..17 * MIB)));
        assert_eq!(
            cut(17, 41),
            [0..18, 18..28, 28..38, 38..41].map(|it| it.start * MIB..it.end * MIB)
        );
        assert_eq!(cut(16, 1 << 20).len(), 17);
    }

    #[test]
    fn packed_areas_cover_the_volume_stay_few_and_stay_in_proportion() {
        let sizes = [1, 5, 16, 17, 100, 4 << 10, 32 << 10, 2 << 20].map(|mib| mib * MIB + 4096);
        for (base, max) in sizes.iter().flat_map(|&base| sizes.map(|max| (base, max.max(base)))) {
            let Areas { ranges, base_areas, .. } = Areas::packed(base, max);
            assert!(ranges.len() <= 20 && ranges[0].start == 0, "{ranges:?}");
            assert!(ranges.windows(2).all(|pair| pair[0].end == pair[1].start), "{ranges:?}");
            assert!(ranges.iter().all(|it| it.end - it.start >= MIB && it.end % 4096 == 0));
            assert_eq!(ranges[base_areas - 1].end, base);
            assert!(max - ranges[ranges.len() - 1].end < MIB);
            let is_in_proportion = |it: &Range<u64>| it.end <= it.start * 5 / 2 + 32 * MIB;
            assert!(ranges[base_areas..].iter().all(is_in_proportion), "{ranges:?}");
        }
        // A new worker, perhaps of a later release, must arrive at the areas that are on.
        let ends = Areas::packed(16 * MIB, 256 * MIB).ranges.into_iter().map(|it| it.end / MIB);
        assert_eq!(Vec::from_iter(ends), [4, 8, 12, 16, 48, 80, 112, 144, 180, 226, 256]);
    }

    #[test]
    fn the_base_of_packed_swap_never_shrinks_and_nothing_grows_without_all_of_it() {
        let (mut areas, now) = (Areas::packed(16 * MIB, 24 * MIB), Instant::now());
        let (empty, full) = (Some(0), Some(4 * MIB));
        for seconds in [0, 100] {
            let now = now + Duration::from_secs(seconds);
            assert_eq!(areas.decide(&[empty, empty, empty, empty, None], now), None);
        }
        let now = now + Duration::from_secs(200);
        assert_eq!(areas.decide(&[full, None, full, full, None], now), None);
        let change = areas.decide(&[full, empty, full, full, None], now);
        assert!(matches!(change, Some(Change::Grow(4, _))));
    }

    #[test]
    fn swap_grows_before_it_is_full_bids_more_as_it_fills_and_shrinks_after_a_while() {
        let (mut areas, now) = (Areas::new(64 * MIB, 128 * MIB, 2 * MIB), Instant::now());
        let mut decide = |used: [Option<u64>; 3], seconds| {
            areas
                .decide(&used.map(|it| it.map(|mib| mib * MIB)), now + Duration::from_secs(seconds))
        };
        assert_eq!(decide([Some(10), None, None], 0), None);
        assert_eq!(decide([Some(30), None, None], 100), None, "it fills slowly");
        let [Some(Change::Grow(1, early)), Some(Change::Grow(1, late))] =
            [34, 60].map(|used| decide([Some(used), None, Some(32)], 100))
        else {
            panic!("it does not grow")
        };
        assert!(late > early);
        assert_eq!(decide([Some(1), Some(1), Some(9)], 200), None);
        assert_eq!(decide([Some(1), Some(1), Some(9)], 210), Some(Change::Shrink(1)));
        assert_eq!(decide([Some(60), Some(0), Some(0)], 220), None);
        assert_eq!(decide([None; 3], 300), None);
        assert_eq!(decide([Some(0), None, None], 400), None);
        assert!(decide([Some(8), None, None], 401).is_some(), "it fills fast");
    }
}
