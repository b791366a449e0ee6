//! A test bed of engines and donors, in which the test decides when each transfer is delivered.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_protocol::{Kind, RemoteAddr};
use swapmeet_queue::{Action, DonorIndex, Engine, IoError, to_bytes, to_usize};
use swapmeet_transport::{Buffers, Direction, Fault, Tag, Transfer};
use swapmeet_volume::{Geometry, Location, StateFile};

use crate::engine::command::{MirrorCommand, MirrorOp};
use crate::engine::{MirrorEngine, QueueSpec};
use crate::map::Map;

pub(super) const TAGS: Tag = 4;
const SPARES: Tag = TAGS / 2;
pub(super) const BUFFER_PAGES: u64 = 8;
pub(super) const TIMEOUT: Duration = Duration::from_secs(1_000_000);
const VOLUME_BYTES: u64 = 16 << 20;

/// A volume with its queues and donors. Slab `n` has its copies on donors `n`, `n + 1` and so on,
/// at the same address as in the volume.
pub(super) struct World {
    pub(super) map: Arc<Map>,
    pub(super) now: Instant,
    pub(super) queues: Vec<Queue>,
    pub(super) donors: Vec<Vec<u8>>,
    pub(super) in_flight: Vec<InFlight>,
    /// The writes that were in flight when their links broke, with their bytes. Each may land until
    /// its queue reconnects to its donor.
    pub(super) unfenced_writes: Vec<(InFlight, Vec<u8>)>,
}

pub(super) struct Queue {
    pub(super) engine: MirrorEngine,
    pub(super) buffers: Buffers,
    pub(super) results: Vec<Option<Result<(), IoError>>>,
}

#[derive(Clone, Debug)]
pub(super) struct InFlight {
    pub(super) queue: usize,
    pub(super) donor: usize,
    /// The transfer's own tag, and where its buffer starts. The engine may move that buffer.
    tag: Tag,
    buffer: usize,
    direction: Direction,
    local: Range<usize>,
    remote: Range<usize>,
}

impl World {
    pub(super) fn new(queues: usize, donors: usize, copies: u8) -> Self {
        Self::of(Kind::Swap, queues, donors, copies)
    }

    pub(super) fn of(kind: Kind, queues: usize, donors: usize, copies: u8) -> Self {
        let geometry = Geometry::new(VOLUME_BYTES, None, copies).unwrap();
        let file = StateFile::create(None, geometry, donors).unwrap();
        let map = Arc::new(Map::new(file, kind, queues.try_into().unwrap()));
        for (number, slab) in map.slabs().enumerate() {
            let region = RemoteAddr { address: to_bytes(geometry.pages_of(number).start), key: 0 };
            for donor in (number..).take(copies.into()).map(|donor| DonorIndex(donor % donors)) {
                slab.complete(slab.add(Location { donor, region }).unwrap());
            }
        }
        map.slabs().for_each(|slab| slab.set_recorded(slab.state()));
        map.flags.note_active_record();
        let buffer_bytes = to_usize(to_bytes(BUFFER_PAGES));
        let buffers = || {
            let mut buffers = Buffers::new(TAGS + SPARES, buffer_bytes).unwrap();
            (0..TAGS + SPARES).for_each(|tag| buffers.get_mut(tag).fill(0xee));
            buffers
        };
        let spec = |number| QueueSpec {
            number,
            tags: TAGS,
            spares: SPARES,
            buffer_bytes,
            timeout: Some(TIMEOUT),
        };
        let queue = |number| Queue {
            engine: MirrorEngine::new(map.clone(), spec(number)),
            buffers: buffers(),
            results: vec![None; TAGS.into()],
        };
        let mut world = Self {
            queues: (0..).take(queues).map(queue).collect(),
            map,
            now: Instant::now(),
            donors: (0..donors).map(|_| vec![0; to_usize(VOLUME_BYTES)]).collect(),
            in_flight: Vec::new(),
            unfenced_writes: Vec::new(),
        };
        (0..queues).for_each(|queue| (0..donors).for_each(|donor| world.connect(queue, donor)));
        world
    }

    /// Submits a command, with pages of `version` in its buffer if it is a write.
    pub(super) fn submit(
        &mut self,
        queue: usize,
        tag: Tag,
        op: MirrorOp,
        pages: Range<u64>,
        version: u32,
    ) {
        let Queue { engine, buffers, results } = &mut self.queues[queue];
        if op == MirrorOp::Write {
            for (bytes, page) in buffers.get_mut(tag).chunks_mut(PAGE_BYTES).zip(pages.clone()) {
                bytes.copy_from_slice(&stamp(page, version));
            }
        }
        results[usize::from(tag)] = None;
        engine.begin(tag, MirrorCommand { op, pages });
        self.advance(queue);
    }

    /// Runs a command on the first queue until it ends or can only wait.
    pub(super) fn run(
        &mut self,
        op: MirrorOp,
        pages: Range<u64>,
        version: u32,
    ) -> Option<Result<(), IoError>> {
        self.submit(0, 0, op, pages, version);
        self.deliver_all()
    }

    /// Delivers all transfers, and returns the result of the first queue's first tag.
    pub(super) fn deliver_all(&mut self) -> Option<Result<(), IoError>> {
        loop {
            (0..self.queues.len()).for_each(|queue| self.advance(queue));
            if self.in_flight.is_empty() {
                return self.queues[0].results[0];
            }
            self.deliver(0);
        }
    }

