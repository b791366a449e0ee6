//! A set of a group's columns, and the description of one stored stripe.

use std::ops::{BitAnd, BitOr, Sub};

use swapmeet_protocol::limits::MAX_GROUP_SLABS;
use swapmeet_protocol::{GroupShape, RemoteAddr};
use swapmeet_queue::DonorIndex;
use swapmeet_volume::Location;

/// A set of columns, with one bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Columns(pub(crate) u16);

/// Where the strips of one stripe lie.
///
/// Transfers may be started from this only in the turn that got it from the log. Later, its slabs
/// may have been given back.
#[derive(Clone, Copy)]
pub(crate) struct Stripe {
    /// How many of the columns hold data. Any that many strips are enough to rebuild the rest.
    pub(crate) data: usize,
    /// The columns whose donors hold their strips, or are to get them.
    pub(crate) present: Columns,
    /// The slab of each column.
    pub(crate) slabs: [Location; MAX_GROUP_SLABS],
    /// How far into each slab the stripe's strip starts.
    pub(crate) offset: u64,
}

impl Columns {
    pub(crate) const NONE: Self = Self(0);

    pub(crate) fn one(column: usize) -> Self {
        Self(1 << column)
    }

    /// The columns numbered below `count`.
    pub(crate) fn first(count: usize) -> Self {
        Self((1 << count) - 1)
    }

    /// Every column of a group of this `shape`.
    pub(crate) fn all_of(shape: GroupShape) -> Self {
        Self::first(usize::from(shape.data + shape.parity))
    }

    pub(crate) fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub(crate) fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub(crate) fn has(self, column: usize) -> bool {
        !(self & Self::one(column)).is_empty()
    }

    pub(crate) fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let column = (!self.is_empty()).then(|| self.0.trailing_zeros() as usize)?;
            self = self - Self::one(column);
            Some(column)
        })
    }

    pub(crate) fn filter(self, mut test: impl FnMut(usize) -> bool) -> Self {
        self.iter().filter(|&column| test(column)).map(Self::one).fold(Self::NONE, Self::bitor)
    }

    /// Every subset that has exactly `len` columns.
    pub(crate) fn subsets(self, len: usize) -> impl Iterator<Item = Self> {
        let smaller = move |it: &Self| it.0.checked_sub(1).map(|bits| Self(bits) & self);
        std::iter::successors(Some(self), smaller).filter(move |it| it.len() == len)
    }
}

impl Stripe {
    pub(crate) fn donor(&self, column: usize) -> DonorIndex {
        self.slabs[column].donor
    }

    /// The address of the byte at `offset` in the strip of `column`.
    pub(crate) fn address(&self, column: usize, offset: usize) -> RemoteAddr {
        let RemoteAddr { address, key } = self.slabs[column].region;
        RemoteAddr { address: address.wrapping_add(self.offset + offset as u64), key }
    }
}

impl BitAnd for Columns {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Columns {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Sub for Columns {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subsets_are_listed_once_each() {
        let subsets = |len| Vec::from_iter(Columns(0b1011).subsets(len).map(|it| it.0));
        assert_eq!(subsets(2), [0b1010, 0b1001, 0b0011]);
        assert_eq!(subsets(3), [0b1011]);
        assert_eq!(subsets(4), []);
    }
}
