//! The borrower's side of a data connection: the contract that RDMA, TCP and the simulator share.
//!
//! ```text
//!       flush or poll returns a Fault          halt          drop the DeferredDrop
//! open ------------------------------> faulted ----> halted ----------------------> gone
//!
//! A transfer:  start --> batched --flush--> in flight --poll--> done
//! ```
//!
//! An open connection may be halted too. Invariants:
//!
//! - A transfer holds its [`Loan`] until it is reported done or the connection is halted, so a
//!   buffer is never reused while a device can touch it.
//! - A write is reported done only when the donor's memory holds it.
//! - A fault is final. The owner halts the connection, and dials a new one.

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
///
/// A transfer covers whole pages at an address that is aligned to a page, and no more than the
/// protocol's `MAX_TRANSFER_BYTES`. If the donor speaks version 3 or later, a read may instead
/// cover 1 to `MAX_UNALIGNED_READ_BYTES` bytes at any address. Any other transfer may fault.
pub struct Transfer {
    /// The tag that [`Connection::poll`] reports when the transfer is done.
    pub tag: Tag,
    /// Which way the bytes move.
    pub direction: Direction,
    /// The local bytes, which need no alignment.
    pub local: Loan,
    /// The address of the first byte on the donor.
    pub remote: RemoteAddr,
}

/// Why a connection is of no further use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The donor did not answer in time.
    #[error("it went silent")]
    Silent,
    /// The donor ended the connection.
    #[error("it closed the connection")]
    HungUp,
    /// The donor would not carry out a transfer.
    #[error("it refused a transfer")]
    Refused,
    /// This host failed, most likely for lack of memory. The donor may be healthy.
    #[error("this host failed a transfer (status {0})")]
    Local(u32),
}

impl Fault {
    /// This host has ended an idle connection, because another has taken its place.
    pub const REPLACED: Self = Self::Local(libc::ECANCELED.unsigned_abs());
}

/// One queue's data connection to one donor.
///
/// A write is reported done only when the donor's memory holds it. After a [`Fault`], unfinished
/// writes may still land, in whole or in part, until the donor has fenced this connection. The
/// donor does that before it admits the queue's next connection.
///
/// Watch [`fd`](Self::fd), edge-triggered, for reading and writing, and call [`poll`](Self::poll)
/// and [`flush`](Self::flush) when it is ready. Only [`halt`](Self::halt) and `drop` block or
/// allocate.
pub trait Connection: Send {
    /// The descriptor to watch for readiness. `None` for a simulated connection.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// Whether [`flush`](Self::flush) makes the kernel allocate memory for the bytes, as TCP does.
    fn allocates_to_send(&self) -> bool {
        false
    }

    /// True if every transfer that was started has been reported as done. A connection that never
    /// says so is never replaced while it works.
    fn is_idle(&self) -> bool {
        false
    }

    /// Adds a transfer to the next batch. A tag may have one transfer at a time.
    fn start(&mut self, transfer: Transfer);

    /// Sends the transfers that have been started, as far as there is room. Call it again after
    /// each poll, to send any that were held back.
    fn flush(&mut self, now: Instant) -> Result<(), Fault>;

    /// Ends finished transfers, dropping the [`Loan`]s of their buffers, and reports them to
    /// `done`.
    ///
    /// Call it on a timer as well: wake-ups can be lost, and deadlines are checked here.
    fn poll(&mut self, now: Instant, done: &mut dyn FnMut(Tag)) -> Result<(), Fault>;

    /// Does the part of [`poll`](Self::poll) that needs no system call, for busy polling.
    fn poll_without_syscall(
        &mut self,
        _now: Instant,
        _done: &mut dyn FnMut(Tag),
    ) -> Result<(), Fault> {
        Ok(())
    }

    /// Abandons unfinished transfers, and drops the [`Loan`]s of their buffers once nothing can
    /// touch the bytes.
    fn halt(self: Box<Self>) -> DeferredDrop;
}

/// The resources of a connection after [`Connection::halt`]. Dropping them may take seconds, so
/// that is a separate step.
pub type DeferredDrop = Option<Box<dyn Send>>;

/// Detects a silent donor: gives transfers a deadline, and says when to probe an idle connection.
pub struct Watchdog {
    last_progress: Instant,
    min_deadline: Duration,
    /// The longest recent wait for a transfer to finish. It decays as faster transfers finish.
    slowest: Duration,
}

impl Watchdog {
    /// The longest that a transfer may take, counted from the end of the transfer before it, before
    /// the donor counts as silent.
    pub(crate) const MAX_DEADLINE: Duration = Duration::from_secs(5);
    /// How long a connection may be idle before it sends a probe.
    const PROBE_AFTER: Duration = Duration::from_secs(1);

    /// Makes a watchdog whose deadline for a transfer is `min_deadline` on a quick network, and
    /// longer on one that has been slow.
    pub fn new(now: Instant, min_deadline: Duration) -> Self {
        Self { last_progress: now, min_deadline, slowest: Duration::ZERO }
    }

    /// Starts the time within which the donor must finish a transfer. Call it when a transfer is
    /// sent on an idle connection.
    pub fn begin(&mut self, now: Instant) {
        self.last_progress = now;
    }

    /// Restarts the time within which the donor must finish its next transfer. Call it when a
    /// transfer finishes.
    pub fn progress(&mut self, now: Instant) {
        let wait = now.saturating_duration_since(self.last_progress);
        self.slowest = wait.max(self.slowest.saturating_sub(wait / 64));
        self.last_progress = now;
    }

    /// Fails with [`Fault::Silent`] if no transfer has finished within the deadline. Call it only
    /// while transfers are in flight.
    pub fn check(&self, now: Instant) -> Result<(), Fault> {
        let deadline = (16 * self.slowest).clamp(self.min_deadline, Self::MAX_DEADLINE);
        if now < self.last_progress + deadline { Ok(()) } else { Err(Fault::Silent) }
    }

    /// Whether a connection with nothing in flight has been idle for long enough to send a probe.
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
