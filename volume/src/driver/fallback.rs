//! The state that reconnectors share in order to move connections from TCP back to RDMA: when to
//! try RDMA next, and under which number a donor knows each connection.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use swapmeet_protocol::Incarnation;

/// The shortest wait before RDMA is tried, and so the least age of a TCP connection that is
/// replaced.
pub(super) const FIRST_PAUSE: Duration = Duration::from_secs(6);
/// The longest wait between failed attempts at RDMA.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// If RDMA fails again within this time of its return, it counts as unreliable and the volume stays
/// on TCP for longer, because each failure holds up I/O.
const PROBATION: Duration = Duration::from_secs(600);
/// The longest that a volume stays on TCP before it tries unreliable RDMA again.
const LONGEST_HOLD: Duration = Duration::from_secs(3600);

/// The schedule of attempts to reach one donor by RDMA again, after a fallback to TCP.
pub(super) struct Backoff {
    pub(super) due: Instant,
    /// The wait after a failed attempt. It doubles with each failure.
    pause: Duration,
    /// The wait between a fallback to TCP and the first attempt. It grows fourfold each time that
    /// RDMA fails within [`PROBATION`] of its return.
    hold: Duration,
    returned_at: Option<Instant>,
}

/// The number under which each donor knows each queue's connection.
///
/// When a donor issues a ticket (the permission for one connection) for a number, the donor fences
/// the previous connection with that number. So a standby is made under a spare number while the
/// old connection stays in use, and on success the two numbers are swapped. The numbers are kept
/// for as long as the worker runs, since a queue's next ticket must always fence that queue's last
/// connection.
pub(super) struct Numbers {
    queues: u16,
    /// For each donor: the number of each queue, followed by the spare number. For a donor with no
    /// entry, queue `n` has number `n`, and the spare is `queues`.
    changed: BTreeMap<Incarnation, Vec<u16>>,
}

impl Backoff {
    pub(super) fn new(now: Instant) -> Self {
        Self { due: now + FIRST_PAUSE, pause: FIRST_PAUSE, hold: FIRST_PAUSE, returned_at: None }
    }

    /// Schedules the first attempt at RDMA after a queue has fallen back to TCP.
    pub(super) fn fell_back(&mut self, now: Instant) {
        self.hold = match self.returned_at.take() {
            Some(then) if now < then + PROBATION => LONGEST_HOLD.min(4 * self.hold),
            Some(_) => FIRST_PAUSE,
            None => self.hold,
        };
        (self.due, self.pause) = (now + self.hold, FIRST_PAUSE);
    }

    /// Schedules the next attempt at RDMA after one has failed.
    pub(super) fn failed(&mut self, now: Instant) {
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        self.due = now + self.pause;
    }

    /// Records that a queue has moved back to RDMA, which starts the probation.
    pub(super) fn returned(&mut self, now: Instant) {
        self.returned_at = Some(now);
    }
}

impl Numbers {
    pub(super) fn new(queues: u16) -> Self {
        Self { queues, changed: BTreeMap::new() }
    }

    pub(super) fn of(&self, donor: Incarnation, queue: u16) -> u16 {
        self.changed.get(&donor).map_or(queue, |numbers| numbers[usize::from(queue)])
    }

    pub(super) fn spare(&self, donor: Incarnation) -> u16 {
        self.of(donor, self.queues)
    }

    /// Swaps the number of `queue` with the spare number. The connection under the queue's old
    /// number must have been fenced.
    pub(super) fn take_spare(&mut self, donor: Incarnation, queue: u16) {
        let numbers = self.changed.entry(donor).or_insert_with(|| (0..=self.queues).collect());
        numbers.swap(queue.into(), self.queues.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempts_grow_rarer_while_they_fail_and_while_rdma_does_not_last() {
        let mut backoff = Backoff::new(Instant::now());
        let mut wait_after = |event: &dyn Fn(&mut Backoff, Instant)| {
            let now = backoff.due;
            event(&mut backoff, now);
            (backoff.due - now).as_secs()
        };
        assert_eq!([(); 5].map(|()| wait_after(&Backoff::failed)), [12, 24, 48, 60, 60]);
        let lasts = |seconds| {
            move |backoff: &mut Backoff, now: Instant| {
                backoff.returned(now - Duration::from_secs(seconds));
                // Two queues each report the fallback, but the wait must grow only once.
                (0..2).for_each(|_| backoff.fell_back(now));
            }
        };
        assert_eq!([1; 6].map(|it| wait_after(&lasts(it))), [24, 96, 384, 1536, 3600, 3600]);
        assert_eq!(wait_after(&lasts(600)), 6);
    }

    #[test]
    fn no_two_connections_to_a_donor_share_a_number() {
        let (mut numbers, [donor, other]) =
            (Numbers::new(2), [1, 2].map(|it| Incarnation([it; 16])));
        let all = |numbers: &Numbers, it| [numbers.of(it, 0), numbers.of(it, 1), numbers.spare(it)];
        numbers.take_spare(donor, 0);
        assert_eq!(all(&numbers, donor), [2, 1, 0]);
        numbers.take_spare(donor, 1);
        assert_eq!([donor, other].map(|it| all(&numbers, it)), [[2, 0, 1], [0, 1, 2]]);
    }
}
