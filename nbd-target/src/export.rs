//! The control thread's part of an export: starts the queue threads, and hands clients to them.
//!
//! ```text
//! start ──▶ serving ──stop, or a queue thread ends──▶ stopping ──all threads end──▶ removed
//! ```
//!
//! A stopping export accepts no client and no request, but lets the commands in flight finish.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use swapmeet_host::{PendingHandshakes, allocations, harden, heap};
use swapmeet_protocol::Name;
use swapmeet_queue::{Queue, Shape};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::client::Client;
use crate::fence::{Fence, Registration};
use crate::handshake::{ExportInfo, negotiate};
use crate::serve::{ClientCount, Server, ServerHandle, start_closer};
use crate::{MAX_CLIENTS, NbdError, Socket};

/// How long the listener waits for a client before it checks that the socket's file still exists.
const SOCKET_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// An NBD export that is being served. It must be started inside a tokio `LocalSet`.
pub struct Export {
    uri: String,
    acceptor: Rc<Acceptor>,
    accept_task: JoinSet<()>,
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
}

impl Export {
    /// Serves a volume under `name`, with a thread for each of `queues`.
    pub fn start(
        socket: Socket,
        name: Name,
        Shape { size_bytes, has_origin, is_read_only, .. }: Shape,
        queues: Vec<Queue>,
    ) -> Result<Self, NbdError> {
        let (ended, thread_results) = mpsc::channel(queues.len());
        let (fence, closer) = (Arc::new(Fence::new(queues.len())?), start_closer()?);
        let mut handles = Vec::new();
        for (number, queue) in queues.into_iter().enumerate() {
            let (mut server, handle) = Server::new(queue, number, fence.clone(), closer.clone())?;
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
        });
        let mut accept_task = JoinSet::new();
        accept_task.spawn_local(accept(socket, acceptor.clone()));
        Ok(Self { uri, acceptor, accept_task, thread_results, failure: None })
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
    fn admit(&self, stream: &UnixStream) -> Option<(ClientCount, Registration)> {
        let queues = self.queues.borrow();
        let (_, count) = queues.iter().min_by_key(|(_, count)| Arc::strong_count(count))?;
        let count = (self.clients() < MAX_CLIENTS).then(|| count.clone())?;
        Some((count, self.fence.register(stream).ok()?))
    }

    /// Runs a new client's handshake, and then sends the client to the queue thread that counts it.
    async fn handshake(self: Rc<Self>, mut stream: UnixStream) {
        let info = self.info.borrow().clone();
        if let Ok(Some(((count, registration), terms))) =
            negotiate(&mut stream, &info, |it| self.admit(it)).await
            && let Ok(socket) = stream.into_std()
            && let Some((handle, _)) =
                self.queues.borrow().iter().find(|it| Arc::ptr_eq(&it.1, &count))
        {
            handle.send(Client::new(socket, terms), count, registration);
            heap::reserve();
        }
    }
}

async fn accept(mut socket: Socket, acceptor: Rc<Acceptor>) {
    let mut pending_handshakes = PendingHandshakes::default();
    loop {
        let Ok(accepted) = timeout(SOCKET_CHECK_INTERVAL, socket.listener.accept()).await else {
            socket.restore();
            continue;
        };
        match accepted {
            Ok((stream, _)) => pending_handshakes.hear(acceptor.clone().handshake(stream)).await,
            // `accept` most likely ran out of descriptors or memory, so pause before retrying.
            Err(_) => sleep(PAUSE_AFTER_ERROR).await,
        }
    }
}
