//! The checksum by which a borrower recognises a page.

use twox_hash::XxHash3_64;

/// The upper half of the page's XXH3, but never 0 or 1, which layouts use as markers. This is part
/// of the stored formats.
#[inline]
pub fn checksum(page: &[u8]) -> u32 {
    ((XxHash3_64::oneshot(page) >> 32) as u32).max(2)
}
