//! Lost pages: the pages that had been written to a slab when it lost its last current copy.
//!
//! Such a slab gets new copies, so that it can be written again. Reading a lost page must go on
//! failing until the page is written, so the loss is stored twice:
//!
//! - The page's checksum is [`LOST`], which its copies do not match. So every release of swapmeet
//!   fails the read, even one that knows nothing of lost pages.
//! - The page's copies hold a *marker*, which outlasts a crash of the host. The checksums do not.
//!
//! One real page in four billion has the checksum [`LOST`] too. So a page is lost only if a copy
//! fails that checksum, and a slab's pages are counted as lost only once one such page is found in
//! it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

/// The checksum of a lost page. This value is part of the stored formats.
pub(super) const LOST: u32 = u32::from_be_bytes(*b"LOST");
/// A lost page's marker is this text and the page's number, repeated to fill the page. The marker
/// is part of the stored formats.
const MARKER_TEXT: &[u8; 24] = b"swapmeet lost page, v1: ";
const MARKER_UNIT_BYTES: usize = 32;

/// Counts one slab's lost pages.
#[derive(Default)]
pub(super) struct LostCount {
    /// How many of the slab's pages have the checksum [`LOST`].
    candidates: AtomicU32,
    /// True once one of the slab's pages has proved to be lost. Until then none is counted.
    is_confirmed: AtomicBool,
}

impl LostCount {
    /// Adjusts the slab's count of pages with the checksum [`LOST`], after one page's checksum has
    /// changed from `old` to `new`.
    pub(super) fn update(&self, old: u32, new: u32) {
        if new == LOST && old != LOST {
            self.candidates.fetch_add(1, SeqCst);
        } else if old == LOST && new != LOST {
            self.candidates.fetch_sub(1, SeqCst);
        }
    }

    pub(super) fn confirm(&self) {
        self.is_confirmed.store(true, SeqCst);
    }

    pub(super) fn pages(&self) -> u64 {
        if self.is_confirmed.load(SeqCst) { self.candidates.load(SeqCst).into() } else { 0 }
    }
}

pub(super) fn write_marker(page: u64, bytes: &mut [u8]) {
    bytes.as_chunks_mut().0.fill(marker_unit(page));
}

pub(super) fn is_marker(page: u64, bytes: &[u8]) -> bool {
    let unit = marker_unit(page);
    bytes.as_chunks().0.iter().all(|it| *it == unit)
}

fn marker_unit(page: u64) -> [u8; MARKER_UNIT_BYTES] {
    let mut unit = [0; MARKER_UNIT_BYTES];
    let (text, number) = unit.split_at_mut(MARKER_TEXT.len());
    text.copy_from_slice(MARKER_TEXT);
    number.copy_from_slice(&page.to_le_bytes());
    unit
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_of_a_marker_stays_as_it_is() {
        let stored = b"swapmeet lost page, v1: \x01\x02\0\0\0\0\0\0".repeat(128);
        let mut written = [0; 4096];
        write_marker(513, &mut written);
        assert_eq!((&written[..], LOST), (&stored[..], 0x4c4f_5354));
        assert!(is_marker(513, &stored) && !is_marker(514, &stored));
    }

    #[test]
    fn a_real_page_with_the_checksum_of_a_lost_one_is_not_counted() {
        let count = LostCount::default();
        count.update(0, LOST);
        assert_eq!(count.pages(), 0);
        count.confirm();
        assert_eq!(count.pages(), 1);
    }
}
