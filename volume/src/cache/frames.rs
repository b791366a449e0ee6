//! Moves a cache's pages to and from its donors, and never waits long for one.
//!
//! Every transfer goes through a one-page buffer of its own, a *slip*. So a request can end while
//! its pages are still on their way to a donor, or give up on a donor that still has its slips.
//! Whatever happens to a frame, its page counts only if it has the checksum that the index expects.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_transport::{Buffers, Direction, Memory, Tag, Transfer};

use super::index::{Entry, Index};
use super::meters::Meters;
use crate::geometry::to_bytes;
use crate::lines::Order;
use crate::map::{DonorIndex, Location, checksum};

pub(super) const SLIPS: Tag = 1024;
/// A donor that has finished nothing for this long is passed over until it does.
const PATIENCE: Duration = Duration::from_millis(250);
/// So is one that finishes things, but has had one of them for this long.
const MAX_LAG: Duration = Duration::from_secs(1);

pub(super) struct Frames {
    pub(super) index: Index<Location>,
    buffers: Buffers,
    slips: Box<[Option<Slip>]>,
    free: Vec<Tag>,
    /// Those whose transfers have ended, and whether well.
    ended: VecDeque<(Tag, bool)>,
    /// By donor.
    links: Box<[Link]>,
    meters: Arc<Meters>,
    next_review: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Slip {
    donor: DonorIndex,
    page: u32,
    entry: Entry,
    /// The request that waits for it, if any does.
    reader: Option<Tag>,
    in_flight_since: Option<Instant>,
}

/// What to do with a frame.
enum Errand<'a> {
    ReadFor(Tag),
    Write(&'a [u8]),
}

#[derive(Clone, Copy, Default)]
struct Link {
    transfers: u32,
    /// Since when it has had some and finished none.
    waiting_since: Option<Instant>,
    is_lagging: bool,
}

impl Frames {
    pub(super) fn new(index: Index<Location>, meters: Arc<Meters>) -> io::Result<Self> {
        Ok(Self {
            index,
            buffers: Buffers::new(SLIPS, PAGE_BYTES)?,
            slips: vec![None; SLIPS.into()].into(),
            free: (0..SLIPS).collect(),
            ended: VecDeque::with_capacity(SLIPS.into()),
            links: vec![Link::default(); meters.links.len()].into(),
            meters,
            next_review: None,
        })
    }

    pub(super) fn memory(&self) -> Memory {
        self.buffers.memory()
    }

    /// Whether a request for so many `pages` should wait for slips that will soon be free.
    pub(super) fn is_congested(&self, pages: usize, now: Instant) -> bool {
        self.free.len() < pages && !self.links.iter().any(|link| link.is_stalled(now))
    }

    /// Starts to read `page` for `reader`, and returns whether it could.
    pub(super) fn fetch(
        &mut self,
        page: u32,
        reader: Tag,
        now: Instant,
        act: &mut dyn FnMut(Order),
    ) -> bool {
        let entry = self.index.touch(page);
        entry.is_some_and(|entry| self.start(page, entry, Errand::ReadFor(reader), now, act))
    }

    /// Makes `bytes` the content of `page`, or else leaves that out of the cache.
    pub(super) fn fill(
        &mut self,
        page: u32,
        bytes: &[u8],
        now: Instant,
        act: &mut dyn FnMut(Order),
    ) {
        if let Some(entry) = self.index.insert(page, checksum(bytes))
            && !self.start(page, entry, Errand::Write(bytes), now, act)
        {
            self.index.remove(page);
        }
    }

    pub(super) fn end_transfer(&mut self, slip: Tag, is_done: bool) {
        let Some(it) = &mut self.slips[usize::from(slip)] else { return };
        let Some(_) = it.in_flight_since.take() else { return };
        let link = &mut self.links[it.donor.0];
        link.waiting_since = None;
        link.transfers -= 1;
        link.is_lagging &= link.transfers > 0;
        self.ended.push_back((slip, is_done));
    }

    pub(super) fn fail_transfers(&mut self, donor: DonorIndex) {
        for slip in 0..SLIPS {
            if self.slips[usize::from(slip)].is_some_and(|it| it.donor == donor) {
                self.end_transfer(slip, false);
            }
        }
    }

