//! The engine of a front end's queue: splits commands into pages, and ends them.
//!
//! `reader.rs` reads one page, and `writer.rs` writes one. Each page changes by one store to the
//! index, so commands need no locks on pages. A patch, which changes part of a page, reads the page
//! and writes it back only if it is still the same version. Otherwise it starts again.
//!
//! A turn does reads first and only a little of the writes, so that a read never waits behind much
//! compression. The queue sends a turn's READs and results only when the turn is over, so a turn
//! that has any leaves the writes to the next.

mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_queue::{
    Action, BUFFER_BYTES, Command, DEPTH, DonorIndex, Engine, IoError, MAX_HOLE_PAGES, Op, to_usize,
};
use swapmeet_transport::{Buffers, Fault, Memory, Tag};

use self::reader::{Context, Outcome, Reader, SLOT_BYTES, Wanted};
use self::writer::{PageWrite, PageWriter, Written};
use crate::codec::Compressor;
use crate::links::Links;
use crate::log::Version;
use crate::spec::PackedSpec;
use crate::store::Store;

/// The most pages that one turn writes, and the most that it discards.
const WRITES_PER_TURN: usize = 8;
const DISCARDS_PER_TURN: u64 = 16 << 10;
/// The most pages that one turn writes while page faults are expected. A fault that comes during a
/// turn waits for all of its compression.
const WRITES_PER_TURN_AMONG_FAULTS: usize = 1;
/// The most RAM that a codec's contexts take.
const COMPRESSOR_BYTES: u64 = 256 << 10;
/// The most writes that wait for room which will probably not come. Further ones fail at once, so
/// that the front end has tags left for reads and discards (P2).
const MAX_DOUBTFUL_WRITES: usize = DEPTH as usize - 4;
/// How long a page whose donors cannot be reached waits before it is looked up again.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct PackedEngine {
    store: Arc<Store>,
    links: Links,
    compressor: Compressor,
    reader: Reader,
    writer: PageWriter,
    /// The unfinished commands, by tag.
    requests: [Option<Request>; DEPTH as usize],
    /// The tags of the unfinished commands, oldest first.
    order: Vec<Tag>,
    /// The size of each command's buffer.
    buffer_bytes: usize,
    /// How long a command may wait. `None` means for ever.
    timeout: Option<Duration>,
    /// When to try the pages again whose donors could not be reached. `None` means at once.
    retry_at: Option<Instant>,
    /// True if the last turn put its writes off. The next may not, so reads cannot starve writes.
    has_deferred_writes: bool,
    /// The most pages that the next turn writes.
    writes_per_turn: usize,
}

/// An unfinished command. In its sets of pages, bit `n` stands for the command's page `n`.
struct Request {
    op: Op,
    /// The command's first page.
    first: u64,
    /// The pages that are yet to be written, discarded or searched for holes.
    unwritten: Range<u64>,
    /// The pages that are not in the buffer yet, and those of them that are not being fetched.
    unread: u16,
    unasked: u16,
    /// The pages that wait for `retry_at`.
    parked: u16,
    /// For a patch: the version of the page that is in the buffer.
    version: Option<Version>,
    /// When the first turn saw the command.
    since: Option<Instant>,
    error: Option<IoError>,
}

impl PackedEngine {
    /// The engine of the queue with this `number`.
    pub(crate) fn new(
        store: Arc<Store>,
        number: u16,
        buffer_bytes: usize,
        timeout: Option<Duration>,
        now: Instant,
    ) -> io::Result<Self> {
        Ok(Self {
            links: Links::new(store.clone(), number, Reader::slots(&store.spec), now),
            compressor: Compressor::new(store.spec.codec),
            reader: Reader::new(&store.spec)?,
            writer: PageWriter::new(),
            requests: [const { None }; _],
            order: Vec::with_capacity(DEPTH.into()),
            buffer_bytes,
            timeout,
            retry_at: None,
            has_deferred_writes: false,
            writes_per_turn: WRITES_PER_TURN,
            store,
        })
    }

    /// About how much RAM an engine takes, beyond its commands' buffers.
    pub(crate) fn own_bytes(spec: &PackedSpec) -> u64 {
        u64::from(Reader::slots(spec)) * SLOT_BYTES as u64 + COMPRESSOR_BYTES
    }

