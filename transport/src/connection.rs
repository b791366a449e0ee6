//! What a borrower may expect of any data connection.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use swapmeet_protocol::RemoteAddr;

use crate::{Loan, Tag};

/// Which way bytes move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the donor to the buffer.
    Read,
    /// From the buffer to the donor.
    Write,
}

/// One read or write of a donor's memory.
pub struct Transfer {
    /// Reported when it is done.
    pub tag: Tag,
    /// Which way the bytes move.
    pub direction: Direction,
    /// The bytes here: whole pages, up to the protocol's limit.
    pub local: Loan,
    /// Where they start on the donor.
    pub remote: RemoteAddr,
}

/// Why a connection is of no further use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// Nothing came back in time.
    #[error("it went silent")]
    Silent,
    /// The donor ended the connection.
    #[error("it closed the connection")]
    HungUp,
    /// The donor would not carry out a transfer.
    #[error("it refused a transfer")]
    Refused,
    /// This host failed, most likely for lack of memory. It says nothing about the donor.
    #[error("this host failed a transfer (status {0})")]
    Local(u32),
}

/// One queue's way to one donor's memory.
///
/// A write is reported done only when the donor's memory holds it. After a [`Fault`], unfinished
/// writes may still land, in whole or in part, until the donor has fenced this connection. It does
/// so before it admits the queue's next one.
///
/// Watch the descriptor, edge-triggered, for reading and writing: then [`poll`](Self::poll) and
/// [`flush`](Self::flush) have work. Only [`halt`](Self::halt) and `drop` block or allocate.
pub trait Connection: Send {
    /// What to watch, unless it is simulated.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// Whether the thread that flushes it has to allocate kernel memory for the bytes.
    fn allocates_to_send(&self) -> bool {
        false
    }

    /// Adds a transfer to the next batch. A tag may have one transfer at a time.
    fn start(&mut self, transfer: Transfer);

    /// Sends the batch.
    fn flush(&mut self, now: Instant) -> Result<(), Fault>;

    /// Ends finished transfers, returning their loans, and reports them to `done`.
    ///
    /// Call it on a timer as well: wake-ups can be lost, and deadlines are checked here.
    fn poll(&mut self, now: Instant, done: &mut dyn FnMut(Tag)) -> Result<(), Fault>;

    /// As much of [`poll`](Self::poll) as needs no system call.
    fn glance(&mut self, _now: Instant, _done: &mut dyn FnMut(Tag)) -> Result<(), Fault> {
        Ok(())
    }

    /// Abandons unfinished transfers, and returns their loans once nothing can touch the bytes.
    fn halt(self: Box<Self>) -> DeferredDrop;
}

/// What is left of a halted connection. Dropping it may take seconds, so that is a separate step.
pub type DeferredDrop = Option<Box<dyn Send>>;

/// Gives each transfer a deadline, and notices a donor that dies while there are none.
pub struct Watchdog {
    last_progress: Instant,
    min_deadline: Duration,
    /// The longest wait for a transfer of late.
    slowest: Duration,
}

impl Watchdog {
    /// The longest that a transfer may take once all before it are done.
    pub(crate) const MAX_DEADLINE: Duration = Duration::from_secs(5);
    const PROBE_AFTER: Duration = Duration::from_secs(1);

    /// The deadline is `min_deadline` on a quick link, and longer on one that has been slow.
    pub fn new(now: Instant, min_deadline: Duration) -> Self {
        Self { last_progress: now, min_deadline, slowest: Duration::ZERO }
    }

    /// A transfer has started on an idle connection.
    pub fn begin(&mut self, now: Instant) {
        self.last_progress = now;
    }

    /// A transfer has finished.
    pub fn progress(&mut self, now: Instant) {
        let wait = now.saturating_duration_since(self.last_progress);
        self.slowest = wait.max(self.slowest.saturating_sub(wait / 64));
        self.last_progress = now;
    }

    /// For a connection with work in flight.
    pub fn check(&self, now: Instant) -> Result<(), Fault> {
        let deadline = (16 * self.slowest).clamp(self.min_deadline, Self::MAX_DEADLINE);
        if now < self.last_progress + deadline { Ok(()) } else { Err(Fault::Silent) }
    }

    /// For a connection with none.
    pub fn wants_probe(&self, now: Instant) -> bool {
        now >= self.last_progress + Self::PROBE_AFTER
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_link_gets_longer_until_it_has_been_quick_for_a_while() {
        let (mut now, second) = (Instant::now(), Duration::from_secs(1));
        let mut watchdog = Watchdog::new(now, second);
        let mut after = |transfers, each| {
            for _ in 0..transfers {
                now += each;
                watchdog.progress(now);
            }
            [1, 4, 5].map(|seconds| watchdog.check(now + seconds * second).is_ok())
        };
        assert_eq!(after(1, second / 1000), [false; 3]);
        assert_eq!(after(1, second / 2), [true, true, false]);
        assert_eq!(after(40_000, second / 1000), [false; 3]);
    }
}
