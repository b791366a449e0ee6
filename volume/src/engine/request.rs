//! The life of one request.
//!
//! A request is served one *piece* at a time, each within one slab:
//!
//! ```text
//! write  Claiming → Writing                       to every current copy, then record the checksums
//! zero   Claiming                                 forget the checksums
//! read   Reading                                  from one copy, with no marks
//!          └ on a mismatch: Claiming → Checking ⇄ Mending        page by page, copy by copy
//! patch  Claiming → Checking ⇄ Mending → Writing
//! ```
//!
//! It moves on only while it has no transfer in flight, so its buffer is then its own.

use std::collections::VecDeque;
use std::mem;
use std::ops::{ControlFlow, Range};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_transport::{Direction, Tag};

use super::links::Links;
use super::{Action, Command, IoError, Op};
use crate::geometry::{index, to_bytes};
use crate::map::{CopySet, DonorIndex, Map, RUN_PAGES, Slab, Turn};

pub(super) struct Request {
    tag: Tag,
    command: Command,
    piece: Range<u64>,
    stage: Stage,
    in_flight: CopySet,
    /// The copies whose transfers have succeeded since the request last moved.
    arrived: CopySet,
}

#[derive(Clone, Copy)]
enum Stage {
    New,
    Reading,
    Claiming(Option<Turn>),
    /// `holders` have the piece.
    Writing {
        holders: CopySet,
    },
    /// The pages before `page` are right, and the `bad` copies have been tried for this one.
    Checking {
        page: u64,
        bad: CopySet,
    },
    /// The buffer and `holders` have the right page, and the `bad` copies need it.
    Mending {
        page: u64,
        bad: CopySet,
        holders: CopySet,
    },
    /// The page's last write was cut short. What the buffer and `holders` have is to be its content.
    Settling {
        page: u64,
        holders: CopySet,
    },
}

/// What a request works with.
pub(super) struct Context<'a> {
    pub(super) map: &'a Map,
    pub(super) links: &'a Links,
    pub(super) now: Instant,
    pub(super) buffer: &'a mut [u8],
    pub(super) actions: &'a mut VecDeque<Action>,
}

/// Where a request has to stop.
pub(super) enum Step {
    Wait(Wait),
    Finish(Result<(), IoError>),
}

/// What it waits for, the shortest wait first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wait {
    Marks,
    Donors,
    Transfers,
}

/// The next stage, or a stop.
type Flow<T = Stage> = ControlFlow<Step, T>;

impl Wait {
    /// Marks and copies change on other threads, which send no word of it.
    pub(super) fn retry_after(self) -> Duration {
        Duration::from_millis(if self == Self::Marks { 1 } else { 50 })
    }
}

impl Request {
    pub(super) fn new(tag: Tag, command: Command) -> Self {
        let piece = command.pages.start..command.pages.start;
        let none = CopySet::NONE;
        Self { tag, command, piece, stage: Stage::New, in_flight: none, arrived: none }
    }

    /// Returns whether the request had a transfer to `donor`, and now has none at all.
    pub(super) fn end_transfer(&mut self, map: &Map, donor: DonorIndex, is_done: bool) -> bool {
        if self.in_flight.is_empty() {
            return false;
        }
        let copy = self.in_flight & self.slab(map).copies_on(|holder| holder == donor);
        self.in_flight = self.in_flight - copy;
        if is_done {
            self.arrived = self.arrived | copy;
        }
        self.in_flight.is_empty()
    }

    pub(super) fn advance(&mut self, cx: &mut Context<'_>) -> Step {
        loop {
            let arrived = mem::replace(&mut self.arrived, CopySet::NONE);
            let flow = match self.stage {
                _ if cx.map.is_abandoned() => fail(IoError::Abandoned),
                Stage::New => self.begin(cx),
                Stage::Reading => self.read(arrived, cx),
                Stage::Claiming(turn) => self.claim(turn, cx),
                Stage::Writing { holders } => self.write(holders | arrived, cx),
                Stage::Checking { page, bad } => self.check(page, bad, arrived, cx),
                Stage::Mending { page, bad, holders } => {
                    self.mend(page, bad, holders | arrived, cx)
                }
                Stage::Settling { page, holders } => self.settle(page, holders | arrived, cx),
            };
            match flow {
                Flow::Continue(stage) => self.stage = stage,
                Flow::Break(step @ Step::Wait(_)) => return step,
                Flow::Break(step @ Step::Finish(_)) => {
                    self.let_go(cx.map);
                    return step;
                }
            }
        }
    }

