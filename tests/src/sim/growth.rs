//! Tests of swap that grows: it bids for a second area, and a donor fails or runs short while the
//! area's slabs are being granted.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use swapmeet_mirror::Copies;
use swapmeet_protocol::{Price, Request, VolumeId};
use swapmeet_volume::{DonorEntry, Geometry, Spec, Volume};

use super::worker::{Machine, Worker};
use super::world::World;
use super::{HEALING_STEPS, QUEUES, SLAB_BYTES, VOLUME_BYTES};

const AREA: Range<u64> = VOLUME_BYTES / 2..VOLUME_BYTES;

const STEP: Duration = Duration::from_millis(50);

struct Swap {
    world: World,
    worker: Worker,
    is_bidding: bool,
    has_grown: bool,
}

#[test]
fn swap_grows_although_a_donor_dies_with_the_only_copy_of_a_new_slab() {
    for_each_seed(async |seed| {
        let mut swap = Swap::bidding(seed, 3).await;
        // Requests then take several steps, so a slab can be caught between its two grants.
        swap.world.promptness = 0.1;
        swap.run_until(|swap| swap.new_slabs().any(|it| it.current.len() == 1)).await;
        swap.world.promptness = 1.0;
        let lone = swap.new_slabs().find(|it| it.current.len() == 1).unwrap();
        let (_, copy) = lone.each(lone.current).next().unwrap();
        let donor = swap
            .worker
            .controller()
            .donors()
            .get(copy.donor)
            .map(DonorEntry::identity)
            .unwrap()
            .clone();
        swap.world.donor(&donor).crash();
        // Hold up the other grants. A large area takes so long that the dead donor counts as away
        // before the other slabs have all their copies.
        swap.world.donors.iter_mut().for_each(|donor| donor.ignores_grants = true);
        for _ in 0..200 {
            swap.step().await;
        }
        swap.world.donors.iter_mut().for_each(|donor| donor.ignores_grants = false);
        swap.run_until(|swap| swap.has_grown).await;
    });
}

#[test]
fn swap_gives_up_its_part_of_an_area_if_only_the_donor_that_has_that_part_has_room() {
    for_each_seed(async |seed| {
        let mut swap = Swap::bidding(seed, 2).await;
        swap.run_until(|swap| swap.new_slabs().any(|it| !it.current.is_empty())).await;
        swap.world.donors[1].answer(Request::Lend(VOLUME_BYTES - SLAB_BYTES)).unwrap();
        swap.run_until(Swap::holds_only_its_base).await;
    });
}

#[test]
fn swap_keeps_its_part_of_an_area_while_surveys_miss_a_donor() {
    for_each_seed(async |seed| {
        let mut swap = Swap::bidding(seed, 2).await;
        swap.run_until(|swap| swap.new_slabs().any(|it| !it.current.is_empty())).await;
        swap.world.donors[1].is_slow = true;
        for _ in 0..200 {
            swap.step().await;
            assert!(swap.new_slabs().any(|it| !it.current.is_empty()), "seed {seed}");
        }
        swap.world.donors[1].is_slow = false;
        swap.run_until(|swap| swap.has_grown).await;
    });
}

#[test]
fn swap_grows_without_waiting_for_the_end_of_a_grant_that_a_frozen_donor_has() {
    for_each_seed(async |seed| {
        let mut swap = Swap::bidding(seed, 3).await;
        // Requests then take several steps, so one can be caught on its way.
        swap.world.promptness = 0.3;
        swap.run_until(|swap| swap.world.control.donor_awaiting_grant().is_some()).await;
        let frozen = swap.world.control.donor_awaiting_grant().unwrap();
        // The grant takes a minute to time out. Over RDMA, a frozen donor's memory even stays in
        // reach.
        (swap.world.donors[frozen].is_slow, swap.world.donors[frozen].ignores_grants) =
            (true, true);
        swap.world.promptness = 1.0;
        let start = swap.world.now;
        while !swap.has_grown {
            swap.step().await;
            assert!(swap.world.now < start + Duration::from_secs(20), "seed {seed}");
        }
    });
}

#[test]
fn swap_grows_only_while_that_leaves_the_room_to_repair_a_donor() {
    for_each_seed(async |seed| {
        let mut swap = Swap::bidding(seed, 3).await;
        // The whole volume would fit on all three donors, but not on two.
        let lend = |swap: &mut Swap, bytes| {
            swap.world.donors.iter_mut().for_each(|it| drop(it.answer(Request::Lend(bytes))));
        };
        lend(&mut swap, VOLUME_BYTES - SLAB_BYTES);
        for _ in 0..200 {
            swap.step().await;
        }
        assert!(swap.holds_only_its_base(), "seed {seed}");
        lend(&mut swap, VOLUME_BYTES);
        swap.run_until(|swap| swap.has_grown).await;
    });
}

fn for_each_seed(scenario: impl AsyncFn(u64)) {
    (0..20).for_each(|seed| super::runtime::in_virtual_time(scenario(seed)));
}

impl Swap {
    async fn bidding(seed: u64, donors: u16) -> Self {
        let mut world = World::new(Rng::with_seed(seed), None, donors, 1);
        (0..donors).for_each(|donor| world.start_donor(donor.into(), 4 * VOLUME_BYTES));
        let geometry = Geometry::new(VOLUME_BYTES, None, 2).unwrap();
        let machine = Machine::new(0, 0, true, &world);
        let spec = Spec { base_bytes: AREA.start, ..machine.spec(VolumeId([1; 16]), geometry) };
        let worker = world.complete(machine.start_swap(&spec)).await.unwrap();
        let mut swap = Self { world, worker, is_bidding: false, has_grown: false };
        swap.run_until(Self::holds_only_its_base).await;
        Self { is_bidding: true, ..swap }
    }

    async fn run_until(&mut self, is_done: fn(&Self) -> bool) {
        for _ in 0..HEALING_STEPS {
            self.step().await;
            if is_done(self) {
                return;
            }
        }
        panic!(
            "the new slabs are stuck with {:?}",
            Vec::from_iter(self.new_slabs().map(|it| it.current))
        );
    }

    async fn step(&mut self) {
        let (_, slabs) = self.worker.volume.growth().expect("the swap has two areas");
        self.has_grown = self.is_bidding && slabs.occupy(AREA, Price::LEAST);
        self.world.run_control(STEP).await;
        self.world.catch_up();
        (0..=QUEUES).for_each(|queue| drop(self.worker.queues.run(queue, &mut self.world)));
    }

    fn new_slabs(&self) -> impl Iterator<Item = Copies> {
        let slabs = self.worker.queues.map.slabs().map(|slab| slab.copies());
        slabs.skip((AREA.start / SLAB_BYTES).try_into().unwrap())
    }

    fn holds_only_its_base(&self) -> bool {
        let ledgers = self.world.donors.iter().flat_map(|it| &it.ledger);
        ledgers.map(memserver::Ledger::held_bytes).sum::<u64>() == 2 * AREA.start
    }
}
