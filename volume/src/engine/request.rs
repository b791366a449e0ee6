//! The life of one request.
//!
//! A request is served one *piece* at a time, each within one slab:
//!
//! ```text
//! write        Claiming → Writing                 to every live copy, then record the checksums
//! zero         Claiming → Writing                 only forget the checksums
//! read, scrub  Reading                            from one copy, with no marks
//!                └ on a mismatch: Claiming → Checking
//! patch        Claiming → Checking → Writing
//! rebuild      Claiming → Gathering → Filling     read from one copy, and write to the new one
//!                            └ on a mismatch: Checking → Filling
//!
//! Checking ⇄ Mending, Settling                    page by page, copy by copy
//! ```
//!
//! It moves on only while it has no transfer in flight, so its buffer is then its own.

use std::mem;
use std::ops::{ControlFlow, Range};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_transport::Tag;

use super::flights::{Context, Flights, Step, Wait};
use super::{Command, IoError, Op};
use crate::geometry::{index, to_bytes};
use crate::map::{CopySet, RUN_PAGES, Turn};

const NONE: CopySet = CopySet::NONE;

pub(super) struct Request {
    command: Command,
    piece: Range<u64>,
    stage: Stage,
    pub(super) flights: Flights,
    /// When it first moved.
    pub(super) since: Option<Instant>,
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
    Gathering,
    Filling,
}

/// The next stage, or a stop.
type Flow = ControlFlow<Step, Stage>;

impl Request {
    pub(super) fn new(tag: Tag, command: Command) -> Self {
        let start = command.pages.start;
        Self {
            command,
            piece: start..start,
            stage: Stage::New,
            flights: Flights::new(tag, start),
            since: None,
        }
    }

    /// If it `is_overdue`, it fails rather than wait.
    pub(super) fn advance(&mut self, is_overdue: bool, cx: &mut Context<'_>) -> Step {
        let is_upkeep = matches!(self.command.op, Op::Rebuild | Op::Scrub { .. });
        let result = loop {
            match self.take_a_step(cx) {
                Flow::Continue(stage) => self.stage = stage,
                Flow::Break(Step::Wait(Wait::Donors)) if is_upkeep => break Err(IoError::TimedOut),
                Flow::Break(Step::Wait(Wait::Donors | Wait::Marks)) if is_overdue => {
                    break Err(IoError::TimedOut);
                }
                Flow::Break(Step::Finish(result)) => break result,
                Flow::Break(wait) => return wait,
            }
        };
        self.let_go(cx);
        Step::Finish(result)
    }

    fn take_a_step(&mut self, cx: &mut Context<'_>) -> Flow {
        let arrived = self.flights.take_arrived();
        match self.stage {
            _ if cx.map.is_abandoned() => fail(IoError::Abandoned),
            Stage::New => self.begin(cx),
            Stage::Reading | Stage::Gathering => self.read(arrived, cx),
            Stage::Claiming(turn) => self.claim(turn, cx),
            Stage::Writing { holders } => self.write(holders | arrived, cx),
            Stage::Checking { page, bad } => self.check(page, bad, arrived, cx),
            Stage::Mending { page, bad, holders } => self.mend(page, bad, holders | arrived, cx),
            Stage::Settling { page, holders } => self.settle(page, holders | arrived, cx),
            Stage::Filling => match cx.map.checksums.written_span(self.piece.clone()) {
                Some(written) if arrived.is_empty() => Flow::Break(self.flights.fill(written, cx)),
                _ => self.next_piece(cx),
            },
        }
    }

    fn begin(&mut self, cx: &mut Context<'_>) -> Flow {
        let Range { start, end } = self.command.pages;
        let is_sound = match self.command.op {
            Op::Flush => return Flow::Break(Step::Finish(Ok(()))),
            _ if start > end || end > cx.map.geometry.pages() => false,
            Op::Zero | Op::Rebuild => true,
            Op::Patch { start: from, end: to } => {
                end - start == 1 && from <= to && usize::from(to) <= PAGE_BYTES
            }
            Op::Read | Op::Write | Op::Scrub { .. } => {
                index(to_bytes(end - start)) <= cx.buffer.len()
            }
        };
        if is_sound { self.next_piece(cx) } else { fail(IoError::OutOfRange) }
    }

    fn next_piece(&mut self, cx: &mut Context<'_>) -> Flow {
        self.let_go(cx);
        let start = self.piece.end;
        self.piece = start..self.command.pages.end.min((start + 1).next_multiple_of(RUN_PAGES));
        if self.command.op == Op::Rebuild {
            self.piece.end = self.piece.end.min(start + (cx.buffer.len() / PAGE_BYTES) as u64);
            self.flights.first_page = start;
        }
        match self.command.op {
            _ if self.piece.is_empty() => Flow::Break(Step::Finish(Ok(()))),
            Op::Read | Op::Scrub { .. } => Flow::Continue(Stage::Reading),
            _ => Flow::Continue(Stage::Claiming(None)),
        }
    }

    /// Gives up the piece's marks, or its place in line for them.
    fn let_go(&mut self, cx: &mut Context<'_>) {
        match mem::replace(&mut self.stage, Stage::New) {
            Stage::New | Stage::Reading | Stage::Claiming(None) => {}
            Stage::Claiming(Some(turn)) => cx.map.marks.leave(turn),
            _ => {
                self.flights.disown(self.piece.start, cx);
                cx.map.marks.release(&self.piece);
            }
        }
    }

