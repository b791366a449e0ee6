//! What packed swap needs beyond growing and shrinking: its budgets, its base and its dead slots.
//!
//! [`Recycling`] decides when an area stores too many dead slots. The area is then turned off, its
//! partition is deleted, and its pages are discarded, in that order. A base area is turned on again
//! at once. `growth.rs` turns a further area on again if it is needed.
//!
//! Invariants:
//!
//! - Pages are discarded only where the kernel has no partition, and so no slot in use.
//! - The state file keeps nothing of this. A new worker budgets each area that is on, and if any
//!   is on, turns on the base areas that are off.
//! - A base area that someone else turns off, as with `swapoff -a`, is left as it is.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use swapmeet_allocator::{Areas, Contents, Recycling};
use swapmeet_protocol::{Bytes, Price};
use swapmeet_volume::SwapSlabs;

use crate::swap_area::{self, Partition, Pressure};

/// The shortest time between two counts of what the areas store.
const COUNT_INTERVAL: Duration = Duration::from_secs(1);
/// The time between two counts is at least this many times what a count takes.
const PAUSE_PER_COUNT: u32 = 100;
/// How long after a refused write the pool still counts as full.
const FULL_FOR: Duration = Duration::from_secs(10);
/// How long writes must go on being refused before the kernel is shown that swap is full.
const STALL_LIMIT: Duration = Duration::from_secs(15);

/// Turns on all the base areas of packed swap. If one fails, the others are turned off again.
pub(crate) fn turn_base_on(
    device: PathBuf,
    areas: &Areas,
    swap_slabs: &dyn SwapSlabs,
    priority: u16,
) -> impl Future<Output = anyhow::Result<()>> + 'static {
    let base = 0..areas.base_areas();
    for bytes in &areas.ranges()[base.clone()] {
        // The room for `--size` is always held, so there is nothing to wait for.
        swap_slabs.occupy(bytes.clone(), Price::ZERO);
    }
    let turning_on = swap_area::turn_on_packed(device.clone(), areas, base, priority);
    async move {
        let turned_on = turning_on.await;
        if turned_on.is_err() && swap_area::may_be_on(&device) {
            let _ = swap_area::vacate(device).await;
        }
        turned_on
    }
}

/// The state that one worker keeps for packed swap.
pub(crate) struct PackedSwap<'a> {
    device: &'a Path,
    priority: u16,
    /// For each area: true if it is on, and the pool is known to hold the room for it.
    is_budgeted: Vec<bool>,
    /// For each base area: true if it must be turned on. `None` before the first step.
    is_due: Option<Vec<bool>>,
    recycling: Recycling,
    next_count: Instant,
    /// How many writes the volume had refused at the last step, and when that number last rose.
    refusals: (u64, Option<Instant>),
    /// Since when writes have been refused, with no pause of `FULL_FOR`.
    refused_since: Option<Instant>,
    /// Why an area could last not be turned off. The same reason is not logged twice in a row.
    last_obstacle: String,
}

impl<'a> PackedSwap<'a> {
    pub(crate) fn new(device: &'a Path, priority: u16, areas: &Areas) -> Self {
        Self {
            device,
            priority,
            is_budgeted: vec![false; areas.ranges().len()],
            is_due: None,
            recycling: Recycling::default(),
            next_count: Instant::now(),
            refusals: (0, None),
            refused_since: None,
            last_obstacle: String::new(),
        }
    }

    /// Notes any refused writes. If they go on, the host is stalled, so this makes its swap full.
    pub(crate) async fn end_any_stall(&mut self, swap_slabs: &dyn SwapSlabs) -> anyhow::Result<()> {
        let (refused, now) = (swap_slabs.refused_writes(), Instant::now());
        if refused == self.refusals.0 {
            return Ok(());
        }
        let since = self.refused_since.filter(|_| self.is_pool_full()).unwrap_or(now);
        (self.refusals, self.refused_since) = ((refused, Some(now)), Some(since));
        if now < since + STALL_LIMIT {
            return Ok(());
        }
        log::warn!("swap counts as full, so the kernel may kill a process. Lend more");
        self.refused_since = None;
        swap_area::fill_slots(self.device.into()).await
    }

