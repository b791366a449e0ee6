//! One queue's engine with its buffers and connections. It makes no system call of its own.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_transport::{Buffers, Connection, Fault, Tag, Transfer};

use crate::engine::{self, Action, Command, Engine, IoError};
use crate::map::{DonorIndex, Map};

/// How often every connection is polled, in case a wake-up was lost or a deadline has passed.
const BUSY_TICK: Duration = Duration::from_millis(25);
const IDLE_TICK: Duration = Duration::from_millis(500);

/// Carries out what a queue's engine decides.
pub struct Lines {
    engine: Engine,
    /// The donors that have one, in no order.
    connections: Vec<(DonorIndex, Box<dyn Connection>)>,
    broken: VecDeque<Broken>,
    /// The front end's while their tags are free.
    pub buffers: Buffers,
    last_tick: Instant,
}

/// A connection that must be halted. Call [`Lines::halted`] afterwards.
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

impl Lines {
    /// It has no connections yet.
    pub fn new(map: Arc<Map>, spec: QueueSpec, now: Instant) -> io::Result<Self> {
        Ok(Self {
            connections: Vec::with_capacity(map.seats()),
            broken: VecDeque::with_capacity(map.seats()),
            engine: Engine::new(map, spec),
            buffers: Buffers::new(spec.tags, spec.buffer_bytes)?,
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

    /// Does all that can be done now, reports the commands that have ended to `finish`, and returns
    /// how soon to call again even without news.
    pub fn turn(
        &mut self,
        now: Instant,
        mut finish: impl FnMut(Tag, Result<(), IoError>),
    ) -> Duration {
        if now >= self.last_tick + self.tick() {
            self.last_tick = now;
            for place in (0..self.connections.len()).rev() {
                self.poll(self.connections[place].0, now);
            }
        }
        let retry = self.engine.advance(now, &mut self.buffers);
        while let Some(action) = self.engine.next_action() {
            match action {
                Action::Finish { tag, result } => finish(tag, result),
                Action::Transfer { tag, donor, direction, local, remote } => {
                    let place = self.place_of(donor).expect("the link is up");
                    let local = self.buffers.lend(tag, local);
                    self.connections[place].1.start(Transfer { tag, direction, local, remote });
                }
            }
        }
        for place in (0..self.connections.len()).rev() {
            if let Err(fault) = self.connections[place].1.flush(now) {
                self.break_off(self.connections[place].0, fault, now);
            }
        }
        let until_tick = self.last_tick + self.tick() - now;
        retry.map_or(until_tick, |retry| retry.min(until_tick))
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

impl engine::Buffers for Buffers {
    fn get(&mut self, tag: Tag) -> &mut [u8] {
        self.get_mut(tag)
    }
}
