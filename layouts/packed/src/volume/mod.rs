//! The life of a packed volume on the control thread.
//!
//! ```text
//! grant ──▶ start ──▶ served ──end──▶ ended
//!                      │  ▲
//!      the worker dies ▼  │ recover
//!               its state file is left
//! ```
//!
//! Everything that can fail for lack of local memory is made before a donor is told anything
//! lasting. A volume that has begun to end is never served again, not even after `recover`.

mod setup;
mod status;

use std::cell::Ref;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use swapmeet_allocator::Areas;
use swapmeet_host::memory::base_reserve_bytes;
use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_protocol::{Kind, Price, Version, VolumeId};
use swapmeet_queue::{Shape, to_bytes};
use swapmeet_volume::{
    Access, ControllerHandle, Driver, Flag, Grants, NewVolume, Platform, Pool, RestartState,
    ServeOptions, Status, SwapSlabs, Volume, VolumeError, now,
};

pub use self::setup::{bare_queues, buffer_bytes};
use self::setup::{buffer_bytes_for, first_groups, log_bytes, new_queues, new_store, random_key};
use self::status::Health;
use crate::controller::PackedController;
use crate::spec::PackedSpec;
use crate::state::Entry;
use crate::store::Store;

/// A packed volume that this process serves. Use it within a Tokio `LocalSet`.
pub struct PackedVolume {
    driver: Driver<PackedController>,
    store: Arc<Store>,
    options: ServeOptions,
}

/// A volume, and the queues for its front end.
type Opened<P> = (PackedVolume, Vec<<P as Platform>::Queue>);

struct SwapRoom {
    controller: ControllerHandle<PackedController>,
    store: Arc<Store>,
}

impl PackedVolume {
    /// Gets the slabs that back a new volume's `--size`. Dropping the future or its result leaves
    /// nothing on the donors.
    pub async fn grant(
        pool: Pool,
        new: &NewVolume,
        spec: &PackedSpec,
    ) -> Result<Grants, VolumeError> {
        pool.grant_placed(new, Version(3), |donors| first_groups(spec, new, donors)).await
    }

    /// Starts the volume on the slabs from [`Self::grant`], with every queue connected. If a queue
    /// cannot be connected, no donor keeps any of the volume.
    pub async fn start<P: Platform>(
        grants: Grants,
        spec: PackedSpec,
        options: ServeOptions,
        platform: &P,
    ) -> Result<Opened<P>, VolumeError> {
        Self::start_with_key(grants, spec, random_key()?, options, platform).await
    }

    /// Like [`Self::start`], with a `key` that is not random, so that the simulator can replay a
    /// run. Two volumes with one key use the same nonces, which breaks P4.
    pub async fn start_with_key<P: Platform>(
        mut grants: Grants,
        spec: PackedSpec,
        key: [u8; 32],
        options: ServeOptions,
        platform: &P,
    ) -> Result<Opened<P>, VolumeError> {
        let started = async {
            let store = new_store(grants.record(), spec, key, &options)?;
            let state = RestartState::first(grants.record(), options.zone.clone(), options.queues);
            let (mut volume, mut queues) =
                Self::new(grants.access(), store, state, options.clone(), platform)?;
            volume.driver.connect(grants.sessions(), &mut queues, platform).await?;
            grants.commit().await?;
            volume.run(&mut queues, platform)?;
            Ok((volume, queues))
        };
        started.await.inspect_err(|_| options.remove_state())
    }

    /// Takes over from a worker that has died in this boot, if there is one. It waits for no donor.
    pub fn recover<P: Platform>(
        access: Access,
        mut options: ServeOptions,
        platform: &P,
    ) -> Result<Option<Opened<P>>, VolumeError> {
        let Some(path) = options.state_file.clone() else { return Ok(None) };
        let Some((file, mut state)) = RestartState::of_boot(&path, &access.host())? else {
            return Ok(None);
        };
        let damaged = || {
            VolumeError::BadStateFile(
                path,
                io::Error::other("it is damaged, or of a later release"),
            )
        };
        let store = Arc::new(Store::new(file, state.queues).ok_or_else(damaged)?);
        // A higher generation makes the donors fence every WRITE that the dead worker sent.
        (options.queues, state.record.generation) = (state.queues, state.record.generation.next());
        let (mut volume, mut queues) = Self::new(access, store, state, options, platform)?;
        volume.run(&mut queues, platform)?;
        Ok(Some((volume, queues)))
    }

    /// The volume's driver, through which the simulator inspects the controller.
    pub fn driver(&self) -> &Driver<PackedController> {
        &self.driver
    }

