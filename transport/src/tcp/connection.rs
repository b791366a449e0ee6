//! The borrower's end of a TCP data connection.
//!
//! Answers come in order and their sizes are known. So one system call sends a whole batch straight
//! from the queue's buffers, and one receives a whole batch straight into them.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use socket2::SockRef;
use swapmeet_protocol::{Pass, Route};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::{DONE, HEADER_BYTES, Header, HeaderBytes};
use crate::connection::Watchdog;
use crate::{Connection, DeferredDrop, Fault, Memory, Tag, Transfer};

/// The most pieces of memory in one system call. A request or an answer has two.
const MAX_PIECES: usize = 128;

/// So many requests never wait for more.
const LARGE_BATCH: usize = 12;

/// Time for TCP to send a lost packet again twice.
const MIN_DEADLINE: Duration = Duration::from_secs(1);

pub(crate) struct TcpConnection {
    socket: TcpStream,
    /// Unanswered requests, oldest first.
    work: VecDeque<Work>,
    /// How many of them have been sent whole, and how many bytes of the next.
    sent: usize,
    sent_bytes: usize,
    /// How much of the oldest one's answer has come.
    received_bytes: usize,
    is_waiting: bool,
    watchdog: Watchdog,
    cancel: Cancel,
}

/// Ends a TCP connection from another thread.
#[derive(Clone, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// Has the connection's next poll fail with [`Fault::Local`], which blames no donor.
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }
}

struct Work {
    header: Header,
    encoded: HeaderBytes,
    verdict: u8,
    /// A probe has none.
    transfer: Option<Transfer>,
}

impl TcpConnection {
    /// Connects, shows `pass`, and has a probe answered.
    pub(crate) async fn dial(route: Route, pass: Pass, memory: &Memory) -> io::Result<Self> {
        let greet = async {
            let mut stream = route.connect().await?;
            stream.write_all(&[&pass.to_bytes()[..], &Header::PROBE.encode()].concat()).await?;
            match stream.read_u8().await {
                Ok(DONE) => stream.into_std(),
                _ => Err(io::Error::other("the donor did not honour its ticket")),
            }
        };
        let mut watchdog = Watchdog::new(Instant::now(), MIN_DEADLINE);
        let socket = timeout(Watchdog::MAX_DEADLINE, greet).await??;
        watchdog.progress(Instant::now());
        // What is unsent when it closes is of no use, and its memory is.
        SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
        Ok(Self {
            socket,
            work: VecDeque::with_capacity(memory.tags + 1),
            sent: 0,
            sent_bytes: 0,
            received_bytes: 0,
            is_waiting: false,
            watchdog,
            cancel: Cancel::default(),
        })
    }

    pub(crate) fn canceller(&self) -> Cancel {
        self.cancel.clone()
    }

    /// A system call costs more than a page. So while three or more requests are unanswered, and
    /// this will soon be asked again, a small batch waits for others to join it.
    fn is_worth_sending(&self) -> bool {
        let least = (4 * self.sent.saturating_sub(2)).min(LARGE_BATCH);
        self.sent_bytes > 0 || self.work.len() - self.sent >= least
    }

    /// Returns whether there may be room for more.
    fn send(&mut self) -> Result<bool, Fault> {
        let unsent = self.work.range_mut(self.sent..).flat_map(Work::request);
        let mut pieces = Pieces::new(unsent, self.sent_bytes);
        // SAFETY: the pieces are headers in `work` and loans that it holds, and are only read.
        let bytes = pieces.pass(|message| unsafe {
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

    /// Returns whether more may have come.
    fn receive(&mut self, now: Instant, done: &mut dyn FnMut(Tag)) -> Result<bool, Fault> {
        // One byte more than is due shows a donor that has closed the connection, or babbles.
        let mut undue = 0;
        let due = self.work.range_mut(..self.sent).flat_map(Work::answer);
        let mut pieces = Pieces::new(due.chain([(&raw mut undue, 1)]), self.received_bytes);
        // SAFETY: the pieces are `undue`, verdicts in `work`, and the loans of its reads.
        let bytes =
            pieces.pass(|message| unsafe { libc::recvmsg(self.socket.as_raw_fd(), message, 0) })?;
        self.received_bytes += bytes;
        while self.received_bytes > 0 {
            let oldest = self.work.front().filter(|work| self.sent > 0 && work.verdict == DONE);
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
        if self.cancel.0.load(Relaxed) {
            return Err(Fault::Local(libc::ECANCELED.unsigned_abs()));
        }
        self.is_waiting &= !self.work.is_empty();
        if self.work.is_empty() && self.watchdog.wants_probe(now) {
            self.work.push_back(Work::new(Header::PROBE, None));
        }
        if self.is_waiting { self.watchdog.check(now) } else { Ok(()) }
    }

    /// The kernel touches a buffer only during a system call.
    fn halt(self: Box<Self>) -> DeferredDrop {
        None
    }
}

type Piece = (*mut u8, usize);

impl Work {
    fn new(header: Header, transfer: Option<Transfer>) -> Self {
        Self { header, encoded: header.encode(), verdict: DONE, transfer }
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
        [(&raw mut self.verdict, 1), pages]
    }

    fn answer_bytes(&self) -> usize {
        1 + self.header.answer_bytes()
    }

    fn pages(&self) -> *mut u8 {
        self.transfer.as_ref().map_or(ptr::null_mut(), |transfer| transfer.local.start())
    }
}

/// The memory for one system call.
struct Pieces {
    vectors: [libc::iovec; MAX_PIECES],
    count: usize,
    bytes: usize,
}

impl Pieces {
    /// As many of `pieces` as fit, less their first `done_bytes`.
    fn new(pieces: impl Iterator<Item = Piece>, mut done_bytes: usize) -> Self {
        let vectors = [libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 }; MAX_PIECES];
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

    /// Has `call` move the bytes, and returns how many it could for now.
    fn pass(&mut self, call: impl FnOnce(*mut libc::msghdr) -> isize) -> Result<usize, Fault> {
        // SAFETY: a message header is numbers and raw pointers.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (self.vectors.as_mut_ptr(), self.count);
        match usize::try_from(call(&raw mut message)) {
            Ok(0) => Err(Fault::HungUp),
            Ok(bytes) => Ok(bytes),
            Err(_) => match io::Error::last_os_error().raw_os_error().unwrap_or(0) {
                // The timer tries again where the kernel lacked memory.
                libc::EAGAIN | libc::EINTR | libc::ENOMEM | libc::ENOBUFS => Ok(0),
                libc::ECONNRESET | libc::EPIPE => Err(Fault::HungUp),
                libc::ETIMEDOUT | libc::EHOSTUNREACH | libc::ENETUNREACH => Err(Fault::Silent),
                other => Err(Fault::Local(other.unsigned_abs())),
            },
        }
    }
}
