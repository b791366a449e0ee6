//! A volume's life on the control thread: started, kept connected, watched, and ended.

mod handover;
mod keeper;
mod shared;
mod watch;

use std::rc::Rc;

use futures_util::future::join_all;
use swapmeet_host::{Transport, harden};
use swapmeet_protocol::{DonorError, Kind, Record, Refusal, Request, Session};
use swapmeet_transport::Dialer;
use tokio::task::JoinSet;

use self::keeper::Keeper;
use self::shared::Shared;
use crate::map::DonorIndex;
use crate::{Grants, Queue, Status, VolumeError};

/// How to serve a volume.
#[derive(Clone, Copy, Debug)]
pub struct Serving {
    /// How many threads will.
    pub queues: u16,
    /// How they reach the donors.
    pub transport: Transport,
}

/// Slabs on donors, and the tasks that keep the queues connected to them. It needs a `LocalSet`.
pub struct Volume {
    shared: Rc<Shared>,
    tasks: JoinSet<()>,
    /// What a named volume leaves on its donors, once any of them may have seen it.
    last_record: Option<Record>,
}

impl Serving {
    /// The RAM that the queues' buffers take.
    pub fn buffer_bytes(self) -> u64 {
        u64::from(self.queues) * u64::from(Queue::DEPTH) * Queue::BUFFER_BYTES as u64
    }
}

impl Volume {
    /// Starts a swap volume, with every queue connected. If this fails, no donor keeps any of it.
    pub async fn start(
        mut grants: Grants,
        serving: Serving,
    ) -> Result<(Self, Vec<Queue>), VolumeError> {
        let shared = Shared::new(grants.access.clone(), grants.record.clone(), serving)?;
        let started = Self::connect(shared, grants.sessions.iter_mut().map(Some).collect()).await?;
        grants.commit().await?;
        Ok(started)
    }

    /// What it is for.
    pub fn kind(&self) -> Kind {
        self.shared.record.borrow().kind
    }

    /// The RAM that the kernel must keep free, for a transport in software to make its packets.
    pub fn reserve_bytes(&self) -> u64 {
        // Half of it can be used, and what was sent to silent donors stays in it for a while.
        let silent_donors = u64::from(self.shared.map.geometry.copies() - 1).max(1);
        (12 << 20) + 2 * silent_donors * self.shared.serving.buffer_bytes()
    }

    /// How it is doing.
    pub fn status(&self) -> Status {
        self.shared.status()
    }

    /// Fails all I/O from now on, that which waits too.
    pub fn abandon(&self) {
        self.shared.map.abandon();
    }

    /// Ends a volume whose queues have ended: gives swap's slabs back, or leaves a named volume for
    /// its next writer. After an error, or if it is cancelled, it may be called again.
    pub async fn end(&mut self) -> Result<(), VolumeError> {
        self.tasks.shutdown().await;
        match self.kind() {
            Kind::Named => self.hand_back().await,
            Kind::Swap => {
                self.release().await;
                Ok(())
            }
        }
    }

    async fn release(&self) {
        let shared = &self.shared;
        let release = async |donor| {
            let told =
                async { shared.reopen(donor).await?.tell(Request::Release(shared.id)).await };
            match told.await {
                Ok(()) | Err(DonorError::Refused(Refusal::NoSuchVolume)) => {}
                Err(error) => log::warn!(
                    "donor {} keeps this volume's slabs until they are deleted: {error}",
                    shared.donor(donor).identity.name
                ),
            }
        };
        join_all(shared.living_donors().map(release)).await;
    }

    /// Makes the queues. Each donor with a session must connect now, and the others may later.
    async fn connect(
        shared: Shared,
        mut sessions: Vec<Option<&mut Session>>,
    ) -> Result<(Self, Vec<Queue>), VolumeError> {
        let (shared, mut tasks, mut queues) = (Rc::new(shared), JoinSet::new(), Vec::new());
        let Serving { queues: count, transport } = shared.serving;
        let (halter, broken) = crossbeam_channel::bounded(sessions.len() * usize::from(count));
        harden::spawn("halter", || keeper::halt_all(broken))?;
        for number in 0..count {
            let queue = Queue::new(shared.map.clone(), sessions.len(), halter.clone())?;
            let dialer = Rc::new(Dialer::new(shared.id, queue.memory(), transport));
            let connect = async |(donor, session): (usize, &mut Option<&mut Session>)| {
                let keeper = Keeper {
                    shared: shared.clone(),
                    donor: DonorIndex(donor),
                    queue: number,
                    dialer: dialer.clone(),
                    mailbox: queue.mailbox(),
                };
                let Some(session) = session else { return Ok(keeper.run(None)) };
                match keeper.connect(session).await {
                    Ok(lent) => Ok(keeper.run(Some(lent))),
                    Err(error) => {
                        Err(VolumeError::Dial(session.donor.identity.name.clone(), error))
                    }
                }
            };
            for keeper in join_all(sessions.iter_mut().enumerate().map(connect)).await {
                tasks.spawn_local(keeper?);
            }
            queues.push(queue);
        }
        tasks.spawn_local(watch::log_changes(shared.clone()));
        tasks.spawn_local(watch::record_changes(shared.clone()));
        Ok((Self { shared, tasks, last_record: None }, queues))
    }
}
