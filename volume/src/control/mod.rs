//! A volume's life on the control thread: started or recovered, kept whole, and ended.

mod driver;
mod ending;
mod keeper;
mod serving;
mod shared;

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use futures_util::future::join_all;
use swapmeet_host::harden;
use swapmeet_protocol::{Kind, Record, Session, VolumeId};
use swapmeet_transport::Dialer;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use self::driver::{Connections, Driver};
use self::keeper::Keeper;
pub use self::serving::Serving;
use self::shared::{Port, Shared};
use crate::geometry::to_bytes;
use crate::map::{DonorIndex, Map, StateFile};
use crate::queue::Bell;
use crate::steward::{Ending, Notes, Steward};
use crate::{Access, Grants, Locked, Pool, Queue, Status, Terms, VolumeError};

/// Slabs on donors, and the tasks that keep them whole. It needs a `LocalSet`.
pub struct Volume {
    shared: Rc<Shared>,
    serving: Serving,
    tasks: JoinSet<()>,
    /// Dropping the first stops the repair thread, which then drops the sender of the second.
    repair: Option<(oneshot::Sender<()>, oneshot::Receiver<()>)>,
}

impl Volume {
    /// Starts a swap volume, with every queue connected. If this fails, no donor keeps any of it.
    pub async fn start(
        mut grants: Grants,
        serving: Serving,
    ) -> Result<(Self, Vec<Queue>), VolumeError> {
        let map = serving.new_map(&grants.record)?;
        let started = async {
            let (mut volume, mut queues) =
                Self::anew(grants.access.clone(), map, &grants.record, &serving)?;
            let sessions = grants.sessions.iter_mut().map(Some).collect();
            let connections = volume.connect(sessions, &mut queues).await?;
            grants.commit().await?;
            volume.drive(connections, &mut queues)?;
            Ok((volume, queues))
        };
        started.await.inspect_err(|_| serving.remove_state())
    }

    /// Becomes the writer of a named volume. If this fails, a detached one stays so.
    pub async fn attach(
        mut locked: Locked,
        terms: Terms,
        serving: Serving,
    ) -> Result<(Self, Vec<Queue>), VolumeError> {
        let map = serving.new_map(locked.record())?;
        let claimed = locked.claim(swapmeet_host::identity(), terms, &map).await;
        let made =
            claimed.and_then(|()| Ok(Self::anew(locked.access(), map, locked.record(), &serving)?));
        let (mut volume, mut queues) = made.inspect_err(|_| serving.remove_state())?;
        volume.shared.steward.borrow().take_notes();
        match volume.connect(locked.sessions(), &mut queues).await {
            Ok(connections) => {
                volume.drive(connections, &mut queues)?;
                Ok((volume, queues))
            }
            Err(error) => {
                volume.shared.steward.borrow_mut().begin_ending();
                volume.drive(Connections::new(), &mut queues)?;
                let _ = volume.end().await.inspect_err(|_| serving.remove_state());
                Err(error)
            }
        }
    }

    /// Takes over from a worker that has died in this boot, if one has. It waits for no donor.
    pub async fn recover(
        access: Access,
        mut serving: Serving,
    ) -> Result<Option<(Self, Vec<Queue>)>, VolumeError> {
        let Some(path) = serving.state_file.clone() else { return Ok(None) };
        let unreadable = |error| VolumeError::BadStateFile(path.clone(), error);
        let Some(file) = StateFile::open(&path).map_err(unreadable)? else { return Ok(None) };
        let mut notes =
            Notes::read(&file).ok_or_else(|| unreadable(io::Error::other("it is damaged")))?;
        // On a disk, the file outlasts the boot, but not all that was written to it does.
        let boot_id = notes.record.host.as_ref().map(|host| host.boot_id);
        if boot_id != Some(swapmeet_host::identity().boot_id) {
            return Ok(None);
        }
        serving.queues = notes.queues;
        // A volume that had no front end was attached only to be moved.
        if notes.queues == 0 && notes.ending == Ending::NotBegun {
            notes.ending = Ending::Begun;
        }
        let map = Arc::new(Map::new(file, notes.record.kind, serving.queues + 1));
        let steward = Steward::succeed(map.clone(), notes, Instant::now());
        let (mut volume, mut queues) = Self::new(access, map, steward, serving)?;
        volume.drive(Connections::new(), &mut queues)?;
        Ok(Some((volume, queues)))
    }

    /// Its id.
    pub fn id(&self) -> VolumeId {
        self.shared.writer().0
    }

    /// What it is for.
    pub fn kind(&self) -> Kind {
        self.shared.steward.borrow().record().kind
    }

    /// The RAM that the kernel must keep free, of which half can be had when memory runs out.
    pub fn reserve_bytes(&self) -> u64 {
        // A new worker needs its buffers, and later what was sent to silent donors takes as much.
        let silent_donors = u64::from(self.shared.map.geometry.copies() - 1).max(1);
        (22 << 20) + 2 * silent_donors * self.serving.buffer_bytes()
    }

