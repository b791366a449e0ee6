//! Decodes an NBD request, and splits it into pieces. Each piece is a command that fits a tag's
//! buffer, and covers either whole pages or a part of one page.

use std::ops::Range;

use rustix::io::Errno;
use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_queue::{BUFFER_BYTES, Command, IoError, MAX_HOLE_PAGES, Op};

use crate::{MAX_REQUEST_BYTES, Terms};

pub(super) type Header = [u8; 28];
/// The client's identifier for a request, which the reply repeats.
pub(super) type Cookie = [u8; 8];

const MAGIC: u32 = 0x2560_9513;
const PAGE: u64 = PAGE_BYTES as u64;
/// The most that one command may zero. Zeroing is done in one step, so this bounds how long it
/// holds up the queue.
const MAX_ZERO_BYTES: u64 = 32 << 20;

const CMD_READ: u16 = 0;
const CMD_WRITE: u16 = 1;
const CMD_DISC: u16 = 2;
const CMD_FLUSH: u16 = 3;
const CMD_TRIM: u16 = 4;
const CMD_WRITE_ZEROES: u16 = 6;
const CMD_BLOCK_STATUS: u16 = 7;

const FUA: u16 = 1 << 0;
const NO_HOLE: u16 = 1 << 1;
const REQ_ONE: u16 = 1 << 3;
// FAST_ZERO is accepted and ignored, since it is offered only where zeroing is always fast.
const FAST_ZERO: u16 = 1 << 4;

// The NBD error codes in use. NBD allows only a short list, and fixes their numbers on every OS.
const EPERM: u32 = 1;
const EIO: u32 = 5;
const ENOMEM: u32 = 12;
const EINVAL: u32 = 22;
const ENOSPC: u32 = 28;
const EOVERFLOW: u32 = 75;
const ESHUTDOWN: u32 = 108;

/// The part of a request that has not yet been submitted.
pub(super) struct Request {
    pub(super) cookie: Cookie,
    /// The NBD error with which the request fails, once any payload has been read and discarded.
    pub(super) error: Option<u32>,
    pub(super) form: Form,
    op: Op,
    /// The bytes of the volume that are left to do. For a failed write, only the length matters.
    bytes: Range<u64>,
    /// True if the request has the FUA flag, so that a flush must follow the request's last
    /// command.
    is_fua: bool,
}

/// The kind of reply that a request gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    /// A header with the error, and then any data.
    Simple,
    /// A chunk of data, of zeros or with an error for each piece of a read.
    Data,
    /// One chunk that lists data and holes, with at most this many extents.
    Extents(usize),
}

/// The next command of a request.
pub(super) struct Piece {
    /// The command to submit. `None` if the request has failed or is empty.
    pub(super) command: Option<Command>,
    /// The part of the command's buffer to fill with the request's payload.
    pub(super) payload: Range<usize>,
    /// The part of the command's buffer to fill with zeros.
    pub(super) zeros: Range<usize>,
    /// The part of the command's buffer that goes into the reply.
    pub(super) reply_data: Range<usize>,
    /// The bytes of the volume that the piece covers.
    pub(super) bytes: Range<u64>,
}

impl Request {
    /// Decodes a request on a connection with these `terms`. An invalid request gets its `error`
    /// set. Returns `None` if the connection must end: the client has asked to disconnect, the
    /// magic is wrong, or a write is too long.
    pub(super) fn decode(header: &Header, terms: Terms) -> Option<Self> {
        let (magic, rest) = header.split_first_chunk()?;
        let (flags, rest) = rest.split_first_chunk()?;
        let (command, rest) = rest.split_first_chunk()?;
        let (&cookie, rest) = rest.split_first_chunk()?;
        let (offset, length) = rest.split_first_chunk()?;
        let (offset, length) =
            (u64::from_be_bytes(*offset), u32::from_be_bytes(*length.first_chunk()?));
        let [command, flags] = [command, flags].map(|it| u16::from_be_bytes(*it));
        let known_flags = match command {
            CMD_WRITE_ZEROES => FUA | NO_HOLE | FAST_ZERO,
            CMD_BLOCK_STATUS => FUA | REQ_ONE,
            _ => FUA,
        };
        let op = match command {
            _ if u32::from_be_bytes(*magic) != MAGIC => return None,
            CMD_DISC => return None,
            CMD_WRITE if length > MAX_REQUEST_BYTES => return None,
            CMD_READ => Some(Op::Read),
            CMD_WRITE => Some(Op::Write),
            CMD_WRITE_ZEROES if flags & NO_HOLE != 0 => Some(Op::ZeroInPlace),
            CMD_TRIM | CMD_WRITE_ZEROES => Some(Op::Zero),
            CMD_FLUSH => Some(Op::Flush),
            CMD_BLOCK_STATUS if terms.has_block_status && length > 0 => Some(Op::FindHoles),
            _ => None,
        };
        let form = match command {
            _ if !terms.has_structured_replies => Form::Simple,
            CMD_READ => Form::Data,
            CMD_BLOCK_STATUS => Form::Extents(if flags & REQ_ONE == 0 { usize::MAX } else { 1 }),
            _ => Form::Simple,
        };
        let request = |op, bytes| Self { cookie, error: None, form, op, bytes, is_fua: false };
        let end = offset.saturating_add(length.into());
        let error = match op {
            Some(_) if flags & !known_flags != 0 => EINVAL,
            Some(op) if op.is_change() && terms.is_read_only => EPERM,
            Some(Op::Flush) => return Some(request(Op::Flush, 0..0)),
            Some(Op::Read) if length > MAX_REQUEST_BYTES => EOVERFLOW,
            // The reply may cover less than was asked for, and the client then asks for the rest.
            Some(op @ Op::FindHoles) if end <= terms.size_bytes => {
                return Some(request(op, offset..end.min((offset / PAGE + MAX_HOLE_PAGES) * PAGE)));
            }
            Some(op) if end <= terms.size_bytes => {
                return Some(Self {
                    is_fua: op.is_change() && flags & FUA != 0,
                    ..request(op, offset..end)
                });
            }
            _ if matches!(command, CMD_WRITE | CMD_WRITE_ZEROES) => ENOSPC,
            _ => EINVAL,
        };
        let payload_bytes = if op == Some(Op::Write) { length.into() } else { 0 };
        Some(Self { error: Some(error), ..request(Op::Write, 0..payload_bytes) })
    }

