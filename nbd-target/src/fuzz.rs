//! Feeds arbitrary bytes to the handshake and the request decoder, for tests and fuzz targets.

use std::io::{self, Read, Write};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use swapmeet_protocol::Name;
use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_queue::{BUFFER_BYTES, Command, IoError, Op, Tag, is_zeros};

use crate::Terms;
use crate::client::{Client, Tags};
use crate::handshake::{ExportInfo, negotiate};

/// The size of the fake export, which is named `db`. I/O to its last page fails as lost.
pub const SIZE_BYTES: usize = 2 << 20;

/// Returns whether a client that sends `bytes` gets as far as making requests.
pub fn handshake(bytes: &[u8]) -> bool {
    terms_after(bytes).is_some()
}

/// The terms of a client that sends `bytes`, if it gets as far as making requests.
pub(crate) fn terms_after(bytes: &[u8]) -> Option<Terms> {
    let (name, size_bytes) = (Name::lossy("db"), SIZE_BYTES as u64);
    let export = ExportInfo { name, size_bytes, zeroes_fast: true, is_read_only: false };
    let stream = tokio::io::join(bytes, tokio::io::sink());
    let outcome = pin!(negotiate(stream, &export, |_| Some(())));
    match outcome.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Ok(Some(((), terms)))) => Some(terms),
        _ => None,
    }
}

/// Sends `bytes` as a client's requests, and returns the replies. The fake socket moves at most
/// `burst` bytes at a time, and reports `WouldBlock` in between.
pub fn requests(bytes: &[u8], burst: usize) -> Vec<u8> {
    exchange(bytes, burst, false)
}

/// Like [`requests`], for a client that has asked for structured replies and block status.
pub fn structured_requests(bytes: &[u8], burst: usize) -> Vec<u8> {
    exchange(bytes, burst, true)
}

fn exchange(bytes: &[u8], burst: usize, is_structured: bool) -> Vec<u8> {
    let terms = Terms {
        size_bytes: SIZE_BYTES as u64,
        is_read_only: false,
        has_structured_replies: is_structured,
        has_block_status: is_structured,
    };
    let mut replies = Vec::new();
    let socket = ChokedSocket { input: bytes, output: &mut replies, burst, is_blocked: [false; 2] };
    let mut client = Client::new(socket, terms);
    let mut disk = Disk { bytes: vec![0; SIZE_BYTES], ..Disk::default() };
    while !client.has_ended() {
        client.wake(true, true);
        client.submit(&mut disk);
        client.reply(&mut disk);
    }
    replies
}

/// A fake socket on which every other read, and every other write, fails with `WouldBlock`.
struct ChokedSocket<'a> {
    input: &'a [u8],
    output: &'a mut Vec<u8>,
    burst: usize,
    is_blocked: [bool; 2],
}

impl ChokedSocket<'_> {
    fn allowance(&mut self, direction: usize, wanted: usize) -> io::Result<usize> {
        self.is_blocked[direction] ^= true;
        if self.is_blocked[direction] {
            Err(io::ErrorKind::WouldBlock.into())
        } else {
            Ok(wanted.min(self.burst))
        }
    }
}

impl Read for ChokedSocket<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.allowance(0, buffer.len())?;
        self.input.read(&mut buffer[..bytes])
    }
}

impl Write for ChokedSocket<'_> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        let bytes = self.allowance(1, buffer.len())?;
        self.output.write(&buffer[..bytes])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A fake queue over a byte array, which carries out each command as it is submitted.
#[derive(Default)]
struct Disk {
    bytes: Vec<u8>,
    results: std::collections::VecDeque<Result<Vec<u8>, IoError>>,
    collected: Vec<u8>,
}

impl Tags for Disk {
    fn passes_fence(&mut self, _: &Command, _: &mut bool) -> bool {
        true
    }

    fn has_free(&self) -> bool {
        true
    }

    fn submit(&mut self, Command { op, pages }: Command, fill: impl FnOnce(&mut [u8])) -> Tag {
        let mut buffer = vec![0xee; BUFFER_BYTES];
        fill(&mut buffer);
        let [first, last] =
            [pages.start, pages.end].map(|it| usize::try_from(it).unwrap_or(0) * PAGE_BYTES);
        let pages = self.bytes.get_mut(first..last);
        match (op, pages) {
            (Op::Flush, _) => {}
            (_, None) | (Op::WriteSectors { .. }, _) => {
                panic!("a command is out of bounds")
            }
            (Op::Read, Some(pages)) => buffer[..pages.len()].copy_from_slice(pages),
            (Op::Write, Some(pages)) => pages.copy_from_slice(&buffer[..pages.len()]),
            (Op::Zero | Op::ZeroInPlace, Some(pages)) => pages.fill(0),
            (Op::FindHoles, Some(pages)) => {
                let pages = buffer.iter_mut().zip(pages.chunks(PAGE_BYTES));
                pages.for_each(|(is_hole, page)| *is_hole = is_zeros(page).into());
            }
            (Op::Patch { start, end }, Some(page)) => {
                let place = usize::from(start)..usize::from(end);
                page[place.clone()].copy_from_slice(&buffer[PAGE_BYTES..][place]);
            }
        }
        let is_lost = op != Op::Flush && last == SIZE_BYTES;
        self.results.push_back(if is_lost { Err(IoError::Lost) } else { Ok(buffer) });
        0
    }

    fn collect(&mut self, _: Tag) -> Option<Result<&[u8], IoError>> {
        Some(self.results.pop_front()?.map(|buffer| {
            self.collected = buffer;
            &self.collected[..]
        }))
    }
}
