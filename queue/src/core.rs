//! One queue's engine with its buffers and connections. It makes no system call of its own.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use swapmeet_transport::{Buffers, Connection, Fault, Memory, Tag};

use crate::api::{Action, Command, DonorIndex, Engine, IoError};

/// How often every connection is polled, in case a wake-up was lost or a deadline has passed.
const BUSY_TICK: Duration = Duration::from_millis(25);
const IDLE_TICK: Duration = Duration::from_millis(500);

/// Carries out what a queue's engine decides.
pub struct QueueCore {
    engine: Box<dyn Engine>,
    /// The donors that have one, in no order.
    connections: Vec<(DonorIndex, Box<dyn Connection>)>,
    broken: VecDeque<Broken>,
    /// The front end's while their tags are free.
    pub buffers: Buffers,
    /// The most donors that it can have.
    max_donors: usize,
    last_tick: Instant,
}

/// A connection that must be halted. Call [`QueueCore::halted`] afterwards.
pub struct Broken {
    /// Where it went.
    pub donor: DonorIndex,
    /// It still has loans.
    pub connection: Box<dyn Connection>,
    /// What happened.
    pub fault: Fault,
}

impl QueueCore {
    /// A queue with no connections yet, and `tags` buffers of `buffer_bytes` each.
    pub fn new(
        engine: Box<dyn Engine>,
        max_donors: usize,
        (tags, buffer_bytes): (Tag, usize),
        now: Instant,
    ) -> io::Result<Self> {
        Ok(Self {
            connections: Vec::with_capacity(max_donors),
            broken: VecDeque::with_capacity(max_donors),
            engine,
            max_donors,
            buffers: Buffers::new(tags, buffer_bytes)?,

            last_tick: now,
        })
    }

    /// Accepts a command on a tag that is free.
    pub fn submit(&mut self, tag: Tag, command: Command) {
        self.engine.submit(tag, command);
    }

    /// Takes a connection to a donor whose last one, if any, has been halted.
    pub fn connected(&mut self, donor: DonorIndex, connection: Box<dyn Connection>, now: Instant) {
        self.connections.push((donor, connection));
        self.engine.link_up(donor, now);
    }

    /// Gives up the connection to `donor`, if there is one.
    pub fn break_off(&mut self, donor: DonorIndex, fault: Fault, now: Instant) {
        if let Some(place) = self.place_of(donor) {
            let (donor, connection) = self.connections.swap_remove(place);
            self.engine.link_broke(donor, fault, now);
            self.broken.push_back(Broken { donor, connection, fault });
        }
    }

    /// The next connection that has been given up.
    pub fn take_broken(&mut self) -> Option<Broken> {
        self.broken.pop_front()
    }

    /// The broken connection to `donor` has returned its loans.
    pub fn halted(&mut self, donor: DonorIndex) {
        self.engine.link_halted(donor);
    }

    /// Takes in what has come from `donor`.
    pub fn poll(&mut self, donor: DonorIndex, now: Instant) {
        if let Some(place) = self.place_of(donor)
            && let Err(fault) = self.connections[place]
                .1
                .poll(now, &mut |tag| self.engine.transfer_done(tag, donor))
        {
            self.break_off(donor, fault, now);
        }
    }

    /// Takes in what can be had with no system call.
    pub(crate) fn poll_without_syscall(&mut self, now: Instant) {
        for place in (0..self.connections.len()).rev() {
            let (donor, connection) = &mut self.connections[place];
            let donor = *donor;
            if let Err(fault) = connection
                .poll_without_syscall(now, &mut |tag| self.engine.transfer_done(tag, donor))
            {
                self.break_off(donor, fault, now);
            }
        }
    }

    /// Does all that can be done now, reports the commands that have ended to `finish`, and returns
    /// how soon to call again even without news.
    pub fn turn(
        &mut self,
        now: Instant,
        mut finish: impl FnMut(Tag, Result<(), IoError>),
    ) -> Duration {
        let mut since_tick = now - self.last_tick;
        if since_tick >= self.tick() {
            (self.last_tick, since_tick) = (now, Duration::ZERO);
            for place in (0..self.connections.len()).rev() {
                self.poll(self.connections[place].0, now);
            }
        }
        let retry = self.engine.turn(now, &mut self.buffers, &mut |action| match action {
            Action::Finish(tag, result) => finish(tag, result),
            Action::Start(donor, transfer) => {
                let link = self.connections.iter_mut().find(|(connected, _)| *connected == donor);
                link.expect("the link is up").1.start(transfer);
            }
        });
        for place in (0..self.connections.len()).rev() {
            if let Err(fault) = self.connections[place].1.flush(now) {
                self.break_off(self.connections[place].0, fault, now);
            }
        }
        let until_tick = self.tick().saturating_sub(since_tick);
        retry.map_or(until_tick, |retry| retry.min(until_tick))
    }

    /// The most donors that the queue can be connected to.
    pub fn max_donors(&self) -> usize {
        self.max_donors
    }

    pub(crate) fn memory(&self) -> Memory {
        self.engine.memory(&self.buffers)
    }

    /// True if the engine has news that the controller should see at once.
    pub fn take_news_for_controller(&mut self) -> bool {
        self.engine.take_news_for_controller()
    }

    /// Whether it has connections, and can send on all of them with no new kernel memory.
    pub(crate) fn sends_for_free(&self) -> bool {
        !self.connections.is_empty()
            && self.connections.iter().all(|(_, it)| !it.allocates_to_send())
    }

    fn tick(&self) -> Duration {
        if self.engine.is_busy() { BUSY_TICK } else { IDLE_TICK }
    }

    fn place_of(&self, donor: DonorIndex) -> Option<usize> {
        self.connections.iter().position(|(connected, _)| *connected == donor)
    }
}
