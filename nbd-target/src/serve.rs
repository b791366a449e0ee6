//! A queue thread: passes its clients' requests to the volume's queue, and the results back.

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use swapmeet_host::{EventFd, harden};
use swapmeet_queue::{Command, DEPTH, IoError, Op, Queue, Tag};

use crate::MAX_CLIENTS;
use crate::client::{Client, Tags};
use crate::fence::{Fence, Registration};

/// In `epoll`, clients go by their places, and the rest by these.
const QUEUE: u64 = u64::MAX;
const BELL: u64 = u64::MAX - 1;

/// The fence changes on other threads, which send no word of it.
const FENCE_RETRY: Duration = Duration::from_millis(1);

/// Counts a client, for as long as it is connected, among those that share this.
pub(crate) type Tally = Arc<()>;

pub(crate) struct Guest {
    client: Client<UnixStream>,
    /// Watching for room costs the client something for each reply that it reads, so that begins
    /// only when it first lacks any.
    is_watched_for_room: bool,
    _tally: Tally,
    _registration: Registration,
}

pub(crate) struct Server {
    slots: Slots,
    clients: Box<[Option<Guest>]>,
    /// They take turns at being first to the tags.
    first: usize,
    epoll: OwnedFd,
    event_fd: EventFd,
    arrivals: Receiver<Guest>,
    closer: Sender<Guest>,
    is_stopping: bool,
}

/// The way to give a [`Server`] a client. Dropping it stops the server.
pub(crate) struct Door {
    arrivals: Sender<Guest>,
    event_fd: Doorbell,
}

/// Rings once more as it is dropped.
struct Doorbell(EventFd);

struct Slots {
    queue: Queue,
    free: Vec<Tag>,
    results: [Option<Result<(), IoError>>; DEPTH as usize],
    /// The pages that each tag is changing, until its command ends.
    writes: [Option<Range<u64>>; DEPTH as usize],
    fence: Arc<Fence>,
    /// The queue's, among those of the export.
    number: usize,
    /// Whether the fence has held up a command in this turn.
    is_fenced: bool,
}

/// Starts the thread that drops the clients which have ended, since a queue thread may not free
/// their buffers. It ends with the last sender.
pub(crate) fn start_closer() -> io::Result<Sender<Guest>> {
    let (closer, ended) = crossbeam_channel::bounded(MAX_CLIENTS);
    harden::spawn("closer", || ended.into_iter().for_each(drop))?;
    Ok(closer)
}

