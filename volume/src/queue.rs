//! The loop of one queue thread: feeds the engine, and carries out what it decides.
//!
//! Nothing here blocks or allocates. A connection that breaks is handed to the control side, which
//! halts it and sends a new one.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use swapmeet_transport::{Buffers, Connection, Fault, Memory, Remains, Tag, Transfer};
use tokio::sync::oneshot;

use crate::engine::{self, Action, Command, Engine, IoError};
use crate::geometry::index;
use crate::map::{DonorIndex, Map};

/// How often every connection is polled, in case a wake-up was lost or a deadline has passed.
const BUSY_TICK: Duration = Duration::from_millis(25);
const IDLE_TICK: Duration = Duration::from_millis(500);

/// In `epoll`, connections go by their donor's index, and the mailbox by this.
const MAILBOX: u64 = u64::MAX;

/// Serves one thread's share of a volume's requests, each under a tag with its own buffer.
///
/// Call [`turn`](Self::turn) after submitting, when the descriptor is readable, and when the time
/// that the last turn returned is up.
pub struct Queue {
    engine: Engine,
    /// By donor.
    lines: Box<[Option<Line>]>,
    buffers: Buffers,
    epoll: OwnedFd,
    mailbox: Mailbox,
    notices: Receiver<Notice>,
    halter: Sender<Broken>,
    last_tick: Instant,
}

/// A connection, and the way back to the task that made it.
pub(crate) struct Line {
    pub(crate) connection: Box<dyn Connection>,
    pub(crate) keeper: oneshot::Sender<(Fault, Remains)>,
}

/// A line on its way to be halted.
pub(crate) struct Broken {
    pub(crate) line: Line,
    pub(crate) fault: Fault,
    pub(crate) donor: DonorIndex,
    pub(crate) mailbox: Mailbox,
}

/// What the control side tells a queue. For each donor they come in this order, over and over.
pub(crate) enum Notice {
    Connected(DonorIndex, Line),
    HungUp(DonorIndex),
    Halted(DonorIndex),
}

/// The way to send a queue a [`Notice`].
#[derive(Clone)]
pub(crate) struct Mailbox {
    notices: Sender<Notice>,
    bell: Arc<OwnedFd>,
}

impl Queue {
    /// How many requests a queue takes at once: its tags are the numbers below this.
    pub const DEPTH: Tag = 32;
    /// The most that one request may read or write.
    pub const BUFFER_BYTES: usize = 64 << 10;

