//! The donor's end of a TCP data connection: a thread that carries out its requests.
//!
//! A write is applied only once all of it has arrived, so a broken connection leaves no page half
//! written.

use std::io::{self, Read, Write};
use std::mem;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use swapmeet_host::{AdaptivePoll, harden};
use swapmeet_protocol::limits::{MAX_TRANSFER_BYTES, PAGE_BYTES};

use super::{DONE, HEADER_BYTES, Header, REFUSED};
use crate::Direction;
use crate::slabs::Slabs;

/// The size of the receive buffer and of the send buffer: enough for the largest request or answer,
/// or for a full queue of single pages.
const BUFFER_BYTES: usize = MAX_TRANSFER_BYTES + PAGE_BYTES;

/// The donor's thread that serves one TCP data connection. Dropping this shuts the socket down,
/// which ends the thread, and waits for that end. That fences the connection: no write that the
/// borrower sent on it can land in a slab afterwards.
pub(crate) struct Responder {
    stream: Arc<TcpStream>,
    thread: Option<JoinHandle<()>>,
}

/// What the next read from the socket is for, which decides how it waits.
#[derive(Clone, Copy)]
enum Expected {
    /// One request, whose answer the borrower will be waiting for. That is worth busy polling.
    Request,
    /// Another batch. A borrower that sends batches loses little if this thread sleeps.
    Batch,
    /// The rest of a long write, which fills the buffer. One system call takes all of its packets.
    RestOfWrite,
}

/// Answers that are yet to be sent.
struct SendBuffer<W> {
    writer: W,
    bytes: Box<[u8]>,
    filled: usize,
}

impl Responder {
    pub(crate) fn start(stream: TcpStream, slabs: Arc<Slabs>) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        let stream = Arc::new(stream);
        let (thread_stream, mut adaptive_poll) =
            (stream.clone(), (!harden::is_real_time()).then(AdaptivePoll::default));
        let thread = harden::spawn("tcp", move || {
            let receive = |buffer: &mut [u8], expected| match (expected, &mut adaptive_poll) {
                (Expected::RestOfWrite, _) => {
                    Ok(recv(&thread_stream, buffer, RecvFlags::WAITALL)?.0)
                }
                (Expected::Request, Some(it)) => poll_then_read(&thread_stream, it, buffer),
                _ => (&*thread_stream).read(buffer),
            };
            let _ = serve(receive, &*thread_stream, &slabs);
            let _ = thread_stream.shutdown(Shutdown::Both);
        })?;
        Ok(Self { stream, thread: Some(thread) })
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        // The shutdown wakes the thread, which blocks only on this socket, so the join cannot hang.
        let _ = self.stream.shutdown(Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Reads from `stream`, busy-polling for as long as `adaptive_poll` allows before it blocks.
fn poll_then_read(
    stream: &TcpStream,
    adaptive_poll: &mut AdaptivePoll,
    buffer: &mut [u8],
) -> io::Result<usize> {
    loop {
        let is_polling = adaptive_poll.poll_again(false, Instant::now());
        let flags = if is_polling { RecvFlags::DONTWAIT } else { RecvFlags::empty() };
        match recv(stream, &mut *buffer, flags) {
            Err(Errno::AGAIN) => {}
            received => {
                adaptive_poll.poll_again(true, Instant::now());
                return Ok(received?.0);
            }
        }
    }
}

/// Serves requests until the borrower closes the connection or sends an invalid one.
fn serve(
    mut receive: impl FnMut(&mut [u8], Expected) -> io::Result<usize>,
    writer: impl Write,
    slabs: &Slabs,
) -> io::Result<()> {
    let (mut received, mut filled) = (vec![0; BUFFER_BYTES], 0);
    let (mut batch, mut missing_bytes) = (0, 0);
    let mut send_buffer = SendBuffer { writer, bytes: vec![0; BUFFER_BYTES].into(), filled: 0 };
    loop {
        let (end, expected) = match (mem::take(&mut missing_bytes), mem::take(&mut batch)) {
            (bytes, _) if bytes > PAGE_BYTES => (filled + bytes, Expected::RestOfWrite),
            (_, 2..) => (BUFFER_BYTES, Expected::Batch),
            _ => (BUFFER_BYTES, Expected::Request),
        };
        match receive(&mut received[filled..end], expected) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            bytes => filled += bytes?,
        }
        let mut rest = &received[..filled];
        while let Some(encoded) = rest.first_chunk() {
            let Some(header) = Header::decode(encoded) else { return send_buffer.refuse() };
            let Some(pages) = rest[HEADER_BYTES..].get(..header.request_bytes()) else {
                missing_bytes = HEADER_BYTES + header.request_bytes() - rest.len();
                break;
            };
            let answer = send_buffer.room(1 + header.answer_bytes())?;
            if execute(header, pages, answer, slabs).is_none() {
                return send_buffer.refuse();
            }
            send_buffer.filled += 1 + header.answer_bytes();
            rest = &rest[HEADER_BYTES + pages.len()..];
            batch += 1;
        }
        let used = filled - rest.len();
        send_buffer.flush()?;
        if used > 0 {
            received.copy_within(used..filled, 0);
            filled -= used;
        }
    }
}

fn execute(header: Header, pages: &[u8], answer: &mut [u8], slabs: &Slabs) -> Option<()> {
    answer[0] = DONE;
    match header.direction {
        _ if header.bytes == 0 => Some(()),
        Direction::Read => slabs.read(header.remote, &mut answer[1..]),
        Direction::Write => slabs.write(header.remote, pages),
    }
}

impl<W: Write> SendBuffer<W> {
    /// Returns `bytes` of space for the next answer, first sending the earlier answers if need be.
    fn room(&mut self, bytes: usize) -> io::Result<&mut [u8]> {
        if self.filled + bytes > self.bytes.len() {
            self.flush()?;
        }
        Ok(&mut self.bytes[self.filled..][..bytes])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.write_all(&self.bytes[..mem::take(&mut self.filled)])
    }