    /// Tells `deliver` of each page that a reader need wait for no longer, with its bytes if any.
    pub(super) fn collect(
        &mut self,
        now: Instant,
        mut deliver: impl FnMut(Tag, u32, Option<&[u8]>),
    ) {
        while let Some((slip, is_done)) = self.ended.pop_front() {
            let Some(Slip { page, entry, reader, .. }) = self.slips[usize::from(slip)].take()
            else {
                continue;
            };
            let bytes = &*self.buffers.get_mut(slip);
            let is_right = is_done && (reader.is_none() || checksum(bytes) == entry.checksum);
            // The frame may have been given to another page while it was being read.
            if !is_right && self.index.get(page) == Some(entry) {
                self.index.remove(page);
                self.meters.checksum_errors.fetch_add(is_done.into(), Relaxed);
            }
            reader.into_iter().for_each(|reader| deliver(reader, page, is_right.then_some(bytes)));
            self.free.push(slip);
        }
        self.find_laggards(now);
        let mut is_any_stalled = false;
        for link in self.links.iter_mut().filter(|link| link.transfers > 0) {
            link.waiting_since.get_or_insert(now);
            is_any_stalled |= link.is_stalled(now);
        }
        for slip in self.slips.iter_mut().take_while(|_| is_any_stalled).flatten() {
            if let Some(reader) = slip.reader.take_if(|_| self.links[slip.donor.0].is_stalled(now))
            {
                deliver(reader, slip.page, None);
            }
        }
    }

    /// They count as stalled until they have finished all that they have.
    fn find_laggards(&mut self, now: Instant) {
        if self.next_review.is_some_and(|due| now < due) {
            return;
        }
        self.next_review = Some(now + PATIENCE);
        for slip in self.slips.iter().flatten() {
            self.links[slip.donor.0].is_lagging |=
                slip.in_flight_since.is_some_and(|since| now >= since + MAX_LAG);
        }
    }

    fn start(
        &mut self,
        page: u32,
        entry: Entry,
        errand: Errand<'_>,
        now: Instant,
        act: &mut dyn FnMut(Order),
    ) -> bool {
        let (Location { donor, region }, offset) = self.index.locate(entry);
        let link = &mut self.links[donor.0];
        let is_usable = self.meters.links[donor.0].load(Relaxed) && !link.is_stalled(now);
        let Some(tag) = self.free.pop_if(|_| is_usable) else { return false };
        link.transfers += 1;
        link.waiting_since.get_or_insert(now);
        let (direction, reader) = match errand {
            Errand::ReadFor(reader) => (Direction::Read, Some(reader)),
            Errand::Write(bytes) => {
                self.buffers.get_mut(tag).copy_from_slice(bytes);
                (Direction::Write, None)
            }
        };
        self.slips[usize::from(tag)] =
            Some(Slip { donor, page, entry, reader, in_flight_since: Some(now) });
        let (local, remote) =
            (self.buffers.lend(tag, 0..PAGE_BYTES), region.offset(to_bytes(offset.into())));
        act(Order::Start(donor, Transfer { tag, direction, local, remote }));
        true
    }
}

impl Link {
    fn is_stalled(&self, now: Instant) -> bool {
        self.is_lagging || self.waiting_since.is_some_and(|since| now >= since + PATIENCE)
    }
}

#[cfg(test)]
#[test]
fn a_donor_that_trickles_is_passed_over_until_it_has_caught_up() {
    let (donor, start) = (DonorIndex(0), Instant::now());
    let (mut index, mut supplier) = Index::new(64);
    index.gain(
        supplier
            .parts(0, Location { donor, region: swapmeet_protocol::Region { address: 0, key: 0 } }),
    );
    let meters = Arc::new(Meters::new(64));
    meters.links[donor.0].store(true, Relaxed);
    let (mut frames, mut tags) = (Frames::new(index, meters).unwrap(), Vec::new());
    for page in 0..10 {
        frames.fill(page, &[0; PAGE_BYTES], start, &mut |order| {
            let Order::Start(_, transfer) = order else { panic!() };
            tags.push(transfer.tag);
        });
    }
    let stalls = Vec::from_iter((1..).zip(tags).map(|(step, tag)| {
        let now = start + step * Duration::from_millis(200);
        frames.end_transfer(tag, true);
        frames.collect(now, |_, _, _| {});
        frames.links[donor.0].is_stalled(now)
    }));
    assert_eq!(stalls, [false, false, false, false, true, true, true, true, true, false]);
}
