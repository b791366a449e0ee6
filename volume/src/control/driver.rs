//! Carries out a controller's tasks on the control thread.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::{FutureExt, LocalBoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use swapmeet_protocol::{DonorError, DonorInfo, Identity, Refusal, Reply, Request, Session};
use swapmeet_queue::DonorIndex;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{sleep, sleep_until};

use super::reconnector::{Installed, Reconnector};
use super::shared::Shared;
use crate::controller::{Controller, Task};
use crate::pool::{Access, Pool};

/// How many of the pool's addresses to remember, for when all others have died.
const SEEDS: usize = 64;
/// A decision looks at every slab, so the answer to one renewal waits this long for the others.
const GATHERING: Duration = Duration::from_millis(2);

/// How long a reserved name is kept: for a donor to be greeted, and to take a record or time out.
const RESERVATION: Duration = Duration::from_secs(20);

/// By donor and queue.
pub(crate) type Connections = BTreeMap<(DonorIndex, u16), Installed>;

pub(crate) struct Driver<S> {
    shared: Rc<Shared<S>>,
    /// An eventfd reads like a pipe.
    event_fd: pipe::Receiver,
    /// The connections that were made before the volume was served.
    first_connections: Connections,
    sessions: BTreeMap<DonorIndex, Box<Session>>,
    /// Dropping one stops that donor's keepers.
    stops: BTreeMap<DonorIndex, watch::Sender<()>>,
    /// Other members, the newest first.
    seeds: VecDeque<SocketAddr>,
    work: FuturesUnordered<LocalBoxFuture<'static, Outcome>>,
}

enum Outcome {
    Surveyed(Vec<DonorInfo>),
    Answered(DonorIndex, Option<Box<Session>>, Box<Result<Reply, Option<Refusal>>>),
    Disconnected(DonorIndex),
    /// The name stays reserved for as long as the pool is kept.
    Reserved(Option<Box<Pool>>),
}

impl<S: Controller + 'static> Driver<S> {
    pub(crate) fn new(shared: Rc<Shared<S>>, first_connections: Connections) -> io::Result<Self> {
        let event_fd =
            pipe::Receiver::from_owned_fd_unchecked(shared.event_fd.as_fd().try_clone_to_owned()?)?;
        let (sessions, stops, seeds, work) = Default::default();
        Ok(Self { shared, event_fd, first_connections, sessions, stops, seeds, work })
    }

    pub(crate) async fn run(mut self) {
        loop {
            let (tasks, pause) = self.shared.controller.borrow_mut().poll(Instant::now());
            tasks.into_iter().for_each(|task| self.start(task));
            self.sessions.retain(|&donor, _| self.shared.controller.borrow().is_seated(donor));
            self.await_news(pause).await;
        }
    }

    async fn await_news(&mut self, pause: Duration) {
        let (mut rings, mut deadline) = ([0; 8], Instant::now() + pause);
        loop {
            let outcome = tokio::select! {
                Some(outcome) = self.work.next() => outcome,
                _ = self.event_fd.read(&mut rings) => return,
                () = sleep_until(deadline.into()) => return,
            };
            let is_renewal = matches!(&outcome, Outcome::Answered(.., it) if matches!(**it, Ok(Reply::Donor(_))));
            self.report(outcome);
            if !is_renewal {
                return;
            }
            deadline = deadline.min(Instant::now() + GATHERING);
        }
    }

    fn start(&mut self, task: Task) {
        match task {
            Task::Survey => {
                self.work
                    .push(Pool::survey(self.widest_access()).map(Outcome::Surveyed).boxed_local());
            }
            Task::ReserveName(name) => {
                let pool = Pool::reserve_for_writer(self.widest_access(), name, self.shared.writer);
                self.work
                    .push(pool.map(|pool| Outcome::Reserved(pool.map(Box::new))).boxed_local());
            }
            Task::Ask(donor, identity, request) => {
                let session =
                    self.sessions.remove(&donor).filter(|it| it.donor.identity == identity);
                let asked = ask(self.shared.access.clone(), session, identity, *request);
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
                let reconnectors = (0..).take(self.shared.ports.len()).map(|queue| {
                    let reconnector = Reconnector {
                        shared: self.shared.clone(),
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
            Task::Wake => self.shared.wake_queues(),
        }
    }

    fn report(&mut self, outcome: Outcome) {
        let (shared, now) = (self.shared.clone(), Instant::now());
        let mut controller = shared.controller.borrow_mut();
        match outcome {
            Outcome::Surveyed(donors) => {
                donors.iter().take(SEEDS).for_each(|donor| self.hear_of(&donor.identity));
                controller.surveyed(donors, now);
            }
            Outcome::Answered(donor, session, answer) => {
                self.sessions.extend(session.map(|it| (donor, it)));
                if let Ok(Reply::Donor(info)) = &*answer {
                    info.leads.iter().for_each(|lead| self.hear_of(&lead.donor));
                }
                controller.answered(donor, *answer, now);
            }
            Outcome::Reserved(pool) => {
                controller.name_reserved(pool.is_some(), now);
                spawn_local(sleep(RESERVATION).map(|()| drop(pool)));
            }
            // Keepers also end with their queues, and must not be started again then.
            Outcome::Disconnected(donor) if self.stops.contains_key(&donor) => {}
            Outcome::Disconnected(donor) => controller.disconnected(donor),
        }
    }

    /// By every member that this volume has heard of, since those in `--join` may have died.
    fn widest_access(&self) -> Access {
        let mut access = self.shared.access.clone();
        let own = self.shared.controller.borrow().addresses();
        access.join.extend(own.iter().chain(&self.seeds).map(|&it| it.into()));
        access
    }

    fn hear_of(&mut self, donor: &Identity) {
        if !self.seeds.contains(&donor.address) {
            self.seeds.truncate(SEEDS - 1);
            self.seeds.push_front(donor.address);
        }
    }
}

/// Returns the session too, if it is of further use.
async fn ask(
    access: Access,
    session: Option<Box<Session>>,
    identity: Identity,
    request: Request,
) -> (Option<Box<Session>>, Result<Reply, Option<Refusal>>) {
    let refusal =
        |error| if let DonorError::Refused(refusal) = error { Some(refusal) } else { None };
    let mut session = match session {
        Some(session) => session,
        None => match access.reopen(&identity).await {
            Ok(session) => Box::new(session),
            Err(error) => return (None, Err(refusal(error))),
        },
    };
    let answer = session.ask(request).await.map_err(refusal);
    ((answer != Err(None)).then_some(session), answer)
}
