//! The simulated [`Platform`]: queues that take a turn when the scenario says so, and no threads.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::ready;
use std::io;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::task::Waker;
use std::time::Instant;

use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use swapmeet_protocol::{Identity, Request, Route, Serial, Session, Token, VolumeId};
use swapmeet_queue::{
    Broken, Counters, DonorIndex, IoError, Notice, PageFaults, QueueCore, ReturnChannel,
    WriteWindow,
};
use swapmeet_transport::{Connection, DeferredDrop, DialError, Dialed, Fault, Hangup, Tag};
use swapmeet_volume::{ControlEnds, Dialing, Platform, QueueHandle, ServeOptions, now};
use tokio::sync::{mpsc, oneshot};

use swapmeet_protocol::Ticket;

/// More tags than any queue of a mirrored volume has.
const MAX_TAGS: usize = 64;

/// The platform of one simulated worker. Clones share the worker's background queue.
#[derive(Clone)]
pub(super) struct SimPlatform {
    host: usize,
    dials: Dials,
    background: Rc<RefCell<Option<Background>>>,
    /// Called with the writer's volume and generation before each attempt to connect.
    on_dial: Rc<dyn Fn(VolumeId, Serial)>,
}

/// Pending attempts to make data connections. The `World` decides which succeed. Clones share them.
#[derive(Clone, Default)]
pub(super) struct Dials {
    pub(super) attempts: Rc<RefCell<Vec<Dial>>>,
    /// The number of a queue that cannot make connections. That queue asks for no ticket either, so
    /// its old connections stay unfenced while the other queues go on.
    pub(super) stranded_queue: Rc<Cell<Option<u16>>>,
    /// If set, each new connection has a window of writes, which applies while these are expected.
    pub(super) page_faults: Option<PageFaults>,
}

/// An attempt to redeem a ticket. Dropping it makes the attempt fail.
pub(super) struct Dial {
    pub(super) host: usize,
    pub(super) queue: u16,
    pub(super) donor: Identity,
    pub(super) volume: VolumeId,
    pub(super) token: Token,
    pub(super) outcome: oneshot::Sender<Box<dyn Connection>>,
}

/// The real core of a queue, and what its thread and the halter would keep beside it.
pub(super) struct SimQueue {
    pub(super) core: QueueCore,
    notices: Rc<RefCell<VecDeque<Notice>>>,
    /// An entry for each donor that has a connection.
    reconnectors: BTreeMap<DonorIndex, ReturnChannel>,
    halting: Vec<(Broken, ReturnChannel)>,
    news: mpsc::UnboundedSender<()>,
}

struct Background {
    queue: SimQueue,
    stop: oneshot::Receiver<()>,
    _stopped: oneshot::Sender<()>,
}

struct Handle {
    platform: SimPlatform,
    queue: u16,
    notices: Weak<RefCell<VecDeque<Notice>>>,
    counters: [Counters; 2],
}

impl SimPlatform {
    pub(super) fn new(
        host: usize,
        dials: Dials,
        on_dial: impl Fn(VolumeId, Serial) + 'static,
    ) -> Self {
        Self { host, dials, background: Rc::default(), on_dial: Rc::new(on_dial) }
    }

    /// Calls `turn` with the background queue, unless there is none or it has been told to stop.
    pub(super) fn with_background(&self, turn: impl FnOnce(&mut SimQueue)) {
        let mut background = self.background.borrow_mut();
        background.take_if(|it| it.stop.try_recv() == Err(oneshot::error::TryRecvError::Closed));
        if let Some(background) = &mut *background {
            turn(&mut background.queue);
        }
    }

    /// Drops the background queue at once, as the death of its worker does.
    pub(super) fn kill_background(&self) {
        self.background.take();
    }
}

impl Platform for SimPlatform {
    type Queue = SimQueue;

    fn make_queues(
        &self,
        _: VolumeId,
        cores: Vec<QueueCore>,
        _: &ServeOptions,
    ) -> io::Result<(Vec<SimQueue>, ControlEnds)> {
        let (sender, mut news) = mpsc::unbounded_channel();
        let make = |(number, core)| -> (_, Box<dyn QueueHandle>) {
            let (notices, reconnectors, halting) = Default::default();
            let queue = SimQueue { core, notices, reconnectors, halting, news: sender.clone() };
            let (notices, counters) = (Rc::downgrade(&queue.notices), Default::default());
            (queue, Box::new(Handle { platform: self.clone(), queue: number, notices, counters }))
        };
        let (queues, handles) = (0..).zip(cores).map(make).unzip();
        let news = stream::poll_fn(move |cx| news.poll_recv(cx)).boxed_local();
        Ok((queues, ControlEnds { handles, news }))
    }

