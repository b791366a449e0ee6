//! Anonymous memory that a device may read and write at any time, and so is used only by pointer.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{io, ptr};

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Zeroed memory, on huge pages and locked in RAM where the host allows.
///
/// Each mapping comes fresh from the kernel and is unmapped when dropped, so no volume sees
/// another's bytes.
///
/// A mapping does not get the addresses of one that was freed, until terabytes of others have been
/// made. A NIC may give a freed slab's key to the next slab, and then only the address keeps a late
/// write out of that slab (G7 in `docs/guarantees.md`). Registering the slab under another address
/// would not do, because software iWARP ignores that address.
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

    /// Reserves the next free range of addresses, which is aligned to a huge page. The range stays
    /// inaccessible, or else `mlockall` would fill it with small pages before huge ones could be
    /// asked for.
    fn reserve(bytes: usize) -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
        for address in candidates(bytes.next_multiple_of(HUGE_PAGE_BYTES)) {
            let wanted = ptr::without_provenance_mut(address);
            // SAFETY: with `FIXED_NOREPLACE`, the kernel refuses addresses that are in use.
            match unsafe { mm::mmap_anonymous(wanted, bytes, ProtFlags::empty(), flags) } {
                Err(Errno::EXIST) => {}
                start => return Ok(Self { start: start?.cast(), bytes }),
            }
        }
        Err(Errno::NOMEM.into())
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

/// The addresses at which to try a mapping of `bytes`, in one pass over a window that the kernel
/// seldom uses: from an eighth of the address space to a half, which is 48 TiB on x86-64. Each
/// address follows the last one given to any caller, so consecutive slabs adjoin and count as one
/// toward `vm.max_map_count`.
fn candidates(bytes: usize) -> impl Iterator<Item = usize> {
    static PASSED_BYTES: AtomicUsize = AtomicUsize::new(0);
    // The kernel puts the program's file name at the top of the address space.
    let eighth = rustix::param::linux_execfn().as_ptr().addr().next_power_of_two() / 8;
    let window_bytes = 3 * eighth;
    (0..window_bytes / bytes.max(1))
        .map(move |_| eighth + PASSED_BYTES.fetch_add(bytes, Relaxed) % window_bytes)
}

#[cfg(test)]
#[test]
fn the_addresses_of_a_freed_mapping_are_not_used_again() {
    let mut end = 0;
    for bytes in [HUGE_PAGE_BYTES, HUGE_PAGE_BYTES, 4096, 2 * HUGE_PAGE_BYTES, 4096] {
        let start = Mapping::new(bytes).unwrap().start().addr();
        assert!(start >= end && start.is_multiple_of(HUGE_PAGE_BYTES), "{start:#x} after {end:#x}");
        end = start + bytes;
    }
}
