//! A queue thread: passes the kernel's requests to the volume's queue, and its results back.
//!
//! Each tag has one buffer, and is in one of these states:
//!
//! ```text
//! ──fetch──▶ with the driver ──Event::Request──▶ with the queue ──commit──▶ with the driver
//!                   └──Event::Retired──▶ retired
//! ```
//!
//! Only the side that has a tag may touch its buffer. The thread ends when every tag is retired.
//! Nothing in its loop allocates, since the kernel may be waiting for it in order to free memory.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use libublk::io::UblkDev;
use libublk::sys;
use rustix::io::Errno;
use swapmeet_host::allocations;
use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_queue::{Command, DEPTH, IoError, Op, Queue, Tag};

use crate::ring::{Event, Ring};
use crate::{UblkError, failed_to};

/// The size of a sector, the unit in which the block layer counts whatever the device's block size.
pub(crate) const SECTOR_BYTES: u32 = 512;

/// The state of one queue thread.
pub(crate) struct Server<'a> {
    ring: Ring<'a>,
    queue: Queue,
    slots: [Slot; DEPTH as usize],
    /// How many tags the driver has not yet retired, and so may still send requests on.
    live_tags: Tag,
}

/// What is needed to complete a tag's current request.
#[derive(Clone, Copy, Default)]
struct Slot {
    /// The result to give the kernel if the request succeeds: its length in bytes.
    success: i32,
    /// For a read that starts within a page, its offset in that page. The queue reads whole pages,
    /// so the data must be moved down by this much, to where the kernel expects it.
    skip: usize,
}

impl<'a> Server<'a> {
    /// Asks the driver for a request on every tag.
    pub(crate) fn new(device: &'a UblkDev, number: u16, queue: Queue) -> Result<Self, UblkError> {
        let ring = Ring::new(device, number).map_err(failed_to("set up a ublk queue"))?;
        for tag in 0..DEPTH {
            // SAFETY: the queue leaves a buffer alone until a command is submitted on its tag. The
            // driver copies only while this thread is in `Ring::wait`, and only the `Server`, which
            // owns the queue and so its buffers, calls that.
            unsafe { ring.fetch(tag, queue.buffer_address(tag)) };
        }
        ring.watch(queue.as_fd());
        device.notify_buffer_registration_complete(false);
        Ok(Self { ring, queue, slots: [Slot::default(); _], live_tags: DEPTH })
    }

    /// Serves requests until the device stops.
    pub(crate) fn run(&mut self) -> Result<(), UblkError> {
        allocations::watch(|| self.serve())
            .map_err(|error| UblkError::Driver("serve a ublk queue", error))
    }

    fn serve(&mut self) -> io::Result<()> {
        let mut sleep = Duration::ZERO;
        while self.live_tags > 0 {
            self.queue.relax();
            self.ring.wait(sleep)?;
            let is_readable = self.take_events()?;
            let (mut ended, mut count) = ([(0, Ok(())); DEPTH as usize], 0);
            sleep = self.queue.turn(is_readable, |tag, result| {
                ended[count] = (tag, result);
                count += 1;
            });
            ended[..count].iter().for_each(|&(tag, result)| self.commit(tag, result));
        }
        Ok(())
    }

    fn commit(&mut self, tag: Tag, result: Result<(), IoError>) {
        let Slot { success, skip } = self.slots[usize::from(tag)];
        if result.is_ok() && skip > 0 {
            self.queue.buffer(tag).copy_within(skip..skip + success.unsigned_abs() as usize, 0);
        }
        let result = result.map_or_else(|error| -errno(error).raw_os_error(), |()| success);
        // SAFETY: the command has ended, so the queue has finished with the tag's present buffer.
        unsafe { self.ring.commit(tag, self.queue.buffer_address(tag), result) };
    }

    /// Handles all of the ring's completions. Returns true if the queue's descriptor is readable.
    fn take_events(&mut self) -> io::Result<bool> {
        let mut is_readable = false;
        while let Some(event) = self.ring.next_event() {
            match event {
                Event::Request(tag, request) => self.accept(tag, &request),
                Event::Retired(reason) => {
                    reason?;
                    self.live_tags -= 1;
                }
                Event::Readable { is_watched } => {
                    is_readable = true;
                    if !is_watched {
                        self.ring.watch(self.queue.as_fd());
                    }
                }
            }
        }
        Ok(is_readable)
    }

    fn accept(&mut self, tag: Tag, request: &sys::ublksrv_io_desc) {
        if request.op_flags & sys::UBLK_IO_F_SWAP != 0 {
            self.queue.note_swap_out();
        }
        let slot = &mut self.slots[usize::from(tag)];
        match command(request) {
            Ok((command, skip)) => {
                slot.skip = if command.op == Op::Read { skip.into() } else { 0 };
                slot.success = request.nr_sectors.wrapping_mul(SECTOR_BYTES).cast_signed();
                self.queue.submit(tag, command);
            }
            // SAFETY: no command was submitted on this tag, so the queue is not using its buffer.
            Err(errno) => unsafe { self.ring.commit(tag, self.queue.buffer_address(tag), -errno) },
        }
    }
}

/// Maps a command's error to the nearest errno that the block layer passes on. The block layer has
/// none for a device that is read-only or shut down. `ENOMEM`, `EAGAIN` and `EBUSY` from a cache's
/// origin (its backing file or device) become `EIO`, because they would tell the kernel to retry.
fn errno(error: IoError) -> Errno {
    match error {
        IoError::OutOfRange => Errno::INVAL,
        IoError::TimedOut => Errno::TIMEDOUT,
        IoError::NoSpace | IoError::Origin(Errno::NOSPC | Errno::DQUOT | Errno::FBIG) => {
            Errno::NOSPC
        }
        IoError::Origin(
            errno @ (Errno::TIMEDOUT
            | Errno::NOLINK
            | Errno::REMOTEIO
            | Errno::BADE
            | Errno::NODATA
            | Errno::ILSEQ
            | Errno::NODEV),
        ) => errno,
        IoError::Lost | IoError::Corrupt | IoError::Abandoned | IoError::Origin(_) => Errno::IO,
    }
}

/// Translates a kernel request into a command, and the request's byte offset within its first page.
/// Returns an errno for an unsupported request.
fn command(request: &sys::ublksrv_io_desc) -> Result<(Command, u16), i32> {
    const PAGE: u64 = PAGE_BYTES as u64;
    let start = request.start_sector.wrapping_mul(SECTOR_BYTES.into());
    let (skip, bytes) = ((start % PAGE) as u16, request.nr_sectors.wrapping_mul(SECTOR_BYTES));
    let is_page_aligned = skip == 0 && u64::from(bytes) % PAGE == 0;
    let op = match request.op_flags & 0xff {
        sys::UBLK_IO_OP_READ => Op::Read,
        sys::UBLK_IO_OP_WRITE if is_page_aligned => Op::Write,
        sys::UBLK_IO_OP_WRITE => Op::WriteSectors { skip, bytes },
        sys::UBLK_IO_OP_DISCARD | sys::UBLK_IO_OP_WRITE_ZEROES if is_page_aligned => Op::Zero,
        sys::UBLK_IO_OP_FLUSH => return Ok((Command { op: Op::Flush, pages: 0..0 }, 0)),
        _ => return Err(libc::EOPNOTSUPP),
    };
    Ok((Command { op, pages: start / PAGE..(start + u64::from(bytes)).div_ceil(PAGE) }, skip))
}
