//! The map: all that a mirrored volume's threads share. It says where each slab's copies are, which
//! are current, and what each page's checksum is.
//!
//! The map is flat arrays of atomics, 4¼ bytes a page, so no queue ever blocks on a mutex. What
//! must outlast a crash of the worker is in the [`StateFile`], and is valid after every store.

mod checksums;
mod flags;
mod lost;
mod missed;
mod page_locks;
mod reachability;
mod slab;
mod table;

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use swapmeet_protocol::{Kind, Record};
use swapmeet_queue::DonorIndex;
use swapmeet_volume::{CopySnapshot, Flag, Geometry, Location, SlabMap, SlabSnapshot, StateFile};

use self::flags::SharedFlags;
use self::missed::MissedPages;
use self::slab::Counts;
pub(crate) use checksums::Checksums;
pub(crate) use page_locks::{PageLocks, RUN_PAGES, WaitTicket};
pub(crate) use reachability::Reachability;
pub(crate) use slab::Tracking;
pub use slab::{Copies, CopySet, Provisioning, Slab};
pub use table::empty_table;

/// A volume's shared state, until its worker process ends or resumes after another's claim.
pub struct Map {
    pub(crate) geometry: Geometry,
    /// True for a named volume, which must outlast this host. Its donors must then have all that
    /// the next writer needs: writes wait until the active record shows each dropped copy, and an
    /// unwritten page is zeros in every copy.
    pub(crate) is_durable: bool,
    /// True if no controller looks after the copies, as while an image is read or written. A write
    /// then waits for every copy, since no record could say that one is stale.
    pub(crate) is_fixed: bool,
    pub(crate) file: StateFile,
    pub(crate) checksums: Checksums,
    pub(crate) page_locks: PageLocks,
    pub(crate) missed: MissedPages,
    /// Each slab's counts that are not in the state file, by slab number.
    counts: Box<[Counts]>,
    /// The state of the queues' connections to each donor, by donor index.
    reachability: Box<[Reachability]>,
    /// A counter that the controller advances for each new record. A donor may free a dropped copy
    /// only once every queue has ended the transfers that it began before the record's epoch, so
    /// that no transfer still uses the memory.
    epoch: AtomicU64,
    /// By queue: the latest value of `epoch` that the queue has caught up with, which means that
    /// all the transfers that it began at earlier values have ended.
    caught_up: Box<[AtomicU64]>,
    pub(crate) flags: SharedFlags,
    /// How many pages the resync has yet to get through in its search for write intents.
    pub(crate) resync_pages: AtomicU64,
    /// How many pages repair has written to copies that it was rebuilding.
    pub(crate) repaired_pages: AtomicU64,
    /// See `ServeOptions::keeps_write_intents`.
    pub(crate) keeps_write_intents: bool,
    /// How many times the scrub has got through the whole volume.
    pub(crate) scrub_rounds: AtomicU64,
    /// The map that replaces this one, once the worker has resumed. Each engine moves on to it.
    pub(crate) successor: OnceLock<Arc<Map>>,
}

impl Map {
    /// A map over the state in `file`. `queues` counts the front end's queues and the repair queue.
    ///
    /// # Panics
    /// If the file is another layout's.
    pub fn new(file: StateFile, kind: Kind, queues: u16) -> Self {
        let geometry = file.geometry().expect("the state file is of a mirrored volume");
        let checksums = Checksums::new(file.words(), geometry);
        let count = |slab| Counts::new(checksums.count_written(geometry.pages_of(slab)));
        let map = Self {
            geometry,
            is_durable: kind == Kind::Named,
            is_fixed: false,
            missed: MissedPages::new(geometry.pages()),
            repaired_pages: AtomicU64::new(0),
            keeps_write_intents: false,
            scrub_rounds: AtomicU64::new(0),
            successor: OnceLock::new(),
            counts: (0..geometry.slabs()).map(count).collect(),
            checksums,
            page_locks: PageLocks::new(geometry.pages()),
            reachability: (0..file.max_donors()).map(|_| Reachability::new(queues)).collect(),
            epoch: AtomicU64::new(0),
            caught_up: (0..queues).map(|_| AtomicU64::new(0)).collect(),
            flags: SharedFlags::default(),
            resync_pages: AtomicU64::new(geometry.pages()),
            file,
        };
        map.slabs().for_each(Slab::give_up_stale);
        map
    }

    /// A map with no copies over the new `file`, with this one's checksums and counts. No queue may
    /// be changing them.
    pub(crate) fn carry_over(&self, file: StateFile, queues: u16) -> Self {
        for (new, old) in file.words().u32s().iter().zip(self.file.words().u32s()) {
            new.store(old.load(Acquire), Relaxed);
        }
        file.checksum_errors().store(self.checksum_errors(), Relaxed);
        let flags = [Flag::Opened, Flag::New].into_iter().filter(|&it| self.file.has(it));
        flags.for_each(|flag| file.set(flag));
        let repaired_pages = self.repaired_pages.load(Relaxed).into();
        Self { repaired_pages, ..Self::new(file, Kind::Named, queues) }
    }

    /// A map over `file` for one queue, whose copies never change.
    pub(crate) fn fixed(file: StateFile) -> Self {
        Self { is_durable: false, is_fixed: true, ..Self::new(file, Kind::Named, 1) }
    }

    /// Gives this map, which must have no copies yet, the current copies of `record`. A donor's
    /// index is its place in the record.
    pub(crate) fn add_copies(&self, record: &Record) {
        for (slab, copies) in self.slabs().zip(&record.slabs) {
            for copy in copies.iter().filter(|copy| copy.is_current) {
                let location =
                    Location { donor: DonorIndex(copy.donor.into()), region: copy.region };
                if let Some(rebuild) = slab.add(location) {
                    slab.complete(rebuild);
                }
            }
        }
    }

