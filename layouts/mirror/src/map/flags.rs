//! The flags by which a volume's queues, controller and repairer signal each other.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The flags by which a volume's queues, repairer and controller signal each other. Each flag
/// starts out false.
#[derive(Default)]
pub(crate) struct SharedFlags {
    has_user_io: AtomicBool,
    is_repair_urgent: AtomicBool,
    has_active_record: AtomicBool,
    has_dropped_copy: AtomicBool,
    is_paused: AtomicBool,
    is_abandoned: AtomicBool,
}

impl SharedFlags {
    /// Records that a front end has submitted a command, so that repair slows down.
    pub(crate) fn note_user_io(&self) {
        // Loading first keeps the cache line shared between the queues.
        if !self.has_user_io.load(Relaxed) {
            self.has_user_io.store(true, Relaxed);
        }
    }

    /// True if a front end has submitted a command since the last call.
    pub(crate) fn take_user_io(&self) -> bool {
        self.has_user_io.swap(false, Relaxed)
    }

    pub(crate) fn set_repair_urgent(&self, is_urgent: bool) {
        self.is_repair_urgent.store(is_urgent, Relaxed);
    }

    /// True if a donor is short of RAM itself. Repair then runs at full speed despite user I/O.
    pub(crate) fn is_repair_urgent(&self) -> bool {
        self.is_repair_urgent.load(Relaxed)
    }

    pub(crate) fn note_active_record(&self) {
        self.has_active_record.store(true, Release);
    }

    /// True once a record of this worker has become active (stored by every acting donor), which
    /// proves that this worker is the volume's writer.
    pub(crate) fn has_active_record(&self) -> bool {
        self.has_active_record.load(Acquire)
    }

    /// Signals the controller that a queue has dropped a stale copy. Writes to a named volume now
    /// wait for a new record.
    pub(crate) fn note_dropped_copy(&self) {
        self.has_dropped_copy.store(true, Release);
    }

    /// True if a queue has dropped a copy since the last call.
    pub(crate) fn take_dropped_copy(&self) -> bool {
        self.has_dropped_copy.load(Relaxed) && self.has_dropped_copy.swap(false, Acquire)
    }

    /// Makes all I/O wait from now on, until the map has a successor or is abandoned.
    pub(crate) fn pause(&self) {
        self.is_paused.store(true, Release);
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused.load(Acquire)
    }

    /// Makes all I/O fail from now on, including the I/O that is waiting.
    pub(crate) fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }
}
