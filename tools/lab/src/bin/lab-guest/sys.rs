//! The system calls that no safe crate offers: Linux's native asynchronous I/O, and `getrusage`.

#![expect(unsafe_code, reason = "this is the program's one module of raw system calls")]

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::{io, mem, ptr};

use libc::{c_long, c_ulong};
use memmap2::MmapMut;

/// What a request does. The values are the kernel's `IOCB_CMD_PREAD` and `IOCB_CMD_PWRITE`.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Read = 0,
    Write = 1,
}

/// A queue of asynchronous requests between a device and a buffer. The queue owns the buffer and
/// never lends it, so the kernel may use the buffer at any time.
pub(crate) struct Aio {
    context: c_ulong,
    device: File,
    buffer: MmapMut,
}

/// The kernel's `struct io_event`.
#[derive(Default)]
#[repr(C)]
struct Event {
    tag: u64,
    request: u64,
    result: i64,
    second_result: i64,
}

impl Aio {
    pub(crate) fn new(device: File, buffer: MmapMut, depth: u8) -> io::Result<Self> {
        let mut context: c_ulong = 0;
        // SAFETY: the kernel writes one context id to `context`.
        check(unsafe { libc::syscall(libc::SYS_io_setup, c_long::from(depth), &raw mut context) })?;
        Ok(Self { context, device, buffer })
    }

    /// Starts a transfer between `bytes` of the buffer and the device at `offset`.
    pub(crate) fn submit(
        &mut self,
        tag: u64,
        direction: Direction,
        bytes: Range<usize>,
        offset: u64,
    ) -> io::Result<()> {
        assert!(bytes.start <= bytes.end && bytes.end <= self.buffer.len());
        // SAFETY: an `iocb` has only integers, for which zero is valid.
        let mut request: libc::iocb = unsafe { mem::zeroed() };
        request.aio_data = tag;
        request.aio_lio_opcode = direction as u16;
        request.aio_fildes = self.device.as_raw_fd().cast_unsigned();
        request.aio_buf = (self.buffer.as_mut_ptr().expose_provenance() + bytes.start) as u64;
        request.aio_nbytes = bytes.len() as u64;
        request.aio_offset = offset.cast_signed();
        let list = [&raw mut request];
        // SAFETY: the kernel copies the request during the call. The request's bytes are within the
        // buffer, which outlives the request because `drop` waits for every request.
        check(unsafe { libc::syscall(libc::SYS_io_submit, self.context, ONE, list.as_ptr()) })
    }

    /// Waits for one request to end. Returns its tag, and how many bytes it has transferred.
    pub(crate) fn complete(&mut self) -> io::Result<(u64, u64)> {
        let (mut event, no_timeout) = (Event::default(), ptr::null::<libc::timespec>());
        let events = &raw mut event;
        // SAFETY: the kernel writes at most one event to `event`.
        check(unsafe {
            libc::syscall(libc::SYS_io_getevents, self.context, ONE, ONE, events, no_timeout)
        })?;
        let error = |_| io::Error::from_raw_os_error((-event.result).try_into().unwrap_or(0));
        Ok((event.tag, event.result.try_into().map_err(error)?))
    }
}

impl Drop for Aio {
    fn drop(&mut self) {
        // SAFETY: the context is this queue's own. The call waits for the requests in flight.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.context) };
    }
}

/// A count of one, in the width that `syscall` reads its arguments in.
const ONE: c_long = 1;

/// How many page faults of this thread have had to read a device.
pub(crate) fn major_faults() -> io::Result<u64> {
    // SAFETY: an `rusage` has only integers, for which zero is valid.
    let mut usage: libc::rusage = unsafe { mem::zeroed() };
    // SAFETY: the kernel writes one `rusage` to `usage`.
    check(unsafe { libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage) }.into())?;
    Ok(usage.ru_majflt.cast_unsigned())
}

fn check(result: c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
