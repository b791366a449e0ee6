//! The scenario in which several hosts compete for one volume name. They create, attach, take over,
//! detach and delete it, while they crash and the network is partitioned.
//!
//! `commands.rs` has what their users run, and `history.rs` checks their I/O.

mod commands;
mod history;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use swapmeet_protocol::{Record, VolumeId};
use swapmeet_queue::{Command, IoError, Op};
use swapmeet_transport::Tag;
use swapmeet_volume::{Geometry, Takeover, Volume, VolumeError};
use tokio::task::{JoinHandle, spawn_local};

use self::commands::{Done, Histories, Outcome, User};
use self::history::CommandId;
use super::donor::Path;
use super::pages::{self, RUNS};
use super::worker::{Machine, Queues, TAGS, Worker};
use super::world::World;
use super::{Bug, HEALING_STEPS, QUEUES, Stats, VOLUME_BYTES};

const HOSTS: usize = 3;
const FAULTY_STEPS: u32 = 500;

struct Simulation {
    world: World,

    geometry: Geometry,
    hosts: [Host; HOSTS],
    histories: Histories,
    /// Why the last command failed, if it did.
    refusal: Option<VolumeError>,
    stats: Stats,
}

struct Host {
    boot: u128,
    machine: Machine,
    command: Option<JoinHandle<Outcome>>,
    worker: Option<Worker>,
    /// A worker that is detaching its volume, and its repair queue until that has stopped.
    detaching: Option<(JoinHandle<()>, Queues)>,
    /// The I/O in flight and its pages, by queue and tag.
    pending: BTreeMap<(u16, Tag), (CommandId, Range<u64>)>,
}

pub(super) async fn run(rng: Rng, bug: Option<Bug>) -> Stats {
    let mut simulation = Simulation::new(rng, bug);
    simulation.world.draw_control_speed();
    let rng = &mut simulation.world.rng;
    let (steps_per_fault, is_destructive) = (rng.u32(5..50), rng.u8(..3) == 0);
    for _ in 0..FAULTY_STEPS {
        if simulation.world.rng.u32(..steps_per_fault) == 0 {
            simulation.inject_a_fault(is_destructive);
        }
        (0..HOSTS).for_each(|host| simulation.act(host));
        simulation.step().await;
    }
    simulation.read_all_back().await;
    simulation.stats.reads = simulation.histories.borrow().values().map(|it| it.check()).sum();
    simulation.stats
}

impl Host {
    fn boot(number: usize, boot: u128, world: &World) -> Self {
        let machine = Machine::new(number, boot, false, world);
        Self {
            boot,
            machine,
            command: None,
            worker: None,
            detaching: None,
            pending: BTreeMap::new(),
        }
    }

    /// Kills the host's worker, whether it is serving or detaching. Returns false if there was
    /// none.
    fn kill_worker(&mut self) -> bool {
        self.pending.clear();
        let was_detaching = self.detaching.take().inspect(|(task, _)| task.abort()).is_some();
        self.worker.take().is_some() || was_detaching
    }

    /// Kills the worker and starts the next, which goes on with a detach if one had begun.
    fn replace_worker(&mut self) {
        let was_serving = self.worker.is_some();
        if self.kill_worker() {
            self.worker = self.machine.recover();
            // A detach may just have finished, and removed the state file.
            assert!(self.worker.is_some() || !was_serving, "G6: a worker has left no state file");
            if self.worker.as_ref().is_some_and(|it| it.volume.is_ending()) {
                self.detach();
            }
        }
    }

    fn detach(&mut self) {
        let Some(Worker { volume, mut queues, .. }) = self.worker.take() else { return };
        self.pending.clear();
        queues.front.clear();
        self.detaching = Some((spawn_local(commands::detach(volume)), queues));
    }
}

