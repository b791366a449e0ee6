//! Follows how a cgroup's idle pages dwindle, and forecasts what offloading them would cost.

use std::time::{Duration, Instant};

use swapmeet_protocol::Price;
use swapmeet_protocol::limits::PAGE_BYTES;

use super::{MIN_STEP_BYTES, Usage};

/// The shortest and the longest time between two counts. Later counts are further apart, so that
/// they can tell lower rates from none.
const COUNT_INTERVALS: [Duration; 2] = [Duration::from_secs(15), Duration::from_secs(600)];
/// The time between two scans is at least this many times what a scan takes.
const PAUSE_PER_SCAN: u32 = 100;
/// A watch that has found nothing idle ends after this long, to find what has gone cold since.
const FRUITLESS_WATCH: Duration = Duration::from_secs(90);
/// A watch that has found less than one in `LITTLE_DIVISOR` resident pages idle ends after this
/// long, for the same reason.
const POOR_WATCH: Duration = Duration::from_secs(1200);
const LITTLE_DIVISOR: u64 = 128;
/// One in this many idle pages is left in RAM, and at least `MIN_MARGIN_BYTES`. Once the kernel
/// finds few idle pages, it takes those in use.
const MARGIN_DIVISOR: u64 = 32;
const MIN_MARGIN_BYTES: u64 = 2 << 20;

/// What has been seen of a cgroup since its accessed bits were cleared.
#[derive(Clone, Debug)]
pub(super) struct Watch {
    since: Instant,
    /// How long the watch may last.
    limit: Duration,
    first_resident_bytes: u64,
    next_count: Instant,
    /// The earliest time to which the next count can be brought forward.
    soonest_count: Instant,
    last_count: Option<Count>,
    forecast: Option<Forecast>,
}

#[derive(Clone, Copy, Debug)]
struct Count {
    idle_bytes: u64,
    usage: Usage,
    time: Instant,
}

/// What would follow from offloading a cgroup's idle pages.
#[derive(Clone, Copy, Debug)]
pub(super) struct Forecast {
    /// How much could be taken.
    pub(super) bytes: u64,
    /// How long those pages have not been touched.
    pub(super) idle_for: Duration,
    /// The share of time for which the cgroup would wait for them.
    pub(super) stall: f64,
    /// That stall for each GiB.
    pub(super) price: Price,
}

impl Watch {
    pub(super) fn new(usage: Usage, limit: Duration, start: Instant, now: Instant) -> Self {
        Self {
            since: now,
            limit,
            first_resident_bytes: usage.resident_bytes,
            next_count: soonest_scan(start, now),
            soonest_count: soonest_scan(start, now),
            last_count: None,
            forecast: None,
        }
    }

    pub(super) fn is_count_due(&self, now: Instant) -> bool {
        now >= self.next_count
    }

    /// True if the idle pages of the last count are likely to be there still: it is recent, and the
    /// cgroup has freed no more than their margin since.
    pub(super) fn is_fresh(&self, usage: Usage, now: Instant) -> bool {
        self.last_count.is_some_and(|count| {
            let freed_bytes = count.usage.resident_bytes.saturating_sub(usage.resident_bytes);
            now - count.time < COUNT_INTERVALS[0]
                && freed_bytes + takeable_bytes(count.idle_bytes) <= count.idle_bytes
        })
    }

    pub(super) fn count_soon(&mut self) {
        self.next_count = self.soonest_count;
    }

    /// `None` until there have been two counts, and while too little is idle.
    pub(super) fn forecast(&self) -> Option<Forecast> {
        self.forecast
    }

    /// True if the last count was made once the watch had lasted as long as it may.
    pub(super) fn is_at_its_limit(&self) -> bool {
        self.last_count.is_some_and(|it| it.time - self.since >= self.limit)
    }

    /// True if the cgroup has grown by more than this watch has found idle, and a scan may be made.
    pub(super) fn is_outgrown(&self, usage: Usage, now: Instant) -> bool {
        let unwatched_bytes = usage.resident_bytes.saturating_sub(self.first_resident_bytes);
        let is_more = |it: Count| takeable_bytes(unwatched_bytes) > takeable_bytes(it.idle_bytes);
        now >= self.soonest_count && self.last_count.is_some_and(is_more)
    }

    /// True if this watch, which has just found `idle_bytes`, has found too little to go on.
    pub(super) fn is_fruitless(&self, idle_bytes: u64, usage: Usage, now: Instant) -> bool {
        let (bytes, age) = (takeable_bytes(idle_bytes), now - self.since);
        bytes == 0 && age >= FRUITLESS_WATCH
            || bytes < usage.resident_bytes / LITTLE_DIVISOR && age >= POOR_WATCH
    }

    pub(super) fn record(
        &mut self,
        idle_bytes: u64,
        usage: Usage,
        refault_time: Duration,
        start: Instant,
        now: Instant,
    ) {
        let idle_for = now - self.since;
        self.soonest_count = soonest_scan(start, now);
        self.next_count = self.soonest_count.max(now + COUNT_INTERVALS[1].min(idle_for / 3));
        let count = Count { idle_bytes, usage, time: now };
        let touches = self.last_count.replace(count).and_then(|last| count.touch_rate_since(last));
        let bytes = takeable_bytes(idle_bytes);
        self.forecast = touches.filter(|_| bytes > 0).map(|touches| {
            let stall = touches * refault_time.as_secs_f64();
            let price = Price::new(stall * f64::from(1 << 30) / idle_bytes as f64);
            Forecast { bytes, idle_for, stall, price }
        });
    }
}

impl Count {
    /// How many idle pages a second have been touched since the count `last`. `None` if idle pages
    /// have been added, which would hide touches: the kernel's own reclaim clears accessed bits
    /// too.
    fn touch_rate_since(self, last: Self) -> Option<f64> {
        if self.idle_bytes > last.idle_bytes + MIN_STEP_BYTES {
            return None;
        }
        let swapped_bytes = self.usage.swapped_bytes.saturating_sub(last.usage.swapped_bytes);
        let touched_bytes = last.idle_bytes.saturating_sub(self.idle_bytes + swapped_bytes);
        Some(touched_bytes as f64 / PAGE_BYTES as f64 / (self.time - last.time).as_secs_f64())
    }
}

/// The earliest time for the scan after one that has taken from `start` until `now`.
fn soonest_scan(start: Instant, now: Instant) -> Instant {
    now + COUNT_INTERVALS[0].max((now - start) * PAUSE_PER_SCAN)
}

/// How much of `idle_bytes` may be offloaded. An amount that is too small to ask for counts as
/// none.
fn takeable_bytes(idle_bytes: u64) -> u64 {
    let bytes = idle_bytes.saturating_sub((idle_bytes / MARGIN_DIVISOR).max(MIN_MARGIN_BYTES));
    if bytes < MIN_STEP_BYTES { 0 } else { bytes }
}
