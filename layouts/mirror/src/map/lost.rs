//! Lost pages: those that were written to a slab before it lost its last copy.
//!
//! Such a slab gets new copies, so that it can be written again. Each lost page must go on failing
//! until it is written, and that is stored twice:
//!
//! - Its checksum is [`LOST`], which its copies do not match. Every release fails such a read.
//! - Its copies hold a *marker*. That outlasts a crash of the host, which forfeits the checksums.
//!
//! One real page in four billion has the checksum [`LOST`] too. So a page is lost only if a copy
//! fails that checksum, and a slab's pages are counted as lost only once one has been found in it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

/// The checksum of a lost page. It is part of the stored formats.
pub(super) const LOST: u32 = u32::from_be_bytes(*b"LOST");
/// A marker is this and the page's number, over and over. It is part of the stored formats.
const MARKER_TEXT: &[u8; 24] = b"swapmeet lost page, v1: ";
const MARKER_UNIT_BYTES: usize = 32;

/// Counts one slab's lost pages.
#[derive(Default)]
pub(super) struct LostCount {
    /// The pages whose checksum is [`LOST`].
    candidates: AtomicU32,
    is_confirmed: AtomicBool,
}

impl LostCount {
    /// A page's checksum has changed from `old` to `new`.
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
