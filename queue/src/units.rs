//! Conversions between page numbers, bytes and indices, and the test for pages of zeros.

use swapmeet_protocol::limits::PAGE_BYTES;

/// The size of `pages` pages, which is also the offset of the page with that number.
pub fn to_bytes(pages: u64) -> u64 {
    pages * PAGE_BYTES as u64
}

/// Converts a count or an offset to an index. This loses nothing, since hosts are 64-bit.
#[expect(clippy::cast_possible_truncation)]
pub fn to_usize(number: u64) -> usize {
    const { assert!(usize::BITS >= u64::BITS, "swapmeet needs a 64-bit host") };
    number as usize
}

/// True if all of `bytes` are zero.
pub fn is_zeros(bytes: &[u8]) -> bool {
    bytes.chunks(PAGE_BYTES).all(|page| *page == [0; PAGE_BYTES][..page.len()])
}
