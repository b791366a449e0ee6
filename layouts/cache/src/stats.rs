//! What a cache's queue measures, for its controller to read.

use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use swapmeet_allocator::Sampler;

use crate::tenant::Tenant;

pub(crate) struct CacheStats {
    /// The queue only tries this lock, and else leaves its pages out of the sample.
    pub(crate) sampler: Mutex<Sampler>,
    /// Pages that were read from a donor.
    pub(crate) hits: AtomicU64,
    /// Pages that were read from the origin, and the time that this took.
    pub(crate) misses: AtomicU64,
    pub(crate) miss_nanos: AtomicU64,
    pub(crate) checksum_errors: AtomicU64,
    pub(crate) cached_pages: AtomicU64,
    /// By donor: whether the queue has a connection.
    pub(crate) links: [AtomicBool; Tenant::MAX_DONORS],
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
