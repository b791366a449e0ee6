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
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use swapmeet_protocol::limits::{CACHE_SLAB_BYTES, PAGE_BYTES};
use swapmeet_protocol::{Kind, Layout, Name, Record, Serial, VolumeId};
use swapmeet_queue::{DEPTH, DonorIndex, Queue, Shape, to_bytes};
use tokio::task::spawn_blocking;

pub use self::controller::{CacheController, CacheOptions};
pub use self::index::{Entry, Index, Parts, SlabAllocator};
pub use self::origin::{Job, JobQueue, Origin, OriginError, OriginHandle, Work};
use crate::clock::now;
use crate::controller::RestartState;
use crate::driver::Driver;
use crate::error::VolumeError;
use crate::options::ServeOptions;
use crate::platform::{Linux, Platform};
use crate::pool::Access;
use crate::status::{CacheStatus, State, Status};

/// A cache that is being served. It needs a `LocalSet`.
pub struct Cache {
    driver: Driver<CacheController>,
    record: Record,
    origin: Option<Arc<Origin>>,
    options: ServeOptions,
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
        let (handle, jobs) = OriginHandle::channel(DEPTH);
        let (mut cache, queues) =
            Self::new(access, record, handle, cache_options, options, &Linux)?;
        cache.origin = origin.map(Arc::new);
        match &cache.origin {
            Some(origin) => origin.serve(jobs, &queues[0].mailbox())?,
            None => cache.options.state_file.iter().for_each(|path| RestartState::end_cache(path)),
        }
        cache.run()?;
        Ok((cache, queues))
    }

    /// Makes a cache and its one queue, whose jobs go to `origin`. Nothing runs yet.
    pub fn new<P: Platform>(
        access: Access,
        record: Record,
        origin: OriginHandle,
        cache_options: CacheOptions,
        options: ServeOptions,
        platform: &P,
    ) -> io::Result<(Self, Vec<P::Queue>)> {
        let buffers = (DEPTH, Shape::UNALIGNED_BUFFER_BYTES);
        let (controller, core) =
            CacheController::new(record.clone(), cache_options, origin, buffers, now())?;
        let (queues, ends) = platform.make_queues(record.volume, vec![core], &options)?;
        let driver = Driver::new(access, controller, &record, ends);
        Ok((Self { driver, record, origin: None, options }, queues))
    }

    /// Writes the state file, and starts the controller.
    pub fn run(&mut self) -> Result<(), VolumeError> {
        if let Some(path) = &self.options.state_file {
            RestartState::leave(path, self.record.clone())
                .map_err(|it| VolumeError::NoStateFile(path.clone(), it))?;
        }
        self.driver.start();
        Ok(())
    }

    /// The cache's driver, through which the simulator inspects the controller.
    pub fn driver(&self) -> &Driver<CacheController> {
        &self.driver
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
        let controller = self.driver.controller().borrow();
        let (stats, tenant) = (&controller.stats, &controller.tenant);
        let donors = Vec::from_iter(tenant.donors().map(|(seat, donor, slabs)| {
            let is_reachable = stats.links[seat].load(Relaxed);
            self.driver.donor_status(
                DonorIndex(seat),
                &donor.name,
                slabs as u64 * CACHE_SLAB_BYTES,
                is_reachable,
            )
        }));
        let [reads, writes] = self.driver.traffic();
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
        let controller = self.driver.controller().borrow();
        controller.tenant.donors().any(|it| it.2 > 0) && controller.tenant.bid().seconds() == 0.0
    }

    /// Fails all I/O from now on.
    pub fn abandon(&self) {
        self.driver.controller().borrow().stats.is_abandoned.store(true, Relaxed);
    }

    /// Ends a cache whose queue has ended: flushes its origin, and gives its slabs back.
    pub async fn end(&mut self) {
        self.driver.shut_down().await;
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
