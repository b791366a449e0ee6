//! The thread that drives a firm volume's repairer, on a queue of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use swapmeet_host::allocations;
use swapmeet_transport::Tag;
use tokio::sync::oneshot;

use crate::map::Map;
use crate::queue::Queue;
use crate::repair::Repairer;

pub(super) const TAGS: Tag = 9;

/// Goes on until the sender of `stop` is dropped.
pub(super) fn run(
    mut queue: Queue,
    map: Arc<Map>,
    scrub_period: Duration,
    mut stop: oneshot::Receiver<()>,
) {
    let mut repairer = Repairer::new(map, TAGS, scrub_period, Instant::now());
    let mut is_readable = true;
    // Finding the sender gone frees the channel, so that is not watched.
    while stop.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
        allocations::watch(|| {
            let mut sleep =
                repairer.poll(Instant::now(), |tag, command| queue.submit(tag, command));
            let until_turn = queue.turn(is_readable, |tag, result| {
                repairer.handle(tag, result, Instant::now());
                sleep = Duration::ZERO;
            });
            let timeout = Timespec::try_from(sleep.min(until_turn)).unwrap_or_default();
            is_readable =
                rustix::event::poll(&mut [PollFd::new(&queue, PollFlags::IN)], Some(&timeout))
                    != Ok(0);
        });
    }
}
