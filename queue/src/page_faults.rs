//! Tells all of a volume's queues when processes are waiting for swap-ins from it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

/// How long after one page fault another is expected.
const EXPECTED_MILLIS: u64 = 200;

/// A handle to the time of a volume's latest page fault. Clones share that time.
///
/// The kernel marks the writes of swap, and not its reads. So any read counts as a page fault, once
/// the volume has had such a write.
#[derive(Clone)]
pub struct PageFaults(Arc<Shared>);

struct Shared {
    origin: Instant,
    is_swap: AtomicBool,
    /// Until when faults are expected, in milliseconds from `origin`.
    until_millis: AtomicU64,
}

impl PageFaults {
    /// Starts with no fault expected.
    pub fn new(now: Instant) -> Self {
        let (is_swap, until_millis) = Default::default();
        Self(Arc::new(Shared { origin: now, is_swap, until_millis }))
    }

    /// Notes that the kernel has swapped a page out to the volume.
    pub fn note_swap_out(&self) {
        // Queues on other CPUs read this word, so it is not stored to without need.
        if !self.0.is_swap.load(Relaxed) {
            self.0.is_swap.store(true, Relaxed);
        }
    }

    /// Notes that a front end has asked for a read.
    pub fn note_read(&self, now: Instant) {
        if self.0.is_swap.load(Relaxed)
            && let until = self.millis(now) + EXPECTED_MILLIS
            && self.0.until_millis.load(Relaxed) < until
        {
            self.0.until_millis.store(until, Relaxed);
        }
    }

    pub(crate) fn are_expected(&self, now: Instant) -> bool {
        self.0.is_swap.load(Relaxed) && self.millis(now) < self.0.until_millis.load(Relaxed)
    }

    fn millis(&self, now: Instant) -> u64 {
        now.saturating_duration_since(self.0.origin).as_millis().try_into().unwrap_or(u64::MAX)
    }
}
