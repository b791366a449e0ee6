//! One queue's decisions: which copies to read and write, when to wait, and when to go on without.
//!
//! The engine does no I/O and reads no clock. It is told of requests, transfers and links, and
//! [`MirrorEngine::advance`] turns that into [`Action`]s. It allocates only when it is made.

mod links;
mod request;
#[cfg(test)]
mod tests;
mod transfers;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use swapmeet_protocol::RemoteAddr;
use swapmeet_protocol::limits::MAX_COPIES_IN_A_MOVE;
use swapmeet_transport::{self as transport, Direction, Fault, Tag, Transfer};

use self::links::Links;
use self::request::Request;
use self::transfers::{Context, Step, Wait};
use crate::map::{CopySet, DonorIndex, Map};
use crate::queue_core::{Engine, Order, QueueSpec};

/// What a front end asks for.
#[derive(Clone, Debug)]
pub struct Command {
    /// What to do.
    pub op: Op,
    /// Which pages to do it to.
    pub pages: Range<u64>,
}

/// The kinds of [`Command`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Fill the start of the tag's buffer with the pages.
    Read,
    /// Store the pages from the start of the tag's buffer.
    Write,
    /// Change part of one page, with no other write in between. The new bytes are at the same
    /// offsets in the second page of the tag's buffer.
    Patch {
        /// The offset of the first.
        start: u16,
        /// The offset after the last.
        end: u16,
    },
    /// Store bytes from the start of the tag's buffer that are whole blocks of a cache's origin,
    /// but not whole pages.
    WriteSectors {
        /// How far into the first page they go.
        skip: u16,
        /// How many there are.
        bytes: u32,
    },
    /// Make the pages read as zeros: both discard and write-zeroes.
    Zero,
    /// Make the earlier writes durable. Only a cache has anything to do for that.
    Flush,
    /// Copy the written pages to the copy that is being rebuilt. Only repair asks for this.
    Rebuild,
    /// Make the copies agree on the unsettled pages. Only repair asks for this.
    Resync,
    /// Read the pages from one copy, and mend it. Only repair asks for this.
    Scrub {
        /// Which.
        copy: CopySet,
    },
}

impl Op {
    fn is_repair(self) -> bool {
        matches!(self, Self::Rebuild | Self::Resync | Self::Scrub { .. })
    }
}

/// Why a command failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IoError {
    /// It reaches past the volume or past its buffer.
    #[error("the request is out of range")]
    OutOfRange,
    /// No donor has a current copy any more.
    #[error("every copy is lost")]
    Lost,
    /// Every current copy of a page fails its checksum.
    #[error("every copy is corrupt")]
    Corrupt,
    /// The user said to stop waiting, or gave the volume to another writer.
    #[error("the volume is no longer served here")]
    Abandoned,
    /// It has waited for donors for as long as it may.
    #[error("no copy could be reached in time")]
    TimedOut,
    /// A cache's origin has failed it, with this error.
    #[error("the origin failed: {0}")]
    Origin(rustix::io::Errno),
}

/// What the engine wants done.
#[derive(Debug)]
pub(crate) enum Action {
    /// Move `local`, a range of the tag's buffer, to or from a donor whose link is up.
    Transfer {
        tag: Tag,
        donor: DonorIndex,
        direction: Direction,
        local: Range<usize>,
        remote: RemoteAddr,
    },
    /// Acknowledge the command.
    Finish { tag: Tag, result: Result<(), IoError> },
}

/// The buffer of each tag. The engine asks only for those that no transfer is using.
pub(crate) trait Buffers {
    fn get(&mut self, tag: Tag) -> &mut [u8];
}

pub(crate) struct MirrorEngine {
    map: Arc<Map>,
    links: Links,
    /// By tag.
    requests: Box<[Option<Request>]>,
    /// The requests that have no transfer in flight.
    idle: VecDeque<Tag>,
    actions: VecDeque<Action>,
    spec: QueueSpec,
    /// The latest epoch that it has seen.
    epoch: u64,
    /// Until it has caught up with that, a bit for each tag whose transfers began before it.
    lagging: Option<u64>,
}

impl MirrorEngine {
    /// An engine with all its links down.
    pub(crate) fn new(map: Arc<Map>, spec: QueueSpec) -> Self {
        let tags = usize::from(spec.tags);
        assert!(tags <= 64, "each tag has a bit");
        Self {
            links: Links::new(map.clone()),
            map,
            requests: (0..tags).map(|_| None).collect(),
            idle: VecDeque::with_capacity(tags),
            actions: VecDeque::with_capacity(tags * MAX_COPIES_IN_A_MOVE),
            spec,
            epoch: 0,
            lagging: None,
        }
    }

