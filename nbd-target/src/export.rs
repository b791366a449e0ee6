//! The control thread's part of an export: starts the queue threads, and hands clients to them.
//!
//! ```text
//! start ──▶ serving ──stop, or a queue thread ends──▶ stopping ──all threads end──▶ removed
//! ```
//!
//! A stopping export accepts no client and no request, but lets the commands in flight finish. A
//! serving export can also be paused, in order to hand its clients over: see `handover.rs`.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net;
use std::rc::{self, Rc};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use swapmeet_host::{PendingHandshakes, allocations, harden, heap};
use swapmeet_protocol::Name;
use swapmeet_queue::{Queue, Shape};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::client::Client;
use crate::fence::{Fence, Registration};
use crate::handover::{self, ClientHandle, Handover, Pause};
use crate::handshake::{ExportInfo, negotiate};
use crate::serve::{ClientCount, Server, ServerHandle, start_closer};
use crate::{MAX_CLIENTS, NbdError, Socket, Terms};

/// How long the listener waits for a client before it checks that the socket's file still exists.
const SOCKET_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
/// How long a pause waits for the handshakes that have begun. I/O goes on meanwhile.
const HANDSHAKE_GRACE: Duration = Duration::from_millis(500);
/// How long a pause waits for the clients to come to the end of their requests.
const PAUSE_DEADLINE: Duration = Duration::from_secs(2);
const PAUSE_POLL: Duration = Duration::from_millis(1);

/// An NBD export that is being served. It must be started inside a tokio `LocalSet`.
pub struct Export {
    uri: String,
    acceptor: Rc<Acceptor>,
    /// The socket belongs to the accepting task, so that its file is removed when that ends.
    socket: rc::Weak<Socket>,
    accept_task: JoinSet<()>,
    /// Tells the accepting task to leave new clients in the socket's backlog.
    is_paused: watch::Sender<bool>,
    pause: Pause,
    pause_count: Cell<u64>,
    /// Receives each queue thread's result as that thread ends.
    thread_results: mpsc::Receiver<io::Result<()>>,
    failure: Option<io::Error>,
}

/// What the handshake tasks share, in order to admit clients and assign them to queue threads.
struct Acceptor {
    info: RefCell<ExportInfo>,
    fence: Arc<Fence>,
    /// Each queue thread's handle and count of clients. Empty once the export is stopping.
    queues: RefCell<Vec<(ServerHandle, ClientCount)>>,
    /// The clients that have been sent to queue threads.
    handles: RefCell<Vec<Weak<ClientHandle>>>,
    /// Counts the unfinished handshakes by reference count.
    handshakes: Rc<()>,
}

impl Export {
    /// Serves a volume under `name`, with a thread for each of `queues`. `inherited` are the
    /// clients of a [`Handover`].
    pub fn start(
        socket: Socket,
        inherited: Vec<(OwnedFd, Terms)>,
        name: Name,
        Shape { size_bytes, has_origin, is_read_only, .. }: Shape,
        queues: Vec<Queue>,
    ) -> Result<Self, NbdError> {
        let (ended, thread_results) = mpsc::channel(queues.len());
        let (fence, closer) = (Arc::new(Fence::new(queues.len())?), start_closer()?);
        let (mut handles, pause) = (Vec::new(), Pause::default());
        for (number, queue) in queues.into_iter().enumerate() {
            let (mut server, handle) =
                Server::new(queue, number, fence.clone(), closer.clone(), pause.clone())?;
            let ended = ended.clone();
            // The thread is left to the scheduler. Pinning it, or SCHED_BATCH, gains nothing that
            // holds across machines and loads.
            harden::spawn(&format!("queue-{number}"), move || {
                let served = allocations::watch(|| server.run());
                drop(server);
                let _ = ended.try_send(served);
            })?;
            handles.push((handle, ClientCount::default()));
        }
        let uri = socket.uri(&name);
        let acceptor = Rc::new(Acceptor {
            info: ExportInfo { name, size_bytes, zeroes_fast: !has_origin, is_read_only }.into(),
            fence,
            queues: handles.into(),
            handles: RefCell::default(),
            handshakes: Rc::default(),
        });
        acceptor.adopt(inherited);
        let (socket, is_paused) = (Rc::new(socket), watch::Sender::new(false));
        let mut accept_task = JoinSet::new();
        accept_task.spawn_local(accept(socket.clone(), acceptor.clone(), is_paused.subscribe()));
        let (socket, pause_count) = (Rc::downgrade(&socket), Cell::new(0));
        Ok(Self {
            uri,
            acceptor,
            socket,
            accept_task,
            is_paused,
            pause,
            pause_count,
            thread_results,
            failure: None,
        })
    }

    /// The `nbd+unix://` URI that clients connect to.
    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// Offers `size_bytes` to the clients that connect from now on.
    pub fn grow(&self, size_bytes: u64) {
        self.acceptor.info.borrow_mut().size_bytes = size_bytes;
    }

    /// Returns a function that counts the clients which are connected when it is called.
    pub fn clients(&self) -> impl Fn() -> usize + use<> {
        let acceptor = self.acceptor.clone();
        move || acceptor.clients()
    }

