//! One request's transfers: which copies to send them to, and what has become of them.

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
    /// By slot. A slot may have another donor by the time that its transfer ends.
    donors: [Option<DonorIndex>; MAX_COPIES_IN_A_MOVE],
    /// The copies whose transfers have succeeded since the request last moved.
    arrived: CopySet,
    direction: Direction,
    has_lost_a_write: bool,
}

/// What a request works with.
pub(super) struct Context<'a> {
    pub(super) map: &'a Map,
    pub(super) links: &'a mut Links,
    pub(super) now: Instant,
    pub(super) tag: Tag,
    pub(super) buffers: &'a mut Buffers,
    /// The size of the tag's buffer.
    pub(super) buffer_bytes: usize,
    pub(super) act: &'a mut dyn FnMut(Action),
}

/// Where a request has to stop.
pub(super) enum Step {
    Wait(Wait),
    Finish(Result<(), IoError>),
}

/// What it waits for, the shortest wait first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wait {
    Locks,
    Record,
    Donors,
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
        Self { first_page, donors, arrived, direction, has_lost_a_write: false }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.donors.iter().all(Option::is_none)
    }

    /// Returns whether there was a transfer to `donor`, and now is none at all.
    pub(super) fn end(&mut self, donor: DonorIndex, is_done: bool) -> bool {
        let Some(slot) = self.donors.iter().position(|&it| it == Some(donor)) else { return false };
        self.donors[slot] = None;
        if is_done {
            self.arrived = self.arrived | CopySet::only(slot);
        }
        self.has_lost_a_write |= !is_done && self.direction == Direction::Write;
        self.is_idle()
    }

    pub(super) fn take_arrived(&mut self) -> CopySet {
        mem::replace(&mut self.arrived, CopySet::NONE)
    }

    /// Comes before the marks of `page` are released. A lost write is harmless once its link is
    /// fenced or its copy dropped, and until then no other write may go to that donor.
    pub(super) fn note_abandoned_writes(&mut self, page: u64, cx: &mut Context<'_>) {
        if mem::take(&mut self.has_lost_a_write) {
            let copies = cx.slab_of(page).copies();
            copies
                .each(CopySet::ALL)
                .for_each(|(_, copy)| cx.links.note_unfenced_writes(copy.donor));
        }
    }

    /// Reads `pages` from one current copy that is not `bad`, or waits until one can be reached.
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
        // What is read of an unsettled page becomes its content, so no stray write may follow.
        let has_write_intent = cx.map.checksums.has_write_intent(pages.start);
        let is_fit =
            |it| if has_write_intent { cx.links.takes_writes(it) } else { cx.links.is_up(it) };
        let reachable = sources & copies.on(is_fit);
        let customary = reachable & copies.on(|it| it == cx.links.source);
        let chosen = (reachable & preferred).or(customary).or(reachable).first();
        chosen.slots().for_each(|slot| cx.links.source = copies.at(slot).donor);
        self.start(Direction::Read, pages, &copies, chosen, cx)
    }

    /// Continues only once every one of `targets` holds `pages` or has been dropped. A copy is
    /// dropped only while one of the `holders` is current (G2), and the next writer must be
    /// sure to learn of that (G10).
    pub(super) fn replicate(
        &mut self,
        pages: Range<u64>,
        targets: CopySet,
        holders: CopySet,
        cx: &mut Context<'_>,
    ) -> ControlFlow<Step> {
        let slab = cx.slab_of(pages.start);
        let copies = slab.copies();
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
        if (reachable | awaited).is_empty() && slab.drop_stale(missing, holders) {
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

    /// Where `pages` are in the buffer.
    pub(super) fn local(&self, pages: &Range<u64>) -> Range<usize> {
        let offset = |page| to_usize(to_bytes(page - self.first_page));
        offset(pages.start)..offset(pages.end)
    }

    /// Starts a transfer with each of `chosen`. If there are none, the request waits (G4).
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
            let (tag, remote) = (cx.tag, copy.region.offset(offset));
            let local = cx.buffers.lend(tag, self.local(&pages));
            (cx.act)(Action::Start(copy.donor, Transfer { tag, direction, local, remote }));
        }
        Step::Wait(if chosen.is_empty() { Wait::Donors } else { Wait::Transfers })
    }
}
