//! What a cache's queue measures, for its controller to read.

use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use swapmeet_allocator::Sampler;

use crate::tenant::Tenant;

pub(crate) struct CacheStats {
    /// Samples accesses, to estimate what more slabs would save. The queue must not block, so it
    /// only tries this lock, and leaves a request out of the sample if the lock is held.
    pub(crate) sampler: Mutex<Sampler>,
    /// How many pages were read from a donor.
    pub(crate) hits: AtomicU64,
    /// How many pages were read from the origin (the backing file or device) because no donor
    /// supplied them.
    pub(crate) misses: AtomicU64,
    /// The total time that the origin (the backing file or device) took over reads.
    pub(crate) miss_nanos: AtomicU64,
    pub(crate) checksum_errors: AtomicU64,
    pub(crate) cached_pages: AtomicU64,
    /// By donor index: true while the queue has a connection to the donor.
    pub(crate) links: [AtomicBool; Tenant::MAX_DONORS],
    /// Set from the control thread to make every request that has not begun fail.
    pub(crate) is_abandoned: AtomicBool,
}

impl CacheStats {
    pub(crate) fn new(max_pages: u64) -> Self {
        let [hits, misses, miss_nanos, checksum_errors, cached_pages] = Default::default();
        Self {
            sampler: Mutex::new(Sampler::new(max_pages)),
            hits,
            misses,
            miss_nanos,
            checksum_errors,
            cached_pages,
            links: [const { AtomicBool::new(false) }; _],
            is_abandoned: AtomicBool::new(false),
        }
    }
}
