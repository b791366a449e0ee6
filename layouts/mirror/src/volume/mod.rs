//! The life of a mirrored volume on the control thread.
//!
//! ```text
//! start (swap) ───┐
//! attach (named) ─┼─▶ served ──end──▶ detaching ──▶ ended
//! recover ────────┘     │                 │
//!    ▲                  ▼                 ▼
//!    └───────────── the worker dies, and leaves its state file
//! ```
//!
//! Everything that can fail for lack of local memory is made before a donor is told anything
//! lasting. A volume that has begun to detach is never served again, not even after `recover`.

mod detach;
mod setup;
mod status;

use std::cell::Ref;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, OptionFuture, pending};
use swapmeet_allocator::Areas;
use swapmeet_host::memory::base_reserve_bytes;
use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_protocol::{Kind, Price, VolumeId};
use swapmeet_queue::Shape;
use swapmeet_volume::{
    Access, ClaimOptions, ControlEnds, ControllerHandle, DetachPhase, Driver, Flag, Grants, Locked,
    Platform, RestartState, ServeOptions, Status, SwapSlabs, Volume, VolumeError, now,
};

pub use self::setup::buffer_bytes;
pub(crate) use self::setup::{REPAIR_TAGS, new_state_file};
use self::setup::{new_map, new_queues};
use crate::controller::MirrorController;
use crate::health::Health;
use crate::map::Map;

/// A mirrored volume that this process serves. Use it within a Tokio `LocalSet`.
pub struct MirrorVolume {
    driver: Driver<MirrorController>,
    options: ServeOptions,
    /// True if this worker has made the volume's first attach.
    is_new: bool,
}

/// A volume, and the queues for its front end.
type Opened<P> = (MirrorVolume, Vec<<P as Platform>::Queue>);

struct Growth(ControllerHandle<MirrorController>);

impl MirrorVolume {
    /// Starts a swap volume, with every queue connected. If a queue cannot be connected, no donor
    /// keeps any of the volume.
    pub async fn start<P: Platform>(
        mut grants: Grants,
        options: ServeOptions,
        platform: &P,
    ) -> Result<Opened<P>, VolumeError> {
        let map = new_map(grants.record(), &options)?;
        let started = async {
            let (mut queues, ends) = new_queues(grants.record().volume, &map, &options, platform)?;
            let controller = MirrorController::new(
                map,
                grants.record(),
                options.zone.clone(),
                options.queues,
                now(),
            );
            let mut volume = Self::new(grants.access(), controller, ends, options.clone());
            volume.driver.connect(grants.sessions(), &mut queues, platform).await?;
            grants.commit().await?;
            volume.run(&mut queues, platform)?;
            Ok((volume, queues))
        };
        started.await.inspect_err(|_| options.remove_state())
    }

    /// Becomes the writer or the tender of a named volume. If this fails, a volume that was
    /// detached stays so.
    pub async fn attach<P: Platform>(
        mut locked: Locked,
        claim: ClaimOptions,
        options: ServeOptions,
        platform: &P,
    ) -> Result<Opened<P>, VolumeError> {
        let (map, is_new) = (new_map(locked.record(), &options)?, locked.record().is_unused());
        let claimed = async {
            let queues = new_queues(locked.record().volume, &map, &options, platform)?;
            locked.claim(claim, &*map).await.map(|()| queues)
        };
        let (mut queues, ends) = claimed.await.inspect_err(|_| options.remove_state())?;
        let controller = MirrorController::new(
            map.clone(),
            locked.record(),
            options.zone.clone(),
            options.queues,
            now(),
        );
        controller.save_restart_state();
        let mut volume = Self { is_new, ..Self::new(locked.access(), controller, ends, options) };
        match volume.driver.connect(locked.sessions(), &mut queues, platform).await {
            Err(error) if map.slabs().any(|slab| map.is_stranded(&slab.copies())) => {
                volume.driver.drop_connections();
                queues.clear();
                volume.driver.controller().borrow_mut().begin_detach();
                volume.run(&mut queues, platform)?;
                // If this fails too, the state file stays, and the next `attach` here finishes the
                // detach.
                let _ = volume.end().await;
                return Err(error);
            }
            Err(error) => log::warn!("going on with the other copies: {error}"),
            Ok(()) => {}
        }
        volume.run(&mut queues, platform)?;
        Ok((volume, queues))
    }

    /// Takes over from a worker that has died in this boot, if there is one. It waits for no donor.
    pub fn recover<P: Platform>(
        access: Access,
        mut options: ServeOptions,
        platform: &P,
    ) -> Result<Option<Opened<P>>, VolumeError> {
        let left =
            options.state_file.as_deref().map(|path| RestartState::of_boot(path, &access.host()));
        let Some((file, mut state)) = left.transpose()?.flatten() else { return Ok(None) };
        if state.record.kind == Kind::Cache || file.geometry().is_none() {
            return Err(VolumeError::Uncleared(state.record.name));
        }
        options.queues = state.queues;
        // A volume with no queues was attached only for an older `drain` to move it, so it is just
        // detached.
        if state.queues == 0 && state.phase == DetachPhase::NotBegun {
            state.phase = DetachPhase::Begun;
        }
        let map = Arc::new(Map::new(file, state.record.kind, options.queues + 1));
        let (mut queues, ends) = new_queues(state.record.volume, &map, &options, platform)?;
        let controller = MirrorController::take_over(map, state, now());
        let mut volume = Self::new(access, controller, ends, options);
        volume.run(&mut queues, platform)?;
        Ok(Some((volume, queues)))
    }

