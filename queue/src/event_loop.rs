//! One queue's event loop: waits on `epoll` for its connections and for notices from other threads.
//!
//! A page's path starts here. A front end calls [`Queue::submit`] and then [`Queue::turn`], which
//! collects finished transfers and lets the [`QueueCore`] (`core.rs`) do the rest.
//!
//! Nothing here blocks or allocates. So a connection that breaks is handed to the halter thread,
//! which stops it from touching the buffers, and the control thread sends a new one through the
//! mailbox.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use rustix::event::{Timespec, epoll};
use swapmeet_host::{AdaptivePoll, EventFd, harden};
use swapmeet_transport::{Connection, Fault, Memory, Tag};

use crate::api::{Command, DonorIndex, IoError, Op};
use crate::core::{Broken, QueueCore};
use crate::halter::Halter;
use crate::mailbox::{Mailbox, Notice, ReturnChannel};
use crate::page_faults::PageFaults;
use crate::traffic::{Counters, Stopwatch};
use crate::units::to_usize;
use crate::write_window::WriteWindow;

/// The mailbox's key in `epoll`. A connection's key is its donor's index.
const MAILBOX: u64 = u64::MAX;

/// Serves one thread's share of a volume's requests, each under a tag with its own buffer.
///
/// Call [`turn`](Self::turn) after submitting, when the queue's descriptor ([`AsFd`]) is readable,
/// and when the time that the last turn returned is up.
pub struct Queue {
    core: QueueCore,
    /// By donor index: the channel that tells the task which made the current connection when that
    /// connection has broken and been halted, so that the task makes a new one.
    reconnectors: Box<[Option<ReturnChannel>]>,
    /// A connection that is to replace a working one. See [`Notice::Standby`].
    standby: Option<(DonorIndex, Box<dyn Connection>, ReturnChannel)>,
    epoll: OwnedFd,
    mailbox: Mailbox,
    notices: Receiver<Notice>,
    halter: Halter,
    /// Wakes the control thread.
    controller: EventFd,
    /// True while the thread has given up real-time scheduling. See [`Self::relax`].
    is_relaxed: bool,
    /// True if the queue's thread starts out with real-time scheduling.
    is_real_time: bool,
    faults: PageFaults,
    /// True if a read has been submitted since the last turn.
    has_new_read: bool,
    /// How many commands are unfinished.
    commands: usize,
    /// True if the latest command is a read, and found no other unfinished.
    is_read_alone: bool,
    /// True if the last turn left the readable descriptor for this one. See [`Self::collect`].
    is_still_readable: bool,
    stopwatch: Stopwatch,
    adaptive_poll: AdaptivePoll,
    /// True while the thread busy-polls instead of sleeping. A real-time thread never does, because
    /// it would keep every ordinary thread off its CPU.
    is_polling: bool,
}

