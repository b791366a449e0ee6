//! The checksum of each page's last acknowledged write.
//!
//! Bytes that match a page's checksum are the right ones, whichever copy they came from. So a read
//! takes no page lock unless it finds a mismatch, which a write in flight can cause as well as a
//! bad copy. Whoever changes the checksum of a page that is in use must hold its page lock.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use swapmeet_host::MappedAtomics;
use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_queue::to_usize;
use swapmeet_volume::{Geometry, checksum};

use super::lost::{self, LOST, LostCount};

/// In place of a checksum: the page reads as zeros, whatever the donors have there.
pub(super) const UNWRITTEN: u32 = 0;

/// In place of a checksum: the page's last write was begun and not acknowledged, so its copies may
/// differ.
pub(super) const WRITE_INTENT: u32 = 1;

pub(crate) struct Checksums {
    words: Arc<MappedAtomics>,
    geometry: Geometry,
    /// Each slab's count of lost pages, by slab number.
    lost: Box<[LostCount]>,
}

impl Checksums {
    pub(super) fn new(words: Arc<MappedAtomics>, geometry: Geometry) -> Self {
        let lost = (0..geometry.slabs()).map(|_| LostCount::default()).collect();
        let checksums = Self { words, geometry, lost };
        for page in (0..geometry.pages()).filter(|&page| checksums.get(page) == LOST) {
            checksums.lost_count(page).update(UNWRITTEN, LOST);
        }
        checksums
    }

    pub(crate) fn is_unwritten(&self, page: u64) -> bool {
        self.get(page) == UNWRITTEN
    }

    pub(crate) fn count_written(&self, pages: Range<u64>) -> i64 {
        pages.map(|page| i64::from(self.get(page) != UNWRITTEN)).sum()
    }

    /// The part of `pages` from the first written page to the last. `None` if none is written.
    pub(crate) fn written_span(&self, pages: Range<u64>) -> Option<Range<u64>> {
        let mut written = pages.filter(|&page| self.get(page) != UNWRITTEN);
        let first = written.next()?;
        Some(first..written.next_back().unwrap_or(first) + 1)
    }

    /// True if `data`, the pages from `first_page`, matches their checksums. Unwritten pages always
    /// match, and are zeroed in `data`.
    pub(crate) fn verify(&self, first_page: u64, data: &mut [u8]) -> bool {
        for (bytes, page) in data.chunks_exact_mut(PAGE_BYTES).zip(first_page..) {
            match self.get(page) {
                UNWRITTEN => bytes.fill(0),
                expected if expected == checksum(bytes) => {}
                _ => return false,
            }
        }
        true
    }

    /// Stores the checksums of `data` for the locked pages from `first_page`. Returns how many of
    /// those pages were unwritten before.
    pub(crate) fn record(&self, first_page: u64, data: &[u8]) -> i64 {
        let pages = data.chunks_exact(PAGE_BYTES).zip(first_page..);
        pages.map(|(bytes, page)| self.set(page, checksum(bytes))).sum()
    }

    /// Stores the checksums of `data`, which every copy now holds, for the locked pages from
    /// `first_page`. A page of zeros becomes unwritten, and a lost page's marker makes the page
    /// lost. Returns the change in the number of written pages.
    pub(crate) fn resync(&self, first_page: u64, data: &[u8]) -> i64 {
        let judge = |bytes: &[u8], page| match bytes {
            _ if bytes == [0; PAGE_BYTES] => UNWRITTEN,
            _ if lost::is_marker(page, bytes) => LOST,
            _ => checksum(bytes),
        };
        let pages = data.chunks_exact(PAGE_BYTES).zip(first_page..);
        pages.map(|(bytes, page)| self.set(page, judge(bytes, page))).sum()
    }

    /// Declares each written page lost, among the locked pages from `first_page`. Fills `data` with
    /// what the slab's new copy must hold: a marker for each lost page, and zeros for the others.
    pub(crate) fn lose(&self, first_page: u64, data: &mut [u8]) {
        for (bytes, page) in data.chunks_exact_mut(PAGE_BYTES).zip(first_page..) {
            if self.get(page) == UNWRITTEN {
                bytes.fill(0);
            } else {
                lost::write_marker(page, bytes);
                self.set(page, LOST);
                self.lost_count(page).confirm();
            }
        }
    }

    /// True if `page` is lost, given the `bytes` of one of its copies. If so, its slab's lost pages
    /// are counted from now on.
    ///
    /// The page's checksum must be [`LOST`], and `bytes` must be its marker. Any other copy that
    /// has failed the checksum (`is_mismatch`) is proof too, because a write that was not
    /// acknowledged may have replaced the marker.
    pub(crate) fn confirm_lost(&self, page: u64, bytes: &[u8], is_mismatch: bool) -> bool {
        let is_lost = self.get(page) == LOST && (is_mismatch || lost::is_marker(page, bytes));
        if is_lost {
            self.lost_count(page).confirm();
        }
        is_lost
    }

    /// True if `page` has to be read in order to know whether its slab has lost pages.
    pub(crate) fn may_be_uncounted_loss(&self, page: u64) -> bool {
        self.get(page) == LOST && self.lost_count(page).pages() == 0
    }

    /// How many of a slab's pages are known to be lost.
    pub(crate) fn lost_pages(&self, slab: usize) -> u64 {
        self.lost[slab].pages()
    }

    /// Gives the locked `pages` a [`WRITE_INTENT`] in place of their checksums, before a write to
    /// them is sent. Returns how many pages thereby stop being unwritten.
    ///
    /// With `keep_unwritten`, unwritten pages get no intent, and go on reading as zeros whatever
    /// lands on them. Lost pages never get one: they stay lost until the write is acknowledged.
    pub(crate) fn set_write_intent(&self, pages: Range<u64>, keep_unwritten: bool) -> i64 {
        let pages = pages.filter(|&page| match self.get(page) {
            UNWRITTEN => !keep_unwritten,
            checksum => checksum != LOST,
        });
        pages.map(|page| self.set(page, WRITE_INTENT)).sum()
    }

    pub(crate) fn has_write_intent(&self, page: u64) -> bool {
        self.get(page) == WRITE_INTENT
    }

    /// The consecutive pages at the start of `pages` that have a [`WRITE_INTENT`], or just the
    /// first page if that page has none.
    pub(crate) fn write_intent_run(&self, pages: Range<u64>) -> Range<u64> {
        let run = pages.clone().take_while(|&page| self.has_write_intent(page));
        pages.start..run.last().unwrap_or(pages.start) + 1
    }

    /// Makes the locked `pages` unwritten. Returns the change in the number of written pages.
    pub(crate) fn clear(&self, pages: Range<u64>) -> i64 {
        pages.map(|page| self.set(page, UNWRITTEN)).sum()
    }

    pub(super) fn get(&self, page: u64) -> u32 {
        self.words.u32s()[to_usize(page)].load(Acquire)
    }

    /// Stores a page's checksum. Returns the change in the number of written pages: -1, 0 or 1.
    pub(super) fn set(&self, page: u64, new: u32) -> i64 {
        let slot = &self.words.u32s()[to_usize(page)];
        let old = slot.load(Acquire);
        slot.store(new, Release);
        if old == LOST || new == LOST {
            self.lost_count(page).update(old, new);
        }
        i64::from(new != UNWRITTEN) - i64::from(old != UNWRITTEN)
    }

    fn lost_count(&self, page: u64) -> &LostCount {
        &self.lost[self.geometry.slab_of(page)]
    }
}
