//! A deterministic simulator that hunts for counterexamples to the guarantees.
//!
//! It runs the real engines, repairer, steward and ledgers on a virtual clock. One seed decides the
//! volume, the rates of the faults, and every event. First it checks safety under the faults. Then
//! it heals them, and demands full health with no slab leaked. It panics where a check fails.

mod donor;
mod model;
pub(crate) mod wire;
mod worker;
mod world;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use swapmeet_lab::PAGE;
use swapmeet_protocol::{
    Custody, Duty, Host, Identity, Kind, Name, Record, Reply, Request, SlabCopy, VolumeId,
};
use swapmeet_volume::machines::{Copies, Location, Map, Notes, Steward};
use swapmeet_volume::{Command, Geometry, Op, StateFile};

use self::model::Model;
use self::worker::{QUEUES, TAGS, Worker};
use self::world::World;

const VOLUME: VolumeId = VolumeId([1; 16]);
const VOLUME_BYTES: u64 = 16 << 20;
const SLAB_BYTES: u64 = 2 << 20;
const SLAB_PAGES: u64 = SLAB_BYTES / PAGE as u64;
const SLABS: usize = 8;
const FAULTY_STEPS: u32 = 300;
const HEALING_STEPS: u32 = 3000;

/// A defect to plant where the real code meets the simulated, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// A donor carries out the requests of a connection that it has replaced.
    NoFencing,
    /// A write is reported done as soon as it is sent.
    EarlyAcknowledgement,
    /// A copy that has missed a write stays current.
    SkippedStaleMark,
    /// A copy goes stale as soon as its donor is silent.
    StaleOnTimeout,
}

/// What happened in one run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Reads that were checked.
    pub reads: u64,
    /// Faults, other than delays and torn writes.
    pub faults: u64,
    /// Copies that were rebuilt or moved.
    pub rebuilds: u64,
    /// Sums up the order and the result of all I/O.
    pub digest: u64,
}

struct Simulation {
    world: World,
    worker: Worker,
    file: StateFile,
    copies: u64,
    timeout: Option<Duration>,
    /// For each slab, the donors of its current copies as of the last check.
    holders: Vec<Vec<Identity>>,
    tally: Tally,
}

/// Runs the world of one seed.
pub fn run(seed: u64, bug: Option<Bug>) -> Tally {
    let mut simulation = Simulation::new(Rng::with_seed(seed), bug);
    let rng = &mut simulation.world.rng;
    let (calm, is_destructive) = (rng.u32(4..40), rng.bool());
    for _ in 0..FAULTY_STEPS {
        if simulation.world.rng.u32(..calm) == 0 {
            simulation.inject_a_fault(is_destructive);
        }
        let command = Model::draw(&mut simulation.world.rng);
        simulation.submit(command);
        simulation.step();
    }
    simulation.heal_until(Simulation::is_idle);
    for page in model::RUNS.into_iter().flatten() {
        simulation.submit(Command { op: Op::Read, pages: page..page + 1 });
        simulation.heal_until(Simulation::is_idle);
    }
    simulation.heal_until(Simulation::is_whole);
    let Model { reads, digest, .. } = simulation.world.model;
    Tally { reads, digest, ..simulation.tally }
}

impl Simulation {
    fn new(mut rng: Rng, bug: Option<Bug>) -> Self {
        let copies = [1, 2, 2, 2, 3, 4][rng.usize(..6)];
        let (first_donors, timeout) = (
            u16::from(copies) + rng.u16(..2),
            (rng.u8(..3) == 0).then(|| Duration::from_millis(rng.u64(..3000))),
        );
        let mut world = World::new(rng, bug, first_donors + 3, Model::new(timeout.is_some()));
        let geometry = Geometry::new(VOLUME_BYTES, None, copies).expect("it is within the limits");
        let record = create(&mut world, geometry, copies, first_donors);
        let file = StateFile::create(None, geometry, 8).expect("there is memory");
        let map = Arc::new(Map::new(file.clone(), QUEUES + 1));
        let steward =
            Steward::new(map.clone(), &record, Name::lossy("borrower"), QUEUES, world.now);
        let worker = Worker::new(map, steward, timeout, world.now);
        let (holders, tally) = (vec![Vec::new(); SLABS], Tally::default());
        let mut simulation =
            Self { world, worker, file, copies: copies.into(), timeout, holders, tally };
        simulation.holders = (0..SLABS).map(|slab| simulation.holders_of(slab)).collect();
        simulation
    }

    fn inject_a_fault(&mut self, is_destructive: bool) {
        self.tally.faults += 1;
        match self.world.rng.u8(..10) {
            0 => self.replace_the_worker(),
            1 if is_destructive => self.corrupt_a_copy(),
            _ => self.world.meddle(is_destructive),
        }
    }

