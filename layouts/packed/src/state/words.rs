//! The meaning of the words in the index, the table of strips and the table of groups.
//!
//! Each of these values fits in one word, so that it changes at once even if the worker is killed.

use swapmeet_protocol::GroupShape;

use crate::columns::Columns;

/// What the index says about one page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    /// The page has never been written, or has been discarded. It reads as zeros.
    Unwritten,
    /// The page is these four bytes, repeated.
    Filled(u32),
    /// The page's object is gone. Reading the page fails until it is written or discarded.
    Lost,
    /// The page is an object at `offset` in the strip with this number.
    Object { strip: usize, offset: usize, body_bytes: usize },
}

/// Where one strip of data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// The strip's number is not in use.
    Free,
    /// The strip is in the stage's buffer with this number.
    Staged(usize),
    /// The strip is part of a stripe on donors. That stripe was written without the `missing`
    /// columns, because their donors could not be reached.
    Stored { group: usize, row: usize, column: usize, missing: Columns },
    /// The strip can be neither read nor rebuilt, and some entries of the index still point to it.
    Lost,
}

/// What one group is. A group's number is vacant if its shape has no data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct GroupHead {
    pub(crate) shape: GroupShape,
    /// The columns whose slabs the volume still has.
    pub(crate) members: Columns,
    /// The members that some stripe was written without, as last told to the donors.
    pub(crate) incomplete: Columns,
}

/// The `bits` bits of `word` from bit `start` up.
#[expect(clippy::cast_possible_truncation, reason = "no field has more than 32 bits")]
fn field(word: u64, start: u32, bits: u32) -> usize {
    (word >> start) as usize & ((1 << bits) - 1)
}

#[expect(clippy::cast_possible_truncation, reason = "the field has 16 bits")]
fn columns(word: u64, start: u32) -> Columns {
    Columns((word >> start) as u16)
}

impl Entry {
    /// The top two bits are the variant. Below them, an object has its strip (30 bits), offset (18)
    /// and body's length (14).
    pub(super) fn encode(self) -> u64 {
        match self {
            Self::Unwritten => 0,
            Self::Filled(bytes) => 1 << 62 | u64::from(bytes),
            Self::Lost => 2 << 62,
            Self::Object { strip, offset, body_bytes } => {
                3 << 62 | (strip << 32 | offset << 14 | body_bytes) as u64
            }
        }
    }

    pub(super) fn decode(word: u64) -> Self {
        match word >> 62 {
            0 => Self::Unwritten,
            #[expect(clippy::cast_possible_truncation, reason = "the bytes are the low half")]
            1 => Self::Filled(word as u32),
            2 => Self::Lost,
            _ => Self::Object {
                strip: field(word, 32, 30),
                offset: field(word, 14, 18),
                body_bytes: field(word, 0, 14),
            },
        }
    }
}

impl Place {
    /// The top two bits are the variant. Below them, a stored strip has its column (14 bits), and
    /// its missing columns, group and row (16 each).
    pub(super) fn encode(self) -> u64 {
        match self {
            Self::Free => 0,
            Self::Staged(buffer) => 1 << 62 | buffer as u64,
            Self::Lost => 2 << 62,
            Self::Stored { group, row, column, missing } => {
                3 << 62 | (column << 48 | usize::from(missing.0) << 32 | group << 16 | row) as u64
            }
        }
    }

    pub(super) fn decode(word: u64) -> Self {
        match word >> 62 {
            0 => Self::Free,
            1 => Self::Staged(field(word, 0, 16)),
            2 => Self::Lost,
            _ => Self::Stored {
                group: field(word, 16, 16),
                row: field(word, 0, 16),
                column: field(word, 48, 14),
                missing: columns(word, 32),
            },
        }
    }
}

impl GroupHead {
    /// The bytes, from the lowest: data, parity, the logarithm of the slabs' size, nothing, and two
    /// each for the members and the incomplete members.
    pub(crate) fn encode(self) -> u64 {
        let GroupShape { data, parity, slab_bytes } = self.shape;
        u64::from(data)
            | u64::from(parity) << 8
            | u64::from(slab_bytes.checked_ilog2().unwrap_or(0)) << 16
            | u64::from(self.members.0) << 32
            | u64::from(self.incomplete.0) << 48
    }

    pub(super) fn decode(word: u64) -> Self {
        let [data, parity, logarithm, ..] = word.to_le_bytes();
        let slab_bytes = if data == 0 { 0 } else { 1 << (logarithm % 64) };
        let shape = GroupShape { data, parity, slab_bytes };
        Self { shape, members: columns(word, 32), incomplete: columns(word, 48) }
    }

    pub(crate) fn is_vacant(&self) -> bool {
        self.shape.data == 0
    }
}
