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
use swapmeet_queue::{Action, DonorIndex, to_bytes};
use swapmeet_transport::{Buffers, Direction, Memory, Tag, Transfer};
use swapmeet_volume::{Location, checksum};

use crate::index::{Entry, Index};
use crate::stats::CacheStats;

pub(crate) const FRAME_IOS: Tag = 1024;
/// A donor that has finished nothing for this long is passed over until it does.
const PATIENCE: Duration = Duration::from_millis(250);
/// So is one that finishes things, but has had one of them for this long.
const MAX_LAG: Duration = Duration::from_secs(1);

pub(crate) struct Frames {
    pub(crate) index: Index<Location>,
    buffers: Buffers,
    frame_ios: Box<[Option<FrameIo>]>,
    free: Vec<Tag>,
    /// Those whose transfers have ended, and whether well.
    ended: VecDeque<(Tag, bool)>,
    /// By donor.
    links: Box<[Link]>,
    stats: Arc<CacheStats>,
    next_review: Option<Instant>,
}

#[derive(Clone, Copy)]
struct FrameIo {
    donor: DonorIndex,
    page: u32,
    entry: Entry,
    /// The request that waits for it, if any does.
    reader: Option<Tag>,
    in_flight_since: Option<Instant>,
}

/// What to do with a frame.
enum FrameOp<'a> {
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
    pub(crate) fn new(index: Index<Location>, stats: Arc<CacheStats>) -> io::Result<Self> {
        Ok(Self {
            index,
            buffers: Buffers::new(FRAME_IOS, PAGE_BYTES)?,
            frame_ios: vec![None; FRAME_IOS.into()].into(),
            free: (0..FRAME_IOS).collect(),
            ended: VecDeque::with_capacity(FRAME_IOS.into()),
            links: vec![Link::default(); stats.links.len()].into(),
            stats,
            next_review: None,
        })
    }

    pub(crate) fn memory(&self) -> Memory {
        self.buffers.memory()
    }

    /// Whether a request for so many `pages` should wait for slips that will soon be free.
    pub(crate) fn is_congested(&self, pages: usize, now: Instant) -> bool {
        self.free.len() < pages && !self.links.iter().any(|link| link.is_stalled(now))
    }

    /// Starts to read `page` for `reader`, and returns whether it could.
    pub(crate) fn fetch(
        &mut self,
        page: u32,
        reader: Tag,
        now: Instant,
        act: &mut dyn FnMut(Action),
    ) -> bool {
        let entry = self.index.touch(page);
        entry.is_some_and(|entry| self.start(page, entry, FrameOp::ReadFor(reader), now, act))
    }

    /// Makes `bytes` the content of `page`, or else leaves that out of the cache.
    pub(crate) fn fill(
        &mut self,
        page: u32,
        bytes: &[u8],
        now: Instant,
        act: &mut dyn FnMut(Action),
    ) {
        if let Some(entry) = self.index.insert(page, checksum(bytes))
            && !self.start(page, entry, FrameOp::Write(bytes), now, act)
        {
            self.index.remove(page);
        }
    }

    pub(crate) fn end_transfer(&mut self, io_tag: Tag, is_done: bool) {
        let Some(it) = &mut self.frame_ios[usize::from(io_tag)] else { return };
        let Some(_) = it.in_flight_since.take() else { return };
        let link = &mut self.links[it.donor.0];
        link.waiting_since = None;
        link.transfers -= 1;
        link.is_lagging &= link.transfers > 0;
        self.ended.push_back((io_tag, is_done));
    }

    pub(crate) fn fail_transfers(&mut self, donor: DonorIndex) {
        for io_tag in 0..FRAME_IOS {
            if self.frame_ios[usize::from(io_tag)].is_some_and(|it| it.donor == donor) {
                self.end_transfer(io_tag, false);
            }
        }
    }

    /// Tells `deliver` of each page that a reader need wait for no longer, with its bytes if any.
    pub(crate) fn collect(
        &mut self,
        now: Instant,
        mut deliver: impl FnMut(Tag, u32, Option<&[u8]>),
    ) {
        while let Some((io_tag, is_done)) = self.ended.pop_front() {
            let Some(FrameIo { page, entry, reader, .. }) =
                self.frame_ios[usize::from(io_tag)].take()
            else {
                continue;
            };
            let bytes = &*self.buffers.get_mut(io_tag);
            let is_right = is_done && (reader.is_none() || checksum(bytes) == entry.checksum);
            // The frame may have been given to another page while it was being read.
            if !is_right && self.index.get(page) == Some(entry) {
                self.index.remove(page);
                self.stats.checksum_errors.fetch_add(is_done.into(), Relaxed);
            }
            reader.into_iter().for_each(|reader| deliver(reader, page, is_right.then_some(bytes)));
            self.free.push(io_tag);
        }
        self.find_lagging_donors(now);
        let mut is_any_stalled = false;
        for link in self.links.iter_mut().filter(|link| link.transfers > 0) {
            link.waiting_since.get_or_insert(now);
            is_any_stalled |= link.is_stalled(now);
        }
        for io_tag in self.frame_ios.iter_mut().take_while(|_| is_any_stalled).flatten() {
            if let Some(reader) =
                io_tag.reader.take_if(|_| self.links[io_tag.donor.0].is_stalled(now))
            {
                deliver(reader, io_tag.page, None);
            }
        }
    }

    /// They count as stalled until they have finished all that they have.
    fn find_lagging_donors(&mut self, now: Instant) {
        if self.next_review.is_some_and(|due| now < due) {
            return;
        }
        self.next_review = Some(now + PATIENCE);
        for io_tag in self.frame_ios.iter().flatten() {
            self.links[io_tag.donor.0].is_lagging |=
                io_tag.in_flight_since.is_some_and(|since| now >= since + MAX_LAG);
        }
    }

    fn start(
        &mut self,
        page: u32,
        entry: Entry,
        frame_op: FrameOp<'_>,
        now: Instant,
        act: &mut dyn FnMut(Action),
    ) -> bool {
        let (Location { donor, region }, offset) = self.index.locate(entry);
        let link = &mut self.links[donor.0];
        let is_usable = self.stats.links[donor.0].load(Relaxed) && !link.is_stalled(now);
        let Some(tag) = self.free.pop_if(|_| is_usable) else { return false };
        link.transfers += 1;
        link.waiting_since.get_or_insert(now);
        let (direction, reader) = match frame_op {
            FrameOp::ReadFor(reader) => (Direction::Read, Some(reader)),
            FrameOp::Write(bytes) => {
                self.buffers.get_mut(tag).copy_from_slice(bytes);
                (Direction::Write, None)
            }
        };
        self.frame_ios[usize::from(tag)] =
            Some(FrameIo { donor, page, entry, reader, in_flight_since: Some(now) });
        let (local, remote) =
            (self.buffers.lend(tag, 0..PAGE_BYTES), region.offset(to_bytes(offset.into())));
        act(Action::Start(donor, Transfer { tag, direction, local, remote }));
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
    let (mut index, mut slab_allocator) = Index::new(64);
    index.gain(slab_allocator.parts(
        0,
        Location { donor, region: swapmeet_protocol::RemoteAddr { address: 0, key: 0 } },
    ));
    let stats = Arc::new(CacheStats::new(64));
    stats.links[donor.0].store(true, Relaxed);
    let (mut frames, mut tags) = (Frames::new(index, stats).unwrap(), Vec::new());
    for page in 0..10 {
        frames.fill(page, &[0; PAGE_BYTES], start, &mut |action| {
            let Action::Start(_, transfer) = action else { panic!() };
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
