//! The scenario in which several hosts compete for one volume name. They create, attach, take over,
//! tend, change, detach and delete it, while they crash and the network is partitioned.
//!
//! `commands.rs` has what their users run, and `history.rs` checks their I/O.

mod commands;
mod history;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::replace;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use swapmeet_lab::PAGE;
use swapmeet_protocol::VolumeId;
use swapmeet_queue::{Command, IoError, Op};
use swapmeet_transport::Tag;
use swapmeet_volume::{Geometry, Takeover, Volume, VolumeError};
use tokio::task::{JoinHandle, spawn_local};

use self::commands::{Done, Histories, Outcome, User};
use self::history::CommandId;
use super::donor::Path;
use super::pages::{self, SLAB_PAGES};
use super::worker::{Machine, Queues, TAGS, Worker};
use super::world::World;
use super::{Bug, HEALING_STEPS, QUEUES, SLAB_BYTES, Stats, VOLUME_BYTES};

const HOSTS: usize = 3;
const FAULTY_STEPS: u32 = 500;
/// How long a split of the network lasts: long enough for commands to give up on silent donors.
const SPLIT_STEPS: u32 = 250;
/// The size that `set` grows a volume to at most.
const MAX_BYTES: u64 = VOLUME_BYTES + 2 * SLAB_BYTES;
/// The first page that the smallest volume lacks.
const END: u64 = VOLUME_BYTES / PAGE as u64;
/// The pages that users touch, as far as the volume has them. Growth adds the last two runs.
const RUNS: [Range<u64>; 3] =
    [SLAB_PAGES - 3..SLAB_PAGES + 3, END - 2..END + 4, END + SLAB_PAGES - 2..END + SLAB_PAGES + 2];