    fn refuse(&mut self) -> io::Result<()> {
        self.flush()?;
        self.writer.write_all(&[REFUSED])
    }
}

/// Serves `requests` from a slab of two pages, and returns the answers and the slab.
#[cfg(any(test, feature = "fuzz"))]
pub fn fuzz(mut requests: impl Read) -> (Vec<u8>, Vec<u8>) {
    let slabs = Slabs::of_one(2 * PAGE_BYTES).expect("there are two pages of memory");
    let (mut answers, mut pages) = (Vec::new(), vec![0; 2 * PAGE_BYTES]);
    serve(|buffer, _| requests.read(buffer), &mut answers, &slabs).expect("memory does not fail");
    slabs.read(Default::default(), &mut pages).expect("the slab is there");
    (answers, pages)
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use swapmeet_protocol::RemoteAddr;

    use super::*;

    fn request(direction: Direction, page: u64, pages: &[u8]) -> Vec<u8> {
        let remote = RemoteAddr { address: page * PAGE_BYTES as u64, key: 0 };
        let header = Header { direction, remote, bytes: pages.len() };
        [&header.encode()[..], &pages[..header.request_bytes()]].concat()
    }

    #[test]
    fn version_1_of_a_header_is_laid_out_as_documented() {
        let remote = RemoteAddr { address: 0x0102_0304_0506_7000, key: 0x090a_0b0c };
        let header = Header { direction: Direction::Write, remote, bytes: 3 * PAGE_BYTES };
        assert_eq!(header.encode(), [1, 2, 3, 4, 5, 6, 0x70, 0, 9, 10, 11, 12, 0, 3, 0, 1]);
        assert_eq!(Header::decode(&header.encode()), Some(header));
    }

    #[test]
    fn only_a_read_may_be_unaligned_and_its_header_counts_bytes() {
        let remote = RemoteAddr { address: 0x0102_0304_0506_0708, key: 0x090a_0b0c };
        let header = Header { direction: Direction::Read, remote, bytes: 0x1018 };
        assert_eq!(header.encode(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 0x10, 0x18, 0, 2]);
        assert_eq!(Header::decode(&header.encode()), Some(header));
        let aligned = Header { remote: RemoteAddr::default(), bytes: PAGE_BYTES, ..header };
        assert_eq!(aligned.encode()[12..], [0, 1, 0, 0]);
        for impossible in [
            Header { bytes: 0x1_0000, ..header },
            Header { direction: Direction::Write, bytes: PAGE_BYTES, ..header },
            Header { direction: Direction::Write, bytes: 8, ..aligned },
        ] {
            assert_eq!(Header::decode(&impossible.encode()), None);
        }
    }

    #[test]
    fn requests_may_be_split_anywhere_and_one_that_is_cut_off_changes_nothing() {
        let (ones, twos) = ([1; PAGE_BYTES], [2; 2 * PAGE_BYTES]);
        let whole = [request(Direction::Write, 1, &ones), request(Direction::Read, 1, &ones)];
        let (last, mut rng) = (request(Direction::Write, 0, &twos), Rng::with_seed(1));
        for _ in 0..100 {
            let bytes = [&whole.concat(), &last[..rng.usize(..last.len())]].concat();
            let (first, second) = bytes.split_at(rng.usize(..bytes.len()));
            let (answers, slab) = fuzz(first.chain(second));
            assert_eq!(answers, [&[DONE, DONE][..], &ones].concat());
            assert_eq!(slab, [[0; PAGE_BYTES], ones].concat());
        }
    }

    #[test]
    fn a_garbled_write_stores_whole_pages_or_is_refused() {
        let (mut rng, mut refusals) = (Rng::with_seed(2), 0);
        for _ in 0..1000 {
            let mut bytes = request(Direction::Write, 0, &[0xff; 2 * PAGE_BYTES]);
            bytes[rng.usize(..HEADER_BYTES)] = rng.u8(..) >> rng.u8(..8);
            let (answers, slab) = fuzz(&bytes[..]);
            assert!(slab.chunks(PAGE_BYTES).all(|page| page.iter().all(|&byte| byte == page[0])));
            if answers == [REFUSED] {
                assert!(slab.iter().all(|&byte| byte == 0));
                refusals += 1;
            }
        }
        assert!(refusals > 500);
    }
}
