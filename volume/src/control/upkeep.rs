//! What runs beside a firm volume's queues: repair on a thread of its own, and the log.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use swapmeet_host::heap;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::Shared;
use crate::map::Map;
use crate::repair::Repairer;
use crate::steward::Steward;
use crate::{Queue, State, Status, Tag};

pub(super) const REPAIR_TAGS: Tag = 9;
const LOG_INTERVAL: Duration = Duration::from_secs(1);

/// The repair thread, until the sender of `stop` is dropped.
pub(super) fn repair(
    mut queue: Queue,
    map: Arc<Map>,
    scrub_period: Duration,
    mut stop: oneshot::Receiver<()>,
) {
    let mut repairer = Repairer::new(map, REPAIR_TAGS, scrub_period, Instant::now());
    heap::watch(|| {
        let mut is_readable = true;
        while stop.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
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
        }
    });
}

/// Queues cannot log, so this says what has happened to them.
pub(super) async fn log_changes(shared: Rc<Shared<Steward>>) {
    let (mut last, mut last_errors) = ((State::Healthy, false), 0);
    loop {
        sleep(LOG_INTERVAL).await;
        let Status { state, reason, checksum_errors, .. } = Status::of(&shared);
        let is_short = shared.steward.borrow().shortfall_bytes() > 0;
        match reason {
            _ if (state, is_short) == last => {}
            Some(reason) => log::warn!("the volume is {state}: {reason}"),
            None if is_short => log::warn!("a donor wants its memory back, but no other has room"),
            None => log::info!("the volume is {state}"),
        }
        if checksum_errors > last_errors {
            log::warn!("{checksum_errors} copies of pages have failed their checksums so far");
        }
        (last, last_errors) = ((state, is_short), checksum_errors);
    }
}
