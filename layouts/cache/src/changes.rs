//! Carries the slabs that a cache gains and loses from its controller to its queue.
//!
//! The queue thread may neither allocate nor free. So changes travel in batches that the controller
//! makes, and each batch goes back to it with the memory that the index has given up.

use std::mem;

use crossbeam_channel::{Receiver, Sender, TrySendError};
use swapmeet_volume::Location;

use crate::index::{Index, Parts, Unused};

/// Each batch wakes the queue, so few ever wait.
const MAX_BATCHES: usize = 64;

/// What the controller tells the queue.
pub(crate) enum Change {
    Gain(Parts<Location>),
    Lose(u32),
}

struct Batch {
    changes: Vec<Change>,
    /// It has room for what each change leaves.
    unused: Vec<Unused<Location>>,
}

/// The controller's end.
pub(crate) struct ChangeSender {
    unsent: Vec<Change>,
    batches: Sender<Batch>,
    applied: Receiver<Batch>,
}

/// The queue's end.
pub(crate) struct ChangeReceiver {
    batches: Receiver<Batch>,
    applied: Sender<Batch>,
}

pub(crate) fn channel() -> (ChangeSender, ChangeReceiver) {
    let (to_queue, from_controller) = crossbeam_channel::bounded(MAX_BATCHES);
    // Between two flushes there come back at most those that waited, one in hand, and one new.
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

    /// Frees what has come back, and sends what was pushed, unless the queue is too far behind: then
    /// the next call does. Returns whether to wake the queue.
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
