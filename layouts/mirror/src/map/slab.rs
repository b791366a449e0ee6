//! One slab: where its copies are, and which of them count.
//!
//! Each copy has a *slot*. One word says which slots are current and which one is being rebuilt, so
//! every change is a single atomic step. A copy that goes stale just loses its slot, and its donor
//! frees it on seeing the next record.
//!
//! The word also counts *breaks*: the changes after which a write no longer reaches the copies that
//! an earlier record calls current. A named volume acknowledges nothing until the latest is recorded.

use std::iter;
use std::ops::{BitAnd, BitOr, Sub};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64};

use swapmeet_protocol::RemoteAddr;
use swapmeet_protocol::limits::MAX_COPIES_IN_A_MOVE as SLOTS;
use swapmeet_queue::DonorIndex;
use swapmeet_volume::{Location, SLAB_WORDS};

// A slab's words are its state, and for each slot an address, and a donor above a key.
const _: () = assert!(SLAB_WORDS == 1 + 2 * SLOTS);

/// A slab's part of the map.
#[derive(Clone, Copy)]
pub struct Slab<'a> {
    words: &'a [AtomicU64],
    counts: &'a Counts,
}

/// What a new worker finds out anew about a slab.
pub(super) struct Counts {
    written_pages: AtomicI64,
    /// Its breaks as of the latest record active, or more than there can be.
    recorded_breaks: AtomicU32,
}

/// A slab's copies at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Copies {
    /// Those that hold every acknowledged write. If none does, its written pages are lost.
    pub current: CopySet,
    /// At most one. It gets every write, and is not read.
    pub rebuilding: CopySet,
    /// How many have ever been added, which tells one rebuild from the next.
    pub(crate) added: u32,
    /// Whether the volume offers the slab.
    pub provisioning: Provisioning,
    breaks: u16,
    slots: [Location; SLOTS],
}

/// Only swap that grows by bidding has slabs that it does not offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provisioning {
    /// It may be written.
    Offered = 0,
    /// It is getting its copies.
    Wanted = 1,
    /// It needs none.
    Vacant = 2,
}

/// Some of one slab's slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopySet(u8);

impl Counts {
    pub(super) fn new(written_pages: i64) -> Self {
        Self { written_pages: written_pages.into(), recorded_breaks: u32::MAX.into() }
    }

    pub(super) fn reset(&self) {
        self.written_pages.store(0, Relaxed);
    }
}

impl<'a> Slab<'a> {
    pub(super) fn new(words: &'a [AtomicU64], counts: &'a Counts) -> Self {
        Self { words, counts }
    }

    /// Its copies now.
    pub fn copies(self) -> Copies {
        loop {
            let state = self.state();
            let mut copies = Copies::of(state);
            for slot in copies.live().slots() {
                let [address, rest] = [1, 2].map(|word| self.words[2 * slot + word].load(SeqCst));
                let (donor, key) = halves(rest);
                let (donor, region) = (DonorIndex(donor as usize), RemoteAddr { address, key });
                copies.slots[slot] = Location { donor, region };
            }
            if self.state() == state {
                return copies;
            }
        }
    }

    /// Changes whenever its copies do.
    pub fn state(self) -> u64 {
        self.words[0].load(SeqCst)
    }

    /// Starts to rebuild a copy at `location`, and returns the rebuild's number. Only one thread may
    /// call this. It fails while another copy is being rebuilt or all slots are taken.
    pub(crate) fn add(self, Location { donor, region }: Location) -> Option<u32> {
        let copies = self.copies();
        let slot = (CopySet::ALL - copies.live())
            .slots()
            .next()
            .filter(|_| copies.rebuilding.is_empty())?;
        self.words[2 * slot + 1].store(region.address, SeqCst);
        self.words[2 * slot + 2].store((donor.0 as u64) << 32 | u64::from(region.key), SeqCst);
        let (rebuilding, added) = (CopySet::only(slot), copies.added.wrapping_add(1));
        self.change(|copies| Some(Copies { rebuilding, added, ..copies }));
        Some(added)
    }

    /// Makes the copy of rebuild number `added` current, unless it has been dropped.
    pub(crate) fn complete(self, added: u32) {
        self.change(|copies| {
            let current = copies.current | copies.rebuilding;
            (copies.added == added).then_some(Copies {
                current,
                rebuilding: CopySet::NONE,
                ..copies
            })
        });
    }

    /// Drops the copy that is being rebuilt, unless it has become current meanwhile.
    pub(crate) fn cancel_rebuild(self) {
        self.change(|copies| Some(Copies { rebuilding: CopySet::NONE, ..copies }));
    }

    /// Drops the copy on a donor that is known to have lost it. This may be the last copy.
    pub(crate) fn drop_lost(self, donor: DonorIndex) {
        self.drop_if(self.copies().on(|holder| holder == donor), |_| true);
    }

    /// Drops `copies` of a slab that the volume does not offer, and which therefore holds no data.
    pub(crate) fn drop_unoffered(self, copies: CopySet) {
        self.drop_if(copies, |left| left.provisioning != Provisioning::Offered);
    }

    /// Drops the `stale` copies, which have missed a write, if one of the `holders` of that write stays
    /// current (G2). This is the only drop that a queue thread makes. Returns whether it was made.
    pub fn drop_stale(self, stale: CopySet, holders: CopySet) -> bool {
        self.drop_if(stale, |left| !(left.current & holders).is_empty())
    }