    /// Ends the fetches that can end, and starts those of the pages that are yet to be asked for.
    fn read(&mut self, now: Instant, buffers: &mut Buffers, act: &mut dyn FnMut(Action)) {
        let Self { store, links, compressor, reader, requests, order, .. } = self;
        let mut cx = Context { store, links, compressor, buffers, act };
        reader.advance(&mut cx, |wanted, outcome| {
            if let Some(request) = &mut requests[usize::from(wanted.tag)] {
                request.page_ended(wanted.position, outcome);
            }
        });
        let is_retry_due = self.retry_at.is_none_or(|at| now >= at);
        if is_retry_due {
            self.retry_at = Some(now + RETRY_PAUSE);
        }
        for &tag in &*order {
            let Some(request) = &mut requests[usize::from(tag)] else { continue };
            if is_retry_due {
                request.unasked |= std::mem::take(&mut request.parked);
            }
            while request.unasked != 0 && request.error.is_none() {
                let position = request.unasked.trailing_zeros() as usize;
                request.unasked &= request.unasked - 1;
                let wanted = Wanted { tag, position, page: request.first + position as u64 };
                let Some(outcome) = reader.read(wanted, &mut cx) else { continue };
                request.page_ended(position, outcome);
                if matches!(outcome, Outcome::Busy) {
                    break;
                }
            }
        }
    }

    /// True if there are writes, and they would hold up a read that this turn has sent or ended.
    fn should_defer_writes(&self, has_sent: bool) -> bool {
        let requests = || self.requests.iter().flatten();
        requests().any(Request::can_write)
            && (has_sent || requests().any(|it| it.op == Op::Read && it.unread == 0))
    }

    /// Writes and discards pages, oldest command first. Returns true if more could be done at once.
    fn write(&mut self, now: Instant, buffers: &mut Buffers) -> bool {
        let (mut writes, mut discards) = (self.writes_per_turn, DISCARDS_PER_TURN);
        let (mut is_blocked, mut is_doubtful, mut has_more, mut waiting) = (false, false, false, 0);
        for &tag in &self.order {
            let Some(request) = &mut self.requests[usize::from(tag)] else { continue };
            if request.op == Op::Zero && request.error.is_none() {
                let Range { start, end } = request.unwritten;
                request.unwritten.start = end.min(start + discards);
                discards -= request.unwritten.start - start;
                self.store.discard(start..request.unwritten.start);
                continue;
            } else if request.op == Op::FindHoles && request.error.is_none() {
                for (is_hole, page) in buffers.get_mut(tag).iter_mut().zip(&mut request.unwritten) {
                    *is_hole = self.store.is_hole(page).into();
                }
                continue;
            }
            // Once one write has had to wait, the later ones would too, so they are not tried.
            let is_too_many = is_doubtful && waiting >= MAX_DOUBTFUL_WRITES;
            is_blocked &= !is_too_many;
            while request.can_write() && writes > 0 && !is_blocked {
                let write = request.next_page(tag, buffers.get_mut(tag));
                match self.writer.write(write, &self.store, &mut self.compressor, now) {
                    Written::Done => request.unwritten.start += 1,
                    Written::Changed => (request.unread, request.unasked, has_more) = (1, 1, true),
                    Written::Blocked => is_blocked = true,
                    Written::Doubtful if !is_too_many => (is_blocked, is_doubtful) = (true, true),
                    Written::Doubtful | Written::NoSpace => {
                        self.store.refused_writes.fetch_add(1, Relaxed);
                        request.error = Some(IoError::NoSpace);
                    }
                }
                // A write that waits does not count, or it would keep those that must be refused
                // from their turn.
                writes -= usize::from(!is_blocked);
            }
            has_more |= request.can_write() && !is_blocked;
            waiting += usize::from(request.can_write());
        }
        has_more || discards == 0
    }

    /// Reports the commands that are complete, have failed, or have waited for too long.
    fn finish(&mut self, now: Instant, act: &mut dyn FnMut(Action)) {
        self.order.retain(|&tag| {
            let slot = &mut self.requests[usize::from(tag)];
            let Some(request) = slot else { return false };
            let since = *request.since.get_or_insert(now);
            let result = match request.error {
                Some(error) => Err(error),
                None if request.unread == 0 && request.unwritten.is_empty() => Ok(()),
                None if self.timeout.is_some_and(|it| now - since >= it) => Err(IoError::TimedOut),
                None => return true,
            };
            if request.unread != 0 {
                self.reader.cancel(tag);
            }
            self.writer.forget(tag);
            *slot = None;
            act(Action::Finish(tag, result));
            false
        });
    }
}

impl Engine for PackedEngine {
    fn submit(&mut self, tag: Tag, command: Command) {
        let request = Request::new(command, self.store.spec.pages, self.buffer_bytes);
        assert!(self.requests[usize::from(tag)].replace(request).is_none(), "tag {tag} is in use");
        self.order.push(tag);
    }

