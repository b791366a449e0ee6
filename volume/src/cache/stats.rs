//! What a cache's queue measures, for its controller to read.

use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use swapmeet_allocator::{Sampler, Tenant};

pub(super) struct CacheStats {
    /// The queue only tries this lock, and else leaves its pages out of the sample.
    pub(super) sampler: Mutex<Sampler>,
    /// Pages that were read from a donor.
    pub(super) hits: AtomicU64,
    /// Pages that were read from the origin, and the time that this took.
    pub(super) misses: AtomicU64,
    pub(super) miss_nanos: AtomicU64,
    pub(super) checksum_errors: AtomicU64,
    pub(super) cached_pages: AtomicU64,
    /// By donor: whether the queue has a connection.
    pub(super) links: [AtomicBool; Tenant::SEATS],
    pub(super) is_abandoned: AtomicBool,
}

impl CacheStats {
    pub(super) fn new(max_pages: u64) -> Self {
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