    /// Stops accepting clients and reading requests, and returns the sockets once every request
    /// that was read has been answered. The export stays paused until [`Self::resume`], even on an
    /// error.
    pub async fn pause(&self) -> Result<Handover, NbdError> {
        self.is_paused.send_replace(true);
        let _ =
            timeout(HANDSHAKE_GRACE, until(|| Rc::strong_count(&self.acceptor.handshakes) == 1))
                .await;
        self.pause_count.update(|count| count + 1);
        let number = self.pause_count.get();
        self.set_pause(number);
        let handles =
            || Vec::from_iter(self.acceptor.handles.borrow().iter().filter_map(Weak::upgrade));
        let quiet = until(|| handles().iter().all(|it| it.is_quiet(number)));
        timeout(PAUSE_DEADLINE, quiet).await.map_err(|_| NbdError::Stalled)?;
        let duplicate = |it: Arc<ClientHandle>| Ok((it.socket.try_clone()?, it.terms));
        let socket = self.socket.upgrade().ok_or(io::Error::from(io::ErrorKind::NotConnected))?;
        Ok(Handover {
            listener: socket.listener().as_fd().try_clone_to_owned()?,
            clients: handles().into_iter().map(duplicate).collect::<io::Result<_>>()?,
        })
    }

    /// Ends any [`Self::pause`].
    pub fn resume(&self) {
        self.set_pause(0);
        self.is_paused.send_replace(false);
    }

    fn set_pause(&self, number: u64) {
        self.pause.store(number, SeqCst);
        self.acceptor.queues.borrow().iter().for_each(|(queue, _)| queue.wake());
    }

    /// Starts to disconnect the clients, and returns at once. Their commands in flight still
    /// finish.
    pub fn stop(&mut self) {
        self.accept_task.abort_all();
        self.acceptor.queues.borrow_mut().clear();
    }

    /// Waits until the queue threads have ended and the socket is removed. Returns the first error
    /// of any queue thread. The wait is safe to cancel.
    pub async fn removed(&mut self) -> Result<(), NbdError> {
        while let Some(result) = self.thread_results.recv().await {
            self.failure = self.failure.take().or(result.err());
            self.stop();
        }
        self.accept_task.shutdown().await;
        self.failure.take().map_or(Ok(()), |error| Err(error.into()))
    }
}

impl Acceptor {
    fn clients(&self) -> usize {
        self.queues.borrow().iter().map(|(_, count)| Arc::strong_count(count) - 1).sum()
    }

    /// Counts a new client against the queue thread that has the fewest, and registers it with the
    /// [`Fence`], which watches for the client's close. Returns `None` if the export is full or
    /// stopping, or if registering fails.
    fn admit(&self, stream: impl AsFd) -> Option<(ClientCount, Registration)> {
        let queues = self.queues.borrow();
        let (_, count) = queues.iter().min_by_key(|(_, count)| Arc::strong_count(count))?;
        let count = (self.clients() < MAX_CLIENTS).then(|| count.clone())?;
        Some((count, self.fence.register(stream).ok()?))
    }

    /// Runs a new client's handshake, and then sends the client to the queue thread that counts it.
    async fn handshake(self: Rc<Self>, mut stream: UnixStream) {
        let (info, _counted) = (self.info.borrow().clone(), self.handshakes.clone());
        if let Ok(Some((admission, terms))) =
            negotiate(&mut stream, &info, |it| self.admit(it)).await
            && let Ok(socket) = stream.into_std()
        {
            self.send(socket, terms, admission);
        }
    }

    /// Takes over another process's clients. All are admitted before any is served, so that the
    /// [`Fence`] sees each one's close from the start.
    fn adopt(&self, clients: Vec<(OwnedFd, Terms)>) {
        let admit = |(socket, terms)| Some((self.admit(&socket)?, socket, terms));
        for (admission, socket, terms) in Vec::from_iter(clients.into_iter().filter_map(admit)) {
            match handover::is_closed(&socket) {
                true => self.fence.acknowledge_close(&socket),
                false => self.send(socket.into(), terms, admission),
            }
        }
    }

    /// Sends a client to the queue thread that counts it.
    fn send(
        &self,
        socket: net::UnixStream,
        terms: Terms,
        (count, registration): (ClientCount, Registration),
    ) {
        let queues = self.queues.borrow();
        let queue = queues.iter().find(|it| Arc::ptr_eq(&it.1, &count));
        let (Some((queue, _)), Ok(handle)) = (queue, ClientHandle::new(&socket, terms)) else {
            return self.fence.acknowledge_close(&socket);
        };
        let mut handles = self.handles.borrow_mut();
        handles.retain(|it| it.strong_count() > 0);
        handles.push(Arc::downgrade(&handle));
        queue.send(Client::new(socket, terms), handle, count, registration);
        heap::reserve();
    }
}

async fn until(is_done: impl Fn() -> bool) {
    while !is_done() {
        sleep(PAUSE_POLL).await;
    }
}

async fn accept(socket: Rc<Socket>, acceptor: Rc<Acceptor>, mut is_paused: watch::Receiver<bool>) {
    let mut pending_handshakes = PendingHandshakes::default();
    while is_paused.wait_for(|is_paused| !is_paused).await.is_ok() {
        let listener = socket.listener();
        tokio::select! {
            biased;
            _ = is_paused.changed() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => pending_handshakes.hear(acceptor.clone().handshake(stream)).await,
                // `accept` most likely ran out of descriptors or memory, so pause before retrying.
                Err(_) => sleep(PAUSE_AFTER_ERROR).await,
            },
            () = sleep(SOCKET_CHECK_INTERVAL) => socket.restore(),
        }
    }
}
