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

use std::cell::Ref;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use swapmeet_allocator::Areas;
use swapmeet_protocol::{Kind, Price, Record, VolumeId};
use swapmeet_queue::to_bytes;

pub use self::setup::buffer_bytes;
use self::setup::{new_map, new_queues};
use crate::clock::now;
use crate::controller::{DetachPhase, MirrorController, RestartState};
use crate::driver::{ControllerHandle, Driver};
use crate::error::VolumeError;
use crate::health::Health;
use crate::map::Map;
use crate::options::ServeOptions;
use crate::platform::{ControlEnds, Platform};
use crate::pool::{Access, ClaimOptions, Grants, Locked, Pool};
use crate::status::{self, Status};

/// A mirrored volume that this process serves. It needs a `LocalSet`.
pub struct Volume {
    driver: Driver<MirrorController>,
    map: Arc<Map>,
    options: ServeOptions,
}

/// A volume, and the queues for its front end.
type Opened<P> = (Volume, Vec<<P as Platform>::Queue>);

/// Which parts of a swap volume have slabs.
pub struct SwapSlabs(ControllerHandle<MirrorController>);

impl SwapSlabs {
    /// Bids for the slabs in `bytes`. Returns whether donors hold them all, so they may be written.
    pub fn occupy(&self, bytes: Range<u64>, bid: Price) -> bool {
        self.0.poll_soon();
        self.0.borrow_mut().occupy(bytes, bid)
    }

    /// Gives them up, and whatever they hold.
    pub fn vacate(&self, bytes: Range<u64>) {
        self.0.borrow_mut().vacate(bytes);
    }
}

impl Volume {
    /// Starts a swap volume, with every queue connected. If one cannot be, no donor keeps any of it.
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

    /// Becomes the writer of a named volume. If this fails, a volume that was detached stays so.
    pub async fn attach<P: Platform>(
        mut locked: Locked,
        claim: ClaimOptions,
        options: ServeOptions,
        platform: &P,
    ) -> Result<Opened<P>, VolumeError> {
        let map = new_map(locked.record(), &options)?;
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
        let mut volume = Self::new(locked.access(), controller, ends, options);
        match volume.driver.connect(locked.sessions(), &mut queues, platform).await {
            Err(error) if map.slabs().any(|slab| map.is_stranded(&slab.copies())) => {
                volume.driver.drop_connections();
                queues.clear();
                volume.driver.controller().borrow_mut().begin_ending();
                volume.run(&mut queues, platform)?;
                // If this fails too, the state file stays, and the next `attach` here finishes it.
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
        if state.record.kind == Kind::Cache {
            return Err(VolumeError::Uncleared(state.record.name));
        }
        options.queues = state.queues;
        // A volume with no queues was attached only for `drain` to move it, so it is just detached.
        if state.queues == 0 && state.ending == DetachPhase::NotBegun {
            state.ending = DetachPhase::Begun;
        }
        let map = Arc::new(Map::new(file, state.record.kind, options.queues + 1));
        let (mut queues, ends) = new_queues(state.record.volume, &map, &options, platform)?;
        let controller = MirrorController::succeed(map, state, now());
        let mut volume = Self::new(access, controller, ends, options);
        volume.run(&mut queues, platform)?;
        Ok(Some((volume, queues)))
    }

    /// The volume's driver, through which the simulator inspects the controller.
    pub fn driver(&self) -> &Driver<MirrorController> {
        &self.driver
    }

    /// Its id.
    pub fn id(&self) -> VolumeId {
        self.driver.volume()
    }

    /// What it is for.
    pub fn kind(&self) -> Kind {
        self.controller().record().kind
    }

    /// The RAM that the kernel must keep free, of which half can be had when memory runs out.
    pub fn reserve_bytes(&self) -> u64 {
        // A new worker needs its buffers, and later what was sent to silent donors takes as much.
        let silent_donors = u64::from(self.map.geometry.copies() - 1).max(1);
        (22 << 20) + 2 * silent_donors * buffer_bytes(self.options.queues)
    }

    /// How it is doing.
    pub fn status(&self) -> Status {
        Status::of(&self.driver)
    }

    /// Whether some of its I/O waits for donors, even if it has failed in other parts.
    pub fn is_waiting(&self) -> bool {
        Health::of(&self.controller(), now()).is_waiting
    }

    /// Whether it has moved and rebuilt all that it can for now.
    pub fn is_at_rest(&self) -> bool {
        self.controller().is_at_rest(now())
    }

    /// How it is cut into swap areas.
    pub fn areas(&self) -> Areas {
        let (base_bytes, geometry) = (self.controller().record().base_bytes, self.map.geometry);
        Areas::new(base_bytes, geometry.bytes(), geometry.slab_bytes())
    }

    /// The way to add and remove them.
    pub fn swap_slabs(&self) -> SwapSlabs {
        SwapSlabs(self.driver.controller().clone())
    }

    /// How much of it has yet to be searched for pages whose copies may differ.
    pub fn resync_bytes(&self) -> u64 {
        to_bytes(self.map.resync_pages.load(Relaxed))
    }

    /// Whether `pool` shows that this host has lost it, or that its name is now another's.
    pub fn is_superseded_in(&self, pool: &Pool) -> bool {
        let controller = self.controller();
        let Record { name, volume, generation, .. } = controller.record();
        pool.has_superseded(name, *volume, *generation)
    }

    /// Notes that its front end has come into use.
    pub fn note_opened(&self) {
        self.map.file.has_opened().store(1, SeqCst);
    }

    /// Whether this worker or an earlier one has called [`Self::note_opened`].
    pub fn has_opened(&self) -> bool {
        self.map.file.has_opened().load(SeqCst) != 0
    }

    /// Fails all I/O from now on, that which waits too.
    pub fn abandon(&self) {
        self.map.flags.abandon();
    }

    /// Whether all I/O fails, because of that or because the volume is another's now.
    pub fn is_abandoned(&self) -> bool {
        self.map.flags.is_abandoned()
    }

    fn new(
        access: Access,
        controller: MirrorController,
        ends: ControlEnds,
        options: ServeOptions,
    ) -> Self {
        let (map, record) = (controller.map.clone(), controller.record().clone());
        Self { driver: Driver::new(access, controller, &record, ends), map, options }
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

    fn controller(&self) -> Ref<'_, MirrorController> {
        self.driver.controller().borrow()
    }
}
