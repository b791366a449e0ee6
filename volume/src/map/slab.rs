//! One slab: where its copies are, and which of them are current.

use std::ops::{BitAnd, BitOr, Sub};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicI64, AtomicU8};

use swapmeet_protocol::limits::MAX_COPIES;
use swapmeet_protocol::{Region, SlabCopy};

/// A donor's place among those that this volume uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DonorIndex(pub(crate) usize);

/// Where one copy is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Location {
    pub(crate) donor: DonorIndex,
    pub(crate) region: Region,
}

pub(crate) struct Slab {
    locations: Box<[Location]>,
    /// The copies that hold every acknowledged write. If none does, the slab is lost.
    current: AtomicU8,
    written_pages: AtomicI64,
}

/// Some of one slab's copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CopySet(u8);

impl Slab {
    pub(super) fn new(copies: &[SlabCopy]) -> Self {
        let locate = |copy: &SlabCopy| Location {
            donor: DonorIndex(copy.donor.into()),
            region: copy.region,
        };
        let current = copies.iter().zip(0..).map(|(copy, n)| u8::from(copy.is_current) << n).sum();
        Self {
            locations: copies.iter().map(locate).collect(),
            current: AtomicU8::new(current),
            written_pages: AtomicI64::new(0),
        }
    }

    /// As a record has them.
    pub(crate) fn copies(&self) -> impl Iterator<Item = SlabCopy> {
        let current = self.current();
        self.locations.iter().zip(0..).map(move |(&Location { donor, region }, n)| SlabCopy {
            donor: donor.0.try_into().unwrap_or(u16::MAX),
            region,
            is_current: current.0 >> n & 1 == 1,
        })
    }

    pub(crate) fn current(&self) -> CopySet {
        CopySet(self.current.load(Acquire))
    }

    pub(crate) fn copies_on(&self, is_wanted: impl Fn(DonorIndex) -> bool) -> CopySet {
        let bits = self.locations.iter().zip(0..).map(|(it, n)| u8::from(is_wanted(it.donor)) << n);
        CopySet(bits.sum())
    }

    pub(crate) fn locations(&self, copies: CopySet) -> impl Iterator<Item = Location> {
        self.locations.iter().zip(0..).filter(move |(_, n)| copies.0 >> n & 1 == 1).map(|it| *it.0)
    }

    /// Marks as stale the copies that `missed` a write, provided that one of its `holders` is still
    /// current (G2). That is one atomic step, so two queues cannot each drop the other's holder.
    pub(crate) fn mark_stale(&self, missed: CopySet, holders: CopySet) -> bool {
        let without_missed = |current| (current & holders.0 != 0).then_some(current & !missed.0);
        self.current.fetch_update(AcqRel, Acquire, without_missed).is_ok()
    }

    pub(super) fn lose(&self, copies: CopySet) {
        self.current.fetch_and(!copies.0, AcqRel);
    }

    pub(crate) fn written_pages(&self) -> u64 {
        self.written_pages.load(Relaxed).try_into().unwrap_or(0)
    }

    pub(crate) fn add_written_pages(&self, change: i64) {
        if change != 0 {
            self.written_pages.fetch_add(change, Relaxed);
        }
    }
}

impl CopySet {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const ALL: Self = Self((1 << MAX_COPIES) - 1);

    pub(crate) fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub(crate) fn len(self) -> u64 {
        self.0.count_ones().into()
    }

    /// Only the first of them, if there is one.
    pub(crate) fn first(self) -> Self {
        Self(self.0 & self.0.wrapping_neg())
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
