//! Fills memory with the pages of a real heap, since a device that compresses is only as fast as
//! its data allows.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use memmap2::{Advice, MmapMut};
use swapmeet_lab::PAGE;

/// The pages of a file, repeated without end.
pub(crate) struct Heap {
    bytes: Vec<u8>,
    next_page: usize,
}

impl Heap {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(bytes.len() >= PAGE, "{} is smaller than a page", path.display());
        Ok(Self { bytes, next_page: 0 })
    }

    /// How many pages the file has.
    pub(crate) fn pages(&self) -> usize {
        self.bytes.len() / PAGE
    }

    /// New memory that holds the heap's next `pages`. It has no huge pages, so that each of its
    /// pages is swapped alone.
    pub(crate) fn allocate(&mut self, pages: usize) -> Result<MmapMut> {
        let mut memory = MmapMut::map_anon(pages * PAGE)?;
        memory.advise(Advice::NoHugePage)?;
        for page in memory.as_chunks_mut::<PAGE>().0 {
            *page = self.bytes.as_chunks().0[self.next_page];
            self.next_page = (self.next_page + 1) % self.pages();
        }
        Ok(memory)
    }
}
