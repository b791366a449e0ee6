//! The cache's controller: passes the queue's measurements to the [`Tenant`], which bids for slabs,
//! and passes the slabs that it gains and loses back to the queue.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::tenant::{Decision, Tenant};
use swapmeet_allocator::Valuation;
use swapmeet_protocol::limits::{CACHE_SLAB_BYTES, MAX_CACHE_SLABS, PAGE_BYTES};
use swapmeet_protocol::{DonorInfo, Record};
use swapmeet_queue::{DonorIndex, QueueCore};
use swapmeet_transport::Tag;
use swapmeet_volume::{Controller, RpcResult, Task};

use crate::changes::{self, Change, ChangeSender};
use crate::engine::CacheEngine;
use crate::frames::Frames;
use crate::index::{Index, SlabAllocator};
use crate::origin::OriginHandle;
use crate::stats::CacheStats;

const SLAB_PAGES: u64 = CACHE_SLAB_BYTES / PAGE_BYTES as u64;
const TICK: Duration = Duration::from_millis(250);
/// How often the cache estimates again what each slab is worth to it.
const APPRAISAL_INTERVAL: Duration = Duration::from_secs(1);
/// The cost of a missed page that is assumed until a read of the origin (the backing file or
/// device) has been timed.
const FIRST_MISS_COST: Duration = Duration::from_micros(100);
/// The weight of the latest second's misses in the moving average of the cost of a miss.
const COST_GAIN: f64 = 0.2;

/// The user's settings for a cache's size and bids.
#[derive(Clone, Copy, Debug)]
pub struct CacheOptions {
    /// The most that the cache may hold. `None` means up to the size of the file or device being
    /// cached.
    pub max_bytes: Option<u64>,
    /// The stall that one missed page causes. `None` means that the cache measures it.
    pub miss_cost: Option<Duration>,
}

/// A cache's controller, which joins its [`Tenant`] to its queue.
pub struct CacheController {
    pub(crate) tenant: Tenant,
    pub(crate) stats: Arc<CacheStats>,
    pub(crate) miss_cost: Duration,
    measures_cost: bool,
    max_slabs: u64,
    slab_allocator: SlabAllocator,
    changes: ChangeSender,
    /// The time of the last [`Self::appraise`], and the counters `misses` and `miss_nanos` at that
    /// time.
    appraised: (Instant, [u64; 2]),
}

impl CacheController {
    /// Makes the cache that `record` describes, and its one queue.
    pub fn new(
        record: Record,
        cache_options: CacheOptions,
        origin: OriginHandle,
        (tags, buffer_bytes): (Tag, usize),
        now: Instant,
    ) -> io::Result<(Self, QueueCore)> {
        let size_bytes = record.size_bytes;
        let max_slabs = cache_options.max_bytes.map_or(u64::MAX, |bytes| bytes / CACHE_SLAB_BYTES);
        let max_slabs =
            max_slabs.min(size_bytes.div_ceil(CACHE_SLAB_BYTES)).min(MAX_CACHE_SLABS.into());
        let stats = Arc::new(CacheStats::new(max_slabs * SLAB_PAGES));
        let (index, slab_allocator) = Index::new(SLAB_PAGES.try_into().unwrap_or(1));
        let (sender, changes) = changes::channel();
        let engine = CacheEngine {
            size_bytes,
            requests: Vec::with_capacity(tags.into()),
            frames: Frames::new(index, stats.clone())?,
            origin,
            changes,
            stats: stats.clone(),
            has_news: false,
        };
        let controller = Self {
            tenant: Tenant::new(record, max_slabs, now),
            stats,
            miss_cost: cache_options.miss_cost.unwrap_or(FIRST_MISS_COST),
            measures_cost: cache_options.miss_cost.is_none(),
            max_slabs,
            slab_allocator,
            changes: sender,
            appraised: (now, [0; 2]),
        };
        Ok((
            controller,
            QueueCore::new(Box::new(engine), Tenant::MAX_DONORS, (tags, buffer_bytes), now)?,
        ))
    }

    /// # Panics
    /// If an invariant of the tenant does not hold.
    pub fn check_invariants(&self) {
        self.tenant.check_invariants();
    }

    /// Updates the cost of a miss, and tells the tenant what each slab is now worth.
    fn appraise(&mut self, now: Instant) {
        let counts = [&self.stats.misses, &self.stats.miss_nanos].map(|it| it.load(Relaxed));
        let (since, earlier) = std::mem::replace(&mut self.appraised, (now, counts));
        let cost = (counts[1] - earlier[1]).checked_div(counts[0] - earlier[0]);
        if let Some(cost) = cost.filter(|_| self.measures_cost).map(Duration::from_nanos) {
            self.miss_cost = self.miss_cost.mul_f64(1.0 - COST_GAIN) + cost.mul_f64(COST_GAIN);
        }
        let curve = self.stats.sampler.lock().pass(now - since);
        self.tenant.appraise(Valuation::new(&curve, self.miss_cost, SLAB_PAGES, self.max_slabs));
    }

    fn carry_out(&mut self, next: Decision) -> Option<Task> {
        let change = match next {
            Decision::Task(task) => return Some(task),
            Decision::Gain(slab, location) => {
                Change::Gain(self.slab_allocator.parts(slab, location))
            }
            Decision::Lose(slab) => Change::Lose(slab),
        };
        self.changes.push(change);
        None
    }
}

impl Controller for CacheController {
    fn poll(&mut self, now: Instant) -> (Vec<Task>, Duration) {
        if now >= self.appraised.0 + APPRAISAL_INTERVAL {
            self.appraise(now);
        }
        self.tenant.filled(self.stats.cached_pages.load(Relaxed) / SLAB_PAGES);
        for (donor, link) in self.stats.links.iter().enumerate() {
            self.tenant.linked(DonorIndex(donor), link.load(Relaxed), now);
        }
        let decisions = self.tenant.poll(now);
        let mut tasks = Vec::from_iter(decisions.into_iter().filter_map(|it| self.carry_out(it)));
        tasks.extend(self.changes.flush().then_some(Task::Wake));
        (tasks, TICK)
    }

    fn surveyed(&mut self, donors: Vec<DonorInfo>, now: Instant) {
        self.tenant.surveyed(&donors, now);
    }

    fn answered(&mut self, donor: DonorIndex, answer: RpcResult, now: Instant) {
        self.tenant.answered(donor, answer, now);
    }

    fn disconnected(&mut self, donor: DonorIndex) {
        self.tenant.disconnected(donor);
    }

    fn stored_bytes(&self) -> u64 {
        self.stats.cached_pages.load(Relaxed) * PAGE_BYTES as u64
    }

    fn keeps_session(&self, donor: DonorIndex) -> bool {
        self.tenant.table().keeps_session(donor)
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        self.tenant.table().addresses()
    }
}
