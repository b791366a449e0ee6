//! What the control plane needs from its host: threads for queues, and data connections.
//!
//! [`Linux`] is the real host, and the simulator has a platform of its own. Only two other things
//! reach outside: [`Access`](crate::Access) opens control sessions, and [`now`](crate::now) reads
//! the clock. The simulator replaces both, and so runs all the rest unchanged.

mod linux;

use std::io;
use std::net::SocketAddr;
use std::task::Waker;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use swapmeet_protocol::{Request, Route, Session, Ticket, VolumeId};
use swapmeet_queue::{Counters, Notice, QueueCore};
use swapmeet_transport::{DeferredDrop, DialError, Dialed};
use tokio::sync::oneshot;

pub use self::linux::Linux;
use crate::options::ServeOptions;

/// Makes and runs a volume's queues.
pub trait Platform {
    /// What a front end gets: a [`QueueCore`], and the means to wait for its events.
    type Queue;

    /// Makes one queue from each of `cores`, and the control thread's ends of them.
    fn make_queues(
        &self,
        volume: VolumeId,
        cores: Vec<QueueCore>,
        options: &ServeOptions,
    ) -> io::Result<(Vec<Self::Queue>, ControlEnds)>;

    /// Gives one turn to a queue that no thread serves yet, so that it takes its new connections.
    fn turn(&self, queue: &mut Self::Queue);

    /// Runs a queue that has no front end, on a thread called `name`, until `stop` loses its
    /// sender. Drops the queue then, and `stopped` after it.
    fn run_in_background(
        &self,
        name: &str,
        queue: Self::Queue,
        stop: oneshot::Receiver<()>,
        stopped: oneshot::Sender<()>,
    ) -> io::Result<()>;
}

/// The control thread's ends of a volume's queues.
pub struct ControlEnds {
    /// One handle for each queue, in the queues' order.
    pub handles: Vec<Box<dyn QueueHandle>>,
    /// Yields whenever an engine has news for the controller.
    pub news: LocalBoxStream<'static, ()>,
}

/// The outcome of an attempt to make a data connection.
pub type Dialing<'a> = LocalBoxFuture<'a, Result<Dialed, DialError>>;

/// The control thread's end of one queue.
pub trait QueueHandle {
    /// Makes a data connection for the queue to the donor of `session`, by the best transport. Each
    /// attempt sends `connect` to get a ticket (the permission to connect once), and the donor then
    /// fences the previous connection.
    fn dial<'a>(&'a self, session: &'a mut Session, connect: Request) -> Dialing<'a>;

    /// Like [`Self::dial`], for a connection that swap may be waiting for.
    fn redial<'a>(&'a self, session: &'a mut Session, connect: Request) -> Dialing<'a> {
        self.dial(session, connect)
    }

    /// Makes a data connection by RDMA alone.
    fn dial_rdma(&self, route: Route, ticket: Ticket) -> Dialing<'_>;

    /// True if this host has an RDMA device at the address `local`.
    fn has_rdma_at(&self, local: SocketAddr) -> bool;

    /// Frees what is left of a connection after `Connection::halt`. That can take seconds, so it
    /// must not block the control thread, which renews leases and stores records meanwhile. The
    /// freeing starts at once, and goes on if the future is dropped.
    fn destroy(&self, halted: DeferredDrop) -> LocalBoxFuture<'_, ()>;

    /// Sends the queue a notice, which is dropped if the queue has ended.
    fn send(&self, notice: Notice);

    /// Makes the queue take a turn soon.
    fn wake(&self);

    /// A waker by which any thread can do the same as [`Self::wake`], without blocking or
    /// allocating.
    fn waker(&self) -> Waker;

    /// The queue's counters of reads and of writes.
    fn counters(&self) -> &[Counters; 2];
}
