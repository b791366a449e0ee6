//! Keeps the writes of a closed connection from landing after requests that were sent later, as
//! guarantee G1 in `docs/guarantees.md` requires.
//!
//! A connection is *open*, then *closed* by its client, and then that close is *acknowledged* by
//! the connection's queue thread. On seeing the close, the thread drops the requests that it cannot
//! submit at once. The connection's writes that are then in flight are *orphans*. The thread lists
//! them in the [`Fence`], for all queues to see, and only then acknowledges the close.
//!
//! A request that is read from any socket waits until every close has been acknowledged, and then
//! for the orphans that it overlaps. Reads wait too, or else a page could change between two reads
//! with no writer left.
//!
//! Neither wait depends on any client's progress. A client that has only shut down its sending side
//! can still read its replies, so its connection counts as open.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use swapmeet_queue::{DEPTH, Tag};

/// An orphan (a write in flight whose client has closed its connection) is packed into a `u64`: its
/// page count in this many low bits, and its first page above.
const LENGTH_BITS: u32 = 24;
const NO_ORPHAN: u64 = 0;

/// One export's closed connections, and their *orphans*: the writes that they left in flight. The
/// export's queue threads share this. No method blocks or allocates, except `new`.
pub(crate) struct Fence {
    /// An `epoll` of the clients' sockets. It is readable while a close is unacknowledged.
    closes: OwnedFd,
    connections: AtomicUsize,
    /// By queue and tag: the pages of the *orphan* there, a write still in flight whose client has
    /// closed its connection. The `u64` is `first_page << LENGTH_BITS | page_count`, or `NO_ORPHAN`
    /// if the tag has no such write.
    orphans: Box<[[AtomicU64; DEPTH as usize]]>,
    orphan_count: AtomicUsize,
}

/// Counts a connection in the [`Fence`]. Keep this until all of the connection's commands have
/// ended, since the fence skips its check for closes while it counts only one connection.
pub(crate) struct Registration(Arc<Fence>);

impl Fence {
    pub(crate) fn new(queues: usize) -> io::Result<Self> {
        Ok(Self {
            closes: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            connections: AtomicUsize::new(0),
            orphans: (0..queues).map(|_| [const { AtomicU64::new(NO_ORPHAN) }; _]).collect(),
            orphan_count: AtomicUsize::new(0),
        })
    }

    /// Watches `socket` for its close. This must come before the handshake lets the socket's client
    /// make requests.
    pub(crate) fn register(self: &Arc<Self>, socket: impl AsFd) -> io::Result<Registration> {
        epoll::add(&self.closes, socket, EventData::new_u64(0), EventFlags::HUP)?;
        self.connections.fetch_add(1, SeqCst);
        Ok(Registration(self.clone()))
    }

    /// Records that the client at `socket` will submit nothing more. First pass each write that the
    /// client has in flight to [`Self::add_orphan`], or a later request could overtake that write.
    pub(crate) fn acknowledge_close(&self, socket: impl AsFd) {
        let _unless_done_before = epoll::delete(&self.closes, socket);
    }

    /// True if every connection that has been closed by now, other than the caller's own, has had
    /// its writes in flight listed by [`Self::add_orphan`].
    pub(crate) fn are_closes_acknowledged(&self) -> bool {
        // Use `poll` on the epoll descriptor, because `epoll_wait` with a zero timeout can miss an
        // event that another thread is looking at.
        let mut closes = [PollFd::new(&self.closes, PollFlags::IN)];
        self.connections.load(SeqCst) == 1
            || rustix::event::poll(&mut closes, Some(&Timespec::default())) == Ok(0)
    }

    /// Lists the write to `pages` that is in flight on a queue's tag as an orphan: a write whose
    /// client has closed its connection. Requests that overlap `pages` then wait for the write to
    /// end.
    pub(crate) fn add_orphan(&self, queue: usize, tag: Tag, pages: &Range<u64>) {
        let orphan = pages.start << LENGTH_BITS | (pages.end - pages.start);
        if self.orphans[queue][usize::from(tag)].swap(orphan, SeqCst) == NO_ORPHAN {
            self.orphan_count.fetch_add(1, SeqCst);
        }
    }

    /// Records that the write on a queue's tag has ended, and undoes any [`Self::add_orphan`] for
    /// that write.
    pub(crate) fn end_write(&self, queue: usize, tag: Tag) {
        let orphan = &self.orphans[queue][usize::from(tag)];
        if orphan.load(SeqCst) != NO_ORPHAN {
            orphan.store(NO_ORPHAN, SeqCst);
            self.orphan_count.fetch_sub(1, SeqCst);
        }
    }

    pub(crate) fn has_orphan_in(&self, pages: &Range<u64>) -> bool {
        let overlaps = |orphan: u64| {
            let (start, length) = (orphan >> LENGTH_BITS, orphan % (1 << LENGTH_BITS));
            start < pages.end && pages.start < start + length
        };
        self.orphan_count.load(SeqCst) > 0
            && self.orphans.as_flattened().iter().any(|orphan| overlaps(orphan.load(SeqCst)))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_close_shows_at_once_and_until_it_is_acknowledged_and_a_half_close_does_not() {
        let fence = Arc::new(Fence::new(1).unwrap());
        let [(ours, theirs), other] = [(); 2].map(|()| UnixStream::pair().unwrap());
        let _registrations = [&ours, &other.0].map(|it| fence.register(it).unwrap());
        theirs.shutdown(Shutdown::Write).unwrap();
        assert!(fence.are_closes_acknowledged());
        drop(theirs);
        assert!(!fence.are_closes_acknowledged() && !fence.are_closes_acknowledged());
        fence.acknowledge_close(&ours);
        assert!(fence.are_closes_acknowledged());
    }

    #[test]
    fn an_orphan_holds_up_only_its_own_pages_and_only_until_it_ends() {
        let (fence, end) = (Fence::new(2).unwrap(), 1 << 32);
        (0..2).for_each(|_| fence.add_orphan(1, 31, &(end - 8192..end)));
        fence.add_orphan(0, 0, &(0..1));
        fence.end_write(0, 31);
        let held = || [0..1, 1..end - 8192, end - 1..end].map(|it| fence.has_orphan_in(&it));
        assert_eq!(held(), [true, false, true]);
        fence.end_write(1, 31);
        assert_eq!(held(), [true, false, false]);
    }
}
