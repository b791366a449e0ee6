//! A simulated market of caches that read at steady rates, and bid for slabs from donors whose
//! hosts have no workload of their own.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use memserver::SessionId;
use swapmeet_allocator::{Sampler, Valuation};
use swapmeet_cache::{CacheVolume, Decision, Index, SlabAllocator, Tenant};
use swapmeet_protocol::{Identity, Name, VolumeId};
use swapmeet_queue::DonorIndex;
use swapmeet_volume::Task;

use super::gossip::Gossip;
use crate::sim::SLAB_BYTES;
use crate::sim::world::World;

const STEPS_PER_SECOND: u32 = 10;
/// How many times a tenant is polled in one step. This makes an RPC to a donor take 10 ms.
const ROUNDS_PER_STEP: u32 = 10;
const MISS_COST: Duration = Duration::from_micros(100);
const MAX_SLABS: u64 = 2048;

pub(super) struct Market {
    pub(super) world: World,
    gossip: Gossip,
    caches: Vec<Simulated>,
    slab_pages: u32,
}

/// The reads of one cache: their rate, and a source of their page numbers.
pub(super) struct Workload<'a> {
    pub(super) reads_per_second: u32,
    pub(super) pages: Box<dyn FnMut() -> u32 + 'a>,
}

/// Totals over all caches, for one call of `Market::run`.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub(super) reads: u64,
    pub(super) misses: u64,
    pub(super) slabs_won: u64,
}

struct Simulated {
    volume: VolumeId,
    session: SessionId,
    tenant: Tenant,
    sampler: Sampler,
    index: Index<()>,
    slab_allocator: SlabAllocator,

    connected: BTreeMap<DonorIndex, Identity>,
}

impl Market {
    /// Makes a market of `caches` caches. A slab is priced and lent as 2 MiB but holds `slab_pages`
    /// pages, so that a run can be scaled down.
    pub(super) fn new(donors: u16, lend_bytes: u64, caches: usize, slab_pages: u32) -> Self {
        let mut world = World::new(Rng::with_seed(1), None, donors, 0);
        (0..donors).for_each(|donor| world.start_donor(donor.into(), lend_bytes));
        let cache = |_| {
            let (volume, (index, slab_allocator)) =
                (VolumeId(world.rng.u128(..).to_le_bytes()), Index::new(slab_pages));
            let record = CacheVolume::record(volume, Name::lossy("cache"), MAX_SLABS * SLAB_BYTES);
            let (tenant, sampler) = (
                Tenant::new(record, MAX_SLABS, world.now),
                Sampler::new(MAX_SLABS * u64::from(slab_pages)),
            );
            let (session, connected) = (world.control.new_session(), BTreeMap::new());
            Simulated { volume, session, tenant, sampler, index, slab_allocator, connected }
        };
        let caches = (0..caches).map(cache).collect();
        Self { gossip: Gossip::new(&world.donors, world.now), world, caches, slab_pages }
    }

    pub(super) fn run(&mut self, seconds: u32, workloads: &mut [Workload<'_>]) -> Counts {
        let (mut counts, slab_pages) = (Counts::default(), self.slab_pages.into());
        for step in 0..seconds * STEPS_PER_SECOND {
            self.world.pass(Duration::from_secs(1) / STEPS_PER_SECOND);
            self.gossip.pass(&mut self.world.donors, self.world.now);
            for (phase, (cache, workload)) in (0..).zip(self.caches.iter_mut().zip(&mut *workloads))
            {
                cache.tenant.filled(cache.index.pages() / slab_pages);
                if (step + phase) % STEPS_PER_SECOND == 0 {
                    let curve = cache.sampler.pass(Duration::from_secs(1));
                    cache.tenant.appraise(Valuation::new(&curve, MISS_COST, slab_pages, MAX_SLABS));
                }
                cache.trade(&mut self.world, &mut counts);
                let due = |step| {
                    u64::from(workload.reads_per_second) * u64::from(step)
                        / u64::from(STEPS_PER_SECOND)
                };
                (due(step)..due(step + 1))
                    .for_each(|_| cache.read((workload.pages)(), &mut counts));
            }
        }
        counts
    }
}

impl Simulated {
    fn read(&mut self, page: u32, counts: &mut Counts) {
        self.sampler.record(page, true);
        counts.reads += 1;
        if self.index.touch(page).is_none() {
            counts.misses += 1;
            self.index.insert(page, 1);
        }
    }

    fn trade(&mut self, world: &mut World, counts: &mut Counts) {
        // A real cache learns that a donor has taken a slab back when a read of it breaks the
        // connection. Simulate that by reconnecting to each donor that has taken one.
        let is_short = |(_, donor, slabs): &(DonorIndex, &Identity, usize)| {
            world.donor(donor).gate(self.volume).map_or(0, |it| it.slabs()) < *slabs
        };
        for index in Vec::from_iter(self.tenant.donors().filter(is_short).map(|it| it.0)) {
            [false, true].into_iter().for_each(|is_up| self.tenant.linked(index, is_up, world.now));
        }
        for _ in 0..ROUNDS_PER_STEP {
            let decisions = self.tenant.poll(world.now);
            if decisions.is_empty() {
                break;
            }
            decisions.into_iter().for_each(|next| self.carry_out(next, world, counts));
        }
    }

    fn carry_out(&mut self, next: Decision, world: &mut World, counts: &mut Counts) {
        match next {
            Decision::Task(Task::Survey) => {
                let donors =
                    world.donors.iter().flat_map(|it| &it.ledger).map(memserver::Ledger::describe);
                self.tenant.surveyed(&Vec::from_iter(donors), world.now);
            }
            Decision::Task(Task::Ask(index, donor, request)) => {
                let answer = world.donor(&donor).answer_in(self.session, *request);
                self.tenant.answered(index, answer, world.now);
            }
            Decision::Task(Task::Connect(index, donor)) => {
                self.connected.insert(index, donor);
                self.tenant.linked(index, true, world.now);
            }
            Decision::Task(Task::Disconnect(index)) => {
                let donor = self.connected.remove(&index).expect("the donor was connected");
                world.donor(&donor).ledger.iter_mut().for_each(|it| it.end_session(self.session));
                self.tenant.disconnected(index);
            }
            Decision::Task(task) => panic!("a tenant has no use for {task:?}"),
            Decision::Gain(slab, _) => {
                self.index.gain(self.slab_allocator.parts(slab, ()));
                counts.slabs_won += 1;
            }
            Decision::Lose(slab) => self.index.lose(slab),
        }
    }
}
