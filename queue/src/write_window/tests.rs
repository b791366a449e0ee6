//! Tests the window of writes on a model of a network, which has a latency and a bandwidth.

use std::sync::mpsc::{Receiver, Sender, channel};

use swapmeet_protocol::RemoteAddr;
use swapmeet_transport::Buffers;

use super::*;
use crate::api::BUFFER_BYTES;

const WRITE_TAGS: Tag = 31;
const READ_TAG: Tag = WRITE_TAGS;
const STEP: Duration = Duration::from_micros(5);
/// The time that a page takes to send: about that of 10 Gbit/s.
const PAGE_TIME: Duration = Duration::from_micros(3);

/// Delivers transfers in order, and reports each write's local offset, address and length.
struct Network {
    latency: Duration,
    unsent: Vec<Transfer>,
    sent: VecDeque<(Instant, Transfer)>,
    busy_until: Instant,
    written: Sender<(usize, u64, usize)>,
}

impl Connection for Network {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn start(&mut self, transfer: Transfer) {
        self.unsent.push(transfer);
    }

    fn flush(&mut self, now: Instant) -> Result<(), Fault> {
        for transfer in self.unsent.drain(..) {
            let pages = u32::try_from(transfer.local.bytes() / PAGE_BYTES).unwrap();
            self.busy_until = self.busy_until.max(now) + PAGE_TIME * pages;
            self.sent.push_back((self.busy_until + self.latency, transfer));
        }
        Ok(())
    }

    fn poll(&mut self, now: Instant, done: &mut dyn FnMut(Tag)) -> Result<(), Fault> {
        while let Some((_, it)) = self.sent.pop_front_if(|it| it.0 <= now) {
            if it.direction == Direction::Write {
                self.written
                    .send((it.local.start().addr(), it.remote.address, it.local.bytes()))
                    .unwrap();
            }
            drop(it.local);
            done(it.tag);
        }
        Ok(())
    }

    fn halt(self: Box<Self>) -> DeferredDrop {
        None
    }
}

struct Rig {
    connection: Box<dyn Connection>,
    buffers: Buffers,
    faults: PageFaults,
    written: Receiver<(usize, u64, usize)>,
    now: Instant,
}

impl Rig {
    fn new(latency: Duration, is_swap: bool) -> Self {
        let (now, (sender, written)) = (Instant::now(), channel());
        let (unsent, sent, faults) = (Vec::new(), VecDeque::new(), PageFaults::new(now));
        let network = Network { latency, unsent, sent, busy_until: now, written: sender };
        if is_swap {
            faults.note_swap_out();
        }
        let connection =
            WriteWindow { min_pages: 8, tags: 32, faults: faults.clone() }.apply(Box::new(network));
        Self { connection, buffers: Buffers::new(32, BUFFER_BYTES).unwrap(), faults, written, now }
    }

    /// Starts a read of a page on `READ_TAG`, or a whole buffer's write to its own address.
    fn start(&mut self, tag: Tag) {
        let (direction, bytes) = match tag {
            READ_TAG => (Direction::Read, PAGE_BYTES),
            _ => (Direction::Write, BUFFER_BYTES),
        };
        if direction == Direction::Read {
            self.faults.note_read(self.now);
        }
        let remote = RemoteAddr { address: self.buffers.address(tag).addr() as u64, key: 0 };
        let local = self.buffers.lend(tag, 0..bytes);
        self.connection.start(Transfer { tag, direction, local, remote });
    }

    fn step(&mut self) -> Vec<Tag> {
        let mut done = Vec::new();
        self.connection.flush(self.now).unwrap();
        self.now += STEP;
        self.connection.poll(self.now, &mut |tag| done.push(tag)).unwrap();
        done
    }

    /// Keeps every tag busy for 400 ms, in which the window has time to grow. Returns the longest
    /// read, and the share of the bandwidth that the writes got.
    fn load(&mut self) -> (Duration, f64) {
        let (time, mut longest, mut writes) = (Duration::from_millis(400), Duration::ZERO, 0);
        let (end, mut read_at) = (self.now + time, self.now);
        (0..=READ_TAG).rev().for_each(|tag| self.start(tag));
        while self.now < end {
            for tag in self.step() {
                match tag {
                    READ_TAG => {
                        longest = longest.max(self.now - std::mem::replace(&mut read_at, self.now))
                    }
                    _ => writes += 1,
                }
                self.start(tag);
            }
        }
        (longest, (PAGE_TIME * 16 * writes).div_duration_f64(time))
    }
}

#[test]
fn a_fault_waits_little_behind_writes_which_still_keep_the_network_busy() {
    for latency in [10, 100, 500].map(Duration::from_micros) {
        let (unlimited, _) = Rig::new(latency, false).load();
        let (longest, share) = Rig::new(latency, true).load();
        assert!(unlimited > Duration::from_micros(1400), "only swap has a window: {unlimited:?}");
        assert!(longest < latency + 2 * TOLERATED_DELAY, "{longest:?} at {latency:?}");
        assert!(share > 0.75, "the writes got {share} at {latency:?}");
    }
}

#[test]
fn a_write_in_parts_lands_whole_and_is_done_only_with_its_last() {
    let mut rig = Rig::new(Duration::from_micros(10), true);
    [READ_TAG, 0].into_iter().for_each(|tag| rig.start(tag));
    while !rig.step().contains(&0) {}
    let (parts, mut next) = (Vec::from_iter(rig.written.try_iter()), rig.buffers.address(0).addr());
    assert!(parts.len() > 1);
    for (local, remote, bytes) in parts {
        assert_eq!((local, remote, bytes % PAGE_BYTES), (next, next as u64, 0));
        next += bytes;
    }
    assert_eq!(next - rig.buffers.address(0).addr(), rig.buffers.get_mut(0).len());
}

#[test]
fn halting_ends_the_loans_of_the_writes_that_wait() {
    let mut rig = Rig::new(Duration::from_micros(100), true);
    [READ_TAG, 0, 1].into_iter().for_each(|tag| rig.start(tag));
    assert_eq!(rig.step(), []);
    let _deferred_drop = rig.connection.halt();
    assert!((0..2).all(|tag| rig.buffers.get_mut(tag).len() == BUFFER_BYTES));
}
