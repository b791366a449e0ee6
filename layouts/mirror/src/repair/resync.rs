//! Settles the pages that an earlier writer may have left different in different copies.
//!
//! After a crash of its host that is every page. They can be read and written meanwhile, since a
//! read settles what it meets.
//!
//! The same pass reads one page of each slab that may have lost pages, so that they are counted.

use std::ops::Range;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use swapmeet_queue::IoError;
use swapmeet_transport::Tag;

use super::STRIDE_PAGES;
use crate::engine::{MirrorCommand, MirrorOp};
use crate::map::Map;

/// How many pages to look at in one turn.
const SEARCH_PAGES: u64 = 1 << 16;
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// One pass over the volume, and then again over whatever could not be reached.
pub(super) struct Resync {
    /// What this pass has yet to look at.
    left: Range<u64>,
    /// Where the next must start.
    first_failure: Option<u64>,
    /// By tag, the first page of its command.
    in_flight: Box<[Option<u64>]>,
    due: Instant,
}

impl Resync {
    pub(super) fn new(map: &Map, tags: Tag, now: Instant) -> Self {
        let (left, in_flight) = (0..map.geometry.pages(), vec![None; tags.into()].into());
        Self { left, first_failure: None, in_flight, due: now }
    }

    pub(super) fn uses(&self, tag: Tag) -> bool {
        self.in_flight[usize::from(tag)].is_some()
    }

    /// When it next has work for a free tag.
    pub(super) fn due(&self) -> Option<Instant> {
        (!self.left.is_empty()).then_some(self.due)
    }

    /// A command for `tag`, which is free.
    pub(super) fn next(&mut self, tag: Tag, map: &Map, now: Instant) -> Option<MirrorCommand> {
        self.due().filter(|&due| due <= now)?;
        let searched = self.left.start..self.left.end.min(self.left.start + SEARCH_PAGES);
        let found = searched.clone().find(|&page| {
            map.checksums.has_write_intent(page) || map.checksums.may_be_uncounted_loss(page)
        });
        let pages = found.map(|page| {
            let end = self.left.end.min((page + 1).next_multiple_of(STRIDE_PAGES));
            map.checksums.write_intent_run(page..end)
        });
        self.left.start = pages.as_ref().map_or(searched.end, |pages| pages.end);
        self.in_flight[usize::from(tag)] = found;
        self.update_progress(map, now);
        pages.map(|pages| MirrorCommand { op: MirrorOp::Resync, pages })
    }

    pub(super) fn handle(
        &mut self,
        tag: Tag,
        result: Result<(), IoError>,
        map: &Map,
        now: Instant,
    ) {
        let page = self.in_flight[usize::from(tag)].take();
        if result == Err(IoError::TimedOut) {
            self.first_failure = self.first_failure.into_iter().chain(page).min();
        }
        self.update_progress(map, now);
    }

    fn update_progress(&mut self, map: &Map, now: Instant) {
        if self.left.is_empty()
            && let Some(page) = self.first_failure.take()
        {
            (self.left.start, self.due) = (page, now + RETRY_INTERVAL);
        }
        let unfinished = self.in_flight.iter().flatten().chain(&self.first_failure);
        let first = unfinished.copied().fold(self.left.start, u64::min);
        map.resync_pages.store(self.left.end - first, Release);
    }
}