    /// `halter` must have room for all the queue's connections.
    pub(crate) fn new(map: Arc<Map>, donors: usize, halter: Sender<Broken>) -> io::Result<Self> {
        // A donor's notices cannot start a new round until the queue has read `Connected`.
        let (sender, notices) = crossbeam_channel::bounded(4 * donors);
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &bell, epoll::EventData::new_u64(MAILBOX), epoll::EventFlags::IN)?;
        Ok(Self {
            engine: Engine::new(map, donors, Self::DEPTH),
            lines: (0..donors).map(|_| None).collect(),
            buffers: Buffers::new(Self::DEPTH, Self::BUFFER_BYTES)?,
            epoll,
            mailbox: Mailbox { notices: sender, bell },
            notices,
            halter,
            last_tick: Instant::now(),
        })
    }

    pub(crate) fn mailbox(&self) -> Mailbox {
        self.mailbox.clone()
    }

    pub(crate) fn memory(&self) -> Memory {
        self.buffers.memory()
    }

    /// Where a tag's buffer is. It is the queue's from the command's submission to its end, and
    /// the front end's at all other times.
    pub fn buffer_address(&self, tag: Tag) -> *const u8 {
        self.buffers.address(tag)
    }

    /// A tag's buffer, while it is the front end's.
    ///
    /// # Panics
    /// If a transfer is using it.
    pub fn buffer(&mut self, tag: Tag) -> &mut [u8] {
        self.buffers.get_mut(tag)
    }

    /// Accepts a command.
    ///
    /// # Panics
    /// If the tag is in use.
    pub fn submit(&mut self, tag: Tag, command: Command) {
        self.engine.submit(tag, command);
    }

    /// Does all that can be done now, reports the commands that have ended to `finish`, and returns
    /// how long the thread may sleep.
    pub fn turn(
        &mut self,
        is_readable: bool,
        mut finish: impl FnMut(Tag, Result<(), IoError>),
    ) -> Duration {
        let now = Instant::now();
        if is_readable {
            self.poll_ready(now);
        }
        if now >= self.last_tick + self.tick() {
            self.last_tick = now;
            self.donors().for_each(|donor| self.poll(donor, now));
        }
        let retry = self.engine.advance(now, &mut self.buffers);
        while let Some(action) = self.engine.next_action() {
            match action {
                Action::Finish { tag, result } => finish(tag, result),
                Action::Transfer { tag, donor, direction, local, remote } => {
                    let line = self.lines[donor.0].as_mut().expect("the link is up");
                    let local = self.buffers.lend(tag, local);
                    line.connection.start(Transfer { tag, direction, local, remote });
                }
            }
        }
        self.donors().for_each(|donor| self.flush(donor, now));
        let until_tick = self.last_tick + self.tick() - now;
        retry.map_or(until_tick, |retry| retry.min(until_tick))
    }

    fn tick(&self) -> Duration {
        if self.engine.is_busy() { BUSY_TICK } else { IDLE_TICK }
    }

    fn donors(&self) -> impl Iterator<Item = DonorIndex> + use<> {
        (0..self.lines.len()).map(DonorIndex)
    }

    fn poll_ready(&mut self, now: Instant) {
        let mut events = [MaybeUninit::uninit(); 128];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for event in events {
            match { event.data }.u64() {
                MAILBOX => self.read_notices(now),
                donor => self.poll(DonorIndex(index(donor)), now),
            }
        }
    }

    fn read_notices(&mut self, now: Instant) {
        let _ = rustix::io::read(&self.mailbox.bell, &mut [0; 8]);
        while let Ok(notice) = self.notices.try_recv() {
            match notice {
                Notice::Connected(donor, line) => self.install(donor, line, now),
                Notice::HungUp(donor) => self.break_off(donor, Fault::HungUp, now),
                Notice::Halted(donor) => self.engine.link_halted(donor),
            }
        }
    }

    fn install(&mut self, donor: DonorIndex, line: Line, now: Instant) {
        let data = epoll::EventData::new_u64(donor.0 as u64);
        let events = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
        let added = epoll::add(&self.epoll, &line.connection, data, events);
        self.lines[donor.0] = Some(line);
        self.engine.link_up(donor, now);
        if let Err(errno) = added {
            self.break_off(donor, Fault::Local(errno.raw_os_error().unsigned_abs()), now);
        }
    }

    fn poll(&mut self, donor: DonorIndex, now: Instant) {
        if let Some(Line { connection, .. }) = &mut self.lines[donor.0]
            && let Err(fault) =
                connection.poll(now, &mut |tag| self.engine.transfer_done(tag, donor))
        {
            self.break_off(donor, fault, now);
        }
    }

    fn flush(&mut self, donor: DonorIndex, now: Instant) {
        if let Some(Line { connection, .. }) = &mut self.lines[donor.0]
            && let Err(fault) = connection.flush(now)
        {
            self.break_off(donor, fault, now);
        }
    }

    fn break_off(&mut self, donor: DonorIndex, fault: Fault, now: Instant) {
        let Some(line) = self.lines[donor.0].take() else { return };
        let _ = epoll::delete(&self.epoll, &line.connection);
        self.engine.link_broke(donor, fault, now);
        let _ = self.halter.try_send(Broken { line, fault, donor, mailbox: self.mailbox() });
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl engine::Buffers for Buffers {
    fn get(&mut self, tag: Tag) -> &mut [u8] {
        self.get_mut(tag)
    }
}

impl Mailbox {
    /// Never blocks. A queue that has ended needs no notice.
    pub(crate) fn send(&self, notice: Notice) {
        let _ = self.notices.try_send(notice);
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}
