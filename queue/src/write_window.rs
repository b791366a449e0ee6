//! Keeps a page fault's read from waiting behind bulk writes.
//!
//! A connection delivers in order, and the NICs at its ends serve all connections in turn. So a
//! read waits for whatever has been sent before it. While [`PageFaults`] are expected, a connection
//! therefore sends only a *window* of writes at a time, in parts if need be, and reads go ahead of
//! the rest.
//!
//! The window follows the delay, as TCP Vegas's does. It grows while writes take hardly longer than
//! the quickest did, and shrinks when they queue up. So it comes to what keeps the network busy.
//!
//! Invariants:
//!
//! - Transfers may overtake each other, so an engine that relies on their order
//!   [has no window](crate::Engine::write_window_pages).
//! - A write is reported done only when its last part is, and has one part in flight at most.
//! - A write that waits holds its buffer's loan, and gives that up when the connection is halted.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_transport::{Connection, DeferredDrop, Direction, Fault, Tag, Transfer};

use crate::page_faults::PageFaults;

/// A write has queued up if it takes this much longer than the quickest.
const TOLERATED_DELAY: Duration = Duration::from_micros(100);

/// The window that one queue's connections get.
#[derive(Clone)]
pub struct WriteWindow {
    /// The smallest window, which is also the first.
    pub min_pages: usize,
    /// The tags of the queue's transfers are below this.
    pub tags: usize,
    /// What writes give way to.
    pub faults: PageFaults,
}

/// A connection whose writes give way to page faults.
struct WindowedConnection {
    /// `None` once the connection has been halted.
    inner: Option<Box<dyn Connection>>,
    /// What is left of `inner` then.
    _halted: DeferredDrop,
    writes: Writes,
    faults: PageFaults,
}

struct Writes {
    /// The writes, or the rests of writes, that have not been sent. The next to go is the first.
    waiting: VecDeque<Transfer>,
    /// By tag: the part that is in flight.
    parts: Box<[Option<Part>]>,
    bytes_in_flight: usize,
    window_bytes: usize,
    min_window_bytes: usize,
    /// The least time that a part has taken.
    quickest: Duration,
}

struct Part {
    bytes: usize,
    /// When the part was sent, if it had to fit the window. Only such a part changes the window.
    sent_at: Option<Instant>,
    /// What is left of the write after this part.
    rest: Option<Transfer>,
}

impl WriteWindow {
    /// Gives `connection` this window. This allocates.
    pub fn apply(&self, connection: Box<dyn Connection>) -> Box<dyn Connection> {
        let writes = Writes {
            waiting: VecDeque::with_capacity(self.tags),
            parts: (0..self.tags).map(|_| None).collect(),
            bytes_in_flight: 0,
            window_bytes: self.min_pages * PAGE_BYTES,
            min_window_bytes: self.min_pages * PAGE_BYTES,
            quickest: Duration::MAX,
        };
        let (inner, faults) = (Some(connection), self.faults.clone());
        Box::new(WindowedConnection { inner, _halted: None, writes, faults })
    }
}

impl Writes {
    /// Takes the next part that may be sent. `limited_at` is the time, if the window applies.
    fn next_part(&mut self, limited_at: Option<Instant>) -> Option<Transfer> {
        let room = match limited_at {
            Some(_) => self.window_bytes.saturating_sub(self.bytes_in_flight),
            None => usize::MAX,
        };
        // Wait for half of the window to be free, rather than send a page at a time.
        let mut write =
            self.waiting.pop_front_if(|it| room >= it.local.bytes().min(self.window_bytes / 2))?;
        let rest = write.local.split_off(room);
        let bytes = write.local.bytes();
        let rest = rest.map(|local| Transfer {
            local,
            remote: write.remote.offset(bytes as u64),
            ..write
        });
        self.parts[usize::from(write.tag)] = Some(Part { bytes, sent_at: limited_at, rest });
        self.bytes_in_flight += bytes;
        Some(write)
    }

    /// Handles the end of the inner connection's transfer with this `tag`, and reports that to
    /// `done` unless it is a part of a write that has more.
    fn finish(&mut self, tag: Tag, now: Instant, done: &mut dyn FnMut(Tag)) {
        let Some(Part { bytes, sent_at, rest }) = self.parts[usize::from(tag)].take() else {
            return done(tag);
        };
        self.bytes_in_flight -= bytes;
        match rest {
            Some(rest) => self.waiting.push_front(rest),
            None => done(tag),
        }
        if let Some(sent_at) = sent_at {
            self.adapt(now.saturating_duration_since(sent_at));
        }
    }

    fn adapt(&mut self, latency: Duration) {
        self.quickest = self.quickest.min(latency);
        if latency > self.quickest + TOLERATED_DELAY {
            self.window_bytes = self.min_window_bytes.max(self.window_bytes - PAGE_BYTES);
        } else if !self.waiting.is_empty() {
            self.window_bytes += PAGE_BYTES;
        }
    }
}

impl Connection for WindowedConnection {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.inner.as_ref()?.fd()
    }

    fn allocates_to_send(&self) -> bool {
        self.inner.as_ref().is_some_and(|it| it.allocates_to_send())
    }

    fn is_idle(&self) -> bool {
        self.writes.waiting.is_empty() && self.inner.as_ref().is_some_and(|it| it.is_idle())
    }

    fn start(&mut self, transfer: Transfer) {
        match (transfer.direction, &mut self.inner) {
            (Direction::Read, Some(inner)) => inner.start(transfer),
            _ => self.writes.waiting.push_back(transfer),
        }
    }

    fn flush(&mut self, now: Instant) -> Result<(), Fault> {
        let inner = self.inner.as_mut().ok_or(Fault::HungUp)?;
        if !self.writes.waiting.is_empty() {
            let limited_at = self.faults.are_expected(now).then_some(now);
            while let Some(part) = self.writes.next_part(limited_at) {
                inner.start(part);
            }
        }
        inner.flush(now)
    }

    fn poll(&mut self, now: Instant, done: &mut dyn FnMut(Tag)) -> Result<(), Fault> {
        let inner = self.inner.as_mut().ok_or(Fault::HungUp)?;
        inner.poll(now, &mut |tag| self.writes.finish(tag, now, done))
    }

    fn poll_without_syscall(
        &mut self,
        now: Instant,
        done: &mut dyn FnMut(Tag),
    ) -> Result<(), Fault> {
        let inner = self.inner.as_mut().ok_or(Fault::HungUp)?;
        inner.poll_without_syscall(now, &mut |tag| self.writes.finish(tag, now, done))
    }

    /// Frees no memory of its own, since the heap's lock may be held by a thread that waits for
    /// swap.
    fn halt(mut self: Box<Self>) -> DeferredDrop {
        self._halted = self.inner.take().and_then(Connection::halt);
        self.writes.waiting.clear();
        self.writes.parts.fill_with(|| None);
        Some(self)
    }
}

#[cfg(test)]
mod tests;
