//! A volume's life on the control thread: started or recovered, kept whole, and ended.

mod driver;
mod handover;
mod keeper;
mod shared;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{fs, io};

use futures_util::future::join_all;
use swapmeet_host::{Transport, harden, memory};
use swapmeet_protocol::{DonorError, Kind, Name, Record, Refusal, Request, Session, VolumeId};
use swapmeet_transport::Dialer;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use self::driver::{Driver, REPAIR_TAGS};
use self::keeper::Keeper;
use self::shared::{Port, Shared};
use crate::lines::QueueSpec;
use crate::map::{DonorIndex, Map, StateFile};
use crate::steward::{Ending, Notes, Steward};
use crate::{Access, Geometry, Grants, Pool, Queue, Status, VolumeError};

/// The seats that a volume has beyond twice its first donors.
const SPARE_SEATS: usize = 48;

/// How to serve a volume.
#[derive(Clone, Debug)]
pub struct Serving {
    /// How many threads will.
    pub queues: u16,
    /// How they reach the donors.
    pub transport: Transport,
    /// This host's zone.
    pub zone: Name,
    /// How long I/O may wait for donors, if not for ever.
    pub io_timeout: Option<Duration>,
    /// How long it may take to read and check every copy once.
    pub scrub_period: Duration,
    /// Where to keep what a later worker needs in order to take over.
    pub state_file: Option<PathBuf>,
}

/// Slabs on donors, and the tasks that keep them whole. It needs a `LocalSet`.
pub struct Volume {
    shared: Rc<Shared>,
    serving: Serving,
    tasks: JoinSet<()>,
    /// Dropping the first stops the repair thread, which then drops the sender of the second.
    repair: Option<(oneshot::Sender<()>, oneshot::Receiver<()>)>,
}

impl Serving {
    /// The RAM that the queues' buffers take.
    pub fn buffer_bytes(&self) -> u64 {
        (u64::from(self.queues) * u64::from(Queue::DEPTH) + u64::from(REPAIR_TAGS))
            * Queue::BUFFER_BYTES as u64
    }

    /// A map for `record`'s volume, with no copies and nothing written.
    fn new_map(&self, record: &Record) -> Result<Arc<Map>, VolumeError> {
        let geometry = Geometry::of(record).ok_or(VolumeError::BadRecord(record.name.clone()))?;
        harden::check_growth(Map::bytes_for(geometry))?;
        let needed_bytes = Map::bytes_for(geometry) + self.buffer_bytes();
        if memory::available_bytes().is_ok_and(|available| available < needed_bytes) {
            return Err(VolumeError::NoLocalMemory(needed_bytes));
        }
        let (path, seats) = (self.state_file.as_deref(), 2 * record.donors.len() + SPARE_SEATS);
        let file = StateFile::create(path, geometry, seats).inspect_err(|_| self.remove_state());
        let file = file.map_err(|error| {
            VolumeError::NoStateFile(path.unwrap_or(Path::new("")).into(), error)
        })?;
        Ok(Arc::new(Map::new(file, self.queues + 1)))
    }

    fn remove_state(&self) {
        let _ = self.state_file.as_ref().map(fs::remove_file);
    }
}