    fn read(&mut self, arrived: CopySet, cx: &mut Context<'_>) -> Flow {
        let written = cx.map.checksums.written_span(self.piece.clone());
        let is_gathering = matches!(self.stage, Stage::Gathering);
        match written {
            Some(written) if arrived.is_empty() => self.fetch(written, NONE, cx),
            None if is_gathering => self.next_piece(cx),
            _ => match (self.verify(self.piece.clone(), cx), is_gathering) {
                (true, false) => self.next_piece(cx),
                (true, true) => Flow::Continue(Stage::Filling),
                (false, false) => Flow::Continue(Stage::Claiming(None)),
                (false, true) => checking(self.piece.start),
            },
        }
    }

    fn claim(&mut self, turn: Option<Turn>, cx: &Context<'_>) -> Flow {
        if let Err(turn) = cx.map.marks.take(&self.piece, turn) {
            self.stage = Stage::Claiming(Some(turn));
            return Flow::Break(Step::Wait(Wait::Marks));
        }
        match self.command.op {
            Op::Read | Op::Scrub { .. } | Op::Patch { .. } => checking(self.piece.start),
            Op::Rebuild => Flow::Continue(Stage::Gathering),
            Op::Write | Op::Zero | Op::Flush => Flow::Continue(Stage::Writing { holders: NONE }),
        }
    }

    fn write(&mut self, holders: CopySet, cx: &mut Context<'_>) -> Flow {
        self.stage = Stage::Writing { holders };
        let (piece, checksums) = (self.piece.clone(), &cx.map.checksums);
        let change = if self.command.op == Op::Zero {
            checksums.clear(piece)
        } else {
            checksums.unsettle(piece.clone());
            self.flights.replicate(piece.clone(), CopySet::ALL, holders, cx)?;
            checksums.record(piece.start, &cx.buffer[self.flights.local(&piece)])
        };
        cx.slab_of(self.piece.start).add_written_pages(change);
        self.next_piece(cx)
    }

    /// With the marks held, a mismatch can only be a bad copy.
    fn check(&mut self, page: u64, bad: CopySet, arrived: CopySet, cx: &mut Context<'_>) -> Flow {
        if page == self.piece.end {
            return self.use_checked(cx);
        } else if cx.map.checksums.is_unsettled(page) && !arrived.is_empty() {
            return Flow::Continue(Stage::Settling { page, holders: arrived });
        } else if self.verify(page..page + 1, cx) {
            return Flow::Continue(Stage::Mending { page, bad, holders: arrived });
        }
        cx.map.file.checksum_errors().fetch_add(arrived.len(), Relaxed);
        self.stage = Stage::Checking { page, bad: bad | arrived };
        match self.fetch(page..page + 1, bad | arrived, cx) {
            // Its neighbours still need their new copy, or their scrubbing.
            Flow::Break(Step::Finish(Err(IoError::Corrupt)))
                if matches!(self.command.op, Op::Rebuild | Op::Scrub { .. }) =>
            {
                checking(page + 1)
            }
            flow => flow,
        }
    }

    fn use_checked(&mut self, cx: &mut Context<'_>) -> Flow {
        match self.command.op {
            Op::Rebuild => Flow::Continue(Stage::Filling),
            Op::Patch { start, end } => {
                let [start, end] = [start, end].map(usize::from);
                cx.buffer.copy_within(PAGE_BYTES + start..PAGE_BYTES + end, start);
                Flow::Continue(Stage::Writing { holders: NONE })
            }
            _ => self.next_piece(cx),
        }
    }

    fn settle(&mut self, page: u64, holders: CopySet, cx: &mut Context<'_>) -> Flow {
        self.stage = Stage::Settling { page, holders };
        self.flights.replicate(page..page + 1, CopySet::ALL, holders, cx)?;
        cx.map.checksums.record(page, &cx.buffer[self.flights.local(&(page..page + 1))]);
        checking(page + 1)
    }

    fn mend(&mut self, page: u64, bad: CopySet, holders: CopySet, cx: &mut Context<'_>) -> Flow {
        self.stage = Stage::Mending { page, bad, holders };
        match self.flights.replicate(page..page + 1, bad, holders, cx) {
            ControlFlow::Break(wait @ Step::Wait(Wait::Transfers)) => Flow::Break(wait),
            // The reader has the right page, and need not wait for a donor that has a wrong one.
            _ => checking(page + 1),
        }
    }

    fn fetch(&mut self, pages: Range<u64>, bad: CopySet, cx: &mut Context<'_>) -> Flow {
        let preferred = if let Op::Scrub { copy } = self.command.op { copy } else { NONE };
        Flow::Break(self.flights.fetch(pages, preferred, bad, cx))
    }

    fn verify(&self, pages: Range<u64>, cx: &mut Context<'_>) -> bool {
        cx.map.checksums.verify(pages.start, &mut cx.buffer[self.flights.local(&pages)])
    }
}

fn checking(page: u64) -> Flow {
    Flow::Continue(Stage::Checking { page, bad: NONE })
}

fn fail(error: IoError) -> Flow {
    Flow::Break(Step::Finish(Err(error)))
}
