//! The TCP transport: the same guarantees as RDMA, with a thread on the donor to do the copying.
//!
//! After sending its credentials (a `Pass`), a borrower sends requests without waiting for answers.
//! A request is a [`Header`], followed for a write by its pages. The donor answers in order. An
//! answer is one status byte, followed for a read by its pages. After any status but [`DONE`], the
//! donor closes the connection.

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

/// The header of a request. On the wire it is the address (8 bytes), the key (4), the number of
/// pages (2) and the direction (2), all big-endian. A request for no pages is a probe.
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
        // A length that the header cannot express is sent as `u16::MAX`, which the donor refuses.
        let pages = whole_pages.and_then(|pages| pages.try_into().ok()).unwrap_or(u16::MAX);
        let mut bytes = [0; HEADER_BYTES];
        bytes[..8].copy_from_slice(&self.remote.address.to_be_bytes());
        bytes[8..12].copy_from_slice(&self.remote.key.to_be_bytes());
        bytes[12..14].copy_from_slice(&pages.to_be_bytes());
        bytes[15] = u8::from(self.direction == Direction::Write);
        bytes
    }

    /// Decodes a header. `None` unless its direction is known, its address is aligned to a page,
    /// and its length is within the limit.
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
        let is_valid =
            bytes <= MAX_TRANSFER_BYTES && remote.address.is_multiple_of(PAGE_BYTES as u64);
        is_valid.then_some(Self { direction, remote, bytes })
    }

    /// The bytes of pages that follow the header in the request.
    fn request_bytes(self) -> usize {
        if self.direction == Direction::Write { self.bytes } else { 0 }
    }

    /// The bytes of pages that follow the status byte in the answer.
    fn answer_bytes(self) -> usize {
        self.bytes - self.request_bytes()
    }
}
