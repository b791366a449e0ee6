//! The borrower's end of an RDMA data connection.
//!
//! A WRITE's completion does not show that its bytes have arrived, but the completion of a later
//! READ on the same queue pair does. So every batch ends in a READ, a tiny one if need be. Only a
//! few READs are signalled, and each completion finishes all the work up to it.
//!
//! Each work request passes through `work` from the back to the front:
//!
//! ```text
//! work[..posted]   posted to the device, awaiting a completion; `work[0]` has the id `first_id`
//! work[posted..]   waiting for the next flush, or for room in the queue pair
//! ```
//!
//! Invariants:
//!
//! - The last posted request is a signalled READ, so a completion will cover every posted request.
//! - `posted` never exceeds `depth`.
//! - A transfer, with the loan of its buffer, stays in `work` until a completion covers it or the
//!   queue pair is destroyed.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use swapmeet_protocol::RemoteAddr;
use swapmeet_protocol::limits::PAGE_BYTES;

use super::sys::{MemoryRegion, QueuePair, WorkRequest};
use crate::connection::Watchdog;
use crate::{Connection, DeferredDrop, Direction, Fault, Memory, Tag, Transfer};

/// The READ that ends a batch of WRITEs, and that probes an idle connection. It reads a few bytes,
/// because a READ of zero bytes need not wait for earlier WRITEs.
const FLUSH_READ: Work = Work::Probe { direction: Direction::Read, bytes: 8 };
/// Within a batch, a READ is also signalled if its id is a multiple of this, so that the first
/// results can be used while the last are on their way.
const SIGNAL_EVERY: u64 = 16;
/// How often a new connection of software iWARP sends another READ while its probe is unanswered.
const PROBE_REPEAT: Duration = Duration::from_millis(250);
const DRAIN_POLL: Duration = Duration::from_micros(200);
const DRAIN_DEADLINE: Duration = Duration::from_secs(1);

pub(super) struct RdmaConnection {
    /// The connection's queue pair. This field must come first, so that the queue pair is destroyed
    /// before the transfers in `work` release their buffers, which the device may be using.
    queue_pair: QueuePair,
    /// Unfinished work, oldest first. Ids are consecutive.
    work: VecDeque<Work>,
    first_id: u64,
    /// How many requests at the front of `work` have been posted to the device.
    posted: usize,
    /// How many posted requests the queue pair has room for.
    depth: usize,
    /// One more than the id of the last completion taken, successful or not. The device no longer
    /// touches the memory of requests with lower ids.
    released_until: u64,
    memory: Memory,
    registration: Arc<MemoryRegion>,
    remote_scratch: RemoteAddr,
    watchdog: Watchdog,
}

enum Work {
    Transfer(Transfer),
    /// A transfer between this end's scratch page and the donor's, which carries no data.
    Probe {
        direction: Direction,
        bytes: usize,
    },
}

impl RdmaConnection {
    /// The depth of queue pair that `memory`'s transfers need at worst, if each is followed by a
    /// probe.
    pub(super) fn depth_wanted(memory: &Memory) -> usize {
        2 * memory.tags + 2
    }

    pub(super) fn new(
        queue_pair: QueuePair,
        depth: usize,
        memory: Memory,
        registration: Arc<MemoryRegion>,
        remote_scratch: RemoteAddr,
    ) -> Self {
        Self {
            queue_pair,
            work: VecDeque::with_capacity(Self::depth_wanted(&memory)),
            first_id: 0,
            posted: 0,
            depth,
            released_until: 0,
            memory,
            registration,
            remote_scratch,
            // The device takes half a second to resend a lost packet, and may need several tries.
            watchdog: Watchdog::new(Instant::now(), Watchdog::MAX_DEADLINE),
        }
    }

    /// Tests a new connection by moving a whole page each way. The two ends agree on an MTU without
    /// trying it, so the network may drop full-size packets.
    pub(super) async fn probe(&mut self) -> Result<(), Fault> {
        for direction in [Direction::Write, Direction::Read] {
            self.work.push_back(Work::Probe { direction, bytes: PAGE_BYTES });
        }
        let mut sent_at = Instant::now();
        while !self.work.is_empty() {
            // Software iWARP accepts a connection just before it starts to watch the socket. What
            // arrives in between is read only once more arrives.
            if self.registration.domain.device.limits.is_siw && sent_at.elapsed() >= PROBE_REPEAT {
                self.work.push_back(FLUSH_READ);
                sent_at = Instant::now();
            }
            self.flush(Instant::now())?;
            tokio::time::sleep(Duration::from_millis(1)).await;
            self.poll(Instant::now(), &mut |_| {})?;
        }
        Ok(())
    }

    /// Chooses the next batch, which is as much waiting work as fits, and adds a READ if it would
    /// end in a WRITE. Returns the index in `work` after the batch's end.
    fn close_batch(&mut self) -> usize {
        let end = self.work.len().min(self.depth - 1).max(self.posted);
        if end > self.posted && self.work[end - 1].direction() == Direction::Write {
            self.work.insert(end, FLUSH_READ);
            return end + 1;
        }
        end
    }

    /// Reports every transfer with an id below `id` as done, and releases its buffer.
    fn finish_until(&mut self, id: u64, done: &mut dyn FnMut(Tag)) {
        while self.first_id < id {
            self.first_id += 1;
            self.posted -= 1;
            if let Some(Work::Transfer(Transfer { tag, local, .. })) = self.work.pop_front() {
                drop(local);
                done(tag);
            }
        }
    }

