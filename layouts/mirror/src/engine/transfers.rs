//! One request's transfers: which copies to send them to, and what has become of them.
//!
//! A read goes to one current copy ([`Transfers::fetch`]), and a write to every live copy
//! ([`Transfers::replicate`]). Each transfer leaves as an [`Action::Start`], which the queue hands
//! to the donor's connection. G2, G4 and G10 are promises in `docs/guarantees.md`.

use std::mem;
use std::ops::{ControlFlow, Range};
use std::time::Instant;

use swapmeet_protocol::limits::MAX_COPIES_IN_A_MOVE;
use swapmeet_queue::{Action, DonorIndex, IoError, to_bytes, to_usize};
use swapmeet_transport::{Buffers, Direction, Tag, Transfer};

use super::links::Links;
use crate::map::{Copies, CopySet, Map, Slab};

pub(super) struct Transfers {
    /// The page that the tag's buffer starts with.
    pub(super) first_page: u64,
    /// By the copy's slot in its slab: the donor with which a transfer is in flight. The donor is
    /// kept here because the map may give the slot to another before the transfer ends.
    donors: [Option<DonorIndex>; MAX_COPIES_IN_A_MOVE],
    /// The copies whose transfers have succeeded since the request last advanced.
    arrived: CopySet,
    direction: Direction,
    /// True if a write of the pages being served was in flight on a connection that broke, and so
    /// may still land.
    has_interrupted_write: bool,
}

/// The parts of the engine and the queue that a request uses during one turn.
pub(super) struct Context<'a> {
    pub(super) map: &'a Map,
    pub(super) links: &'a mut Links,
    pub(super) now: Instant,
    pub(super) tag: Tag,
    /// The id under which transfers use the tag's buffer. See `spares.rs`.
    pub(super) buffer_id: Tag,
    pub(super) buffers: &'a mut Buffers,
    /// The size of the tag's buffer.
    pub(super) buffer_bytes: usize,
    pub(super) act: &'a mut dyn FnMut(Action),
}

/// Why a request can go no further in this turn.
pub(super) enum Step {
    Wait(Wait),
    Finish(Result<(), IoError>),
}

/// What a request waits for. The order matters: the least of all requests' waits decides how soon
/// the engine retries.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wait {
    /// Page locks that another request holds.
    Locks,
    /// A named volume's next record, which has yet to become active (stored by every acting donor).
    Record,
    /// A connection to a donor that the request needs.
    Donors,
    /// The request's own transfers, which are in flight.
    Transfers,
}

impl<'a> Context<'a> {
    /// The request's buffer. Call this only while the request has no transfer in flight.
    pub(super) fn buffer(&mut self) -> &mut [u8] {
        self.buffers.get_mut(self.tag)
    }

    pub(super) fn slab_of(&self, page: u64) -> Slab<'a> {
        self.map.slab(self.map.geometry.slab_of(page))
    }
}

impl Transfers {
    pub(super) fn new(first_page: u64) -> Self {
        let (donors, arrived, direction) = (Default::default(), CopySet::NONE, Direction::Read);
        Self { first_page, donors, arrived, direction, has_interrupted_write: false }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.donors.iter().all(Option::is_none)
    }

    /// The donor from which a READ is in flight, if one is.
    pub(super) fn source(&self) -> Option<DonorIndex> {
        self.donors.into_iter().flatten().next().filter(|_| self.direction == Direction::Read)
    }

    /// Ends the transfer with `donor`, which succeeded if `is_done`. Returns true if there was such
    /// a transfer and it was the request's last in flight.
    pub(super) fn end(&mut self, donor: DonorIndex, is_done: bool) -> bool {
        let Some(slot) = self.donors.iter().position(|&it| it == Some(donor)) else { return false };
        self.donors[slot] = None;
        if is_done {
            self.arrived = self.arrived | CopySet::only(slot);
        }
        self.has_interrupted_write |= !is_done && self.direction == Direction::Write;
        self.is_idle()
    }

    pub(super) fn take_arrived(&mut self) -> CopySet {
        mem::replace(&mut self.arrived, CopySet::NONE)
    }

    /// Call this before releasing the page lock of `page`. A write that was in flight on a broken
    /// connection may land until the donor has fenced that connection. Unless its copy has been
    /// dropped, no other write may go to that donor meanwhile, because the old one could land on
    /// top of it.
    pub(super) fn note_abandoned_writes(&mut self, page: u64, cx: &mut Context<'_>) {
        if mem::take(&mut self.has_interrupted_write) {
            let copies = cx.slab_of(page).copies();
            copies
                .each(CopySet::ALL)
                .for_each(|(_, copy)| cx.links.note_unfenced_writes(copy.donor));
        }
    }