    fn new<P: Platform>(
        access: Access,
        store: Arc<Store>,
        state: RestartState,
        options: ServeOptions,
        platform: &P,
    ) -> io::Result<Opened<P>> {
        let record = state.record.clone();
        let (queues, ends) = new_queues(record.volume, &store, &options, platform)?;
        let controller = PackedController::new(store.clone(), state, now());
        Ok((
            Self { driver: Driver::new(access, controller, &record, ends), store, options },
            queues,
        ))
    }

    /// Starts the controller, and the last of `queues` in the background unless the volume is
    /// ending.
    fn run<P: Platform>(&mut self, queues: &mut Vec<P::Queue>, platform: &P) -> io::Result<()> {
        if let Some(background) = queues.pop().filter(|_| !self.is_ending()) {
            self.driver.run_in_background("stripes", background, platform)?;
        }
        self.controller().save_restart_state();
        self.driver.start();
        self.driver.spawn(status::log_changes(self.driver.controller().clone()));
        Ok(())
    }

    fn controller(&self) -> Ref<'_, PackedController> {
        self.driver.controller().borrow()
    }
}

impl Volume for PackedVolume {
    fn id(&self) -> VolumeId {
        self.driver.volume()
    }

    fn kind(&self) -> Kind {
        self.controller().record().kind
    }

    fn shape(&self) -> Shape {
        let block_bytes = PAGE_BYTES.try_into().unwrap_or(u32::MAX);
        Shape {
            size_bytes: to_bytes(self.store.spec.pages),
            block_bytes,
            has_origin: false,
            is_read_only: false,
        }
    }

    fn status(&self) -> Status {
        status::status(&self.driver)
    }

    fn abandon(&self) {
        self.store.abandon();
    }

    fn end(&mut self) -> LocalBoxFuture<'_, Result<(), VolumeError>> {
        async {
            self.driver.stop_background().await;
            self.driver.controller().borrow_mut().begin_ending();
            self.driver.shut_down().await;
            let holders = self.controller().donors().holders();
            self.driver.release_all(holders).await;
            self.options.remove_state();
            Ok(())
        }
        .boxed_local()
    }

    fn is_abandoned(&self) -> bool {
        self.store.is_abandoned()
    }

    fn is_ending(&self) -> bool {
        self.controller().is_ending()
    }

    fn is_waiting(&self) -> bool {
        Health::of(&self.controller()).is_waiting
    }

    fn is_at_rest(&self) -> bool {
        self.controller().is_at_rest()
    }

    fn note_opened(&self) {
        self.store.file.set(Flag::Opened);
    }

    fn has_opened(&self) -> Option<bool> {
        Some(self.store.file.has(Flag::Opened))
    }

    /// The free memory that the kernel must keep in order to swap to this volume. Only half of that
    /// reserve can be had when memory runs out, and that half must hold a new worker.
    fn reserve_bytes(&self) -> Option<u64> {
        let spec = &self.store.spec;
        Some(base_reserve_bytes() + 2 * (buffer_bytes_for(spec, &self.options) + log_bytes(spec)))
    }

    fn growth(&self) -> Option<(Areas, Box<dyn SwapSlabs>)> {
        let PackedSpec { base_pages, pages, .. } = self.store.spec;
        let room =
            SwapRoom { controller: self.driver.controller().clone(), store: self.store.clone() };
        Some((Areas::packed(to_bytes(base_pages), to_bytes(pages)), Box::new(room)))
    }
}

impl SwapRoom {
    fn pages(&self, bytes: &Range<u64>) -> Range<u64> {
        bytes.start / PAGE_BYTES as u64..(bytes.end / PAGE_BYTES as u64).min(self.store.spec.pages)
    }
}

impl SwapSlabs for SwapRoom {
    fn expect_areas(&self) {
        self.controller.borrow_mut().expect_areas();
    }

    fn occupy(&self, bytes: Range<u64>, bid: Price) -> bool {
        self.controller.poll_soon();
        self.controller.borrow_mut().occupy(bytes, bid)
    }

    fn vacate(&self, bytes: Range<u64>) {
        self.store.discard(self.pages(&bytes));
        self.controller.borrow_mut().vacate(bytes);
    }

    fn stored_bytes(&self, bytes: Range<u64>) -> Option<u64> {
        let written =
            self.pages(&bytes).filter(|&page| self.store.state.entry(page) != Entry::Unwritten);
        Some(to_bytes(written.count() as u64))
    }

    fn refused_writes(&self) -> u64 {
        self.store.refused_writes.load(Relaxed)
    }
}
