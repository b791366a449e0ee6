//! Carries the slabs that a cache gains and loses from its controller to its queue.
//!
//! The queue thread may neither allocate nor free. So changes travel in batches that the controller
//! makes, and each batch goes back to it with the memory that the index has given up.

use std::mem;

use crossbeam_channel::{Receiver, Sender, TrySendError};
use swapmeet_volume::Location;

use crate::index::{Index, Parts, Unused};

/// The most batches that may wait for the queue. Each batch wakes the queue, so few ever do.
const MAX_BATCHES: usize = 64;

/// A change to the cache's slabs, which the queue applies to its index.
pub(crate) enum Change {
    Gain(Parts<Location>),
    Lose(u32),
}

struct Batch {
    changes: Vec<Change>,
    /// The memory that the index gives up. The controller reserves one element for each change, so
    /// that the queue need not allocate.
    unused: Vec<Unused<Location>>,
}

/// The controller's end of the channel for changes.
pub(crate) struct ChangeSender {
    unsent: Vec<Change>,
    batches: Sender<Batch>,
    applied: Receiver<Batch>,
}

/// The queue's end of the channel for changes.
pub(crate) struct ChangeReceiver {
    batches: Receiver<Batch>,
    applied: Sender<Batch>,
}

pub(crate) fn channel() -> (ChangeSender, ChangeReceiver) {
    let (to_queue, from_controller) = crossbeam_channel::bounded(MAX_BATCHES);
    // The return channel must never fill, or the queue would free a batch. Between two flushes it
    // gets at most the batches that waited, the one being applied, and one new one.
    let (to_controller, from_queue) = crossbeam_channel::bounded(MAX_BATCHES + 2);
    (
        ChangeSender { unsent: Vec::new(), batches: to_queue, applied: from_queue },
        ChangeReceiver { batches: from_controller, applied: to_controller },
    )
}

impl ChangeSender {
    pub(crate) fn push(&mut self, change: Change) {
        self.unsent.push(change);
    }

    /// Frees the batches that have come back, and sends the changes that were pushed. If the queue
    /// is too far behind, they are kept for the next call. Returns true if the queue should be
    /// woken.
    pub(crate) fn flush(&mut self) -> bool {
        self.applied.try_iter().for_each(drop);
        if self.unsent.is_empty() {
            return false;
        }
        let unused = Vec::with_capacity(self.unsent.len());
        let batch = Batch { changes: mem::take(&mut self.unsent), unused };
        if let Err(TrySendError::Full(batch)) = self.batches.try_send(batch) {
            self.unsent = batch.changes;
        }
        true
    }
}

impl ChangeReceiver {
    pub(crate) fn apply_to(&self, index: &mut Index<Location>) {
        for mut batch in self.batches.try_iter() {
            batch.unused.extend(batch.changes.drain(..).map(|change| match change {
                Change::Gain(parts) => index.gain(parts),
                Change::Lose(slab) => index.take_out(slab),
            }));
            let _unless_the_controller_has_ended = self.applied.try_send(batch);
        }
    }
}

#[cfg(test)]
mod tests {
    use swapmeet_host::allocations::{CountingAllocator, watch, watched_allocations};
    use swapmeet_protocol::RemoteAddr;

    use super::*;
    use swapmeet_queue::DonorIndex;

    #[global_allocator]
    static ALLOCATOR: CountingAllocator = CountingAllocator;

    #[test]
    fn a_queue_that_is_far_behind_gets_every_change_and_neither_allocates_nor_frees() {
        let ((mut controller, queue), (mut index, mut slab_allocator)) = (channel(), Index::new(1));
        let place = Location { donor: DonorIndex(0), region: RemoteAddr { address: 0, key: 0 } };
        for slab in 0..300 {
            controller.push(Change::Gain(slab_allocator.parts(slab, place)));
            if slab % 3 == 2 {
                controller.push(Change::Lose(slab - 1));
            }
            assert!(controller.flush());
        }
        watch(|| queue.apply_to(&mut index));
        assert!(controller.flush());
        watch(|| queue.apply_to(&mut index));
        assert!(!controller.flush());
        (0..1000).for_each(|page| _ = index.insert(page, 1));
        assert_eq!((index.pages(), watched_allocations()), (200, 0));
    }
}