impl Volume {
    /// Starts a swap volume, with every queue connected. If this fails, no donor keeps any of it.
    pub async fn start(
        mut grants: Grants,
        serving: Serving,
    ) -> Result<(Self, Vec<Queue>), VolumeError> {
        let map = serving.new_map(&grants.record)?;
        let steward = Steward::new(
            map.clone(),
            &grants.record,
            serving.zone.clone(),
            serving.queues,
            Instant::now(),
        );
        let started = async {
            let (access, sessions) = (grants.access.clone(), grants.sessions.iter_mut().map(Some));
            let (volume, queues, driver) =
                Self::connect(access, map, steward, serving.clone(), sessions.collect()).await?;
            grants.commit().await?;
            Ok((volume.drive(driver), queues))
        };
        started.await.inspect_err(|_| serving.remove_state())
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
        if notes.record.host().is_none_or(|host| host.boot_id != swapmeet_host::identity().boot_id)
        {
            return Ok(None);
        }
        serving.queues = notes.queues;
        // A volume that had no front end was attached only to be moved.
        if notes.queues == 0 && notes.ending == Ending::NotBegun {
            notes.ending = Ending::Begun;
        }
        let map = Arc::new(Map::new(file, serving.queues + 1));
        let steward = Steward::succeed(map.clone(), notes, Instant::now());
        let (volume, queues, driver) =
            Self::connect(access, map, steward, serving, Vec::new()).await?;
        Ok(Some((if volume.is_ending() { volume } else { volume.drive(driver) }, queues)))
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

    /// Notes that its front end has come into use.
    pub fn note_opened(&self) {
        self.shared.map.file.has_opened().store(1, SeqCst);
    }

    /// Whether this worker or an earlier one has called [`Self::note_opened`].
    pub fn has_opened(&self) -> bool {
        self.shared.map.file.has_opened().load(SeqCst) != 0
    }

    /// Whether this worker or an earlier one has called [`Self::end`]. If so, only that is left.
    pub fn is_ending(&self) -> bool {
        *self.shared.steward.borrow().ending() != Ending::NotBegun
    }

    /// Fails all I/O from now on, that which waits too.
    pub fn abandon(&self) {
        self.shared.map.abandon();
    }

    /// Ends a volume whose queues have ended: gives swap's slabs back, or leaves a named volume for
    /// its next writer. After an error, it may be called again.
    pub async fn end(&mut self) -> Result<(), VolumeError> {
        self.tasks.shutdown().await;
        if let Some((stop, stopped)) = self.repair.take() {
            drop(stop);
            self.shared.ports.iter().for_each(|port| port.mailbox.ring());
            let _ = stopped.await;
        }
        self.shared.steward.borrow_mut().begin_ending();
        match self.kind() {
            Kind::Named if self.hand_back().await.is_ok() => {}
            Kind::Named => {
                // The donors that it needs may have been forgotten.
                let donors = Pool::survey(self.shared.access_by_donors()).await;
                self.shared.steward.borrow_mut().surveyed(donors, Instant::now());
                self.hand_back().await?;
            }
            Kind::Swap => self.release().await,
        }
        self.serving.remove_state();
        Ok(())
    }

    async fn release(&self) {
        let release = async |(identity, is_listed)| {
            let told = async {
                self.shared.access.reopen(&identity).await?.tell(Request::Release(self.id())).await
            };
            match told.await {
                Ok(()) | Err(DonorError::Refused(Refusal::NoSuchVolume)) => {}
                Err(error) if is_listed => log::warn!(
                    "donor {identity} keeps this volume's slabs for their lease: {error}"
                ),
                Err(_) => {}
            }
        };
        let donors = Vec::from_iter(
            self.shared.steward.borrow().donors().map(|(_, it, is_listed)| (it.clone(), is_listed)),
        );
        join_all(donors.into_iter().map(release)).await;
    }

    /// Makes the queues. Each donor with a session must connect now, and the others may later.
    async fn connect(
        access: Access,
        map: Arc<Map>,
        steward: Steward,
        serving: Serving,
        mut sessions: Vec<Option<&mut Session>>,
    ) -> Result<(Self, Vec<Queue>, Driver), VolumeError> {
        let mut queues = make_queues(&map, &serving)?;
        let port = |queue: &Queue| Port {
            dialer: Dialer::new(steward.record().volume, queue.memory(), serving.transport),
            mailbox: queue.mailbox(),
        };
        let (ports, why_not_rdma) = (queues.iter().map(port).collect(), RefCell::default());
        let shared = Rc::new(Shared {
            access,
            map: map.clone(),
            steward: steward.into(),
            ports,
            why_not_rdma,
        });

        let mut connections = BTreeMap::new();
        for (number, queue) in (0..).zip(&mut queues) {
            let connect = async |(donor, session): (usize, &mut &mut Session)| {
                let (donor, identity) = (DonorIndex(donor), session.donor.identity.clone());
                let keeper = Keeper { shared: shared.clone(), donor, identity, queue: number };
                let lent = keeper
                    .connect(session)
                    .await
                    .map_err(|it| VolumeError::Dial(keeper.identity.name, it));
                lent.map(|lent| ((donor, number), lent))
            };
            let present = sessions
                .iter_mut()
                .enumerate()
                .filter_map(|(donor, it)| Some((donor, it.as_mut()?)));
            connections.extend(
                join_all(present.map(connect)).await.into_iter().collect::<Result<Vec<_>, _>>()?,
            );
            queue.turn(true, |_, _| {});
        }

        let ((stop, stopping), (ended, stopped)) = (oneshot::channel(), oneshot::channel());
        let (queue, period) = (queues.pop().expect("repair has a queue"), serving.scrub_period);
        harden::spawn("repair", move || {
            driver::repair(queue, map, period, stopping);
            drop::<oneshot::Sender<()>>(ended);
        })?;
        let driver = Driver::new(shared.clone(), connections);
        Ok((
            Self { shared, serving, tasks: JoinSet::new(), repair: Some((stop, stopped)) },
            queues,
            driver,
        ))
    }

    fn drive(mut self, driver: Driver) -> Self {
        self.shared.steward.borrow().take_notes();
        self.tasks.spawn_local(driver.run());
        self.tasks.spawn_local(driver::log_changes(self.shared.clone()));
        self
    }
}

/// Those of the front end, and then that of repair.
fn make_queues(map: &Arc<Map>, serving: &Serving) -> io::Result<Vec<Queue>> {
    let (halter, broken) =
        crossbeam_channel::bounded(map.seats() * usize::from(serving.queues + 1));
    harden::spawn("halter", || keeper::halt_all(broken))?;
    let queue = |number| {
        let (tags, timeout) = if number < serving.queues {
            (Queue::DEPTH, serving.io_timeout)
        } else {
            (REPAIR_TAGS, None)
        };
        Queue::new(
            map.clone(),
            QueueSpec { number, tags, buffer_bytes: Queue::BUFFER_BYTES, timeout },
            halter.clone(),
        )
    };
    (0..=serving.queues).map(queue).collect()
}
