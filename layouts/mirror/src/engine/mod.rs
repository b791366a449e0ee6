//! One queue's engine for a mirrored volume: holds a request for each tag, and advances them.
//!
//! `request.rs` has the stages of one request, `transfers.rs` chooses the copies that it reads and
//! writes, and `links.rs` knows which donors the queue can reach. A read whose donor is late starts
//! again on another copy, with a buffer from `spares.rs`. Each tag is in one of three states:
//!
//! ```text
//! free ──submit──▶ idle ──a turn starts transfers──▶ in flight
//!  ▲               │  ▲                                  │
//!  └─a turn ends it┘  └───────its last transfer ends─────┘
//! ```
//!
//! Invariants:
//! - A tag is in the `idle` list exactly when it has a request with no transfer in flight. Only
//!   [`Engine::turn`] advances requests, and only those.
//! - The map's *epoch* is a counter that the controller advances for each new record. The queue
//!   reports an epoch as reached only once every transfer that it began in an earlier epoch has
//!   ended. The controller waits for that before it lets a donor free a slab.
//! - The engine does no I/O, reads no clock, and allocates only when it is made.

mod command;
mod links;
mod request;
mod spares;
#[cfg(test)]
mod tests;
mod transfers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_queue::{Action, Command, DonorIndex, Engine};
use swapmeet_transport::{Buffers, Fault, Tag};

pub(crate) use self::command::{MirrorCommand, MirrorOp};
pub(crate) use self::links::BATCH_PAGES;
use self::links::Links;
use self::request::Request;
use self::spares::Spares;
use self::transfers::{Context, Step, Wait};
use crate::map::Map;

/// How often the reads in flight are checked for a late donor.
const LATENESS_CHECK: Duration = Duration::from_millis(5);

/// The settings of one queue's engine.
#[derive(Clone, Copy)]
pub struct QueueSpec {
    /// The queue's number among the volume's queues, counting from 0.
    pub number: u16,
    /// How many commands the queue takes at once.
    pub tags: Tag,
    /// How many buffers the queue has beyond those of its tags, for reads to leave a late donor
    /// with. There may be 64 buffers in all.
    pub spares: Tag,
    /// The size of each tag's buffer.
    pub buffer_bytes: usize,
    /// How long a command may wait without progress before it fails. `None` means for ever.
    pub timeout: Option<Duration>,
}

/// The engine of one queue of a mirrored volume.
pub struct MirrorEngine {
    map: Arc<Map>,
    links: Links,
    spares: Spares,
    /// When to look for reads with a late donor again. `None` means at once.
    next_lateness_check: Option<Instant>,
    /// By tag: the unfinished request, if there is one.
    requests: Box<[Option<Request>]>,
    /// The tags of the requests that have no transfer in flight, which the next turn advances.
    idle: VecDeque<Tag>,
    /// How many requests are unfinished.
    unfinished: usize,
    spec: QueueSpec,
    /// The latest value of the map's epoch that this queue has seen. The controller advances that
    /// counter for each new record, to learn when older transfers have ended.
    epoch: u64,
    /// A bit for the id of each buffer with transfers in flight that began before the queue saw the
    /// map's counter reach `epoch`. `None` once the queue has reported that it has caught up with
    /// `epoch`.
    lagging: Option<u64>,
}

impl MirrorEngine {
    /// An engine that is connected to no donor yet.
    pub fn new(map: Arc<Map>, spec: QueueSpec) -> Self {
        let tags = usize::from(spec.tags);
        assert!(spec.tags + spec.spares <= 64, "each buffer has a bit");
        Self {
            links: Links::new(map.clone(), spec.tags + spec.spares),
            spares: Spares::new(spec.tags, spec.spares),
            next_lateness_check: None,
            map,
            requests: (0..tags).map(|_| None).collect(),
            idle: VecDeque::with_capacity(tags),
            unfinished: 0,
            spec,
            epoch: 0,
            lagging: None,
        }
    }

    /// Records a command of a front end or of repair under `tag`, to be started by the next turn.
    /// The tag is in use until a turn finishes the command.
    ///
    /// # Panics
    /// If the tag is in use.
    pub(crate) fn begin(&mut self, tag: Tag, command: MirrorCommand) {
        let old = self.requests[usize::from(tag)].replace(Request::new(command));
        assert!(old.is_none(), "tag {tag} is in use");
        self.unfinished += 1;
        self.idle.push_back(tag);
    }

    /// Drops every request unfinished. None may have a transfer in flight, and their map must have
    /// been replaced.
    pub(crate) fn drop_requests(&mut self) {
        self.requests.fill_with(|| None);
        self.idle.clear();
        self.unfinished = 0;
    }

