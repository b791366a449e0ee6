//! Keeps other programs from writing to a file or device, as far as they heed locks.
//!
//! Linux has two kinds of lock, which do not see each other: `flock` on a whole file, and `fcntl`
//! on ranges of bytes. Programs use either, so both are taken. QEMU takes only read locks, on
//! single bytes: one for each permission that it has, and one for each that it denies to others.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsRawFd;

/// The bytes on which QEMU announces that it writes to a file, and that it changes the file's size.
const QEMU_WRITES: [i64; 2] = [101, 103];
/// How far the byte with which QEMU denies a permission is from the one that announces it.
const QEMU_DENIAL_OFFSET: i64 = 100;
/// All the bytes that QEMU gives a meaning to.
const QEMU_BYTES: Range<i64> = 100..300;

/// Locks `file` until it is closed. Only if it `is_read_only` can others lock it likewise. Fails
/// with [`ErrorKind::WouldBlock`] if another program's lock is in the way. A file system that has
/// no locks is no error, since nobody can have one there.
pub fn exclude_writers(file: &File, is_read_only: bool) -> io::Result<()> {
    // `flock` on a block device would keep udev from probing it.
    let is_refused = file.metadata()?.is_file()
        && matches!(
            if is_read_only { file.try_lock_shared() } else { file.try_lock() },
            Err(TryLockError::WouldBlock)
        );
    let denials = QEMU_WRITES.map(|it| it + QEMU_DENIAL_OFFSET).map(|it| it..it + 1);
    let mut ranges = [0..QEMU_BYTES.start, QEMU_BYTES.end..i64::MAX].into_iter().chain(denials);
    let is_free = !is_refused
        && ranges.all(|bytes| try_read_lock(file, bytes))
        && !QEMU_WRITES.into_iter().any(|byte| is_locked_by_another(file, byte))
        && (is_read_only || !is_locked_by_another(file, QEMU_WRITES[0] + QEMU_DENIAL_OFFSET));
    if is_free { Ok(()) } else { Err(ErrorKind::WouldBlock.into()) }
}

/// Returns false if another's lock is in the way.
fn try_read_lock(file: &File, bytes: Range<i64>) -> bool {
    !fcntl(file, libc::F_OFD_SETLK, libc::F_RDLCK, bytes).is_err_and(|error| {
        matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::PermissionDenied)
    })
}

fn is_locked_by_another(file: &File, byte: i64) -> bool {
    fcntl(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte..byte + 1)
        .is_ok_and(|it| it != libc::F_UNLCK)
}

/// Runs a `command` on a lock that belongs to the open file, and not to the process. Returns the
/// kind of lock that the kernel has written back.
fn fcntl(file: &File, command: i32, kind: i32, bytes: Range<i64>) -> io::Result<i32> {
    let mut lock = libc::flock {
        l_type: kind.try_into().map_err(io::Error::other)?,
        l_whence: 0,
        l_start: bytes.start,
        l_len: bytes.end - bytes.start,
        l_pid: 0,
    };
    // SAFETY: the commands for locks take a pointer to a `flock`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock.l_type.into()),
    }
}
