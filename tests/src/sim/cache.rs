//! A cache serves overlapping requests while its slabs are revoked and its donors fail.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::io::Errno;
use swapmeet_lab::PAGE;
use swapmeet_protocol::{Name, Request, VolumeId};
use swapmeet_queue::{Command, Op, QueueCore};
use swapmeet_transport::Tag;
use swapmeet_volume::machines::{CacheController, Job, OriginHandle, Work};
use swapmeet_volume::{Cache, CacheOptions};

use super::control::Control;
use super::pages::{self, RUNS, stamp};
use super::wire::bytes_of;
use super::world::World;
use super::{Bug, SLAB_BYTES, Tally, VOLUME_BYTES};

const STEPS: u32 = 600;
const TAGS: Tag = 6;
/// Whatever the donors do. The origin and the queue are slow here too.
const LONGEST_REQUEST: Duration = Duration::from_secs(12);

struct Worker {
    controller: CacheController,
    queue: [QueueCore; 1],
    control: Control,
    jobs: crossbeam_channel::Receiver<Job>,
    outcomes: crossbeam_channel::Sender<(Tag, Result<Duration, Errno>)>,
    /// Those that the origin has taken and not done.
    slow_jobs: Vec<Job>,
    /// When each began, and what a read must return.
    pending: BTreeMap<Tag, (Instant, Vec<u8>)>,
}

pub(super) fn run(rng: Rng, bug: Option<Bug>) -> Tally {
    let (mut world, mut tally) = (World::new(rng, bug, 4, 1), Tally::default());
    (0..3).for_each(|donor| world.start_donor(donor, 2 * SLAB_BYTES));
    let mut origin =
        BTreeMap::from_iter(RUNS.into_iter().flatten().map(|page| (page, stamp(page, 0))));
    // What the pages will hold once all that has been submitted is done.
    let (mut latest, mut worker, calm) =
        (origin.clone(), Worker::new(&mut world), world.rng.u32(4..40));
    for version in 1..=STEPS {
        if world.rng.u32(..calm) == 0 {
            tally.faults += 1;
            match world.rng.u8(..12) {
                0 => (worker, latest) = (Worker::new(&mut world), origin.clone()),
                1..6 => {
                    let (donor, slabs) = (world.rng.usize(..3), world.rng.u64(..3));
                    let _ = world.donors[donor].answer(Request::Lend(slabs * SLAB_BYTES));
                }
                _ => world.meddle(true),
            }
        }
        worker.submit(version, &mut latest, &mut world);
        let time = Duration::from_millis(world.rng.u64(1..100));
        world.pass(time);
        worker.serve_origin(&mut origin, &mut world);
        worker.turn(&mut world, &mut tally);
    }
    tally
}

impl Worker {
    fn new(world: &mut World) -> Self {
        let record = Cache::record(VolumeId([1; 16]), Name::lossy("slow"), VOLUME_BYTES);
        let ((to_origin, jobs), (outcomes, from_origin)) =
            (crossbeam_channel::unbounded(), crossbeam_channel::unbounded());
        let (origin_handle, control) = (
            OriginHandle { jobs: to_origin, outcomes: from_origin },
            Control::new(0, &record, 1, world),
        );
        let cache_options = CacheOptions { max_bytes: None, miss_cost: None };
        let (controller, queue) =
            CacheController::new(record, cache_options, origin_handle, (TAGS, 4 * PAGE), world.now)
                .expect("there is memory");
        Self {
            controller,
            queue: [queue],
            control,
            jobs,
            outcomes,
            slow_jobs: Vec::new(),
            pending: BTreeMap::new(),
        }
    }

    fn submit(&mut self, version: u32, latest: &mut BTreeMap<u64, Vec<u8>>, world: &mut World) {
        let (tag, Command { op, pages }) = (world.rng.u16(..TAGS), pages::draw(&mut world.rng));
        if self.pending.contains_key(&tag) {
            return;
        }
        let buffer = self.queue[0].buffers.get_mut(tag);
        for (page, bytes) in pages.clone().zip(buffer.chunks_mut(PAGE)).filter(|_| op != Op::Read) {
            bytes.copy_from_slice(&stamp(page, if op == Op::Zero { 0 } else { version }));
            latest.insert(page, bytes.to_vec());
        }
        let expected = latest.range(pages.clone()).filter(|_| op == Op::Read).map(|it| &it.1[..]);
        self.pending.insert(tag, (world.now, Vec::from_iter(expected).concat()));
        self.queue[0].submit(tag, Command { op, pages });
    }

    /// In any order.
    fn serve_origin(&mut self, origin: &mut BTreeMap<u64, Vec<u8>>, world: &mut World) {
        self.slow_jobs.extend(self.jobs.try_iter());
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
                Work::Zero(bytes) => {
                    (0..bytes).step_by(PAGE).zip(pages).for_each(|(_, page)| page.fill(0))
                }
                Work::Flush => {}
            }
            let _ = self.outcomes.send((tag, Ok(Duration::from_millis(1))));
        }
    }

    fn turn(&mut self, world: &mut World, tally: &mut Tally) {
        let mut ended = Vec::new();
        self.control
            .turn(0, &mut self.queue[0], world.now, |tag, result| ended.push((tag, result)));
        for (tag, result) in ended {
            let (_, expected) = self.pending.remove(&tag).expect("it was begun");
            assert!(result.is_ok(), "G4: a request to a cache failed: {result:?}");
            assert!(
                self.queue[0].buffers.get_mut(tag).starts_with(&expected),
                "G1: tag {tag} read wrong"
            );
            tally.reads += u64::from(!expected.is_empty());
            tally.digest = tally.digest.rotate_left(7) ^ u64::from(tag);
        }
        let oldest = self.pending.values().map(|it| world.now - it.0).max();
        assert!(oldest < Some(LONGEST_REQUEST), "G4: a cache has waited for {oldest:?}");
        self.control.run(&mut self.controller, &mut self.queue, world);
    }
}
