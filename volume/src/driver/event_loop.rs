//! The driver's loop: polls the controller, starts its tasks, and reports their outcomes to it.
//!
//! The loop polls again when a task ends, when an engine has news, when a poll is requested through
//! the [`ControllerHandle`], or when the pause that the controller asked for is over.
//!
//! Every `select!` of the driver is biased, so that a seed of the simulator replays exactly.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{FutureExt, LocalBoxFuture, join_all};
use futures_util::stream::{FuturesUnordered, LocalBoxStream};
use swapmeet_protocol::{DonorInfo, Identity, Record, Reply};
use swapmeet_queue::DonorIndex;
use tokio::sync::watch;
use tokio::time::{sleep, sleep_until};

use super::control_channel::{ControlChannel, ask};
use super::controller::{Controller, RpcResult, Task};
use super::reconnector::{Installed, Reconnector};
use super::shared::{ControllerHandle, Network};
use crate::clock::now;
use crate::error::VolumeError;
use crate::growth_room::GrowthRoom;
use crate::pool::{Access, Pool};

/// How many addresses of other donors to remember, for when those in `--join` have all died.
const SEEDS: usize = 64;
/// After a donor has answered a lease renewal, the next poll waits this long for other donors'
/// answers. Each poll looks at every slab, so one poll for all the answers is cheaper.
const RENEWAL_BATCH: Duration = Duration::from_millis(2);
/// How long the volume's name stays reserved after a [`Task::ReserveName`]. That is long enough for
/// the controller to open a session, and to store a record or time out.
const RESERVATION: Duration = Duration::from_secs(20);

/// Data connections, by donor and queue.
pub(super) type Connections = BTreeMap<(DonorIndex, u16), Installed>;
/// A function to call after each poll, if one has been set.
pub(super) type Observer<C> = Rc<RefCell<Option<Box<dyn FnMut(&C)>>>>;

pub(super) struct EventLoop<C> {
    controller: ControllerHandle<C>,
    network: Rc<Network>,
    /// The connections that were made before the loop started.
    first_connections: Connections,
    /// The control sessions that have no request outstanding.
    sessions: BTreeMap<DonorIndex, Box<ControlChannel>>,
    /// One sender for each donor that the queues are kept connected to. Dropping it stops that
    /// donor's reconnectors.
    stops: BTreeMap<DonorIndex, watch::Sender<()>>,
    /// The addresses of other donors that the volume has heard of, the newest first.
    seeds: VecDeque<SocketAddr>,
    /// The tasks that are under way.
    work: FuturesUnordered<LocalBoxFuture<'static, Outcome>>,
}

/// The result of one of the futures in [`EventLoop::work`].
enum Outcome {
    Surveyed((Vec<DonorInfo>, GrowthRoom)),
    Answered(DonorIndex, Option<Box<ControlChannel>>, Box<RpcResult>),
    Disconnected(DonorIndex),
    /// The name stays reserved for as long as this pool's sessions are open. `None` means that the
    /// name could not be reserved.
    Reserved(Option<Box<Pool>>),
    ReservationEnded,
    LaterClaim(Option<bool>),
    Resumed(Box<Result<Record, VolumeError>>),
}