impl Queue {
    /// Wraps `core`. The queue notifies `controller` when its engine has news, and notes its
    /// reads in the volume's `faults`.
    pub fn new(
        core: QueueCore,
        halter: Halter,
        controller: EventFd,
        faults: PageFaults,
    ) -> io::Result<Self> {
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
            standby: None,
            epoll,
            mailbox,
            notices,
            halter,
            controller,
            is_relaxed: false,
            is_real_time: harden::is_real_time(),
            faults,
            has_new_read: false,
            commands: 0,
            is_read_alone: false,
            is_still_readable: false,
            stopwatch: Stopwatch::new(),
            adaptive_poll: AdaptivePoll::default(),
            is_polling: false,
        })
    }

    /// A handle by which other threads give the queue connections, and wake it.
    pub fn mailbox(&self) -> Mailbox {
        self.mailbox.clone()
    }

    /// The queue's traffic counters: first for reads, then for writes.
    pub fn counters(&self) -> Arc<[Counters; 2]> {
        self.stopwatch.counters.clone()
    }

    /// The memory that this queue's transfers use, which its connections must be able to reach.
    pub fn memory(&self) -> Memory {
        self.core.memory()
    }

    /// The window of writes that this queue's connections should have, if any.
    pub fn write_window(&self) -> Option<WriteWindow> {
        let (min_pages, tags) = (self.core.write_window_pages()?, self.memory().tags());
        Some(WriteWindow { min_pages, tags, faults: self.faults.clone() })
    }

    /// The address of a tag's buffer. The buffer belongs to the queue from a command's submission
    /// to its end, and to the front end at all other times. A read may end in another buffer than
    /// it began with, so ask again after each command.
    pub fn buffer_address(&self, tag: Tag) -> *const u8 {
        self.core.buffers.address(tag)
    }

    /// A tag's buffer, for the front end to use while the tag has no command.
    ///
    /// # Panics
    /// If a transfer is using the buffer.
    pub fn buffer(&mut self, tag: Tag) -> &mut [u8] {
        self.core.buffers.get_mut(tag)
    }

    /// Passes `command` to the engine, to be started by the next [`turn`](Self::turn). `tag` and
    /// its buffer are in use until a turn reports the command's end.
    ///
    /// # Panics
    /// If the tag is in use.
    pub fn submit(&mut self, tag: Tag, command: Command) {
        self.has_new_read |= command.op == Op::Read;
        self.is_read_alone = command.op == Op::Read && self.commands == 0;
        self.commands += 1;
        self.stopwatch.submit(tag, &command);
        self.core.submit(tag, command);
    }

    /// Notes that the kernel is swapping out to the volume, whose reads are then page faults.
    pub fn note_swap_out(&self) {
        self.faults.note_swap_out();
    }

    /// Collects finished transfers, starts new ones, and reports the commands that have ended to
    /// `finish`. `is_readable` says whether the queue's descriptor is readable. Returns how long
    /// the thread may sleep.
    pub fn turn(
        &mut self,
        is_readable: bool,
        mut finish: impl FnMut(Tag, Result<(), IoError>),
    ) -> Duration {
        let now = Instant::now();
        if std::mem::take(&mut self.has_new_read) {
            self.faults.note_read(now);
        }
        self.core.expect_faults(self.faults.are_expected(now));
        self.collect(is_readable, now);
        self.switch_if_drained(now);
        let mut has_worked = self.stopwatch.start(now);
        let sleep = self.core.turn(now, |tag, result| {
            self.commands -= 1;
            has_worked |= self.stopwatch.stop(tag, result.is_err(), now);
            finish(tag, result);
        });
        self.is_polling = (self.is_relaxed || !self.is_real_time)
            && self.adaptive_poll.poll_again(has_worked, now);
        while let Some(broken) = self.core.take_broken() {
            let _ = broken.connection.fd().map(|fd| epoll::delete(&self.epoll, fd));
            let reconnector = self.reconnectors[broken.donor.0].take();
            if let Some((donor, unused, channel)) = self.standby.take_if(|it| it.0 == broken.donor)
            {
                self.retire(donor, unused, Some(channel));
            }
            self.halter.halt(broken, reconnector, Some(self.mailbox()));
        }
        if self.core.take_news_for_controller() {
            self.controller.notify();
        }
        if self.is_polling || self.is_still_readable { Duration::ZERO } else { sleep }
    }

    /// Turns off this thread's real-time scheduling until a connection needs it again.
    ///
    /// Real-time scheduling lets a thread allocate from the kernel's memory reserve, which TCP
    /// needs in order to send when memory has run out. But a real-time thread preempts whoever
    /// submits a request, and so never gets requests in batches.
    pub fn relax(&mut self) {
        if !self.is_relaxed && self.core.sends_without_allocating() {
            harden::set_reach_into_reserve(false);
            self.is_relaxed = true;
        }
    }

    /// Collects the finished transfers, and any notices.
    ///
    /// Clearing the descriptor and arming an RDMA connection again takes three system calls. A lone
    /// read, such as a page fault, need not wait for those, so they are left to the next turn.
    fn collect(&mut self, is_readable: bool, now: Instant) {
        if std::mem::take(&mut self.is_still_readable) {
            self.poll_ready(now);
        } else if is_readable {
            self.is_still_readable = self.is_read_alone && self.core.poll_without_syscall(now);
            if !self.is_still_readable {
                self.poll_ready(now);
            }
        } else if self.is_polling {
            self.core.poll_without_syscall(now);
        }
    }

    /// Handles each connection that `epoll` reports as ready, and the mailbox. Never waits.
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
                Notice::Standby(donor, connection, channel) => match self.core.drain(donor) {
                    true => self.standby = Some((donor, connection, channel)),
                    false => self.retire(donor, connection, Some(channel)),
                },
                Notice::HungUp(donor) => self.core.break_off(donor, Fault::HungUp, now),
                Notice::Halted(donor) => self.core.halted(donor),
            }
        }
    }

    /// Starts to use a new connection.
    fn install(&mut self, donor: DonorIndex, connection: Box<dyn Connection>, now: Instant) {
        let watched = self.watch(donor, &*connection);
        self.core.connected(donor, connection, now);
        watched.unwrap_or_else(|fault| self.core.break_off(donor, fault, now));
    }

    /// Puts the standby in the place of its donor's connection, once that is idle.
    fn switch_if_drained(&mut self, now: Instant) {
        let standby = self.standby.take_if(|_| self.core.is_drained());
        let Some((donor, mut connection, channel)) = standby else { return };
        let watched = self.watch(donor, &*connection);
        self.core.swap(donor, &mut connection);
        let _ = connection.fd().map(|fd| epoll::delete(&self.epoll, fd));
        let old_channel = self.reconnectors[donor.0].replace(channel);
        self.retire(donor, connection, old_channel);
        watched.unwrap_or_else(|fault| self.core.break_off(donor, fault, now));
    }

    /// Hands back a connection that has no transfers.
    fn retire(&self, donor: DonorIndex, idle: Box<dyn Connection>, channel: Option<ReturnChannel>) {
        self.halter.halt(Broken { donor, connection: idle, fault: Fault::REPLACED }, channel, None);
    }

    /// Has `epoll` watch a new connection, and takes real-time scheduling again if that needs it.
    fn watch(&mut self, donor: DonorIndex, connection: &dyn Connection) -> Result<(), Fault> {
        if connection.allocates_to_send() && std::mem::take(&mut self.is_relaxed) {
            harden::set_reach_into_reserve(true);
        }
        let data = epoll::EventData::new_u64(donor.0 as u64);
        let events = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
        let added = connection.fd().map_or(Ok(()), |fd| epoll::add(&self.epoll, fd, data, events));
        added.map_err(|errno| Fault::Local(errno.raw_os_error().unsigned_abs()))
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
