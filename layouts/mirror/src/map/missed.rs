//! The pages that stale copies have missed: one bit for each page of the volume.
//!
//! While a slab has a stale copy, every write to it sets its pages' bits before it is sent. If the
//! copy's donor returns, only those pages are copied. A write that was in flight when the copy went
//! stale sets its bits before it is acknowledged. If it never is, its pages keep their write
//! intents, and are resynced.
//!
//! The bits are not in the state file, so a new worker gives its stale copies up.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use swapmeet_queue::to_usize;

pub(crate) struct MissedPages(Box<[AtomicU64]>);

impl MissedPages {
    pub(super) fn new(pages: u64) -> Self {
        Self((0..pages.div_ceil(64)).map(|_| AtomicU64::new(0)).collect())
    }

    pub(super) fn insert(&self, pages: Range<u64>) {
        for page in pages {
            self.0[to_usize(page / 64)].fetch_or(1 << (page % 64), SeqCst);
        }
    }

    /// The first consecutive missed pages within `pages`, up to `most` of them.
    pub(crate) fn first_run(&self, pages: Range<u64>, most: u64) -> Option<Range<u64>> {
        let mut start = pages.start;
        while start < pages.end && !self.contains(start) {
            start += if self.bits_from(start) == 0 { 64 - start % 64 } else { 1 };
        }
        let run = (start..pages.end.min(start + most)).take_while(|&page| self.contains(page));
        Some(start..run.last()? + 1)
    }

    /// How many are missed of `pages`, which are those of one slab.
    pub(crate) fn count(&self, pages: Range<u64>) -> u64 {
        self.words_of(pages).iter().map(|word| u64::from(word.load(SeqCst).count_ones())).sum()
    }

    /// Removes `pages`, which are those of one slab.
    pub(super) fn clear(&self, pages: Range<u64>) {
        self.words_of(pages).iter().for_each(|word| word.store(0, SeqCst));
    }

    fn contains(&self, page: u64) -> bool {
        self.bits_from(page) & 1 == 1
    }

    /// The bits of `page` and of the later pages in its word.
    fn bits_from(&self, page: u64) -> u64 {
        self.0[to_usize(page / 64)].load(SeqCst) >> (page % 64)
    }

    /// The words of a slab's `pages`. No two slabs share a word.
    fn words_of(&self, pages: Range<u64>) -> &[AtomicU64] {
        &self.0[to_usize(pages.start / 64)..to_usize(pages.end.div_ceil(64))]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_found_across_words_and_within_their_bounds() {
        let missed = MissedPages::new(1000);
        [60..70, 511..513, 999..1000].into_iter().for_each(|pages| missed.insert(pages));
        let runs = [(0..512, 128), (0..512, 3), (70..512, 128), (70..511, 128), (513..1000, 128)];
        let runs = runs.map(|(pages, most)| missed.first_run(pages, most));
        assert_eq!(runs, [Some(60..70), Some(60..63), Some(511..512), None, Some(999..1000)]);
        missed.clear(0..512);
        assert_eq!([missed.count(0..512), missed.count(512..1000)], [0, 2]);
    }
}
