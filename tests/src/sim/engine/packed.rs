//! A benchmark of the CPU time that a packed volume's queue takes for a page, beside that of the
//! codec and the cipher alone for the same pages.
//!
//! The background queue, which has a thread of its own in a daemon, runs between the timed batches.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use swapmeet_cache::CacheVolume;
use swapmeet_lab::stamp::{HEAP_LIKE, Stamp};
use swapmeet_lab::{MIB, PAGE};
use swapmeet_packed::codec::{Algorithm, Cipher, Compressor};
use swapmeet_packed::{Codec, PackedSpec};
use swapmeet_protocol::{GroupShape, Kind, Layout, Name, Record, RemoteAddr, SlabCopy, VolumeId};
use swapmeet_queue::{Command, DonorIndex, Op, QueueCore};
use swapmeet_volume::ServeOptions;

use super::super::donor::Donor;
use super::{BATCHES, Memory, serve};

const DONORS: u8 = 5;
const GROUP: GroupShape = GroupShape { data: DONORS - 1, parity: 1, slab_bytes: 8 * MIB };
/// The pages in a batch. The stage holds them all, even if none compresses.
const PAGES: u64 = 120;
/// How many batches of other pages push a batch out of the stage, to the donors.
const FILLER_BATCHES: u64 = 16;
/// How many turns of the background queue are enough to write what one batch has filled.
const BACKGROUND_TURNS: usize = 8;
/// Stands for an object's header, which the cipher authenticates.
const HEADER: [u8; 8] = [0; 8];

/// The mean times for a page in one batch: through the queue, and then by codec and cipher alone.
pub struct PackedTimes {
    /// The times for a write.
    pub write: [Duration; 2],
    /// The times for a read from a donor.
    pub read: [Duration; 2],
}

/// The least that can be done for a page. Like the queue's side of the benchmark, it copies each
/// page once on its way in, and each object once on its way back.
struct Bare {
    compressor: Compressor,
    cipher: Cipher,
    page: [u8; PAGE],
    object: [u8; 2 * PAGE],
}

/// Times many batches of writes and of reads, of heap-like pages, one page at a time.
pub fn time_packed(codec: Codec) -> Result<Vec<PackedTimes>> {
    let [mut front, mut background] = queues(codec)?;
    let mut bare = Bare {
        compressor: Compressor::new(codec),
        cipher: Cipher::new(Algorithm::fastest_here(), &[0; 32]),
        page: [0; PAGE],
        object: [0; 2 * PAGE],
    };
    let stamps = Vec::from_iter((0..PAGES).map(|page| Stamp { page, version: HEAP_LIKE + 1 }));
    let mut pages = vec![[0; PAGE]; stamps.len()];
    stamps.iter().zip(&mut pages).for_each(|(stamp, page)| stamp.write(page));
    let objects = Vec::from_iter(pages.iter().map(|page| bare.write(page).to_vec()));

    let mut write_batch = |front: &mut QueueCore, first: u64| -> Result<Duration> {
        let time = time_each((first..).zip(&pages), |(page, bytes)| {
            front.buffers.get_mut(0)[..PAGE].copy_from_slice(bytes);
            serve(front, Op::Write, page)
        });
        for _ in 0..BACKGROUND_TURNS {
            let now = Instant::now();
            (0..DONORS).for_each(|donor| background.poll(DonorIndex(donor.into()), now));
            background.turn(now, |_, _| {});
        }
        time
    };
    for batch in 0..=FILLER_BATCHES {
        write_batch(&mut front, batch * PAGES)?;
    }
    let time_a_batch = |batch| {
        let first = (1 + batch as u64 % FILLER_BATCHES) * PAGES;
        let write = [
            write_batch(&mut front, first)?,
            time_each(&pages, |page| Ok(_ = std::hint::black_box(bare.write(page))))?,
        ];
        let read = [
            time_each(0..PAGES, |page| serve(&mut front, Op::Read, page))?,
            time_each(&objects, |object| bare.read(object).context("an object does not open"))?,
        ];
        let last = stamps[stamps.len() - 1];
        last.verify(&front.buffers.get_mut(0)[..PAGE]).and(last.verify(&bare.page))?;
        Ok(PackedTimes { write, read })
    };
    let times = (0..BATCHES).map(time_a_batch).collect::<Result<_>>()?;

    // A read from the stage would end in its first turn, before any connection is polled.
    let mut has_ended = false;
    front.submit(0, Command { op: Op::Read, pages: PAGES - 1..PAGES });
    front.turn(Instant::now(), |_, _| has_ended = true);
    ensure!(!has_ended, "the pages that were read are in the stage, and not on donors");
    Ok(times)
}

/// The front end's queue and the background queue of a new volume with one group.
fn queues(codec: Codec) -> Result<[QueueCore; 2]> {
    let spec = PackedSpec::new(16 * MIB, 1024 * MIB, 2, codec)?;
    let slab = |donor: u8| SlabCopy {
        donor: donor.into(),
        region: RemoteAddr::default(),
        is_current: true,
    };
    let record = Record {
        kind: Kind::Scratch,
        layout: Layout::Packed { copies: 2, groups: vec![GROUP] },
        donors: (0..DONORS).map(|number| Donor::new(number.into(), 0).identity).collect(),
        slabs: vec![(0..DONORS).map(slab).collect()],
        ..CacheVolume::record(VolumeId::random(), Name::lossy("bench"), 1024 * MIB)
    };
    let options =
        ServeOptions { queues: 1, max_donors: Some(DONORS.into()), ..ServeOptions::unattended() };
    let mut queues = swapmeet_packed::bare_queues(&record, spec, &options)?;
    for donor in (0..DONORS).map(|donor| DonorIndex(donor.into())) {
        let bytes = Arc::new(Mutex::new(vec![1; GROUP.slab_bytes.try_into()?]));
        for queue in &mut queues {
            let connection = Memory { bytes: bytes.clone(), work: Vec::new() };
            queue.connected(donor, Box::new(connection), Instant::now());
        }
    }
    queues.try_into().ok().context("there are not two queues")
}

/// The mean time of `work` for each of a batch's `items`.
fn time_each<T>(
    items: impl IntoIterator<Item = T>,
    work: impl FnMut(T) -> Result<()>,
) -> Result<Duration> {
    let start = Instant::now();
    items.into_iter().try_for_each(work)?;
    Ok(start.elapsed() / u32::try_from(PAGES)?)
}

impl Bare {
    /// Compresses and seals `page`, and returns the result.
    fn write(&mut self, page: &[u8; PAGE]) -> &[u8] {
        self.page = *page;
        let length = self.compressor.compress(&self.page, &mut self.object[..PAGE]);
        let object = &mut self.object[..length + Cipher::TAG_BYTES];
        self.cipher.seal([0; 12], &HEADER, object);
        object
    }

    /// Opens and expands what [`Self::write`] has returned.
    fn read(&mut self, sealed: &[u8]) -> Option<()> {
        let object = &mut self.object[..sealed.len()];
        object.copy_from_slice(sealed);
        self.cipher.open([0; 12], &HEADER, object)?;
        self.compressor.expand(&object[..sealed.len() - Cipher::TAG_BYTES], &mut self.page)
    }
}
