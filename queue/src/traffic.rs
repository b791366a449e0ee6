//! Counts a queue's reads and writes, and how long they take. Other threads read the counts.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use swapmeet_transport::Tag;

use crate::api::{Command, Op};
use crate::units::to_bytes;

const BUCKETS: usize = 21;

/// Totals for either the reads or the writes that a worker has served.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    /// How many requests have ended, including those that failed.
    pub requests: u64,
    /// How many requests failed.
    pub errors: u64,
    /// The total size of the pages that the requests covered.
    pub bytes: u64,
    /// The sum of the requests' latencies.
    pub seconds: f64,
    /// A histogram that is not cumulative. Entry `n` counts the requests that took less than bound
    /// `n` of [`Traffic::bounds`], and no less than the bound before it.
    pub latencies: Vec<u64>,
}

/// One queue's running totals for either reads or writes. Only the queue's thread changes them, so
/// it needs no atomic read-modify-write.
#[derive(Default)]
pub struct Counters {
    requests: AtomicU64,
    errors: AtomicU64,
    bytes: AtomicU64,
    nanos: AtomicU64,
    latencies: [AtomicU64; BUCKETS],
}

/// Times one queue's reads and writes. It uses the time of each turn, and reads no clock itself.
pub(crate) struct Stopwatch {
    /// The counters for reads, and then for writes.
    pub(crate) counters: Arc<[Counters; 2]>,
    /// By tag: the latest command, if it is a read or a write.
    requests: [Option<Request>; crate::api::DEPTH as usize],
    /// A bit for each tag on which a read or a write has been submitted since the last turn.
    unstarted: u64,
}

#[derive(Clone, Copy)]
struct Request {
    is_write: bool,
    bytes: u64,
    start: Option<Instant>,
}

impl Traffic {
    /// The upper bounds of the latency histogram's buckets, which double from 4 µs to 4 s.
    pub fn bounds() -> impl Iterator<Item = Duration> {
        (0..BUCKETS).map(|bucket| Duration::from_micros(4 << bucket))
    }

    /// Adds up the counters of several queues.
    pub fn sum<'a>(queues: impl Iterator<Item = &'a Counters> + Clone) -> Self {
        let sum = |counter: &dyn Fn(&Counters) -> &AtomicU64| {
            queues.clone().map(|it| counter(it).load(Relaxed)).sum::<u64>()
        };
        // The buckets are read before `requests`, so that they never add up to more than it.
        Self {
            latencies: (0..BUCKETS).map(|bucket| sum(&|it| &it.latencies[bucket])).collect(),
            requests: sum(&|it| &it.requests),
            errors: sum(&|it| &it.errors),
            bytes: sum(&|it| &it.bytes),
            seconds: sum(&|it| &it.nanos) as f64 / 1e9,
        }
    }
}

impl Stopwatch {
    pub(crate) fn new() -> Self {
        Self { counters: Arc::default(), requests: [None; _], unstarted: 0 }
    }

    pub(crate) fn submit(&mut self, tag: Tag, Command { op, pages }: &Command) {
        let is_write = matches!(op, Op::Write | Op::Patch { .. } | Op::WriteSectors { .. });
        let bytes = to_bytes(pages.end.saturating_sub(pages.start));
        self.requests[usize::from(tag)] =
            (is_write || *op == Op::Read).then_some(Request { is_write, bytes, start: None });
        self.unstarted |= u64::from(is_write || *op == Op::Read) << tag;
    }

    /// Starts timing the reads and writes submitted since the last turn. True if there are any.
    pub(crate) fn start(&mut self, now: Instant) -> bool {
        let has_any = self.unstarted != 0;
        while self.unstarted != 0 {
            let request = &mut self.requests[self.unstarted.trailing_zeros() as usize];
            request.iter_mut().for_each(|request| request.start = Some(now));
            self.unstarted &= self.unstarted - 1;
        }
        has_any
    }

    /// Counts the command that has ended on `tag`, if it was a read or a write. True if it was.
    pub(crate) fn stop(&mut self, tag: Tag, has_failed: bool, now: Instant) -> bool {
        let Some(Request { is_write, bytes, start }) = self.requests[usize::from(tag)] else {
            return false;
        };
        let nanos = u64::try_from((now - start.unwrap_or(now)).as_nanos()).unwrap_or(u64::MAX);
        let counters = &self.counters[usize::from(is_write)];
        let add = |counter: &AtomicU64, more| {
            counter.store(counter.load(Relaxed).wrapping_add(more), Relaxed)
        };
        add(&counters.requests, 1);
        add(&counters.errors, has_failed.into());
        add(&counters.bytes, bytes);
        add(&counters.nanos, nanos);
        let bucket = (nanos / 2000).checked_ilog2().unwrap_or(0) as usize;
        counters.latencies.get(bucket).into_iter().for_each(|bucket| add(bucket, 1));
        true
    }
}