impl Server {
    pub(crate) fn new(
        queue: Queue,
        number: usize,
        fence: Arc<Fence>,
        closer: Sender<Guest>,
    ) -> io::Result<(Self, Door)> {
        let event_fd = EventFd::new()?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &queue, EventData::new_u64(QUEUE), EventFlags::IN)?;
        epoll::add(&epoll, &event_fd, EventData::new_u64(BELL), EventFlags::IN)?;
        let (sender, arrivals) = crossbeam_channel::bounded(MAX_CLIENTS);
        let door = Door { arrivals: sender, event_fd: Doorbell(event_fd.clone()) };
        let slots = Slots {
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
                slots,
                clients,
                first: 0,
                epoll,
                event_fd,
                arrivals,
                closer,
                is_stopping: false,
            },
            door,
        ))
    }

    /// Serves until the door is dropped and every command has ended.
    pub(crate) fn run(&mut self) -> io::Result<()> {
        let mut sleep = Duration::ZERO;
        while !self.is_stopping || self.clients.iter().flatten().any(|it| !it.client.is_idle()) {
            let is_readable = self.wait(sleep)?;
            sleep = self.turn(is_readable);
        }
        Ok(())
    }

    /// Returns how long the thread may sleep.
    fn turn(&mut self, is_readable: bool) -> Duration {
        let (mut is_held_up, mut has_freed) = (false, false);
        let (earlier, later) = self.clients.split_at_mut(self.first);
        for Guest { client, .. } in later.iter_mut().chain(earlier).flatten() {
            is_held_up |= client.submit(&mut self.slots);
        }
        let next = self.clients[self.first..].iter().position(Option::is_some);
        self.first = next.map_or(0, |next| self.first + next + 1);

        let sleep = self.slots.turn(is_readable);
        for (number, place) in (0..).zip(&mut self.clients) {
            let Some(guest) = place else { continue };
            has_freed |= guest.client.reply(&mut self.slots);
            guest.watch_for_room(&self.epoll, number);
            if let Some(guest) = place.take_if(|guest| guest.client.has_ended()) {
                let _ = epoll::delete(&self.epoll, guest.client.socket());
                guest.dismiss(&self.slots.fence, &self.closer);
            }
        }
        if is_held_up && has_freed { Duration::ZERO } else { sleep }
    }

    /// Returns whether the queue's descriptor is readable.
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
                QUEUE => is_readable = true,
                BELL => self.answer_bell(),
                place => self.wake(place, flags),
            }
        }
        Ok(is_readable)
    }

    fn wake(&mut self, place: u64, flags: EventFlags) {
        let has = |flag| flags.intersects(flag | EventFlags::HUP | EventFlags::ERR);
        if let Ok(place) = usize::try_from(place)
            && let Some(Guest { client, .. }) = &mut self.clients[place]
        {
            client.wake(has(EventFlags::IN), has(EventFlags::OUT));
            if flags.intersects(EventFlags::HUP | EventFlags::ERR) {
                client.close(&mut self.slots);
                client.tags().for_each(|tag| self.slots.orphan(tag));
                self.slots.fence.acknowledge_close(client.socket());
            }
        }
    }

    fn answer_bell(&mut self) {
        self.event_fd.clear();
        loop {
            match self.arrivals.try_recv() {
                Ok(guest) => self.seat(guest),
                Err(TryRecvError::Empty) => return,
                Err(TryRecvError::Disconnected) => break,
            }
        }
        self.is_stopping = true;
        self.clients.iter_mut().flatten().for_each(|guest| guest.client.hang_up());
    }

    fn seat(&mut self, guest: Guest) {
        let events = EventFlags::IN | EventFlags::ET;
        if let Some((number, place)) = (0..).zip(&mut self.clients).find(|(_, it)| it.is_none())
            && epoll::add(&self.epoll, guest.client.socket(), EventData::new_u64(number), events)
                .is_ok()
        {
            *place = Some(guest);
        } else {
            guest.dismiss(&self.slots.fence, &self.closer);
        }
    }
}

impl Guest {
    /// It has nothing in flight. The closer has room, since a client counts until it is dropped.
    fn dismiss(self, fence: &Fence, closer: &Sender<Self>) {
        fence.acknowledge_close(self.client.socket());
        let _ = closer.try_send(self);
    }

    /// If that fails, the next turn tries again.
    fn watch_for_room(&mut self, epoll: &OwnedFd, place: u64) {
        if self.client.lacks_room() && !self.is_watched_for_room {
            let events = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            self.is_watched_for_room =
                epoll::modify(epoll, self.client.socket(), EventData::new_u64(place), events)
                    .is_ok();
        }
    }
}

impl Door {
    pub(crate) fn admit(
        &self,
        client: Client<UnixStream>,
        tally: Tally,
        registration: Registration,
    ) {
        let _ = self.arrivals.try_send(Guest {
            client,
            is_watched_for_room: false,
            _tally: tally,
            _registration: registration,
        });
        self.event_fd.0.notify();
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        self.0.notify();
    }
}

impl Slots {
    /// Returns how long the thread may sleep.
    fn turn(&mut self, is_readable: bool) -> Duration {
        let sleep = self.queue.turn(is_readable, |tag, result| {
            self.results[usize::from(tag)] = Some(result);
            if self.writes[usize::from(tag)].take().is_some() {
                self.fence.end_write(self.number, tag);
            }
        });
        if std::mem::take(&mut self.is_fenced) { sleep.min(FENCE_RETRY) } else { sleep }
    }

    /// The tag's client has closed its connection.
    fn orphan(&self, tag: Tag) {
        if let Some(pages) = &self.writes[usize::from(tag)] {
            self.fence.add_orphan(self.number, tag, pages);
        }
    }
}

impl Tags for Slots {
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
        self.writes[usize::from(tag)] =
            (!matches!(command.op, Op::Read | Op::Flush)).then(|| command.pages.clone());
        self.queue.submit(tag, command);
        tag
    }

    fn collect(&mut self, tag: Tag) -> Option<Result<&[u8], IoError>> {
        let result = self.results[usize::from(tag)].take()?;
        self.free.push(tag);
        Some(result.map(|()| &*self.queue.buffer(tag)))
    }
}
