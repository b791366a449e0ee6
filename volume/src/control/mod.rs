//! A volume's life on the control thread: started or recovered, kept whole, and ended.

mod driver;
mod ending;
mod fallback;
mod options;
mod reconnector;
mod repair;
mod shared;

use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use futures_util::future::join_all;
use swapmeet_allocator::Areas;
use swapmeet_host::{EventFd, harden};
use swapmeet_protocol::{Kind, Price, Record, Session, VolumeId};
use swapmeet_queue::{DonorIndex, Queue, to_bytes};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

pub(crate) use self::driver::{Connections, Driver};
pub use self::options::ServeOptions;
use self::reconnector::Reconnector;
pub(crate) use self::shared::Shared;
use crate::controller::{DetachPhase, MirrorController, RestartState};
use crate::error::VolumeError;
use crate::health::Health;
use crate::map::Map;
use crate::pool::{Access, ClaimOptions, Grants, Locked, Pool};
use crate::status::{self, Status};

/// Slabs on donors, and the tasks that keep them whole. It needs a `LocalSet`.
pub struct Volume {
    shared: Rc<Shared<MirrorController>>,
    map: Arc<Map>,
    options: ServeOptions,
    tasks: JoinSet<()>,
    /// Dropping the first stops the repair thread, which then drops the sender of the second.
    repair: Option<(oneshot::Sender<()>, oneshot::Receiver<()>)>,
}

/// Which parts of a swap volume have slabs.
pub struct SwapSlabs(Rc<Shared<MirrorController>>);

impl SwapSlabs {
    /// Bids for the slabs in `bytes`. Returns whether donors hold them all, so they may be written.
    pub fn occupy(&self, bytes: Range<u64>, bid: Price) -> bool {
        self.0.event_fd.notify();
        self.0.controller.borrow_mut().occupy(bytes, bid)
    }

    /// Gives them up, and whatever they hold.
    pub fn vacate(&self, bytes: Range<u64>) {
        self.0.controller.borrow_mut().vacate(bytes);
    }
}

impl Volume {
    /// Starts a swap volume, with every queue connected. If one cannot be, no donor keeps any of it.
    pub async fn start(
        mut grants: Grants,
        options: ServeOptions,
    ) -> Result<(Self, Vec<Queue>), VolumeError> {
        let map = options.new_map(&grants.record)?;
        let started = async {
            let (mut queues, event_fd) = options.new_queues(&map)?;
            let controller = options.new_controller(map, &grants.record);
            let mut volume =
                Self::new(grants.access.clone(), controller, &options, &queues, event_fd);
            let sessions = grants.sessions.iter_mut().map(Some).collect();
            let (connections, failure) = volume.connect(sessions, &mut queues).await;
            failure.map_or(Ok(()), Err)?;
            grants.commit().await?;
            volume.drive(connections, &mut queues)?;
            Ok((volume, queues))
        };
        started.await.inspect_err(|_| options.remove_state())
    }

    /// Becomes the writer of a named volume. If this fails, a detached one stays so.
    pub async fn attach(
        mut locked: Locked,
        claim: ClaimOptions,
        options: ServeOptions,
    ) -> Result<(Self, Vec<Queue>), VolumeError> {
        let map = options.new_map(locked.record())?;
        let claimed = async {
            let queues = options.new_queues(&map)?;
            locked.claim(swapmeet_host::identity(), claim, &map).await.map(|()| queues)
        };
        let (mut queues, event_fd) = claimed.await.inspect_err(|_| options.remove_state())?;
        let controller = options.new_controller(map.clone(), locked.record());
        controller.save_restart_state();
        let mut volume = Self::new(locked.access(), controller, &options, &queues, event_fd);
        let (connections, failure) = volume.connect(locked.sessions(), &mut queues).await;
        let mut slabs = map.slabs().map(|slab| slab.copies());
        match failure {
            Some(error) if slabs.any(|it| map.is_stranded(&it)) => {
                drop(connections);
                queues.drain(..queues.len() - 1);
                volume.shared.controller.borrow_mut().begin_ending();
                volume.drive(Connections::new(), &mut queues)?;
                // If this fails too, the state file stays, and the next `attach` here finishes it.
                let _ = volume.end().await;
                return Err(error);
            }
            Some(error) => log::warn!("going on with the other copies: {error}"),
            None => {}
        }
        volume.drive(connections, &mut queues)?;
        Ok((volume, queues))
    }

    /// Takes over from a worker that has died in this boot, if one has. It waits for no donor.
    pub async fn recover(
        access: Access,
        mut options: ServeOptions,
    ) -> Result<Option<(Self, Vec<Queue>)>, VolumeError> {
        let left = options.state_file.as_deref().map(RestartState::of_this_boot).transpose()?;
        let Some((file, mut notes)) = left.flatten() else { return Ok(None) };
        if notes.record.kind == Kind::Cache {
            return Err(VolumeError::Uncleared(notes.record.name));
        }
        options.queues = notes.queues;
        // A volume that had no front end was attached only to be moved.
        if notes.queues == 0 && notes.ending == DetachPhase::NotBegun {
            notes.ending = DetachPhase::Begun;
        }
        let map = Arc::new(Map::new(file, notes.record.kind, options.queues + 1));
        let (mut queues, event_fd) = options.new_queues(&map)?;
        let controller = MirrorController::succeed(map, notes, Instant::now());
        let mut volume = Self::new(access, controller, &options, &queues, event_fd);
        volume.drive(Connections::new(), &mut queues)?;
        Ok(Some((volume, queues)))
    }

