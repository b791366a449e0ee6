//! One queue's engine with its buffers and connections. It makes no system call of its own.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_transport::{Buffers, Connection, Fault, Memory, Tag, Transfer};

use crate::engine::{Command, IoError, MirrorEngine};
use crate::map::{DonorIndex, Map};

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
    pub(crate) seats: usize,
    /// How many commands have yet to end.
    in_flight: u16,
    last_tick: Instant,
}

/// An engine: that of a firm volume, or that of a cache.
pub(crate) trait Engine: Send {
    /// # Panics
    /// If the tag is in use.
    fn submit(&mut self, tag: Tag, command: Command);
    fn transfer_done(&mut self, tag: Tag, donor: DonorIndex);
    fn link_up(&mut self, donor: DonorIndex, now: Instant);
    /// Its transfers stay in flight until [`Self::link_halted`].
    fn link_broke(&mut self, donor: DonorIndex, fault: Fault, now: Instant);
    /// The broken link's transfers have failed, and their buffers are free.
    fn link_halted(&mut self, donor: DonorIndex);
    /// Takes every request as far as it can go. Returns how soon to call again even without news.
    fn turn(
        &mut self,
        now: Instant,
        buffers: &mut Buffers,
        act: &mut dyn FnMut(Order),
    ) -> Option<Duration>;
    /// Whether anything has happened since the last call that should not wait for its next poll.
    fn take_news_for_controller(&mut self) -> bool;
    /// What its transfers use.
    fn memory(&self, buffers: &Buffers) -> Memory {
        buffers.memory()
    }
}

/// What an engine wants done.
pub(crate) enum Order {
    /// With a donor whose link is up.
    Start(DonorIndex, Transfer),
    Finish(Tag, Result<(), IoError>),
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

/// Which queue it is, and how it works.
#[derive(Clone, Copy)]
pub struct QueueSpec {
    /// Its number among the map's.
    pub number: u16,
    /// How many commands it takes at once.
    pub tags: Tag,
    /// The size of each tag's buffer.
    pub buffer_bytes: usize,
    /// How long a command may wait for donors, if not for ever.
    pub timeout: Option<Duration>,
}

impl QueueCore {
    /// It has no connections yet.
    pub fn new(map: Arc<Map>, spec: QueueSpec, now: Instant) -> io::Result<Self> {
        Self::with(Box::new(MirrorEngine::new(map.clone(), spec)), map.seats(), spec, now)
    }

    pub(crate) fn with(
        engine: Box<dyn Engine>,
        seats: usize,
        spec: QueueSpec,
        now: Instant,
    ) -> io::Result<Self> {
        Ok(Self {
            connections: Vec::with_capacity(seats),
            broken: VecDeque::with_capacity(seats),
            engine,
            seats,
            buffers: Buffers::new(spec.tags, spec.buffer_bytes)?,
            in_flight: 0,
            last_tick: now,
        })
    }

    /// Accepts a command on a tag that is free.
    pub fn submit(&mut self, tag: Tag, command: Command) {
        self.in_flight += 1;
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
    pub(crate) fn glance(&mut self, now: Instant) {
        for place in (0..self.connections.len()).rev() {
            let (donor, connection) = &mut self.connections[place];
            let donor = *donor;
            if let Err(fault) =
                connection.glance(now, &mut |tag| self.engine.transfer_done(tag, donor))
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
        let retry = self.engine.turn(now, &mut self.buffers, &mut |order| match order {
            Order::Finish(tag, result) => {
                self.in_flight -= 1;
                finish(tag, result);
            }
            Order::Start(donor, transfer) => {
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

    pub(crate) fn memory(&self) -> Memory {
        self.engine.memory(&self.buffers)
    }

    pub(crate) fn take_news_for_controller(&mut self) -> bool {
        self.engine.take_news_for_controller()
    }

    /// Whether it has connections, and can send on all of them with no new kernel memory.
    pub(crate) fn sends_for_free(&self) -> bool {
        !self.connections.is_empty()
            && self.connections.iter().all(|(_, it)| !it.allocates_to_send())
    }

    fn tick(&self) -> Duration {
        if self.in_flight > 0 { BUSY_TICK } else { IDLE_TICK }
    }

    fn place_of(&self, donor: DonorIndex) -> Option<usize> {
        self.connections.iter().position(|(connected, _)| *connected == donor)
    }
}
