//! The repairer: decides which pages to rebuild, resync and scrub next, on a queue of its own.
//!
//! One tag is for the scrub. Each other tag is free, runs a resync command (`resync.rs`), or
//! belongs to a *pass*, which fills one new copy of one slab:
//!
//! ```text
//! free ──a slab has a copy to rebuild──▶ pass ──the watermark reaches the end──▶ copy is current
//!  ▲                                      │
//!  └──a command fails, the copy is dropped, or a link to its donor breaks
//! ```
//!
//! Invariants:
//! - From the moment that a copy is added, every write goes to it too, or else drops it. A pass
//!   moves a watermark through the slab, copying the written pages under their page locks. So each
//!   page is either copied after its last write, or written after it was copied.
//! - A copy that is catching up has had every write but those to its missed pages, so its pass
//!   copies only those.
//! - A pass counts only if every queue's link to the copy's donor was up from start to end, because
//!   a write on a broken link may land at any time until that link is made again.
//! - A slab has at most one pass, and a pass has at most one command in flight.

mod engine;
mod resync;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use swapmeet_queue::{DonorIndex, IoError, to_bytes};
use swapmeet_transport::Tag;

pub(crate) use self::engine::RepairEngine;
use self::resync::Resync;
use crate::engine::{MirrorCommand, MirrorOp};
use crate::map::{CopySet, Map, Tracking};

/// The most pages that one rebuild or resync command covers.
const STRIDE_PAGES: u64 = 128;
/// The most that rebuilding copies each second while the volume serves user I/O.
const BUSY_BYTES_PER_SECOND: f64 = (200 << 20) as f64;
/// How many tags may start a [`Pass`], the rebuild of one copy, while the volume serves user I/O.
/// As many again may resync.
const BUSY_TAGS: usize = 2;
/// How long rebuilding stays throttled after user I/O.
const BUSY_FOR: Duration = Duration::from_millis(200);
/// How often to search the slabs for copies to rebuild.
const SCAN_INTERVAL: Duration = Duration::from_millis(500);

const SCRUB_TAG: Tag = 0;
/// How many pages one scrub command reads.
pub(crate) const SCRUB_PAGES: u64 = 8;
/// How many ranges in a row the scrub may skip as unwritten before it pauses anyway. This bounds
/// the work of one turn.
const SCRUB_SKIPS: usize = 4096;
const LONGEST_SCRUB_PAUSE: Duration = Duration::from_secs(1);

/// Decides what the repair queue does next.
struct Repairer {
    map: Arc<Map>,
    /// By tag: the [`Pass`] (the rebuild of one copy) that uses the tag, if any. The scrub's tag
    /// never has one.
    passes: Box<[Option<Pass>]>,
    /// When to search for copies to rebuild next, and the map's epoch at the last search. The epoch
    /// advances with each new record, and that starts a search at once.
    next_scan: (Instant, u64),
    /// Rebuilding is throttled until this time, because of user I/O.
    busy_until: Instant,
    /// The earliest time for the next rebuild command while rebuilding is throttled.
    next_stride: Instant,
    resync: Resync,
    scrub: Scrub,
}

/// One attempt to fill the copy of a slab that is being rebuilt.
struct Pass {
    slab: usize,
    /// The rebuild's number from `Slab::add`, which tells this copy from any later one.
    rebuild: u32,
    donor: DonorIndex,
    /// The donor's `Reachability::unbroken_since` when the pass began. That value changes if any
    /// queue's connection to the donor breaks.
    unbroken_since: u64,
    /// The pages that remain to be copied. The start of this range is the watermark.
    left: Range<u64>,
    /// True if the copy lacks only the slab's missed pages.
    is_catch_up: bool,
    is_in_flight: bool,
}

/// The position of the scrub, which cycles through the written pages of every reachable copy.
struct Scrub {
    page: u64,
    /// The copies in which the range that starts at `page` has been read.
    done: CopySet,
    /// The time in which to read every copy once.
    period: Duration,
    pause: Duration,
    /// When the scrub's next read is due. `None` while a read is in flight.
    due: Option<Instant>,
}

