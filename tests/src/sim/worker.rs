//! A simulated worker: the real queues, repairer and steward, with what their threads would do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memserver::SessionId;
use swapmeet_lab::PAGE;
use swapmeet_protocol::{Identity, Refusal, Reply, Request};
use swapmeet_transport::Fault;
use swapmeet_volume::machines::{
    Broken, DonorIndex, Lines, Map, Notes, QueueSpec, Repairer, Steward, Task,
};
use swapmeet_volume::{IoError, StateFile, Tag};

use super::Bug;
use super::donor::Path;
use super::world::World;

/// The front end's. That of repair comes after them.
pub(super) const QUEUES: u16 = 2;
pub(super) const TAGS: Tag = 3;
const BUFFER_BYTES: usize = 8 * PAGE;
/// Few pages are written, so this comes to a read or two a second.
const SCRUB_PERIOD: Duration = Duration::from_secs(600);
const ANSWER_DEADLINE: Duration = Duration::from_secs(4);

pub(super) struct Worker {
    host: usize,
    /// It has the same one with every donor.
    pub(super) session: SessionId,
    file: StateFile,
    timeout: Option<Duration>,
    pub(super) map: Arc<Map>,
    pub(super) steward: Steward,
    pub(super) queues: Vec<Lines>,
    repairer: Repairer,
    keepers: BTreeMap<(DonorIndex, u16), Keeper>,
    is_surveying: bool,
}

struct Keeper {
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

impl Worker {
    pub(super) fn new(
        host: usize,
        file: StateFile,
        map: Arc<Map>,
        steward: Steward,
        timeout: Option<Duration>,
        world: &mut World,
    ) -> Self {
        let (now, session) = (world.now, world.new_session());
        let spec = |number| QueueSpec {
            number,
            tags: TAGS,
            buffer_bytes: BUFFER_BYTES,
            timeout: timeout.filter(|_| number < QUEUES),
        };
        let queue = |number| Lines::new(map.clone(), spec(number), now).expect("there is memory");
        let (queues, repairer) = (
            (0..=QUEUES).map(queue).collect(),
            Repairer::new(map.clone(), TAGS, SCRUB_PERIOD, now),
        );
        steward.take_notes();
        Self {
            host,
            session,
            file,
            timeout,
            map,
            steward,
            queues,
            repairer,
            keepers: BTreeMap::new(),
            is_surveying: false,
        }
    }

    /// The one that its parent starts when it has died.
    pub(super) fn successor(&self, world: &mut World) -> Self {
        let notes = Notes::read(&self.file).expect("there are notes");
        let map = Arc::new(Map::new(self.file.clone(), notes.record.kind, QUEUES + 1));
        let steward = Steward::succeed(map.clone(), notes, world.now);
        Self::new(self.host, self.file.clone(), map, steward, self.timeout, world)
    }

    /// One turn of a queue's thread. Returns the front end's commands that have ended.
    pub(super) fn run_queue(
        &mut self,
        number: u16,
        world: &World,
    ) -> Vec<(Tag, Result<(), IoError>)> {
        let (queue, now) = (&mut self.queues[usize::from(number)], world.now);
        for (&(donor, _), keeper) in self.keepers.iter().filter(|((_, it), _)| *it == number) {
            if keeper.is_stopping {
                queue.break_off(donor, Fault::HungUp, now);
            }
            queue.poll(donor, now);
        }
        let mut ended = Vec::new();
        if number == QUEUES {
            self.repairer.poll(now, |tag, command| queue.submit(tag, command));
            queue.turn(now, |tag, result| self.repairer.handle(tag, result, now));
        } else {
            queue.turn(now, |tag, result| ended.push((tag, result)));
        }
        while let Some(broken) = queue.take_broken() {
            if world.bug == Some(Bug::StaleOnTimeout) && broken.fault == Fault::Silent {
                for slab in self.map.slabs() {
                    slab.drop_if(slab.copies().on(|it| it == broken.donor), |left| {
                        !left.is_empty()
                    });
                }
            }
            let keeper =
                self.keepers.get_mut(&(broken.donor, number)).expect("a link has a keeper");
            keeper.link = Link::Halting(broken);
        }
        ended
    }

    /// One turn of the control thread.
    pub(super) fn run_control(&mut self, world: &mut World) {
        for task in self.steward.poll(world.now).0 {
            match task {
                Task::Survey => self.is_surveying = true,
                Task::Ask(donor, _, request)
                    if world.bug == Some(Bug::UnstoredRecord)
                        && matches!(*request, Request::Store(_)) =>
                {
                    self.steward.answered(donor, Ok(Reply::Done), world.now);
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
                Task::Connect(donor, identity) => self.keepers.extend((0..=QUEUES).map(|queue| {
                    (
                        (donor, queue),
                        Keeper { identity: identity.clone(), link: Link::Down, is_stopping: false },
                    )
                })),
                Task::Disconnect(donor) => {
                    self.keepers
                        .range_mut((donor, 0)..=(donor, QUEUES))
                        .for_each(|it| it.1.is_stopping = true);
                }
                Task::Wake => {}
            }
        }
        if self.is_surveying && world.is_prompt() {
            let in_touch =
                world.donors.iter().filter(|donor| donor.paths[self.host] == Path::WHOLE);
            let donors = in_touch.filter_map(|donor| Some(donor.ledger.as_ref()?.describe()));
            self.steward.surveyed(donors.collect(), world.now);
            self.is_surveying = false;
        }
        for link in Vec::from_iter(self.keepers.keys().copied()) {
            if world.is_prompt() {
                self.keep(link, world);
            }
        }
        for mut letter in std::mem::take(&mut world.mail) {
            if letter.host != self.host {
                world.mail.push(letter);
                continue;
            }
            letter.asker.take_if(|_| letter.session != self.session);
            if let Some((donor, answer)) = letter.carry(world) {
                self.steward.answered(donor, answer, world.now);
            }
        }
    }

    fn keep(&mut self, (donor, number): (DonorIndex, u16), world: &mut World) {
        let queue = &mut self.queues[usize::from(number)];
        let Some(keeper) = self.keepers.get_mut(&(donor, number)) else { return };
        match std::mem::replace(&mut keeper.link, Link::Down) {
            Link::Up => keeper.link = Link::Up,
            Link::Halting(broken) => {
                broken.connection.halt();
                queue.halted(donor);
            }
            Link::Down if keeper.is_stopping => {
                self.keepers.remove(&(donor, number));
                if self.keepers.range((donor, 0)..=(donor, QUEUES)).next().is_none() {
                    self.steward.disconnected(donor);
                }
            }
            Link::Down => {
                if let Some(connection) =
                    world.dial(&keeper.identity, self.steward.record(), (self.host, number))
                {
                    keeper.link = Link::Up;
                    queue.connected(donor, connection, world.now);
                }
            }
        }
    }
}

impl Letter {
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
