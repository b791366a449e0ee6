//! The stages of one request to a mirrored volume.
//!
//! A request is served one *piece* at a time. A piece lies within one aligned block of
//! [`RUN_PAGES`] pages, and so within one slab. After `New`, each piece goes through these stages:
//!
//! ```text
//! write        Locking → Writing                 to every live copy, then record the checksums
//! zero         Locking → Writing                 then clear the checksums. Swap sends nothing
//! read, scrub  Reading                           from one copy, with no page locks
//!                └ on a mismatch: Locking → Checking
//! patch        Locking → Checking → Writing
//! resync       Locking → Checking
//! rebuild      Locking → Gathering → Filling     read from one copy, and write to the new one
//!                           └ on a mismatch: Checking → Filling
//! catch-up     The same as a rebuild
//!
//! Checking ⇄ Correcting, Resyncing               page by page, copy by copy
//! ```
//!
//! A slab with no current copy is rebuilt with markers for its lost pages: see `map/lost.rs`. Which
//! copies each transfer goes to is decided in `transfers.rs`.
//!
//! Invariants:
//! - A request advances only while it has no transfer in flight, so it may then use its buffer.
//! - A request holds its piece's page locks in every stage but `New`, `Reading` and `Locking`.
//! - A written page's checksum is replaced by a write intent before a write to it is sent. The new
//!   checksum is recorded only once every live copy has the write.

use std::mem;
use std::ops::{ControlFlow, Range};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_queue::{DonorIndex, IoError, MAX_HOLE_PAGES, to_bytes, to_usize};

use super::command::{MirrorCommand, MirrorOp};
use super::links::Links;
use super::transfers::{Context, Step, Transfers, Wait};
use crate::map::{CopySet, Map, RUN_PAGES, WaitTicket};

const NONE: CopySet = CopySet::NONE;

pub(super) struct Request {
    command: MirrorCommand,
    /// The part of the command's pages that is being served now.
    piece: Range<u64>,
    stage: Stage,
    pub(super) transfers: Transfers,
    /// The copy that `piece` was read from when it failed its checksums. `Checking` tries that copy
    /// first, since a good page from another would leave the bad one uncounted and uncorrected.
    suspect: CopySet,
    /// When the request began to serve the pages in `piece`. The I/O timeout counts from then.
    since: Option<Instant>,
}

/// What a request is doing with its current *piece*: the part of its pages that it is serving now.
#[derive(Clone, Copy)]
enum Stage {
    /// The request has not begun to serve any of its pages.
    New,
    /// Reading the request's current pages (its piece) from one copy, without page locks.
    Reading,
    /// Taking the piece's page locks. The [`WaitTicket`] is the request's place in line, once it
    /// has had to wait.
    Locking(Option<WaitTicket>),
    /// Writing the request's current pages (its piece) to every live copy: the current copies, and
    /// any being rebuilt. The copies in `holders` have those pages already.
    Writing { holders: CopySet },
    /// Looking for a copy of `page` that matches its checksum. The piece's earlier pages are done,
    /// and the copies in `bad` have failed for this page.
    Checking { page: u64, bad: CopySet },
    /// Rewriting `page` on the copies in `bad`. The buffer and the copies in `holders` have the
    /// right bytes.
    Correcting { page: u64, bad: CopySet, holders: CopySet },
    /// Making all copies agree on the consecutive pages from `page` that have write intents, which
    /// unacknowledged writes have left. The bytes in the buffer, which the copies in `holders` have
    /// too, become the content of those pages.
    Resyncing { page: u64, holders: CopySet },
    /// Reading the request's current pages (its piece) from a current copy, with page locks held,
    /// for a rebuild.
    Gathering,
    /// Writing the request's current pages (its piece) to the copy that is being rebuilt.
    Filling,
}

/// The outcome of one step: continue with the next stage, or break off to wait or to finish.
type Flow = ControlFlow<Step, Stage>;

impl Request {
    pub(super) fn new(command: MirrorCommand) -> Self {
        let start = command.pages.start;
        Self {
            command,
            piece: start..start,
            stage: Stage::New,
            transfers: Transfers::new(start),
            suspect: NONE,
            since: None,
        }
    }