    /// About how much RAM the map of a volume with this `geometry` takes.
    pub(crate) fn bytes_for(geometry: Geometry) -> u64 {
        geometry.pages() * 4 + geometry.pages() / 4
    }

    /// The slab with this number.
    pub fn slab(&self, number: usize) -> Slab<'_> {
        Slab::new(self.file.slab(number), &self.counts[number])
    }

    /// How many pages have been written, and not discarded since.
    pub(crate) fn written_pages(&self) -> u64 {
        self.slabs().map(Slab::written_pages).sum()
    }

    /// Every slab.
    pub fn slabs(&self) -> impl Iterator<Item = Slab<'_>> {
        (0..self.geometry.slabs()).map(|number| self.slab(number))
    }

    /// The copies of the slab to which `pages` are about to be written. If one is stale, those
    /// pages are first noted as missed. They are noted before the copy can begin to catch up, or
    /// else this returns that copy as one to write to.
    pub(crate) fn copies_for_write(&self, pages: &Range<u64>) -> Copies {
        let slab = self.slab(self.geometry.slab_of(pages.start));
        loop {
            let copies = slab.copies();
            if copies.stale_donor().is_none() {
                return copies;
            }
            self.missed.insert(pages.clone());
            if slab.state() == copies.state() {
                return copies;
            }
        }
    }

    /// Clears the missed pages of the slab with this `number`, and lets a slab that had no more use
    /// for them keep a stale copy again. No copy of the slab may be stale or catching up.
    pub fn forget_missed_pages(&self, number: usize) {
        self.missed.clear(self.geometry.pages_of(number));
        self.slab(number).track_again();
    }

    /// How often a copy of a page has failed its checksum.
    pub(crate) fn checksum_errors(&self) -> u64 {
        self.file.checksum_errors().load(Relaxed)
    }

    pub(crate) fn reachability(&self, donor: DonorIndex) -> &Reachability {
        &self.reachability[donor.0]
    }

    /// The current copies whose donors every queue is connected to.
    pub fn usable(&self, copies: &Copies) -> CopySet {
        copies.current & copies.on(|donor| self.reachability(donor).is_fully_connected())
    }

    /// True if a slab has current copies, but none on a donor that every queue is connected to.
    pub(crate) fn is_stranded(&self, copies: &Copies) -> bool {
        !copies.current.is_empty() && self.usable(copies).is_empty()
    }

    /// Drops every copy on `donor`, even a slab's last. The donor must be known to hold nothing
    /// that the volume can still use.
    pub(crate) fn lose_donor(&self, donor: DonorIndex) {
        self.slabs().for_each(|slab| slab.drop_lost(donor));
    }

    /// Makes every page of a slab unwritten. No queue may be writing to the slab.
    pub(crate) fn erase(&self, number: usize) {
        self.checksums.clear(self.geometry.pages_of(number));
        self.counts[number].reset();
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(Acquire)
    }

    /// Records that `queue` has ended all the transfers that it began before the map's epoch
    /// counter reached `epoch`. Donors may free dropped copies once every queue has said so.
    pub(crate) fn catch_up(&self, queue: u16, epoch: u64) {
        self.caught_up[usize::from(queue)].store(epoch, Release);
    }

    /// True if a write to a slab with these `copies` may not be acknowledged yet, because the named
    /// volume's active record does not show the slab's latest *break*: the drop of a current copy,
    /// or a first current copy after it had none.
    pub(crate) fn awaits_record(&self, slab: Slab<'_>, copies: &Copies) -> bool {
        self.is_durable && !slab.is_recorded(copies)
    }

    /// True if a named volume's acting donors have yet to store a record of this worker, which
    /// would prove that this worker is still the volume's writer.
    pub(crate) fn awaits_first_record(&self) -> bool {
        self.is_durable && !self.flags.has_active_record()
    }
}

impl SlabMap for Map {
    fn slab_count(&self) -> usize {
        self.geometry.slabs()
    }

    fn max_donors(&self) -> usize {
        self.reachability.len()
    }

    fn version(&self, slab: usize) -> u64 {
        self.slab(slab).state()
    }

    fn snapshot(&self, slab: usize) -> SlabSnapshot {
        let copies = self.slab(slab).copies();
        let mut each = copies.each_held().map(|(copy, location)| CopySnapshot {
            location,
            is_current: !(copy & copies.current).is_empty(),
        });
        SlabSnapshot {
            version: copies.state(),
            is_offered: copies.provisioning == Provisioning::Offered,
            copies: std::array::from_fn(|_| each.next()),
        }
    }

    fn is_reachable(&self, donor: DonorIndex) -> bool {
        self.reachability(donor).is_fully_connected()
    }

    /// True if any page is lost. A record that says so (`is_recorded`) is believed until the resync
    /// has searched every slab, and so has counted the lost pages.
    fn has_lost_pages(&self, is_recorded: bool) -> bool {
        is_recorded && self.resync_pages.load(Acquire) > 0
            || (0..self.geometry.slabs()).any(|slab| self.checksums.lost_pages(slab) > 0)
    }

    fn next_epoch(&self) -> u64 {
        self.epoch.fetch_add(1, AcqRel) + 1
    }

    fn has_caught_up_with(&self, epoch: u64) -> bool {
        self.caught_up.iter().all(|it| it.load(Acquire) >= epoch)
    }
}
