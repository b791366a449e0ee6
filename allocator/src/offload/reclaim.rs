//! Takes the idle pages that one watch has found, in steps that double while there is no stall.

use std::time::{Duration, Instant};

use super::{MIN_STEP_BYTES, Usage};

/// The most that one cgroup gives up in a step, so that its stall is checked in between.
const MAX_STEP_BYTES: u64 = 256 << 20;
/// How long the idle pages that a watch has found still count as idle.
const TIMEOUT: Duration = Duration::from_secs(120);
/// With less asked for than this, the kernel may just have found other pages to drop first.
const MIN_ASKED_IN_VAIN_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug)]
pub(super) struct Reclaim {
    total_bytes: u64,
    asked_bytes: u64,
    step_bytes: u64,
    /// The cgroup's figures at the start.
    first: Usage,
    deadline: Instant,
}

impl Reclaim {
    pub(super) fn new(total_bytes: u64, first: Usage, now: Instant) -> Self {
        let deadline = now + TIMEOUT;
        let mut reclaim = Self { total_bytes, asked_bytes: 0, step_bytes: 0, first, deadline };
        reclaim.slow_down();
        reclaim
    }

    pub(super) fn slow_down(&mut self) {
        self.step_bytes = (self.total_bytes / 256).clamp(MIN_STEP_BYTES, MAX_STEP_BYTES / 16);
    }

    pub(super) fn is_over(&self, usage: Usage, now: Instant) -> bool {
        self.left_bytes(usage) < MIN_STEP_BYTES || now >= self.deadline
    }

    /// True if the kernel has been asked for half of the pages, and has swapped hardly any out. It
    /// then takes page cache, or other pages that are in use, in their place.
    pub(super) fn is_in_vain(&self, usage: Usage) -> bool {
        self.asked_bytes >= MIN_ASKED_IN_VAIN_BYTES.max(self.total_bytes / 2)
            && self.gone_bytes(usage) < self.asked_bytes / 8
    }

    /// The bytes to ask the kernel for now, which are at most `room_bytes`.
    pub(super) fn next_step(&mut self, usage: Usage, room_bytes: u64) -> Option<u64> {
        // The steps shrink towards the end, where the kernel taking too much would hit pages in
        // use.
        let share_of_the_rest = (self.left_bytes(usage) / 8).max(4 * MIN_STEP_BYTES);
        let most = share_of_the_rest.min(self.left_bytes(usage)).min(room_bytes);
        let bytes = Some(self.step_bytes.min(most)).filter(|&it| it >= MIN_STEP_BYTES)?;
        self.asked_bytes += bytes;
        self.step_bytes = (2 * bytes).min(MAX_STEP_BYTES);
        Some(bytes)
    }

    /// Undoes the last [`Self::next_step`], which has returned `bytes`.
    pub(super) fn take_back(&mut self, bytes: u64) {
        (self.asked_bytes, self.step_bytes) = (self.asked_bytes.saturating_sub(bytes), bytes);
    }

    /// What has left RAM so far. The kernel may take more than it is asked for, and the cgroup may
    /// free its idle pages itself.
    fn gone_bytes(&self, usage: Usage) -> u64 {
        let swapped_bytes = usage.swapped_bytes.saturating_sub(self.first.swapped_bytes);
        swapped_bytes.max(self.first.resident_bytes.saturating_sub(usage.resident_bytes))
    }

    fn left_bytes(&self, usage: Usage) -> u64 {
        self.total_bytes.saturating_sub(self.asked_bytes.max(self.gone_bytes(usage)))
    }
}
