//! Counts heap allocations and frees on the threads that must not make any, such as queue threads.
//! Allocating and freeing both take the heap's lock, whose holder may be waiting for swap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static WATCHED_ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static IS_WATCHED: Cell<bool> = const { Cell::new(false) };
}

/// The system's allocator, counting what is allocated or freed inside [`watch`].
pub struct CountingAllocator;

/// Runs `work`, which should neither allocate nor free, and counts each time that it does.
pub fn watch<T>(work: impl FnOnce() -> T) -> T {
    IS_WATCHED.set(true);
    let result = work();
    IS_WATCHED.set(false);
    result
}

/// The number of allocations and frees inside [`watch`] so far, over all threads. The count stays
/// at zero unless [`CountingAllocator`] is the global allocator.
pub fn watched_allocations() -> u64 {
    WATCHED_ALLOCATIONS.load(Relaxed)
}

fn count() {
    if IS_WATCHED.get() {
        WATCHED_ALLOCATIONS.fetch_add(1, Relaxed);
    }
}

// SAFETY: every call goes to `System` unchanged, and `count` neither allocates nor unwinds.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count();
        // SAFETY: the caller guarantees that `layout` has a non-zero size, as `System` requires.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        count();
        // SAFETY: the caller guarantees a valid `new_size`, and that `pointer` came from this
        // allocator, and so from `System`, with `layout`.
        unsafe { System.realloc(pointer, layout, new_size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count();
        // SAFETY: the caller guarantees that `pointer` came from this allocator, and so from
        // `System`, with `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[global_allocator]
    static ALLOCATOR: CountingAllocator = CountingAllocator;

    #[test]
    fn only_watched_allocations_and_frees_are_counted() {
        let (mut grown, freed) = black_box((vec![0u8], vec![0u8]));
        assert_eq!(watched_allocations(), 0);
        let made = watch(|| {
            drop(freed);
            grown.reserve(1000);
            black_box(vec![0u8; 9])
        });
        black_box((made, grown, Box::new(1)));
        assert_eq!(watched_allocations(), 3);
    }
}
