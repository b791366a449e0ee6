//! Atomic integers in mapped memory. If a file backs the mapping, they outlive this process.

use std::fs::File;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::{io, ptr, slice};

use rustix::mm::{self, MapFlags, ProtFlags};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A memory mapping, viewed as `AtomicU64`s followed by `AtomicU32`s.
pub struct MappedAtomics {
    start: *mut AtomicU64,
    bytes: usize,
    u64s: usize,
}

// SAFETY: the struct owns its mapping, which any thread may use or unmap.
unsafe impl Send for MappedAtomics {}
// SAFETY: a shared reference gives access to the mapping only through atomics.
unsafe impl Sync for MappedAtomics {}

impl MappedAtomics {
    /// Maps the given numbers of atomics, all zero, with no file. They are lost when dropped.
    pub fn anonymous(u64s: usize, u32s: usize) -> io::Result<Self> {
        let bytes = Self::bytes_for(u64s, u32s);
        // SAFETY: the kernel picks addresses that nothing else uses.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, ACCESS, MapFlags::PRIVATE)? };
        Ok(Self { start: start.cast(), bytes, u64s })
    }

    /// Maps all of `file`, as `u64s` 64-bit atomics followed by 32-bit atomics up to its end. The
    /// file must never shrink. In a process that is locked in RAM, the file's pages are locked too.
    pub fn map(file: &File, u64s: usize) -> io::Result<Self> {
        let bytes = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        if bytes / 8 < u64s {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // SAFETY: the kernel picks addresses that nothing else uses. Another process that writes to
        // the file can only change the atomics' values.
        let start = unsafe { mm::mmap(ptr::null_mut(), bytes, ACCESS, MapFlags::SHARED, file, 0)? };
        Ok(Self { start: start.cast(), bytes, u64s })
    }

    /// The size of a mapping or file that holds the given numbers of 64-bit and 32-bit atomics.
    pub fn bytes_for(u64s: usize, u32s: usize) -> usize {
        8 * u64s + 4 * u32s
    }

    /// Asks the kernel to swap the mapping out now.
    pub fn page_out(&self) -> io::Result<()> {
        // SAFETY: the range is this mapping's alone, and this advice does not change its contents.
        unsafe { mm::madvise(self.start.cast(), self.bytes, mm::Advice::LinuxPageOut)? };
        Ok(())
    }

    /// The 64-bit atomics, at the start of the mapping.
    pub fn u64s(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, has room for `self.u64s` values, and lives as long
        // as `self`. Any bit pattern is a valid atomic.
        unsafe { slice::from_raw_parts(self.start, self.u64s) }
    }

    /// The 32-bit atomics, which fill the mapping after the 64-bit ones.
    pub fn u32s(&self) -> &[AtomicU32] {
        // SAFETY: the range is aligned, lies within the mapping, and starts after the last 64-bit
        // atomic. The mapping lives as long as `self`, and any bit pattern is a valid atomic.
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
