//! The market scenario for firm memory: swap volumes, whose slabs a donor can only have moved and
//! never take back, on donors whose hosts have unequal workloads of their own.

use std::time::Duration;

use fastrand::Rng;
use swapmeet_allocator::MemoryPressure;
use swapmeet_protocol::VolumeId;
use swapmeet_volume::Geometry;

use super::gossip::Gossip;
use super::zipf::{Distributions, best_convex_split};
use super::{Outcome, SLAB_PAGES};
use crate::sim::runtime::in_virtual_time;
use crate::sim::worker::Machine;
use crate::sim::world::World;
use crate::sim::{QUEUES, SLAB_BYTES};

const DONORS: u16 = 20;
const VOLUMES: usize = 10;
const VOLUME_SLABS: usize = 260;
/// Each donor host's RAM, in slabs.
const HOST_SLABS: usize = 384;
/// The RAM that a host never lends, whatever the price.
const FLOOR_SLABS: usize = 40;
const REFAULT_SECONDS: f64 = 100e-6;
const WARM_UP_SECONDS: u32 = 600;

/// The workload of a donor's own host.
struct Host {
    /// The workload's misses per second, indexed by the number of slabs that it has cached.
    misses: Vec<f64>,
    /// How much the workload has cached. RAM that the host gets back helps only as misses fill it.
    cached_slabs: f64,
}

/// Returns two outcomes: once the market has converged from an even spread, and again after the
/// hosts' workloads have shifted.
pub fn firm_volumes() -> [Outcome; 2] {
    in_virtual_time(run())
}

async fn run() -> [Outcome; 2] {
    let mut world = World::new(Rng::with_seed(1), None, DONORS, VOLUMES);
    let lend_bytes = (HOST_SLABS - FLOOR_SLABS) as u64 * SLAB_BYTES;
    (0..DONORS).for_each(|donor| world.start_donor(donor.into(), lend_bytes));
    world.promptness = 1.0;
    let geometry = Geometry::new(VOLUME_SLABS as u64 * SLAB_BYTES, Some(SLAB_BYTES), 2)
        .expect("the geometry is valid");
    let mut workers = Vec::new();
    for host in 0..VOLUMES {
        let machine = Machine::new(host, 0, false, &world);
        let spec = machine.spec(VolumeId(world.rng.u128(..).to_le_bytes()), geometry);
        workers.push(world.complete(machine.start_swap(&spec)).await.expect("the pool has room"));
    }
    let (mut gossip, distributions) =
        (Gossip::new(&world.donors, world.now), Distributions::new(16));
    let own_slabs = usize::from(DONORS) * HOST_SLABS - 2 * VOLUMES * VOLUME_SLABS;
    let mut run_with = async |shift: usize| {
        let host = |number: usize| Host {
            misses: distributions.misses(number + shift),
            cached_slabs: FLOOR_SLABS as f64,
        };
        let mut hosts = Vec::from_iter((0..DONORS.into()).map(host));
        let (mut misses, mut moved, mut held) = (0.0, 0, vec![0; hosts.len()]);
        for second in 0..WARM_UP_SECONDS + 60 {
            if second == WARM_UP_SECONDS {
                (misses, moved) = (0.0, 0);
            }
            for ((host, donor), held) in hosts.iter_mut().zip(&mut world.donors).zip(&mut held) {
                let ledger = donor.ledger.as_mut().expect("no donor dies");
                let slabs = ledger.held_bytes() / SLAB_BYTES;
                moved += slabs.saturating_sub(std::mem::replace(held, slabs));
                let pressure = host.second(HOST_SLABS as u64 - slabs);
                misses += pressure.refaults as f64;
                ledger.observe(pressure);
            }
            for _ in 0..10 {
                world.run_control(Duration::from_millis(100)).await;
                world.catch_up();
                gossip.pass(&mut world.donors, world.now);
                for worker in &mut workers {
                    (0..=QUEUES).for_each(|queue| _ = worker.queues.run(queue, &mut world));
                }
            }
        }
        assert!(held.iter().sum::<u64>() >= (2 * VOLUMES * VOLUME_SLABS) as u64, "copies are gone");
        let above_floors = Vec::from_iter(
            hosts.iter().map(|it| it.misses[FLOOR_SLABS.min(it.misses.len() - 1)..].to_vec()),
        );
        let even = hosts.iter().map(|it| it.misses.get(own_slabs / hosts.len()).unwrap_or(&0.0));
        Outcome {
            even: even.sum::<f64>() * REFAULT_SECONDS,
            market: misses / 60.0 * REFAULT_SECONDS,
            best: best_convex_split(&above_floors, own_slabs - hosts.len() * FLOOR_SLABS)
                * REFAULT_SECONDS,
            moved: Some(moved as f64 / (2 * VOLUMES * VOLUME_SLABS) as f64),
        }
    };
    [run_with(0).await, run_with(6).await]
}

impl Host {
    /// Runs the workload for one second in `own_slabs` of RAM, and returns the pressure that its
    /// donor would measure.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "they are small")]
    fn second(&mut self, own_slabs: u64) -> MemoryPressure {
        self.cached_slabs = self.cached_slabs.min(own_slabs as f64);
        let misses = *self.misses.get(self.cached_slabs as usize).unwrap_or(&0.0);
        self.cached_slabs += misses / SLAB_PAGES as f64;
        MemoryPressure {
            time: Duration::from_secs(1),
            refaults: misses as u64,
            stalled: Duration::ZERO,
            own_bytes: (self.cached_slabs * SLAB_BYTES as f64) as u64,
            is_idle: own_slabs as f64 - self.cached_slabs > (HOST_SLABS / 8) as f64,
        }
    }
}
