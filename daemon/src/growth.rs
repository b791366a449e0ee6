//! Grows and shrinks swap that has a `--max`. Each area is a partition of its device.
//!
//! An area is turned on only once donors hold it, and its slabs go only once the kernel has no
//! partition there. What the kernel lists is the truth, so a new worker needs no notes of this.

use std::convert::Infallible;
use std::mem;
use std::path::Path;
use std::time::{Duration, Instant};

use swapmeet_allocator::{Areas, Change};
use swapmeet_protocol::Bytes;
use swapmeet_volume::SwapSlabs;
use tokio::time::sleep;

use crate::swap_area::{self, Partition};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(20);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const COMPLAIN_AFTER: Duration = Duration::from_secs(5);

pub(crate) struct Growth<'a> {
    device: &'a Path,
    priority: u16,
    areas: Areas,
    swap_slabs: Box<dyn SwapSlabs>,
    /// By area: whether it is known to have neither a partition nor slabs.
    is_clear: Vec<bool>,
    /// Since when it has been bidding for an area.
    wanting_since: Option<Instant>,
    has_complained: bool,
}

impl<'a> Growth<'a> {
    pub(crate) fn new(
        device: &'a Path,
        priority: u16,
        areas: Areas,
        swap_slabs: Box<dyn SwapSlabs>,
    ) -> Self {
        let is_clear = vec![false; areas.ranges().len()];
        Self {
            device,
            priority,
            areas,
            swap_slabs,
            is_clear,
            wanting_since: None,
            has_complained: false,
        }
    }

    /// It may be cancelled, and run again.
    pub(crate) async fn run(&mut self) -> Infallible {
        loop {
            let pause =
                self.step().await.inspect_err(|error| log::warn!("cannot resize swap: {error:#}"));
            sleep(pause.unwrap_or(RETRY_INTERVAL)).await;
        }
    }

    /// Returns how soon to look again.
    async fn step(&mut self) -> anyhow::Result<Duration> {
        let used = swap_area::usage(self.device.into(), self.is_clear.len()).await?;
        let change = self.areas.decide(&used, Instant::now());
        let wanted = if let Some(Change::Grow(area, _)) = change { Some(area) } else { None };
        // An area that cannot be given back must not keep another from being added.
        let mut given_back = Ok(());
        for area in (1..used.len()).filter(|&it| Some(it) != wanted) {
            if used[area].is_none() && !self.is_clear[area] || change == Some(Change::Shrink(area))
            {
                given_back = given_back.and(self.give_back(area).await);
            }
        }
        let Some(Change::Grow(area, bid)) = change else {
            self.wanting_since = None;
            return given_back.map(|()| POLL_INTERVAL);
        };
        let Partition { bytes, .. } = self.partition(area);
        self.is_clear[area] = false;
        if self.swap_slabs.occupy(bytes.clone(), bid) {
            // Later areas fill last, so they are the first to be empty again.
            let priority = self.priority.saturating_sub(area.try_into()?);
            swap_area::turn_on(self.device.into(), Some(self.partition(area)), priority).await?;
            log::info!("swap has grown by {}", Bytes(bytes.end - bytes.start));
            self.wanting_since = None;
            return Ok(Duration::ZERO);
        }
        let is_late = self.wanting_since.get_or_insert(Instant::now()).elapsed() >= COMPLAIN_AFTER;
        if !mem::replace(&mut self.has_complained, is_late) && is_late {
            log::warn!("swap is filling up, and the pool has no room for it yet. Lend more");
        }
        Ok(if is_late { POLL_INTERVAL } else { BUSY_POLL_INTERVAL })
    }

    async fn give_back(&mut self, area: usize) -> anyhow::Result<()> {
        let partition = self.partition(area);
        if swap_area::remove(self.device.into(), partition.clone()).await? {
            log::info!(
                "swap has given {} back",
                Bytes(partition.bytes.end - partition.bytes.start)
            );
        }
        self.swap_slabs.vacate(partition.bytes);
        self.is_clear[area] = true;
        Ok(())
    }

    fn partition(&self, area: usize) -> Partition {
        Partition::of(&self.areas, area)
    }
}