    /// How it is doing.
    pub fn status(&self) -> Status {
        self.shared.status()
    }

    /// Whether it has moved and rebuilt all that it can for now.
    pub fn is_at_rest(&self) -> bool {
        self.shared.steward.borrow().is_at_rest(Instant::now())
    }

    /// How much of it has yet to be searched for pages whose copies may differ.
    pub fn unsettled_bytes(&self) -> u64 {
        to_bytes(self.shared.map.unswept_pages.load(Relaxed))
    }

    /// Whether `pool` shows that this host has lost it, or that its name is now another's.
    pub fn is_superseded_in(&self, pool: &Pool) -> bool {
        let steward = self.shared.steward.borrow();
        let Record { name, volume, generation, .. } = steward.record();
        pool.has_superseded(name, *volume, *generation)
    }

    /// Notes that its front end has come into use.
    pub fn note_opened(&self) {
        self.shared.map.file.has_opened().store(1, SeqCst);
    }

    /// Whether this worker or an earlier one has called [`Self::note_opened`].
    pub fn has_opened(&self) -> bool {
        self.shared.map.file.has_opened().load(SeqCst) != 0
    }

    /// Fails all I/O from now on, that which waits too.
    pub fn abandon(&self) {
        self.shared.map.abandon();
    }

    /// Whether all I/O fails, because of that or because the volume is another's now.
    pub fn is_abandoned(&self) -> bool {
        self.shared.map.is_abandoned()
    }

    fn anew(
        access: Access,
        map: Arc<Map>,
        record: &Record,
        serving: &Serving,
    ) -> io::Result<(Self, Vec<Queue>)> {
        let (zone, now) = (serving.zone.clone(), Instant::now());
        let steward = Steward::new(map.clone(), record, zone, serving.queues, now);
        Self::new(access, map, steward, serving.clone())
    }

    /// Nothing runs yet. The last of the queues is that of repair.
    fn new(
        access: Access,
        map: Arc<Map>,
        steward: Steward,
        serving: Serving,
    ) -> io::Result<(Self, Vec<Queue>)> {
        let bell = Bell::new()?;
        let queues = serving.new_queues(&map, bell.clone())?;
        let port = |queue: &Queue| Port {
            dialer: Dialer::new(steward.record().volume, queue.memory(), serving.transport),
            mailbox: queue.mailbox(),
        };
        let (ports, why_not_rdma) = (queues.iter().map(port).collect(), RefCell::default());
        let shared =
            Rc::new(Shared { access, map, steward: steward.into(), bell, ports, why_not_rdma });
        Ok((Self { shared, serving, tasks: JoinSet::new(), repair: None }, queues))
    }

    /// Connects every queue to each donor that has a session. The others may come later.
    async fn connect(
        &self,
        mut sessions: Vec<Option<&mut Session>>,
        queues: &mut [Queue],
    ) -> Result<Connections, VolumeError> {
        let mut connections = Connections::new();
        for (number, queue) in (0..).zip(queues) {
            let connect = async |(donor, session): (usize, &mut &mut Session)| {
                let (donor, identity) = (DonorIndex(donor), session.donor.identity.clone());
                let keeper = Keeper { shared: self.shared.clone(), donor, identity, queue: number };
                match keeper.connect(session).await {
                    Ok(lent) => Ok(((donor, number), lent)),
                    Err(error) => Err(VolumeError::Dial(keeper.identity.name, error)),
                }
            };
            let present = sessions
                .iter_mut()
                .enumerate()
                .filter_map(|(donor, it)| Some((donor, it.as_mut()?)));
            let made = join_all(present.map(connect)).await;
            connections.extend(made.into_iter().collect::<Result<Vec<_>, _>>()?);
            queue.turn(true, |_, _| {});
        }
        Ok(connections)
    }

    /// Starts the steward, and repair on the last of `queues`.
    fn drive(&mut self, connections: Connections, queues: &mut Vec<Queue>) -> io::Result<()> {
        let queue = queues.pop().expect("repair has a queue");
        if !self.is_ending() {
            let ((stop, stopping), (ended, stopped)) = (oneshot::channel(), oneshot::channel());
            let (map, period) = (self.shared.map.clone(), self.serving.scrub_period);
            harden::spawn("repair", move || {
                driver::repair(queue, map, period, stopping);
                drop::<oneshot::Sender<()>>(ended);
            })?;
            self.repair = Some((stop, stopped));
        }
        self.shared.steward.borrow().take_notes();
        self.tasks.spawn_local(Driver::new(self.shared.clone(), connections)?.run());
        self.tasks.spawn_local(driver::log_changes(self.shared.clone()));
        Ok(())
    }
}