    /// Puts the request back to its start, without releasing any page lock. That suits a request
    /// whose map has been replaced, and a read with a [`Self::late_donor`], which holds none.
    pub(super) fn restart(&mut self) {
        *self = Self::new(self.command.clone());
    }

    /// The donor that a front end's read is waiting for, if that donor is late or has lost its
    /// connection, and a prompt donor has a copy too. A read that is `Checking` stays with its
    /// donors, because starting again would forget which copy is bad.
    pub(super) fn late_donor(&self, map: &Map, links: &Links, now: Instant) -> Option<DonorIndex> {
        if !matches!((self.command.op, self.stage), (MirrorOp::Read, Stage::Reading)) {
            return None;
        }
        let donor = self.transfers.source().filter(|&it| !links.is_prompt(it, now))?;
        let copies = map.slab(map.geometry.slab_of(self.piece.start)).copies();
        let others = copies.current & copies.on(|it| links.is_prompt(it, now));
        (!others.is_empty()).then_some(donor)
    }

    /// Takes the request as far as it can go now. Once one piece (the pages being served now) has
    /// taken `timeout`, the request fails rather than wait for donors, page locks or a record. A
    /// repair command never waits for donors: it fails at once with [`IoError::TimedOut`].
    pub(super) fn advance(&mut self, timeout: Option<Duration>, cx: &mut Context<'_>) -> Step {
        let is_repair = self.command.op.is_repair();
        let result = loop {
            match self.take_a_step(cx) {
                Flow::Continue(stage) => self.stage = stage,
                Flow::Break(Step::Wait(Wait::Donors)) if is_repair => break Err(IoError::TimedOut),
                Flow::Break(Step::Wait(Wait::Donors | Wait::Locks | Wait::Record))
                    if timeout
                        .is_some_and(|it| cx.now >= *self.since.get_or_insert(cx.now) + it) =>
                {
                    break Err(IoError::TimedOut);
                }
                Flow::Break(Step::Finish(result)) => break result,
                Flow::Break(wait) => return wait,
            }
        };
        self.unlock(cx);
        Step::Finish(result)
    }

    fn take_a_step(&mut self, cx: &mut Context<'_>) -> Flow {
        let arrived = self.transfers.take_arrived();
        match self.stage {
            _ if cx.map.flags.is_abandoned() => fail(IoError::Abandoned),
            _ if cx.map.flags.is_paused() => Flow::Break(Step::Wait(Wait::Record)),
            Stage::New => self.begin(cx),
            Stage::Reading | Stage::Gathering => self.read(arrived, cx),
            Stage::Locking(ticket) => self.lock(ticket, cx),
            Stage::Writing { holders } => self.write(holders | arrived, cx),
            Stage::Checking { page, bad } => self.check(page, bad, arrived, cx),
            Stage::Correcting { page, bad, holders } => {
                self.correct(page, bad, holders | arrived, cx)
            }
            Stage::Resyncing { page, holders } => self.resync(page, holders | arrived, cx),
            Stage::Filling => match self.pages_to_fill(cx) {
                Some(pages) if arrived.is_empty() => Flow::Break(self.transfers.fill(pages, cx)),
                filled => {
                    let pages = filled.map_or(0, |it| it.end - it.start);
                    cx.map.repaired_pages.fetch_add(pages, Relaxed);
                    self.next_piece(cx)
                }
            },
        }
    }

