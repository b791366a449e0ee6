//! How a volume divides into slabs and pages.

use std::ops::Range;

use swapmeet_protocol::Bytes;
use swapmeet_protocol::limits::{MAX_COPIES, MAX_SLABS, PAGE_BYTES, SLAB_BYTES, VOLUME_BYTES};
use swapmeet_queue::{to_bytes, to_usize};

/// By default a volume has at most this many slabs, where the limits on slab size allow. That is
/// enough to spread evenly over donors, and few enough to grant quickly.
const PREFERRED_SLABS: u64 = 256;

/// A volume's size, slab size and number of copies, all within the limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pages: u64,
    slab_pages: u64,
    copies: u8,
}

/// The limit that a volume would break.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum GeometryError {
    /// The volume's size, given here in bytes, is too small or too large.
    #[error(
        "a volume is {} to {}, and {} is not. Change --size",
        Bytes(*VOLUME_BYTES.start()), Bytes(*VOLUME_BYTES.end()), Bytes(*.0)
    )]
    Size(u64),
    /// The slab size is not a power of two, is out of range, or would make too many slabs.
    #[error(
        "a slab is a power of two from {} to {}, and a volume has at most {MAX_SLABS} of them. \
         Change --slab-size, or leave it out",
        Bytes(*SLAB_BYTES.start()), Bytes(*SLAB_BYTES.end())
    )]
    SlabSize,
    /// The number of copies is 0 or too large.
    #[error("a volume has 1 to {MAX_COPIES} copies. Change --copies")]
    Copies,
}

impl Geometry {
    /// Checks a volume's dimensions against the limits, and rounds its size, `bytes`, down to whole
    /// pages. If `slab_bytes` is `None`, the slab size is chosen from the volume's size.
    pub fn new(bytes: u64, slab_bytes: Option<u64>, copies: u8) -> Result<Self, GeometryError> {
        if !VOLUME_BYTES.contains(&bytes) {
            return Err(GeometryError::Size(bytes));
        }
        let preferred = bytes.div_ceil(PREFERRED_SLABS).next_power_of_two();
        let slab_bytes =
            slab_bytes.unwrap_or(preferred.clamp(*SLAB_BYTES.start(), *SLAB_BYTES.end()));
        if !slab_bytes.is_power_of_two()
            || !SLAB_BYTES.contains(&slab_bytes)
            || bytes.div_ceil(slab_bytes) > MAX_SLABS.into()
        {
            return Err(GeometryError::SlabSize);
        }
        if !(1..=MAX_COPIES).contains(&copies) {
            return Err(GeometryError::Copies);
        }
        let page_bytes = PAGE_BYTES as u64;
        Ok(Self { pages: bytes / page_bytes, slab_pages: slab_bytes / page_bytes, copies })
    }

    /// The volume's size, which is also the size of its device.
    pub fn bytes(&self) -> u64 {
        to_bytes(self.pages)
    }

    /// How many pages the volume has.
    #[inline]
    pub fn pages(&self) -> u64 {
        self.pages
    }

    /// How many copies each slab should have.
    pub fn copies(&self) -> u8 {
        self.copies
    }

    /// How many slabs the volume has.
    pub fn slabs(&self) -> usize {
        to_usize(self.pages.div_ceil(self.slab_pages))
    }

    /// The size of a slab. Only the volume's last slab may be smaller.
    pub fn slab_bytes(&self) -> u64 {
        to_bytes(self.slab_pages)
    }

    /// The number of the slab that holds `page`.
    #[inline]
    pub fn slab_of(&self, page: u64) -> usize {
        to_usize(page >> self.slab_pages.trailing_zeros())
    }

    /// How many bytes into its slab `page` starts.
    #[inline]
    pub fn offset_of(&self, page: u64) -> u64 {
        to_bytes(page & (self.slab_pages - 1))
    }

    /// The numbers of the slabs that overlap the byte range `bytes` of the volume.
    pub fn slabs_of(&self, bytes: Range<u64>) -> Range<usize> {
        to_usize(bytes.start / self.slab_bytes())
            ..to_usize(bytes.end.div_ceil(self.slab_bytes())).min(self.slabs())
    }

    /// The pages that `slab` holds.
    pub fn pages_of(&self, slab: usize) -> Range<u64> {
        let start = slab as u64 * self.slab_pages;
        start..self.pages.min(start + self.slab_pages)
    }

    /// The size of `slab`.
    pub fn bytes_of(&self, slab: usize) -> u64 {
        let pages = self.pages_of(slab);
        to_bytes(pages.end - pages.start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slabs_grow_with_the_volume() {
        for (bytes, slab_bytes) in [(16 << 20, 2 << 20), (8 << 30, 32 << 20), (16 << 40, 1 << 30)] {
            assert_eq!(Geometry::new(bytes, None, 2).unwrap().slab_bytes(), slab_bytes);
        }
    }

    #[test]
    fn the_last_slab_holds_only_what_is_left() {
        let geometry = Geometry::new((17 << 20) + 100, None, 1).unwrap();
        assert_eq!((geometry.bytes(), geometry.slabs()), (17 << 20, 9));
        assert_eq!(geometry.bytes_of(8), 1 << 20);
    }

    #[test]
    fn each_limit_is_named() {
        assert_eq!(Geometry::new(15 << 20, None, 2), Err(GeometryError::Size(15 << 20)));
        assert_eq!(Geometry::new(17 << 40, None, 2), Err(GeometryError::Size(17 << 40)));
        for slab_bytes in [0, 1 << 20, 3 << 20, 2 << 20, 2 << 30] {
            assert_eq!(Geometry::new(1 << 40, Some(slab_bytes), 2), Err(GeometryError::SlabSize));
        }
        for copies in [0, 5] {
            assert_eq!(Geometry::new(1 << 30, None, copies), Err(GeometryError::Copies));
        }
    }
}
