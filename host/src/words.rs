//! Atomic words that can outlive this process, in a file that is mapped into memory.

use std::fs::File;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::{io, ptr, slice};

use rustix::mm::{self, MapFlags, ProtFlags};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Some wide words, and then narrow ones to the end.
pub struct Words {
    start: *mut AtomicU64,
    bytes: usize,
    wide: usize,
}

// SAFETY: it gives out nothing but atomics.
unsafe impl Send for Words {}
// SAFETY: as above.
unsafe impl Sync for Words {}

impl Words {
    /// Zeros that end with this process.
    pub fn anonymous(wide: usize, narrow: usize) -> io::Result<Self> {
        let bytes = Self::bytes_for(wide, narrow);
        // SAFETY: the kernel picks addresses that nothing else uses.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, ACCESS, MapFlags::PRIVATE)? };
        Ok(Self { start: start.cast(), bytes, wide })
    }

    /// All of `file`, which must never shrink. In a process that is locked in RAM, so is the file.
    pub fn map(file: &File, wide: usize) -> io::Result<Self> {
        let bytes = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        if bytes / 8 < wide {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // SAFETY: as above. Whoever else changes the file can only give the atomics other values.
        let start = unsafe { mm::mmap(ptr::null_mut(), bytes, ACCESS, MapFlags::SHARED, file, 0)? };
        Ok(Self { start: start.cast(), bytes, wide })
    }

    /// The size of a file of so many words.
    pub fn bytes_for(wide: usize, narrow: usize) -> usize {
        8 * wide + 4 * narrow
    }

    /// The wide words.
    pub fn wide(&self) -> &[AtomicU64] {
        // SAFETY: they are mapped and aligned, and any bits are a valid atomic.
        unsafe { slice::from_raw_parts(self.start, self.wide) }
    }

    /// The narrow words.
    pub fn narrow(&self) -> &[AtomicU32] {
        // SAFETY: as above, and they overlap no wide word.
        unsafe {
            slice::from_raw_parts(
                self.start.add(self.wide).cast(),
                (self.bytes - 8 * self.wide) / 4,
            )
        }
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's alone, and nothing borrows from it any more.
        let _ = unsafe { mm::munmap(self.start.cast(), self.bytes) };
    }
}
