//! Swap bids for a further area, and its donors let it down halfway.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use swapmeet_protocol::{Kind, Price, Request};
use swapmeet_volume::Geometry;
use swapmeet_volume::machines::Copies;

use super::control::Letter;
use super::worker::{QUEUES, Worker};
use super::world::World;
use super::{HEALING_STEPS, SLAB_BYTES, VOLUME_BYTES};

const AREA: Range<u64> = VOLUME_BYTES / 2..VOLUME_BYTES;

struct Swap {
    world: World,
    worker: Worker,
    is_bidding: bool,
    has_grown: bool,
}

#[test]
fn it_grows_although_a_donor_dies_with_the_only_copy_of_a_new_slab() {
    for seed in 0..20 {
        let mut swap = Swap::bidding(seed, 3);
        swap.run_until(|swap| swap.new_slabs().any(|it| it.current.len() == 1));
        let lone = swap.new_slabs().find(|it| it.current.len() == 1).unwrap();
        let (_, copy) = lone.each(lone.current).next().unwrap();
        let (_, donor, _) = swap.worker.controller.donors().find(|it| it.0 == copy.donor).unwrap();
        swap.world.donor(donor).crash();
        // A large area takes so long that the donor counts as away before the rest is whole.
        for _ in 0..2 {
            (0..100).for_each(|_| swap.run_queues());
            swap.worker.run_control(&mut swap.world);
        }
        swap.run_until(|swap| swap.has_grown);
    }
}

#[test]
fn it_gives_up_its_part_of_an_area_if_only_the_donor_that_has_that_part_has_room() {
    for seed in 0..20 {
        let mut swap = Swap::bidding(seed, 2);
        swap.run_until(|swap| swap.new_slabs().any(|it| !it.current.is_empty()));
        swap.world.donors[1].answer(Request::Lend(VOLUME_BYTES - SLAB_BYTES)).unwrap();
        swap.run_until(Swap::holds_only_its_base);
    }
}

#[test]
fn it_keeps_its_part_of_an_area_while_surveys_miss_a_donor() {
    for seed in 0..20 {
        let mut swap = Swap::bidding(seed, 2);
        swap.run_until(|swap| swap.new_slabs().any(|it| !it.current.is_empty()));
        swap.world.donors[1].is_slow = true;
        for _ in 0..200 {
            swap.step();
            assert!(swap.new_slabs().any(|it| !it.current.is_empty()), "seed {seed}");
        }
        swap.world.donors[1].is_slow = false;
        swap.run_until(|swap| swap.has_grown);
    }
}

#[test]
fn it_grows_without_waiting_for_the_end_of_a_grant_that_a_frozen_donor_has() {
    for seed in 0..20 {
        let mut swap = Swap::bidding(seed, 3);
        // Requests then take several steps, so one can be caught on its way.
        swap.world.promptness = 0.3;
        swap.run_until(|swap| swap.world.mail.iter().any(|letter| letter.grantor().is_some()));
        let frozen = swap.world.mail.iter().find_map(Letter::grantor).unwrap().clone();
        // Its request neither arrives nor times out. Over RDMA, its memory even stays in reach.
        swap.world.donor(&frozen).is_slow = true;
        swap.world.promptness = 1.0;
        let start = swap.world.now;
        while !swap.has_grown {
            swap.world.mail.retain(|letter| letter.grantor() != Some(&frozen));
            swap.step();
            assert!(swap.world.now < start + Duration::from_secs(20), "seed {seed}");
        }
    }
}

impl Swap {
    fn bidding(seed: u64, donors: u16) -> Self {
        let mut world = World::new(Rng::with_seed(seed), None, donors, 1);
        (0..donors).for_each(|donor| world.start_donor(donor.into(), 4 * VOLUME_BYTES));
        let geometry = Geometry::new(VOLUME_BYTES, None, 2).unwrap();
        let worker = Worker::found(0, geometry, Kind::Swap, donors, None, &mut world);
        let mut swap = Self { world, worker, is_bidding: false, has_grown: false };
        swap.worker.controller.vacate(AREA);
        swap.run_until(Self::holds_only_its_base);
        Self { is_bidding: true, ..swap }
    }

    fn run_until(&mut self, is_done: fn(&Self) -> bool) {
        for _ in 0..HEALING_STEPS {
            self.step();
            if is_done(self) {
                return;
            }
        }
        panic!("it is stuck with {:?}", Vec::from_iter(self.new_slabs().map(|it| it.current)));
    }

    fn step(&mut self) {
        self.has_grown = self.is_bidding && self.worker.controller.occupy(AREA, Price::LEAST);
        self.run_queues();
        self.worker.run_control(&mut self.world);
    }

    fn run_queues(&mut self) {
        self.world.pass(Duration::from_millis(50));
        (0..=QUEUES).for_each(|queue| drop(self.worker.run_queue(queue, &self.world)));
    }

    fn new_slabs(&self) -> impl Iterator<Item = Copies> {
        let slabs = self.worker.map.slabs().map(|slab| slab.copies());
        slabs.skip((AREA.start / SLAB_BYTES).try_into().unwrap())
    }

    fn holds_only_its_base(&self) -> bool {
        let ledgers = self.world.donors.iter().flat_map(|it| &it.ledger);
        ledgers.map(memserver::Ledger::held_bytes).sum::<u64>() == 2 * AREA.start
    }
}
