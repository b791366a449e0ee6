//! Marks on pages that are being changed.
//!
//! Donors are passive and connections are not ordered, so two writes to one page could leave its
//! copies different. Whoever changes or judges a page holds its mark, across all queues.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use swapmeet_protocol::limits::{PAGE_BYTES, SLAB_BYTES};
use swapmeet_queue::to_usize;

/// Pages that are marked together lie within one aligned run of this many, and so in one slab.
pub(crate) const RUN_PAGES: u64 = *SLAB_BYTES.start() / PAGE_BYTES as u64;

const NOBODY: u64 = u64::MAX;

pub(crate) struct PageLocks {
    /// One bit a page.
    words: Box<[AtomicU64]>,
    /// The [`WaitTicket`] of whoever has waited longest. Nobody else may mark pages in its run, or else a
    /// busy queue could pass a page from one of its requests to the next for ever.
    longest_waiting: AtomicU64,
    turns: AtomicU32,
}

/// A place in line: a serial number above the number of the run that is wanted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WaitTicket(u64);

impl PageLocks {
    pub(super) fn new(pages: u64) -> Self {
        Self {
            words: (0..pages.div_ceil(64)).map(|_| AtomicU64::new(0)).collect(),
            longest_waiting: AtomicU64::new(NOBODY),
            turns: AtomicU32::new(0),
        }
    }

    /// Marks all of `pages` or none. A caller that is refused tries again with the turn it was
    /// given, or [leaves](Self::leave).
    pub(crate) fn take(
        &self,
        pages: &Range<u64>,
        turn: Option<WaitTicket>,
    ) -> Result<(), WaitTicket> {
        let run = pages.start / RUN_PAGES;
        let first = self.longest_waiting.load(Relaxed);
        let must_yield = first & u64::from(u32::MAX) == run && turn.is_none_or(|it| it.0 > first);
        if !must_yield && self.set(pages) {
            turn.into_iter().for_each(|turn| self.leave(turn));
            return Ok(());
        }
        let turn = turn
            .unwrap_or_else(|| WaitTicket(u64::from(self.turns.fetch_add(1, Relaxed)) << 32 | run));
        self.longest_waiting.fetch_min(turn.0, Relaxed);
        Err(turn)
    }

    pub(crate) fn leave(&self, turn: WaitTicket) {
        let _ = self.longest_waiting.compare_exchange(turn.0, NOBODY, Relaxed, Relaxed);
    }

    pub(crate) fn release(&self, pages: &Range<u64>) {
        for (start, bits) in bits_of(pages) {
            self.word(start).fetch_and(!bits, Release);
        }
    }

    fn set(&self, pages: &Range<u64>) -> bool {
        for (start, bits) in bits_of(pages) {
            let if_clear = |word| (word & bits == 0).then_some(word | bits);
            if self.word(start).fetch_update(Acquire, Relaxed, if_clear).is_err() {
                self.release(&(pages.start..start));
                return false;
            }
        }
        true
    }

    fn word(&self, page: u64) -> &AtomicU64 {
        &self.words[to_usize(page / 64)]
    }
}

/// For each word that `pages` touch: the first of them in it, and their bits.
fn bits_of(pages: &Range<u64>) -> impl Iterator<Item = (u64, u64)> {
    (pages.start / 64..pages.end.div_ceil(64)).filter_map(|word| {
        let (start, end) = (pages.start.max(word * 64), pages.end.min(word * 64 + 64));
        (start < end).then(|| (start, u64::MAX >> (64 - (end - start)) << (start % 64)))
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::thread;

    use super::*;

    #[test]
    fn a_refused_claim_leaves_no_mark() {
        let page_locks = PageLocks::new(1024);
        page_locks.take(&(130..131), None).unwrap();
        page_locks.leave(page_locks.take(&(60..140), None).unwrap_err());
        page_locks.take(&(0..130), None).unwrap();
        page_locks.take(&(131..512), None).unwrap();
    }

    #[test]
    fn a_newcomer_cannot_pass_the_longest_waiting() {
        let page_locks = PageLocks::new(1024);
        page_locks.take(&(5..6), None).unwrap();
        let first = page_locks.take(&(5..6), None).unwrap_err();
        page_locks.release(&(5..6));
        let second = page_locks.take(&(5..6), None).unwrap_err();
        page_locks.take(&(600..601), None).unwrap();
        assert!(page_locks.take(&(5..6), Some(second)).is_err());
        page_locks.take(&(5..6), Some(first)).unwrap();
        page_locks.release(&(5..6));
        page_locks.take(&(5..6), Some(second)).unwrap();
    }

    #[test]
    fn no_two_threads_hold_one_page() {
        let page_locks = PageLocks::new(200);
        let held: Vec<_> = (0..200).map(|_| AtomicBool::new(false)).collect();
        let contend = |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            for _ in 0..5000 {
                let start = rng.u64(..199);
                let pages = start..rng.u64(start + 1..200);
                let mut turn = None;
                while let Err(given) = page_locks.take(&pages, turn) {
                    turn = Some(given);
                    thread::yield_now();
                }
                assert!(pages.clone().all(|page| !held[to_usize(page)].swap(true, Relaxed)));
                pages.clone().for_each(|page| held[to_usize(page)].store(false, Relaxed));
                page_locks.release(&pages);
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| contend(1));
            contend(2);
        });
    }
}
