//! Joins one queue's engine to its buffers and connections.
//!
//! [`QueueCore`] passes commands and finished transfers to the layout's [`Engine`], and starts the
//! transfers that the engine asks for. It makes no system call of its own, so the simulator can run
//! it. For swap and named volumes, a page's path goes on in `layouts/mirror/src/engine/mod.rs`.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use swapmeet_transport::{Buffers, Connection, Fault, Memory, Tag, Transfer};

use crate::api::{Action, Command, DonorIndex, Engine, IoError};

/// How often the connections with transfers are polled while a command is unfinished, in case a
/// wake-up was lost or a deadline has passed.
pub const BUSY_TICK: Duration = Duration::from_millis(25);
/// How often they are polled while the queue has no command.
const IDLE_TICK: Duration = Duration::from_millis(500);
/// The idle connections are polled too, which has them probe their donors. The pause between those
/// *sweeps* is this long for each connection, so that more donors cost no more CPU time.
const SWEEP_PAUSE_EACH: Duration = Duration::from_millis(125);
/// The longest pause between sweeps, which bounds how long a donor's silence goes unnoticed.
const MAX_SWEEP_PAUSE: Duration = Duration::from_secs(4);

/// Carries out what a queue's engine decides.
pub struct QueueCore {
    engine: Box<dyn Engine>,
    /// The working connections, at most one for each donor, in no order.
    connections: Vec<(DonorIndex, Box<dyn Connection>)>,
    /// The connections that have broken, until [`Self::take_broken`] hands them out to be halted:
    /// stopped, so that they no longer touch any buffer.
    broken: VecDeque<Broken>,
    /// One buffer for each tag, and then any spares of the engine's. The front end may use a tag's
    /// buffer while that tag has no command.
    pub buffers: Buffers,
    /// The most donors that the queue can be connected to.
    max_donors: usize,
    last_tick: Instant,
    next_sweep: Instant,
    /// The donor whose connection is being replaced, and so gets no more transfers.
    draining: Option<DonorIndex>,
    /// The transfers that wait for that donor's next connection.
    held: Vec<Transfer>,
}

/// A broken connection, which must be halted so that nothing touches its buffers any more. Call
/// [`QueueCore::halted`] afterwards.
pub struct Broken {
    /// The donor at the other end of the connection.
    pub donor: DonorIndex,
    /// The connection, whose transfers may still be using their buffers.
    pub connection: Box<dyn Connection>,
    /// Why the connection broke.
    pub fault: Fault,
}

impl QueueCore {
    /// A queue with no connections yet, and `buffers` of `buffer_bytes` each.
    pub fn new(
        engine: Box<dyn Engine>,
        max_donors: usize,
        (buffers, buffer_bytes): (Tag, usize),
        now: Instant,
    ) -> io::Result<Self> {
        let buffers = Buffers::new(buffers, buffer_bytes)?;
        Ok(Self {
            draining: None,
            held: Vec::with_capacity(engine.memory(&buffers).tags()),
            connections: Vec::with_capacity(max_donors),
            broken: VecDeque::with_capacity(max_donors),
            engine,
            max_donors,
            buffers,
            last_tick: now,
            next_sweep: now,
        })
    }

    /// Passes `command` to the engine, to be started by a later [`Self::turn`]. `tag` must be free,
    /// and is in use until a turn reports the command's end.
    pub fn submit(&mut self, tag: Tag, command: Command) {
        self.engine.submit(tag, command);
    }

    /// Starts to use a new connection to `donor`. Any earlier connection to that donor must have
    /// been reported to [`Self::halted`].
    pub fn connected(&mut self, donor: DonorIndex, connection: Box<dyn Connection>, now: Instant) {
        self.connections.push((donor, connection));
        self.engine.link_up(donor, now);
    }

    /// Stops using the connection to `donor`, if there is one, and sets it aside for
    /// [`Self::take_broken`].
    pub fn break_off(&mut self, donor: DonorIndex, fault: Fault, now: Instant) {
        if let Some(position) = self.position_of(donor) {
            self.release_held(position);
            let (donor, connection) = self.connections.swap_remove(position);
            self.engine.link_broke(donor, fault, now);
            self.broken.push_back(Broken { donor, connection, fault });
        }
    }

    /// Holds back new transfers with `donor`, so that its connection becomes idle. Returns false if
    /// there is no connection.
    pub(crate) fn drain(&mut self, donor: DonorIndex) -> bool {
        self.draining = self.position_of(donor).map(|_| donor);
        self.draining.is_some()
    }

    /// True if the connection that [`Self::drain`] has named has no transfer left.
    pub(crate) fn is_drained(&self) -> bool {
        let position = self.draining.and_then(|donor| self.position_of(donor));
        position.is_some_and(|position| self.connections[position].1.is_idle())
    }

    /// Swaps `connection` with the one to `donor`, which must have been drained. No write is in
    /// flight that could land late, so nothing needs fencing, and the engine need not know.
    pub(crate) fn swap(&mut self, donor: DonorIndex, connection: &mut Box<dyn Connection>) {
        if let Some(position) = self.position_of(donor) {
            std::mem::swap(&mut self.connections[position].1, connection);
            self.release_held(position);
        }
    }

