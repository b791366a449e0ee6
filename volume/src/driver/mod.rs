//! The control driver: runs a layout's [`Controller`], and keeps the volume's queues connected.
//!
//! The daemons and the simulator both run this code, each on its own [`Platform`].
//!
//! ```text
//!            tasks                        control sessions
//! Controller ─────▶ event loop ─────────────────────────────────────▶ donors
//!            ◀─────     │                                               ▲
//!           outcomes    └─▶ a reconnector for each queue and donor ─────┘ tickets
//!                                │ data connections
//!                                ▼
//!                              queues
//! ```
//!
//! A [`Driver`] is made, optionally [connected](Driver::connect), [started](Driver::start), and at
//! last [shut down](Driver::shut_down). It needs a `LocalSet`.

mod control_channel;
mod controller;
mod event_loop;
mod fallback;
mod reconnector;
mod shared;

use std::io;
use std::rc::Rc;

use futures_util::future::join_all;
use futures_util::stream::LocalBoxStream;
use swapmeet_protocol::{DonorError, Identity, Name, Record, Refusal, Request, Session, VolumeId};
use swapmeet_queue::{DonorIndex, Traffic};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

pub use self::controller::{Controller, RpcResult, Task};
use self::event_loop::{Connections, EventLoop, Observer};
use self::reconnector::Reconnector;
pub use self::shared::ControllerHandle;
use self::shared::{Network, TransportInUse};
use crate::error::VolumeError;
use crate::platform::{ControlEnds, Platform};
use crate::pool::Access;
use crate::status::DonorStatus;

/// The control plane of one volume that is being served.
pub struct Driver<C> {
    controller: ControllerHandle<C>,
    network: Rc<Network>,
    observer: Observer<C>,
    /// The engines' wake-ups, until the event loop takes them over.
    news: Option<LocalBoxStream<'static, ()>>,
    /// The connections made by [`Self::connect`], until the event loop takes them over.
    first_connections: Connections,
    tasks: JoinSet<()>,
    /// The channels to the background queue, if one runs. Dropping the sender stops that queue,
    /// which then closes the receiver.
    background: Option<(oneshot::Sender<()>, oneshot::Receiver<()>)>,
}

