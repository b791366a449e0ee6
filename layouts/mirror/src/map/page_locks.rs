//! Page locks: one bit for each page, shared by all of a volume's queues.
//!
//! Donors do not order the writes of different connections, so two writes to one page could leave
//! its copies different. So whoever writes a page, rebuilds it or decides that a copy of it is bad
//! holds its lock. Taking a lock never blocks: a caller that is refused tries again later.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use swapmeet_protocol::limits::{PAGE_BYTES, SLAB_BYTES};
use swapmeet_queue::to_usize;

/// Pages that are locked together lie within one aligned *run* of this many pages. A run is the
/// size of the smallest slab, so it never spans two slabs.
pub(crate) const RUN_PAGES: u64 = *SLAB_BYTES.start() / PAGE_BYTES as u64;

const NOBODY: u64 = u64::MAX;

pub(crate) struct PageLocks {
    /// One bit for each page, set while the page is locked.
    words: Box<[AtomicU64]>,
    /// The [`WaitTicket`] of the request that has waited longest. No later request may lock pages
    /// in the run (aligned [`RUN_PAGES`] pages) that this request wants, or a busy queue could pass
    /// a page between its own requests for ever.
    longest_waiting: AtomicU64,
    /// The serial number of the next [`WaitTicket`].
    next_serial: AtomicU32,
}

/// A request's place in line for page locks. The upper 32 bits are a serial number, and the lower
/// 32 bits are the number of the run (aligned [`RUN_PAGES`] pages) that the request wants.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WaitTicket(u64);

impl PageLocks {
    pub(super) fn new(pages: u64) -> Self {
        Self {
            words: (0..pages.div_ceil(64)).map(|_| AtomicU64::new(0)).collect(),
            longest_waiting: AtomicU64::new(NOBODY),
            next_serial: AtomicU32::new(0),
        }
    }

    /// Locks all of `pages` or none. A caller that is refused gets a [`WaitTicket`] for its place
    /// in line, and must either try again with that ticket or [`leave`](Self::leave).
    pub(crate) fn take(
        &self,
        pages: &Range<u64>,
        ticket: Option<WaitTicket>,
    ) -> Result<(), WaitTicket> {
        let run = pages.start / RUN_PAGES;
        let first = self.longest_waiting.load(Relaxed);
        let must_yield = first & u64::from(u32::MAX) == run && ticket.is_none_or(|it| it.0 > first);
        if !must_yield && self.set(pages) {
            ticket.into_iter().for_each(|ticket| self.leave(ticket));
            return Ok(());
        }
        let ticket = ticket.unwrap_or_else(|| {
            WaitTicket(u64::from(self.next_serial.fetch_add(1, Relaxed)) << 32 | run)
        });
        self.longest_waiting.fetch_min(ticket.0, Relaxed);
        Err(ticket)
    }

    /// Gives up `ticket`'s place in the line of requests that wait for page locks.
    pub(crate) fn leave(&self, ticket: WaitTicket) {
        let _ = self.longest_waiting.compare_exchange(ticket.0, NOBODY, Relaxed, Relaxed);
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

/// For each 64-bit word of locks that `pages` touch: the first of `pages` in that word, and the
/// mask of their bits.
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
    fn a_refused_request_leaves_no_page_locked() {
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
                let mut ticket = None;
                while let Err(given) = page_locks.take(&pages, ticket) {
                    ticket = Some(given);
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
