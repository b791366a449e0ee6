//! What a volume remembers in order to move its connections from TCP back to RDMA.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use swapmeet_protocol::Incarnation;

/// The least age of a TCP connection that is replaced. Writes wait for the successor of an idle
/// connection only if it has lasted for the engine's patience.
pub(super) const FIRST_PAUSE: Duration = Duration::from_secs(6);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// RDMA that fails again within this time is unreliable, and each failure holds up I/O.
const PROBATION: Duration = Duration::from_secs(600);
const LONGEST_HOLD: Duration = Duration::from_secs(3600);

/// When to try RDMA to one donor.
pub(super) struct Backoff {
    pub(super) due: Instant,
    /// After an attempt that has failed.
    pause: Duration,
    /// After a fall back to TCP.
    hold: Duration,
    returned_at: Option<Instant>,
}

/// The number under which a donor knows each queue's connection.
///
/// A ticket fences the connection that has its number. So RDMA is tried under a spare number while
/// TCP goes on, and on success the two numbers change places. They are kept for as long as the
/// worker runs, since a queue's next ticket must always fence its last connection.
pub(super) struct Numbers {
    queues: u16,
    /// By queue, and then the spare. A donor that is not here has them in order.
    changed: BTreeMap<Incarnation, Vec<u16>>,
}

impl Backoff {
    pub(super) fn new(now: Instant) -> Self {
        Self { due: now + FIRST_PAUSE, pause: FIRST_PAUSE, hold: FIRST_PAUSE, returned_at: None }
    }

    pub(super) fn fell_back(&mut self, now: Instant) {
        self.hold = match self.returned_at.take() {
            Some(then) if now < then + PROBATION => LONGEST_HOLD.min(4 * self.hold),
            Some(_) => FIRST_PAUSE,
            None => self.hold,
        };
        (self.due, self.pause) = (now + self.hold, FIRST_PAUSE);
    }

    pub(super) fn failed(&mut self, now: Instant) {
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        self.due = now + self.pause;
    }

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

    /// Gives `queue` the spare number. The connection under its old one must have been fenced.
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
                // Each queue falls back on its own.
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
