//! Moves a cache's pages to and from its donors, and never waits long for a donor.
//!
//! A *frame* is the room for one page in a donor's slab. Every transfer has a [`FrameIo`] and a
//! one-page buffer of its own. So a request can end while its pages are still on their way to a
//! donor, and can give up on a donor whose transfers still hold their buffers. Each buffer has
//! these states:
//!
//! ```text
//! free ──fetch, fill──▶ in flight ──end_transfer──▶ ended ──collect──▶ free
//! ```
//!
//! Invariants:
//! - A page from a donor is used only if it has the checksum that the index had when the read
//!   began. So nothing that happens to a frame can cause more than a miss.
//! - A *stalled* donor, one past [`STALL_TIMEOUT`] or [`MAX_LAG`], gets no new transfer, and the
//!   reads that wait for it go to the origin instead.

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

/// The most transfers that a cache can have in flight, each of one page.
pub(crate) const FRAME_IOS: Tag = 1024;
/// A donor that has transfers and finishes none for this long is stalled until it finishes one.
const STALL_TIMEOUT: Duration = Duration::from_millis(250);
/// A donor that has had any one transfer for this long is stalled until it has finished them all.
const MAX_LAG: Duration = Duration::from_secs(1);

pub(crate) struct Frames {
    pub(crate) index: Index<Location>,
    buffers: Buffers,
    /// By the tag of a buffer in `buffers`: the transfer that uses it. These tags are not those of
    /// the front end's requests.
    frame_ios: Box<[Option<FrameIo>]>,
    /// The tags of the buffers that no transfer uses.
    free: Vec<Tag>,
    /// The tags of the transfers that have ended, each with true if it succeeded.
    ended: VecDeque<(Tag, bool)>,
    /// The progress of the transfers with each donor, by donor index.
    links: Box<[Link]>,
    stats: Arc<CacheStats>,
    /// When to look for lagging donors next.
    next_review: Option<Instant>,
}

/// One transfer of one page to or from a frame, which is the room for one page in a donor's slab.
#[derive(Clone, Copy)]
struct FrameIo {
    donor: DonorIndex,
    page: u32,
    entry: Entry,
    /// The request that waits for this page. `None` for a write, or once the request has given up.
    reader: Option<Tag>,
    in_flight_since: Option<Instant>,
}

/// What to do with a frame: one page's room in a donor's slab.
enum FrameOp<'a> {
    ReadFor(Tag),
    Write(&'a [u8]),
}

/// The progress of the cache's transfers with one donor.
#[derive(Clone, Copy, Default)]
struct Link {
    transfers: u32,
    /// Since when the donor has had transfers in flight and finished none.
    waiting_since: Option<Instant>,
    /// True from when a transfer has taken [`MAX_LAG`] until the donor has none in flight.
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

    /// True if a request for this many `pages` should wait for buffers to come free. It should not
    /// while a donor is stalled (past [`STALL_TIMEOUT`] or [`MAX_LAG`]), because that donor may
    /// hold its buffers for long.
    pub(crate) fn is_congested(&self, pages: usize, now: Instant) -> bool {
        self.free.len() < pages && !self.links.iter().any(|link| link.is_stalled(now))
    }

    /// Starts to read `page` from its donor for the request `reader`. Returns false if the page is
    /// not cached, its donor is disconnected or stalled, or no buffer is free.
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

    /// Starts to store `bytes` as `page` on a donor. If that cannot start now, the page is left out
    /// of the cache.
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

    /// Calls `deliver` with the request's tag and the page's number, for each page that a read need
    /// no longer wait for. The bytes are `None` if the transfer failed, the checksum is wrong, or
    /// the donor is stalled.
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
            // Drop the page only if it still has this entry. The page's frame (its room on the
            // donor) may have been given to another page during the read, and a mismatch is then no
            // error.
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
        for frame_io in self.frame_ios.iter_mut().take_while(|_| is_any_stalled).flatten() {
            if let Some(reader) =
                frame_io.reader.take_if(|_| self.links[frame_io.donor.0].is_stalled(now))
            {
                deliver(reader, frame_io.page, None);
            }
        }
    }

    /// Flags each donor that has had a transfer in flight for [`MAX_LAG`].
    fn find_lagging_donors(&mut self, now: Instant) {
        if self.next_review.is_some_and(|due| now < due) {
            return;
        }
        self.next_review = Some(now + STALL_TIMEOUT);
        for frame_io in self.frame_ios.iter().flatten() {
            self.links[frame_io.donor.0].is_lagging |=
                frame_io.in_flight_since.is_some_and(|since| now >= since + MAX_LAG);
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
        self.is_lagging || self.waiting_since.is_some_and(|since| now >= since + STALL_TIMEOUT)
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
