//! A benchmark of the CPU time that one queue takes for a read, over a transport that only copies.
//!
//! The benchmark reads one page at a time, among a few that are spread over the whole volume. So
//! the time gains nothing from batching, and includes few CPU cache misses. This file times the
//! mirror, and `packed.rs` the packed layout.

mod packed;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use swapmeet_cache::CacheVolume;
use swapmeet_lab::PAGE;
use swapmeet_lab::stamp::Stamp;
use swapmeet_mirror::{Map, MirrorController, MirrorEngine, QueueSpec};
use swapmeet_protocol::{Kind, Name, Record, RemoteAddr, SlabCopy, VolumeId};
use swapmeet_queue::{Command, DonorIndex, Op, QueueCore};
use swapmeet_transport::{Connection, DeferredDrop, Direction, Fault, Tag, Transfer};
use swapmeet_volume::{Geometry, StateFile};

pub use self::packed::{PackedTimes, time_packed};
use super::donor::Donor;
use super::wire::bytes_of;

const PAGES: u16 = 61;
const BATCHES: usize = 400;
const READS_IN_A_BATCH: u32 = 5000;

/// A connection whose donor is some bytes in this process.
struct Memory {
    /// Indexed by offset in a slab. All the donor's slabs and connections share these bytes.
    bytes: Arc<Mutex<Vec<u8>>>,
    work: Vec<Transfer>,
}

/// The mean time of a read, from its submission to its end, in each of many batches.
pub fn time_reads(geometry: Geometry) -> Result<Vec<Duration>> {
    let (now, slab_bytes) = (Instant::now(), geometry.slab_bytes());
    let (slabs, slab_pages) = (geometry.bytes().div_ceil(slab_bytes), slab_bytes / PAGE as u64);
    let copies =
        [0, 1].map(|donor| SlabCopy { donor, region: RemoteAddr::default(), is_current: true });
    let record = Record {
        kind: Kind::Swap,
        layout: swapmeet_mirror::record_layout(geometry),
        donors: (0..2).map(|number| Donor::new(number, 0).identity).collect(),
        slabs: vec![copies.to_vec(); slabs.try_into()?],
        ..CacheVolume::record(VolumeId::random(), Name::lossy("bench"), geometry.bytes())
    };
    let map = Arc::new(Map::new(StateFile::create(None, geometry, 2)?, record.kind, 1));
    let _controller = MirrorController::new(map.clone(), &record, Name::lossy("here"), 1, now);
    let (tags, buffer_bytes) = (swapmeet_queue::DEPTH, swapmeet_queue::BUFFER_BYTES);
    let mut queue = QueueCore::new(
        Box::new(MirrorEngine::new(
            map,
            QueueSpec { number: 0, tags, spares: 0, buffer_bytes, timeout: None },
        )),
        2,
        (tags, buffer_bytes),
        now,
    )?;
    for donor in [0, 1].map(DonorIndex) {
        let bytes = Arc::new(Mutex::new(vec![0; usize::from(PAGES) * PAGE]));
        queue.connected(donor, Box::new(Memory { bytes, work: Vec::new() }), now);
    }

    let pages = (0..PAGES).map(u64::from).map(|it| it * slabs / u64::from(PAGES) * slab_pages + it);
    let stamps = Vec::from_iter(pages.map(|page| Stamp { page, version: 1 }));
    for stamp in &stamps {
        stamp.write(&mut queue.buffers.get_mut(0)[..PAGE]);
        serve(&mut queue, Op::Write, stamp.page)?;
    }
    let time_a_batch = |_| {
        let (start, mut last) = (Instant::now(), stamps[0]);
        for (_, &stamp) in (0..READS_IN_A_BATCH).zip(stamps.iter().cycle()) {
            serve(&mut queue, Op::Read, stamp.page)?;
            last = stamp;
        }
        let time = start.elapsed() / READS_IN_A_BATCH;
        last.verify(&queue.buffers.get_mut(0)[..PAGE]).map(|()| time)
    };
    (0..BATCHES).map(time_a_batch).collect()
}

/// Serves one request, in the two turns that a queue's thread would take: one to start the
/// transfers, and one to finish them.
fn serve(queue: &mut QueueCore, op: Op, page: u64) -> Result<()> {
    let mut outcome = None;
    queue.submit(0, Command { op, pages: page..page + 1 });
    queue.turn(Instant::now(), |_, result| outcome = Some(result));
    let now = Instant::now();
    (0..queue.max_donors()).for_each(|donor| queue.poll(DonorIndex(donor), now));
    queue.turn(now, |_, result| outcome = Some(result));
    ensure!(outcome == Some(Ok(())), "page {page} came to {outcome:?}");
    Ok(())
}

impl Connection for Memory {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn start(&mut self, transfer: Transfer) {
        self.work.push(transfer);
    }

    fn flush(&mut self, _: Instant) -> Result<(), Fault> {
        Ok(())
    }

    fn poll(&mut self, _: Instant, done: &mut dyn FnMut(Tag)) -> Result<(), Fault> {
        for Transfer { tag, direction, mut local, remote } in self.work.drain(..) {
            let (local_bytes, mut bytes) = (bytes_of(&mut local), self.bytes.lock());
            let rest = usize::try_from(remote.address).ok().and_then(|at| bytes.get_mut(at..));
            let remote =
                rest.and_then(|it| it.get_mut(..local_bytes.len())).ok_or(Fault::Refused)?;
            match direction {
                Direction::Read => local_bytes.copy_from_slice(remote),
                Direction::Write => remote.copy_from_slice(local_bytes),
            }
            drop(local);
            done(tag);
        }
        Ok(())
    }

    fn halt(self: Box<Self>) -> DeferredDrop {
        None
    }
}
