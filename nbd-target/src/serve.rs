//! A queue thread: passes its clients' requests to the volume's queue, and the results back.
//!
//! The thread's clients share the queue's tags. A tag is *free*, then *in flight* once a client
//! submits a command on it, then *finished* until that client collects the result and frees it. The
//! thread never allocates or frees memory: the control thread builds each client, and the closer
//! thread drops it.

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use swapmeet_host::{EventFd, harden};
use swapmeet_queue::{Command, DEPTH, IoError, Queue, Tag};

use crate::MAX_CLIENTS;
use crate::client::{Client, Tags};
use crate::fence::{Fence, Registration};
use crate::handover::{ClientHandle, Pause};

/// The `epoll` token of the volume's queue. A client's token is its index in `Server::clients`.
const QUEUE_TOKEN: u64 = u64::MAX;
/// The `epoll` token of the eventfd that signals a new client or a stop.
const EVENT_FD_TOKEN: u64 = u64::MAX - 1;

/// How soon to retry a command that the [`Fence`] has held up. Other threads change the fence
/// without waking this one, so it has to poll.
const FENCE_RETRY: Duration = Duration::from_millis(1);

/// Counts one queue thread's clients by reference count: each client holds a clone until dropped.
pub(crate) type ClientCount = Arc<()>;

/// A client, with the guards that count it for as long as it exists.
pub(crate) struct Connection {
    client: Client<UnixStream>,
    /// True once `epoll` watches the socket for writability. That watch adds a cost to each reply
    /// that the client reads, so it starts only when the socket first fills up.
    is_watching_writable: bool,
    handle: Arc<ClientHandle>,
    _count: ClientCount,
    _registration: Registration,
}

/// The state of one queue thread.
pub(crate) struct Server {
    tags: TagPool,
    clients: Box<[Option<Connection>]>,
    /// The index in `clients` of the client that submits first in the next turn. It rotates, so
    /// that no client can keep the free tags from the others.
    first: usize,
    epoll: OwnedFd,
    event_fd: EventFd,
    new_clients: Receiver<Connection>,
    closer: Sender<Connection>,
    pause: Pause,
    is_stopping: bool,
}

/// The control thread's handle for sending clients to a [`Server`]. Dropping it stops the server.
pub(crate) struct ServerHandle {
    new_clients: Sender<Connection>,
    /// Wakes the server when this handle is dropped. This field must be declared, and so dropped,
    /// after `new_clients`: the server has to find that channel closed.
    waker: NotifyOnDrop,
}

/// An eventfd that is notified when this is dropped, which wakes the server so that it can stop.
struct NotifyOnDrop(EventFd);

/// The volume's queue, and the state of each of its tags.
struct TagPool {
    queue: Queue,
    free: Vec<Tag>,
    /// The result of each finished command, until its client collects it.
    results: [Option<Result<(), IoError>>; DEPTH as usize],
    /// The pages that each tag is changing, until its command ends.
    writes: [Option<Range<u64>>; DEPTH as usize],
    fence: Arc<Fence>,
    /// This queue's index among the export's queues, by which the [`Fence`] knows the queue.
    number: usize,
    /// True if the [`Fence`] has held up a command in this turn, so that a closed connection's
    /// writes cannot land after that command.
    is_fenced: bool,
}

/// Starts the closer thread, which drops the connections that are sent to it, because a queue
/// thread must not free their buffers. The thread ends when the last sender is dropped.
pub(crate) fn start_closer() -> io::Result<Sender<Connection>> {
    let (closer, ended) = crossbeam_channel::bounded(MAX_CLIENTS);
    harden::spawn("closer", || ended.into_iter().for_each(drop))?;
    Ok(closer)
}

