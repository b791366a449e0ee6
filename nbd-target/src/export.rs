//! An export's life on the control thread: started, given clients, and stopped.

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
use crate::handshake::{Description, negotiate};
use crate::serve::{Door, Server, Tally, start_closer};
use crate::{MAX_CLIENTS, NbdError, Socket};

/// How long without a client before the socket's file is looked for.
const SOCKET_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// An export that is being served. It needs a `LocalSet`.
pub struct Export {
    uri: String,
    hall: Rc<Hall>,
    accept_task: JoinSet<()>,
    /// Each queue thread sends how it ended.
    endings: mpsc::Receiver<io::Result<()>>,
    failure: Option<io::Error>,
}

struct Hall {
    description: Description,
    fence: Arc<Fence>,
    /// Each queue's door, and the tally that its clients share.
    queues: RefCell<Vec<(Door, Tally)>>,
}

impl Export {
    /// Serves a volume under `name`, with a thread for each of `queues`.
    pub fn start(
        socket: Socket,
        name: Name,
        Shape { size_bytes, has_origin, .. }: Shape,
        queues: Vec<Queue>,
    ) -> Result<Self, NbdError> {
        let (ended, endings) = mpsc::channel(queues.len());
        let (fence, closer) = (Arc::new(Fence::new(queues.len())?), start_closer()?);
        let mut doors = Vec::new();
        for (number, queue) in queues.into_iter().enumerate() {
            let (mut server, door) = Server::new(queue, number, fence.clone(), closer.clone())?;
            let ended = ended.clone();
            harden::spawn(&format!("queue-{number}"), move || {
                let served = allocations::watch(|| server.run());
                drop(server);
                let _ = ended.try_send(served);
            })?;
            doors.push((door, Tally::default()));
        }
        let uri = socket.uri(&name);
        let hall = Rc::new(Hall {
            description: Description { name, size_bytes, zeroes_fast: !has_origin },
            fence,
            queues: doors.into(),
        });
        let mut accept_task = JoinSet::new();
        accept_task.spawn_local(accept(socket, hall.clone()));
        Ok(Self { uri, hall, accept_task, endings, failure: None })
    }

    /// What clients connect to.
    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// Returns a way to count the clients that are connected.
    pub fn clients(&self) -> impl Fn() -> usize + use<> {
        let hall = self.hall.clone();
        move || hall.clients()
    }

    /// Starts to disconnect the clients, which takes until their I/O has ended.
    pub fn stop(&mut self) {
        self.accept_task.abort_all();
        self.hall.queues.borrow_mut().clear();
    }

    /// Waits until the socket and the queues are gone. It may be cancelled.
    pub async fn removed(&mut self) -> Result<(), NbdError> {
        while let Some(ending) = self.endings.recv().await {
            self.failure = self.failure.take().or(ending.err());
            self.stop();
        }
        self.accept_task.shutdown().await;
        self.failure.take().map_or(Ok(()), |error| Err(error.into()))
    }
}

impl Hall {
    fn clients(&self) -> usize {
        self.queues.borrow().iter().map(|(_, tally)| Arc::strong_count(tally) - 1).sum()
    }

    /// At the queue with the fewest clients.
    fn count_in(&self, stream: &UnixStream) -> Option<(Tally, Registration)> {
        let queues = self.queues.borrow();
        let (_, tally) = queues.iter().min_by_key(|(_, tally)| Arc::strong_count(tally))?;
        let tally = (self.clients() < MAX_CLIENTS).then(|| tally.clone())?;
        Some((tally, self.fence.register(stream).ok()?))
    }

    async fn greet(self: Rc<Self>, mut stream: UnixStream) {
        if let Ok(Some((tally, registration))) =
            negotiate(&mut stream, &self.description, |it| self.count_in(it)).await
            && let Ok(socket) = stream.into_std()
            && let Some((door, _)) =
                self.queues.borrow().iter().find(|it| Arc::ptr_eq(&it.1, &tally))
        {
            door.admit(Client::new(socket, self.description.size_bytes), tally, registration);
            heap::reserve();
        }
    }
}

async fn accept(mut socket: Socket, hall: Rc<Hall>) {
    let mut pending_handshakes = PendingHandshakes::default();
    loop {
        let Ok(accepted) = timeout(SOCKET_CHECK_INTERVAL, socket.listener.accept()).await else {
            socket.restore();
            continue;
        };
        match accepted {
            Ok((stream, _)) => pending_handshakes.hear(hall.clone().greet(stream)).await,
            // Out of descriptors or memory, most likely.
            Err(_) => sleep(PAUSE_AFTER_ERROR).await,
        }
    }
}