    /// Ends the draining of the connection at `position`, and gives it the transfers that waited.
    fn release_held(&mut self, position: usize) {
        let (donor, connection) = &mut self.connections[position];
        if self.draining.take_if(|draining| draining == donor).is_some() {
            self.held.drain(..).for_each(|transfer| connection.start(transfer));
        }
    }

    /// Removes and returns the next broken connection, for the caller to get halted (see
    /// [`Broken`]).
    pub fn take_broken(&mut self) -> Option<Broken> {
        self.broken.pop_front()
    }

    /// Tells the engine that the broken connection to `donor` has been halted, so its transfers no
    /// longer use their buffers.
    pub fn halted(&mut self, donor: DonorIndex) {
        self.engine.link_halted(donor);
    }

    /// Tells the engine of the transfers that have finished on the connection to `donor`. Breaks
    /// the connection off if it has failed.
    pub fn poll(&mut self, donor: DonorIndex, now: Instant) {
        if let Some(position) = self.position_of(donor)
            && let Err(fault) = self.connections[position]
                .1
                .poll(now, &mut |tag| self.engine.transfer_done(tag, donor))
        {
            self.break_off(donor, fault, now);
        }
    }

    /// Tells the engine of the finished transfers, on any connection, that can be seen without a
    /// system call. Returns true if there were any.
    pub(crate) fn poll_without_syscall(&mut self, now: Instant) -> bool {
        let mut has_found = false;
        for position in (0..self.connections.len()).rev() {
            let (donor, connection) = &mut self.connections[position];
            let donor = *donor;
            let polled = connection.poll_without_syscall(now, &mut |tag| {
                has_found = true;
                self.engine.transfer_done(tag, donor);
            });
            if let Err(fault) = polled {
                self.break_off(donor, fault, now);
            }
        }
        has_found
    }

    pub(crate) fn expect_faults(&mut self, are_expected: bool) {
        self.engine.expect_faults(are_expected);
    }

    /// Lets the engine advance its commands, sends the transfers that it starts, and reports the
    /// commands that have ended to `finish`. Returns how soon to call again even if no event comes.
    pub fn turn(
        &mut self,
        now: Instant,
        mut finish: impl FnMut(Tag, Result<(), IoError>),
    ) -> Duration {
        let mut since_tick = now - self.last_tick;
        if since_tick >= self.tick() {
            (self.last_tick, since_tick) = (now, Duration::ZERO);
            self.poll_on_tick(now);
        }
        let retry = self.engine.turn(now, &mut self.buffers, &mut |action| match action {
            Action::Finish(tag, result) => finish(tag, result),
            Action::Start(donor, transfer) if self.draining == Some(donor) => {
                self.held.push(transfer)
            }
            Action::Start(donor, transfer) => {
                let link = self.connections.iter_mut().find(|(connected, _)| *connected == donor);
                link.expect("the link is up").1.start(transfer);
            }
        });
        for position in (0..self.connections.len()).rev() {
            if let Err(fault) = self.connections[position].1.flush(now) {
                self.break_off(self.connections[position].0, fault, now);
            }
        }
        let until_tick = self.tick().saturating_sub(since_tick);
        retry.map_or(until_tick, |retry| retry.min(until_tick))
    }

    /// The most donors that the queue can be connected to.
    pub fn max_donors(&self) -> usize {
        self.max_donors
    }

    pub(crate) fn write_window_pages(&self) -> Option<usize> {
        self.engine.write_window_pages()
    }

    pub(crate) fn memory(&self) -> Memory {
        self.engine.memory(&self.buffers)
    }

    /// True if the engine has news that the controller should see at once.
    pub fn take_news_for_controller(&mut self) -> bool {
        self.engine.take_news_for_controller()
    }

    /// True if the queue has connections, and none makes the kernel allocate memory to send, as TCP
    /// does.
    pub(crate) fn sends_without_allocating(&self) -> bool {
        !self.connections.is_empty()
            && self.connections.iter().all(|(_, it)| !it.allocates_to_send())
    }

    fn poll_on_tick(&mut self, now: Instant) {
        let is_sweep = now >= self.next_sweep;
        if is_sweep {
            let connections = self.connections.len().try_into().unwrap_or(u32::MAX);
            self.next_sweep = now + MAX_SWEEP_PAUSE.min(SWEEP_PAUSE_EACH * connections);
        }
        for position in (0..self.connections.len()).rev() {
            let (donor, connection) = &self.connections[position];
            if is_sweep || !connection.is_idle() {
                self.poll(*donor, now);
            }
        }
    }

    fn tick(&self) -> Duration {
        if self.engine.is_busy() { BUSY_TICK } else { IDLE_TICK }
    }

    fn position_of(&self, donor: DonorIndex) -> Option<usize> {
        self.connections.iter().position(|(connected, _)| *connected == donor)
    }
}
