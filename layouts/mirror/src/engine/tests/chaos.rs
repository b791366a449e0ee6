//! Tests overlapping requests on two queues, while links break at random and abandoned writes land
//! late or in part.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use swapmeet_transport::{Fault, Tag};

use super::world::TAGS;
use super::world::{BUFFER_PAGES, World};
use crate::engine::command::MirrorOp;

const QUEUES: usize = 2;
const DONORS: usize = 4;
/// The pages that the test uses: few enough for requests to collide, and spanning two slabs.
const PAGES: Range<u64> = 504..520;

/// A command, and the steps at which it began and ended.
struct Record {
    op: MirrorOp,
    pages: Range<u64>,
    version: u32,
    began: u32,
    ended: Option<u32>,
}

struct Chaos {
    world: World,
    rng: Rng,
    step: u32,
    history: Vec<Record>,
    /// By queue and tag: the index in `history` of the unfinished command.
    pending: BTreeMap<(usize, Tag), usize>,
}

#[test]
fn every_read_is_right_and_current_copies_agree() {
    for seed in 0..60 {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let world = World::new(QUEUES, DONORS, rng.u8(1..=4));
        let mut chaos =
            Chaos { world, rng, step: 0, history: Vec::new(), pending: BTreeMap::new() };
        (0..600).for_each(|_| chaos.take_a_step());
        chaos.heal();
        chaos.check_copies();
    }
}

impl Chaos {
    fn take_a_step(&mut self) {
        let Self { world, rng, .. } = self;
        let (queue, donor) = (rng.usize(..QUEUES), rng.usize(..DONORS));
        match rng.u8(..100) {
            0..3 if world.is_up(queue, donor) => {
                world.break_link(queue, donor, [Fault::Silent, Fault::Local(5)][rng.usize(..2)]);
            }
            3..12 if !world.is_up(queue, donor) => world.connect(queue, donor),
            12..16 if !world.unfenced_writes.is_empty() => {
                world.land(rng.usize(..world.unfenced_writes.len()), rng.usize(..40_000));
            }
            16..18 => world.wait(Duration::from_secs(2)),
            18..45 => self.submit(queue),
            _ if !world.in_flight.is_empty() => world.deliver(rng.usize(..world.in_flight.len())),
            _ => {}
        }
        self.world.advance(queue);
        self.collect();
    }

    fn submit(&mut self, queue: usize) {
        let Some(tag) = (0..TAGS).find(|&tag| !self.pending.contains_key(&(queue, tag))) else {
            return;
        };
        let start = self.rng.u64(PAGES);
        let pages = start..PAGES.end.min(start + self.rng.u64(1..=BUFFER_PAGES));
        let op = [MirrorOp::Read, MirrorOp::Read, MirrorOp::Write, MirrorOp::Write, MirrorOp::Zero]
            [self.rng.usize(..5)];
        let version = if op == MirrorOp::Write { self.step + 1 } else { 0 };
        self.pending.insert((queue, tag), self.history.len());
        self.world.submit(queue, tag, op, pages.clone(), version);
        self.history.push(Record { op, pages, version, began: self.step, ended: None });
    }

    fn collect(&mut self) {
        for ((queue, tag), place) in self.pending.clone() {
            let Some(result) = self.world.queues[queue].results[usize::from(tag)] else { continue };
            assert_eq!(result, Ok(()));
            self.pending.remove(&(queue, tag));
            self.history[place].ended = Some(self.step);
            if let Record { op: MirrorOp::Read, pages, began, .. } = &self.history[place] {
                let found = self.world.versions(queue, tag, pages.clone());
                pages.clone().zip(found).for_each(|(page, it)| self.check_read(page, it, *began));
            }
        }
        self.step += 1;
    }

    /// Checks G1 of `docs/guarantees.md`: a read may find any write that no acknowledged write had
    /// replaced when the read began.
    fn check_read(&self, page: u64, found: u32, began: u32) {
        let writes =
            || self.history.iter().filter(|it| it.op != MirrorOp::Read && it.pages.contains(&page));
        let acknowledged = writes().filter(|it| it.ended.is_some_and(|ended| ended < began));
        let newest = acknowledged.map(|it| it.began).max();
        let is_allowed = (found == 0 && newest.is_none())
            || writes().any(|it| it.version == found && (it.ended.is_none() || it.ended >= newest));
        assert!(is_allowed, "page {page} read as version {found}");
    }

    fn heal(&mut self) {
        for (queue, donor) in (0..QUEUES).flat_map(|it| (0..DONORS).map(move |donor| (it, donor))) {
            if !self.world.is_up(queue, donor) {
                self.world.connect(queue, donor);
            }
        }
        // Requests that wait for the same page locks get them one after another, so they may need
        // several rounds.
        for _ in 0..QUEUES * usize::from(TAGS) {
            self.world.deliver_all();
        }
        self.collect();
        assert!(self.pending.is_empty(), "some request never ended");
    }

    /// Checks that all current copies hold the version that a read finds (G2). It looks in the
    /// donors' memory, because the checksums would hide a stale copy from readers.
    fn check_copies(&mut self) {
        for page in PAGES {
            let version = self.world.read(page..page + 1)[0];
            self.check_read(page, version, self.step);
            for donor in self.world.current(page) {
                assert!(version == 0 || self.world.held(donor, page) == Some(version));
            }
        }
        assert_eq!(self.world.map.checksum_errors(), 0);
    }
}