    /// The volume's driver, through which the simulator inspects the controller.
    pub fn driver(&self) -> &Driver<MirrorController> {
        &self.driver
    }

    fn new(
        access: Access,
        mut controller: MirrorController,
        ends: ControlEnds,
        options: ServeOptions,
    ) -> Self {
        let record = controller.record().clone();
        if record.kind == Kind::Named && record.borrower().is_some() {
            controller.allow_resuming(options.clone(), now());
        }
        Self { driver: Driver::new(access, controller, &record, ends), options, is_new: false }
    }

    /// Starts the controller, and repair on the last of `queues` unless the volume is detaching.
    fn run<P: Platform>(&mut self, queues: &mut Vec<P::Queue>, platform: &P) -> io::Result<()> {
        if let Some(repair) = queues.pop().filter(|_| !self.is_ending()) {
            self.driver.run_in_background("repair", repair, platform)?;
        }
        self.controller().save_restart_state();
        self.driver.start();
        self.driver.spawn(status::log_changes(self.driver.controller().clone()));
        Ok(())
    }

    /// The volume's map, which is replaced whenever the volume resumes.
    fn map(&self) -> Arc<Map> {
        self.controller().map().clone()
    }

    fn controller(&self) -> Ref<'_, MirrorController> {
        self.driver.controller().borrow()
    }
}

impl Volume for MirrorVolume {
    fn id(&self) -> VolumeId {
        self.driver.volume()
    }

    fn kind(&self) -> Kind {
        self.controller().record().kind
    }

    fn shape(&self) -> Shape {
        let block_bytes = PAGE_BYTES.try_into().unwrap_or(u32::MAX);
        Shape {
            size_bytes: self.map().geometry.bytes(),
            block_bytes,
            has_origin: false,
            is_read_only: false,
        }
    }

    fn status(&self) -> Status {
        status::status(&self.driver)
    }

    fn abandon(&self) {
        self.map().flags.abandon();
    }

    fn end(&mut self) -> LocalBoxFuture<'_, Result<(), VolumeError>> {
        self.detach().boxed_local()
    }

    fn is_abandoned(&self) -> bool {
        self.map().flags.is_abandoned()
    }

    fn is_ending(&self) -> bool {
        self.controller().detach().has_begun()
    }

    fn is_waiting(&self) -> bool {
        Health::of(&self.controller(), now()).is_waiting
    }

    fn is_at_rest(&self) -> bool {
        self.controller().is_at_rest(now())
    }

    fn next_change(&self) -> LocalBoxFuture<'static, ()> {
        let mut changes = self.controller().changes();
        Box::pin(async move {
            if OptionFuture::from(changes.as_mut().map(|it| it.changed()))
                .await
                .is_none_or(|it| it.is_err())
            {
                pending::<()>().await;
            }
        })
    }

    fn note_opened(&self) {
        if self.is_new {
            let name = self.controller().record().name.clone();
            log::warn!(
                "{name} is NEW and empty: it has never been attached before. If it should have \
                 data, delete it, and restore a backup with `swapmeet import`"
            );
            self.map().file.set(Flag::New);
        }
        self.map().file.set(Flag::Opened);
    }

    fn has_opened(&self) -> Option<bool> {
        Some(self.map().file.has(Flag::Opened))
    }

    /// The free memory that the kernel must keep in order to swap to this volume. Only half of that
    /// reserve can be had when memory runs out. That half must hold a new worker's buffers. Later,
    /// the packets that were sent to each silent donor take as much.
    fn reserve_bytes(&self) -> Option<u64> {
        let silent_donors = u64::from(self.map().geometry.copies() - 1).max(1);
        Some(base_reserve_bytes() + 2 * silent_donors * buffer_bytes(&self.options))
    }

    fn growth(&self) -> Option<(Areas, Box<dyn SwapSlabs>)> {
        let (base_bytes, geometry) = (self.controller().record().base_bytes, self.map().geometry);
        let areas = Areas::new(base_bytes, geometry.bytes(), geometry.slab_bytes());
        let slabs: Box<dyn SwapSlabs> = Box::new(Growth(self.driver.controller().clone()));
        (areas.ranges().len() > 1).then_some((areas, slabs))
    }
}

impl SwapSlabs for Growth {
    fn occupy(&self, bytes: Range<u64>, bid: Price) -> bool {
        self.0.poll_soon();
        self.0.borrow_mut().planner_mut().occupy(bytes, bid)
    }

    fn vacate(&self, bytes: Range<u64>) {
        self.0.borrow_mut().planner_mut().vacate(bytes);
    }
}
