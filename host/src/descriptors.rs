//! The unsafe operations on raw file descriptors that `logging.rs` needs.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, RawFd};

/// Redirects this process's standard error to `target`.
pub(crate) fn replace_stderr(target: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: descriptor 2 stays open throughout, and nothing owns it.
    match unsafe { libc::dup2(target.as_raw_fd(), libc::STDERR_FILENO) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Duplicates the inherited descriptor `number`, or returns `None` if it is not open. Both the
/// original and the duplicate become close-on-exec, so that child processes inherit neither.
pub(crate) fn duplicate_inherited(number: RawFd) -> Option<File> {
    // SAFETY: fcntl takes no pointers here, and fails if the number is not that of a descriptor.
    let duplicate = unsafe {
        libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
        libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3)
    };
    // SAFETY: the descriptor is new, so nothing else owns it.
    (duplicate >= 0).then(|| unsafe { File::from_raw_fd(duplicate) })
}

/// Gives this thread a descriptor table of its own, with only `kept` in it. A killed process then
/// releases its locks and ports even while this thread is in a write that cannot be interrupted.
///
/// # Safety
/// This thread must never use or close any other descriptor that is open now.
pub(crate) unsafe fn keep_only(kept: BorrowedFd<'_>) {
    let kept = kept.as_raw_fd().cast_unsigned();
    // SAFETY: the first call makes the table private, and the second runs only if it has done so.
    unsafe {
        let unshare = libc::CLOSE_RANGE_UNSHARE;
        if libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, unshare) == 0 && kept > 0 {
            libc::syscall(libc::SYS_close_range, 0, kept - 1, 0);
        }
    }
}
