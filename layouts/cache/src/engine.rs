//! The cache's engine: the stages of each request. A cache has one queue, so its index needs no
//! lock.
//!
//! ```text
//! read    New → Fetching → Ended                    donors had every page
//!                  └→ AtOrigin → BackFromOrigin → Ended      the misses are then cached
//! write   New → AtOrigin → BackFromOrigin → Ended   the pages are then cached
//! patch   New → AtOrigin → BackFromOrigin           reads the page, and goes on as a write of it
//! others  New → AtOrigin → BackFromOrigin → Ended   nothing is cached
//! ```
//!
//! Invariants, which keep every cached page equal to that of the origin (the backing file or
//! device):
//! - A request stays `New` while an earlier one overlaps it, unless neither changes pages. A flush
//!   waits for all earlier writes.
//! - A page leaves the cache before a change to it is sent to the origin, and enters the cache only
//!   with bytes that the origin has returned or stored.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use swapmeet_protocol::limits::{CACHE_SLAB_BYTES, PAGE_BYTES};
use swapmeet_queue::{
    Action, Command, DonorIndex, Engine, IoError, MAX_HOLE_PAGES, Op, to_bytes, to_usize,
};
use swapmeet_transport::{Buffers, Fault, Memory, Tag};

use crate::changes::ChangeReceiver;
use crate::frames::Frames;
use crate::origin::{Job, OriginHandle, Work};
use crate::stats::CacheStats;

pub(crate) struct CacheEngine {
    pub(crate) size_bytes: u64,
    /// The unfinished requests, oldest first.
    pub(crate) requests: Vec<Request>,
    pub(crate) frames: Frames,
    pub(crate) origin: OriginHandle,
    pub(crate) changes: ChangeReceiver,
    pub(crate) stats: Arc<CacheStats>,
    /// True if the controller should poll at once: a connection to a donor has come up or gone
    /// down, or another slab's worth of pages is cached.
    pub(crate) has_news: bool,
}

pub(crate) struct Request {
    tag: Tag,
    command: Command,
    stage: Stage,
    /// A bit for each of the command's pages that no donor has supplied: a read's misses, or all of
    /// a write's pages. These pages are put into the cache once the origin has answered.
    missing: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The request has not begun, and may be waiting for earlier ones.
    New,
    /// This many of a read's pages are still on their way from donors.
    Fetching(u32),
    /// The origin (the backing file or device) is carrying out the request's job.
    AtOrigin,
    /// The request's I/O on the origin (the backing file or device) has succeeded.
    BackFromOrigin,
    Ended(Result<(), IoError>),
}

/// The parts of the queue that requests use during one turn.
struct Context<'a> {
    now: Instant,
    buffers: &'a mut Buffers,
    act: &'a mut dyn FnMut(Action),
}

impl CacheEngine {
    /// Applies the controller's changes to slabs, and hands each request the pages that have come
    /// from donors and the results of its I/O on the origin.
    fn take_news(&mut self, cx: &mut Context<'_>) {
        self.changes.apply_to(&mut self.frames.index);
        let requests = &mut self.requests;
        self.frames.collect(cx.now, |tag, page, bytes| {
            let Some(request) = requests.iter_mut().find(|it| it.tag == tag) else { return };
            let Stage::Fetching(left) = &mut request.stage else { return };
            let place = to_usize(u64::from(page) - request.command.pages.start);
            *left -= 1;
            if let Some(bytes) = bytes {
                cx.buffers.get_mut(tag)[place * PAGE_BYTES..][..PAGE_BYTES].copy_from_slice(bytes);
                request.missing &= !(1 << place);
            }
        });
        for (tag, outcome) in self.origin.outcomes.try_iter() {
            let Some(request) = requests.iter_mut().find(|it| it.tag == tag) else { continue };
            request.stage = match outcome {
                Ok(_) => Stage::BackFromOrigin,
                Err(errno) => Stage::Ended(Err(IoError::Origin(errno))),
            };
            let time = outcome.ok().filter(|_| request.command.op == Op::Read).unwrap_or_default();
            self.stats.miss_nanos.fetch_add(time.as_nanos().try_into().unwrap_or(0), Relaxed);
        }
    }