impl Repairer {
    /// A repairer that uses the tags below `tags`, whose buffers must have at least 32 KiB. The
    /// scrub is paced to read every copy once in each `period`.
    fn new(map: Arc<Map>, tags: Tag, period: Duration, now: Instant) -> Self {
        Self {
            resync: Resync::new(&map, tags, now),
            scrub: Scrub::new(&map, 0, period, now),
            map,
            passes: (0..tags).map(|_| None).collect(),
            next_scan: (now, 0),
            busy_until: now,
            next_stride: now,
        }
    }

    /// Starts afresh on the map's successor, if it has one. The scrub keeps its place. Returns true
    /// if so, and the commands in flight must then be dropped.
    fn follow_successor(&mut self, now: Instant) -> bool {
        let Some(successor) = self.map.successor.get().cloned() else { return false };
        self.passes.fill_with(|| None);
        self.resync.restart(&successor, now);
        self.scrub = Scrub::new(&successor, self.scrub.page, self.scrub.period, now);
        (self.map, self.next_scan) = (successor, (now, 0));
        true
    }

    /// Gives `submit` the commands that are due. Returns how soon to call again if no event comes.
    fn poll(&mut self, now: Instant, mut submit: impl FnMut(Tag, MirrorCommand)) -> Duration {
        if self.map.flags.take_user_io() {
            self.busy_until = now + BUSY_FOR;
        }
        let is_busy = now < self.busy_until && !self.map.flags.is_repair_urgent();
        self.start_passes(now, if is_busy { BUSY_TAGS } else { usize::MAX });
        let mut wake = self.next_scan.0;
        for (tag, pass) in (0..).zip(&mut self.passes) {
            let Some(pass) = pass.as_mut().filter(|pass| !pass.is_in_flight) else { continue };
            if is_busy && now < self.next_stride {
                wake = wake.min(self.next_stride);
                continue;
            }
            let command = pass.next(&self.map);
            let pages = self.map.checksums.count_written(command.pages.clone()).unsigned_abs();
            let seconds = to_bytes(pages) as f64 / BUSY_BYTES_PER_SECOND;
            self.next_stride = now + Duration::from_secs_f64(seconds);
            submit(tag, command);
        }
        // A throttled resync takes the last tags, since a throttled rebuild needs the first.
        let first_resync_tag =
            if is_busy { self.passes.len().saturating_sub(BUSY_TAGS) } else { 0 };
        for (tag, pass) in (0..).zip(&self.passes).skip(first_resync_tag.max(1)) {
            if pass.is_none() && !self.resync.uses(tag) {
                match self.resync.next(tag, &self.map, now) {
                    Some(command) => submit(tag, command),
                    None => wake = self.resync.due().map_or(wake, |due| due.min(wake)),
                }
            }
        }
        if self.scrub.due.is_some_and(|due| due <= now) {
            let command = self.scrub.next(&self.map);
            self.scrub.due = command.is_none().then(|| now + self.scrub.pause);
            command.into_iter().for_each(|command| submit(SCRUB_TAG, command));
        }
        self.scrub.due.map_or(wake, |due| due.min(wake)).saturating_duration_since(now)
    }

    /// Passes the result of the command on `tag` to the resync, the scrub or the rebuild that sent
    /// it. A rebuild's last command makes its copy current. Call [`Self::poll`] again at once.
    fn handle(&mut self, tag: Tag, result: Result<(), IoError>, now: Instant) {
        if self.resync.uses(tag) {
            return self.resync.handle(tag, result, &self.map, now);
        }
        let place = &mut self.passes[usize::from(tag)];
        let Some(pass) = place else {
            self.scrub.due = Some(now + self.scrub.pause);
            return;
        };
        pass.is_in_flight = false;
        let slab = self.map.slab(pass.slab);
        let counts = result.is_ok()
            && slab.copies().added == pass.rebuild
            && self.map.reachability(pass.donor).unbroken_since() == Some(pass.unbroken_since);
        if !counts {
            *place = None;
        } else if pass.left.is_empty() {
            slab.complete(pass.rebuild);
            (*place, self.next_scan.0) = (None, now);
        }
    }

