//! Makes the kernel see that packed swap is full, by taking its free slots for a while.
//!
//! While the kernel has free slots, it goes on writing to them, however many of those writes fail.
//! The few that succeed hold the OOM killer off, so a workload can stall for minutes. With no free
//! slot, the kernel treats the shortage as it would on any full swap, and itself chooses what to
//! kill, in the cgroup that is short. The pages that take the slots repeat one word, so a packed
//! volume stores them without any room in the pool.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use swapmeet_host::MappedAtomics;

/// How much is swapped out at a time.
const CHUNK_BYTES: usize = 256 << 10;
/// If this much swap is free again after it was filled, a process has ended, and the slots go back.
const RELIEF_BYTES: u64 = 4 << 20;
/// The longest that the slots are taken for.
const HOLD_FOR: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Takes the slots that `free_bytes` counts, and gives them back on return. This runs in a helper
/// process, since the daemon's own memory cannot be swapped out.
pub(crate) fn fill(free_bytes: impl Fn() -> anyhow::Result<u64>) -> anyhow::Result<()> {
    let (start, mut chunks) = (Instant::now(), Vec::new());
    // Take little more than is free now, so that the slots of a killed process go to the others.
    let most_bytes = free_bytes()? + RELIEF_BYTES;
    let mut was_full = false;
    while start.elapsed() < HOLD_FOR {
        let free = free_bytes()?;
        let may_take = ((chunks.len() * CHUNK_BYTES) as u64) < most_bytes;
        was_full |= free < CHUNK_BYTES as u64 || !may_take;
        if was_full && free >= RELIEF_BYTES {
            break;
        } else if free > 0 && may_take {
            let chunk = MappedAtomics::anonymous(CHUNK_BYTES / size_of::<u64>(), 0)?;
            chunk.u64s().iter().for_each(|word| word.store(u64::MAX, Relaxed));
            chunk.page_out()?;
            chunks.push(chunk);
        } else {
            thread::sleep(POLL_INTERVAL);
        }
    }
    Ok(())
}