impl Server {
    pub(crate) fn new(
        queue: Queue,
        number: usize,
        fence: Arc<Fence>,
        closer: Sender<Connection>,
        pause: Pause,
    ) -> io::Result<(Self, ServerHandle)> {
        let event_fd = EventFd::new()?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &queue, EventData::new_u64(QUEUE_TOKEN), EventFlags::IN)?;
        epoll::add(&epoll, &event_fd, EventData::new_u64(EVENT_FD_TOKEN), EventFlags::IN)?;
        let (sender, new_clients) = crossbeam_channel::bounded(MAX_CLIENTS);
        let handle = ServerHandle { new_clients: sender, waker: NotifyOnDrop(event_fd.clone()) };
        let tags = TagPool {
            queue,
            free: (0..DEPTH).collect(),
            results: [None; _],
            writes: [const { None }; _],
            fence,
            number,
            is_fenced: false,
        };
        let clients = (0..MAX_CLIENTS).map(|_| None).collect();
        Ok((
            Self {
                tags,
                clients,
                first: 0,
                epoll,
                event_fd,
                new_clients,
                closer,
                pause,
                is_stopping: false,
            },
            handle,
        ))
    }

    /// Serves clients until the [`ServerHandle`] is dropped and every command has finished.
    pub(crate) fn run(&mut self) -> io::Result<()> {
        let mut sleep = Duration::ZERO;
        while !self.is_stopping || self.clients.iter().flatten().any(|it| !it.client.is_idle()) {
            let is_readable = self.wait(sleep)?;
            sleep = self.turn(is_readable);
        }
        Ok(())
    }

    /// Submits the clients' requests, runs the queue, sends the replies, and retires the clients
    /// that have ended. Returns how long the thread may sleep.
    fn turn(&mut self, is_readable: bool) -> Duration {
        let (mut is_stalled, mut has_freed) = (false, false);
        let pause = self.pause.load(SeqCst);
        let (earlier, later) = self.clients.split_at_mut(self.first);
        for Connection { client, .. } in later.iter_mut().chain(earlier).flatten() {
            client.is_paused = pause != 0;
            is_stalled |= client.submit(&mut self.tags);
        }
        let next = self.clients[self.first..].iter().position(Option::is_some);
        self.first = next.map_or(0, |next| self.first + next + 1);

        let sleep = self.tags.turn(is_readable);
        for (number, entry) in (0..).zip(&mut self.clients) {
            let Some(connection) = entry else { continue };
            has_freed |= connection.client.reply(&mut self.tags);
            connection.watch_writable(&self.epoll, number);
            if pause != 0 && connection.client.is_quiet() {
                connection.handle.note_quiet(pause);
            }
            if let Some(connection) = entry.take_if(|connection| connection.client.has_ended()) {
                let _ = epoll::delete(&self.epoll, connection.client.socket());
                connection.retire(&self.tags.fence, &self.closer);
            }
        }
        if is_stalled && has_freed { Duration::ZERO } else { sleep }
    }

    /// Waits up to `sleep` for `epoll` events, and handles them. Returns true if the queue's
    /// descriptor is readable.
    fn wait(&mut self, sleep: Duration) -> io::Result<bool> {
        let mut events = [MaybeUninit::uninit(); MAX_CLIENTS + 2];
        let timeout = Timespec::try_from(sleep).unwrap_or_default();
        let (events, _) = match epoll::wait(&self.epoll, &mut events, Some(&timeout)) {
            Err(Errno::INTR) => return Ok(false),
            events => events?,
        };
        let mut is_readable = false;
        for &mut epoll::Event { flags, data, .. } in events {
            match data.u64() {
                QUEUE_TOKEN => is_readable = true,
                EVENT_FD_TOKEN => self.receive_clients(),
                index => self.wake(index, flags),
            }
        }
        Ok(is_readable)
    }

    /// Handles an `epoll` event on a client's socket. If the client has closed the connection,
    /// lists the client's writes in flight in the [`Fence`], so that later requests wait for them,
    /// and only then acknowledges the close.
    fn wake(&mut self, index: u64, flags: EventFlags) {
        let has = |flag| flags.intersects(flag | EventFlags::HUP | EventFlags::ERR);
        if let Ok(index) = usize::try_from(index)
            && let Some(Connection { client, .. }) = &mut self.clients[index]
        {
            client.wake(has(EventFlags::IN), has(EventFlags::OUT));
            if flags.intersects(EventFlags::HUP | EventFlags::ERR) {
                client.close(&mut self.tags);
                client.tags().for_each(|tag| self.tags.mark_orphan(tag));
                self.tags.fence.acknowledge_close(client.socket());
            }
        }
    }

    /// Adds the clients that the control thread has sent. Starts to stop if the handle is gone.
    fn receive_clients(&mut self) {
        self.event_fd.clear();
        loop {
            match self.new_clients.try_recv() {
                Ok(connection) => self.add_client(connection),
                Err(TryRecvError::Empty) => return,
                Err(TryRecvError::Disconnected) => break,
            }
        }
        self.is_stopping = true;
        self.clients.iter_mut().flatten().for_each(|connection| connection.client.end_input());
    }

    fn add_client(&mut self, connection: Connection) {
        let (socket, events) = (connection.client.socket(), EventFlags::IN | EventFlags::ET);
        if let Some((number, entry)) = (0..).zip(&mut self.clients).find(|(_, it)| it.is_none())
            && epoll::add(&self.epoll, socket, EventData::new_u64(number), events).is_ok()
        {
            *entry = Some(connection);
        } else {
            connection.retire(&self.tags.fence, &self.closer);
        }
    }
}

