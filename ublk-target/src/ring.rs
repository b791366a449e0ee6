//! A queue thread's io_uring: the ublk driver's commands, and the wait for the volume's queue.

use std::cell::RefCell;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;
use std::{io, mem};

use io_uring::types::{Fd, Fixed, SubmitArgs, Timespec};
use io_uring::{IoUring, cqueue, opcode, squeue};
use libublk::io::{UblkDev, UblkQueue};
use libublk::{UblkUringData, sys, with_task_io_ring_mut};
use swapmeet_queue::{DEPTH, Tag};

/// The driver's commands go by their tags, and the wait by this.
const WATCH: u64 = UblkUringData::Target as u64;

/// libublk keeps the ring itself in a thread-local, so a thread has at most one of these.
pub(crate) struct Ring<'a>(UblkQueue<'a>);

pub(crate) enum Event {
    /// The driver has a request for this tag.
    Request(Tag, sys::ublksrv_io_desc),
    /// The driver will send no more on one tag, because the device is stopping or by an error.
    Retired(io::Result<()>),
    /// The watched descriptor is readable. Unless `is_watched`, it must be watched anew.
    Readable { is_watched: bool },
}

impl<'a> Ring<'a> {
    pub(crate) fn new(device: &'a UblkDev, number: u16) -> Result<Self, libublk::UblkError> {
        // Each tag has one entry at a time, so neither half of the ring can fill.
        let ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .build(2 * u32::from(DEPTH))?;
        libublk::ublk_init_task_ring(|cell| {
            cell.set(RefCell::new(ring)).map_err(|_| libublk::UblkError::InvalidVal)
        })?;
        UblkQueue::new(number, device).map(Self)
    }

    /// Asks for a tag's first request.
    ///
    /// # Safety
    /// The kernel may use `buffer` until the tag's next [`Event`].
    pub(crate) unsafe fn fetch(&self, tag: Tag, buffer: *const u8) {
        self.command(sys::UBLK_U_IO_FETCH_REQ, tag, buffer, -1);
    }

    /// Ends a tag's request with a count of bytes or a negative error, and asks for its next.
    ///
    /// # Safety
    /// As for [`Self::fetch`].
    pub(crate) unsafe fn commit(&self, tag: Tag, buffer: *const u8, result: i32) {
        self.command(sys::UBLK_U_IO_COMMIT_AND_FETCH_REQ, tag, buffer, result);
    }

    pub(crate) fn watch(&self, fd: BorrowedFd<'_>) {
        let poll = opcode::PollAdd::new(Fd(fd.as_raw_fd()), libc::POLLIN as u32).multi(true);
        push(&poll.build().user_data(WATCH));
    }

    /// Submits what is queued, and waits up to `timeout` for an event.
    pub(crate) fn wait(&self, timeout: Duration) -> io::Result<()> {
        let timeout = Timespec::from(timeout);
        let arguments = SubmitArgs::new().timespec(&timeout);
        match with_task_io_ring_mut(|ring| ring.submitter().submit_with_args(1, &arguments)) {
            Err(error) => match error.raw_os_error() {
                // What a kernel short of memory did not take stays queued for the next call.
                Some(libc::ETIME | libc::EINTR | libc::EAGAIN | libc::ENOMEM | libc::EBUSY) => {
                    Ok(())
                }
                _ => Err(error),
            },
            Ok(_) => Ok(()),
        }
    }

    pub(crate) fn next_event(&self) -> Option<Event> {
        let entry = with_task_io_ring_mut(|ring| ring.completion().next())?;
        Some(match (Tag::try_from(entry.user_data()), entry.result()) {
            (Err(_), _) => Event::Readable { is_watched: cqueue::more(entry.flags()) },
            (Ok(tag), 0) => Event::Request(tag, *self.0.get_iod(tag)),
            (Ok(_), sys::UBLK_IO_RES_ABORT) => Event::Retired(Ok(())),
            (Ok(_), errno) => Event::Retired(Err(io::Error::from_raw_os_error(-errno))),
        })
    }

    fn command(&self, op: u32, tag: Tag, buffer: *const u8, result: i32) {
        let addr = buffer.expose_provenance() as u64;
        let command = sys::ublksrv_io_cmd { q_id: self.0.get_qid(), tag, result, addr };
        // SAFETY: the command is 16 bytes of numbers, with no padding.
        let bytes = unsafe { mem::transmute::<sys::ublksrv_io_cmd, [u8; 16]>(command) };
        push(&opcode::UringCmd16::new(Fixed(0), op).cmd(bytes).build().user_data(tag.into()));
    }
}

fn push(entry: &squeue::Entry) {
    // SAFETY: the only memory that an entry names is a buffer, which the caller has vouched for.
    let pushed = with_task_io_ring_mut(|ring| unsafe { ring.submission().push(entry) });
    pushed.expect("the ring has room for every tag");
}