    fn begin(&mut self, cx: &Context<'_>) -> Flow {
        let Range { start, end } = self.command.pages;
        let is_inside = start <= end && end <= cx.map.geometry.pages();
        match self.command.op {
            Op::Flush => Flow::Break(Step::Finish(Ok(()))),
            _ if !is_inside => fail(IoError::OutOfRange),
            Op::Patch { start: from, end: to }
                if end - start != 1 || from > to || usize::from(to) > PAGE_BYTES =>
            {
                fail(IoError::OutOfRange)
            }
            Op::Read | Op::Write if index(to_bytes(end - start)) > cx.buffer.len() => {
                fail(IoError::OutOfRange)
            }
            _ => self.next_piece(cx.map),
        }
    }

    fn next_piece(&mut self, map: &Map) -> Flow {
        self.let_go(map);
        let start = self.piece.end;
        self.piece = start..self.command.pages.end.min((start + 1).next_multiple_of(RUN_PAGES));
        match self.command.op {
            _ if self.piece.is_empty() => Flow::Break(Step::Finish(Ok(()))),
            Op::Read => Flow::Continue(Stage::Reading),
            _ => Flow::Continue(Stage::Claiming(None)),
        }
    }

    /// Gives up the piece's marks, or its place in line for them.
    fn let_go(&mut self, map: &Map) {
        match mem::replace(&mut self.stage, Stage::New) {
            Stage::New | Stage::Reading | Stage::Claiming(None) => {}
            Stage::Claiming(Some(turn)) => map.marks.leave(turn),
            _ => map.marks.release(&self.piece),
        }
    }

    fn read(&mut self, arrived: CopySet, cx: &mut Context<'_>) -> Flow {
        if arrived.is_empty()
            && let Some(written) = cx.map.checksums.written_span(self.piece.clone())
        {
            return self.fetch(written, CopySet::NONE, cx);
        }
        if self.verify(self.piece.clone(), cx) {
            self.next_piece(cx.map)
        } else {
            Flow::Continue(Stage::Claiming(None))
        }
    }

    fn claim(&mut self, turn: Option<Turn>, cx: &Context<'_>) -> Flow {
        if let Err(turn) = cx.map.marks.take(&self.piece, turn) {
            self.stage = Stage::Claiming(Some(turn));
            return Flow::Break(Step::Wait(Wait::Marks));
        }
        Flow::Continue(match self.command.op {
            Op::Read | Op::Patch { .. } => {
                Stage::Checking { page: self.piece.start, bad: CopySet::NONE }
            }
            _ => Stage::Writing { holders: CopySet::NONE },
        })
    }

    fn write(&mut self, holders: CopySet, cx: &mut Context<'_>) -> Flow {
        self.stage = Stage::Writing { holders };
        let change = if self.command.op == Op::Zero {
            cx.map.checksums.clear(self.piece.clone())
        } else {
            cx.map.checksums.unsettle(self.piece.clone());
            self.replicate(self.piece.clone(), CopySet::ALL, holders, cx)?;
            cx.map.checksums.record(self.piece.start, &cx.buffer[self.local(&self.piece)])
        };
        self.slab(cx.map).add_written_pages(change);
        self.next_piece(cx.map)
    }

    /// With the marks held, a mismatch can only be a bad copy.
    fn check(&mut self, page: u64, bad: CopySet, arrived: CopySet, cx: &mut Context<'_>) -> Flow {
        if page == self.piece.end {
            let Op::Patch { start, end } = self.command.op else { return self.next_piece(cx.map) };
            let [start, end] = [start, end].map(usize::from);
            cx.buffer.copy_within(PAGE_BYTES + start..PAGE_BYTES + end, start);
            return Flow::Continue(Stage::Writing { holders: CopySet::NONE });
        }
        if cx.map.checksums.is_unsettled(page) && !arrived.is_empty() {
            return Flow::Continue(Stage::Settling { page, holders: arrived });
        } else if self.verify(page..page + 1, cx) {
            return Flow::Continue(Stage::Mending { page, bad, holders: arrived });
        }
        cx.map.checksum_errors.fetch_add(arrived.len(), Relaxed);
        self.stage = Stage::Checking { page, bad: bad | arrived };
        self.fetch(page..page + 1, bad | arrived, cx)
    }

