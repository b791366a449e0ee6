//! What a worker's control thread does for its controller: keeps connections, and carries requests.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use memserver::SessionId;
use swapmeet_protocol::{Identity, Record, Refusal, Reply, Request, Serial, VolumeId};
use swapmeet_queue::{Broken, DonorIndex, IoError, QueueCore};
use swapmeet_transport::{Fault, Tag};
use swapmeet_volume::machines::{Controller, Task};

use super::Bug;
use super::donor::Path;
use super::world::World;

const ANSWER_DEADLINE: Duration = Duration::from_secs(4);

pub(super) struct Control {
    pub(super) host: usize,
    /// It has the same one with every donor.
    pub(super) session: SessionId,
    writer: (VolumeId, Serial),
    queues: u16,
    reconnectors: BTreeMap<(DonorIndex, u16), Reconnector>,
    is_surveying: bool,
}

struct Reconnector {
    identity: Identity,
    link: Link,
    is_stopping: bool,
}

enum Link {
    Down,
    Up,
    Halting(Broken),
}

/// A control request on its way. It may arrive long after its sender has given up, or died.
pub(super) struct Letter {
    host: usize,
    session: SessionId,
    to: Identity,
    request: Request,
    /// Who waits for the answer, and until when.
    asker: Option<(DonorIndex, Instant)>,
}

impl Control {
    pub(super) fn new(host: usize, record: &Record, queues: u16, world: &mut World) -> Self {
        let (session, writer) = (world.new_session(), (record.volume, record.generation));
        Self { host, session, writer, queues, reconnectors: BTreeMap::new(), is_surveying: false }
    }

    /// One turn of a queue's thread. Returns the donors that it has found silent.
    pub(super) fn turn(
        &mut self,
        number: u16,
        queue: &mut QueueCore,
        now: Instant,
        finish: impl FnMut(Tag, Result<(), IoError>),
    ) -> Vec<DonorIndex> {
        for (&(donor, _), reconnector) in
            self.reconnectors.iter().filter(|((_, it), _)| *it == number)
        {
            if reconnector.is_stopping {
                queue.break_off(donor, Fault::HungUp, now);
            }
            queue.poll(donor, now);
        }
        queue.turn(now, finish);
        let mut silent = Vec::new();
        while let Some(broken) = queue.take_broken() {
            silent.extend((broken.fault == Fault::Silent).then_some(broken.donor));
            let reconnector =
                self.reconnectors.get_mut(&(broken.donor, number)).expect("a link has a keeper");
            reconnector.link = Link::Halting(broken);
        }
        silent
    }

    /// One turn of the control thread.
    pub(super) fn run(
        &mut self,
        controller: &mut impl Controller,
        queues: &mut [QueueCore],
        world: &mut World,
    ) {
        for task in controller.poll(world.now).0 {
            match task {
                Task::Survey => self.is_surveying = true,
                Task::Ask(donor, _, request)
                    if world.bug == Some(Bug::UnstoredRecord)
                        && matches!(*request, Request::Store(_)) =>
                {
                    controller.answered(donor, Ok(Reply::Done), world.now);
                }
                Task::Ask(donor, to, request) => {
                    let asker = Some((donor, world.now + ANSWER_DEADLINE));
                    world.mail.push(Letter {
                        host: self.host,
                        session: self.session,
                        to,
                        request: *request,
                        asker,
                    });
                }
                Task::Connect(donor, identity) => {
                    self.reconnectors.extend((0..self.queues).map(|queue| {
                        (
                            (donor, queue),
                            Reconnector {
                                identity: identity.clone(),
                                link: Link::Down,
                                is_stopping: false,
                            },
                        )
                    }))
                }
                Task::Disconnect(donor) => {
                    self.reconnectors
                        .range_mut((donor, 0)..=(donor, u16::MAX))
                        .for_each(|it| it.1.is_stopping = true);
                }
                // With no other host, no other writer can have the name.
                Task::ReserveName(_) => {
                    controller.name_reserved(world.donors[0].paths.len() == 1, world.now)
                }
                Task::Wake => {}
            }
        }
        if self.is_surveying && world.is_prompt() {
            let prompt = world.donors.iter().filter(|donor| !donor.is_slow);
            let in_touch = prompt.filter(|donor| donor.paths[self.host] == Path::WHOLE);
            let donors = in_touch.filter_map(|donor| Some(donor.ledger.as_ref()?.describe()));
            controller.surveyed(donors.collect(), world.now);
            self.is_surveying = false;
        }
        for link in Vec::from_iter(self.reconnectors.keys().copied()) {
            if world.is_prompt() {
                self.keep(link, controller, &mut queues[usize::from(link.1)], world);
            }
        }
        for mut letter in std::mem::take(&mut world.mail) {
            if letter.host != self.host {
                world.mail.push(letter);
                continue;
            }
            letter.asker.take_if(|_| letter.session != self.session);
            if let Some((donor, answer)) = letter.carry(world) {
                controller.answered(donor, answer, world.now);
            }
        }
    }

    fn keep(
        &mut self,
        (donor, number): (DonorIndex, u16),
        controller: &mut impl Controller,
        queue: &mut QueueCore,
        world: &mut World,
    ) {
        let Some(reconnector) = self.reconnectors.get_mut(&(donor, number)) else { return };
        match std::mem::replace(&mut reconnector.link, Link::Down) {
            Link::Up => reconnector.link = Link::Up,
            Link::Halting(broken) => {
                broken.connection.halt();
                queue.halted(donor);
            }
            Link::Down if reconnector.is_stopping => {
                self.reconnectors.remove(&(donor, number));
                if self.reconnectors.range((donor, 0)..=(donor, u16::MAX)).next().is_none() {
                    controller.disconnected(donor);
                }
            }
            Link::Down => {
                if let Some(connection) =
                    world.dial(&reconnector.identity, self.writer, (self.host, number))
                {
                    reconnector.link = Link::Up;
                    queue.connected(donor, connection, world.now);
                }
            }
        }
    }
}

impl Letter {
    /// The donor that it asks for a slab, if it does.
    #[cfg(test)]
    pub(super) fn grantor(&self) -> Option<&Identity> {
        matches!(self.request, Request::Grant { .. }).then_some(&self.to)
    }
    /// Moves on those of a host that has no worker.
    pub(super) fn carry_all_of(host: usize, world: &mut World) {
        for letter in Vec::from_iter(world.mail.extract_if(.., |letter| letter.host == host)) {
            Self { asker: None, ..letter }.carry(world);
        }
    }

    /// Delivers it or puts it back in the mail, and returns what its asker hears now.
    fn carry(mut self, world: &mut World) -> Option<(DonorIndex, Result<Reply, Option<Refusal>>)> {
        let is_due = if self.asker.is_some() { world.is_prompt() } else { world.is_late_due() };
        let (now, donor) = (world.now, world.donor(&self.to));
        let path = donor.paths[self.host];
        if is_due && path.hears {
            let answer = if donor.ledger.is_some() && !donor.is(&self.to) {
                Err(Some(Refusal::NoSuchVolume))
            } else {
                donor.answer_in(self.session, self.request)
            };
            if self.asker.is_none() {
                donor.ledger.iter_mut().for_each(|ledger| ledger.end_session(self.session));
            }
            return Some((self.asker?.0, if path.is_heard { answer } else { Err(None) }));
        }
        let overdue = self.asker.take_if(|(_, deadline)| now >= *deadline);
        world.mail.push(self);
        Some((overdue?.0, Err(None)))
    }
}