impl Simulation {
    fn new(mut rng: Rng, bug: Option<Bug>) -> Self {
        let copies = [1, 2, 2, 2, 3][rng.usize(..5)];
        let donors = u16::from(copies) + rng.u16(1..=2);
        let mut world = World::new(rng, bug, donors, HOSTS);
        (0..donors).for_each(|donor| world.start_donor(donor.into(), VOLUME_BYTES));
        let geometry = Geometry::new(VOLUME_BYTES, None, copies).expect("the geometry is valid");
        let hosts = std::array::from_fn(|number| Host::boot(number, 0, &world));
        let (histories, stats) = Default::default();
        Self { world, geometry, hosts, histories, refusal: None, stats }
    }

    fn inject_a_fault(&mut self, is_destructive: bool) {
        self.stats.faults += 1;
        let number = self.world.rng.usize(..HOSTS);
        match self.world.rng.u8(..12) {
            0 => self.crash(number),
            1 => self.hosts[number].replace_worker(),
            2 => self.world.control.break_one(&mut self.world.donors, &mut self.world.rng),
            3 | 4 => {
                for path in self.world.donors.iter_mut().flat_map(|donor| &mut donor.paths) {
                    *path = if self.world.rng.u8(..3) == 0 { Path::CUT } else { Path::OPEN };
                }
            }
            5 | 6 => self.world.restore_network(),
            _ => self.world.inject_a_fault(is_destructive),
        }
    }

    fn crash(&mut self, number: usize) {
        let host = &mut self.hosts[number];
        host.kill_worker();
        host.command.take().inspect(|command| command.abort());
        *host = Host::boot(number, host.boot + 1, &self.world);
    }

    /// Has the user of one host do something random: I/O or a detach if the host has the volume
    /// attached, and otherwise perhaps a create, delete or attach.
    fn act(&mut self, number: usize) {
        let (host, rng) = (&mut self.hosts[number], &mut self.world.rng);
        let (roll, volume) = (rng.u16(..400), VolumeId(rng.u128(..).to_le_bytes()));
        let is_free = self.world.donors.iter().all(|donor| donor.volumes().next().is_none());
        match &host.worker {
            Some(worker) if roll < 4 || roll < 40 && worker.volume.is_abandoned() => host.detach(),
            Some(_) => {
                let command = pages::draw(rng);
                self.submit(number, command);
            }
            None if host.command.is_some() || host.detaching.is_some() => {}
            None if roll < 2 || is_free && roll < 200 => {
                let access =
                    self.world.control.access((number, host.boot), &self.world.donors, true);
                let geometry = self.geometry;
                self.start(number, |it| it.create(access, volume, geometry));
            }
            None if roll < 3 => self.start(number, |it| it.delete(volume.0[0] < 100)),
            None if roll < 6 => self.start(number, |it| it.attach(Takeover::TheDead)),
            None if roll < 14 => self.start(number, |it| it.attach(Takeover::Anybody)),
            None => {}
        }
    }

