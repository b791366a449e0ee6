//! Anonymous memory that a device may read and write at any time, and so is used only by pointer.

use std::ffi::c_void;
use std::{io, ptr};

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Zeroed memory, on huge pages and locked in RAM where the host allows.
///
/// Each mapping comes fresh from the kernel and is unmapped when dropped, so no volume sees
/// another's bytes.
pub(crate) struct Mapping {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: a mapping belongs to no thread, and hands out nothing but a raw pointer.
unsafe impl Send for Mapping {}
// SAFETY: the fields never change, and `&Mapping` hands out nothing but a raw pointer.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `bytes` and faults them all in now, so that no later access can fail or wait.
    pub(crate) fn new(bytes: usize) -> io::Result<Self> {
        let mapping = Self::reserve(bytes.next_multiple_of(rustix::param::page_size()))?;
        let (start, bytes) = (mapping.start.cast::<c_void>(), mapping.bytes);
        // SAFETY: the range is the one just mapped, and nothing refers into it yet.
        unsafe {
            // A host without transparent huge pages refuses, and gives small ones.
            let _ = mm::madvise(start, bytes, Advice::LinuxHugepage);
            mm::madvise(start, bytes, Advice::LinuxDontFork)?;
            mm::madvise(start, bytes, Advice::LinuxDontDump)?;
            mm::mprotect(start, bytes, MprotectFlags::READ | MprotectFlags::WRITE)?;
            match mm::mlock(start, bytes) {
                // The memlock limit is reached, so only fault the pages in. A caller that needs
                // locked memory has checked the limit beforehand.
                Err(Errno::PERM | Errno::NOMEM) => (0..bytes)
                    .step_by(rustix::param::page_size())
                    .for_each(|offset| mapping.start.add(offset).write_volatile(0)),
                locked => locked?,
            }
        }
        Ok(mapping)
    }

    /// Reserves a range of addresses aligned to a huge page. The range stays inaccessible, or else
    /// `mlockall` would fill it with small pages before huge ones could be asked for.
    fn reserve(bytes: usize) -> io::Result<Self> {
        let padded = bytes + HUGE_PAGE_BYTES;
        // SAFETY: the kernel picks addresses that nothing else uses.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), padded, ProtFlags::empty(), MapFlags::PRIVATE)?
        }
        .cast::<u8>();
        // The kernel hands addresses out downwards. Taking the highest aligned start makes a slab
        // adjoin the previous one, so that the two count as one toward `vm.max_map_count`.
        let head = HUGE_PAGE_BYTES - start.addr() % HUGE_PAGE_BYTES;
        let part = |offset, bytes| Self { start: start.wrapping_add(offset), bytes };
        drop((part(0, head), part(head + bytes, HUGE_PAGE_BYTES - head)));
        Ok(part(head, bytes))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's alone, and whatever points into it keeps it alive.
        let _ = unsafe { mm::munmap(self.start.cast(), self.bytes) };
    }
}
