//! Decides when a thread polls for its next work rather than sleep until that comes.
//!
//! Waking a CPU can take longer than a read from a donor. So a thread polls while its work has been
//! coming quickly, for a short while each time, and lets others run meanwhile. An idle one never does.

use std::time::{Duration, Instant};

const LONGEST: Duration = Duration::from_micros(200);
/// How many short waits in a row it remembers. A long one counts for a quarter of that.
const MAX_CREDIT: u8 = 16;

/// One thread's recent waits.
#[derive(Default)]
pub struct AdaptivePoll {
    last_work: Option<Instant>,
    credit: u8,
}

impl AdaptivePoll {
    /// Call it after each look for work. Returns whether to look again at once, and if so lets
    /// others run first.
    pub fn poll_again(&mut self, has_found_work: bool, now: Instant) -> bool {
        let is_soon = self.last_work.is_some_and(|last| now < last + LONGEST);
        if has_found_work {
            self.last_work = Some(now);
            self.credit = match is_soon {
                true => MAX_CREDIT.min(self.credit + 1),
                false => self.credit.saturating_sub(MAX_CREDIT / 4),
            };
        } else if is_soon && self.credit > MAX_CREDIT / 2 {
            std::thread::yield_now();
        }
        (has_found_work || is_soon) && self.credit > MAX_CREDIT / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_polls_only_briefly_and_only_after_short_waits() {
        let (mut adaptive_poll, mut now) = (AdaptivePoll::default(), Instant::now());
        // For how many microseconds it polls in the last of some waits that take so many each.
        let mut polls = |waits, micros| {
            let mut wait = || {
                let looks = (0..micros).map(|it| now + Duration::from_micros(it));
                let polls = looks.take_while(|&now| adaptive_poll.poll_again(false, now)).count();
                now += Duration::from_micros(micros);
                adaptive_poll.poll_again(true, now);
                polls
            };
            (0..waits).fold(0, |_, _| wait())
        };
        assert_eq!([polls(2, 10), polls(20, 10), polls(1, 900), polls(2, 900)], [0, 10, 200, 0]);
    }
}
