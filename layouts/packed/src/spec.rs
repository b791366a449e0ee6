//! The dimensions of a packed volume, and the room that its data needs.

use swapmeet_protocol::Bytes;
use swapmeet_protocol::limits::{
    MAX_COPIES, MAX_GROUPS, MAX_TRANSFER_BYTES, PAGE_BYTES, VOLUME_BYTES,
};
use swapmeet_queue::to_usize;

use crate::codec::Codec;
use crate::object::MAX_OBJECT_BYTES;

/// The largest packed volume. Its index takes 4 GiB of the borrower's RAM.
const MAX_BYTES: u64 = 2 << 40;

/// The most strips of data in a stripe.
pub(crate) const MAX_DATA_STRIPS: usize = 8;

/// How much of the stripes is live, in percent, in a volume that is being written to and has all
/// the room that it wants. The cleaner then writes each byte about once more.
pub(crate) const BUSY_FILL: u64 = 75;
/// How much of the stripes is live, in percent, in a volume that is quiet. `--size` is backed at
/// this fill.
pub(crate) const QUIET_FILL: u64 = 90;
/// The fill, in percent, beyond which a write that adds data is refused. Up to here some stripe
/// always has enough dead objects for the cleaner to gain room.
pub(crate) const MAX_FILL: u64 = 95;
/// The fullest stripe, in percent, that is cleaned when writes cannot go on otherwise. It is above
/// `MAX_FILL`, so that there always is such a stripe, and below 100, so that cleaning it gains
/// room.
pub(crate) const LAST_RESORT_FILL: u64 = (MAX_FILL + 100) / 2;
/// The fill, in percent, for which the table of strips is sized, if the whole volume is written and
/// nothing compresses.
const TABLE_FILL: u64 = 85;

/// What the user has chosen for a packed volume, within the limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PackedSpec {
    /// How many pages the volume can always store, even if none compresses.
    pub(crate) base_pages: u64,
    /// How many pages the device has.
    pub(crate) pages: u64,
    pub(crate) copies: u8,
    pub(crate) codec: Codec,
    pub(crate) strip_bytes: usize,
    /// How many strips the smallest slab holds.
    pub(crate) min_slab_strips: u64,
}

/// The limit that a packed volume would break.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SpecError {
    /// The named flag, whose value is given in bytes, is too small or too large.
    #[error(
        "a packed volume is {} to {}, and {} is not. Change {}",
        Bytes(*VOLUME_BYTES.start()), Bytes(MAX_BYTES), Bytes(*.1), .0
    )]
    Size(&'static str, u64),
    /// `--max` is less than `--size`.
    #[error("--max is less than --size. Raise it, or leave it out")]
    MaxBelowSize,
    /// The number of copies is 0 or too large.
    #[error("a volume has 1 to {MAX_COPIES} copies. Change --copies")]
    Copies,
}

impl PackedSpec {
    /// Checks a volume's dimensions against the limits, and rounds its sizes down to whole pages.
    pub fn new(
        base_bytes: u64,
        max_bytes: u64,
        copies: u8,
        codec: Codec,
    ) -> Result<Self, SpecError> {
        let allowed = *VOLUME_BYTES.start()..=MAX_BYTES;
        let sizes = [("--size", base_bytes), ("--max", max_bytes)];
        if let Some((flag, bytes)) = sizes.into_iter().find(|(_, it)| !allowed.contains(it)) {
            return Err(SpecError::Size(flag, bytes));
        } else if max_bytes < base_bytes {
            return Err(SpecError::MaxBelowSize);
        } else if !(1..=MAX_COPIES).contains(&copies) {
            return Err(SpecError::Copies);
        }
        let [base_pages, pages] = [base_bytes, max_bytes].map(|bytes| bytes / PAGE_BYTES as u64);
        let (strip_bytes, min_slab_strips) = (MAX_TRANSFER_BYTES, 16);
        Ok(Self { base_pages, pages, copies, codec, strip_bytes, min_slab_strips })
    }

    /// A volume with tiny strips and slabs, so that a short test fills and cleans it many times.
    pub fn miniature(base_pages: u64, pages: u64, copies: u8, codec: Codec) -> Self {
        Self { base_pages, pages, copies, codec, strip_bytes: 4 * PAGE_BYTES, min_slab_strips: 4 }
    }

