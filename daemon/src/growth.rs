//! Grows and shrinks swap that has a `--max`, by turning its areas on and off.
//!
//! Each area is a partition of the volume's device. The base areas, which cover `--size`, stay on,
//! except while [`PackedSwap`] recycles one. [`Areas`] decides when a further area is needed or can
//! go, and this module takes that area through these states:
//!
//! ```text
//! Clear ──grow──▶ Bidding ──donors hold it──▶ On
//!   ▲                │ no longer needed       │ shrink: swapoff
//!   │                ▼                        │
//!   └────────────── Off ◀─────────────────────┘
//!    delete any partition, then give up the slabs
//! ```
//!
//! Invariants:
//!
//! - An area is turned on only once donors hold all its slabs.
//! - An area's slabs are given up only once the kernel has no partition there.
//! - The kernel's list of swap areas says which are on, so the state file keeps nothing of this. A
//!   new worker treats each area that is not on as `Off`, and clears it.

use std::convert::Infallible;
use std::mem;
use std::path::Path;
use std::time::{Duration, Instant};

use swapmeet_allocator::{Areas, Change};
use swapmeet_protocol::Bytes;
use swapmeet_volume::SwapSlabs;
use tokio::time::sleep;

use crate::packed_swap::PackedSwap;
use crate::swap_area::{self, Partition};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(20);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const WARN_AFTER: Duration = Duration::from_secs(5);

pub(crate) struct Growth<'a> {
    device: &'a Path,
    priority: u16,
    areas: Areas,
    swap_slabs: Box<dyn SwapSlabs>,
    /// For each area of swap: true if the area is known to have neither a partition nor slabs.
    is_clear: Vec<bool>,
    /// When the bidding for the next area of swap began, if that bidding is under way.
    bidding_since: Option<Instant>,
    has_warned: bool,
    /// `None` for mirrored swap.
    packed: Option<PackedSwap<'a>>,
}

impl<'a> Growth<'a> {
    pub(crate) fn new(
        device: &'a Path,
        priority: u16,
        areas: Areas,
        swap_slabs: Box<dyn SwapSlabs>,
    ) -> Self {
        let is_clear = vec![false; areas.ranges().len()];
        let packed = areas.is_packed().then(|| PackedSwap::new(device, priority, &areas));
        Self {
            packed,
            device,
            priority,
            areas,
            swap_slabs,
            is_clear,
            bidding_since: None,
            has_warned: false,
        }
    }

    /// Resizes swap for ever. The future may be dropped at any step.
    pub(crate) async fn run(mut self) -> Infallible {
        loop {
            let pause =
                self.step().await.inspect_err(|error| log::warn!("cannot resize swap: {error:#}"));
            sleep(pause.unwrap_or(RETRY_INTERVAL)).await;
        }
    }

    /// Takes one step towards the size that swap should have. Returns how long to wait before the
    /// next.
    async fn step(&mut self) -> anyhow::Result<Duration> {
        if let Some(packed) = &mut self.packed {
            packed.end_any_stall(&*self.swap_slabs).await?;
        }
        let used = swap_area::usage(self.device.into(), self.is_clear.len()).await?;
        if let Some(packed) = &mut self.packed
            && packed.restore(&self.areas, &*self.swap_slabs, &used).await?
        {
            return Ok(Duration::ZERO);
        }
        let change = self.areas.decide(&used, Instant::now());
        let wanted = if let Some(Change::Grow(area, _)) = change { Some(area) } else { None };
        // An area that cannot be given back must not keep another from being added.
        let mut given_back = Ok(());
        for area in (self.areas.base_areas()..used.len()).filter(|&it| Some(it) != wanted) {
            if change == Some(Change::Shrink(area)) {
                given_back = given_back.and(self.shrink(area).await);
            } else if used[area].is_none() && !self.is_clear[area] {
                given_back = given_back.and(self.give_back(area).await);
            }
        }
        let Some(Change::Grow(area, bid)) = change else {
            self.bidding_since = None;
            if change.is_none() && self.recycle(&used).await {
                return given_back.map(|()| Duration::ZERO);
            }
            return given_back.map(|()| POLL_INTERVAL);
        };
        let Partition { bytes, .. } = self.partition(area);
        self.is_clear[area] = false;
        if self.swap_slabs.occupy(bytes.clone(), bid) {
            self.turn_on(area).await?;
            log::info!("swap has grown by {}", Bytes(bytes.end - bytes.start));
            self.bidding_since = None;
            return Ok(Duration::ZERO);
        }
        let is_late = self.bidding_since.get_or_insert(Instant::now()).elapsed() >= WARN_AFTER;
        if !mem::replace(&mut self.has_warned, is_late) && is_late {
            log::warn!("swap is filling up, and the pool has no room for it yet. Lend more");
        }
        // Dead slots may be what keeps the pool from having room.
        if is_late && self.recycle(&used).await {
            return Ok(Duration::ZERO);
        }
        Ok(if is_late { POLL_INTERVAL } else { BUSY_POLL_INTERVAL })
    }

    async fn turn_on(&self, area: usize) -> anyhow::Result<()> {
        let device = self.device.into();
        if self.packed.is_some() {
            return swap_area::turn_on_packed(device, &self.areas, [area], self.priority).await;
        }
        let priority = swap_area::priority_of(area, self.priority);
        swap_area::turn_on(device, Some(self.partition(area)), priority).await
    }

    /// Recycles an area of packed swap, if one is due. Returns true if an area has been turned off.
    async fn recycle(&mut self, used: &[Option<u64>]) -> bool {
        let Some(packed) = &mut self.packed else { return false };
        let Some(area) = packed.recycle(&self.areas, &*self.swap_slabs, used).await else {
            return false;
        };
        // The next step restores a base area. A further area is discarded here, because the next
        // step might turn it on again as it is.
        if area >= self.areas.base_areas() {
            self.clear(area);
        }
        true
    }

    /// Gives `area` back, although it is on.
    async fn shrink(&mut self, area: usize) -> anyhow::Result<()> {
        let Some(packed) = &mut self.packed else { return self.give_back(area).await };
        if packed.turn_off(&self.areas, area).await {
            let Partition { bytes, .. } = self.partition(area);
            log::info!("swap has given {} back", Bytes(bytes.end - bytes.start));
            self.clear(area);
        } else {
            self.areas.postpone_shrink();
        }
        Ok(())
    }

    /// Turns `area` off, deletes its partition, and only then gives up its slabs.
    async fn give_back(&mut self, area: usize) -> anyhow::Result<()> {
        let partition = self.partition(area);
        if swap_area::remove(self.device.into(), partition.clone()).await? {
            log::info!(
                "swap has given {} back",
                Bytes(partition.bytes.end - partition.bytes.start)
            );
        }
        self.clear(area);
        Ok(())
    }

    /// Gives up the slabs of `area`, which must have no partition.
    fn clear(&mut self, area: usize) {
        self.swap_slabs.vacate(self.partition(area).bytes);
        self.is_clear[area] = true;
    }

    fn partition(&self, area: usize) -> Partition {
        Partition::of(&self.areas, area)
    }
}
