//! Tells the kernel that another process's pages are cold.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// The most that one call advises on. The kernel holds the process's mappings locked during a call,
/// and cuts a range off at 2 GiB. This is a multiple of any huge page, which a cut would split.
const CHUNK_BYTES: usize = 1 << 30;

/// Another process, held by a descriptor so that its id cannot come to mean a different one.
pub struct OtherProcess(OwnedFd);

impl OtherProcess {
    /// Fails with `ESRCH` if there is no process `pid`.
    pub fn open(pid: u32) -> io::Result<Self> {
        let pid = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self(pidfd_open(pid, PidfdFlags::empty())?))
    }

    /// Moves the pages at `addresses` to the old end of the kernel's LRU lists, with `MADV_COLD`.
    /// No page is reclaimed. It needs `CAP_SYS_NICE` and `CAP_SYS_PTRACE`.
    pub fn deactivate(&self, addresses: Range<usize>) -> io::Result<()> {
        let mut start = addresses.start;
        while start < addresses.end {
            let bytes = (CHUNK_BYTES - start % CHUNK_BYTES).min(addresses.end - start);
            let range = libc::iovec { iov_base: start as *mut libc::c_void, iov_len: bytes };
            let (call, process) = (libc::SYS_process_madvise, self.0.as_raw_fd());
            // SAFETY: `range` outlives the call, which only reads it. `MADV_COLD` changes the
            // contents of no memory, in this process or in the other.
            if unsafe { libc::syscall(call, process, &raw const range, 1usize, libc::MADV_COLD, 0) }
                < 0
            {
                return Err(io::Error::last_os_error());
            }
            start += bytes;
        }
        Ok(())
    }
}