    /// Moves on to the map's successor if it has one, and starts each request again there.
    ///
    /// The controller makes a successor only when the queue has no connection and no transfer. It
    /// keeps the old map until every engine has left it, so nothing is freed here.
    fn follow_successor(&mut self) {
        while let Some(successor) = self.map.successor.get().cloned() {
            self.links.restart(successor.clone());
            self.requests.iter_mut().flatten().for_each(Request::restart);
            (self.map, self.epoch, self.lagging) = (successor, 0, None);
        }
    }

    /// Reports to the map that this queue has caught up with `self.epoch`, if every transfer that
    /// began before that epoch has ended, and then starts to track the map's latest epoch. This
    /// only checks, and never waits. The controller starts a new epoch for each record, and lets
    /// donors free the slabs that the record drops only when all queues have caught up.
    fn catch_up(&mut self) {
        loop {
            if self.lagging.take_if(|tags| *tags == 0).is_some() {
                self.map.catch_up(self.spec.number, self.epoch);
            }
            if self.lagging.is_some() || self.epoch == self.map.epoch() {
                return;
            }
            let is_in_flight = |id| match self.spares.tag_of(id) {
                Some(tag) => self.requests[usize::from(tag)]
                    .as_ref()
                    .is_some_and(|it| !it.transfers.is_idle()),
                None => self.spares.is_abandoned(id),
            };
            let ids = 0..self.spec.tags + self.spec.spares;
            self.epoch = self.map.epoch();
            self.lagging = Some(ids.rfold(0, |bits, id| bits << 1 | u64::from(is_in_flight(id))));
        }
    }

    /// Starts each read again whose donor is late, if a prompt donor has its pages too.
    fn leave_late_donors(&mut self, now: Instant, buffers: &mut Buffers) {
        if self.next_lateness_check.is_some_and(|due| now < due) {
            return;
        }
        self.next_lateness_check = Some(now + LATENESS_CHECK);
        for (tag, slot) in (0..).zip(&mut self.requests) {
            if let Some(request) = slot
                && let Some(donor) = request.late_donor(&self.map, &self.links, now)
                && self.spares.abandon(tag, donor, buffers)
            {
                request.restart();
                self.idle.push_front(tag);
            }
        }
    }

    /// Ends the transfer between the buffer with this `id` and `donor`, if there is one. `is_done`
    /// is true if it succeeded.
    fn end_transfer(&mut self, id: Tag, donor: DonorIndex, is_done: bool) {
        let tag = self.spares.tag_of(id);
        let was_last = match tag.and_then(|tag| self.requests[usize::from(tag)].as_mut()) {
            Some(request) => request.transfers.end(donor, is_done),
            None => self.spares.end(id, donor),
        };
        if was_last {
            self.lagging = self.lagging.map(|ids| ids & !(1 << id));
            // The request goes first, since others may be waiting for page locks that it is about
            // to release.
            tag.into_iter().for_each(|tag| self.idle.push_front(tag));
        }
    }
}

impl Engine for MirrorEngine {
    fn submit(&mut self, tag: Tag, command: Command) {
        self.map.flags.note_user_io();
        self.begin(tag, command.into());
    }

    fn transfer_done(&mut self, id: Tag, donor: DonorIndex) {
        self.links.finished(id, donor);
        self.end_transfer(id, donor, true);
    }

    fn link_up(&mut self, donor: DonorIndex, now: Instant) {
        self.follow_successor();
        self.links.came_up(donor, now);
    }

    fn link_broke(&mut self, donor: DonorIndex, fault: Fault, now: Instant) {
        self.links.broke(donor, fault, now);
    }

    fn link_halted(&mut self, donor: DonorIndex) {
        self.links.halted(donor);
        for id in 0..self.spec.tags + self.spec.spares {
            self.end_transfer(id, donor, false);
        }
    }

    fn turn(
        &mut self,
        now: Instant,
        buffers: &mut Buffers,
        act: &mut dyn FnMut(Action),
    ) -> Option<Duration> {
        self.follow_successor();
        self.catch_up();
        self.links.begin_turn(now);
        self.leave_late_donors(now, buffers);
        let Self { map, links, spares, requests, idle, unfinished, spec, .. } = self;
        let mut soonest = None;
        idle.retain(|&tag| {
            let slot = &mut requests[usize::from(tag)];
            let Some(request) = slot else { return false };
            let (buffer_id, buffer_bytes) = (spares.id_of(tag), spec.buffer_bytes);
            let mut context =
                Context { map, links, now, tag, buffer_id, buffers, buffer_bytes, act };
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
        // Page locks and copies change on other threads, which send no wake-up. So a waiting
        // request is retried on a timer.
        soonest.map(|wait| Duration::from_millis(if wait == Wait::Locks { 1 } else { 50 }))
    }

    fn is_busy(&self) -> bool {
        self.unfinished > 0
    }

    fn take_news_for_controller(&mut self) -> bool {
        self.map.flags.take_dropped_copy()
    }
}