    fn transfer_done(&mut self, slot: Tag, donor: DonorIndex) {
        self.links.transfer_done(slot, donor);
        self.reader.transfer_ended(slot, true);
    }

    fn link_up(&mut self, donor: DonorIndex, _: Instant) {
        self.links.set_up(donor, true);
        self.retry_at = None;
    }

    fn link_broke(&mut self, donor: DonorIndex, _: Fault, _: Instant) {
        self.links.set_up(donor, false);
    }

    fn link_halted(&mut self, donor: DonorIndex) {
        self.links.halted(donor, |slot| self.reader.transfer_ended(slot, false));
    }

    fn turn(
        &mut self,
        now: Instant,
        buffers: &mut Buffers,
        act: &mut dyn FnMut(Action),
    ) -> Option<Duration> {
        self.links.begin_turn(now);
        if self.store.is_abandoned() {
            self.requests.iter_mut().flatten().for_each(|it| it.error = Some(IoError::Abandoned));
        }
        let mut has_sent = false;
        self.read(now, buffers, &mut |action| {
            has_sent = true;
            act(action);
        });
        self.has_deferred_writes = !self.has_deferred_writes && self.should_defer_writes(has_sent);
        let has_more = self.has_deferred_writes || self.write(now, buffers);
        self.finish(now, act);
        has_more.then_some(Duration::ZERO)
    }

    fn expect_faults(&mut self, are_expected: bool) {
        self.writes_per_turn =
            if are_expected { WRITES_PER_TURN_AMONG_FAULTS } else { WRITES_PER_TURN };
    }

    fn is_busy(&self) -> bool {
        !self.order.is_empty()
    }

    fn take_news_for_controller(&mut self) -> bool {
        self.store.take_news_for_controller()
    }

    fn memory(&self, _: &Buffers) -> Memory {
        self.reader.memory()
    }
}

impl Request {
    /// The request for `command`, on a volume of `volume_pages`, with a buffer of `buffer_bytes`.
    fn new(Command { op, pages }: Command, volume_pages: u64, buffer_bytes: usize) -> Self {
        let op = if op == Op::ZeroInPlace { Op::Zero } else { op };
        let count = pages.end.saturating_sub(pages.start);
        let is_valid = pages.start <= pages.end
            && pages.end <= volume_pages
            && match op {
                Op::Read | Op::Write => {
                    count <= (buffer_bytes.min(BUFFER_BYTES) / PAGE_BYTES) as u64
                }
                Op::Patch { start, end } => {
                    count == 1 && start <= end && usize::from(end) <= PAGE_BYTES
                }
                Op::FindHoles => count <= MAX_HOLE_PAGES,
                Op::Zero | Op::ZeroInPlace | Op::Flush => true,
                Op::WriteSectors { .. } => false,
            };
        let reads = is_valid && count > 0 && matches!(op, Op::Read | Op::Patch { .. });
        let unread = if reads { u16::MAX >> (16 - count) } else { 0 };
        Self {
            op,
            first: pages.start,
            unwritten: if matches!(op, Op::Read | Op::Flush) { 0..0 } else { pages },
            unread,
            unasked: unread,
            parked: 0,
            version: None,
            since: None,
            error: (!is_valid).then_some(IoError::OutOfRange),
        }
    }

    fn page_ended(&mut self, position: usize, outcome: Outcome) {
        match outcome {
            Outcome::Done(version) => {
                self.unread &= !(1 << position);
                self.version = Some(version);
            }
            Outcome::Failed(error) => self.error = self.error.or(Some(error)),
            Outcome::Changed | Outcome::Busy => self.unasked |= 1 << position,
            Outcome::Unreachable => self.parked |= 1 << position,
        }
    }

    fn can_write(&self) -> bool {
        self.error.is_none() && self.unread == 0 && !self.unwritten.is_empty()
    }

    /// The next page to write from the command's `buffer`. A patch is applied to it first.
    fn next_page<'a>(&self, tag: Tag, buffer: &'a mut [u8]) -> PageWrite<'a> {
        if let Op::Patch { start, end } = self.op {
            let [start, end] = [start, end].map(usize::from);
            buffer.copy_within(PAGE_BYTES + start..PAGE_BYTES + end, start);
        }
        let page = self.unwritten.start;
        let bytes = &buffer[to_usize(page - self.first) * PAGE_BYTES..][..PAGE_BYTES];
        PageWrite { tag, page, bytes, expected: self.version }
    }
}