impl<C: Controller + 'static> EventLoop<C> {
    pub(super) fn new(
        controller: ControllerHandle<C>,
        network: Rc<Network>,
        first_connections: Connections,
    ) -> Self {
        let (sessions, stops, seeds, work) = Default::default();
        Self { controller, network, first_connections, sessions, stops, seeds, work }
    }

    pub(super) async fn run(
        mut self,
        mut news: LocalBoxStream<'static, ()>,
        observer: Observer<C>,
    ) {
        loop {
            let (tasks, pause) = self.controller.borrow_mut().poll(now());
            observer.borrow_mut().iter_mut().for_each(|observe| observe(&self.controller.borrow()));
            tasks.into_iter().for_each(|task| self.start(task));
            self.sessions.retain(|&donor, _| self.controller.borrow().keeps_session(donor));
            self.wait(&mut news, pause).await;
        }
    }

    /// Waits for a reason to poll the controller again, or for `pause` at most.
    async fn wait(&mut self, news: &mut LocalBoxStream<'static, ()>, pause: Duration) {
        let mut deadline = now() + pause;
        loop {
            let outcome = tokio::select! {
                biased;
                Some(outcome) = self.work.next() => outcome,
                Some(()) = news.next() => return,
                () = self.controller.poll_requested() => return,
                () = sleep_until(deadline.into()) => return,
            };
            let is_renewal = matches!(&outcome, Outcome::Answered(.., it) if matches!(**it, Ok(Reply::Donor(_))));
            self.report(outcome);
            if !is_renewal {
                return;
            }
            deadline = deadline.min(now() + RENEWAL_BATCH);
        }
    }

    fn start(&mut self, task: Task) {
        match task {
            Task::Survey => {
                let donors = Pool::survey(self.widest_access(), self.network.needed_version);
                self.work.push(donors.map(Outcome::Surveyed).boxed_local());
            }
            Task::ReserveName(name) => {
                let pool =
                    Pool::reserve_for_writer(self.widest_access(), name, self.network.writer.get());
                self.work
                    .push(pool.map(|pool| Outcome::Reserved(pool.map(Box::new))).boxed_local());
            }
            Task::FindLaterClaim => {
                let found = Pool::find_later_claim(self.widest_access(), self.network.writer.get());
                self.work.push(found.map(Outcome::LaterClaim).boxed_local());
            }
            Task::Resume(own, overlap) => {
                let record = Pool::resume(
                    self.widest_access(),
                    *own,
                    overlap,
                    self.network.own_claim.clone(),
                );
                self.work.push(record.map(|it| Outcome::Resumed(it.into())).boxed_local());
            }
            Task::Restart(generation) => {
                self.network.writer.update(|(volume, _)| (volume, generation));
                self.work.clear();
                self.sessions.clear();
                self.first_connections.clear();
            }
            Task::Ask(donor, identity, request) => {
                let session = self.sessions.remove(&donor).filter(|it| it.is_with(&identity));
                let controller = self.controller.clone();
                let stored_bytes = move || controller.borrow().stored_bytes();
                let asked = ask(self.network.clone(), session, identity, *request, stored_bytes);
                self.work.push(
                    asked
                        .map(move |(session, answer)| {
                            Outcome::Answered(donor, session, answer.into())
                        })
                        .boxed_local(),
                );
            }
            Task::Connect(donor, identity) => {
                let (stop, stopped) = watch::channel(());
                self.stops.insert(donor, stop);
                let reconnectors = (0..).take(self.network.queues.len()).map(|queue| {
                    let reconnector = Reconnector {
                        network: self.network.clone(),
                        donor,
                        identity: identity.clone(),
                        queue,
                    };
                    reconnector.run(self.first_connections.remove(&(donor, queue)), stopped.clone())
                });
                let reconnectors = join_all(reconnectors.collect::<Vec<_>>());
                self.work
                    .push(reconnectors.map(move |_| Outcome::Disconnected(donor)).boxed_local());
            }
            Task::Disconnect(donor) => drop(self.stops.remove(&donor)),
            Task::Wake => self.network.wake_queues(),
        }
    }

    fn report(&mut self, outcome: Outcome) {
        let (handle, now) = (self.controller.clone(), now());
        let mut controller = handle.borrow_mut();
        match outcome {
            Outcome::Surveyed((donors, growth_room)) => {
                controller.growth_room_found(growth_room);
                donors.iter().take(SEEDS).for_each(|donor| self.remember_address(&donor.identity));
                controller.surveyed(donors, now);
            }
            Outcome::Answered(donor, session, answer) => {
                self.sessions.extend(session.map(|it| (donor, it)));
                if let Ok(Reply::Donor(info)) = &*answer {
                    info.adverts.iter().for_each(|advert| self.remember_address(&advert.donor));
                }
                controller.answered(donor, *answer, now);
            }
            Outcome::Reserved(pool) => {
                controller.name_reserved(pool.is_some(), now);
                let release = move |()| {
                    drop(pool);
                    Outcome::ReservationEnded
                };
                self.work.push(sleep(RESERVATION).map(release).boxed_local());
            }
            Outcome::ReservationEnded => {}
            Outcome::LaterClaim(is_found) => controller.later_claim_found(is_found, now),
            Outcome::Resumed(record) => controller.resumed(*record, now),
            // Reconnectors also end when their queues do. The donor is then still in `stops`, and
            // the controller's `disconnected` is not called, because it gave no `Task::Disconnect`.
            Outcome::Disconnected(donor) if self.stops.contains_key(&donor) => {}
            Outcome::Disconnected(donor) => controller.disconnected(donor),
        }
    }

    /// Access to the pool through every donor that the volume has heard of, since those in
    /// `--join` may have died.
    fn widest_access(&self) -> Access {
        let mut access = self.network.access.clone();
        let own = self.controller.borrow().addresses();
        access.join.extend(own.iter().chain(&self.seeds).map(|&it| it.into()));
        access
    }

    /// Remembers the address of `donor` for later surveys of the pool, dropping the oldest if the
    /// list is full.
    fn remember_address(&mut self, donor: &Identity) {
        if !self.seeds.contains(&donor.address) {
            self.seeds.truncate(SEEDS - 1);
            self.seeds.push_front(donor.address);
        }
    }
}
