//! How the queues, taken together, stand with one donor.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// Three counts in one word, from the lowest bits up.
pub(crate) struct Reachability(AtomicU64);

/// The queues that have no connection.
const DOWN: u64 = 1;
/// Those of them that have given up on a write which may still land.
const UNFENCED: u64 = 1 << 16;
/// How many connections have ever broken.
const FAULTS: u64 = 1 << 32;

impl Reachability {
    pub(super) fn new(queues: u16) -> Self {
        Self(AtomicU64::new(u64::from(queues) * DOWN))
    }

    /// A queue has connected, so the donor has fenced all that it sent before.
    pub(crate) fn came_up(&self, had_unfenced_writes: bool) {
        self.0.fetch_sub(DOWN + u64::from(had_unfenced_writes) * UNFENCED, SeqCst);
    }

    pub(crate) fn broke(&self) {
        self.0.fetch_add(DOWN + FAULTS, SeqCst);
    }

    pub(crate) fn add_unfenced_writes(&self) {
        self.0.fetch_add(UNFENCED, SeqCst);
    }

    /// If so, no write may go to the donor, since an older one could overtake it.
    pub(crate) fn has_unfenced_writes(&self) -> bool {
        self.0.load(SeqCst) % FAULTS >= UNFENCED
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.unbroken_since().is_some()
    }

    /// If every queue is connected, a number that stays the same until one is not.
    pub(crate) fn unbroken_since(&self) -> Option<u64> {
        Some(self.0.load(SeqCst)).filter(|word| word.is_multiple_of(FAULTS))
    }
}