    /// The next stage of `self.requests[place]`. `None` if the request must wait or has ended.
    fn step(&mut self, place: usize, cx: &mut Context<'_>) -> Option<Stage> {
        let Request { tag, ref command, stage, missing } = self.requests[place];
        let Command { op, pages } = command.clone();
        Some(match stage {
            Stage::New if self.stats.is_abandoned.load(Relaxed) => {
                Stage::Ended(Err(IoError::Abandoned))
            }
            Stage::New if self.must_wait(place, cx.now) => return None,
            Stage::New => self.begin(place, cx),
            Stage::Fetching(0) => {
                let misses = missing.count_ones().into();
                self.stats.hits.fetch_add(pages.end - pages.start - misses, Relaxed);
                self.stats.misses.fetch_add(misses, Relaxed);
                let span = missing.trailing_zeros().into()..(64 - missing.leading_zeros()).into();
                if missing == 0 {
                    Stage::Ended(Ok(()))
                } else {
                    self.read(tag, pages.start, span, cx)
                }
            }
            Stage::BackFromOrigin => match op {
                Op::Patch { start, end } => {
                    let [start, end] = [start, end].map(usize::from);
                    cx.buffers
                        .get_mut(tag)
                        .copy_within(PAGE_BYTES + start..PAGE_BYTES + end, start);
                    self.requests[place].command.op = Op::Write;
                    self.begin(place, cx)
                }
                _ => {
                    let filled = (0..)
                        .zip(numbers(&pages))
                        .take(64)
                        .filter(|(bit, _)| missing >> bit & 1 == 1);
                    for (place, page) in filled {
                        let bytes = &cx.buffers.get_mut(tag)[place * PAGE_BYTES..][..PAGE_BYTES];
                        self.frames.fill(page, bytes, cx.now, cx.act);
                    }
                    Stage::Ended(Ok(()))
                }
            },
            Stage::Fetching(_) | Stage::AtOrigin | Stage::Ended(_) => return None,
        })
    }

    /// True if `self.requests[place]` conflicts with an earlier request, or if too few transfer
    /// buffers are free for it.
    fn must_wait(&self, place: usize, now: Instant) -> bool {
        let Command { op, pages } = &self.requests[place].command;
        let conflicts = |earlier: &Command| match (earlier.op, *op) {
            (Op::Flush, _) => false,
            (earlier, later) if !earlier.is_change() && !later.is_change() => false,
            (_, Op::Flush) => true,
            _ => earlier.pages.start < pages.end && pages.start < earlier.pages.end,
        };
        self.requests[..place].iter().any(|earlier| conflicts(&earlier.command))
            || matches!(op, Op::Read | Op::Write)
                && self.frames.is_congested(pages.clone().count().min(64), now)
    }

    fn begin(&mut self, place: usize, cx: &mut Context<'_>) -> Stage {
        let (tag, Command { op, pages }) =
            (self.requests[place].tag, self.requests[place].command.clone());
        let most = match op {
            Op::Zero | Op::ZeroInPlace => u64::MAX,
            Op::FindHoles => MAX_HOLE_PAGES,
            _ => (cx.buffers.get_mut(tag).len() / PAGE_BYTES) as u64,
        };
        let is_inside = pages.end <= self.size_bytes.div_ceil(PAGE_BYTES as u64);
        if op == Op::Flush {
            return self.send(tag, 0, Work::Flush);
        } else if pages.is_empty() || pages.end - pages.start > most || !is_inside {
            return Stage::Ended(Err(IoError::OutOfRange));
        }
        let (offset, end) = (to_bytes(pages.start), to_bytes(pages.end).min(self.size_bytes));
        if matches!(op, Op::Read | Op::Write) {
            self.requests[place].missing = u64::MAX >> (64 - (pages.end - pages.start));
            if let Some(mut sampler) = self.stats.sampler.try_lock() {
                numbers(&pages).for_each(|page| sampler.record(page, op == Op::Read));
            }
        }
        if op.is_change() {
            numbers(&pages).for_each(|page| self.frames.index.remove(page));
        }
        match op {
            Op::Read => {
                let fetch = |page| u32::from(self.frames.fetch(page, tag, cx.now, cx.act));
                Stage::Fetching(numbers(&pages).map(fetch).sum())
            }
            Op::Patch { start, end } if start <= end && usize::from(end) <= PAGE_BYTES => {
                self.read(tag, pages.start, 0..1, cx)
            }
            Op::Write => {
                self.send(tag, offset, Work::Write(cx.buffers.lend(tag, 0..to_usize(end - offset))))
            }
            Op::WriteSectors { skip, bytes }
                if u64::from(skip) + u64::from(bytes) <= end - offset =>
            {
                let loan = cx.buffers.lend(tag, 0..bytes as usize);
                self.send(tag, offset + u64::from(skip), Work::Write(loan))
            }
            Op::Zero | Op::ZeroInPlace => self.send(
                tag,
                offset,
                Work::Zero { bytes: end - offset, may_punch: op == Op::Zero },
            ),
            Op::FindHoles => {
                self.send(tag, offset, Work::FindHoles(cx.buffers.lend(tag, 0..pages.count())))
            }
            _ => Stage::Ended(Err(IoError::OutOfRange)),
        }
    }

