//! The thread that drives a firm volume's repairer, on a queue of its own.

use rustix::event::{PollFd, PollFlags, Timespec};
use swapmeet_host::allocations;
use swapmeet_queue::Queue;
use swapmeet_transport::Tag;
use tokio::sync::oneshot;

pub(super) const TAGS: Tag = 9;

/// Goes on until the sender of `stop` is dropped.
pub(super) fn run(mut queue: Queue, mut stop: oneshot::Receiver<()>) {
    let mut is_readable = true;
    // Finding the sender gone frees the channel, so that is not watched.
    while stop.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
        allocations::watch(|| {
            let timeout =
                Timespec::try_from(queue.turn(is_readable, |_, _| {})).unwrap_or_default();
            is_readable =
                rustix::event::poll(&mut [PollFd::new(&queue, PollFlags::IN)], Some(&timeout))
                    != Ok(0);
        });
    }
}