    fn settle(&mut self, page: u64, holders: CopySet, cx: &mut Context<'_>) -> Flow {
        self.stage = Stage::Settling { page, holders };
        self.replicate(page..page + 1, CopySet::ALL, holders, cx)?;
        cx.map.checksums.record(page, &cx.buffer[self.local(&(page..page + 1))]);
        Flow::Continue(Stage::Checking { page: page + 1, bad: CopySet::NONE })
    }

    fn mend(&mut self, page: u64, bad: CopySet, holders: CopySet, cx: &mut Context<'_>) -> Flow {
        self.stage = Stage::Mending { page, bad, holders };
        let mended = self.replicate(page..page + 1, bad, holders, cx);
        // The reader has the right page, and need not wait for a donor that has a wrong one.
        if let Flow::Break(step @ Step::Wait(Wait::Transfers)) = mended {
            return Flow::Break(step);
        }
        Flow::Continue(Stage::Checking { page: page + 1, bad: CopySet::NONE })
    }

    /// Reads `pages` from one current copy that is not `bad`, or waits until one can be reached.
    fn fetch(&mut self, pages: Range<u64>, bad: CopySet, cx: &mut Context<'_>) -> Flow {
        let slab = self.slab(cx.map);
        let sources = slab.current() - bad;
        if sources.is_empty() {
            return fail(if bad.is_empty() { IoError::Lost } else { IoError::Corrupt });
        }
        let reachable = sources & slab.copies_on(|donor| cx.links.is_up(donor));
        Flow::Break(self.transfer(Direction::Read, pages, reachable.first(), cx))
    }

    /// Continues only once every one of `targets` holds `pages` or is no longer current (G2).
    fn replicate(
        &mut self,
        pages: Range<u64>,
        targets: CopySet,
        holders: CopySet,
        cx: &mut Context<'_>,
    ) -> Flow<()> {
        let slab = self.slab(cx.map);
        let current = slab.current();
        let missing = (current & targets) - holders;
        if current.is_empty() {
            return fail(IoError::Lost);
        } else if missing.is_empty() {
            return Flow::Continue(());
        }
        let reachable = missing & slab.copies_on(|donor| cx.links.is_up(donor));
        let awaited = missing & slab.copies_on(|donor| cx.links.is_awaited(donor, cx.now));
        if (reachable | awaited).is_empty() && slab.mark_stale(missing, holders) {
            return Flow::Continue(());
        }
        Flow::Break(self.transfer(Direction::Write, pages, reachable, cx))
    }

    /// Starts a transfer with each of `copies`. If there are none, the request waits (G4).
    fn transfer(
        &mut self,
        direction: Direction,
        pages: Range<u64>,
        copies: CopySet,
        cx: &mut Context<'_>,
    ) -> Step {
        let offset = to_bytes(pages.start) % cx.map.geometry.slab_bytes();
        cx.actions.extend(self.slab(cx.map).locations(copies).map(|copy| Action::Transfer {
            tag: self.tag,
            donor: copy.donor,
            direction,
            local: self.local(&pages),
            remote: copy.region.offset(offset),
        }));
        self.in_flight = copies;
        Step::Wait(if copies.is_empty() { Wait::Donors } else { Wait::Transfers })
    }

    fn verify(&self, pages: Range<u64>, cx: &mut Context<'_>) -> bool {
        cx.map.checksums.verify(pages.start, &mut cx.buffer[self.local(&pages)])
    }

    fn slab<'a>(&self, map: &'a Map) -> &'a Slab {
        &map.slabs[map.geometry.slab_of(self.piece.start)]
    }

    /// Where `pages` are in the buffer.
    fn local(&self, pages: &Range<u64>) -> Range<usize> {
        let offset = |page| index(to_bytes(page - self.command.pages.start));
        offset(pages.start)..offset(pages.end)
    }
}

fn fail<T>(error: IoError) -> Flow<T> {
    Flow::Break(Step::Finish(Err(error)))
}
