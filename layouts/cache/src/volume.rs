//! The life of a cache on the control thread: it starts empty, and ends by flushing its origin, the
//! slow file or device behind it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use swapmeet_protocol::limits::{CACHE_SLAB_BYTES, PAGE_BYTES};
use swapmeet_protocol::{Kind, Layout, Name, Record, Serial, VolumeId};
use swapmeet_queue::{DEPTH, Queue, Shape, to_bytes};
use swapmeet_volume::{
    Access, CacheStatus, Driver, Linux, Platform, RestartState, ServeOptions, State, Status,
    Volume, VolumeError, now,
};
use tokio::task::spawn_blocking;

use crate::controller::{CacheController, CacheOptions};
use crate::origin::{Origin, OriginHandle, Work};

/// A cache that this process serves. Use it within a Tokio `LocalSet`.
pub struct CacheVolume {
    driver: Driver<CacheController>,
    record: Record,
    origin: Option<Arc<Origin>>,
    options: ServeOptions,
}

impl CacheVolume {
    /// The RAM that a cache's buffers take: those of its one queue, and those for transfers with
    /// donors.
    pub const BUFFER_BYTES: u64 = DEPTH as u64 * Shape::UNALIGNED_BUFFER_BYTES as u64
        + crate::frames::FRAME_IOS as u64 * PAGE_BYTES as u64;

    /// The [`Record`] that describes a cache to its donors. `size_bytes` is the size of the file or
    /// device being cached. A cache's record lists no donors.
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

    /// Starts a cache of `origin`, the slow file or device behind it. The cache has no slabs yet,
    /// and this waits for no donor. `origin` is `None` only when a dead worker's cache is taken
    /// over in order to remove its device: all I/O then fails, and the cache is marked as ending.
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
            None => {
                cache.options.state_file.iter().for_each(|path| RestartState::mark_ending(path))
            }
        }
        cache.run()?;
        Ok((cache, queues))
    }

    /// Makes a cache and its one queue, which sends its I/O on the backing file or device to
    /// `origin`. Nothing runs yet.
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
            RestartState::save_record_only(path, self.record.clone())
                .map_err(|it| VolumeError::NoStateFile(path.clone(), it))?;
        }
        self.driver.start();
        Ok(())
    }

    /// The cache's driver, through which the simulator inspects the controller.
    pub fn driver(&self) -> &Driver<CacheController> {
        &self.driver
    }

    /// True if the cache has at least one slab, and bids for no more at present.
    pub fn has_enough_slabs(&self) -> bool {
        let controller = self.driver.controller().borrow();
        controller.tenant.donors().any(|it| it.2 > 0) && controller.tenant.bid().seconds() == 0.0
    }
}

impl Volume for CacheVolume {
    fn id(&self) -> VolumeId {
        self.record.volume
    }

    fn kind(&self) -> Kind {
        Kind::Cache
    }

    fn shape(&self) -> Shape {
        let block_bytes = self.origin.as_ref().map_or(512, |origin| origin.block_bytes);
        let is_read_only = self.origin.as_ref().is_some_and(|origin| origin.is_read_only);
        Shape { size_bytes: self.record.size_bytes, block_bytes, has_origin: true, is_read_only }
    }

    /// The cache's figures. Its state is always healthy, because a cache can lose no data.
    fn status(&self) -> Status {
        let controller = self.driver.controller().borrow();
        let (stats, tenant) = (&controller.stats, &controller.tenant);
        let donors = Vec::from_iter(tenant.donors().map(|(index, donor, slabs)| {
            let is_reachable = stats.links[index.0].load(Relaxed);
            self.driver.donor_status(
                index,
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
            repaired_bytes: 0,
            resync_bytes: 0,
            is_new: false,
            lost_bytes: 0,
            checksum_errors: stats.checksum_errors.load(Relaxed),
            reads,
            writes,
            donors,
            pool_price: None,
            packed: None,
            cache: Some(CacheStatus {
                hits: stats.hits.load(Relaxed),
                misses: stats.misses.load(Relaxed),
                bid: tenant.bid().seconds(),
                miss_cost_seconds: controller.miss_cost.as_secs_f64(),
            }),
        }
    }

    fn abandon(&self) {
        self.driver.controller().borrow().stats.is_abandoned.store(true, Relaxed);
    }

    fn is_abandoned(&self) -> bool {
        self.driver.controller().borrow().stats.is_abandoned.load(Relaxed)
    }

    /// Flushes the origin (the backing file or device). Donors free a cache's slabs when its
    /// control sessions close.
    fn end(&mut self) -> LocalBoxFuture<'_, Result<(), VolumeError>> {
        async {
            self.driver.shut_down().await;
            if let Some(origin) = self.origin.take() {
                let flushed = spawn_blocking(move || origin.carry_out(0, Work::Flush)).await;
                if let Err(error) = flushed.unwrap_or_else(|it| Err(io::Error::other(it))) {
                    log::warn!("the origin could not be flushed: {error}");
                }
            }
            self.options.state_file.iter().for_each(|path| RestartState::mark_ending(path));
            self.options.remove_state();
            Ok(())
        }
        .boxed_local()
    }
}
