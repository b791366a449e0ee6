//! Keeps the writes of a closed connection from landing after requests that were sent later (G1).
//!
//! When a queue thread sees that a client has closed its connection, it drops what it cannot submit
//! at once. The writes that are then in flight are *orphans*. It lists them here, for all queues to
//! see, and only then acknowledges the close. A request that is read from any socket waits until
//! every close has been acknowledged, and then for the orphans that it overlaps. Reads wait too, or
//! else a page could change between two of them with no writer left.
//!
//! Neither wait depends on a client. One that has only stopped sending can still read its replies,
//! so its connection counts as open.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use swapmeet_queue::{DEPTH, Tag};

/// An orphan is stored as its first page above this many bits for its number of pages.
const LENGTH_BITS: u32 = 24;
const NO_ORPHAN: u64 = 0;

/// What the queues of one export share. Nothing here blocks or allocates, once it is made.
pub(crate) struct Fence {
    /// An `epoll` of the clients' sockets. It is readable while a close is unacknowledged.
    closes: OwnedFd,
    connections: AtomicUsize,
    /// By queue and tag.
    orphans: Box<[[AtomicU64; DEPTH as usize]]>,
    orphan_count: AtomicUsize,
}

/// Counts a connection. It must last until all the connection's commands have ended.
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

    /// Watches `socket` for its close. This must come before its client is told to make requests.
    pub(crate) fn register(self: &Arc<Self>, socket: impl AsFd) -> io::Result<Registration> {
        epoll::add(&self.closes, socket, EventData::new_u64(0), EventFlags::HUP)?;
        self.connections.fetch_add(1, SeqCst);
        Ok(Registration(self.clone()))
    }

    /// The client at `socket` will submit nothing more, and all its orphans are listed.
    pub(crate) fn acknowledge_close(&self, socket: impl AsFd) {
        let _unless_done_before = epoll::delete(&self.closes, socket);
    }

    /// Whether every other connection that has been closed by now has its orphans listed.
    pub(crate) fn are_closes_acknowledged(&self) -> bool {
        // `epoll_wait` with no timeout can miss an event that another thread is looking at.
        let mut closes = [PollFd::new(&self.closes, PollFlags::IN)];
        self.connections.load(SeqCst) == 1
            || rustix::event::poll(&mut closes, Some(&Timespec::default())) == Ok(0)
    }

    /// Lists the write to `pages` that is in flight on a queue's tag.
    pub(crate) fn add_orphan(&self, queue: usize, tag: Tag, pages: &Range<u64>) {
        let orphan = pages.start << LENGTH_BITS | (pages.end - pages.start);
        if self.orphans[queue][usize::from(tag)].swap(orphan, SeqCst) == NO_ORPHAN {
            self.orphan_count.fetch_add(1, SeqCst);
        }
    }

    /// The write on a queue's tag has ended, whether or not it was an orphan.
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
