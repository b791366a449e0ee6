//! The borrower's end of a TCP data connection.
//!
//! Answers come in order and their sizes are known. So one system call sends a whole batch straight
//! from the queue's buffers, and one receives a whole batch straight into them.
//!
//! Each request passes through `work` from the back to the front:
//!
//! ```text
//! work[..sent]   sent in full, awaiting answers; `received_bytes` of the first answer have come
//! work[sent..]   not yet sent, except for `sent_bytes` of the first
//! ```
//!
//! A request leaves `work`, and releases its buffer, only when all of its answer has come.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use socket2::SockRef;
use swapmeet_protocol::{Pass, Route};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::{DONE, HEADER_BYTES, Header, HeaderBytes};
use crate::connection::Watchdog;
use crate::{Connection, DeferredDrop, Fault, Memory, Tag, Transfer};

/// The most iovecs in one system call. A request or an answer takes up to two.
const MAX_IOVECS: usize = 128;

/// A batch of this many requests is always sent at once, without waiting for more.
const LARGE_BATCH: usize = 12;

/// The shortest deadline for a transfer: enough for TCP to retransmit a lost packet twice.
const MIN_DEADLINE: Duration = Duration::from_secs(1);

pub(crate) struct TcpConnection {
    socket: TcpStream,
    /// Unanswered requests, oldest first.
    work: VecDeque<Work>,
    /// How many requests in `work` have been sent in full.
    sent: usize,
    /// How many bytes of the next request have been sent.
    sent_bytes: usize,
    /// How many bytes of the oldest request's answer have been received.
    received_bytes: usize,
    /// True while the watchdog's deadline runs: from a flush until no request is left.
    is_waiting: bool,
    watchdog: Watchdog,
}

/// One request, with the memory from which it is sent and into which its answer is received.
struct Work {
    header: Header,
    encoded: HeaderBytes,
    /// Receives the first byte of the answer, which is `DONE` on success.
    status: u8,
    /// The transfer that the request carries out. `None` for a probe.
    transfer: Option<Transfer>,
}

impl TcpConnection {
    /// Connects, sends the credentials in `pass`, and waits for the answer to a probe, which shows
    /// that the donor has admitted the connection.
    pub(crate) async fn dial(route: Route, pass: Pass, memory: &Memory) -> io::Result<Self> {
        let handshake = async {
            let mut stream = route.connect().await?;
            stream.write_all(&[&pass.to_bytes()[..], &Header::PROBE.encode()].concat()).await?;
            match stream.read_u8().await {
                Ok(DONE) => stream.into_std(),
                _ => Err(io::Error::other("the donor did not honour its ticket")),
            }
        };
        let mut watchdog = Watchdog::new(Instant::now(), MIN_DEADLINE);
        let socket = timeout(Watchdog::MAX_DEADLINE, handshake).await??;
        watchdog.progress(Instant::now());
        // Discard unsent data on close: nobody needs it any more, and it would hold kernel memory.
        SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
        Ok(Self {
            socket,
            work: VecDeque::with_capacity(memory.tags + 1),
            sent: 0,
            sent_bytes: 0,
            received_bytes: 0,
            is_waiting: false,
            watchdog,
        })
    }

    /// Whether to send the unsent requests now. A system call costs more than copying a page, so a
    /// small batch waits for more requests while three or more are unanswered. Their answers will
    /// soon cause another flush.
    fn is_worth_sending(&self) -> bool {
        let least = (4 * self.sent.saturating_sub(2)).min(LARGE_BATCH);
        self.sent_bytes > 0 || self.work.len() - self.sent >= least
    }

    /// Sends waiting requests with one system call. Returns true if the socket took all the bytes
    /// that were offered, and so may take more.
    fn send(&mut self) -> Result<bool, Fault> {
        let unsent = self.work.range_mut(self.sent..).flat_map(Work::request);
        let mut pieces = IoVecs::new(unsent, self.sent_bytes);
        // SAFETY: the iovecs point to headers in `work` and to loans that it holds, and are only
        // read.
        let bytes = pieces.transfer(|message| unsafe {
            libc::sendmsg(self.socket.as_raw_fd(), message, libc::MSG_NOSIGNAL)
        })?;
        self.sent_bytes += bytes;
        while let Some(work) = self.work.get(self.sent)
            && let Some(rest) = self.sent_bytes.checked_sub(work.request_bytes())
        {
            (self.sent, self.sent_bytes) = (self.sent + 1, rest);
        }
        Ok(bytes == pieces.bytes)
    }

    /// Receives the donor's answers with one system call, and reports finished transfers to `done`.
    /// Returns true if more bytes may be waiting.
    fn receive(&mut self, now: Instant, done: &mut dyn FnMut(Tag)) -> Result<bool, Fault> {
        // Ask for one byte more than is expected, to notice a donor that has closed the connection
        // or that sends bytes which answer no request.
        let mut extra = 0;
        let expected = self.work.range_mut(..self.sent).flat_map(Work::answer);
        let mut pieces = IoVecs::new(expected.chain([(&raw mut extra, 1)]), self.received_bytes);
        // SAFETY: the iovecs point to `extra`, to status bytes in `work`, and to the loans of its
        // reads. All outlive the call, and nothing else uses them during it.
        let bytes = pieces
            .transfer(|message| unsafe { libc::recvmsg(self.socket.as_raw_fd(), message, 0) })?;
        self.received_bytes += bytes;
        while self.received_bytes > 0 {
            let oldest = self.work.front().filter(|work| self.sent > 0 && work.status == DONE);
            let answer_bytes = oldest.ok_or(Fault::Refused)?.answer_bytes();
            let Some(rest) = self.received_bytes.checked_sub(answer_bytes) else { break };
            (self.sent, self.received_bytes) = (self.sent - 1, rest);
            self.watchdog.progress(now);
            if let Some(Work { transfer: Some(transfer), .. }) = self.work.pop_front() {
                drop(transfer.local);
                done(transfer.tag);
            }
        }
        Ok(bytes == pieces.bytes)
    }
}