    fn replace_the_worker(&mut self) {
        self.world.model.abandon_all();
        self.world.mail.iter_mut().for_each(|letter| letter.asker = None);
        let (map, now) = (Arc::new(Map::new(self.file.clone(), QUEUES + 1)), self.world.now);
        let steward =
            Steward::succeed(map.clone(), Notes::read(&self.file).expect("there are notes"), now);
        self.worker = Worker::new(map, steward, self.timeout, now);
    }

    fn corrupt_a_copy(&mut self) {
        let (page, byte) =
            (Model::draw(&mut self.world.rng).pages.start, self.world.rng.usize(..PAGE));
        let copies = self.copies_of(slab_of(page));
        let victim = copies.each(copies.live()).nth(self.world.rng.usize(..2));
        if self.world.model.pages[&page].is_busy {
            return;
        }
        victim.and_then(|(_, copy)| self.with_page(copy, page, |bytes| bytes[byte] ^= 1));
        self.world.model.pages.entry(page).and_modify(|page| page.is_tainted = true);
    }

    fn submit(&mut self, command: Command) {
        let (number, tag) = (self.world.rng.u16(..QUEUES), self.world.rng.u16(..TAGS));
        if self.world.model.allows((number, tag), &command) {
            let queue = &mut self.worker.queues[usize::from(number)];
            self.world.model.begin((number, tag), command.clone(), queue.buffers.get_mut(tag));
            queue.submit(tag, command);
        }
    }

    fn step(&mut self) {
        let time = Duration::from_millis(self.world.rng.u64(1..160));
        self.world.pass(time);
        let may_write: [_; SLABS] = std::array::from_fn(|slab| self.world.model.may_write_to(slab));
        for queue in 0..=QUEUES {
            if self.world.is_prompt() {
                self.worker.run_queue(queue, &mut self.world);
                self.check_drops(|slab| may_write[slab]);
            }
        }
        self.worker.run_control(&mut self.world);
        self.check_drops(|_| false);
        let differs = self.find_a_differing_copy(false);
        assert!(differs.is_none(), "G2: a current copy of page {differs:?} is not the last write");
    }

    fn heal_until(&mut self, is_done: fn(&Self) -> bool) {
        for _ in 0..HEALING_STEPS {
            self.world.heal();
            self.step();
            if is_done(self) {
                return;
            }
        }
        let describe = |it: &Identity| format!("{}: {:?}", it.name, self.duty_of(it));
        let slabs =
            Vec::from_iter(self.holders.iter().map(|it| Vec::from_iter(it.iter().map(describe))));
        panic!("G3: after healing, I/O waits, a copy is missing or a slab is leaked: {slabs:?}");
    }

    fn is_idle(&self) -> bool {
        self.world.model.is_idle()
    }

    /// Every slab that has data left has all its copies, they agree, and donors hold nothing else.
    fn is_whole(&self) -> bool {
        let is_lending = |it: &Identity| self.duty_of(it) == Some(Duty::Lending);
        let is_whole = |it: &Vec<Identity>| {
            it.is_empty() || it.len() as u64 == self.copies && it.iter().all(is_lending)
        };
        let held =
            self.world.donors.iter().flat_map(|it| &it.ledger).map(memserver::Ledger::held_bytes);
        self.holders.iter().all(is_whole)
            && held.sum::<u64>() == self.holders.iter().flatten().count() as u64 * SLAB_BYTES
            && self.worker.steward.is_at_rest(self.world.now)
            && self.find_a_differing_copy(true).is_none()
    }

    /// G2 and G3: a living donor's copy goes only by missing a write, or once it has been replaced.
    fn check_drops(&mut self, may_write: impl Fn(usize) -> bool) {
        for slab in 0..SLABS {
            if self.is_unchanged(slab) {
                continue;
            }
            let holders = self.holders_of(slab);
            let before = &self.holders[slab];
            let dropped = before.iter().filter(|it| !holders.contains(it));
            let living = Vec::from_iter(dropped.filter_map(|it| self.duty_of(it)));
            // The copies that were counted on may have died just after they were last heard.
            let is_justified = match living[..] {
                [] => true,
                [Duty::Stopping] if before.len() > 1 => true,
                [_] if before.len() as u64 > self.copies => true,
                _ => may_write(slab) && !holders.is_empty(),
            };
            assert!(
                is_justified,
                "G2: slab {slab} went from {before:?} to {holders:?} for no reason"
            );
            self.tally.rebuilds +=
                holders.iter().filter(|it| !self.holders[slab].contains(it)).count() as u64;
            self.holders[slab] = holders;
        }
    }

    /// A page with a current copy that differs from the model. One that was corrupted counts only
    /// if it `must_be_mended` and can be.
    fn find_a_differing_copy(&self, must_be_mended: bool) -> Option<u64> {
        let differs = |&(&number, page): &(&u64, &model::Page)| {
            let Some(content) =
                page.content.as_ref().filter(|it| !page.is_busy && it[..8] != [0; 8])
            else {
                return false;
            };
            let copies = self.copies_of(slab_of(number));
            let are_right = || {
                copies
                    .each(copies.current)
                    .filter_map(|(_, it)| self.with_page(it, number, |it| it == content))
            };
            (!page.is_tainted || must_be_mended && are_right().any(|it| it))
                && are_right().any(|it| !it)
        };
        self.world.model.pages.iter().find(differs).map(|(&number, _)| number)
    }

