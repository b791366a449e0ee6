//! Carries out the steward's tasks on the control thread, and runs repair on a thread of its own.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::{FutureExt, LocalBoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use rustix::event::{PollFd, PollFlags, Timespec};
use swapmeet_host::heap;
use swapmeet_protocol::{DonorError, DonorInfo, Identity, Refusal, Reply, Request, Session};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;

use super::keeper::{Keeper, Lent};
use super::shared::Shared;
use crate::map::{DonorIndex, Map};
use crate::repair::Repairer;
use crate::steward::Task;
use crate::{Access, Pool, Queue, State, Status, Tag};

pub(super) const REPAIR_TAGS: Tag = 9;
const LOG_INTERVAL: Duration = Duration::from_secs(1);
/// How many of the pool's addresses to remember, for when all others have died.
const SEEDS: usize = 64;

/// By donor and queue.
pub(super) type Connections = BTreeMap<(DonorIndex, u16), Lent>;

pub(super) struct Driver {
    shared: Rc<Shared>,
    /// An eventfd reads like a pipe.
    bell: pipe::Receiver,
    /// The connections that were made before the volume was served.
    first_connections: Connections,
    sessions: BTreeMap<DonorIndex, Box<Session>>,
    /// Dropping one stops that donor's keepers.
    stops: BTreeMap<DonorIndex, watch::Sender<()>>,
    last_survey: Vec<std::net::SocketAddr>,
    work: FuturesUnordered<LocalBoxFuture<'static, Outcome>>,
}

enum Outcome {
    Surveyed(Vec<DonorInfo>),
    Answered(DonorIndex, Option<Box<Session>>, Box<Result<Reply, Option<Refusal>>>),
    Disconnected(DonorIndex),
}

impl Driver {
    pub(super) fn new(shared: Rc<Shared>, first_connections: Connections) -> io::Result<Self> {
        let bell = pipe::Receiver::from_owned_fd_unchecked(shared.bell.0.try_clone()?)?;
        let (sessions, stops, last_survey, work) = Default::default();
        Ok(Self { shared, bell, first_connections, sessions, stops, last_survey, work })
    }

    pub(super) async fn run(mut self) {
        let mut rings = [0; 8];
        loop {
            let (tasks, pause) = self.shared.steward.borrow_mut().poll(Instant::now());
            tasks.into_iter().for_each(|task| self.start(task));
            tokio::select! {
                Some(outcome) = self.work.next() => self.report(outcome),
                _ = self.bell.read(&mut rings) => {}
                () = sleep(pause) => {}
            }
        }
    }

    fn start(&mut self, task: Task) {
        match task {
            Task::Survey => {
                let mut access = self.shared.access_by_donors();
                access.join.extend(&self.last_survey);
                self.work.push(Pool::survey(access).map(Outcome::Surveyed).boxed_local());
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
                let keepers = (0..).take(self.shared.ports.len()).map(|queue| {
                    let keeper = Keeper {
                        shared: self.shared.clone(),
                        donor,
                        identity: identity.clone(),
                        queue,
                    };
                    keeper.run(self.first_connections.remove(&(donor, queue)), stopped.clone())
                });
                let keepers = join_all(keepers.collect::<Vec<_>>());
                self.work.push(keepers.map(move |_| Outcome::Disconnected(donor)).boxed_local());
            }
            Task::Disconnect(donor) => drop(self.stops.remove(&donor)),
            Task::Wake => self.shared.wake_queues(),
        }
    }

    fn report(&mut self, outcome: Outcome) {
        let (mut steward, now) = (self.shared.steward.borrow_mut(), Instant::now());
        match outcome {
            Outcome::Surveyed(donors) => {
                if !donors.is_empty() {
                    self.last_survey =
                        donors.iter().take(SEEDS).map(|it| it.identity.address).collect();
                }
                steward.surveyed(donors, now);
            }
            Outcome::Answered(donor, session, answer) => {
                self.sessions.extend(session.map(|it| (donor, it)));
                steward.answered(donor, *answer, now);
            }
            // Keepers also end with their queues, and must not be started again then.
            Outcome::Disconnected(donor) if self.stops.contains_key(&donor) => {}
            Outcome::Disconnected(donor) => steward.disconnected(donor),
        }
        self.sessions.retain(|&donor, _| steward.donors().any(|it| it.0 == donor));
    }
}

/// Returns the session too, if it is of further use.
async fn ask(
    access: Access,
    session: Option<Box<Session>>,
    identity: Identity,
    request: Request,
) -> (Option<Box<Session>>, Result<Reply, Option<Refusal>>) {
    let asked = async {
        let mut session = match session {
            Some(session) => session,
            None => Box::new(access.reopen(&identity).await?),
        };
        Ok((session.ask(request).await?, session))
    };
    match asked.await {
        Ok((reply, session)) => (Some(session), Ok(reply)),
        Err(DonorError::Refused(refusal)) => (None, Err(Some(refusal))),
        Err(_) => (None, Err(None)),
    }
}

/// The repair thread, until the sender of `stop` is dropped.
pub(super) fn repair(
    mut queue: Queue,
    map: Arc<Map>,
    scrub_period: Duration,
    mut stop: oneshot::Receiver<()>,
) {
    let mut repairer = Repairer::new(map, REPAIR_TAGS, scrub_period, Instant::now());
    heap::watch(|| {
        let mut is_readable = true;
        while stop.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
            let mut sleep =
                repairer.poll(Instant::now(), |tag, command| queue.submit(tag, command));
            let until_turn = queue.turn(is_readable, |tag, result| {
                repairer.handle(tag, result, Instant::now());
                sleep = Duration::ZERO;
            });
            let timeout = Timespec::try_from(sleep.min(until_turn)).unwrap_or_default();
            is_readable =
                rustix::event::poll(&mut [PollFd::new(&queue, PollFlags::IN)], Some(&timeout))
                    != Ok(0);
        }
    });
}

/// Queues cannot log, so this says what has happened to them.
pub(super) async fn log_changes(shared: Rc<Shared>) {
    let (mut last, mut last_errors) = ((State::Healthy, false), 0);
    loop {
        sleep(LOG_INTERVAL).await;
        let Status { state, reason, checksum_errors, .. } = shared.status();
        let is_short = shared.steward.borrow().shortfall_bytes() > 0;
        match reason {
            _ if (state, is_short) == last => {}
            Some(reason) => log::warn!("the volume is {state}: {reason}"),
            None if is_short => log::warn!("a donor wants its memory back, but no other has room"),
            None => log::info!("the volume is {state}"),
        }
        if checksum_errors > last_errors {
            log::warn!("{checksum_errors} copies of pages have failed their checksums so far");
        }
        (last, last_errors) = ((state, is_short), checksum_errors);
    }
}
