//! The loop of one queue thread: waits for its connections, and for word from the control side.
//!
//! Nothing here blocks or allocates. A connection that breaks is halted by a helper thread, and the
//! control side sends a new one.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use rustix::event::{Timespec, epoll};
use swapmeet_host::{AdaptivePoll, EventFd, harden};
use swapmeet_transport::{Connection, Fault, Memory, Tag};

use crate::api::{Command, DonorIndex, IoError};
use crate::core::QueueCore;
use crate::halter::Halter;
use crate::mailbox::{Mailbox, Notice, ReturnChannel};
use crate::traffic::{Counters, Stopwatch};
use crate::units::to_usize;

/// In `epoll`, connections go by their donor's index, and the mailbox by this.
const MAILBOX: u64 = u64::MAX;

/// Serves one thread's share of a volume's requests, each under a tag with its own buffer.
///
/// Call [`turn`](Self::turn) after submitting, when the descriptor is readable, and when the time
/// that the last turn returned is up.
pub struct Queue {
    core: QueueCore,
    /// By donor.
    reconnectors: Box<[Option<ReturnChannel>]>,
    epoll: OwnedFd,
    mailbox: Mailbox,
    notices: Receiver<Notice>,
    halter: Halter,
    /// Wakes the control thread.
    controller: EventFd,
    /// Whether its thread has given up real-time scheduling.
    is_relaxed: bool,
    /// Whether its thread starts out with that.
    is_real_time: bool,
    stopwatch: Stopwatch,
    adaptive_poll: AdaptivePoll,
    is_polling: bool,
}

impl Queue {
    /// Wraps `core`. The queue notifies `controller` when its engine has news.
    pub fn new(core: QueueCore, halter: Halter, controller: EventFd) -> io::Result<Self> {
        let (mailbox, notices) = Mailbox::new(core.max_donors())?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(
            &epoll,
            &mailbox.event_fd,
            epoll::EventData::new_u64(MAILBOX),
            epoll::EventFlags::IN,
        )?;
        Ok(Self {
            reconnectors: (0..core.max_donors()).map(|_| None).collect(),
            core,
            epoll,
            mailbox,
            notices,
            halter,
            controller,
            is_relaxed: false,
            is_real_time: harden::is_real_time(),
            stopwatch: Stopwatch::new(),
            adaptive_poll: AdaptivePoll::default(),
            is_polling: false,
        })
    }

    /// The way to give the queue connections, and to wake it.
    pub fn mailbox(&self) -> Mailbox {
        self.mailbox.clone()
    }

    /// The counters of its reads and of its writes.
    pub fn counters(&self) -> Arc<[Counters; 2]> {
        self.stopwatch.counters.clone()
    }

    /// The memory that its connections must be able to reach.
    pub fn memory(&self) -> Memory {
        self.core.memory()
    }

    /// Where a tag's buffer is. It is the queue's from the command's submission to its end, and
    /// the front end's at all other times.
    pub fn buffer_address(&self, tag: Tag) -> *const u8 {
        self.core.buffers.address(tag)
    }

    /// A tag's buffer, while it is the front end's.
    ///
    /// # Panics
    /// If a transfer is using it.
    pub fn buffer(&mut self, tag: Tag) -> &mut [u8] {
        self.core.buffers.get_mut(tag)
    }

    /// Accepts a command.
    ///
    /// # Panics
    /// If the tag is in use.
    pub fn submit(&mut self, tag: Tag, command: Command) {
        self.stopwatch.submit(tag, &command);
        self.core.submit(tag, command);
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
        } else if self.is_polling {
            self.core.poll_without_syscall(now);
        }
        let mut has_worked = self.stopwatch.start(now);
        let sleep = self.core.turn(now, |tag, result| {
            has_worked |= self.stopwatch.stop(tag, result.is_err(), now);
            finish(tag, result);
        });
        self.is_polling = (self.is_relaxed || !self.is_real_time)
            && self.adaptive_poll.poll_again(has_worked, now);
        while let Some(broken) = self.core.take_broken() {
            let _ = broken.connection.fd().map(|fd| epoll::delete(&self.epoll, fd));
            let reconnector = self.reconnectors[broken.donor.0].take();
            self.halter.halt(broken, reconnector, self.mailbox());
        }
        if self.core.take_news_for_controller() {
            self.controller.notify();
        }
        if self.is_polling { Duration::ZERO } else { sleep }
    }

    /// Gives up this thread's reach into the kernel's reserve, for as long as no connection needs it.
    /// A real-time thread preempts whoever submits a request, and so never gets a batch of them.
    pub fn relax(&mut self) {
        if !self.is_relaxed && self.core.sends_for_free() {
            harden::set_reach_into_reserve(false);
            self.is_relaxed = true;
        }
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
                donor => self.core.poll(DonorIndex(to_usize(donor)), now),
            }
        }
    }

    fn read_notices(&mut self, now: Instant) {
        self.mailbox.event_fd.clear();
        while let Ok(notice) = self.notices.try_recv() {
            match notice {
                Notice::Connected(donor, connection, reconnector) => {
                    self.reconnectors[donor.0] = Some(reconnector);
                    self.install(donor, connection, now);
                }
                Notice::HungUp(donor) => self.core.break_off(donor, Fault::HungUp, now),
                Notice::Halted(donor) => self.core.halted(donor),
            }
        }
    }

    fn install(&mut self, donor: DonorIndex, connection: Box<dyn Connection>, now: Instant) {
        if connection.allocates_to_send() && std::mem::take(&mut self.is_relaxed) {
            harden::set_reach_into_reserve(true);
        }
        let data = epoll::EventData::new_u64(donor.0 as u64);
        let events = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
        let added = connection.fd().map(|fd| epoll::add(&self.epoll, fd, data, events));
        self.core.connected(donor, connection, now);
        if let Some(Err(errno)) = added {
            self.core.break_off(donor, Fault::Local(errno.raw_os_error().unsigned_abs()), now);
        }
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