impl Connection for TcpConnection {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn allocates_to_send(&self) -> bool {
        true
    }

    fn is_idle(&self) -> bool {
        self.work.is_empty()
    }

    fn start(&mut self, transfer: Transfer) {
        let Transfer { direction, remote, ref local, .. } = transfer;
        let header = Header { direction, remote, bytes: local.bytes() };
        self.work.push_back(Work::new(header, Some(transfer)));
    }

    fn flush(&mut self, now: Instant) -> Result<(), Fault> {
        if !self.work.is_empty() && !mem::replace(&mut self.is_waiting, true) {
            self.watchdog.begin(now);
        }
        if self.is_worth_sending() {
            while self.sent < self.work.len() && self.send()? {}
        }
        Ok(())
    }

    fn poll(&mut self, now: Instant, done: &mut dyn FnMut(Tag)) -> Result<(), Fault> {
        while self.receive(now, done)? {}
        self.is_waiting &= !self.work.is_empty();
        if self.work.is_empty() && self.watchdog.wants_probe(now) {
            self.work.push_back(Work::new(Header::PROBE, None));
        }
        if self.is_waiting { self.watchdog.check(now) } else { Ok(()) }
    }

    /// Releases the transfers' buffers at once, because the kernel touches a buffer only during a
    /// system call.
    fn halt(self: Box<Self>) -> DeferredDrop {
        None
    }
}

/// A range of memory to send or to receive into: its start and its length.
type Piece = (*mut u8, usize);

impl Work {
    fn new(header: Header, transfer: Option<Transfer>) -> Self {
        Self { header, encoded: header.encode(), status: DONE, transfer }
    }

    fn request(&mut self) -> [Piece; 2] {
        let pages = (self.pages(), self.header.request_bytes());
        [(self.encoded.as_mut_ptr(), HEADER_BYTES), pages]
    }

    fn request_bytes(&self) -> usize {
        HEADER_BYTES + self.header.request_bytes()
    }

    fn answer(&mut self) -> [Piece; 2] {
        let pages = (self.pages(), self.header.answer_bytes());
        [(&raw mut self.status, 1), pages]
    }

    fn answer_bytes(&self) -> usize {
        1 + self.header.answer_bytes()
    }

    fn pages(&self) -> *mut u8 {
        self.transfer.as_ref().map_or(ptr::null_mut(), |transfer| transfer.local.start())
    }
}

/// The iovecs for one `sendmsg` or `recvmsg`.
struct IoVecs {
    vectors: [libc::iovec; MAX_IOVECS],
    count: usize,
    bytes: usize,
}

impl IoVecs {
    /// Takes as many of `pieces` as fit, skipping the first `done_bytes`, which have already moved.
    fn new(pieces: impl Iterator<Item = Piece>, mut done_bytes: usize) -> Self {
        let vectors = [libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 }; MAX_IOVECS];
        let mut all = Self { vectors, count: 0, bytes: 0 };
        let left = pieces.filter_map(|(start, bytes)| {
            let done = bytes.min(done_bytes);
            done_bytes -= done;
            (done < bytes).then(|| (start.wrapping_add(done), bytes - done))
        });
        for (vector, (start, bytes)) in all.vectors.iter_mut().zip(left) {
            *vector = libc::iovec { iov_base: start.cast(), iov_len: bytes };
            all.count += 1;
            all.bytes += bytes;
        }
        all
    }

    /// Runs `call`, a `sendmsg` or `recvmsg`, on these iovecs. Returns the bytes moved, which is 0
    /// if the call should be retried later.
    fn transfer(&mut self, call: impl FnOnce(*mut libc::msghdr) -> isize) -> Result<usize, Fault> {
        // SAFETY: a `msghdr` is only numbers and raw pointers, so all zeros is a valid value.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (self.vectors.as_mut_ptr(), self.count);
        match usize::try_from(call(&raw mut message)) {
            Ok(0) => Err(Fault::HungUp),
            Ok(bytes) => Ok(bytes),
            Err(_) => match io::Error::last_os_error().raw_os_error().unwrap_or(0) {
                // If the kernel lacked memory, no readiness event follows, so the queue's timer
                // retries.
                libc::EAGAIN | libc::EINTR | libc::ENOMEM | libc::ENOBUFS => Ok(0),
                libc::ECONNRESET | libc::EPIPE => Err(Fault::HungUp),
                libc::ETIMEDOUT | libc::EHOSTUNREACH | libc::ENETUNREACH => Err(Fault::Silent),
                other => Err(Fault::Local(other.unsigned_abs())),
            },
        }
    }
}
