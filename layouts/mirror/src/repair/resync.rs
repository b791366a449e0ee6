//! Finds the pages that an earlier writer may have left different between copies, and resyncs them.
//!
//! Such a page has a write intent in place of its checksum. After a crash of the writer's host,
//! every page has one. The pages can be read and written meanwhile, since a read resyncs those it
//! meets. The same search reads one page of each slab that may have lost pages, so that they are
//! counted.
//!
//! ```text
//! searching ──reaches the end──▶ done
//!   ▲   │ reaches the end, and some command has timed out
//!   └───┘ after a pause, search again from the first such command
//! ```
//!
//! Invariant: the map's `resync_pages` covers every page from the first that is unsearched, in
//! flight or due for a retry. So it is 0 only when the resync is done.

use std::ops::Range;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use swapmeet_queue::IoError;
use swapmeet_transport::Tag;

use super::STRIDE_PAGES;
use crate::engine::{MirrorCommand, MirrorOp};
use crate::map::Map;

/// The most pages to search in one call, so that a turn of the repair queue stays short.
const SEARCH_PAGES: u64 = 1 << 16;
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// The search for pages whose copies may differ: one pass over the volume, and then further passes
/// from the first page whose donors could not be reached.
pub(super) struct Resync {
    /// The pages that this pass over the volume has yet to search.
    left: Range<u64>,
    /// The lowest page whose command has timed out, where the next pass over the volume must start.
    first_failure: Option<u64>,
    /// By tag: the first page of the resync command in flight, if there is one.
    in_flight: Box<[Option<u64>]>,
    due: Instant,
}

impl Resync {
    pub(super) fn new(map: &Map, tags: Tag, now: Instant) -> Self {
        let end = if map.keeps_write_intents { 0 } else { map.geometry.pages() };
        let (left, in_flight) = (0..end, vec![None; tags.into()].into());
        Self { left, first_failure: None, in_flight, due: now }
    }

    /// Starts afresh on another `map`, with no command in flight.
    pub(super) fn restart(&mut self, map: &Map, now: Instant) {
        self.in_flight.fill(None);
        (self.left, self.first_failure, self.due) = (0..map.geometry.pages(), None, now);
    }

    pub(super) fn uses(&self, tag: Tag) -> bool {
        self.in_flight[usize::from(tag)].is_some()
    }

    /// When the resync next has work for a free tag. `None` if it has no pages left to search.
    pub(super) fn due(&self) -> Option<Instant> {
        (!self.left.is_empty()).then_some(self.due)
    }

    /// Searches the next part of the volume for pages that need a resync. If it finds some, returns
    /// the command that resyncs them, to be submitted on the free `tag`.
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
