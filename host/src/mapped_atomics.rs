//! Atomic words that can outlive this process, in a file that is mapped into memory.

use std::fs::File;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::{io, ptr, slice};

use rustix::mm::{self, MapFlags, ProtFlags};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Some wide words, and then narrow ones to the end.
pub struct MappedAtomics {
    start: *mut AtomicU64,
    bytes: usize,
    u64s: usize,
}

// SAFETY: it gives out nothing but atomics.
unsafe impl Send for MappedAtomics {}
// SAFETY: as above.
unsafe impl Sync for MappedAtomics {}

impl MappedAtomics {
    /// Zeros that end with this process.
    pub fn anonymous(u64s: usize, u32s: usize) -> io::Result<Self> {
        let bytes = Self::bytes_for(u64s, u32s);
        // SAFETY: the kernel picks addresses that nothing else uses.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, ACCESS, MapFlags::PRIVATE)? };
        Ok(Self { start: start.cast(), bytes, u64s })
    }

    /// All of `file`, which must never shrink. In a process that is locked in RAM, so is the file.
    pub fn map(file: &File, u64s: usize) -> io::Result<Self> {
        let bytes = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        if bytes / 8 < u64s {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // SAFETY: as above. Whoever else changes the file can only give the atomics other values.
        let start = unsafe { mm::mmap(ptr::null_mut(), bytes, ACCESS, MapFlags::SHARED, file, 0)? };
        Ok(Self { start: start.cast(), bytes, u64s })
    }

    /// The size of a file of so many words.
    pub fn bytes_for(u64s: usize, u32s: usize) -> usize {
        8 * u64s + 4 * u32s
    }

    /// The wide words.
    pub fn u64s(&self) -> &[AtomicU64] {
        // SAFETY: they are mapped and aligned, and any bits are a valid atomic.
        unsafe { slice::from_raw_parts(self.start, self.u64s) }
    }

    /// The narrow words.
    pub fn u32s(&self) -> &[AtomicU32] {
        // SAFETY: as above, and they overlap no wide word.
        unsafe {
            slice::from_raw_parts(
                self.start.add(self.u64s).cast(),
                (self.bytes - 8 * self.u64s) / 4,
            )
        }
    }
}

impl Drop for MappedAtomics {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's alone, and nothing borrows from it any more.
        let _ = unsafe { mm::munmap(self.start.cast(), self.bytes) };
    }
}