    /// About how much of the pool the volume holds from its start, on enough donors for the widest
    /// stripes.
    pub fn first_bytes(&self) -> u64 {
        let [data, width] = [self.max_data_strips(), self.max_width()].map(|it| it as u64);
        self.base_strips() * self.strip_bytes as u64 * width / data
    }

    /// How many strips of parity a stripe should have.
    pub(crate) fn parity(&self) -> u8 {
        self.copies - 1
    }

    /// The most strips of data in one of this volume's stripes. Wider stripes cost less memory, but
    /// depend on more donors and make a rebuild read more. Without parity, width gains nothing.
    pub(crate) fn max_data_strips(&self) -> usize {
        (4 * usize::from(self.parity())).clamp(1, MAX_DATA_STRIPS)
    }

    /// The most strips in one of this volume's stripes.
    pub(crate) fn max_width(&self) -> usize {
        self.max_data_strips() + usize::from(self.parity())
    }

    /// The size of the volume's smallest slabs.
    pub(crate) fn min_slab_bytes(&self) -> u64 {
        self.min_slab_strips * self.strip_bytes as u64
    }

    /// The least that a full strip holds. The rest may be too short for the next object.
    pub(crate) fn usable_strip_bytes(&self) -> u64 {
        (self.strip_bytes - MAX_OBJECT_BYTES) as u64
    }

    /// How many strips of data hold `live_bytes` of objects, if `fill` percent of each is live.
    pub(crate) fn strips_for(&self, live_bytes: u64, fill: u64) -> u64 {
        (100 * live_bytes).div_ceil(fill * self.usable_strip_bytes())
    }

    /// How many strips of data back `--size`, even if nothing compresses (P2).
    pub(crate) fn base_strips(&self) -> u64 {
        self.strips_for(self.base_pages * MAX_OBJECT_BYTES as u64, QUIET_FILL)
    }

    /// The most strips of data that the volume has a use for.
    pub(crate) fn max_strips(&self) -> u64 {
        self.strips_for(self.pages * MAX_OBJECT_BYTES as u64, TABLE_FILL)
    }

    /// How many free buffers of the stage the cleaner needs, at most, in order to empty one stripe.
    pub(crate) fn cleaning_strips(&self) -> usize {
        self.max_data_strips() + 1
    }

    /// How many free buffers of the stage a front end's writes must leave. The cleaner can then
    /// move one stripe for a repair, which frees no row that can be written, and still clean one
    /// stripe to gain room.
    pub(crate) fn reserved_strips(&self) -> usize {
        2 * self.cleaning_strips()
    }

    /// How many buffers the stage has: an open strip for each queue and for the cleaner, the
    /// reserve, and enough for two stripes in flight while a third fills.
    pub(crate) fn stage_strips(&self, queues: u16) -> usize {
        usize::from(queues) + 1 + self.reserved_strips() + 3 * self.max_data_strips().max(4)
    }

    /// The most groups that the volume can have. Slabs grow with the volume, so a few hundred
    /// groups are enough until slabs have reached their largest size.
    pub(crate) fn max_groups(&self) -> usize {
        let at_smallest = to_usize(2 * self.max_strips() / self.min_slab_strips) + 16;
        at_smallest.min(512 + to_usize(self.pages >> 17)).min(MAX_GROUPS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_is_named() {
        let new = |base, max, copies| PackedSpec::new(base, max, copies, Codec::Zstd).err();
        assert_eq!(new(16 << 20, 2 << 40, 4), None);
        assert_eq!(new(15 << 20, 1 << 30, 2), Some(SpecError::Size("--size", 15 << 20)));
        assert_eq!(new(1 << 30, 3 << 40, 2), Some(SpecError::Size("--max", 3 << 40)));
        assert_eq!(new(2 << 30, 1 << 30, 2), Some(SpecError::MaxBelowSize));
        assert_eq!(
            [0, 5].map(|it| new(1 << 30, 1 << 30, it)),
            [const { Some(SpecError::Copies) }; 2]
        );
    }
}
