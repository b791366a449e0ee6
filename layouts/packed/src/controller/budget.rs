//! Decides how much of the pool a packed volume should hold (P2).
//!
//! Room is counted in strips of data. Parity comes on top, and depends on the groups' shapes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use swapmeet_protocol::Price;
use swapmeet_protocol::limits::PAGE_BYTES;

use crate::log::Totals;
use crate::object::MAX_OBJECT_BYTES;
use crate::spec::{BUSY_FILL, PackedSpec, QUIET_FILL};

/// The room to keep ahead of what is stored, in the smallest slabs.
const HEADROOM_SLABS: u64 = 4;
/// A volume is *busy* while it is written faster than this, and for `QUIET_DELAY` after that.
const BUSY_STRIPS_PER_SECOND: u64 = 2;
const QUIET_DELAY: Duration = Duration::from_secs(4);
/// How much larger than those so far, in percent, the pages that swap has yet to write are
/// budgeted.
const SWAP_MARGIN: u64 = 125;
/// With fewer objects than this, their size says too little, and swap is budgeted as if
/// nothing compressed.
const MIN_SAMPLE_PAGES: u64 = 256;
/// The slots that swap which grows has on average, in percent of those in use. It keeps a quarter
/// of them free, and adds a quarter or more at a time.
const SWAP_SLOTS: u64 = 140;

pub(super) struct Budget {
    spec: PackedSpec,
    totals: Totals,
    /// The start of the second in which writes are being counted, and the bytes appended by then.
    window: (Instant, u64),
    busy_until: Instant,
    /// The end of each area of swap that is on or is being bid for, by its start, in bytes.
    areas: BTreeMap<u64, u64>,
    /// The start of the area that swap is bidding for, and its bid.
    bidding: Option<(u64, Price)>,
    /// True while areas may be on that `areas` lacks, as in a new worker.
    has_unknown_areas: bool,
}

/// How many strips of data the volume should have room for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Targets {
    /// With fewer, `--size` is not backed, or what is stored barely fits.
    pub(super) least: u64,
    /// With fewer, the volume may take even the room that the pool's repair needs.
    pub(super) promised: u64,
    /// With fewer, the volume bids for more.
    pub(super) wanted: u64,
    /// With more, the volume gives some back.
    pub(super) most: u64,
}

impl Budget {
    pub(super) fn new(spec: PackedSpec, now: Instant) -> Self {
        let (totals, areas, bidding) = Default::default();
        Self {
            spec,
            totals,
            window: (now, 0),
            busy_until: now,
            areas,
            bidding,
            has_unknown_areas: false,
        }
    }

    /// Takes the volume's latest figures.
    pub(super) fn update(&mut self, totals: Totals, now: Instant) {
        self.totals = totals;
        let (start, appended_before) = self.window;
        let busy_bytes = BUSY_STRIPS_PER_SECOND * self.spec.strip_bytes as u64;
        if totals.appended_bytes - appended_before > busy_bytes {
            self.busy_until = now + QUIET_DELAY;
            self.window = (now, totals.appended_bytes);
        } else if now - start >= Duration::from_secs(1) {
            self.window = (now, totals.appended_bytes);
        }
    }

    pub(super) fn targets(&self, now: Instant) -> Targets {
        let (spec, live_bytes, is_busy) =
            (&self.spec, self.totals.live_bytes, now < self.busy_until);
        let least = spec.base_strips().max(spec.strips_for(live_bytes, QUIET_FILL));
        let for_stored = spec.strips_for(live_bytes, if is_busy { BUSY_FILL } else { QUIET_FILL });
        let with_headroom = for_stored + HEADROOM_SLABS * spec.min_slab_strips;
        // A volume that cannot store more than `--size` has no use for headroom.
        let useful = if spec.pages > spec.base_pages { spec.max_strips() } else { least };
        let wanted = with_headroom.max(self.swap_strips()).min(useful).max(least);
        // The kernel may write to any area that is on, and its host stalls if that fails.
        let promised = match self.areas.is_empty() {
            true => spec.base_strips(),
            false => with_headroom.max(self.strips_for_swap(self.offered_bytes())).max(least),
        };
        let most = match (self.has_unknown_areas, is_busy) {
            (true, _) => u64::MAX,
            // A busy volume keeps more than it wants, since it may well want that again soon.
            (false, true) => wanted + wanted / 4,
            (false, false) => wanted,
        };
        Targets { least, promised, wanted, most }
    }