    /// The versions that a read of `pages` finds, with 0 for zeros.
    pub(super) fn read(&mut self, pages: Range<u64>) -> Vec<u32> {
        assert_eq!(self.run(MirrorOp::Read, pages.clone(), 0), Some(Ok(())));
        self.versions(0, 0, pages)
    }

    pub(super) fn versions(&mut self, queue: usize, tag: Tag, pages: Range<u64>) -> Vec<u32> {
        let buffer = self.queues[queue].buffers.get_mut(tag);
        let version = |(bytes, page)| version_of(page, bytes).expect("a whole, right page");
        buffer.chunks(PAGE_BYTES).zip(pages).map(version).collect()
    }

    /// The version of a page in a donor's memory, unless it is damaged.
    pub(super) fn held(&self, donor: usize, page: u64) -> Option<u32> {
        version_of(page, &self.donors[donor][to_usize(to_bytes(page))..][..PAGE_BYTES])
    }

    pub(super) fn corrupt(&mut self, donor: usize, page: u64) {
        self.donors[donor][to_usize(to_bytes(page)) + 99] ^= 1;
    }

    pub(super) fn advance(&mut self, queue: usize) {
        let Queue { engine, buffers, results } = &mut self.queues[queue];
        let mut actions = Vec::new();
        engine.turn(self.now, buffers, &mut |action| actions.push(action));
        for action in actions {
            match action {
                Action::Finish(tag, result) => results[usize::from(tag)] = Some(result),
                // The loan ends here, and the test moves the same bytes through the buffer instead.
                Action::Start(donor, Transfer { tag, direction, local, remote }) => {
                    assert!(engine.links.is_up(donor));
                    let buffer =
                        starts(buffers).filter(|&it| it <= local.start().addr()).max().unwrap();
                    let start = local.start().addr() - buffer;
                    let local = start..start + local.bytes();
                    let remote = to_usize(remote.address)..to_usize(remote.address) + local.len();
                    let donor = donor.0;
                    self.in_flight.push(InFlight {
                        queue,
                        donor,
                        tag,
                        buffer,
                        direction,
                        local,
                        remote,
                    });
                }
            }
        }
    }

    pub(super) fn deliver(&mut self, transfer: usize) {
        let InFlight { queue, donor, tag, buffer, direction, local, remote } =
            self.in_flight.remove(transfer);
        let Queue { engine, buffers, .. } = &mut self.queues[queue];
        let (local, remote) =
            (&mut bytes_at(buffers, buffer)[local], &mut self.donors[donor][remote]);
        match direction {
            Direction::Read => local.copy_from_slice(remote),
            Direction::Write => remote.copy_from_slice(local),
        }
        engine.transfer_done(tag, DonorIndex(donor));
    }

    pub(super) fn is_up(&self, queue: usize, donor: usize) -> bool {
        self.queues[queue].engine.links.is_up(DonorIndex(donor))
    }

    pub(super) fn break_link(&mut self, queue: usize, donor: usize, fault: Fault) {
        let Queue { engine, buffers, .. } = &mut self.queues[queue];
        engine.link_broke(DonorIndex(donor), fault, self.now);
        for transfer in self.in_flight.extract_if(.., |it| (it.queue, it.donor) == (queue, donor)) {
            let bytes = &mut bytes_at(buffers, transfer.buffer)[transfer.local.clone()];
            match transfer.direction {
                Direction::Read => bytes.fill(0xdd),
                Direction::Write => self.unfenced_writes.push((transfer, bytes.to_vec())),
            }
        }
        engine.link_halted(DonorIndex(donor));
    }

    /// Lands the first `bytes` of the write at this index in `unfenced_writes`.
    pub(super) fn land(&mut self, unfenced_write: usize, bytes: usize) {
        let (InFlight { donor, remote, .. }, data) = self.unfenced_writes.remove(unfenced_write);
        self.donors[donor][remote]
            .iter_mut()
            .zip(data)
            .take(bytes)
            .for_each(|(to, from)| *to = from);
    }

    pub(super) fn connect(&mut self, queue: usize, donor: usize) {
        self.unfenced_writes.retain(|(it, _)| (it.queue, it.donor) != (queue, donor));
        self.queues[queue].engine.link_up(DonorIndex(donor), self.now);
    }

    pub(super) fn wait(&mut self, duration: Duration) {
        self.now += duration;
    }

    /// The donors that have current copies of the slab that holds `page`.
    pub(super) fn current(&self, page: u64) -> Vec<usize> {
        let copies = self.map.slab(self.map.geometry.slab_of(page)).copies();
        copies.each(copies.current).map(|(_, copy)| copy.donor.0).collect()
    }
}

/// The address of each of `buffers`.
fn starts(buffers: &Buffers) -> impl Iterator<Item = usize> {
    (0..TAGS + SPARES).map(|tag| buffers.address(tag).addr())
}

fn bytes_at(buffers: &mut Buffers, start: usize) -> &mut [u8] {
    let place = starts(buffers).position(|it| it == start).unwrap();
    buffers.get_mut(place.try_into().unwrap())
}

/// A page filled with its own number and `version`, so that a stale or misplaced page shows.
/// Version 0 is zeros.
fn stamp(page: u64, version: u32) -> Vec<u8> {
    let word = if version == 0 { 0 } else { page << 32 | u64::from(version) };
    word.to_le_bytes().repeat(PAGE_BYTES / 8)
}

fn version_of(page: u64, bytes: &[u8]) -> Option<u32> {
    let version = u32::from_le_bytes(*bytes.first_chunk()?);
    (bytes == stamp(page, version)).then_some(version)
}
