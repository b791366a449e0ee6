//! When swap grows by another area, when it gives one back, and what it bids.

use std::ops::Range;
use std::time::{Duration, Instant};

use swapmeet_protocol::Price;

/// A kernel takes fewer than 32 in all.
const MAX_FURTHER_AREAS: u64 = 16;
const LEAST_STEP_BYTES: u64 = 8 << 20;
/// How long it must have had an area to spare. After that, all such go one by one.
const LINGER: Duration = Duration::from_secs(10);
/// It keeps room for so many seconds at the pace of late, and forgets a pace about as fast.
const FORESIGHT: f64 = 10.0;

/// How a swap volume is cut up. The first area is always on.
#[derive(Clone, Debug)]
pub struct Areas {
    /// The bytes of each.
    ranges: Vec<Range<u64>>,
    /// Since when there has been one that could be given back.
    spare_since: Option<Instant>,
    /// What was in use at the last decision, and when that was.
    last: Option<(u64, Instant)>,
    bytes_per_second: f64,
}

/// What to do to an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// Get its slabs at this bid, and turn it on.
    Grow(usize, Price),
    /// Turn it off, and give its slabs back.
    Shrink(usize),
}

impl Areas {
    /// The state file relies on the same volume always being cut up the same way.
    pub fn new(base_bytes: u64, max_bytes: u64, slab_bytes: u64) -> Self {
        let base = base_bytes.next_multiple_of(slab_bytes).min(max_bytes);
        let step = (max_bytes - base).div_ceil(MAX_FURTHER_AREAS).max(LEAST_STEP_BYTES);
        let step = step.max(base / 2).next_multiple_of(slab_bytes);
        let starts =
            (0..).map(|n| base + n * step).take_while(|&start| start + (1 << 20) <= max_bytes);
        let further = starts.map(|start| start..max_bytes.min(start + step));
        let ranges = std::iter::once(0..base).chain(further).collect();
        Self { ranges, spare_since: None, last: None, bytes_per_second: 0.0 }
    }

    /// The bytes of each.
    pub fn ranges(&self) -> &[Range<u64>] {
        &self.ranges
    }

    /// `used` has the bytes in use of each area that is on.
    pub fn decide(&mut self, used: &[Option<u64>], now: Instant) -> Option<Change> {
        let expected = self.foresee(used.iter().flatten().sum(), now);
        let bytes = |area: usize| self.ranges[area].end - self.ranges[area].start;
        let on = || (0..).zip(used).filter_map(|(area, used)| Some((area, (*used)?)));
        let offered: u64 = on().map(|(area, _)| bytes(area)).sum();
        let taken = on().map(|(_, used)| used).sum::<u64>().min(offered);
        // Room must be had before it is needed, since getting it takes memory and time.
        let headroom = (bytes(0) / 2).max(taken / 4).max(expected.min(bytes(0).max(taken)));
        let is_spare = |&(area, used): &(usize, u64)| {
            area > 0 && used <= bytes(area) / 8 && offered - taken >= bytes(area) + headroom * 3 / 2
        };
        let spare = on().filter(is_spare).last().map(|(area, _)| area);
        let since = self.spare_since.unwrap_or(now);
        self.spare_since = spare.and(Some(since));
        if offered - taken < headroom && used.first()?.is_some() {
            let area = used.iter().position(Option::is_none)?;
            return Some(Change::Grow(area, bid(taken, offered - taken)));
        }
        spare.filter(|_| now >= since + LINGER).map(Change::Shrink)
    }

    /// How much more may soon be in use.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    fn foresee(&mut self, taken: u64, now: Instant) -> u64 {
        if let Some((before, then)) = self.last.replace((taken, now)) {
            let seconds = (now - then).as_secs_f64();
            let pace = taken.saturating_sub(before) as f64 / seconds.max(1.0);
            self.bytes_per_second = pace.max(self.bytes_per_second * (-seconds / FORESIGHT).exp());
        }
        (self.bytes_per_second * FORESIGHT) as u64
    }
}

/// A host whose swap is full stalls outright, a second each second. The chance of that is taken to
/// be the share that is in use, and the GiB that avert it those that are left.
fn bid(taken_bytes: u64, free_bytes: u64) -> Price {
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