    fn turn(&self, queue: &mut SimQueue) {
        queue.turn(now(), |_, _| {});
    }

    fn run_in_background(
        &self,
        _: &str,
        queue: SimQueue,
        stop: oneshot::Receiver<()>,
        stopped: oneshot::Sender<()>,
    ) -> io::Result<()> {
        self.background.replace(Some(Background { queue, stop, _stopped: stopped }));
        Ok(())
    }
}

impl SimQueue {
    /// Runs one turn of the queue's thread. Returns the donors that the queue has found silent.
    pub(super) fn turn(
        &mut self,
        now: Instant,
        finish: impl FnMut(Tag, Result<(), IoError>),
    ) -> Vec<DonorIndex> {
        for notice in self.notices.take() {
            match notice {
                Notice::Connected(donor, connection, reconnector) => {
                    self.reconnectors.insert(donor, reconnector);
                    self.core.connected(donor, connection, now);
                }
                Notice::Standby(..) => unreachable!("neither keys nor transports change"),
                Notice::HungUp(donor) => self.core.break_off(donor, Fault::HungUp, now),
                Notice::Halted(donor) => self.core.halted(donor),
            }
        }
        self.reconnectors.keys().for_each(|&donor| self.core.poll(donor, now));
        self.core.turn(now, finish);
        let mut silent = Vec::new();
        while let Some(broken) = self.core.take_broken() {
            silent.extend((broken.fault == Fault::Silent).then_some(broken.donor));
            let reconnector = self.reconnectors.remove(&broken.donor).expect("it was connected");
            self.halting.push((broken, reconnector));
        }
        if self.core.take_news_for_controller() {
            let _unless_the_driver_has_ended = self.news.send(());
        }
        silent
    }

    /// Does the halter's work on those broken connections for which `is_due` returns true.
    pub(super) fn halt_some(&mut self, mut is_due: impl FnMut() -> bool) {
        for (Broken { donor, connection, fault }, reconnector) in
            self.halting.extract_if(.., |_| is_due())
        {
            let halted = connection.halt();
            self.notices.borrow_mut().push_back(Notice::Halted(donor));
            let _unless_the_driver_has_ended = reconnector.send((fault, halted));
        }
    }
}

impl QueueHandle for Handle {
    fn dial<'a>(&'a self, session: &'a mut Session, connect: Request) -> Dialing<'a> {
        let (SimPlatform { host, dials, on_dial, .. }, queue) = (&self.platform, self.queue);
        let Request::Connect { volume, generation, .. } = connect else {
            panic!("{connect:?} gets no ticket")
        };
        on_dial(volume, generation);
        Box::pin(async move {
            if dials.stranded_queue.get() == Some(queue) {
                return Err(unreachable());
            }
            let Ticket { token, .. } = session.ask(connect).await?;
            let (donor, (outcome, connection)) =
                (session.donor.identity.clone(), oneshot::channel());
            dials.attempts.borrow_mut().push(Dial {
                host: *host,
                queue,
                donor,
                volume,
                token,
                outcome,
            });
            let connection = connection.await.map_err(|_| unreachable())?;
            let connection = match dials.page_faults.clone() {
                Some(faults) => {
                    WriteWindow { min_pages: 2, tags: MAX_TAGS, faults }.apply(connection)
                }
                None => connection,
            };
            Ok(Dialed {
                connection,
                hangup: Hangup::default(),
                fallback_reason: None,
                is_fallback: false,
            })
        })
    }

    fn dial_rdma(&self, _: Route, _: Ticket) -> Dialing<'_> {
        ready(Err(unreachable())).boxed_local()
    }

    fn has_rdma_at(&self, _: SocketAddr) -> bool {
        false
    }

    fn destroy(&self, _: DeferredDrop) -> LocalBoxFuture<'_, ()> {
        ready(()).boxed_local()
    }

    fn send(&self, notice: Notice) {
        if let Some(notices) = self.notices.upgrade() {
            notices.borrow_mut().push_back(notice);
        }
    }

    /// Does nothing, since the scenario gives every queue its turns.
    fn wake(&self) {}

    fn waker(&self) -> Waker {
        Waker::noop().clone()
    }

    fn counters(&self) -> &[Counters; 2] {
        &self.counters
    }
}

fn unreachable() -> DialError {
    DialError::Tcp(io::ErrorKind::HostUnreachable.into())
}