    /// Drops a `copy` that has been replaced, if `wanted` copies stay current and one of them is among
    /// those `findable` by the next writer. Returns whether it was dropped.
    pub(crate) fn drop_surplus(self, copy: CopySet, wanted: u64, findable: CopySet) -> bool {
        self.drop_if(copy, |left| {
            left.current.len() >= wanted && !(left.current & findable).is_empty()
        })
    }

    /// Drops the `copy` of a stopping donor without a replacement, if one of `others` stays current.
    pub(crate) fn drop_for_stopping_donor(self, copy: CopySet, others: CopySet) {
        self.drop_if(copy, |left| !(left.current & others).is_empty());
    }

    /// Drops `copies` if `guard` accepts what would be left. The guard runs inside the compare-and-swap,
    /// so two threads cannot each drop the copy that the other counts on.
    fn drop_if(self, copies: CopySet, guard: impl Fn(&Copies) -> bool) -> bool {
        self.change(|old| {
            let (current, rebuilding) = (old.current - copies, old.rebuilding - copies);
            Some(Copies { current, rebuilding, ..old }).filter(&guard)
        })
    }

    pub(crate) fn set_provisioning(self, provisioning: Provisioning) {
        self.change(|copies| Some(Copies { provisioning, ..copies }));
    }

    /// Whether the record active knows of every break up to `copies`.
    pub(crate) fn is_recorded(self, copies: &Copies) -> bool {
        self.counts.recorded_breaks.load(SeqCst) == copies.breaks.into()
    }

    /// A record has come into force that was made when the slab had this `state`.
    pub(crate) fn set_recorded(self, state: u64) {
        self.counts.recorded_breaks.store(Copies::of(state).breaks.into(), SeqCst);
    }

    pub(crate) fn written_pages(self) -> u64 {
        self.counts.written_pages.load(Relaxed).try_into().unwrap_or(0)
    }

    pub(crate) fn add_written_pages(self, change: i64) {
        if change != 0 {
            self.counts.written_pages.fetch_add(change, Relaxed);
        }
    }

    fn change(self, change: impl Fn(Copies) -> Option<Copies>) -> bool {
        let update = |state| {
            let (old, new) = (Copies::of(state), change(Copies::of(state))?);
            let is_revived = old.current.is_empty() && !new.current.is_empty();
            let is_break = is_revived || !(old.current - new.current).is_empty();
            Some(Copies { breaks: old.breaks.wrapping_add(is_break.into()), ..new }.state())
        };
        self.words[0].fetch_update(SeqCst, SeqCst, update).is_ok()
    }
}

impl Copies {
    /// Those that get writes.
    pub fn live(&self) -> CopySet {
        self.current | self.rebuilding
    }

    /// The live ones whose donors are wanted.
    pub fn on(&self, is_wanted: impl Fn(DonorIndex) -> bool) -> CopySet {
        let wanted = self.live().slots().filter(|&slot| is_wanted(self.slots[slot].donor));
        wanted.map(CopySet::only).fold(CopySet::NONE, BitOr::bitor)
    }

    /// Each of `copies`, and where it is.
    pub fn each(&self, copies: CopySet) -> impl Iterator<Item = (CopySet, Location)> + use<> {
        let slots = self.slots;
        (copies & self.live()).slots().map(move |slot| (CopySet::only(slot), slots[slot]))
    }

    /// Where the copy in a live slot is.
    pub(crate) fn at(&self, slot: usize) -> Location {
        self.slots[slot]
    }

    fn of(state: u64) -> Self {
        let ([current, rebuilding, low, high, ..], (added, _)) =
            (state.to_le_bytes(), halves(state));
        let provisioning = [Provisioning::Offered, Provisioning::Wanted, Provisioning::Vacant]
            [usize::from(rebuilding >> 6).min(2)];
        let [current, rebuilding] = [current, rebuilding].map(|bits| CopySet(bits) & CopySet::ALL);
        let breaks = u16::from_le_bytes([low, high]);
        Self { current, rebuilding, added, provisioning, breaks, slots: Default::default() }
    }

    /// That of the slab at that moment.
    pub(crate) fn state(&self) -> u64 {
        let ([low, high], added) = (self.breaks.to_le_bytes(), u64::from(self.added));
        let rebuilding = (self.provisioning as u8) << 6 | self.rebuilding.0;
        added << 32 | u64::from(u32::from_le_bytes([self.current.0, rebuilding, low, high]))
    }
}

#[expect(clippy::cast_possible_truncation)]
fn halves(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

impl CopySet {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const ALL: Self = Self((1 << SLOTS) - 1);

    pub(crate) fn only(slot: usize) -> Self {
        Self(1 << slot)
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    /// How many there are.
    pub fn len(self) -> u64 {
        self.0.count_ones().into()
    }

    pub(crate) fn slots(self) -> impl Iterator<Item = usize> {
        let rests = iter::successors(Some(self), |&rest| Some(rest - rest.first()));
        rests.take_while(|rest| !rest.is_empty()).map(|rest| rest.0.trailing_zeros() as usize)
    }

    /// Only the first of them, if there is one.
    pub(crate) fn first(self) -> Self {
        Self(self.0 & self.0.wrapping_neg())
    }

    /// These, or else `others`.
    pub(crate) fn or(self, others: Self) -> Self {
        if self.is_empty() { others } else { self }
    }
}

impl BitAnd for CopySet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for CopySet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Sub for CopySet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}