struct Simulation {
    world: World,
    geometry: Geometry,
    /// True if no host attaches or deletes the volume while another has it or is getting it. Only
    /// tenders and `set` then disturb a borrower, so it must never lose the volume.
    is_orderly: bool,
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
    /// The worker of a borrower, or a tender at work.
    worker: Option<Worker>,
    /// The claim with which the borrower attached. `None` for a tender.
    claim: Option<u64>,
    /// The claim that the worker's record had when it was last seen.
    latest_claim: u64,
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
    let (mut detaches, mut split_until) = (0, 0);
    for step in 0..FAULTY_STEPS {
        let has_detached = replace(&mut detaches, simulation.stats.detaches) < detaches;
        if has_detached && simulation.world.rng.u8(..3) == 0 {
            simulation.split_the_network();
            split_until = step + SPLIT_STEPS;
        } else if step >= split_until && simulation.world.rng.u32(..steps_per_fault) == 0 {
            simulation.inject_a_fault(is_destructive);
        }
        (0..HOSTS).for_each(|host| simulation.act(host));
        simulation.step().await;
    }
    simulation.check_that_the_borrower_goes_on().await;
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
            claim: None,
            latest_claim: 0,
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
        // A tender has no state file, and nobody replaces it.
        if self.kill_worker() && self.claim.is_some() {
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
        // Lengthening a slab takes room for both of its forms.
        world.scale.lend_bytes = MAX_BYTES + SLAB_BYTES;
        (0..donors).for_each(|donor| world.start_donor(donor.into(), world.scale.lend_bytes));
        let bytes = VOLUME_BYTES + [0, 2 * PAGE as u64][world.rng.usize(..2)];
        let geometry =
            Geometry::new(bytes, Some(SLAB_BYTES), copies).expect("the geometry is valid");
        let is_orderly = world.rng.u8(..3) == 0;
        let hosts = std::array::from_fn(|number| Host::boot(number, 0, &world));
        let (histories, stats) = Default::default();
        Self { world, geometry, is_orderly, hosts, histories, refusal: None, stats }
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

    /// Cuts the first host and some donors off from the rest. If the volume is detached, both sides
    /// try to claim it, and only a side with a quorum may.
    fn split_the_network(&mut self) {
        self.stats.faults += 1;
        for donor in &mut self.world.donors {
            let is_with_first = self.world.rng.bool();
            for (host, path) in donor.paths.iter_mut().enumerate() {
                *path = if (host == 0) == is_with_first { Path::OPEN } else { Path::CUT };
            }
        }
    }

    fn crash(&mut self, number: usize) {
        let host = &mut self.hosts[number];
        host.kill_worker();
        host.command.take().inspect(|command| command.abort());
        *host = Host::boot(number, host.boot + 1, &self.world);
    }

    /// Has the user of one host do something random: I/O or a detach if the host has the volume
    /// attached, and otherwise perhaps a command. A tender detaches when it is done, or by chance.
    fn act(&mut self, number: usize) {
        let is_busy = |it: &Host| it.command.is_some() || it.claim.is_some();
        let may_compete = !self.is_orderly || !self.hosts.iter().any(is_busy);
        let (host, rng) = (&mut self.hosts[number], &mut self.world.rng);
        let (roll, volume) = (rng.u16(..400), VolumeId(rng.u128(..).to_le_bytes()));
        let is_free = self.world.donors.iter().all(|donor| donor.volumes().next().is_none());
        match &host.worker {
            Some(worker) if roll < 4 || roll < 40 && worker.volume.is_abandoned() => host.detach(),
            Some(worker) if host.claim.is_none() && worker.volume.is_at_rest() => host.detach(),
            Some(_) => {
                let command = pages::draw_from(&RUNS, rng);
                self.submit(number, command);
            }
            None if host.command.is_some() || host.detaching.is_some() => {}
            None if roll < 2 || is_free && roll < 200 => {
                let access =
                    self.world.control.access((number, host.boot), &self.world.donors, true);
                let geometry = self.geometry;
                self.start(number, |it| it.create(access, volume, geometry));
            }
            None if (14..20).contains(&roll) => self.start(number, |it| it.tend(roll < 16)),
            None if (20..23).contains(&roll) => {
                let bytes = [0, PAGE as u64, SLAB_BYTES, MAX_BYTES][rng.usize(..4)];
                let copies = [None, None, Some(1), Some(2), Some(3)][rng.usize(..5)];
                self.start(number, |it| it.set(bytes, copies));
            }
            None if !may_compete => {}
            None if roll < 3 && !self.is_orderly => {
                self.start(number, |it| it.delete(volume.0[0] < 100));
            }
            None if roll < 6 => self.start(number, |it| it.attach(Takeover::TheDead)),
            None if roll < 14 || self.is_orderly && roll < 100 => {
                self.start(number, |it| it.attach(Takeover::Anybody))
            }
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
        let Host { worker: Some(worker), claim: Some(claim), pending, .. } =
            &mut self.hosts[number]
        else {
            return;
        };
        let is_within = command.pages.end * PAGE as u64 <= worker.volume.shape().size_bytes;
        let overlaps = |(_, it): &(_, Range<u64>)| it.clone().any(|it| command.pages.contains(&it));
        if is_within && !pending.contains_key(&slot) && !pending.values().any(overlaps) {
            let volume = worker.volume.id();
            let queue = worker.queues.core(queue);
            let mut histories = self.histories.borrow_mut();
            let history = histories.entry(volume).or_default();
            let id = history.begin(*claim, command.clone(), queue.buffers.get_mut(tag));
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
            Ok(Done::Attached { worker, claim, is_takeover }) => {
                self.stats.takeovers += u64::from(is_takeover);
                let host = &mut self.hosts[number];
                (host.worker, host.claim, host.latest_claim) = (Some(*worker), Some(claim), claim);
            }
            Ok(Done::Tending(worker)) => {
                self.stats.turns += 1;
                self.hosts[number].worker = Some(*worker);
            }
            Ok(Done::Changed) => self.stats.changes += 1,
            Ok(Done::Other) => {}
            Err(refusal) => self.refusal = Some(refusal),
        }
    }

    fn run_worker(&mut self, number: usize) {
        let Host { worker, claim, latest_claim, pending, detaching, .. } = &mut self.hosts[number];
        if detaching.take_if(|(task, _)| task.is_finished()).is_some() {
            self.stats.detaches += 1;
        }
        claim.take_if(|_| worker.is_none() && detaching.is_none());
        if let Some((_, queues)) = detaching
            && self.world.is_prompt()
        {
            queues.run(QUEUES, &mut self.world);
        }
        let Some(worker) = worker else { return };
        if claim.is_some() {
            let newest = worker.controller().record().generation.claim;
            self.stats.resumptions += u64::from(replace(latest_claim, newest) < newest);
            assert!(
                !worker.volume.is_abandoned() || !self.is_orderly || self.world.deaths > 0,
                "G6: a borrower has lost its volume, although no other has attached it"
            );
        }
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

    /// Heals the faults, and checks that a borrower whose only rivals were tenders and `set` can
    /// still write.
    async fn check_that_the_borrower_goes_on(&mut self) {
        let is_borrower = |it: &Host| it.claim.is_some() && it.worker.is_some();
        let Some(number) = self.hosts.iter().position(is_borrower) else { return };
        if self.is_orderly && self.world.deaths == 0 {
            self.heal_until(number, |host| host.pending.is_empty()).await;
            self.submit(number, Command { op: Op::Write, pages: RUNS[0].start..RUNS[0].start + 1 });
            self.heal_until(number, |host| host.pending.is_empty()).await;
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
        self.heal_until(0, |host| host.command.is_none()).await;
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
            self.heal_until(0, |host| host.pending.is_empty()).await;
        }
    }

    async fn heal_until(&mut self, number: usize, is_done: fn(&Host) -> bool) {
        for _ in 0..HEALING_STEPS {
            self.world.heal();
            self.step().await;
            if is_done(&self.hosts[number]) {
                return;
            }
        }
        let record_blocker = self.hosts[number]
            .worker
            .as_ref()
            .and_then(|it| it.controller().record_blocker(self.world.now));
        panic!("G10: after healing, a command or some I/O waits: {record_blocker:?}");
    }
}