    /// Its id.
    pub fn id(&self) -> VolumeId {
        self.shared.writer.0
    }

    /// What it is for.
    pub fn kind(&self) -> Kind {
        self.shared.controller.borrow().record().kind
    }

    /// The RAM that the kernel must keep free, of which half can be had when memory runs out.
    pub fn reserve_bytes(&self) -> u64 {
        // A new worker needs its buffers, and later what was sent to silent donors takes as much.
        let silent_donors = u64::from(self.map.geometry.copies() - 1).max(1);
        (22 << 20) + 2 * silent_donors * self.options.buffer_bytes()
    }

    /// How it is doing.
    pub fn status(&self) -> Status {
        Status::of(&self.shared)
    }

    /// Whether some of its I/O waits for donors, even if it has failed in other parts.
    pub fn is_waiting(&self) -> bool {
        Health::of(&self.shared.controller.borrow(), Instant::now()).is_waiting
    }

    /// Whether it has moved and rebuilt all that it can for now.
    pub fn is_at_rest(&self) -> bool {
        self.shared.controller.borrow().is_at_rest(Instant::now())
    }

    /// How it is cut into swap areas.
    pub fn areas(&self) -> Areas {
        let (base_bytes, geometry) =
            (self.shared.controller.borrow().record().base_bytes, self.map.geometry);
        Areas::new(base_bytes, geometry.bytes(), geometry.slab_bytes())
    }

    /// The way to add and remove them.
    pub fn swap_slabs(&self) -> SwapSlabs {
        SwapSlabs(self.shared.clone())
    }

    /// How much of it has yet to be searched for pages whose copies may differ.
    pub fn resync_bytes(&self) -> u64 {
        to_bytes(self.map.resync_pages.load(Relaxed))
    }

    /// Whether `pool` shows that this host has lost it, or that its name is now another's.
    pub fn is_superseded_in(&self, pool: &Pool) -> bool {
        let controller = self.shared.controller.borrow();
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

    /// Nothing runs yet.
    fn new(
        access: Access,
        controller: MirrorController,
        options: &ServeOptions,
        queues: &[Queue],
        event_fd: EventFd,
    ) -> Self {
        let (map, record) = (controller.map.clone(), controller.record().clone());
        let shared = Shared::new(access, controller, &record, event_fd, queues, options);
        Self { shared, map, options: options.clone(), tasks: JoinSet::new(), repair: None }
    }

    /// Connects every queue to each donor that has a session. Returns the first failure too.
    async fn connect(
        &self,
        mut sessions: Vec<Option<&mut Session>>,
        queues: &mut [Queue],
    ) -> (Connections, Option<VolumeError>) {
        let (mut connections, mut failure) = (Connections::new(), None);
        for (number, queue) in (0..).zip(queues) {
            let connect = async |(donor, place): (usize, &mut Option<&mut Session>)| {
                let session = place.take()?;
                let (donor, identity) = (DonorIndex(donor), session.donor.identity.clone());
                let reconnector =
                    Reconnector { shared: self.shared.clone(), donor, identity, queue: number };
                let made = reconnector.connect(session).await;
                *place = made.is_ok().then_some(session);
                Some((
                    donor,
                    made.map_err(|error| VolumeError::Dial(reconnector.identity.name, error)),
                ))
            };
            for (donor, made) in
                join_all(sessions.iter_mut().enumerate().map(connect)).await.into_iter().flatten()
            {
                match made {
                    Ok(installed) => _ = connections.insert((donor, number), installed),
                    Err(error) => _ = failure.get_or_insert(error),
                }
            }
            queue.turn(true, |_, _| {});
        }
        (connections, failure)
    }

    /// Starts the controller, and repair on the last of `queues`.
    fn drive(&mut self, connections: Connections, queues: &mut Vec<Queue>) -> io::Result<()> {
        let queue = queues.pop().expect("repair has a queue");
        if !self.is_ending() {
            let ((stop, stopping), (ended, stopped)) = (oneshot::channel(), oneshot::channel());

            harden::spawn("repair", move || {
                repair::run(queue, stopping);
                drop::<oneshot::Sender<()>>(ended);
            })?;
            self.repair = Some((stop, stopped));
        }
        self.shared.controller.borrow().save_restart_state();
        self.tasks.spawn_local(Driver::new(self.shared.clone(), connections)?.run());
        self.tasks.spawn_local(status::log_changes(self.shared.clone()));
        Ok(())
    }
}
