//! Encodes structured replies. Such a reply is a series of *chunks*, one for each piece of its
//! request, so a read can report holes, and can fail after some of its data has been sent.

use std::ops::Range;

use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_queue::is_zeros;

use super::outbox::Outbox;
use super::request::{Cookie, Form};
use crate::ALLOCATION_CONTEXT;

const MAGIC: u32 = 0x668e_33ef;
/// The flag of a reply's last chunk.
const DONE: u16 = 1;

const TYPE_NONE: u16 = 0;
const TYPE_OFFSET_DATA: u16 = 1;
const TYPE_OFFSET_HOLE: u16 = 2;
const TYPE_BLOCK_STATUS: u16 = 5;
const TYPE_ERROR: u16 = 1 << 15 | 1;

/// The state of an extent that is a hole, and reads as zeros.
const HOLE_OF_ZEROS: u32 = 0b11;
const EXTENT_BYTES: usize = 8;
/// The most that any reply to a piece takes besides its data or extents.
const MAX_HEADER_BYTES: usize = 32;

/// Says what one piece of a request contributes to the reply.
pub(super) struct Chunk {
    pub(super) cookie: Cookie,
    pub(super) form: Form,
    /// The bytes of the volume that the piece covers.
    pub(super) bytes: Range<u64>,
    pub(super) is_last: bool,
}

/// The most that a piece adds to a reply of this `form`, if its command returns `result_bytes`.
pub(super) fn max_bytes(form: Form, result_bytes: usize) -> usize {
    MAX_HEADER_BYTES
        + result_bytes * if matches!(form, Form::Extents(_)) { EXTENT_BYTES } else { 1 }
}

impl Chunk {
    /// Appends the chunk to `outbox`. `outcome` is what the piece's command has returned, or the
    /// NBD error.
    pub(super) fn append(&self, outcome: Result<&[u8], u32>, outbox: &mut Outbox) {
        let offset = self.bytes.start.to_be_bytes();
        match (outcome, self.form) {
            // The error is followed by the length of a message, of which there is none.
            (Err(errno), _) => {
                self.append_parts(TYPE_ERROR, [&errno.to_be_bytes(), &[0; 2]], outbox)
            }
            (Ok(holes), Form::Extents(most)) => self.append_extents(holes, most, outbox),
            (Ok([]), _) => self.append_header(TYPE_NONE, 0, outbox),
            (Ok(data), _) if is_zeros(data) => {
                self.append_parts(TYPE_OFFSET_HOLE, [&offset, &length(data.len())], outbox);
            }
            (Ok(data), _) => self.append_parts(TYPE_OFFSET_DATA, [&offset, data], outbox),
        }
    }

    /// `holes` has a byte for each page that the piece touches, which is 1 for a hole.
    fn append_extents(&self, holes: &[u8], most: usize, outbox: &mut Outbox) {
        let runs = || holes.chunk_by(u8::eq).take(most);
        let context = ALLOCATION_CONTEXT.to_be_bytes();
        self.append_header(
            TYPE_BLOCK_STATUS,
            context.len() + runs().count() * EXTENT_BYTES,
            outbox,
        );
        outbox.append(&context);
        let (mut start, page_bytes) = (self.bytes.start, PAGE_BYTES as u64);
        for run in runs() {
            let end = self.bytes.end.min((start / page_bytes + run.len() as u64) * page_bytes);
            outbox.append(&length(end - start));
            outbox.append(&if run[0] == 1 { HOLE_OF_ZEROS } else { 0 }.to_be_bytes());
            start = end;
        }
    }

    fn append_parts(&self, kind: u16, parts: [&[u8]; 2], outbox: &mut Outbox) {
        self.append_header(kind, parts[0].len() + parts[1].len(), outbox);
        parts.into_iter().for_each(|part| outbox.append(part));
    }

    fn append_header(&self, kind: u16, payload_bytes: usize, outbox: &mut Outbox) {
        let [flags, kind] = [if self.is_last { DONE } else { 0 }, kind].map(u16::to_be_bytes);
        for field in [&MAGIC.to_be_bytes()[..], &flags, &kind, &self.cookie, &length(payload_bytes)]
        {
            outbox.append(field);
        }
    }
}

fn length(bytes: impl TryInto<u32>) -> [u8; 4] {
    bytes.try_into().ok().expect("a piece is small").to_be_bytes()
}