    fn start<F: Future<Output = Outcome> + 'static>(
        &mut self,
        number: usize,
        command: impl FnOnce(User) -> F,
    ) {
        let user =
            User { machine: self.hosts[number].machine.clone(), histories: self.histories.clone() };
        self.hosts[number].command = Some(spawn_local(command(user)));
    }

    fn submit(&mut self, number: usize, command: Command) {
        let slot @ (queue, tag) = (self.world.rng.u16(..QUEUES), self.world.rng.u16(..TAGS));
        let Host { worker: Some(worker), pending, .. } = &mut self.hosts[number] else { return };
        let overlaps = |(_, it): &(_, Range<u64>)| it.clone().any(|it| command.pages.contains(&it));
        if !pending.contains_key(&slot) && !pending.values().any(overlaps) {
            let Record { volume, generation, .. } = *worker.controller().record();
            let queue = worker.queues.core(queue);
            let mut histories = self.histories.borrow_mut();
            let history = histories.entry(volume).or_default();
            let id = history.begin(generation.claim, command.clone(), queue.buffers.get_mut(tag));
            pending.insert(slot, (id, command.pages.clone()));
            queue.submit(tag, command);
        }
    }

    async fn step(&mut self) {
        let time = Duration::from_millis(self.world.rng.u64(6..150));
        self.world.run_control(time).await;
        self.world.catch_up();
        for number in 0..HOSTS {
            if let Some(command) = self.hosts[number].command.take_if(|it| it.is_finished()) {
                let outcome =
                    command.await.unwrap_or_else(|it| std::panic::resume_unwind(it.into_panic()));
                self.finish(number, outcome);
            }
            self.run_worker(number);
        }
    }

    fn finish(&mut self, number: usize, outcome: Outcome) {
        self.stats.digest = self.stats.digest.rotate_left(7) ^ u64::from(outcome.is_ok());
        self.refusal = None;
        match outcome {
            Ok(Done::Attached { worker, is_takeover }) => {
                self.stats.takeovers += u64::from(is_takeover);
                self.hosts[number].worker = Some(*worker);
            }
            Ok(Done::Other) => {}
            Err(refusal) => self.refusal = Some(refusal),
        }
    }

    fn run_worker(&mut self, number: usize) {
        let Host { worker, pending, detaching, .. } = &mut self.hosts[number];
        if detaching.take_if(|(task, _)| task.is_finished()).is_some() {
            self.stats.detaches += 1;
        }
        if let Some((_, queues)) = detaching
            && self.world.is_prompt()
        {
            queues.run(QUEUES, &mut self.world);
        }
        let Some(worker) = worker else { return };
        let mut histories = self.histories.borrow_mut();
        let history = histories.entry(worker.volume.id()).or_default();
        for queue in 0..=QUEUES {
            if !self.world.is_prompt() {
                continue;
            }
            for (tag, result) in worker.queues.run(queue, &mut self.world) {
                let (id, _) = pending.remove(&(queue, tag)).expect("the command was submitted");
                self.stats.digest = self.stats.digest.rotate_left(7) ^ u64::from(id.1);
                match result {
                    Ok(()) => history.succeed(id, worker.queues.core(queue).buffers.get_mut(tag)),
                    Err(IoError::Abandoned) => {}
                    Err(error) => {
                        let may_be_lost = self.world.deaths > 0
                            || history.is_delete_started
                            || id.0 < history.claim;
                        assert!(
                            error == IoError::Lost && may_be_lost,
                            "G10: {id:?} failed: {error}"
                        );
                    }
                }
            }
        }
    }

    /// Heals the faults, reboots every host, and checks that an `attach` without `--force` finds
    /// every page.
    async fn read_all_back(&mut self) {
        (0..HOSTS).for_each(|host| self.crash(host));
        self.step().await;
        while !self.world.control.is_quiet() {
            self.world.heal();
            self.step().await;
        }
        self.start(0, |it| it.attach(Takeover::TheDead));
        self.heal_until(|host| host.command.is_none()).await;
        let held = BTreeSet::from_iter(self.world.donors.iter().flat_map(|donor| donor.volumes()));
        if self.world.deaths == 0 {
            for (volume, history) in self.histories.borrow().iter() {
                assert!(
                    !history.is_deleted || !held.contains(volume),
                    "G10: deleted, {volume:?} is back"
                );
                assert!(
                    history.is_delete_started || held.contains(volume),
                    "G10: {volume:?} has vanished"
                );
            }
            let is_unused =
                |volume| self.histories.borrow().get(volume).is_none_or(|it| it.claim == 0);
            let is_unfinished = matches!(self.refusal, Some(VolumeError::Unfinished(_)))
                && held.iter().all(is_unused);
            assert!(
                held.is_empty() || self.refusal.is_none() || is_unfinished,
                "G10: refused with {:?}",
                self.refusal
            );
        }
        for page in RUNS.into_iter().flatten() {
            self.submit(0, Command { op: Op::Read, pages: page..page + 1 });
            self.heal_until(|host| host.pending.is_empty()).await;
        }
    }

    async fn heal_until(&mut self, is_done: fn(&Host) -> bool) {
        for _ in 0..HEALING_STEPS {
            self.world.heal();
            self.step().await;
            if is_done(&self.hosts[0]) {
                return;
            }
        }
        let record_blocker = self.hosts[0]
            .worker
            .as_ref()
            .and_then(|it| it.controller().record_blocker(self.world.now));
        panic!("G10: after healing, a command or a read waits: {record_blocker:?}");
    }
}
