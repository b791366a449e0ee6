//! Decides how much memory to reclaim from each cgroup, and when.
//!
//! A cgroup's *idle* pages are those that it has not touched since their accessed bits were last
//! cleared. The rate at which it touches them now is the rate at which it would wait for them if
//! they were offloaded. So their price is known before any of them is taken, and finding the end of
//! the cold pages costs no stall. The longer a watch lasts, the more warm pages drop out of it, and
//! the cheaper the rest become.
//!
//! ```text
//!  ┌──────────── nothing is idle, or the watch is outdated ──┐
//!  ▼                                                         │
//! Unwatched ──accessed bits cleared──▶ Watching ─────────────┘
//!  ▲                                      │ the idle pages fit the budget and the price
//!  └──all are taken, or it stalls── Reclaiming
//! ```
//!
//! Invariants:
//!
//! - Nothing is reclaimed from a cgroup whose stall over the last minute is above `TARGET` of its
//!   budget, whatever the prices.
//! - No more is reclaimed after one watch than that watch has found idle.

mod reclaim;
mod stall;
mod terms;
#[cfg(test)]
mod tests;
mod watch;

use std::time::{Duration, Instant};

use swapmeet_protocol::Price;

use self::reclaim::Reclaim;
use self::stall::StallHistory;
pub use self::terms::Terms;
use self::watch::Watch;

/// The share of its budget that a cgroup's stall may be planned to reach. The rest is for chance,
/// since refaults come at random.
const TARGET: f64 = 0.5;
/// The least for which the kernel is asked. It reclaims whole batches, whatever it is asked for.
const MIN_STEP_BYTES: u64 = 256 << 10;
/// How long pages must be idle, at least, before they are offloaded.
const SHORTEST_WATCH: Duration = Duration::from_secs(30);
/// Each time that offloaded pages come back in a burst, pages must be idle this many times as long.
/// The burst may be periodic work, such as a garbage collection, which a longer watch would see.
const WATCH_GROWTH: u32 = 4;
/// The most to which that growth leads.
const MAX_SHORTEST_WATCH: Duration = Duration::from_secs(3600);
/// The half-life with which that growth is forgotten.
const WATCH_HALF_LIFE: Duration = Duration::from_secs(2 * 3600);

/// That growth is forgotten at once if the cgroup exceeds its peak by one in this many bytes.
const NEW_PEAK_DIVISOR: u64 = 32;
/// How long a cgroup's first watch may last. If its idle pages do not all fit by then, a part of
/// them is taken, and later watches may last twice as long. Warm pages may take hours to drop out.
const FIRST_WATCH_LIMIT: Duration = Duration::from_secs(600);
/// The most to which that limit grows.
const LAST_WATCH_LIMIT: Duration = Duration::from_secs(12 * 3600);

/// A cgroup's figures at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The memory that is in RAM and could be swapped out.
    pub resident_bytes: u64,
    /// The memory that has been swapped out.
    pub swapped_bytes: u64,
    /// The time for which the cgroup has waited for memory so far. It never falls.
    pub stalled: Duration,
}

/// What an [`Offload`] needs to be done to its cgroup's accessed bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scan {
    /// Clear them, and then call [`Offload::cleared`].
    Clear,
    /// Count the pages whose bits are still clear, and then call [`Offload::counted`].
    Count,
}

/// What is being done to a cgroup, or why nothing is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It is not yet known which pages are idle, or none are.
    Watching,
    /// Idle pages are being reclaimed.
    Reclaiming,
    /// The cgroup stalls too much already, or would without its idle pages.
    AtBudget,
    /// The idle pages are worth more to the cgroup than their RAM is worth elsewhere.
    AtPrice,
    /// The kernel was asked for the idle pages, and has swapped hardly any out.
    Unmovable,
}

/// The decisions for one cgroup. About once a second, call [`Self::observe`] and [`plan_reclaim`],
/// and carry out any [`Self::next_scan`].
#[derive(Clone, Debug)]
pub struct Offload {
    /// The share of time for which the cgroup may stall.
    budget: f64,
    usage: Usage,
    history: StallHistory,
    phase: Phase,
    activity: Activity,
    price: Option<Price>,
    watch_limit: Duration,
    /// How long pages had to be idle just after the last back-off, and when that was.
    last_back_off: Option<(Duration, Instant)>,
    /// The cgroup's memory, in RAM and in swap, when it last reached a new peak.
    peak_bytes: u64,
    /// True if pages have been reclaimed since the cgroup was last over its budget.
    has_reclaimed: bool,
    /// True if the last reclaim has swapped hardly anything out.
    was_in_vain: bool,
}