    fn copies_of(&self, slab: usize) -> Copies {
        self.worker.map.slab(slab).copies()
    }

    fn identity_of(&self, copy: Location) -> &Identity {
        let mut seats = self.worker.steward.donors();
        seats.find(|seat| seat.0 == copy.donor).expect("a copy's donor has a seat").1
    }

    fn holders_of(&self, slab: usize) -> Vec<Identity> {
        let copies = self.copies_of(slab);
        copies.each(copies.current).map(|(_, copy)| self.identity_of(copy).clone()).collect()
    }

    fn is_unchanged(&self, slab: usize) -> bool {
        let copies = self.copies_of(slab);
        let holders =
            copies.each(copies.current).map(|(_, copy)| self.identity_of(copy).incarnation);
        holders.eq(self.holders[slab].iter().map(|it| it.incarnation))
    }

    /// `None` if that run of the donor has ended.
    fn duty_of(&self, identity: &Identity) -> Option<Duty> {
        let donor = self.world.donors.iter().find(|donor| donor.is(identity))?;
        donor.ledger.as_ref().map(|ledger| ledger.describe().duty)
    }

    /// `None` if the copy's donor has died.
    fn with_page<T>(
        &self,
        copy: Location,
        page: u64,
        look: impl FnOnce(&mut [u8]) -> T,
    ) -> Option<T> {
        let identity = self.identity_of(copy);
        let donor = self.world.donors.iter().find(|donor| donor.is(identity))?;
        let place = copy.region.offset(page % SLAB_PAGES * PAGE as u64);
        Some(
            donor
                .gate()
                .and_then(|gate| gate.with_page(place, look))
                .expect("G5: a copy has been freed"),
        )
    }
}

/// Starts the first donors, and gives them the volume.
fn create(world: &mut World, geometry: Geometry, copies: u8, donors: u16) -> Record {
    (0..donors).for_each(|donor| world.start_donor(donor.into(), VOLUME_BYTES));
    let mut record = Record {
        volume: VOLUME,
        name: Name::lossy("db"),
        kind: Kind::Named,
        size_bytes: VOLUME_BYTES,
        layout: geometry.layout(),
        lease: None,
        sequence: 0,
        generation: 1,
        custody: Custody::claim(Host {
            name: Name::lossy("borrower"),
            machine_id: [0; 16],
            boot_id: [0; 16],
        }),
        donors: world.donors[..donors.into()].iter().map(|donor| donor.identity.clone()).collect(),
        slabs: Vec::new(),
    };
    for donor in &mut world.donors[..donors.into()] {
        donor.answer(Request::Enlist(record.clone())).expect("a new donor is willing");
    }
    for slab in (0..).take(SLABS) {
        let grant = |donor: u16| {
            let request = Request::Grant {
                volume: VOLUME,
                slab: slab.into(),
                bytes: SLAB_BYTES,
                sequence: 0,
            };
            let Ok(Reply::Granted(region)) = world.donors[usize::from(donor)].answer(request)
            else {
                panic!("there is room")
            };
            SlabCopy { donor, region, is_current: true }
        };
        record
            .slabs
            .push((slab..).take(copies.into()).map(|it: u16| it % donors).map(grant).collect());
    }
    record
}

fn slab_of(page: u64) -> usize {
    usize::try_from(page / SLAB_PAGES).expect("the volume is small")
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    const SEEDS: std::ops::Range<u64> = 0..1000;

    #[test]
    fn the_guarantees_hold_under_random_faults() {
        let mut rebuilds = 0;
        for seed in SEEDS {
            let Ok(tally) = catch_unwind(|| run(seed, None)) else { panic!("seed {seed} fails") };
            rebuilds += tally.rebuilds;
        }
        assert!(rebuilds > SEEDS.end, "the faults are too mild to show anything");
    }

    #[test]
    fn a_seed_replays_exactly() {
        (0..20).for_each(|seed| assert_eq!(run(seed, None), run(seed, None)));
        assert_ne!(run(0, None).digest, run(1, None).digest);
    }

    #[test]
    fn each_planted_bug_is_caught() {
        for bug in
            [Bug::NoFencing, Bug::EarlyAcknowledgement, Bug::SkippedStaleMark, Bug::StaleOnTimeout]
        {
            let failure =
                SEEDS.into_iter().find_map(|seed| catch_unwind(|| run(seed, Some(bug))).err());
            let message = failure.and_then(|it| it.downcast::<String>().ok()).unwrap_or_default();
            assert!(message.starts_with("G1") || message.starts_with("G2"), "{bug:?}: {message:?}");
        }
    }
}
