//! The TCP transport: RDMA's contract, with a thread on the donor to do the copying.
//!
//! After its pass, a borrower sends requests without waiting. Each is a [`Header`], and for a write
//! its pages. The donor answers them in order, each with one byte, and for a read its pages. After
//! any byte but [`DONE`], it closes the connection.

mod connection;
mod responder;

use std::mem;

pub use connection::Cancel;
pub(crate) use connection::TcpConnection;
pub(crate) use responder::Responder;
#[cfg(any(test, feature = "fuzz"))]
pub use responder::fuzz;
use swapmeet_protocol::RemoteAddr;
use swapmeet_protocol::limits::{MAX_TRANSFER_BYTES, PAGE_BYTES};

use crate::Direction;

const DONE: u8 = 0;
const REFUSED: u8 = 1;

/// On the wire: the address (8 bytes), the key (4), the number of pages (2) and the direction (2).
/// All are big-endian. A request for no pages is a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Header {
    direction: Direction,
    remote: RemoteAddr,
    bytes: usize,
}

type HeaderBytes = [u8; 16];
const HEADER_BYTES: usize = mem::size_of::<HeaderBytes>();

impl Header {
    const PROBE: Self =
        Self { direction: Direction::Read, remote: RemoteAddr { address: 0, key: 0 }, bytes: 0 };

    fn encode(self) -> HeaderBytes {
        let whole_pages = self.bytes.is_multiple_of(PAGE_BYTES).then_some(self.bytes / PAGE_BYTES);
        // The donor refuses what cannot be said.
        let pages = whole_pages.and_then(|pages| pages.try_into().ok()).unwrap_or(u16::MAX);
        let mut bytes = [0; HEADER_BYTES];
        bytes[..8].copy_from_slice(&self.remote.address.to_be_bytes());
        bytes[8..12].copy_from_slice(&self.remote.key.to_be_bytes());
        bytes[12..14].copy_from_slice(&pages.to_be_bytes());
        bytes[15] = u8::from(self.direction == Direction::Write);
        bytes
    }

    /// `None` unless it is for whole pages, within the limit.
    fn decode(bytes: &HeaderBytes) -> Option<Self> {
        let (address, rest) = bytes.split_first_chunk()?;
        let (key, rest) = rest.split_first_chunk()?;
        let (pages, direction) = rest.split_first_chunk()?;
        let remote =
            RemoteAddr { address: u64::from_be_bytes(*address), key: u32::from_be_bytes(*key) };
        let bytes = usize::from(u16::from_be_bytes(*pages)) * PAGE_BYTES;
        let direction = match direction {
            [0, 0] => Direction::Read,
            [0, 1] => Direction::Write,
            _ => return None,
        };
        let is_sound =
            bytes <= MAX_TRANSFER_BYTES && remote.address.is_multiple_of(PAGE_BYTES as u64);
        is_sound.then_some(Self { direction, remote, bytes })
    }

    /// How much follows the header.
    fn request_bytes(self) -> usize {
        if self.direction == Direction::Write { self.bytes } else { 0 }
    }

    /// How much follows the answer's first byte.
    fn answer_bytes(self) -> usize {
        self.bytes - self.request_bytes()
    }
}
