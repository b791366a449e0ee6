//! Decides when a queue's thread polls for an answer rather than sleep until it comes.
//!
//! Being woken takes about as long as a NIC takes over a read. So the thread polls while answers
//! have been quick, for a short while each time. It never does when it is idle.

use std::time::{Duration, Instant};

const LONGEST: Duration = Duration::from_micros(50);
/// How many quick answers in a row it remembers. A slow one counts for half of that.
const MAX_CREDIT: u8 = 16;

#[derive(Default)]
pub(super) struct Vigil {
    /// Since when it has had requests and ended none.
    since: Option<Instant>,
    credit: u8,
}

impl Vigil {
    /// After each turn. Returns whether the next should come at once.
    pub(super) fn is_kept(&mut self, is_busy: bool, has_ended_any: bool, now: Instant) -> bool {
        match self.since.take_if(|_| has_ended_any) {
            Some(since) if now < since + LONGEST => self.credit = MAX_CREDIT.min(self.credit + 1),
            Some(_) => self.credit = self.credit.saturating_sub(MAX_CREDIT / 2),
            None => {}
        }
        is_busy && now < *self.since.get_or_insert(now) + LONGEST && self.credit >= MAX_CREDIT / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_polls_only_briefly_while_busy_and_after_quick_answers() {
        let (mut vigil, mut now) = (Vigil::default(), Instant::now());
        // For how many microseconds it polls in the last of some reads that take so many each.
        let mut polls = |reads, micros| {
            let mut read = || {
                let turns = (0..micros).map(|it| now + Duration::from_micros(it));
                let polls = turns.filter(|&now| vigil.is_kept(true, false, now)).count();
                now += Duration::from_micros(micros);
                assert!(!vigil.is_kept(false, true, now));
                polls
            };
            (0..reads).fold(0, |_, _| read())
        };
        assert_eq!([polls(1, 10), polls(20, 10), polls(1, 900), polls(2, 900)], [0, 10, 50, 0]);
    }
}
