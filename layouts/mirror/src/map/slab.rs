//! One slab's entry in the map: where its copies are, and which of them are current.
//!
//! Each copy has a *slot*, which goes through these states. A *live* copy is a rebuilding or a
//! current one, and gets every write.
//!
//! ```text
//! free ──add──▶ rebuilding ──complete──▶ current ──drop_stale──▶ stale
//!  ▲             │       ▲                  │                     │ │
//!  │             │       └──────────────────┼──────catch_up───────┘ │
//!  └─────────────┴──────────────────────────┴───────────────────────┘
//!         cancel_rebuild, drop_*, give_up_stale, or add of another copy
//! ```
//!
//! A copy that loses its slot is freed by its donor on seeing the next record. A stale copy keeps
//! its slot and its memory, so that it can *catch up*: be given only the pages that it has missed
//! (`missed.rs`).
//!
//! A *break* is a change after which writes no longer reach the copies that an earlier record calls
//! current: a current copy is dropped, or a slab that had none gets one.
//!
//! Invariants:
//! - One *state word* has the states of all slots and the count of breaks, so every change is a
//!   single compare-and-swap.
//! - At most one copy is stale or being rebuilt, and none is stale or catching up unless another is
//!   current.
//! - Only `drop_lost` can drop the last current copy of a slab that is in use.
//! - A named volume acknowledges no write to the slab until the active record shows its latest
//!   break.

use std::iter;
use std::ops::{BitAnd, BitOr, Sub};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64};

use swapmeet_protocol::RemoteAddr;
use swapmeet_protocol::limits::MAX_COPIES_IN_A_MOVE as SLOTS;
use swapmeet_queue::DonorIndex;
use swapmeet_volume::{Location, SLAB_WORDS};

// A slab has its state word, and then two words for each slot: the copy's address, and its donor's
// index (upper half) with its remote key (lower half).
const _: () = assert!(SLAB_WORDS == 1 + 2 * SLOTS);

/// How many bits of a state word count the copies that have been added.
const ADDED_BITS: u32 = 28;
// The codes for a `Tracking` in a state word. A slot's number is added to the middle two.
const READY: usize = 0;
const STALE: usize = 1;
const CATCHING_UP: usize = STALE + SLOTS;
const SPENT: usize = CATCHING_UP + SLOTS;

/// A slab's part of the map.
#[derive(Clone, Copy)]
pub struct Slab<'a> {
    words: &'a [AtomicU64],
    counts: &'a Counts,
}

/// The counts for one slab that are not in the state file. A new worker works them out again.
pub(super) struct Counts {
    written_pages: AtomicI64,
    /// The slab's count of breaks as of the active record. A *break* is the drop of a current copy,
    /// or a first current copy after the slab had none. Until this worker has an active record it
    /// is `u32::MAX`, which matches no 16-bit count.
    recorded_breaks: AtomicU32,
}

/// A slab's copies at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Copies {
    /// The copies that hold every acknowledged write. If there is none, the slab's written pages
    /// are lost.
    pub current: CopySet,
    /// The copy that is being rebuilt, if any. It gets every write, and is not read.
    pub rebuilding: CopySet,
    /// How many copies have ever been added to the slab, which tells one rebuild from the next.
    pub(crate) added: u32,
    /// Whether the slab is in use, is getting its first copies, or is unused.
    pub provisioning: Provisioning,
    pub(crate) tracking: Tracking,
    breaks: u16,
    slots: [Location; SLOTS],
}

/// What a slab's set of missed pages is being used for.
///
/// ```text
/// Ready ──▶ Stale ──▶ CatchingUp ──▶ Spent ──the set is cleared──▶ Ready
///             └────────────────────────▲
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tracking {
    /// The set is clear, so the next copy that misses a write can be kept.
    Ready,
    /// The set has each page that the copy in this slot has missed, and writes go on adding to it.
    Stale(usize),
    /// The copy that is being rebuilt lacks only the pages in the set.
    CatchingUp,
    /// The set is of no more use. No copy can be kept until it is cleared.
    Spent,
}