#[derive(Clone, Debug)]
enum Phase {
    Unwatched,
    Watching(Watch),
    Reclaiming(Reclaim),
}

/// Returns the bytes to reclaim now, each with the index of its cgroup, the cheapest pages first.
/// Together they are at most `room_bytes`.
pub fn plan_reclaim(
    cgroups: &mut [&mut Offload],
    terms: &Terms,
    mut room_bytes: u64,
    now: Instant,
) -> Vec<(usize, u64)> {
    let mut order = Vec::from_iter(0..cgroups.len());
    order.sort_by_key(|&index| cgroups[index].price);
    let step = |index: usize| {
        let bytes = cgroups[index].step(terms.highest_price(), room_bytes, now)?;
        room_bytes -= bytes;
        Some((index, bytes))
    };
    order.into_iter().filter_map(step).collect()
}

impl Offload {
    /// Starts on a cgroup that may stall for the share `budget` of the time.
    pub fn new(budget: f64) -> Self {
        Self {
            budget,
            usage: Usage::default(),
            history: StallHistory::default(),
            phase: Phase::Unwatched,
            activity: Activity::Watching,
            price: None,
            watch_limit: FIRST_WATCH_LIMIT,
            last_back_off: None,
            peak_bytes: 0,
            has_reclaimed: false,
            was_in_vain: false,
        }
    }

    /// Takes the cgroup's latest figures.
    pub fn observe(&mut self, usage: Usage, now: Instant) {
        self.usage = usage;
        self.history.record(usage.stalled, now);
        if self.stall() > self.budget && std::mem::take(&mut self.has_reclaimed) {
            self.back_off(now);
        }
        // An allocator that grows first fills the gaps in its old pages. That is a burst too, but
        // no longer watch would have foreseen it.
        let bytes = usage.resident_bytes + usage.swapped_bytes;
        if bytes > self.peak_bytes + self.peak_bytes / NEW_PEAK_DIVISOR {
            (self.peak_bytes, self.last_back_off) = (bytes, None);
        }
        if let Phase::Reclaiming(reclaim) = &self.phase {
            self.was_in_vain = reclaim.is_in_vain(usage);
            if self.was_in_vain {
                self.back_off(now);
            } else if self.is_above_target() || reclaim.is_over(usage, now) {
                self.phase = Phase::Unwatched;
            }
        }
        if self.is_above_target() {
            self.activity = Activity::AtBudget;
        } else if matches!(self.phase, Phase::Unwatched) {
            self.activity = Activity::Watching;
        }
    }

    /// The scan that is due, if any.
    pub fn next_scan(&self, now: Instant) -> Option<Scan> {
        match &self.phase {
            // A cgroup that stalls needs what the kernel knows of its pages.
            Phase::Unwatched => (!self.is_above_target()).then_some(Scan::Clear),
            Phase::Watching(watch) if watch.is_outgrown(self.usage, now) => Some(Scan::Clear),
            Phase::Watching(watch) => watch.is_count_due(now).then_some(Scan::Count),
            Phase::Reclaiming(_) => None,
        }
    }

    /// Begins a watch. Clearing the accessed bits has taken from `start` until `now`.
    pub fn cleared(&mut self, start: Instant, now: Instant) {
        let limit = self.watch_limit.max(self.shortest_watch(now));
        self.phase = Phase::Watching(Watch::new(self.usage, limit, start, now));
    }

    /// Takes a count of the idle pages, which has taken from `start` until `now`. `refault_time` is
    /// how long a task waits for one offloaded page.
    pub fn counted(
        &mut self,
        idle_bytes: u64,
        refault_time: Duration,
        start: Instant,
        now: Instant,
    ) {
        let Phase::Watching(watch) = &mut self.phase else { return };
        // A process that has been moved here has left its memory with its old cgroup.
        let idle_bytes = idle_bytes.min(self.usage.resident_bytes);
        let is_outdated =
            watch.is_at_its_limit() || watch.is_fruitless(idle_bytes, self.usage, now);
        watch.record(idle_bytes, self.usage, refault_time, start, now);
        self.price = watch.forecast().map(|forecast| forecast.price);
        if is_outdated {
            self.phase = Phase::Unwatched;
        } else if watch.is_at_its_limit() {
            self.watch_limit = (2 * self.watch_limit).min(LAST_WATCH_LIMIT);
        }
    }

