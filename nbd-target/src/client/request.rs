//! An NBD request, and how it is cut into commands of whole pages that fit a buffer.

use std::ops::Range;

use rustix::io::Errno;
use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_queue::{BUFFER_BYTES, Command, IoError, Op};

use crate::MAX_REQUEST_BYTES;

pub(super) type Header = [u8; 28];
pub(super) type Cookie = [u8; 8];

const MAGIC: u32 = 0x2560_9513;
const PAGE: u64 = PAGE_BYTES as u64;
/// Zeroing is done in one go, so this bounds how long it holds up the queue.
const MAX_ZERO_BYTES: u64 = 32 << 20;

const CMD_READ: u16 = 0;
const CMD_WRITE: u16 = 1;
const CMD_DISC: u16 = 2;
const CMD_FLUSH: u16 = 3;
const CMD_TRIM: u16 = 4;
const CMD_WRITE_ZEROES: u16 = 6;

const FUA: u16 = 1 << 0;
// These flags ask for nothing that is not so anyway.
const NO_HOLE: u16 = 1 << 1;
const FAST_ZERO: u16 = 1 << 4;

// The protocol allows no other errors, and has its own numbers for them.
const EPERM: u32 = 1;
const EIO: u32 = 5;
const ENOMEM: u32 = 12;
const EINVAL: u32 = 22;
const ENOSPC: u32 = 28;
const EOVERFLOW: u32 = 75;
const ESHUTDOWN: u32 = 108;

/// What is left to do of a request.
pub(super) struct Request {
    pub(super) cookie: Cookie,
    /// It fails with this, once its payload has been passed over.
    pub(super) refusal: Option<u32>,
    op: Op,
    bytes: Range<u64>,
    /// Whether a flush must follow the last of them.
    is_forced: bool,
}

/// The next command of a request.
pub(super) struct Piece {
    /// A piece of a request that is refused or empty has none.
    pub(super) command: Option<Command>,
    /// The part of the command's buffer to fill with payload, with zeros, and to answer with.
    pub(super) payload: Range<usize>,
    pub(super) zeros: Range<usize>,
    pub(super) answer: Range<usize>,
    end: u64,
}

impl Request {
    /// `None` ends the connection: the client has said goodbye, or cannot be followed any further.
    pub(super) fn decode(header: &Header, size_bytes: u64) -> Option<Self> {
        let (magic, rest) = header.split_first_chunk()?;
        let (flags, rest) = rest.split_first_chunk()?;
        let (command, rest) = rest.split_first_chunk()?;
        let (&cookie, rest) = rest.split_first_chunk()?;
        let (offset, length) = rest.split_first_chunk()?;
        let (offset, length) =
            (u64::from_be_bytes(*offset), u32::from_be_bytes(*length.first_chunk()?));
        let command = u16::from_be_bytes(*command);
        let known_flags = if command == CMD_WRITE_ZEROES { FUA | NO_HOLE | FAST_ZERO } else { FUA };
        let op = match command {
            _ if u32::from_be_bytes(*magic) != MAGIC => return None,
            CMD_DISC => return None,
            CMD_WRITE if length > MAX_REQUEST_BYTES => return None,
            CMD_READ => Some(Op::Read),
            CMD_WRITE => Some(Op::Write),
            CMD_TRIM | CMD_WRITE_ZEROES => Some(Op::Zero),
            CMD_FLUSH => Some(Op::Flush),
            _ => None,
        };
        let bytes = offset..offset.saturating_add(length.into());
        let refusal = match op {
            Some(_) if u16::from_be_bytes(*flags) & !known_flags != 0 => EINVAL,
            Some(Op::Flush) => {
                return Some(Self {
                    cookie,
                    refusal: None,
                    op: Op::Flush,
                    bytes: 0..0,
                    is_forced: false,
                });
            }
            Some(Op::Read) if length > MAX_REQUEST_BYTES => EOVERFLOW,
            Some(op) if bytes.end <= size_bytes => {
                let is_forced = op != Op::Read && u16::from_be_bytes(*flags) & FUA != 0;
                return Some(Self { cookie, refusal: None, op, bytes, is_forced });
            }
            _ if matches!(command, CMD_WRITE | CMD_WRITE_ZEROES) => ENOSPC,
            _ => EINVAL,
        };
        let payload_bytes = if op == Some(Op::Write) { length.into() } else { 0 };
        Some(Self {
            cookie,
            refusal: Some(refusal),
            op: Op::Write,
            bytes: 0..payload_bytes,
            is_forced: false,
        })
    }

    pub(super) fn next_piece(&self) -> Piece {
        let Range { start, end } = self.bytes;
        let (page, skip) = (start / PAGE, start % PAGE);
        let is_partial = self.op != Op::Read && (skip > 0 || end - start < PAGE);
        let end = match self.op {
            _ if is_partial => end.min((page + 1) * PAGE),
            Op::Read => end.min(page * PAGE + BUFFER_BYTES as u64),
            Op::Zero => (end - end % PAGE).min(start + MAX_ZERO_BYTES),
            _ => (end - end % PAGE).min(start + BUFFER_BYTES as u64),
        };
        // A patch's new bytes go in the buffer's second page.
        let offset = if is_partial { PAGE + skip } else { skip };
        let place = small::<usize>(offset)..small(offset + end - start);
        let op = match self.op {
            _ if self.refusal.is_some() => None,
            op if start == end => (op == Op::Flush || self.is_forced).then_some(Op::Flush),
            _ if is_partial => {
                Some(Op::Patch { start: small(skip), end: small(skip + end - start) })
            }
            op => Some(op),
        };
        let only_if = |is_so| if is_so && start < end { place.clone() } else { 0..0 };
        let pages = if start < end { page..end.div_ceil(PAGE) } else { 0..0 };
        Piece {
            command: op.map(|op| Command { op, pages }),
            payload: only_if(self.op == Op::Write),
            zeros: only_if(self.op == Op::Zero && is_partial),
            answer: only_if(self.op == Op::Read),
            end,
        }
    }

    /// Moves on past `piece`, and returns whether it was the last.
    pub(super) fn pass(&mut self, piece: &Piece) -> bool {
        self.bytes.start = piece.end;
        let is_flush = piece.command.as_ref().is_some_and(|it| it.op == Op::Flush);
        self.bytes.is_empty() && (!self.is_forced || is_flush)
    }

    /// Leaves nothing to do but to pass over the rest of its payload, and to fail with `errno`.
    pub(super) fn refuse(&mut self, errno: u32) {
        (self.refusal, self.is_forced) = (Some(errno), false);
        if self.op != Op::Write {
            self.bytes = 0..0;
        }
    }
}

/// The protocol's nearest error. It has none for a timeout.
pub(super) fn errno(error: IoError) -> u32 {
    match error {
        IoError::OutOfRange => EINVAL,
        IoError::Abandoned => ESHUTDOWN,
        IoError::Origin(Errno::NOSPC | Errno::DQUOT | Errno::FBIG) => ENOSPC,
        IoError::Origin(Errno::PERM | Errno::ACCESS | Errno::ROFS) => EPERM,
        IoError::Origin(Errno::NOMEM) => ENOMEM,
        IoError::Lost | IoError::Corrupt | IoError::TimedOut | IoError::Origin(_) => EIO,
    }
}

fn small<T: TryFrom<u64>>(number: u64) -> T {
    number.try_into().ok().expect("a piece is small")
}
