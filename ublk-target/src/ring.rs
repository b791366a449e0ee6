//! A queue thread's io_uring, which carries the ublk driver's commands and polls the volume's
//! queue.

use std::cell::RefCell;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;
use std::{io, mem};

use io_uring::types::{Fd, Fixed, SubmitArgs, Timespec};
use io_uring::{IoUring, cqueue, opcode, squeue};
use libublk::io::{UblkDev, UblkQueue};
use libublk::{UblkUringData, sys, with_task_io_ring_mut};
use swapmeet_queue::{DEPTH, Tag};

/// The `user_data` of the poll on the volume's queue. A driver command's `user_data` is its tag.
const POLL_USER_DATA: u64 = UblkUringData::Target as u64;

/// One ublk queue and its io_uring. libublk keeps the io_uring in a thread-local, so a thread can
/// have only one `Ring`.
pub(crate) struct Ring<'a>(UblkQueue<'a>);

/// A completion from the io_uring.
pub(crate) enum Event {
    /// The driver has a request for this tag.
    Request(Tag, sys::ublksrv_io_desc),
    /// The driver will send no more requests on one tag: `Ok` if the device is stopping.
    Retired(io::Result<()>),
    /// The descriptor given to [`Ring::watch`] is readable. If `is_watched` is false, the kernel
    /// has ended the poll, and `watch` must be called again.
    Readable { is_watched: bool },
}

impl<'a> Ring<'a> {
    pub(crate) fn new(device: &'a UblkDev, number: u16) -> Result<Self, libublk::UblkError> {
        // Each tag, and the poll, has one submission at a time, and the ring has room for twice the
        // tags. So neither the submission queue nor the completion queue can fill.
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
    /// `buffer` must stay valid, and be left to the kernel, until the tag's next [`Event`].
    pub(crate) unsafe fn fetch(&self, tag: Tag, buffer: *const u8) {
        self.command(sys::UBLK_U_IO_FETCH_REQ, tag, buffer, -1);
    }

    /// Completes a tag's request with a byte count or a negative errno, and asks for its next
    /// request. The driver takes a read's data from `buffer`, which need not be the tag's last one.
    ///
    /// # Safety
    /// `buffer` must stay valid, and be left to the kernel, until the tag's next [`Event`].
    pub(crate) unsafe fn commit(&self, tag: Tag, buffer: *const u8, result: i32) {
        self.command(sys::UBLK_U_IO_COMMIT_AND_FETCH_REQ, tag, buffer, result);
    }

    /// Starts a multishot poll of `fd`, which yields [`Event::Readable`].
    pub(crate) fn watch(&self, fd: BorrowedFd<'_>) {
        let poll = opcode::PollAdd::new(Fd(fd.as_raw_fd()), libc::POLLIN as u32).multi(true);
        push(&poll.build().user_data(POLL_USER_DATA));
    }

    /// Submits the io_uring's queued entries to the kernel, and waits up to `timeout` for an event.
    pub(crate) fn wait(&self, timeout: Duration) -> io::Result<()> {
        let timeout = Timespec::from(timeout);
        let arguments = SubmitArgs::new().timespec(&timeout);
        match with_task_io_ring_mut(|ring| ring.submitter().submit_with_args(1, &arguments)) {
            Err(error) => match error.raw_os_error() {
                // None of these errors is fatal. Entries that the kernel did not take, for lack of
                // memory, stay queued for the next call.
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
    // SAFETY: the only memory that an entry points to is a tag's buffer, which the caller of
    // `Ring::fetch` or `Ring::commit` keeps valid.
    let pushed = with_task_io_ring_mut(|ring| unsafe { ring.submission().push(entry) });
    pushed.expect("the ring has room for every tag");
}