    /// Starts a [`Pass`], the rebuild of one copy, on each of the free ones of the first `most`
    /// tags after the scrub's, if a search is due. Slabs with the fewest reachable copies go first.
    fn start_passes(&mut self, now: Instant, most: usize) {
        if now < self.next_scan.0 && self.map.epoch() == self.next_scan.1 {
            return;
        }
        self.next_scan = (now + SCAN_INTERVAL, self.map.epoch());
        for (number, tag) in (1..).zip(1..self.passes.len()).take(most) {
            if self.passes[tag].is_none() && !self.resync.uses(number) {
                let passes = (0..self.map.geometry.slabs()).filter_map(|slab| self.pass_for(slab));
                let Some((_, pass)) = passes.min_by_key(|&(copies, _)| copies) else { return };
                self.passes[tag] = Some(pass);
            }
        }
    }

    /// A [`Pass`] to fill the rebuilding copy of `slab`, if one could start now, and how many of
    /// the slab's current copies are reachable.
    fn pass_for(&self, slab: usize) -> Option<(u64, Pass)> {
        let copies = self.map.slab(slab).copies();
        let (_, target) = copies.each(copies.rebuilding).next()?;
        let (donor, usable) = (target.donor, self.map.usable(&copies));
        let unbroken_since = self.map.reachability(donor).unbroken_since()?;
        let is_taken = self.passes.iter().flatten().any(|pass| pass.slab == slab);
        let (rebuild, left) = (copies.added, self.map.geometry.pages_of(slab));
        let is_catch_up = copies.tracking == Tracking::CatchingUp;
        let pass =
            Pass { slab, rebuild, donor, unbroken_since, left, is_catch_up, is_in_flight: false };
        (!is_taken && !self.map.is_stranded(&copies)).then_some((usable.len(), pass))
    }
}

impl Pass {
    /// Moves the watermark on, and returns the command that copies the pages which it has passed.
    fn next(&mut self, map: &Map) -> MirrorCommand {
        let Range { start, end } = self.left;
        let (op, pages) = match self.is_catch_up {
            false => (MirrorOp::Rebuild, start..end.min(start + STRIDE_PAGES)),
            true => (
                MirrorOp::CatchUp,
                map.missed.first_run(start..end, STRIDE_PAGES).unwrap_or(end..end),
            ),
        };
        (self.left.start, self.is_in_flight) = (pages.end, true);
        MirrorCommand { op, pages }
    }
}

impl Scrub {
    fn new(map: &Map, page: u64, period: Duration, now: Instant) -> Self {
        let reads = map.geometry.pages() / SCRUB_PAGES * u64::from(map.geometry.copies());
        let pause = period.div_f64(reads as f64).min(LONGEST_SCRUB_PAUSE);
        Self { page, done: CopySet::NONE, period, pause, due: Some(now + pause) }
    }

    fn next(&mut self, map: &Map) -> Option<MirrorCommand> {
        for _ in 0..SCRUB_SKIPS.min(swapmeet_queue::to_usize(map.geometry.pages() / SCRUB_PAGES)) {
            let pages = self.page..map.geometry.pages().min(self.page + SCRUB_PAGES);
            if map.checksums.written_span(pages.clone()).is_some() {
                let copies = map.slab(map.geometry.slab_of(self.page)).copies();
                let copy = (map.usable(&copies) - self.done).first();
                if !copy.is_empty() {
                    self.done = self.done | copy;
                    return Some(MirrorCommand { op: MirrorOp::Scrub { copy }, pages });
                }
            }
            (self.page, self.done) = (pages.end % map.geometry.pages(), CopySet::NONE);
            if self.page == 0 {
                map.scrub_rounds.fetch_add(1, Relaxed);
            }
        }
        None
    }
}