impl Connection {
    /// Sends a connection that has no command in flight to the closer thread. The closer's channel
    /// always has room, because a client counts against `MAX_CLIENTS` until it is dropped.
    fn retire(self, fence: &Fence, closer: &Sender<Self>) {
        fence.acknowledge_close(self.client.socket());
        let _ = closer.try_send(self);
    }

    /// Starts watching the socket for writability, the first time that it is full. If `epoll`
    /// refuses, the next turn tries again.
    fn watch_writable(&mut self, epoll: &OwnedFd, index: u64) {
        if self.client.is_output_blocked() && !self.is_watching_writable {
            let events = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            self.is_watching_writable =
                epoll::modify(epoll, self.client.socket(), EventData::new_u64(index), events)
                    .is_ok();
        }
    }
}

impl ServerHandle {
    pub(crate) fn send(
        &self,
        client: Client<UnixStream>,
        handle: Arc<ClientHandle>,
        count: ClientCount,
        registration: Registration,
    ) {
        let _ = self.new_clients.try_send(Connection {
            client,
            is_watching_writable: false,
            handle,
            _count: count,
            _registration: registration,
        });
        self.wake();
    }

    pub(crate) fn wake(&self) {
        self.waker.0.notify();
    }
}

impl Drop for NotifyOnDrop {
    fn drop(&mut self) {
        self.0.notify();
    }
}

impl TagPool {
    /// Runs the queue, and stores the results of the commands that finish. Returns how long the
    /// thread may sleep.
    fn turn(&mut self, is_readable: bool) -> Duration {
        let sleep = self.queue.turn(is_readable, |tag, result| {
            self.results[usize::from(tag)] = Some(result);
            if self.writes[usize::from(tag)].take().is_some() {
                self.fence.end_write(self.number, tag);
            }
        });
        if std::mem::take(&mut self.is_fenced) { sleep.min(FENCE_RETRY) } else { sleep }
    }

    /// Lists the tag's write, if one is in flight, in the [`Fence`] as an orphan: a write whose
    /// client has closed the connection.
    fn mark_orphan(&self, tag: Tag) {
        if let Some(pages) = &self.writes[usize::from(tag)] {
            self.fence.add_orphan(self.number, tag, pages);
        }
    }
}

impl Tags for TagPool {
    fn passes_fence(&mut self, command: &Command, has_checked_closes: &mut bool) -> bool {
        *has_checked_closes = *has_checked_closes || self.fence.are_closes_acknowledged();
        let passes = *has_checked_closes && !self.fence.has_orphan_in(&command.pages);
        self.is_fenced |= !passes;
        passes
    }

    fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    fn submit(&mut self, command: Command, fill: impl FnOnce(&mut [u8])) -> Tag {
        let tag = self.free.pop().expect("a tag is free");
        fill(self.queue.buffer(tag));
        self.writes[usize::from(tag)] = command.op.is_change().then(|| command.pages.clone());
        self.queue.submit(tag, command);
        tag
    }

    fn collect(&mut self, tag: Tag) -> Option<Result<&[u8], IoError>> {
        let result = self.results[usize::from(tag)].take()?;
        self.free.push(tag);
        Some(result.map(|()| &*self.queue.buffer(tag)))
    }
}
