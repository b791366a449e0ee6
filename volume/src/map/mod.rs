//! All that a volume's queues share: where slabs are, which copies count, and what pages hold.
//!
//! It is flat arrays of atomics, 4⅛ bytes a page, so no queue ever waits for another's lock.

mod checksums;
mod marks;
mod slab;
mod table;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

pub(crate) use checksums::Checksums;
pub(crate) use marks::{Marks, RUN_PAGES, Turn};
pub(crate) use slab::{CopySet, DonorIndex, Slab};
use swapmeet_protocol::SlabCopy;
pub(crate) use table::Provenance;

use crate::Geometry;

pub(crate) struct Map {
    pub(crate) geometry: Geometry,
    pub(crate) slabs: Box<[Slab]>,
    pub(crate) checksums: Checksums,
    pub(crate) marks: Marks,
    /// How often a copy of a page has failed its checksum.
    pub(crate) checksum_errors: AtomicU64,
    is_abandoned: AtomicBool,
}

impl Map {
    /// A volume with nothing written.
    pub(crate) fn new(geometry: Geometry, slabs: &[Vec<SlabCopy>]) -> Self {
        Self {
            geometry,
            slabs: slabs.iter().map(|copies| Slab::new(copies)).collect(),
            checksums: Checksums::new(geometry.pages()),
            marks: Marks::new(geometry.pages()),
            checksum_errors: AtomicU64::new(0),
            is_abandoned: AtomicBool::new(false),
        }
    }

    /// About how much RAM a map takes.
    pub(crate) fn bytes_for(geometry: Geometry) -> u64 {
        geometry.pages() * 4 + geometry.pages() / 8
    }

    /// The donor has said that it holds nothing of this volume.
    pub(crate) fn lose_donor(&self, donor: DonorIndex) {
        for slab in &self.slabs {
            slab.lose(slab.copies_on(|holder| holder == donor));
        }
    }

    /// Fails all I/O from now on, that which waits too.
    pub(crate) fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }
}
