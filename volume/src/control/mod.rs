//! A volume's life on the control thread: made, kept connected, watched, and released.

mod create;
mod error;
mod keeper;
mod session;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use swapmeet_host::{harden, memory};
use swapmeet_protocol::{DonorInfo, Key, Name, Refusal, Request, VolumeId};
use swapmeet_transport::rdma::Dialer;
use tokio::task::JoinSet;

use self::create::Grants;
pub use self::error::CreateError;
use self::keeper::Keeper;
use self::session::{DonorError, Session};
use crate::map::{CopySet, DonorIndex, Map};
use crate::{DonorStatus, Geometry, Queue, State, Status};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// What to make.
pub struct Spec {
    /// The volume's name in the pool.
    pub name: Name,
    /// Its size and copies.
    pub geometry: Geometry,
    /// How many threads will serve it.
    pub queues: u16,
    /// The donors to use.
    pub join: Vec<SocketAddr>,
    /// The pool's key.
    pub key: Key,
    /// The borrower's zone, which gets none of it.
    pub zone: Name,
}

/// Slabs on donors, and the tasks that keep the queues connected to them.
pub struct Volume {
    shared: Arc<Shared>,
    tasks: JoinSet<()>,
}

struct Shared {
    id: VolumeId,
    key: Key,
    map: Arc<Map>,
    queues: u16,
    /// By [`DonorIndex`].
    donors: Vec<Donor>,
}

struct Donor {
    info: DonorInfo,
    address: SocketAddr,
    /// How many queues have a connection to it.
    connections: AtomicU16,
    is_gone: AtomicBool,
}

impl Spec {
    /// The RAM that the volume's map and buffers take on the borrower.
    pub fn local_bytes(&self) -> u64 {
        Map::bytes_for(self.geometry) + self.buffer_bytes()
    }

    /// The RAM that the kernel must keep free, for a transport in software to make its packets.
    pub fn reserve_bytes(&self) -> u64 {
        (12 << 20) + 2 * self.buffer_bytes()
    }

    fn buffer_bytes(&self) -> u64 {
        u64::from(self.queues) * u64::from(Queue::DEPTH) * Queue::BUFFER_BYTES as u64
    }
}

impl Volume {
    /// Makes a volume, with every slab granted and every queue connected.
    pub async fn create(spec: &Spec) -> Result<(Self, Vec<Queue>), CreateError> {
        let id = VolumeId::random();
        let Grants { mut sessions, locations } = create::gather(spec, id).await?;
        let needed_bytes = spec.local_bytes();
        if memory::available_bytes().is_ok_and(|available| available < needed_bytes) {
            return Err(CreateError::NoLocalMemory(needed_bytes));
        }
        let shared = Arc::new(Shared {
            id,
            key: spec.key.clone(),
            map: Arc::new(Map::new(spec.geometry, locations)),
            queues: spec.queues,
            donors: sessions.iter().map(Donor::new).collect(),
        });
        let mut volume = Self { shared, tasks: JoinSet::new() };
        let queues = volume.connect(&mut sessions).await?;
        for session in &mut sessions {
            if let Err(error) = session.tell(Request::Commit(id)).await {
                volume.release().await;
                return Err(CreateError::Donor(session.donor.name.clone(), error));
            }
        }
        volume.tasks.spawn(volume.shared.clone().log_changes());
        Ok((volume, queues))
    }

    /// How it is doing.
    pub fn status(&self) -> Status {
        self.shared.status()
    }

    /// Fails all I/O from now on, that which waits too.
    pub fn abandon(&self) {
        self.shared.map.abandon();
    }

    /// Gives the slabs back.
    pub async fn release(mut self) {
        self.tasks.shutdown().await;
        let shared = &self.shared;
        let release = async |donor: &Donor| {
            let told =
                async { shared.reopen(donor).await?.tell(Request::Release(shared.id)).await };
            match told.await {
                Ok(()) | Err(DonorError::Refused(Refusal::NoSuchVolume)) => {}
                Err(error) => log::warn!(
                    "donor {} keeps this volume's slabs until it is restarted: {error}",
                    donor.info.name
                ),
            }
        };
        join_all(shared.donors.iter().filter(|it| !it.is_gone.load(Relaxed)).map(release)).await;
    }

    async fn connect(&mut self, sessions: &mut [Session]) -> Result<Vec<Queue>, CreateError> {
        let shared = &self.shared;
        let (halter, broken) =
            crossbeam_channel::bounded(sessions.len() * usize::from(shared.queues));
        harden::spawn("halter", || keeper::halt_all(broken))?;
        let mut queues = Vec::new();
        for number in 0..shared.queues {
            let queue = Queue::new(shared.map.clone(), sessions.len(), halter.clone())?;
            let dialer = Arc::new(Dialer::new(queue.memory()));
            let connect = async |(donor, session): (usize, &mut Session)| {
                let keeper = Keeper {
                    shared: shared.clone(),
                    donor: DonorIndex(donor),
                    queue: number,
                    dialer: dialer.clone(),
                    mailbox: queue.mailbox(),
                };
                match keeper.connect(session).await {
                    Ok(lent) => Ok(keeper.run(lent)),
                    Err(error) => Err(CreateError::Donor(session.donor.name.clone(), error)),
                }
            };
            for keeper in try_join_all(sessions.iter_mut().enumerate().map(connect)).await? {
                self.tasks.spawn(keeper);
            }
            queues.push(queue);
        }
        Ok(queues)
    }
}

impl Shared {
    /// A new session with a donor that the volume uses, or with what it became by restarting.
    async fn reopen(&self, donor: &Donor) -> Result<Session, DonorError> {
        let session = Session::open(donor.address, &self.key).await?;
        if session.donor.name == donor.info.name { Ok(session) } else { Err(DonorError::Replaced) }
    }

    fn status(&self) -> Status {
        let mut donors: Vec<_> = (self.donors.iter())
            .map(|donor| DonorStatus {
                name: donor.info.name.clone(),
                transport: "rdma".to_owned(),
                held_bytes: 0,
                reachable: donor.connections.load(Relaxed) == self.queues,
            })
            .collect();
        for (number, slab) in self.map.slabs.iter().enumerate() {
            for copy in slab.locations(CopySet::ALL) {
                if !self.donors[copy.donor.0].is_gone.load(Relaxed) {
                    donors[copy.donor.0].held_bytes += self.map.geometry.bytes_of(number);
                }
            }
        }
        Status::new(&self.map, donors)
    }

    /// Queues cannot log, so this says what has happened to them.
    async fn log_changes(self: Arc<Self>) {
        let (mut last_state, mut last_errors) = (State::Healthy, 0);
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            let Status { state, reason, checksum_errors, .. } = self.status();
            match reason {
                _ if state == last_state => {}
                Some(reason) => log::warn!("the volume is {state}: {reason}"),
                None => log::info!("the volume is {state} again"),
            }
            if checksum_errors > last_errors {
                log::warn!("{checksum_errors} copies of pages have failed their checksums so far");
            }
            (last_state, last_errors) = (state, checksum_errors);
        }
    }
}

impl Donor {
    fn new(session: &Session) -> Self {
        Self {
            info: session.donor.clone(),
            address: session.address,
            connections: AtomicU16::new(0),
            is_gone: AtomicBool::new(false),
        }
    }
}
