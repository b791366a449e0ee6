//! The scenario in which one host serves a swap or named volume throughout, while its worker, its
//! donors and the network fail.
//!
//! Every result is checked against `model.rs`. After the faulty steps, the scenario heals the
//! faults, reads every page back, and demands that repair restores every copy.

mod health;
mod model;
#[cfg(test)]
mod silence;

use std::time::Duration;

use fastrand::Rng;
use swapmeet_lab::PAGE;
use swapmeet_mirror::Copies;
use swapmeet_protocol::{Duty, Identity, Kind, VolumeId};
use swapmeet_queue::{Command, DonorIndex, Op, PageFaults};
use swapmeet_volume::{DonorEntry, Geometry, Location, Pool, RecordBlocker, Takeover};

use self::model::Model;
use super::pages::{self, SLAB_PAGES, slab_of};
use super::worker::{Holders, Machine, TAGS, Worker, claim, holders};
use super::world::World;
use super::{Bug, HEALING_STEPS, QUEUES, SLAB_BYTES, Stats, VOLUME_BYTES};

const SLABS: usize = 8;
const FAULTY_STEPS: u32 = 300;

struct Simulation {
    world: World,
    machine: Machine,
    worker: Worker,
    model: Model,
    copies: u64,
    /// For each slab, the donors of its current copies as of the last check.
    holders: Holders,
    /// For each slab, the donor of a stale copy that has yet to catch up.
    stale: [Option<DonorIndex>; SLABS],
    stats: Stats,
}

pub(super) async fn run(rng: Rng, bug: Option<Bug>) -> Stats {
    let mut simulation = Simulation::new(rng, bug).await;
    simulation.world.draw_control_speed();
    let rng = &mut simulation.world.rng;
    let (steps_per_fault, is_destructive) = (rng.u32(4..40), rng.bool());
    for _ in 0..FAULTY_STEPS {
        if simulation.world.rng.u32(..steps_per_fault) == 0 {
            simulation.inject_a_fault(is_destructive);
        }
        let command = pages::draw(&mut simulation.world.rng);
        simulation.submit(command);
        simulation.step().await;
        if is_destructive && simulation.world.rng.u8(..40) == 0 {
            simulation.kill_donors_if_healthy().await;
        }
    }
    simulation.heal_until(Simulation::is_idle).await;
    for page in pages::RUNS.into_iter().flatten() {
        simulation.submit(Command { op: Op::Read, pages: page..page + 1 });
        simulation.heal_until(Simulation::is_idle).await;
    }
    simulation.heal_until(Simulation::is_fully_replicated).await;
    if simulation.worker.controller().record_blocker(simulation.world.now).is_none() {
        // Even the pages that were lost can be written again.
        simulation.write_every_page().await;
        simulation.interrupt_a_donor().await;
        simulation.kill_donors_if_healthy().await;
    }
    let Model { reads, digest, .. } = simulation.model;
    Stats { reads, digest, ..simulation.stats }
}

impl Simulation {
    async fn new(mut rng: Rng, bug: Option<Bug>) -> Self {
        let copies = [1, 2, 2, 2, 3, 4][rng.usize(..6)];
        let (first_donors, timeout) = (
            u16::from(copies) + rng.u16(..2),
            (rng.u8(..3) == 0).then(|| Duration::from_millis(rng.u64(..3000))),
        );
        let mut world = World::new(rng, bug, first_donors + 3, 1);
        let geometry = Geometry::new(VOLUME_BYTES, None, copies).expect("the geometry is valid");
        (0..first_donors).for_each(|donor| world.start_donor(donor.into(), VOLUME_BYTES));
        let kind = [Kind::Swap, Kind::Named][world.rng.usize(..2)];
        if kind == Kind::Swap {
            let faults = world.dials.page_faults.insert(PageFaults::new(world.now));
            faults.note_swap_out();
        }
        let mut machine = Machine::new(0, 0, true, &world);
        machine.options.io_timeout = timeout;
        let spec = machine.spec(VolumeId(world.rng.u128(..).to_le_bytes()), geometry);
        let start = async {
            if kind == Kind::Swap {
                return machine.start_swap(&spec).await;
            }
            Pool::find(machine.access.clone()).await?.create(&spec).await?;
            machine.attach(machine.lock().await?, claim(Takeover::TheDead), |_, _| {}).await
        };
        let worker = world.complete(start).await.expect("nothing has failed yet");
        let (holders, model) = (holders(&worker.controller()), Model::new(timeout.is_some()));
        Self {
            world,
            machine,
            worker,
            model,
            copies: copies.into(),
            holders,
            stale: [None; _],
            stats: Stats::default(),
        }
    }

