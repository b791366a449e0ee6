//! The state of all queues' connections to one donor, summed up in one atomic word.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// Three counts in one word, so that they change together. [`DOWN`], [`UNFENCED`] and [`FAULTS`]
/// are their units.
pub(crate) struct Reachability(AtomicU64);

/// Bits 0 to 15 count the queues that have no connection to the donor.
const DOWN: u64 = 1;
/// Bits 16 to 31 count the disconnected queues that have given up on a write which may still land.
const UNFENCED: u64 = 1 << 16;
/// Bits 32 to 63 count the connections to the donor that have ever broken.
const FAULTS: u64 = 1 << 32;

impl Reachability {
    pub(super) fn new(queues: u16) -> Self {
        Self(AtomicU64::new(u64::from(queues) * DOWN))
    }

    /// Counts one more queue as connected to the donor. If that queue `had_unfenced_writes`, they
    /// no longer count, since the donor has fenced all that the queue sent before.
    pub(crate) fn came_up(&self, had_unfenced_writes: bool) {
        self.0.fetch_sub(DOWN + u64::from(had_unfenced_writes) * UNFENCED, SeqCst);
    }

    pub(crate) fn broke(&self) {
        self.0.fetch_add(DOWN + FAULTS, SeqCst);
    }

    pub(crate) fn add_unfenced_writes(&self) {
        self.0.fetch_add(UNFENCED, SeqCst);
    }

    /// True if an abandoned write to this donor is not yet fenced. Send no new write: the old one
    /// could land on top of it.
    pub(crate) fn has_unfenced_writes(&self) -> bool {
        self.0.load(SeqCst) % FAULTS >= UNFENCED
    }

    /// True if every queue is connected to the donor.
    pub(crate) fn is_fully_connected(&self) -> bool {
        self.unbroken_since().is_some()
    }

    /// `None` unless every queue is connected to the donor. Otherwise a number, not a time: two
    /// calls return the same one only if no connection broke between them.
    pub(crate) fn unbroken_since(&self) -> Option<u64> {
        Some(self.0.load(SeqCst)).filter(|word| word.is_multiple_of(FAULTS))
    }
}