    /// Makes the device fail all posted work, and waits until it has released that work's memory.
    /// Returns false if that takes longer than `DRAIN_DEADLINE`.
    fn drain(&mut self) -> bool {
        if self.queue_pair.move_to_error() {
            return true;
        }
        let deadline = Instant::now() + DRAIN_DEADLINE;
        while self.released_until < self.first_id + self.posted as u64 {
            match self.queue_pair.completions.take() {
                Some((id, _)) => self.released_until = id + 1,
                None if Instant::now() < deadline => thread::sleep(DRAIN_POLL),
                None => return false,
            }
        }
        true
    }
}

impl Connection for RdmaConnection {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.queue_pair.completions.as_fd())
    }

    fn allocates_to_send(&self) -> bool {
        self.registration.domain.device.limits.is_siw
    }

    fn is_idle(&self) -> bool {
        self.work.is_empty()
    }

    fn start(&mut self, transfer: Transfer) {
        self.work.push_back(Work::Transfer(transfer));
    }

    fn flush(&mut self, now: Instant) -> Result<(), Fault> {
        // Post what is queued at once. Holding transfers back to make larger batches is no faster
        // on emulated RDMA.
        let batch = self.posted..self.close_batch();
        if batch.is_empty() {
            return Ok(());
        }
        if self.posted == 0 {
            self.watchdog.begin(now);
        }
        self.posted = batch.end;
        let ids = self.first_id + batch.start as u64..self.first_id + batch.end as u64;
        let signals = Signals::new(&ids, self.work.range(batch.clone()).map(Work::direction));
        let requests = self.work.range(batch).zip(ids).map(|(work, id)| {
            let (local, bytes, remote) = match work {
                Work::Transfer(it) => (it.local.start(), it.local.bytes(), it.remote),
                Work::Probe { bytes, .. } => (self.memory.scratch(), *bytes, self.remote_scratch),
            };
            let (direction, local_key) = (work.direction(), self.registration.local_key());
            let is_signalled = signals.is_for(id, direction);
            WorkRequest { id, direction, local, local_key, bytes, remote, is_signalled }
        });
        // SAFETY: each loan stays in `work` until a completion covers it or the queue pair is gone,
        // and nothing reads the scratch page.
        unsafe { self.queue_pair.post(requests) }
    }

    fn poll_without_syscall(
        &mut self,
        now: Instant,
        done: &mut dyn FnMut(Tag),
    ) -> Result<(), Fault> {
        while let Some((id, outcome)) = self.queue_pair.completions.take() {
            self.released_until = id + 1;
            outcome?;
            self.finish_until(id + 1, done);
            self.watchdog.progress(now);
        }
        Ok(())
    }

    fn poll(&mut self, now: Instant, done: &mut dyn FnMut(Tag)) -> Result<(), Fault> {
        self.queue_pair.completions.rearm();
        self.poll_without_syscall(now, done)?;
        if self.work.is_empty() && self.watchdog.wants_probe(now) {
            self.work.push_back(FLUSH_READ);
        }
        if self.posted > 0 { self.watchdog.check(now) } else { Ok(()) }
    }

    fn halt(mut self: Box<Self>) -> DeferredDrop {
        if self.drain() {
            self.work.clear();
            return Some(self);
        }
        None
    }
}

/// Which work requests of a batch get a completion.
///
/// Only a READ does, since only that proves the arrival of the WRITEs before it. The batch's last
/// READ must. So does the last of the READs that start it, which then do not wait for the WRITEs
/// behind them.
struct Signals {
    end_of_leading_reads: u64,
    end_of_batch: u64,
}

impl Signals {
    fn new(ids: &Range<u64>, directions: impl Iterator<Item = Direction>) -> Self {
        let leading_reads = directions.take_while(|&it| it == Direction::Read).count() as u64;
        Self { end_of_leading_reads: ids.start + leading_reads, end_of_batch: ids.end }
    }

    fn is_for(&self, id: u64, direction: Direction) -> bool {
        let is_an_end = [self.end_of_leading_reads, self.end_of_batch].contains(&(id + 1));
        direction == Direction::Read && (is_an_end || id.is_multiple_of(SIGNAL_EVERY))
    }
}

impl Work {
    fn direction(&self) -> Direction {
        match self {
            Self::Transfer(Transfer { direction, .. }) | Self::Probe { direction, .. } => {
                *direction
            }
        }
    }
}

#[cfg(test)]
#[test]
fn the_reads_that_start_a_batch_are_signalled_before_its_writes() {
    use Direction::{Read, Write};
    let signalled = |first: u64, batch: &[Direction]| {
        let signals = Signals::new(&(first..first + batch.len() as u64), batch.iter().copied());
        Vec::from_iter((first..).zip(batch).map(|(id, &it)| u8::from(signals.is_for(id, it))))
    };
    assert_eq!(signalled(1, &[Read, Read, Write, Read, Read]), [0, 1, 0, 0, 1]);
    assert_eq!(signalled(1, &[Write, Read, Write, Read]), [0, 0, 0, 1]);
    assert_eq!(signalled(SIGNAL_EVERY, &[Read, Read, Read]), [1, 0, 1]);
    assert_eq!(signalled(SIGNAL_EVERY, &[Write, Read]), [0, 1]);
}