    fn inject_a_fault(&mut self, is_destructive: bool) {
        self.stats.faults += 1;
        match self.world.rng.u8(..10) {
            0 => self.replace_the_worker(),
            1 if is_destructive => self.corrupt_a_copy(),
            _ => self.world.inject_a_fault(is_destructive),
        }
    }

    fn replace_the_worker(&mut self) {
        self.model.abandon_all();
        self.worker = self.machine.recover().expect("G6: there is a state file");
    }

    fn corrupt_a_copy(&mut self) {
        let (page, byte) =
            (pages::draw(&mut self.world.rng).pages.start, self.world.rng.usize(..PAGE));
        let copies = self.copies_of(slab_of(page));
        let victim = copies.each(copies.live()).nth(self.world.rng.usize(..2));
        if self.model.pages[&page].is_busy {
            return;
        }
        victim.and_then(|(_, copy)| self.with_page(copy, page, |bytes| bytes[byte] ^= 1));
        self.model.pages.entry(page).and_modify(|page| page.is_corrupted = true);
    }

    fn submit(&mut self, command: Command) {
        let (number, tag) = (self.world.rng.u16(..QUEUES), self.world.rng.u16(..TAGS));
        if self.model.allows((number, tag), &command) {
            let faults = self.world.dials.page_faults.iter().filter(|_| command.op == Op::Read);
            faults.for_each(|it| it.note_read(self.world.now));
            let queue = self.worker.queues.core(number);
            self.model.begin((number, tag), command.clone(), queue.buffers.get_mut(tag));
            queue.submit(tag, command);
        }
    }

    async fn step(&mut self) {
        let time = Duration::from_millis(self.world.rng.u64(1..160));
        self.step_by(time).await;
    }

    async fn step_by(&mut self, time: Duration) {
        self.world.run_control(time).await;
        for holders in self.worker.decisions.take_holders() {
            self.check_drops(holders, |_| false);
        }
        self.check_current_copies(|_| false);
        self.world.catch_up();
        let may_write: [_; SLABS] = std::array::from_fn(|slab| self.model.may_write_to(slab));
        for queue in 0..=QUEUES {
            if self.world.is_prompt() {
                let queues = &mut self.worker.queues;
                for (tag, result) in queues.run(queue, &mut self.world) {
                    let buffer = queues.front[usize::from(queue)].core.buffers.get_mut(tag);
                    self.model.end((queue, tag), result, buffer, &queues.map);
                }
                self.check_current_copies(|slab| may_write[slab]);
            }
        }
        let differs = self.find_a_differing_copy(false);
        assert!(differs.is_none(), "G2: a current copy of page {differs:?} is not the last write");
        self.check_that_every_holder_is_acting();
        self.count_catch_ups();
    }

    fn count_catch_ups(&mut self) {
        for slab in 0..SLABS {
            let copies = self.copies_of(slab);
            let returned = copies.on(|donor| Some(donor) == self.stale[slab]);
            self.stats.catch_ups += (returned & copies.current).len();
            if (returned & copies.rebuilding).is_empty() {
                self.stale[slab] = copies.stale_donor();
            }
        }
    }

    async fn heal_until(&mut self, is_done: fn(&Self) -> bool) {
        for _ in 0..HEALING_STEPS {
            self.world.heal();
            self.step().await;
            let (controller, now) = (self.worker.controller(), self.world.now);
            if controller.record_blocker(now) == Some(RecordBlocker::Orphaned)
                && !controller.must_start_again(now)
            {
                assert!(self.world.deaths > 0, "G3: no acting donor is left, though none has died");
                return;
            } else if is_done(self) {
                return;
            }
        }
        let describe = |it: &Identity| format!("{}: {:?}", it.name, self.duty_of(it));
        let slabs =
            Vec::from_iter(self.holders.iter().map(|it| Vec::from_iter(it.iter().map(describe))));
        panic!("G3: after healing, I/O waits, a copy is missing or a slab is leaked: {slabs:?}");
    }

    fn is_idle(&self) -> bool {
        self.model.is_idle()
    }

    /// True if every slab has all its copies, the copies agree, the controller is at rest, and
    /// donors hold nothing else.
    fn is_fully_replicated(&self) -> bool {
        let is_lending = |it: &Identity| self.duty_of(it) == Some(Duty::Lending);
        let is_fully_replicated =
            |it: &Vec<Identity>| it.len() as u64 == self.copies && it.iter().all(is_lending);
        let held =
            self.world.donors.iter().flat_map(|it| &it.ledger).map(memserver::Ledger::held_bytes);
        self.holders.iter().all(is_fully_replicated)
            && held.sum::<u64>() == self.holders.iter().flatten().count() as u64 * SLAB_BYTES
            && self.worker.controller().is_at_rest(self.world.now)
            && self.find_a_differing_copy(true).is_none()
    }

