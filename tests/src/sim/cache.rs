//! A cache serves overlapping requests while its slabs are revoked and its donors fail.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use swapmeet_cache::{
    CacheController, CacheOptions, CacheVolume, Job, JobQueue, OriginHandle, Work,
};
use swapmeet_lab::PAGE;
use swapmeet_protocol::{Name, Request, VolumeId};
use swapmeet_queue::{Command, Op};
use swapmeet_transport::Tag;
use swapmeet_volume::ServeOptions;

use super::pages::{self, RUNS, stamp};
use super::platform::SimQueue;
use super::wire::bytes_of;
use super::worker::Machine;
use super::world::World;
use super::{Bug, SLAB_BYTES, Stats, VOLUME_BYTES};

const STEPS: u32 = 600;
const TAGS: Tag = 6;
/// No request may take this long, whatever the donors do. The limit is high because the simulated
/// origin and queue are slow too.
const LONGEST_REQUEST: Duration = Duration::from_secs(12);

struct Worker {
    _cache: CacheVolume,
    queue: SimQueue,
    origin: JobQueue,
    /// Jobs that the origin has received and not yet done.
    slow_jobs: Vec<Job>,
    /// For each request in flight: when it began, and the bytes that it must return if it is a
    /// read.
    pending: BTreeMap<Tag, (Instant, Vec<u8>)>,
}

pub(super) async fn run(rng: Rng, bug: Option<Bug>) -> Stats {
    let (mut world, mut stats) = (World::new(rng, bug, 4, 1), Stats::default());
    world.checks_frees = false;
    world.draw_control_speed();
    (0..3).for_each(|donor| world.start_donor(donor, 2 * SLAB_BYTES));
    let mut origin =
        BTreeMap::from_iter(RUNS.into_iter().flatten().map(|page| (page, stamp(page, 0))));
    // `latest` is what the pages will hold once every submitted request is done.
    let (mut latest, mut worker, steps_per_fault) =
        (origin.clone(), Worker::new(&world), world.rng.u32(4..40));
    for version in 1..=STEPS {
        if world.rng.u32(..steps_per_fault) == 0 {
            stats.faults += 1;
            match world.rng.u8(..12) {
                0 => (worker, latest) = (Worker::new(&world), origin.clone()),
                1..6 => {
                    let (donor, slabs) = (world.rng.usize(..3), world.rng.u64(..3));
                    let _ = world.donors[donor].answer(Request::Lend(slabs * SLAB_BYTES));
                }
                _ => world.inject_a_fault(true),
            }
        }
        worker.submit(version, &mut latest, &mut world);
        let time = Duration::from_millis(world.rng.u64(1..100));
        world.run_control(time).await;
        world.catch_up();
        worker.serve_origin(&mut origin, &mut world);
        worker.turn(&mut world, &mut stats);
    }
    stats
}

impl Worker {
    fn new(world: &World) -> Self {
        let record = CacheVolume::record(VolumeId([1; 16]), Name::lossy("slow"), VOLUME_BYTES);
        let (machine, (handle, origin)) =
            (Machine::new(0, 0, false, world), OriginHandle::channel(TAGS));
        let options = ServeOptions { state_file: None, ..machine.options.clone() };
        let cache_options = CacheOptions { max_bytes: None, miss_cost: None };
        let made = CacheVolume::new(
            machine.access.clone(),
            record,
            handle,
            cache_options,
            options,
            &machine.platform(),
        );
        let (mut cache, mut queues) = made.expect("there is memory");
        cache.driver().observe(CacheController::check_invariants);
        cache.run().expect("a cache has no state file to write");
        Self {
            _cache: cache,
            queue: queues.remove(0),
            origin,
            slow_jobs: Vec::new(),
            pending: BTreeMap::new(),
        }
    }

    fn submit(&mut self, version: u32, latest: &mut BTreeMap<u64, Vec<u8>>, world: &mut World) {
        let (tag, Command { op, pages }) = (world.rng.u16(..TAGS), pages::draw(&mut world.rng));
        if self.pending.contains_key(&tag) {
            return;
        }
        let buffer = self.queue.core.buffers.get_mut(tag);
        for (page, bytes) in pages.clone().zip(buffer.chunks_mut(PAGE)).filter(|_| op != Op::Read) {
            bytes.copy_from_slice(&stamp(page, if op == Op::Zero { 0 } else { version }));
            latest.insert(page, bytes.to_vec());
        }
        let expected = latest.range(pages.clone()).filter(|_| op == Op::Read).map(|it| &it.1[..]);
        self.pending.insert(tag, (world.now, Vec::from_iter(expected).concat()));
        self.queue.core.submit(tag, Command { op, pages });
    }

    /// Has the origin do a random part of its jobs, in random order.
    fn serve_origin(&mut self, origin: &mut BTreeMap<u64, Vec<u8>>, world: &mut World) {
        self.slow_jobs.extend(self.origin.jobs.try_iter());
        world.rng.shuffle(&mut self.slow_jobs);
        for Job { tag, offset, work } in self.slow_jobs.extract_if(.., |_| world.rng.bool()) {
            let pages = origin.range_mut(offset / PAGE as u64..).map(|it| it.1);
            match work {
                Work::Read(mut loan) => bytes_of(&mut loan)
                    .chunks_mut(PAGE)
                    .zip(pages)
                    .for_each(|(to, page)| to.copy_from_slice(page)),
                Work::Write(_) if world.bug == Some(Bug::EarlyAcknowledgement) => {}
                Work::Write(mut loan) => bytes_of(&mut loan)
                    .chunks(PAGE)
                    .zip(pages)
                    .for_each(|(from, page)| page.copy_from_slice(from)),
                Work::Zero { bytes, .. } => {
                    (0..bytes).step_by(PAGE).zip(pages).for_each(|(_, page)| page.fill(0))
                }
                Work::FindHoles(_) | Work::Flush => {}
            }
            let _ = self.origin.outcomes.send((tag, Ok(Duration::from_millis(1))));
        }
    }

    fn turn(&mut self, world: &mut World, stats: &mut Stats) {
        let mut ended = Vec::new();
        self.queue.halt_some(|| world.is_prompt());
        self.queue.turn(world.now, |tag, result| ended.push((tag, result)));
        for (tag, result) in ended {
            let (_, expected) = self.pending.remove(&tag).expect("the command was submitted");
            assert!(result.is_ok(), "G4: a request to a cache failed: {result:?}");
            assert!(
                self.queue.core.buffers.get_mut(tag).starts_with(&expected),
                "G1: tag {tag} read wrong"
            );
            stats.reads += u64::from(!expected.is_empty());
            stats.digest = stats.digest.rotate_left(7) ^ u64::from(tag);
        }
        let oldest = self.pending.values().map(|it| world.now - it.0).max();
        assert!(oldest < Some(LONGEST_REQUEST), "G4: a cache has waited for {oldest:?}");
    }
}
