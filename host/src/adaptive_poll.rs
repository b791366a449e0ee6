//! Decides whether a thread should poll for its next work, or sleep until the work arrives.
//!
//! Waking a CPU can take longer than a read from a donor. So a thread whose work has been arriving
//! quickly polls for a short time after each piece of work, and yields the CPU between checks. An
//! idle thread never polls.
//!
//! Beside a busy process, polling does harm: a thread that yields stays off the CPU for that
//! process's whole time slice, while one that sleeps preempts it as soon as its work arrives. So a
//! thread that has lost a slice this way stops polling for a while. An idle host also has the odd
//! short task, so that pause is long only if slices keep being lost.

use std::time::{Duration, Instant};

/// How long a thread polls after its last work. A wait below this counts as short. Polling
/// without end is no faster on emulated RDMA.
const MAX_POLL_TIME: Duration = Duration::from_micros(200);
/// The cap on a thread's credit. A short wait earns 1, and a long wait costs a quarter of the cap.
/// The thread polls only while its credit is above half of the cap.
const MAX_CREDIT: u8 = 16;
/// A yield that takes this long has given a time slice to a busy process.
const LOST_SLICE: Duration = Duration::from_micros(700);
/// The least and the most time for which a thread does not poll after it has lost a time slice.
const MIN_PAUSE: Duration = Duration::from_millis(4);
const MAX_PAUSE: Duration = Duration::from_millis(256);
/// A slice that is lost within this time of the last pause's end makes the pause four times as
/// long.
const SOON_AFTER_PAUSE: Duration = Duration::from_millis(20);

/// One thread's history of waits for work, from which it decides whether to poll.
#[derive(Default)]
pub struct AdaptivePoll {
    last_work: Option<Instant>,
    credit: u8,
    /// When the thread yielded, if the last call made it do so.
    yielded_at: Option<Instant>,
    /// The end and the length of the last pause.
    pause: Option<(Instant, Duration)>,
}

impl AdaptivePoll {
    /// Returns true if the thread should check for work again without sleeping. If so, and the last
    /// check found no work, this first yields the CPU. Call it after each check for work.
    pub fn poll_again(&mut self, has_found_work: bool, now: Instant) -> bool {
        if self.yielded_at.take().is_some_and(|then| now >= then + LOST_SLICE) {
            let recent = self.pause.filter(|&(end, _)| now < end + SOON_AFTER_PAUSE);
            let length = recent.map_or(MIN_PAUSE, |(_, length)| MAX_PAUSE.min(4 * length));
            self.pause = Some((now + length, length));
        }
        if self.pause.is_some_and(|(end, _)| now < end) {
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
    fn the_pause_after_a_lost_time_slice_grows_while_slices_keep_being_lost() {
        let (mut adaptive_poll, mut now) = (AdaptivePoll::default(), Instant::now());
        let step = Duration::from_micros(10);
        // Works for `time`, and loses a slice. Returns for how many milliseconds it does not poll.
        let mut pause_after = |time: Duration| {
            let end = now + time;
            while !adaptive_poll.poll_again(true, now) || now < end {
                now += step;
            }
            assert!(adaptive_poll.poll_again(false, now));
            now += Duration::from_millis(3);
            let lost_at = now;
            while !adaptive_poll.poll_again(true, now) {
                now += step;
            }
            (now - lost_at).as_millis()
        };
        let pauses = [0, 0, 0, 0, 0, 50].map(|it| pause_after(Duration::from_millis(it)));
        assert_eq!(pauses, [4, 16, 64, 256, 256, 4]);
    }
}
