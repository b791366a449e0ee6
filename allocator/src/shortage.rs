//! Works out from the kernel's counters how much a host stalls for lack of RAM.
//!
//! Not every swap-in shows a shortage. `swapmeet offload` swaps pages out while the host has RAM to
//! spare, and so does a cgroup at its own limit. More RAM would not prevent their coming back, so
//! they must not raise the host's ask. A swap-in therefore counts only as far as the kernel has
//! lately had to swap pages out because the whole host was short.

use std::time::{Duration, Instant};

use crate::MemoryPressure;

/// The half-life with which the pages that a shortage has sent to swap are forgotten. Those that
/// never come back must not make later swap-ins count.
const FORCED_HALF_LIFE: Duration = Duration::from_secs(60);

/// A host's memory at one moment, and its counters since boot. The counters are in pages.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostMemory {
    /// The host's RAM, or its cgroup's limit.
    pub total_bytes: u64,
    /// The memory that nothing uses.
    pub free_bytes: u64,
    /// The free memory plus the caches that the kernel could drop.
    pub available_bytes: u64,
    /// Pages of files that were read again after their eviction.
    pub file_refaults: u64,
    /// Pages that were swapped in, from a device or from zswap.
    pub swap_ins: u64,
    /// Pages of any kind that were reclaimed because the whole host was short.
    pub reclaimed_for_host: u64,
    /// Pages of files that were reclaimed for any reason.
    pub reclaimed_from_files: u64,
    /// Pages that were swapped out for any reason.
    pub reclaimed_to_swap: u64,
    /// The time for which at least one task has waited for memory, according to PSI.
    pub stalled: Duration,
}

/// Turns readings of a host's memory into the pressure between them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shortage {
    last: Option<(HostMemory, Instant)>,
    /// The pages that a shortage has sent to swap, less the swap-ins that have been counted.
    forced_pages: f64,
}

impl Shortage {
    /// The pressure since the last reading. `None` at the first.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    pub fn observe(&mut self, memory: HostMemory, now: Instant) -> Option<MemoryPressure> {
        let (earlier, then) = self.last.replace((memory, now))?;
        let since = |count: fn(&HostMemory) -> u64| count(&memory).saturating_sub(count(&earlier));
        // The counters give only bounds for the pages that a shortage has swapped out. The lower
        // one misses them while a cgroup drops files at its limit, and the upper one takes in
        // offloaded pages while the host drops files. A host with little available gets the upper
        // one.
        let for_host = since(|it| it.reclaimed_for_host);
        let forced = match memory.available_bytes < memory.total_bytes / 4 {
            true => for_host.min(since(|it| it.reclaimed_to_swap)),
            false => for_host.saturating_sub(since(|it| it.reclaimed_from_files)),
        };
        self.forced_pages *= 0.5f64.powf((now - then).div_duration_f64(FORCED_HALF_LIFE));
        self.forced_pages += forced as f64;
        let swap_ins = since(|it| it.swap_ins).min(self.forced_pages as u64);
        self.forced_pages -= swap_ins as f64;

        let refaults = since(|it| it.file_refaults) + swap_ins;
        // PSI does not say what a task has waited for, so the stall is shared out by pages.
        let share = match since(|it| it.file_refaults) + since(|it| it.swap_ins) {
            0 => 1.0,
            all => refaults as f64 / all as f64,
        };
        Some(MemoryPressure {
            time: now - then,
            refaults,
            stalled: memory.stalled.saturating_sub(earlier.stalled).mul_f64(share),
            own_bytes: memory.available_bytes.saturating_sub(memory.free_bytes),
            // Reclaim keeps a little RAM free even on a host that is thrashing, so only a host with
            // more than an eighth free counts as idle.
            is_idle: memory.free_bytes > memory.total_bytes / 8,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn swap_ins_count_only_as_far_as_a_shortage_has_swapped_pages_out() {
        let (mut shortage, mut memory) = (Shortage::default(), HostMemory::default());
        let mut now = Instant::now();
        assert!(shortage.observe(memory, now).is_none());
        let mut after = |seconds, [for_host, from_files, swap_ins, file_refaults]: [u64; 4]| {
            now += Duration::from_secs(seconds);
            memory.reclaimed_for_host += for_host;
            memory.reclaimed_from_files += from_files;
            memory.swap_ins += swap_ins;
            memory.file_refaults += file_refaults;
            memory.stalled += Duration::from_millis(500);
            let pressure = shortage.observe(memory, now).unwrap();
            (pressure.refaults, pressure.stalled.as_millis())
        };
        assert_eq!(after(1, [0, 0, 5000, 0]), (0, 0), "offloaded pages come back");
        assert_eq!(after(1, [9000, 9000, 3000, 1000]), (1000, 125), "while files are read");
        assert_eq!(after(1, [9000, 4000, 5000, 0]), (5000, 500), "the host thrashes");
        assert_eq!(after(1, [9000, 0, 0, 0]), (0, 500));
        assert_eq!(after(60, [0, 0, 9000, 0]), (4500, 250));
    }

    #[test]
    fn a_cgroup_that_drops_files_does_not_hide_a_full_hosts_thrashing() {
        let (mut shortage, now) = (Shortage::default(), Instant::now());
        let before = HostMemory { total_bytes: 100, available_bytes: 15, ..HostMemory::default() };
        let (reclaimed_for_host, reclaimed_to_swap, swap_ins) = (5000, 5000, 5000);
        let after = HostMemory {
            reclaimed_for_host,
            reclaimed_to_swap,
            swap_ins,
            reclaimed_from_files: 25_000,
            ..before
        };
        shortage.observe(before, now);
        assert_eq!(shortage.observe(after, now).unwrap().refaults, 5000);
    }
}