    /// Checks that the command is valid, and starts on its first piece: the pages to serve first.
    fn begin(&mut self, cx: &mut Context<'_>) -> Flow {
        let Range { start, end } = self.command.pages;
        let is_valid = match self.command.op {
            MirrorOp::Flush => return Flow::Break(Step::Finish(Ok(()))),
            // Another host may have attached the volume since the last worker died, and made this
            // map's copies stale. Once every acting donor has stored a record of this worker, that
            // proves that no host has.
            _ if cx.map.awaits_first_record() => return Flow::Break(Step::Wait(Wait::Record)),
            _ if start > end || end > cx.map.geometry.pages() => false,
            MirrorOp::Zero | MirrorOp::Rebuild | MirrorOp::CatchUp | MirrorOp::Resync => true,
            MirrorOp::FindHoles if end - start <= MAX_HOLE_PAGES => {
                let map = cx.map;
                for (is_hole, page) in cx.buffer().iter_mut().zip(start..end) {
                    *is_hole = map.checksums.is_unwritten(page).into();
                }
                return Flow::Break(Step::Finish(Ok(())));
            }
            MirrorOp::FindHoles | MirrorOp::WriteSectors => false,
            MirrorOp::Patch { start: from, end: to } => {
                end - start == 1 && from <= to && usize::from(to) <= PAGE_BYTES
            }
            MirrorOp::Read | MirrorOp::Write | MirrorOp::Scrub { .. } => {
                to_usize(to_bytes(end - start)) <= cx.buffer_bytes
            }
        };
        if is_valid { self.next_piece(cx) } else { fail(IoError::OutOfRange) }
    }

    /// Ends the current piece (the pages being served now), and starts the next piece or finishes
    /// the request.
    fn next_piece(&mut self, cx: &mut Context<'_>) -> Flow {
        self.unlock(cx);
        (self.since, self.suspect) = (Some(cx.now), NONE);
        let start = self.piece.end;
        self.piece = start..self.command.pages.end.min((start + 1).next_multiple_of(RUN_PAGES));
        // These commands may be longer than the buffer, so each piece of the command reuses the
        // buffer from its start.
        if matches!(self.command.op, MirrorOp::Rebuild | MirrorOp::CatchUp | MirrorOp::Resync)
            || self.writes_zeros(cx)
        {
            self.piece.end = self.piece.end.min(start + (cx.buffer_bytes / PAGE_BYTES) as u64);
            self.transfers.first_page = start;
        }
        match self.command.op {
            _ if self.piece.is_empty() => Flow::Break(Step::Finish(Ok(()))),
            MirrorOp::Read | MirrorOp::Scrub { .. } => Flow::Continue(Stage::Reading),
            _ => Flow::Continue(Stage::Locking(None)),
        }
    }

    /// Releases the locks on the pages being served, or gives up the request's place in line for
    /// them.
    fn unlock(&mut self, cx: &mut Context<'_>) {
        match mem::replace(&mut self.stage, Stage::New) {
            Stage::New | Stage::Reading | Stage::Locking(None) => {}
            Stage::Locking(Some(ticket)) => cx.map.page_locks.leave(ticket),
            _ => {
                self.transfers.note_abandoned_writes(self.piece.start, cx);
                cx.map.page_locks.release(&self.piece);
            }
        }
    }

    /// Serves `Reading` and `Gathering`: fetches the piece's written pages, and verifies them once
    /// they have `arrived`.
    fn read(&mut self, arrived: CopySet, cx: &mut Context<'_>) -> Flow {
        let written = cx.map.checksums.written_span(self.piece.clone());
        let is_gathering = matches!(self.stage, Stage::Gathering);
        match written {
            Some(written)
                if self.command.op == MirrorOp::Rebuild
                    && cx.slab_of(written.start).copies().current.is_empty() =>
            {
                cx.map
                    .checksums
                    .lose(written.start, &mut cx.buffer()[self.transfers.local(&written)]);
                cx.map.file.set_has_lost_pages(true);
                Flow::Continue(Stage::Filling)
            }
            Some(written) if arrived.is_empty() => self.fetch(written, NONE, cx),
            None if self.command.op == MirrorOp::Rebuild => self.next_piece(cx),
            _ if !self.verify(self.piece.clone(), cx) => {
                self.suspect = arrived;
                match is_gathering {
                    true => checking(self.piece.start),
                    false => Flow::Continue(Stage::Locking(None)),
                }
            }
            _ if is_gathering => Flow::Continue(Stage::Filling),
            _ => self.next_piece(cx),
        }
    }

