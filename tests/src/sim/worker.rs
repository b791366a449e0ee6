//! A simulated worker: the real queues, repairer and steward, with what their threads would do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_lab::PAGE;
use swapmeet_protocol::{Identity, Refusal, Reply, Request};
use swapmeet_transport::Fault;
use swapmeet_volume::Tag;
use swapmeet_volume::machines::{
    Broken, DonorIndex, Lines, Map, QueueSpec, Repairer, Steward, Task,
};

use super::Bug;
use super::world::World;

/// The front end's. That of repair comes after them.
pub(super) const QUEUES: u16 = 2;
pub(super) const TAGS: Tag = 3;
const BUFFER_BYTES: usize = 8 * PAGE;
/// Few pages are written, so this comes to a read or two a second.
const SCRUB_PERIOD: Duration = Duration::from_secs(600);
const ANSWER_DEADLINE: Duration = Duration::from_secs(4);

pub(super) struct Worker {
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
    to: Identity,
    request: Request,
    /// Who waits for the answer, and until when.
    pub(super) asker: Option<(DonorIndex, Instant)>,
}

impl Worker {
    pub(super) fn new(
        map: Arc<Map>,
        steward: Steward,
        timeout: Option<Duration>,
        now: Instant,
    ) -> Self {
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
        Self { map, steward, queues, repairer, keepers: BTreeMap::new(), is_surveying: false }
    }

    /// One turn of a queue's thread.
    pub(super) fn run_queue(&mut self, number: u16, world: &mut World) {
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
        for (tag, result) in ended {
            world.model.end((number, tag), result, queue.buffers.get_mut(tag), &self.map);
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
    }

    /// One turn of the control thread.
    pub(super) fn run_control(&mut self, world: &mut World) {
        for task in self.steward.poll(world.now).0 {
            match task {
                Task::Survey => self.is_surveying = true,
                Task::Ask(donor, to, request) => {
                    let asker = Some((donor, world.now + ANSWER_DEADLINE));
                    world.mail.push(Letter { to, request: *request, asker });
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
            let in_touch = world.donors.iter().filter(|donor| donor.is_in_touch());
            let donors = in_touch.filter_map(|donor| Some(donor.ledger.as_ref()?.describe()));
            self.steward.surveyed(donors.collect(), world.now);
            self.is_surveying = false;
        }
        for link in Vec::from_iter(self.keepers.keys().copied()) {
            if world.is_prompt() {
                self.keep(link, world);
            }
        }
        for letter in std::mem::take(&mut world.mail) {
            self.carry(letter, world);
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
                let generation = self.steward.record().generation;
                if let Some(connection) = world.dial(&keeper.identity, generation, number) {
                    keeper.link = Link::Up;
                    queue.connected(donor, connection, world.now);
                }
            }
        }
    }

    fn carry(&mut self, mut letter: Letter, world: &mut World) {
        let is_due = if letter.asker.is_some() { world.is_prompt() } else { world.is_late_due() };
        let (now, donor) = (world.now, world.donor(&letter.to));
        if is_due && donor.hears {
            let has_restarted = donor.ledger.is_some() && !donor.is(&letter.to);
            let answer: Result<Reply, _> = if has_restarted {
                Err(Some(Refusal::NoSuchVolume))
            } else {
                donor.answer(letter.request)
            };
            let answer = if donor.is_heard { answer } else { Err(None) };
            letter
                .asker
                .into_iter()
                .zip([answer])
                .for_each(|((asker, _), it)| self.steward.answered(asker, it, now));
            return;
        }
        if let Some((asker, _)) = letter.asker.take_if(|(_, deadline)| now >= *deadline) {
            self.steward.answered(asker, Err(None), now);
        }
        world.mail.push(letter);
    }
}