    pub(super) fn next_piece(&self) -> Piece {
        let Range { start, end } = self.bytes;
        let (page, skip) = (start / PAGE, start % PAGE);
        let is_zeroing = matches!(self.op, Op::Zero | Op::ZeroInPlace);
        let is_partial = self.op.is_change() && (skip > 0 || end - start < PAGE);
        let end = match self.op {
            _ if is_partial => end.min((page + 1) * PAGE),
            Op::Read => end.min(page * PAGE + BUFFER_BYTES as u64),
            Op::FindHoles => end,
            _ if is_zeroing => (end - end % PAGE).min(start + MAX_ZERO_BYTES),
            _ => (end - end % PAGE).min(start + BUFFER_BYTES as u64),
        };
        // The new bytes of an `Op::Patch`, a write to part of a page, go in the buffer's second
        // page.
        let offset = if is_partial { PAGE + skip } else { skip };
        let range = narrow::<usize>(offset)..narrow(offset + end - start);
        let op = match self.op {
            _ if self.error.is_some() => None,
            op if start == end => (op == Op::Flush || self.is_fua).then_some(Op::Flush),
            _ if is_partial => {
                Some(Op::Patch { start: narrow(skip), end: narrow(skip + end - start) })
            }
            op => Some(op),
        };
        let only_if = |is_so| if is_so && start < end { range.clone() } else { 0..0 };
        let pages = if start < end { page..end.div_ceil(PAGE) } else { 0..0 };
        let reply_data = match self.op {
            Op::FindHoles => 0..narrow(pages.end - pages.start),
            op => only_if(op == Op::Read),
        };
        Piece {
            command: op.map(|op| Command { op, pages }),
            payload: only_if(self.op == Op::Write),
            zeros: only_if(is_zeroing && is_partial),
            reply_data,
            bytes: start..end,
        }
    }

    /// Advances past `piece`. Returns true if it was the request's last.
    pub(super) fn advance(&mut self, piece: &Piece) -> bool {
        self.bytes.start = piece.bytes.end;
        let is_flush = piece.command.as_ref().is_some_and(|it| it.op == Op::Flush);
        self.bytes.is_empty() && (!self.is_fua || is_flush)
    }

    /// Makes the request fail with `errno`. No more commands follow, but the rest of a write's
    /// payload is still read and discarded.
    pub(super) fn fail(&mut self, errno: u32) {
        (self.error, self.is_fua) = (Some(errno), false);
        if self.op != Op::Write {
            self.bytes = 0..0;
        }
    }
}

/// Maps a command's error to the nearest NBD error. NBD has none for a timeout.
pub(super) fn errno(error: IoError) -> u32 {
    match error {
        IoError::OutOfRange => EINVAL,
        IoError::Abandoned => ESHUTDOWN,
        IoError::NoSpace | IoError::Origin(Errno::NOSPC | Errno::DQUOT | Errno::FBIG) => ENOSPC,
        IoError::Origin(Errno::PERM | Errno::ACCESS | Errno::ROFS) => EPERM,
        IoError::Origin(Errno::NOMEM) => ENOMEM,
        IoError::Lost | IoError::Corrupt | IoError::TimedOut | IoError::Origin(_) => EIO,
    }
}

fn narrow<T: TryFrom<u64>>(number: u64) -> T {
    number.try_into().ok().expect("a piece is small")
}