    fn lock(&mut self, ticket: Option<WaitTicket>, cx: &Context<'_>) -> Flow {
        if let Err(ticket) = cx.map.page_locks.take(&self.piece, ticket) {
            self.stage = Stage::Locking(Some(ticket));
            return Flow::Break(Step::Wait(Wait::Locks));
        }
        match self.command.op {
            MirrorOp::Read | MirrorOp::Scrub { .. } | MirrorOp::Patch { .. } | MirrorOp::Resync => {
                checking(self.piece.start)
            }
            MirrorOp::Rebuild | MirrorOp::CatchUp => Flow::Continue(Stage::Gathering),
            _ => Flow::Continue(Stage::Writing { holders: NONE }),
        }
    }

    /// Serves `Writing`: sends the pages in `self.piece` to the current and rebuilding copies, and
    /// updates the pages' checksums once all those copies have them.
    fn write(&mut self, holders: CopySet, cx: &mut Context<'_>) -> Flow {
        self.stage = Stage::Writing { holders };
        let (piece, map, slab) = (self.piece.clone(), cx.map, cx.slab_of(self.piece.start));
        if let Some(pages) = self.pages_to_write(cx) {
            if self.writes_zeros(cx) {
                cx.buffer()[self.transfers.local(&pages)].fill(0);
            }
            // With no current copy the write cannot land. Fail before setting a write intent, so
            // that its pages stay as they are: unwritten, or lost.
            if slab.copies().current.is_empty() {
                return fail(IoError::Lost);
            }
            let keep_unwritten = !map.is_durable || self.writes_zeros(cx);
            slab.add_written_pages(map.checksums.set_write_intent(pages.clone(), keep_unwritten));
            self.transfers.replicate(pages, CopySet::ALL, holders, cx)?;
        }
        slab.add_written_pages(match self.command.op {
            MirrorOp::Zero => map.checksums.clear(piece),
            _ => map.checksums.record(piece.start, &cx.buffer()[self.transfers.local(&piece)]),
        });
        self.next_piece(cx)
    }

    /// True if this command zeroes pages of a named volume. Donors must then store the zeros,
    /// because the checksums that call a page unwritten do not survive a crash of this host.
    fn writes_zeros(&self, cx: &Context<'_>) -> bool {
        self.command.op == MirrorOp::Zero && cx.map.is_durable
    }

    /// The pages of `self.piece` that the copy being rebuilt must be given, if any.
    fn pages_to_fill(&self, cx: &Context<'_>) -> Option<Range<u64>> {
        match self.command.op {
            MirrorOp::CatchUp => Some(self.piece.clone()),
            _ => cx.map.checksums.written_span(self.piece.clone()),
        }
    }

    /// The pages of `self.piece` that must be sent to donors, if any.
    fn pages_to_write(&self, cx: &Context<'_>) -> Option<Range<u64>> {
        let Range { start, end } = self.piece;
        match self.command.op {
            MirrorOp::Zero if !cx.map.is_durable => None,
            // Only a donor can detect that the volume has been taken over. So the command's first
            // piece sends one page even if all of its pages are unwritten.
            MirrorOp::Zero => (cx.map.checksums.written_span(start..end))
                .or((start == self.command.pages.start).then_some(start..start + 1)),
            _ => Some(start..end),
        }
    }

    /// Serves `Checking`: verifies `page`, and fetches it from another copy if it fails. The page
    /// locks are held, so a mismatch means a bad copy and not a write in flight.
    fn check(&mut self, page: u64, bad: CopySet, arrived: CopySet, cx: &mut Context<'_>) -> Flow {
        if page == self.piece.end {
            return self.use_checked(cx);
        } else if cx.map.checksums.has_write_intent(page) && !arrived.is_empty() {
            return Flow::Continue(Stage::Resyncing { page, holders: arrived });
        } else if self.verify(page..page + 1, cx) {
            return Flow::Continue(Stage::Correcting { page, bad, holders: arrived });
        } else if self.confirm_lost(page, !arrived.is_empty(), cx) {
            // Repair copies and corrects a lost page's marker as it would any other page.
            return match self.command.op.is_repair() {
                true => Flow::Continue(Stage::Correcting { page, bad, holders: arrived }),
                false => fail(IoError::Lost),
            };
        }
        cx.map.file.checksum_errors().fetch_add(arrived.len(), Relaxed);
        self.stage = Stage::Checking { page, bad: bad | arrived };
        match self.fetch(cx.map.checksums.write_intent_run(page..self.piece.end), bad | arrived, cx)
        {
            // Repair skips a page that is corrupt in every copy, because the pages after it still
            // need to be rebuilt or scrubbed.
            Flow::Break(Step::Finish(Err(IoError::Corrupt))) if self.command.op.is_repair() => {
                checking(page + 1)
            }
            flow => flow,
        }
    }