    fn check_current_copies(&mut self, may_write: impl Fn(usize) -> bool) {
        if (0..SLABS).all(|slab| self.is_unchanged(slab)) {
            (0..SLABS)
                .filter(|&slab| self.holders[slab].is_empty())
                .for_each(|slab| self.model.lose(slab));
        } else {
            let holders = holders(&self.worker.controller());
            self.check_drops(holders, may_write);
        }
    }

    /// Checks a change of the current copies against G2 and G3, and records it in `holders`. A
    /// living donor's copy may go only if it missed a write, if it has been replaced, or if its
    /// donor is stopping and there was another copy. `may_write` says whether a slab may have had a
    /// write.
    fn check_drops(&mut self, new_holders: Holders, may_write: impl Fn(usize) -> bool) {
        for (slab, holders) in new_holders.into_iter().enumerate() {
            if holders.is_empty() {
                self.model.lose(slab);
            }
            if holders == self.holders[slab] {
                continue;
            }
            let before = &self.holders[slab];
            let dropped = before.iter().filter(|it| !holders.contains(it));
            let living = Vec::from_iter(dropped.filter_map(|it| self.duty_of(it)));
            // The copies from before the change are counted, dead or not: a donor that the
            // controller relied on may have died just after it was last heard.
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
            self.stats.rebuilds +=
                holders.iter().filter(|it| !self.holders[slab].contains(it)).count() as u64;
            self.stats.revivals += u64::from(self.holders[slab].is_empty());
            self.holders[slab] = holders;
        }
    }

    /// Finds a page with a current copy that differs from the model. A page that the scenario has
    /// corrupted counts only if `must_be_repaired` is set and a good copy is left to repair it
    /// from.
    fn find_a_differing_copy(&self, must_be_repaired: bool) -> Option<u64> {
        // Only a named volume stores the zeros of a discarded page.
        let stores_zeros = self.worker.controller().record().kind == Kind::Named;
        let differs = |&(&number, page): &(&u64, &model::Page)| {
            let Some(content) = page.content.as_ref().filter(|it| {
                !page.is_busy
                    && !page.may_be_lost
                    && (it[..8] != [0; 8] || stores_zeros && !page.is_corrupted)
            }) else {
                return false;
            };
            let copies = self.copies_of(slab_of(number));
            let are_right = || {
                copies
                    .each(copies.current)
                    .filter_map(|(_, it)| self.with_page(it, number, |it| it == content))
            };
            (!page.is_corrupted || must_be_repaired && are_right().any(|it| it))
                && are_right().any(|it| !it)
        };
        self.model.pages.iter().find(differs).map(|(&number, _)| number)
    }

    fn copies_of(&self, slab: usize) -> Copies {
        self.worker.queues.map.slab(slab).copies()
    }

    fn is_unchanged(&self, slab: usize) -> bool {
        let (copies, controller) = (self.copies_of(slab), self.worker.controller());
        let holders = copies
            .each(copies.current)
            .map(|(_, copy)| controller.donors().get(copy.donor).map(DonorEntry::identity));
        holders
            .map(|it| it.map(|it| it.incarnation))
            .eq(self.holders[slab].iter().map(|it| Some(it.incarnation)))
    }

    /// The duty of the donor that `identity` names, or `None` if that incarnation has ended.
    fn duty_of(&self, identity: &Identity) -> Option<Duty> {
        let donor = self.world.donors.iter().find(|donor| donor.is(identity))?;
        donor.ledger.as_ref().map(|ledger| ledger.describe().duty)
    }

    /// Calls `look` with the bytes of `page` in `copy`. Returns `None` if the copy's donor has
    /// died.
    fn with_page<T>(
        &self,
        copy: Location,
        page: u64,
        look: impl FnOnce(&mut [u8]) -> T,
    ) -> Option<T> {
        let controller = self.worker.controller();
        let identity = controller
            .donors()
            .get(copy.donor)
            .map(DonorEntry::identity)
            .expect("a copy's donor is in the table");
        let donor = self.world.donors.iter().find(|donor| donor.is(identity))?;
        let place = copy.region.offset(page % SLAB_PAGES * PAGE as u64);
        Some(
            donor
                .gate(self.worker.controller().record().volume)
                .and_then(|gate| gate.with_page(place, look))
                .expect("G5: a copy has been freed"),
        )
    }
}
