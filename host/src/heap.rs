//! Keeps a reserve of free heap, so that a daemon can allocate when the host is out of memory.

use std::hint::black_box;

use crate::memory::is_small_host;

/// The size of the heap's reserve: enough for the control thread to redo all connections at once.
const RESERVE_BYTES: usize = 2 << 20;
/// The size on a small host, which has few CPUs as a rule, and so few queues to connect.
const SMALL_RESERVE_BYTES: usize = 1 << 20;

/// Sets up the C library's heap, which Rust and libibverbs share, so that it never shrinks.
pub(crate) fn never_shrink() {
    // One arena serves all threads, so that all of them can draw on the reserve.
    let settings = [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_MAX, 0), (libc::M_TRIM_THRESHOLD, -1)];
    for (setting, value) in settings {
        // SAFETY: mallopt takes no pointers.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Tops up the reserve of free heap in a process that is locked in RAM, whose heap never shrinks.
/// Call this after each long-lived allocation, since those come out of the reserve.
pub fn reserve() {
    let bytes = if is_small_host() { SMALL_RESERVE_BYTES } else { RESERVE_BYTES };
    drop(black_box(Vec::<u8>::with_capacity(bytes)));
}
