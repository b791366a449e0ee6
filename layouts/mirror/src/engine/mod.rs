//! One queue's decisions: which copies to read and write, when to wait, and when to go on without.
//!
//! The engine does no I/O and reads no clock. It is told of requests, transfers and links, and
//! [`MirrorEngine::advance`] turns that into [`Action`]s. It allocates only when it is made.

mod command;
mod links;
mod request;
#[cfg(test)]
mod tests;
mod transfers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_queue::{Action, Command, DonorIndex, Engine};
use swapmeet_transport::{Buffers, Fault, Tag};

pub(crate) use self::command::{MirrorCommand, MirrorOp};
use self::links::Links;
use self::request::Request;
use self::transfers::{Context, Step, Wait};
use crate::map::Map;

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

/// The engine of one queue of a mirrored volume.
pub struct MirrorEngine {
    map: Arc<Map>,
    links: Links,
    /// By tag.
    requests: Box<[Option<Request>]>,
    /// The requests that have no transfer in flight.
    idle: VecDeque<Tag>,
    /// How many requests are unfinished.
    unfinished: usize,
    spec: QueueSpec,
    /// The latest epoch that it has seen.
    epoch: u64,
    /// Until it has caught up with that, a bit for each tag whose transfers began before it.
    lagging: Option<u64>,
}

impl MirrorEngine {
    /// An engine with all its links down.
    pub fn new(map: Arc<Map>, spec: QueueSpec) -> Self {
        let tags = usize::from(spec.tags);
        assert!(tags <= 64, "each tag has a bit");
        Self {
            links: Links::new(map.clone()),
            map,
            requests: (0..tags).map(|_| None).collect(),
            idle: VecDeque::with_capacity(tags),
            unfinished: 0,
            spec,
            epoch: 0,
            lagging: None,
        }
    }

    /// Accepts a command of a front end or of repair.
    ///
    /// # Panics
    /// If the tag is in use.
    pub(crate) fn begin(&mut self, tag: Tag, command: MirrorCommand) {
        let old = self.requests[usize::from(tag)].replace(Request::new(command));
        assert!(old.is_none(), "tag {tag} is in use");
        self.unfinished += 1;
        self.idle.push_back(tag);
    }

    fn catch_up(&mut self) {
        loop {
            if self.lagging.take_if(|tags| *tags == 0).is_some() {
                self.map.catch_up(self.spec.number, self.epoch);
            }
            if self.lagging.is_some() || self.epoch == self.map.epoch() {
                return;
            }
            let is_in_flight = |request: &Option<Request>| {
                request.as_ref().is_some_and(|it| !it.transfers.is_idle())
            };
            self.epoch = self.map.epoch();
            self.lagging = Some(
                self.requests.iter().rfold(0, |bits, it| bits << 1 | u64::from(is_in_flight(it))),
            );
        }
    }

    fn end_transfer(&mut self, tag: Tag, donor: DonorIndex, is_done: bool) {
        let request = self.requests[usize::from(tag)].as_mut();
        if request.is_some_and(|request| request.transfers.end(donor, is_done)) {
            self.lagging = self.lagging.map(|tags| tags & !(1 << tag));
            // In front, because others may be waiting for the marks that it is about to release.
            self.idle.push_front(tag);
        }
    }
}

impl Engine for MirrorEngine {
    fn submit(&mut self, tag: Tag, command: Command) {
        self.map.flags.note_user_io();
        self.begin(tag, command.into());
    }

    fn transfer_done(&mut self, tag: Tag, donor: DonorIndex) {
        self.links.carried_a_transfer(donor);
        self.end_transfer(tag, donor, true);
    }

    fn link_up(&mut self, donor: DonorIndex, now: Instant) {
        self.links.came_up(donor, now);
    }

    fn link_broke(&mut self, donor: DonorIndex, fault: Fault, now: Instant) {
        self.links.broke(donor, fault, now);
    }

    fn link_halted(&mut self, donor: DonorIndex) {
        for (tag, _) in (0..).zip(0..self.requests.len()) {
            self.end_transfer(tag, donor, false);
        }
    }

    fn turn(
        &mut self,
        now: Instant,
        buffers: &mut Buffers,
        act: &mut dyn FnMut(Action),
    ) -> Option<Duration> {
        self.catch_up();
        let Self { map, links, requests, idle, unfinished, spec, .. } = self;
        let mut soonest = None;
        idle.retain(|&tag| {
            let slot = &mut requests[usize::from(tag)];
            let Some(request) = slot else { return false };
            let buffer_bytes = spec.buffer_bytes;
            let mut context = Context { map, links, now, tag, buffers, buffer_bytes, act };
            match request.advance(spec.timeout, &mut context) {
                Step::Wait(Wait::Transfers) => false,
                Step::Wait(reason) => {
                    soonest = Some(soonest.map_or(reason, |other: Wait| other.min(reason)));
                    true
                }
                Step::Finish(result) => {
                    *slot = None;
                    *unfinished -= 1;
                    act(Action::Finish(tag, result));
                    false
                }
            }
        });
        // Page locks and copies change on other threads, which send no wake-up, so retry on a timer.
        soonest.map(|wait| Duration::from_millis(if wait == Wait::Locks { 1 } else { 50 }))
    }

    fn is_busy(&self) -> bool {
        self.unfinished > 0
    }

    fn take_news_for_controller(&mut self) -> bool {
        self.map.flags.take_dropped_copy()
    }
}