    /// The share of the last minute for which the cgroup has waited for memory.
    pub fn stall(&self) -> f64 {
        self.history.last_minute()
    }

    /// The cgroup's marginal utility: the stall that taking its idle pages would cause, for each
    /// GiB. `None` while no pages are known to be idle.
    pub fn price(&self) -> Option<Price> {
        self.price
    }

    /// What is being done to the cgroup, or why nothing is.
    pub fn activity(&self) -> Activity {
        match self.activity {
            Activity::Watching if self.was_in_vain => Activity::Unmovable,
            activity => activity,
        }
    }

    /// Takes back a step of `bytes` that [`plan_reclaim`] has given, but that is not carried out.
    pub fn skip(&mut self, bytes: u64) {
        if let Phase::Reclaiming(reclaim) = &mut self.phase {
            reclaim.take_back(bytes);
        }
    }

    fn count_soon(&mut self) {
        if let Phase::Watching(watch) = &mut self.phase {
            watch.count_soon();
        }
    }

    /// Ends the present watch or reclaim, and makes pages wait for longer before the next reclaim.
    fn back_off(&mut self, now: Instant) {
        let watch = (self.shortest_watch(now) * WATCH_GROWTH).min(MAX_SHORTEST_WATCH);
        (self.last_back_off, self.phase) = (Some((watch, now)), Phase::Unwatched);
    }

    fn is_above_target(&self) -> bool {
        self.stall() > self.budget * TARGET
    }

    /// How long pages must be idle before they are offloaded.
    fn shortest_watch(&self, now: Instant) -> Duration {
        let faded = |(watch, then): (Duration, Instant)| {
            watch.mul_f64(0.5f64.powf((now - then).div_duration_f64(WATCH_HALF_LIFE)))
        };
        self.last_back_off.map_or(SHORTEST_WATCH, faded).max(SHORTEST_WATCH)
    }

    /// The bytes to reclaim now, if any. Pages go only if their price is at most `highest`.
    fn step(&mut self, highest: Option<Price>, room_bytes: u64, now: Instant) -> Option<u64> {
        if let Phase::Watching(watch) = &self.phase {
            match self.judge(watch, highest, now) {
                Ok(_) if !watch.is_fresh(self.usage, now) => self.count_soon(),
                Ok(bytes) => self.phase = Phase::Reclaiming(Reclaim::new(bytes, self.usage, now)),
                Err(activity) => self.activity = activity,
            }
        }
        let Phase::Reclaiming(reclaim) = &mut self.phase else { return None };
        if self.price > highest {
            (self.phase, self.activity) = (Phase::Unwatched, Activity::AtPrice);
            return None;
        }
        self.activity = Activity::Reclaiming;
        if self.history.latest() > self.budget {
            reclaim.slow_down();
            return None;
        }
        let bytes = reclaim.next_step(self.usage, room_bytes)?;
        self.has_reclaimed = true;
        Some(bytes)
    }

    /// How many of the idle bytes that `watch` has found can go now, or why none can.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    fn judge(&self, watch: &Watch, highest: Option<Price>, now: Instant) -> Result<u64, Activity> {
        let (allowance, shortest) = (self.budget * TARGET - self.stall(), self.shortest_watch(now));
        if allowance < 0.0 {
            return Err(Activity::AtBudget);
        }
        let forecast = watch.forecast().filter(|it| it.idle_for >= shortest);
        let forecast = forecast.ok_or(Activity::Watching)?;
        if Some(forecast.price) > highest {
            return Err(Activity::AtPrice);
        } else if forecast.stall <= allowance {
            return Ok(forecast.bytes);
        }
        // Nobody can tell the kernel which of the idle pages are the warm ones. So a part of them
        // is taken only at the end of a watch.
        let part = (forecast.bytes as f64 * allowance / forecast.stall) as u64;
        let is_last_chance = watch.is_at_its_limit() && part >= MIN_STEP_BYTES;
        is_last_chance.then_some(part).ok_or(Activity::AtBudget)
    }
}
