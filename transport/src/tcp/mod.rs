//! The TCP transport: the same guarantees as RDMA, with a thread on the donor to do the copying.
//!
//! After sending its credentials (a `Pass`), a borrower sends requests without waiting for answers.
//! A request is a [`Header`], followed for a write by its pages. The donor answers in order. An
//! answer is one status byte, followed for a read by its bytes. After any status but [`DONE`], the
//! donor closes the connection.

mod connection;
mod responder;

use std::mem;

pub(crate) use connection::TcpConnection;
pub(crate) use responder::Responder;
#[cfg(any(test, feature = "fuzz"))]
pub use responder::fuzz;
use swapmeet_protocol::RemoteAddr;
use swapmeet_protocol::limits::{MAX_TRANSFER_BYTES, MAX_UNALIGNED_READ_BYTES, PAGE_BYTES};

use crate::Direction;

const DONE: u8 = 0;
const REFUSED: u8 = 1;

const READ_PAGES: u16 = 0;
const WRITE_PAGES: u16 = 1;
const READ_BYTES: u16 = 2;

/// The header of a request. On the wire it is the address (8 bytes), the key (4), the length (2)
/// and the operation (2), all big-endian. A request of length 0 is a probe.
///
/// | Operation | Unit of the length | Address | Since version |
/// |---|---|---|---|
/// | [`READ_PAGES`], [`WRITE_PAGES`] | A page | Aligned to a page | 1 |
/// | [`READ_BYTES`] | A byte | Any | 3 |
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

    /// Encodes this header. Whole, aligned pages keep the form of version 1, which every donor
    /// understands.
    fn encode(self) -> HeaderBytes {
        let is_whole_pages = self.bytes.is_multiple_of(PAGE_BYTES)
            && self.remote.address.is_multiple_of(PAGE_BYTES as u64);
        let (operation, length) = match (self.direction, is_whole_pages) {
            (Direction::Read, true) => (READ_PAGES, self.bytes / PAGE_BYTES),
            (Direction::Write, true) => (WRITE_PAGES, self.bytes / PAGE_BYTES),
            (Direction::Read, false) if self.bytes <= MAX_UNALIGNED_READ_BYTES => {
                (READ_BYTES, self.bytes)
            }
            // A request that the header cannot express is sent as too long, so that the donor
            // refuses it.
            (_, false) => (READ_PAGES, usize::MAX),
        };
        let mut bytes = [0; HEADER_BYTES];
        bytes[..8].copy_from_slice(&self.remote.address.to_be_bytes());
        bytes[8..12].copy_from_slice(&self.remote.key.to_be_bytes());
        bytes[12..14].copy_from_slice(&u16::try_from(length).unwrap_or(u16::MAX).to_be_bytes());
        bytes[14..].copy_from_slice(&operation.to_be_bytes());
        bytes
    }

    /// Decodes a header. `None` unless its operation is known, its address is aligned as that
    /// operation requires, and its length is within the limit.
    fn decode(bytes: &HeaderBytes) -> Option<Self> {
        let (address, rest) = bytes.split_first_chunk()?;
        let (key, rest) = rest.split_first_chunk()?;
        let (length, operation) = rest.split_first_chunk()?;
        let remote =
            RemoteAddr { address: u64::from_be_bytes(*address), key: u32::from_be_bytes(*key) };
        let (direction, unit) = match u16::from_be_bytes(*operation.first_chunk()?) {
            READ_PAGES => (Direction::Read, PAGE_BYTES),
            WRITE_PAGES => (Direction::Write, PAGE_BYTES),
            READ_BYTES => (Direction::Read, 1),
            _ => return None,
        };
        let bytes = usize::from(u16::from_be_bytes(*length)) * unit;
        let is_valid = bytes <= MAX_TRANSFER_BYTES && remote.address.is_multiple_of(unit as u64);
        is_valid.then_some(Self { direction, remote, bytes })
    }

    /// The bytes of pages that follow the header in the request.
    fn request_bytes(self) -> usize {
        if self.direction == Direction::Write { self.bytes } else { 0 }
    }

    /// The bytes that follow the status byte in the answer.
    fn answer_bytes(self) -> usize {
        self.bytes - self.request_bytes()
    }
}
