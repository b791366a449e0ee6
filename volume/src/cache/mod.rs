//! A cache: serves its origin through whatever pool RAM its bids win.
//!
//! Writes go through to the origin, so every cached page is clean, and losing it is only a miss. The
//! index lives and dies with the worker, so a restart begins empty.

mod changes;
mod engine;
mod frames;
mod index;
mod meters;
mod origin;
mod steward;

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use swapmeet_allocator::Tenant;
use swapmeet_host::Bell;
use swapmeet_protocol::limits::{CACHE_SLAB_BYTES, PAGE_BYTES};
use swapmeet_protocol::{Kind, Layout, Name, Record, Serial, VolumeId};
use tokio::task::{JoinSet, spawn_blocking};

pub use self::index::{Entry, Index, Parts, Supplier};
pub use self::origin::{Desk, Job, Origin, OriginError, Work};
pub use self::steward::{Appetite, CacheSteward};
use crate::control::{Connections, Driver, Shared};
use crate::geometry::to_bytes;
use crate::lines::QueueSpec;
use crate::map::DonorIndex;
use crate::queue::Helpers;
use crate::steward::Notes;
use crate::{Access, CacheStatus, Queue, Serving, State, Status, VolumeError};

/// A cache that is being served. It needs a `LocalSet`.
pub struct Cache {
    shared: Rc<Shared<CacheSteward>>,
    record: Record,
    origin: Option<Arc<Origin>>,
    serving: Serving,
    tasks: JoinSet<()>,
}

impl Cache {
    /// The RAM that its buffers take, beside those of its queue.
    pub const BUFFER_BYTES: u64 = frames::SLIPS as u64 * PAGE_BYTES as u64;

    /// The size of each of its queue's buffers. A request may start within a page, and then covers
    /// one page more than its length.
    pub const TAG_BUFFER_BYTES: usize = Queue::BUFFER_BYTES + PAGE_BYTES;

    /// The record of a cache, which lists no donors. Its size is its origin's.
    pub fn record(volume: VolumeId, name: Name, size_bytes: u64) -> Record {
        let (witnesses, donors, slabs, vacant) = Default::default();
        Record {
            volume,
            name,
            kind: Kind::Cache,
            size_bytes,
            base_bytes: size_bytes,
            layout: Layout::Mirrored { slab_bytes: CACHE_SLAB_BYTES, copies: 1 },
            lease: None,
            sequence: Serial::first(1),
            generation: Serial::first(1),
            host: Some(swapmeet_host::identity()),
            zone: swapmeet_host::name(),
            witnesses,
            donors,
            slabs,
            vacant,
        }
    }

    /// Starts it with no slabs, and waits for no donor. Without an origin, all its I/O fails.
    pub fn start(
        access: Access,
        record: Record,
        origin: Option<Origin>,
        appetite: Appetite,
        serving: Serving,
    ) -> Result<(Self, Vec<Queue>), VolumeError> {
        let (origin, bell, helpers) =
            (origin.map(Arc::new), Bell::new()?, Helpers::start(Tenant::SEATS)?);
        let desk = match &origin {
            Some(origin) => origin.serve(Queue::DEPTH, &bell)?,
            None => {
                Desk { jobs: crossbeam_channel::bounded(0).0, outcomes: crossbeam_channel::never() }
            }
        };
        let spec = QueueSpec {
            number: 0,
            tags: Queue::DEPTH,
            buffer_bytes: Self::TAG_BUFFER_BYTES,
            timeout: None,
        };
        let (steward, lines) =
            CacheSteward::new(record.clone(), appetite, desk, spec, Instant::now())?;
        let queues = vec![Queue::new(lines, bell, helpers.clone())?];
        if let Some(path) = &serving.state_file {
            if origin.is_none() {
                Notes::end_cache(path);
            }
            Notes::leave(path, record.clone())
                .map_err(|it| VolumeError::NoStateFile(path.clone(), it))?;
        }
        let shared = Shared::new(access, steward, &record, helpers.steward, &queues, &serving);
        let mut tasks = JoinSet::new();
        tasks.spawn_local(Driver::new(shared.clone(), Connections::new())?.run());
        Ok((Self { shared, record, origin, serving, tasks }, queues))
    }

    /// Its id.
    pub fn id(&self) -> VolumeId {
        self.record.volume
    }

    /// The least that its origin can write.
    pub fn block_bytes(&self) -> u32 {
        self.origin.as_ref().map_or(512, |origin| origin.block_bytes)
    }

    /// How it is doing. It can lose nothing, so it is always healthy.
    pub fn status(&self) -> Status {
        let steward = self.shared.steward.borrow();
        let (meters, tenant) = (&steward.meters, &steward.tenant);
        let donors = Vec::from_iter(tenant.donors().map(|(seat, donor, slabs)| {
            let is_reachable = meters.links[seat].load(Relaxed);
            self.shared.describe(
                DonorIndex(seat),
                donor,
                slabs as u64 * CACHE_SLAB_BYTES,
                is_reachable,
            )
        }));
        let [reads, writes] = self.shared.traffic();
        Status {
            state: State::Healthy,
            reason: None,
            size_bytes: self.record.size_bytes,
            max_bytes: self.record.size_bytes,
            copies: 1,
            held_bytes: donors.iter().map(|donor| donor.held_bytes).sum(),
            written_bytes: to_bytes(meters.cached_pages.load(Relaxed)),
            repair_bytes: 0,
            lost_bytes: 0,
            checksum_errors: meters.checksum_errors.load(Relaxed),
            reads,
            writes,
            donors,
            cache: Some(CacheStatus {
                hits: meters.hits.load(Relaxed),
                misses: meters.misses.load(Relaxed),
                bid: tenant.bid().seconds(),
                miss_cost_seconds: steward.miss_cost.as_secs_f64(),
            }),
        }
    }

    /// Whether it has all the slabs that it wants for now.
    pub fn is_sated(&self) -> bool {
        let steward = self.shared.steward.borrow();
        steward.tenant.donors().any(|it| it.2 > 0) && steward.tenant.bid().seconds() == 0.0
    }

    /// Fails all I/O from now on.
    pub fn abandon(&self) {
        self.shared.steward.borrow().meters.is_abandoned.store(true, Relaxed);
    }

    /// Ends a cache whose queue has ended: flushes its origin, and gives its slabs back.
    pub async fn end(&mut self) {
        self.tasks.shutdown().await;
        if let Some(origin) = self.origin.take() {
            let flushed = spawn_blocking(move || origin.carry_out(0, Work::Flush)).await;
            if let Err(error) = flushed.unwrap_or_else(|it| Err(io::Error::other(it))) {
                log::warn!("the origin could not be flushed: {error}");
            }
        }
        self.serving.state_file.iter().for_each(|path| Notes::end_cache(path));
        self.serving.remove_state();
    }
}
