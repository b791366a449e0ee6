//! Keeps a cgroup's stall over the last minute.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const MINUTE: Duration = Duration::from_secs(60);

/// Readings of a cgroup's total stall, the oldest first. One of them is at least a minute old, once
/// there is such a reading.
#[derive(Clone, Debug, Default)]
pub(super) struct StallHistory(VecDeque<(Duration, Instant)>);

impl StallHistory {
    pub(super) fn record(&mut self, stalled: Duration, now: Instant) {
        self.0.push_back((stalled, now));
        while self.0.get(1).is_some_and(|&(_, then)| now - then >= MINUTE) {
            self.0.pop_front();
        }
    }

    /// The share of the last minute that was stall. In the first seconds the time counts as half a
    /// minute, so that one refault does not look like a steady stall.
    pub(super) fn last_minute(&self) -> f64 {
        self.since(0, MINUTE / 2)
    }

    /// The share of the time between the last two readings that was stall.
    pub(super) fn latest(&self) -> f64 {
        self.since(self.0.len().saturating_sub(2), Duration::from_millis(1))
    }

    fn since(&self, reading: usize, least_time: Duration) -> f64 {
        let (Some(first), Some(last)) = (self.0.get(reading), self.0.back()) else { return 0.0 };
        last.0.saturating_sub(first.0).div_duration_f64((last.1 - first.1).max(least_time))
    }
}
