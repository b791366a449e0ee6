//! Fills the copies that are being rebuilt, and settles and scrubs the current ones, on its own queue.
//!
//! From the moment that a copy is added, every write goes to it too, or else drops it. A *pass* then
//! moves a watermark through the slab, copying the written pages under their marks. So each page is
//! either copied after its last write or written after it was copied.
//!
//! That leaves writes which a queue lost on a broken link, and which may land at any time until the
//! link is made again. So a pass counts only if every link to the donor was up from start to end.

mod engine;
mod resync;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_queue::{DonorIndex, IoError, to_bytes};
use swapmeet_transport::Tag;

pub(crate) use self::engine::RepairEngine;
use self::resync::Resync;
use crate::engine::{MirrorCommand, MirrorOp};
use crate::map::{CopySet, Map};

/// How far a watermark moves at a time.
const STRIDE_PAGES: u64 = 128;
/// While the volume is in use, rebuilding takes no more than this each second, and these many tags.
const BUSY_BYTES_PER_SECOND: f64 = (200 << 20) as f64;
const BUSY_TAGS: usize = 2;
const BUSY_FOR: Duration = Duration::from_millis(200);
const SCAN_INTERVAL: Duration = Duration::from_millis(500);

const SCRUB_TAG: Tag = 0;
const SCRUB_PAGES: u64 = 8;
/// How many reads in a row may be skipped as unwritten before the scrub pauses all the same.
const SCRUB_SKIPS: usize = 4096;
const LONGEST_SCRUB_PAUSE: Duration = Duration::from_secs(1);

/// Decides what the repair queue does next.
struct Repairer {
    map: Arc<Map>,
    /// By tag. The scrub's tag has none.
    passes: Box<[Option<Pass>]>,
    /// When to look for new work, unless the map's epoch has moved on from this one.
    next_scan: (Instant, u64),
    busy_until: Instant,
    next_stride: Instant,
    resync: Resync,
    scrub: Scrub,
}

struct Pass {
    slab: usize,
    rebuild: u32,
    donor: DonorIndex,
    unbroken_since: u64,
    /// From the watermark on.
    left: Range<u64>,
    is_in_flight: bool,
}

struct Scrub {
    page: u64,
    /// The copies whose pages from `page` have been read.
    done: CopySet,
    pause: Duration,
    /// `None` while a read is in flight.
    due: Option<Instant>,
}

impl Repairer {
    /// It uses the first `tags`, whose buffers must have 32 KiB, and scrubs all once a `period`.
    fn new(map: Arc<Map>, tags: Tag, period: Duration, now: Instant) -> Self {
        let reads = map.geometry.pages() / SCRUB_PAGES * u64::from(map.geometry.copies());
        let pause = period.div_f64(reads as f64).min(LONGEST_SCRUB_PAUSE);
        Self {
            resync: Resync::new(&map, tags, now),
            map,
            passes: (0..tags).map(|_| None).collect(),
            next_scan: (now, 0),
            busy_until: now,
            next_stride: now,
            scrub: Scrub { page: 0, done: CopySet::NONE, pause, due: Some(now + pause) },
        }
    }

    /// Gives `submit` the commands that are due, and returns how soon to call again without news.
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
            let pages = pass.left.start..pass.left.end.min(pass.left.start + STRIDE_PAGES);
            let bytes = to_bytes(self.map.checksums.count_written(pages.clone()).unsigned_abs());
            self.next_stride = now + Duration::from_secs_f64(bytes as f64 / BUSY_BYTES_PER_SECOND);
            (pass.left.start, pass.is_in_flight) = (pages.end, true);
            submit(tag, MirrorCommand { op: MirrorOp::Rebuild, pages });
        }
        for (tag, pass) in (0..).zip(&self.passes).skip(1) {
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

    /// A command has ended. Poll again at once.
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

    /// Those for the slabs with the fewest copies first.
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

    /// A pass that could start, and how many copies its slab has in reach.
    fn pass_for(&self, slab: usize) -> Option<(u64, Pass)> {
        let copies = self.map.slab(slab).copies();
        let (_, target) = copies.each(copies.rebuilding).next()?;
        let (donor, usable) = (target.donor, self.map.usable(&copies));
        let unbroken_since = self.map.reachability(donor).unbroken_since()?;
        let is_taken = self.passes.iter().flatten().any(|pass| pass.slab == slab);
        let (rebuild, left) = (copies.added, self.map.geometry.pages_of(slab));
        let pass = Pass { slab, rebuild, donor, unbroken_since, left, is_in_flight: false };
        (!is_taken && !self.map.is_stranded(&copies)).then_some((usable.len(), pass))
    }
}

impl Scrub {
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
        }
        None
    }
}
