//! Counts the allocations of the threads that must not make any.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static WATCHED_ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static IS_WATCHED: Cell<bool> = const { Cell::new(false) };
}

/// The system's allocator, counting what is allocated inside [`watch`].
pub struct CountingAllocator;

/// Runs `work`, which should not allocate, and counts each time that it does.
pub fn watch<T>(work: impl FnOnce() -> T) -> T {
    IS_WATCHED.set(true);
    let result = work();
    IS_WATCHED.set(false);
    result
}

/// How often any thread has allocated inside [`watch`], if [`CountingAllocator`] is the global one.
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
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        count();
        // SAFETY: as above.
        unsafe { System.realloc(pointer, layout, new_size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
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
    fn only_watched_allocations_are_counted() {
        let mut grown = black_box(vec![0u8]);
        assert_eq!(watched_allocations(), 0);
        watch(|| {
            black_box(vec![0u8; 9]);
            grown.reserve(1000);
        });
        black_box((grown, Box::new(1)));
        assert_eq!(watched_allocations(), 2);
    }
}
