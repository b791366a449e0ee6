//! Grows the heap before it is needed.

use std::hint::black_box;

/// Enough for the control thread to make every connection again at once.
const RESERVE_BYTES: usize = 2 << 20;

/// Sets up the C library's heap, which Rust and libibverbs share, so that it never shrinks.
pub(crate) fn keep_what_is_freed() {
    // One arena serves all threads, so that all of them can draw on the reserve.
    let settings = [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_MAX, 0), (libc::M_TRIM_THRESHOLD, -1)];
    for (setting, value) in settings {
        // SAFETY: mallopt takes no pointers.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Tops up the free heap of a process that is locked in RAM. Call it after each lasting allocation
/// of any size, since those come out of the reserve.
pub fn reserve() {
    drop(black_box(Vec::<u8>::with_capacity(RESERVE_BYTES)));
}
