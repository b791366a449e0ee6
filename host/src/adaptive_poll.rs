//! Decides whether a thread should poll for its next work, or sleep until the work arrives.
//!
//! Waking a CPU can take longer than a read from a donor. So a thread whose work has been arriving
//! quickly polls for a short time after each piece of work, and yields the CPU between checks. An
//! idle thread never polls.
//!
//! Beside a busy process, polling does harm: a thread that yields stays off the CPU for that
//! process's whole time slice, while one that sleeps preempts it as soon as its work arrives. So a
//! thread that has lost a slice this way stops polling for a while.

use std::time::{Duration, Instant};

/// How long a thread polls after its last work. A wait below this counts as short. Polling
/// without end is no faster on emulated RDMA.
const MAX_POLL_TIME: Duration = Duration::from_micros(200);
/// The cap on a thread's credit. A short wait earns 1, and a long wait costs a quarter of the cap.
/// The thread polls only while its credit is above half of the cap.
const MAX_CREDIT: u8 = 16;
/// A yield that takes this long has given a time slice to a busy process.
const LOST_SLICE: Duration = Duration::from_micros(700);
/// How long a thread does not poll after it has lost a time slice.
const PAUSE: Duration = Duration::from_millis(250);

/// One thread's history of waits for work, from which it decides whether to poll.
#[derive(Default)]
pub struct AdaptivePoll {
    last_work: Option<Instant>,
    credit: u8,
    /// When the thread yielded, if the last call made it do so.
    yielded_at: Option<Instant>,
    paused_until: Option<Instant>,
}

impl AdaptivePoll {
    /// Returns true if the thread should check for work again without sleeping. If so, and the last
    /// check found no work, this first yields the CPU. Call it after each check for work.
    pub fn poll_again(&mut self, has_found_work: bool, now: Instant) -> bool {
        if self.yielded_at.take().is_some_and(|then| now >= then + LOST_SLICE) {
            self.paused_until = Some(now + PAUSE);
        }
        if self.paused_until.is_some_and(|until| now < until) {
            return false;
        }
        let is_soon = self.last_work.is_some_and(|last| now < last + MAX_POLL_TIME);
        if has_found_work {
            self.last_work = Some(now);
            self.credit = match is_soon {
                true => MAX_CREDIT.min(self.credit + 1),
                false => self.credit.saturating_sub(MAX_CREDIT / 4),
            };
        } else if is_soon && self.credit > MAX_CREDIT / 2 {
            self.yielded_at = Some(now);
            std::thread::yield_now();
        }
        (has_found_work || is_soon) && self.credit > MAX_CREDIT / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_polls_only_briefly_and_only_after_short_waits() {
        let (mut adaptive_poll, mut now) = (AdaptivePoll::default(), Instant::now());
        // Simulates `waits` waits of `micros` each. Returns the microseconds polled in the last
        // one.
        let mut polls = |waits, micros| {
            let mut wait = || {
                let checks = (0..micros).map(|it| now + Duration::from_micros(it));
                let polls = checks.take_while(|&now| adaptive_poll.poll_again(false, now)).count();
                now += Duration::from_micros(micros);
                adaptive_poll.poll_again(true, now);
                polls
            };
            (0..waits).fold(0, |_, _| wait())
        };
        assert_eq!([polls(2, 10), polls(20, 10), polls(1, 900), polls(2, 900)], [0, 10, 200, 0]);
    }

    #[test]
    fn a_thread_that_has_lost_a_time_slice_does_not_poll_for_a_while() {
        let (mut adaptive_poll, start) = (AdaptivePoll::default(), Instant::now());
        let mut polls_after_work = |from: Duration| {
            let times = (0..20).map(|it| start + from + Duration::from_micros(it));
            times.for_each(|now| _ = adaptive_poll.poll_again(true, now));
            adaptive_poll.poll_again(false, start + from + Duration::from_micros(20))
        };
        let slice = Duration::from_millis(3);
        let polls = [Duration::ZERO, slice, PAUSE, PAUSE + 2 * slice].map(&mut polls_after_work);
        assert_eq!(polls, [true, false, false, true]);
    }
}