    /// The live bytes at which the volume has used up half its headroom, if it holds `strips`.
    pub(super) fn alarm_bytes(&self, strips: u64) -> u64 {
        let strips = strips.saturating_sub(HEADROOM_SLABS * self.spec.min_slab_strips / 2);
        Some(strips * self.spec.usable_strip_bytes() * BUSY_FILL / 100)
            .filter(|&bytes| bytes > self.totals.live_bytes)
            .unwrap_or(u64::MAX)
    }

    /// What more room is worth to a volume that holds `strips`: swap's own bid, or else a bid that
    /// rises as the free room runs out, as that of swap does.
    pub(super) fn bid(&self, strips: u64) -> Price {
        let room_bytes = strips * self.spec.usable_strip_bytes();
        let live_bytes = self.totals.live_bytes.min(room_bytes);
        let for_stored = swapmeet_allocator::bid_for_room(live_bytes, room_bytes - live_bytes);
        self.bidding.map_or(Price::LEAST, |(_, bid)| bid).max(for_stored)
    }

    /// Has the volume give no room back until the first call of [`Self::occupy`].
    pub(super) fn expect_areas(&mut self) {
        self.has_unknown_areas = true;
    }

    /// Budgets an area of swap. Returns true if the `strips` that the volume holds are enough.
    pub(super) fn occupy(&mut self, area: Range<u64>, bid: Price, strips: u64) -> bool {
        self.has_unknown_areas = false;
        self.areas.insert(area.start, area.end);
        let is_held = self.swap_strips() <= strips;
        if !is_held {
            self.bidding = Some((area.start, bid));
        } else {
            self.bidding.take_if(|(start, _)| *start == area.start);
        }
        is_held
    }

    /// Drops the budget of the areas of swap that start in `bytes`.
    pub(super) fn vacate(&mut self, bytes: Range<u64>) {
        self.areas.retain(|start, _| !bytes.contains(start));
        self.bidding.take_if(|(start, _)| bytes.contains(start));
    }

    /// The size that the volume offers: `--size`, or the areas of swap that are on if that is more.
    pub(super) fn offered_bytes(&self) -> u64 {
        let on =
            self.areas.iter().filter(|(start, _)| self.bidding.is_none_or(|it| it.0 != **start));
        on.map(|(start, end)| end - start)
            .sum::<u64>()
            .max(self.spec.base_pages * PAGE_BYTES as u64)
    }

    /// The room that the volume holds for each further byte of objects, in the long run.
    pub(super) fn room_per_byte(&self) -> f64 {
        let is_growing_swap =
            !self.areas.is_empty() && self.offered_bytes() < self.spec.pages * PAGE_BYTES as u64;
        let percent = if is_growing_swap { SWAP_SLOTS * SWAP_MARGIN / 100 } else { 100 };
        percent as f64 / QUIET_FILL as f64
    }

    /// The room for every area of swap to be wholly written. A failed write of swap can stall its
    /// host, so that room is held before the kernel is given the area.
    fn swap_strips(&self) -> u64 {
        self.strips_for_swap(self.areas.iter().map(|(start, end)| end - start).sum())
    }

    fn strips_for_swap(&self, bytes: u64) -> u64 {
        let pages = bytes / PAGE_BYTES as u64;
        // Pages of one repeated word take no room, and say nothing about the pages to come.
        let Totals { live_bytes, object_pages, .. } = self.totals;
        let page_bytes = match object_pages {
            _ if pages <= self.spec.base_pages => 0,
            ..MIN_SAMPLE_PAGES => MAX_OBJECT_BYTES as u64,
            _ => (live_bytes / object_pages * SWAP_MARGIN / 100).min(MAX_OBJECT_BYTES as u64),
        };
        self.spec.strips_for(pages * page_bytes, QUIET_FILL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Codec;

    const MIB: u64 = 1 << 20;

    #[test]
    fn swap_is_promised_the_room_for_the_areas_that_are_on_and_keeps_it_in_a_new_worker() {
        let spec = PackedSpec::new(16 * MIB, 1024 * MIB, 2, Codec::Zstd).unwrap();
        let now = Instant::now();
        let mut budget = Budget::new(spec, now);
        assert_eq!(budget.targets(now).promised, spec.base_strips());
        budget.expect_areas();
        assert_eq!(budget.targets(now).most, u64::MAX);

        assert!(budget.occupy(0..256 * MIB, Price::LEAST, u64::MAX));
        let on = budget.targets(now);
        assert_eq!((on.promised, on.most), (on.wanted, on.wanted));
        assert!(!budget.occupy(256 * MIB..512 * MIB, Price::LEAST, on.wanted));
        let bidding = budget.targets(now);
        assert!(bidding.promised == on.promised && bidding.wanted > on.wanted);
    }
}