    /// Chooses the stage that follows once every page of `self.piece` has been checked: a rebuild
    /// fills the new copy, a patch applies its bytes and writes the page, and any other command
    /// goes on to its next pages.
    fn use_checked(&mut self, cx: &mut Context<'_>) -> Flow {
        match self.command.op {
            MirrorOp::Rebuild | MirrorOp::CatchUp => Flow::Continue(Stage::Filling),
            MirrorOp::Patch { start, end } => {
                let [start, end] = [start, end].map(usize::from);
                cx.buffer().copy_within(PAGE_BYTES + start..PAGE_BYTES + end, start);
                Flow::Continue(Stage::Writing { holders: NONE })
            }
            _ => self.next_piece(cx),
        }
    }

    /// Serves `Resyncing`: writes the bytes that were read to the other copies, and then replaces
    /// the pages' write intents with checksums.
    fn resync(&mut self, page: u64, holders: CopySet, cx: &mut Context<'_>) -> Flow {
        self.stage = Stage::Resyncing { page, holders };
        let pages = cx.map.checksums.write_intent_run(page..self.piece.end);
        if cx.map.keeps_write_intents {
            return checking(pages.end);
        }
        self.transfers.replicate(pages.clone(), CopySet::ALL, holders, cx)?;
        let change = cx.map.checksums.resync(page, &cx.buffer()[self.transfers.local(&pages)]);
        cx.slab_of(page).add_written_pages(change);
        let is_lost = |&page: &u64| self.confirm_lost(page, false, cx);
        checking(pages.clone().find(is_lost).unwrap_or(pages.end))
    }

    /// Serves `Correcting`: overwrites the `bad` copies of `page`, if their donors can be reached.
    fn correct(&mut self, page: u64, bad: CopySet, holders: CopySet, cx: &mut Context<'_>) -> Flow {
        self.stage = Stage::Correcting { page, bad, holders };
        match self.transfers.replicate(page..page + 1, bad, holders, cx) {
            ControlFlow::Break(wait @ Step::Wait(Wait::Transfers)) => Flow::Break(wait),
            // The buffer has the right page, so the request need not wait for an unreachable donor
            // that has a wrong one.
            _ => checking(page + 1),
        }
    }

    fn fetch(&mut self, pages: Range<u64>, bad: CopySet, cx: &mut Context<'_>) -> Flow {
        let preferred = match self.command.op {
            MirrorOp::Scrub { copy } => copy,
            _ => self.suspect,
        };
        Flow::Break(self.transfers.fetch(pages, preferred, bad, cx))
    }

    fn confirm_lost(&self, page: u64, is_mismatch: bool, cx: &mut Context<'_>) -> bool {
        let map = cx.map;
        let bytes = &cx.buffer()[self.transfers.local(&(page..page + 1))];
        map.checksums.confirm_lost(page, bytes, is_mismatch)
    }

    fn verify(&self, pages: Range<u64>, cx: &mut Context<'_>) -> bool {
        cx.map.checksums.verify(pages.start, &mut cx.buffer()[self.transfers.local(&pages)])
    }
}

fn checking(page: u64) -> Flow {
    Flow::Continue(Stage::Checking { page, bad: NONE })
}

fn fail(error: IoError) -> Flow {
    Flow::Break(Step::Finish(Err(error)))
}