/// Whether a slab is in use. Every slab is `Offered`, except in swap that grows by bidding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provisioning {
    /// The slab is in use: the front end may write to it.
    Offered = 0,
    /// Swap is growing into the slab, which is getting its copies and holds no data yet.
    Wanted = 1,
    /// The slab is not in use, and needs no copies.
    Vacant = 2,
}

/// A set of one slab's copies, with a bit for each slot.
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

    /// A consistent snapshot of the slab's copies.
    pub fn copies(self) -> Copies {
        loop {
            let state = self.state();
            let mut copies = Copies::of(state);
            for slot in copies.held().slots() {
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

    /// The slab's state word: the packed states of its copies, which changes whenever they do.
    pub fn state(self) -> u64 {
        self.words[0].load(SeqCst)
    }

    /// Adds a copy at `location` as the one being rebuilt, and returns the rebuild's number.
    /// Any stale copy is given up for it. Returns `None` while another copy is being rebuilt or all
    /// slots are taken. Only the control thread may call this.
    pub(crate) fn add(self, Location { donor, region }: Location) -> Option<u32> {
        let copies = self.copies();
        let slot = (CopySet::ALL - copies.held())
            .slots()
            .next()
            .filter(|_| copies.rebuilding.is_empty())?;
        self.words[2 * slot + 1].store(region.address, SeqCst);
        self.words[2 * slot + 2].store((donor.0 as u64) << 32 | u64::from(region.key), SeqCst);
        let (rebuilding, added) = (CopySet::only(slot), copies.next_rebuild());
        self.change(|copies| Some(Copies { rebuilding, added, ..copies.without_stale() }));
        Some(added)
    }

    /// Makes the stale copy, if there is one, the copy that is being rebuilt. Only the control
    /// thread may call this.
    pub(crate) fn catch_up(self) {
        self.change(|old| {
            let (rebuilding, added) = (old.stale(), old.next_rebuild());
            let tracking = Tracking::CatchingUp;
            (!rebuilding.is_empty()).then_some(Copies { rebuilding, added, tracking, ..old })
        });
    }

    /// Drops the copy that is stale or catching up, if there is one.
    pub(crate) fn give_up_stale(self) {
        self.change(|copies| Some(copies.without_stale()));
    }

    /// Lets the slab keep a stale copy again. Its set of missed pages must have been cleared since
    /// it became [`Tracking::Spent`].
    pub(super) fn track_again(self) {
        let ready = |copies| Copies { tracking: Tracking::Ready, ..copies };
        self.change(|copies| (copies.tracking == Tracking::Spent).then(|| ready(copies)));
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
        // The stale copy comes second, since a queue may just have made the donor's copy stale.
        if self.copies().stale_donor() == Some(donor) {
            self.give_up_stale();
        }
    }

    /// Drops `copies`, unless the slab is `Offered`. Any other slab holds no data, so it may lose
    /// every copy.
    pub(crate) fn drop_unoffered(self, copies: CopySet) {
        self.drop_if(copies, |left| left.provisioning != Provisioning::Offered);
    }

    /// Drops the `stale` copies, which have missed a write, if one of the `holders` of that write
    /// stays current (G2 in `docs/guarantees.md`). Returns true if they were dropped. One of them
    /// keeps its slot, if the slab can track what it misses. This is the only drop that a queue
    /// thread makes.
    pub fn drop_stale(self, stale: CopySet, holders: CopySet) -> bool {
        self.change(|old| {
            let left = old.without(stale);
            let can_track = old.tracking == Tracking::Ready && left.rebuilding.is_empty();
            let kept = (old.current & stale).slots().next().filter(|_| can_track);
            let tracking = kept.map_or(left.tracking, Tracking::Stale);
            (!(left.current & holders).is_empty()).then_some(Copies { tracking, ..left })
        })
    }

    /// Drops a `copy` that has been replaced, if `wanted` copies stay current and one of them is
    /// among those `findable` by the next writer. Returns whether it was dropped.
    pub(crate) fn drop_surplus(self, copy: CopySet, wanted: u64, findable: CopySet) -> bool {
        self.drop_if(copy, |left| {
            left.current.len() >= wanted && !(left.current & findable).is_empty()
        })
    }

    /// Drops the `copy` of a stopping donor without a replacement, if one of `others` stays
    /// current.
    pub(crate) fn drop_for_stopping_donor(self, copy: CopySet, others: CopySet) {
        self.drop_if(copy, |left| !(left.current & others).is_empty());
    }

    /// Drops `copies` if `guard` accepts what would be left. The guard runs inside the
    /// compare-and-swap, so two threads cannot each drop the copy that the other counts on.
    fn drop_if(self, copies: CopySet, guard: impl Fn(&Copies) -> bool) -> bool {
        self.change(|old| Some(old.without(copies)).filter(&guard))
    }

    pub(crate) fn set_provisioning(self, provisioning: Provisioning) {
        self.change(|copies| Some(Copies { provisioning, ..copies }));
    }

    /// True if the active record shows every break up to the snapshot `copies`, and no later one. A
    /// *break* is the drop of a current copy, or a first current copy after the slab had none.
    pub(crate) fn is_recorded(self, copies: &Copies) -> bool {
        self.counts.recorded_breaks.load(SeqCst) == copies.breaks.into()
    }

    /// Stores the count of breaks (see the top of this file) from `state`, the slab's state word in
    /// a record that has just become active. Writes that waited for that record can then go on.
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

    /// Applies `change` to the state word by compare-and-swap, and counts a *break* if the change
    /// drops a current copy or gives the slab its only one. Returns false, and changes nothing, if
    /// `change` returns `None`.
    fn change(self, change: impl Fn(Copies) -> Option<Copies>) -> bool {
        let update = |state| {
            let (old, mut new) = (Copies::of(state), change(Copies::of(state))?);
            let has_caught_up = new.tracking == Tracking::CatchingUp && new.rebuilding.is_empty();
            if has_caught_up || new.current.is_empty() {
                new = new.without_stale();
            }
            let is_revived = old.current.is_empty() && !new.current.is_empty();
            let is_break = is_revived || !(old.current - new.current).is_empty();
            Some(Copies { breaks: old.breaks.wrapping_add(is_break.into()), ..new }.state())
        };
        self.words[0].fetch_update(SeqCst, SeqCst, update).is_ok()
    }
}

impl Copies {
    /// The copies that get writes: the current ones, and the one being rebuilt.
    pub fn live(&self) -> CopySet {
        self.current | self.rebuilding
    }

    /// The donor of the copy that has missed writes and is kept so that it can catch up, if any.
    pub fn stale_donor(&self) -> Option<DonorIndex> {
        self.stale().slots().next().map(|slot| self.slots[slot].donor)
    }

    /// Every copy that takes memory on a donor, with its location: the live ones, and a stale one.
    pub(crate) fn each_held(&self) -> impl Iterator<Item = (CopySet, Location)> + use<> {
        let slots = self.slots;
        self.held().slots().map(move |slot| (CopySet::only(slot), slots[slot]))
    }

    /// The live (current or rebuilding) copies on the donors for which `is_wanted` returns true.
    pub fn on(&self, is_wanted: impl Fn(DonorIndex) -> bool) -> CopySet {
        let wanted = self.live().slots().filter(|&slot| is_wanted(self.slots[slot].donor));
        wanted.map(CopySet::only).fold(CopySet::NONE, BitOr::bitor)
    }

    /// Each live (current or rebuilding) copy in `copies`, as a set of one, with its location.
    pub fn each(
        &self,
        copies: CopySet,
    ) -> impl Iterator<Item = (CopySet, Location)> + Clone + use<> {
        let slots = self.slots;
        (copies & self.live()).slots().map(move |slot| (CopySet::only(slot), slots[slot]))
    }

    /// Where the copy in `slot` is. The slot must hold a current or rebuilding copy.
    pub(crate) fn at(&self, slot: usize) -> Location {
        self.slots[slot]
    }

    fn stale(&self) -> CopySet {
        if let Tracking::Stale(slot) = self.tracking { CopySet::only(slot) } else { CopySet::NONE }
    }

    fn next_rebuild(&self) -> u32 {
        (self.added + 1) % (1 << ADDED_BITS)
    }

    fn held(&self) -> CopySet {
        self.live() | self.stale()
    }

    /// This snapshot without those of `copies` that are live.
    fn without(self, copies: CopySet) -> Self {
        Self { current: self.current - copies, rebuilding: self.rebuilding - copies, ..self }
    }

    /// This snapshot without the copy that is stale or catching up.
    fn without_stale(self) -> Self {
        let tracking = Tracking::Spent;
        match self.tracking {
            Tracking::Ready | Tracking::Spent => self,
            Tracking::Stale(_) => Self { tracking, ..self },
            Tracking::CatchingUp => Self { tracking, rebuilding: CopySet::NONE, ..self },
        }
    }

    /// Decodes a state word. The copies' locations are not in it, and are left empty.
    fn of(state: u64) -> Self {
        let ([current, rebuilding, low, high, ..], (upper, _)) =
            (state.to_le_bytes(), halves(state));
        let provisioning = [Provisioning::Offered, Provisioning::Wanted, Provisioning::Vacant]
            [usize::from(rebuilding >> 6).min(2)];
        let [current, rebuilding] = [current, rebuilding].map(|bits| CopySet(bits) & CopySet::ALL);
        let (tracking, rebuilding) = match (upper >> ADDED_BITS) as usize {
            READY => (Tracking::Ready, rebuilding),
            code @ STALE..CATCHING_UP => (Tracking::Stale(code - STALE), rebuilding),
            code @ CATCHING_UP..SPENT => (Tracking::CatchingUp, CopySet::only(code - CATCHING_UP)),
            _ => (Tracking::Spent, rebuilding),
        };
        let (added, breaks) = (upper % (1 << ADDED_BITS), u16::from_le_bytes([low, high]));
        Self {
            current,
            rebuilding,
            added,
            provisioning,
            tracking,
            breaks,
            slots: Default::default(),
        }
    }

    /// Encodes this snapshot as a state word. From the lowest bits up, that has `current` (8 bits),
    /// `rebuilding` (6), `provisioning` (2), `breaks` (16), `added` (28) and `tracking` (4).
    ///
    /// The first release takes `tracking` for a part of `added`, and so drops a copy that is stale
    /// or catching up if it takes the state file over. The latter is left out of `rebuilding`,
    /// because that release would take the copy's unwritten pages for zeros.
    pub(crate) fn state(&self) -> u64 {
        let (tracking, rebuilding) = match self.tracking {
            Tracking::Ready => (READY, self.rebuilding),
            Tracking::Stale(slot) => (STALE + slot, self.rebuilding),
            Tracking::CatchingUp => {
                (CATCHING_UP + self.rebuilding.0.trailing_zeros() as usize, CopySet::NONE)
            }
            Tracking::Spent => (SPENT, self.rebuilding),
        };
        let upper = (tracking as u64) << ADDED_BITS | u64::from(self.added);
        let ([low, high], rebuilding) =
            (self.breaks.to_le_bytes(), (self.provisioning as u8) << 6 | rebuilding.0);
        upper << 32 | u64::from(u32::from_le_bytes([self.current.0, rebuilding, low, high]))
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

    /// True if the set has no copy.
    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    /// How many copies the set has.
    pub fn len(self) -> u64 {
        self.0.count_ones().into()
    }

    pub(crate) fn slots(self) -> impl Iterator<Item = usize> + Clone {
        let rests = iter::successors(Some(self), |&rest| Some(rest - rest.first()));
        rests.take_while(|rest| !rest.is_empty()).map(|rest| rest.0.trailing_zeros() as usize)
    }

    /// The set of just the copy in the lowest slot. Empty if this set is.
    pub(crate) fn first(self) -> Self {
        Self(self.0 & self.0.wrapping_neg())
    }

    /// This set, or `others` if this set is empty. For the union, use `|`.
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
