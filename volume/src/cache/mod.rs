//! A cache: serves its origin through whatever pool RAM its bids win.
//!
//! Writes go through to the origin, so every cached page is clean, and losing it is only a miss. The
//! index lives and dies with the worker, so a restart begins empty.

mod changes;
mod controller;
mod engine;
mod frames;
mod index;
mod origin;
mod stats;

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use swapmeet_allocator::Tenant;
use swapmeet_host::EventFd;
use swapmeet_protocol::limits::{CACHE_SLAB_BYTES, PAGE_BYTES};
use swapmeet_protocol::{Kind, Layout, Name, Record, Serial, VolumeId};
use swapmeet_queue::{DEPTH, DonorIndex, Halter, Queue, Shape, to_bytes};
use tokio::task::{JoinSet, spawn_blocking};

pub use self::controller::{CacheController, CacheOptions};
pub use self::index::{Entry, Index, Parts, SlabAllocator};
pub use self::origin::{Job, JobQueue, Origin, OriginError, OriginHandle, Work};
use crate::control::{Connections, Driver, ServeOptions, Shared};
use crate::controller::RestartState;
use crate::error::VolumeError;
use crate::pool::Access;
use crate::status::{CacheStatus, State, Status};

/// A cache that is being served. It needs a `LocalSet`.
pub struct Cache {
    shared: Rc<Shared<CacheController>>,
    record: Record,
    origin: Option<Arc<Origin>>,
    options: ServeOptions,
    tasks: JoinSet<()>,
}

impl Cache {
    /// The RAM that its buffers take, beside those of its queue.
    pub const BUFFER_BYTES: u64 = frames::FRAME_IOS as u64 * PAGE_BYTES as u64;

    /// The record of a cache, which lists no donors. Its size is its origin's.
    pub fn record(volume: VolumeId, name: Name, size_bytes: u64) -> Record {
        let (acting_set, donors, slabs, vacant) = Default::default();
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
            acting_set,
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
        cache_options: CacheOptions,
        options: ServeOptions,
    ) -> Result<(Self, Vec<Queue>), VolumeError> {
        let (origin, wakeup) = (origin.map(Arc::new), EventFd::new()?);
        let (origin_handle, jobs) = OriginHandle::channel(DEPTH);
        let buffers = (DEPTH, Shape::UNALIGNED_BUFFER_BYTES);
        let (controller, core) = CacheController::new(
            record.clone(),
            cache_options,
            origin_handle,
            buffers,
            Instant::now(),
        )?;
        let queues = vec![Queue::new(core, Halter::start(Tenant::SEATS)?, wakeup.clone())?];
        if let Some(origin) = &origin {
            origin.serve(jobs, &queues[0].mailbox())?;
        }
        if let Some(path) = &options.state_file {
            if origin.is_none() {
                RestartState::end_cache(path);
            }
            RestartState::leave(path, record.clone())
                .map_err(|it| VolumeError::NoStateFile(path.clone(), it))?;
        }
        let shared = Shared::new(access, controller, &record, wakeup, &queues, &options);
        let mut tasks = JoinSet::new();
        tasks.spawn_local(Driver::new(shared.clone(), Connections::new())?.run());
        Ok((Self { shared, record, origin, options, tasks }, queues))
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
        let controller = self.shared.controller.borrow();
        let (stats, tenant) = (&controller.stats, &controller.tenant);
        let donors = Vec::from_iter(tenant.donors().map(|(seat, donor, slabs)| {
            let is_reachable = stats.links[seat].load(Relaxed);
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
            written_bytes: to_bytes(stats.cached_pages.load(Relaxed)),
            repair_bytes: 0,
            lost_bytes: 0,
            checksum_errors: stats.checksum_errors.load(Relaxed),
            reads,
            writes,
            donors,
            cache: Some(CacheStatus {
                hits: stats.hits.load(Relaxed),
                misses: stats.misses.load(Relaxed),
                bid: tenant.bid().seconds(),
                miss_cost_seconds: controller.miss_cost.as_secs_f64(),
            }),
        }
    }

    /// Whether it has all the slabs that it wants for now.
    pub fn has_enough_slabs(&self) -> bool {
        let controller = self.shared.controller.borrow();
        controller.tenant.donors().any(|it| it.2 > 0) && controller.tenant.bid().seconds() == 0.0
    }

    /// Fails all I/O from now on.
    pub fn abandon(&self) {
        self.shared.controller.borrow().stats.is_abandoned.store(true, Relaxed);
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
        self.options.state_file.iter().for_each(|path| RestartState::end_cache(path));
        self.options.remove_state();
    }
}