    /// Takes every request as far as it can go. Returns how soon to call again even without news.
    pub(crate) fn advance(&mut self, now: Instant, buffers: &mut impl Buffers) -> Option<Duration> {
        self.catch_up();
        let Self { map, links, requests, idle, actions, spec, .. } = self;
        let mut soonest = None;
        idle.retain(|&tag| {
            let slot = &mut requests[usize::from(tag)];
            let Some(request) = slot else { return false };
            let mut context = Context { map, links, now, buffer: buffers.get(tag), actions };
            match request.advance(spec.timeout, &mut context) {
                Step::Wait(Wait::Transfers) => false,
                Step::Wait(reason) => {
                    soonest = Some(soonest.map_or(reason, |other: Wait| other.min(reason)));
                    true
                }
                Step::Finish(result) => {
                    *slot = None;
                    actions.push_back(Action::Finish { tag, result });
                    false
                }
            }
        });
        // Marks and copies change on other threads, which send no word of it.
        soonest.map(|wait| Duration::from_millis(if wait == Wait::Locks { 1 } else { 50 }))
    }

    pub(crate) fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    fn catch_up(&mut self) {
        loop {
            if self.lagging.take_if(|tags| *tags == 0).is_some() {
                self.map.catch_up(self.spec.number, self.epoch);
            }
            if self.lagging.is_some() || self.epoch == self.map.epoch() {
                return;
            }
            let is_in_flight = |request: &Option<Request>| {
                request.as_ref().is_some_and(|it| !it.transfers.is_idle())
            };
            self.epoch = self.map.epoch();
            self.lagging = Some(
                self.requests.iter().rfold(0, |bits, it| bits << 1 | u64::from(is_in_flight(it))),
            );
        }
    }

    fn end_transfer(&mut self, tag: Tag, donor: DonorIndex, is_done: bool) {
        let request = self.requests[usize::from(tag)].as_mut();
        if request.is_some_and(|request| request.transfers.end(donor, is_done)) {
            self.lagging = self.lagging.map(|tags| tags & !(1 << tag));
            // In front, because others may be waiting for the marks that it is about to release.
            self.idle.push_front(tag);
        }
    }
}

impl Engine for MirrorEngine {
    fn submit(&mut self, tag: Tag, command: Command) {
        if !command.op.is_repair() && !self.map.is_in_use.load(Relaxed) {
            self.map.is_in_use.store(true, Relaxed);
        }
        let old = self.requests[usize::from(tag)].replace(Request::new(tag, command));
        assert!(old.is_none(), "tag {tag} is in use");
        self.idle.push_back(tag);
    }

    fn transfer_done(&mut self, tag: Tag, donor: DonorIndex) {
        self.links.carried_a_transfer(donor);
        self.end_transfer(tag, donor, true);
    }

    fn link_up(&mut self, donor: DonorIndex, now: Instant) {
        self.links.came_up(donor, now);
    }

    fn link_broke(&mut self, donor: DonorIndex, fault: Fault, now: Instant) {
        self.links.broke(donor, fault, now);
    }

    fn link_halted(&mut self, donor: DonorIndex) {
        for (tag, _) in (0..).zip(0..self.requests.len()) {
            self.end_transfer(tag, donor, false);
        }
    }

    fn turn(
        &mut self,
        now: Instant,
        buffers: &mut transport::Buffers,
        act: &mut dyn FnMut(Order),
    ) -> Option<Duration> {
        let retry = self.advance(now, buffers);
        while let Some(action) = self.next_action() {
            act(match action {
                Action::Finish { tag, result } => Order::Finish(tag, result),
                Action::Transfer { tag, donor, direction, local, remote } => Order::Start(
                    donor,
                    Transfer { tag, direction, local: buffers.lend(tag, local), remote },
                ),
            });
        }
        retry
    }

    fn take_news_for_controller(&mut self) -> bool {
        self.map.has_dropped.load(Relaxed) && self.map.has_dropped.swap(false, Acquire)
    }
}

impl Buffers for transport::Buffers {
    fn get(&mut self, tag: Tag) -> &mut [u8] {
        self.get_mut(tag)
    }
}