    /// Asks the origin to read part of the tag's buffer, which starts with `first_page`. `span`
    /// counts pages from the start of the buffer. Bytes past the end of the origin are zeroed.
    fn read(&self, tag: Tag, first_page: u64, span: Range<u64>, cx: &mut Context<'_>) -> Stage {
        let [start, end] = [span.start, span.end].map(|page| to_usize(to_bytes(page)));
        let stored = end.min(to_usize(self.size_bytes - to_bytes(first_page)));
        cx.buffers.get_mut(tag)[stored..end].fill(0);
        self.send(
            tag,
            to_bytes(first_page + span.start),
            Work::Read(cx.buffers.lend(tag, start..stored)),
        )
    }

    fn send(&self, tag: Tag, offset: u64, work: Work) -> Stage {
        let sent = self.origin.jobs.try_send(Job { tag, offset, work });
        sent.map_or(Stage::Ended(Err(IoError::Origin(Errno::IO))), |()| Stage::AtOrigin)
    }
}

impl Engine for CacheEngine {
    fn submit(&mut self, tag: Tag, command: Command) {
        assert!(self.requests.iter().all(|it| it.tag != tag), "tag {tag} is in use");
        self.requests.push(Request { tag, command, stage: Stage::New, missing: 0 });
    }

    fn transfer_done(&mut self, io_tag: Tag, _: DonorIndex) {
        self.frames.end_transfer(io_tag, true);
    }

    fn link_up(&mut self, donor: DonorIndex, _: Instant) {
        self.stats.links[donor.0].store(true, Relaxed);
        self.has_news = true;
    }

    fn link_broke(&mut self, donor: DonorIndex, _: Fault, _: Instant) {
        self.stats.links[donor.0].store(false, Relaxed);
        self.has_news = true;
    }

    fn link_halted(&mut self, donor: DonorIndex) {
        self.frames.fail_transfers(donor);
    }

    fn turn(
        &mut self,
        now: Instant,
        buffers: &mut Buffers,
        act: &mut dyn FnMut(Action),
    ) -> Option<Duration> {
        let (cx, mut place) = (&mut Context { now, buffers, act }, 0);
        self.take_news(cx);
        while place < self.requests.len() {
            while let Some(stage) = self.step(place, cx) {
                self.requests[place].stage = stage;
            }
            match self.requests[place].stage {
                Stage::Ended(result) => {
                    (cx.act)(Action::Finish(self.requests.remove(place).tag, result))
                }
                _ => place += 1,
            }
        }
        let pages = self.frames.index.pages();
        let slabs = |pages| to_bytes(pages) / CACHE_SLAB_BYTES;
        self.has_news |= slabs(self.stats.cached_pages.swap(pages, Relaxed)) < slabs(pages);
        None
    }

    /// A page is in the index as soon as its WRITE has been started, so a READ must not overtake
    /// it.
    fn write_window_pages(&self) -> Option<usize> {
        None
    }

    fn is_busy(&self) -> bool {
        !self.requests.is_empty()
    }

    fn take_news_for_controller(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    fn memory(&self, _: &Buffers) -> Memory {
        self.frames.memory()
    }
}

/// The numbers of `pages` as the index stores them. They fit, since an origin has at most 2³²
/// pages.
fn numbers(pages: &Range<u64>) -> impl Iterator<Item = u32> + use<> {
    pages.clone().filter_map(|page| page.try_into().ok())
}