    /// Reads `pages` from one current copy that is not `bad`, or waits until one can be reached.
    /// The first choice is the `preferred` copy. Otherwise [`Links::choose_source`] decides.
    pub(super) fn fetch(
        &mut self,
        pages: Range<u64>,
        preferred: CopySet,
        bad: CopySet,
        cx: &mut Context<'_>,
    ) -> Step {
        let copies = cx.slab_of(pages.start).copies();
        let sources = copies.current - bad;
        if sources.is_empty() {
            return Step::Finish(Err(if bad.is_empty() {
                IoError::Lost
            } else {
                IoError::Corrupt
            }));
        }
        // The bytes read from a page with a write intent become its content. So they must come from
        // a donor on which no write from a broken connection can still change them.
        let has_write_intent = cx.map.checksums.has_write_intent(pages.start);
        let is_fit =
            |it| if has_write_intent { cx.links.takes_writes(it) } else { cx.links.is_up(it) };
        let reachable = sources & copies.on(is_fit);
        let donors = copies.each((reachable & preferred).or(reachable)).map(|(_, it)| it.donor);
        let source = cx.links.choose_source(donors, cx.now);
        let chosen = reachable & copies.on(|it| Some(it) == source);
        self.start(Direction::Read, pages, &copies, chosen, cx)
    }

    /// Writes `pages` to the live (current or rebuilding) copies among `targets`, except the
    /// `holders`, which have them already. Returns `Continue` only once every target holds the
    /// pages or has been dropped.
    ///
    /// An unreachable copy is dropped only while one of the `holders` is current (G2). A named
    /// volume then waits for a record, so that its next writer is sure to learn of the drop (G10).
    pub(super) fn replicate(
        &mut self,
        pages: Range<u64>,
        targets: CopySet,
        holders: CopySet,
        cx: &mut Context<'_>,
    ) -> ControlFlow<Step> {
        let slab = cx.slab_of(pages.start);
        let copies = cx.map.copies_for_write(&pages);
        let missing = (copies.live() & targets) - holders;
        if copies.current.is_empty() {
            return ControlFlow::Break(Step::Finish(Err(IoError::Lost)));
        } else if missing.is_empty() && cx.map.awaits_record(slab, &copies) {
            return ControlFlow::Break(Step::Wait(Wait::Record));
        } else if missing.is_empty() {
            return ControlFlow::Continue(());
        }
        let reachable = missing & copies.on(|donor| cx.links.takes_writes(donor));
        let awaited = missing & copies.on(|donor| cx.links.is_awaited(donor, cx.now));
        if (reachable | awaited).is_empty() && !cx.map.is_fixed && slab.drop_stale(missing, holders)
        {
            cx.map.flags.note_dropped_copy();
            return self.replicate(pages, targets, holders, cx);
        }
        ControlFlow::Break(self.start(Direction::Write, pages, &copies, reachable, cx))
    }

    /// Writes `pages` to the copy that is being rebuilt.
    pub(super) fn fill(&mut self, pages: Range<u64>, cx: &mut Context<'_>) -> Step {
        let copies = cx.slab_of(pages.start).copies();
        let target = copies.rebuilding & copies.on(|donor| cx.links.takes_writes(donor));
        self.start(Direction::Write, pages, &copies, target, cx)
    }

    /// The byte range that `pages` take in the tag's buffer.
    pub(super) fn local(&self, pages: &Range<u64>) -> Range<usize> {
        let offset = |page| to_usize(to_bytes(page - self.first_page));
        offset(pages.start)..offset(pages.end)
    }

    /// Starts a transfer with each copy in `chosen`. If there is none, the request waits for donors
    /// rather than fail (G4).
    fn start(
        &mut self,
        direction: Direction,
        pages: Range<u64>,
        copies: &Copies,
        chosen: CopySet,
        cx: &mut Context<'_>,
    ) -> Step {
        let offset = cx.map.geometry.offset_of(pages.start);
        self.direction = direction;
        for slot in chosen.slots() {
            let copy = copies.at(slot);
            self.donors[slot] = Some(copy.donor);
            let (tag, remote) = (cx.buffer_id, copy.region.offset(offset));
            let local = cx.buffers.lend(cx.tag, self.local(&pages));
            cx.links.started(tag, copy.donor, pages.end - pages.start, cx.now);
            (cx.act)(Action::Start(copy.donor, Transfer { tag, direction, local, remote }));
        }
        Step::Wait(if chosen.is_empty() { Wait::Donors } else { Wait::Transfers })
    }
}