impl<C: Controller + 'static> Driver<C> {
    /// A driver for the writer that `record` names. Nothing runs yet.
    pub fn new(access: Access, controller: C, record: &Record, queues: ControlEnds) -> Self {
        Self {
            controller: ControllerHandle::new(controller),
            network: Rc::new(Network::new(access, record, queues.handles)),
            observer: Observer::default(),
            news: Some(queues.news),
            first_connections: Connections::new(),
            tasks: JoinSet::new(),
            background: None,
        }
    }

    /// The volume's id.
    pub fn volume(&self) -> VolumeId {
        self.network.writer.get().0
    }

    /// The controller that this driver runs.
    pub fn controller(&self) -> &ControllerHandle<C> {
        &self.controller
    }

    /// Connects each of `queues` to each donor that has a session. `sessions` is in the order of
    /// [`DonorIndex`]. A donor that fails is left out from then on, and the first failure is
    /// returned.
    pub async fn connect<P: Platform>(
        &mut self,
        mut sessions: Vec<Option<&mut Session>>,
        queues: &mut [P::Queue],
        platform: &P,
    ) -> Result<(), VolumeError> {
        let mut outcome = Ok(());
        for (number, queue) in (0..).zip(queues) {
            let connect = async |(donor, place): (usize, &mut Option<&mut Session>)| {
                let session = place.take()?;
                let (donor, identity) = (DonorIndex(donor), session.donor.identity.clone());
                let network = self.network.clone();
                let reconnector = Reconnector { network, donor, identity, queue: number };
                let made = reconnector.connect(session).await;
                *place = made.is_ok().then_some(session);
                Some((donor, made.map_err(|it| VolumeError::Dial(reconnector.identity.name, it))))
            };
            let attempts = join_all(sessions.iter_mut().enumerate().map(connect)).await;
            for (donor, made) in attempts.into_iter().flatten() {
                match made {
                    Ok(installed) => _ = self.first_connections.insert((donor, number), installed),
                    Err(error) => outcome = outcome.and(Err(error)),
                }
            }
            platform.turn(queue);
        }
        outcome
    }

    /// Forgets the connections that [`Self::connect`] made, for a volume that will not be served.
    pub fn drop_connections(&mut self) {
        self.first_connections.clear();
    }

    /// Runs a queue that has no front end, such as that of repair, on a thread called `name`.
    pub fn run_in_background<P: Platform>(
        &mut self,
        name: &str,
        queue: P::Queue,
        platform: &P,
    ) -> io::Result<()> {
        let ((stop, stopping), (ended, stopped)) = (oneshot::channel(), oneshot::channel());
        platform.run_in_background(name, queue, stopping, ended)?;
        self.background = Some((stop, stopped));
        Ok(())
    }

    /// Starts to poll the controller and to carry out its tasks. A second call does nothing.
    pub fn start(&mut self) {
        let Some(news) = self.news.take() else { return };
        let connections = std::mem::take(&mut self.first_connections);
        let event_loop = EventLoop::new(self.controller.clone(), self.network.clone(), connections);
        self.tasks.spawn_local(event_loop.run(news, self.observer.clone()));
    }

    /// Runs `task` on the control thread until the driver is shut down.
    pub fn spawn(&mut self, task: impl Future<Output = ()> + 'static) {
        self.tasks.spawn_local(task);
    }

    /// Calls `observer` after each poll of the controller. The simulator checks invariants there.
    pub fn observe(&self, observer: impl FnMut(&C) + 'static) {
        self.observer.replace(Some(Box::new(observer)));
    }

    /// Stops the background queue, and waits until it has dropped its connections.
    pub async fn stop_background(&mut self) {
        if let Some((stop, stopped)) = self.background.take() {
            drop(stop);
            self.network.wake_queues();
            let _ = stopped.await;
        }
    }

    /// Stops polling the controller, and closes the control sessions.
    pub async fn shut_down(&mut self) {
        self.tasks.shutdown().await;
    }

    /// Tells each of `holders` (see `DonorTable::holders`) to free all that it has of the volume.
    pub async fn release_all(&self, holders: Vec<(Identity, bool)>) {
        let release = async |(donor, is_listed): (Identity, bool)| {
            let told = async {
                self.network
                    .access
                    .reopen(&donor)
                    .await?
                    .tell(Request::Release(self.volume()))
                    .await
            };
            match told.await {
                Err(DonorError::Refused(Refusal::NoSuchVolume)) => {}
                Err(error) if is_listed => {
                    log::warn!("donor {donor} keeps this volume's slabs for their lease: {error}");
                }
                _ => {}
            }
        };
        join_all(holders.into_iter().map(release)).await;
    }

    /// The reads and the writes of all queues together.
    pub fn traffic(&self) -> [Traffic; 2] {
        let queues = &self.network.queues;
        [0, 1].map(|side| Traffic::sum(queues.iter().map(|queue| &queue.counters()[side])))
    }

    /// One donor's part of the volume's status. The driver knows the transport.
    pub fn donor_status(
        &self,
        donor: DonorIndex,
        name: &Name,
        held_bytes: u64,
        reachable: bool,
    ) -> DonorStatus {
        let (transport, why_not_rdma) = match self.network.transport_to(donor) {
            None => ("none", Some("it has not been reached yet".to_owned())),
            Some(TransportInUse::Rdma) => ("rdma", None),
            Some(TransportInUse::Tcp(reason)) => ("tcp", Some(reason.to_string())),
        };
        let (name, transport) = (name.clone(), transport.to_owned());
        DonorStatus { name, transport, why_not_rdma, held_bytes, reachable }
    }
}