    fn is_pool_full(&self) -> bool {
        self.refusals.1.is_some_and(|last| last.elapsed() < FULL_FOR)
    }

    /// Budgets the areas that are on, and turns on the base areas that should be. `used` has each
    /// area's bytes in use, or `None` if it is off. Returns true if that has changed.
    pub(crate) async fn restore(
        &mut self,
        areas: &Areas,
        swap_slabs: &dyn SwapSlabs,
        used: &[Option<u64>],
    ) -> anyhow::Result<bool> {
        let bid = areas.bid(used);
        for (area, bytes) in areas.ranges().iter().enumerate() {
            self.is_budgeted[area] = used[area].is_some()
                && (self.is_budgeted[area] || swap_slabs.occupy(bytes.clone(), bid));
        }
        let is_any_on = used.iter().any(Option::is_some);
        let is_due = self.is_due.get_or_insert_with(|| vec![is_any_on; areas.base_areas()]);
        let mut has_changed = false;
        for (area, is_due) in is_due.iter_mut().enumerate() {
            let partition = Partition::of(areas, area);
            // A base area has no partition only in the course of being recycled, perhaps by the
            // helper of a worker that has died.
            if used[area].is_none()
                && (*is_due
                    || is_any_on && !swap_area::has_partition(self.device, &partition).await?)
            {
                *is_due = true;
                swap_area::remove(self.device.into(), partition.clone()).await?;
                swap_slabs.vacate(partition.bytes.clone());
                // Do not wait for the room, because `--size` must be on even if the pool is full.
                swap_slabs.occupy(partition.bytes, bid);
                swap_area::turn_on_packed(self.device.into(), areas, [area], self.priority).await?;
                has_changed = true;
            }
            *is_due = false;
        }
        Ok(has_changed)
    }

    /// Turns off an area that stores too many dead slots, and deletes its partition. Returns that
    /// area, if there was one. [`Self::restore`] discards the pages of a base area, and the caller
    /// those of any other.
    pub(crate) async fn recycle(
        &mut self,
        areas: &Areas,
        swap_slabs: &dyn SwapSlabs,
        used: &[Option<u64>],
    ) -> Option<usize> {
        let now = Instant::now();
        if now < self.next_count {
            return None;
        }
        let contents = Vec::from_iter(areas.ranges().iter().zip(used).map(|(bytes, used)| {
            let live_bytes = (*used)?;
            Some(Contents { live_bytes, stored_bytes: swap_slabs.stored_bytes(bytes.clone())? })
        }));
        self.next_count = now + COUNT_INTERVAL.max(now.elapsed() * PAUSE_PER_COUNT);
        let area = self.recycling.decide(&contents, now)?;
        let Contents { live_bytes, stored_bytes } = contents[area]?;
        self.turn_off(areas, area).await.then(|| {
            let dead = Bytes(stored_bytes.saturating_sub(live_bytes));
            log::info!("discarding {dead} of swap that the kernel has freed");
            area
        })
    }

    /// Turns `area` off and deletes its partition, if that is safe now. Returns true if it has.
    pub(crate) async fn turn_off(&mut self, areas: &Areas, area: usize) -> bool {
        let is_pool_full = self.is_pool_full();
        let partition = Partition::of(areas, area);
        let pressure = Pressure {
            is_pool_full,
            is_under_load: self.recycling.is_under_load(),
            expected_bytes: areas.expected_growth_bytes(),
        };
        let removed = swap_area::remove_if_safe(self.device.into(), partition, pressure).await;
        // The helper may have turned the area off even if it has failed.
        if let Some(is_due) = self.is_due.as_mut().and_then(|base| base.get_mut(area)) {
            *is_due = true;
        }
        let Err(error) = removed else { return true };
        let obstacle = format!("{error:#}");
        if obstacle != self.last_obstacle {
            log::info!("an area of swap that is mostly unused stays on for now: {obstacle}");
            self.last_obstacle = obstacle;
        }
        false
    }
}
