//! The buffer of replies that have yet to be sent to a client.
//!
//! Replies are built one at a time, and the newest is in one of the states of [`Reply`]:
//!
//! ```text
//! Released ──begin──▶ Held ──end, or too long for the buffer──▶ Released
//!                      └──fail──▶ Failed ──end──▶ Released
//! ```
//!
//! A simple reply's error code comes before its data, so it is held back until it is complete. A
//! reply that is too long for that is sent as it is built, and can then fail only by ending the
//! connection. An error is held back too, until the request's last piece: a client that is still
//! sending a write's payload does not expect the reply, and would disconnect.
//!
//! The chunks of a structured reply need no holding back, and are only appended.
//!
//! The buffered and reserved bytes together never exceed [`CAPACITY`], so nothing here reallocates.

use std::io::{self, Write};

use super::request::Cookie;

const MAGIC: u32 = 0x6744_6698;
const HEADER_BYTES: usize = 16;
pub(super) const CAPACITY: usize = (1 << 20) + 4096;

pub(super) struct Outbox {
    /// The buffered replies. The vector never grows past its initial capacity.
    bytes: Vec<u8>,
    /// How many bytes at the start of `bytes` have been sent.
    sent: usize,
    /// The bytes of the buffer that are set aside for the replies to commands in flight.
    reserved: usize,
    reply: Reply,
}

/// The state of the reply that is being built.
#[derive(Clone, Copy)]
enum Reply {
    /// The reply starts at this offset in the buffer, and none of it may be sent yet.
    Held(usize),
    /// The reply starts at this offset and may not be sent yet. It is an error, so its data is
    /// dropped.
    Failed(usize),
    /// Everything buffered may be sent: the reply is complete, or is too long to be held back.
    Released,
}

impl Outbox {
    pub(super) fn new() -> Self {
        Self { bytes: Vec::with_capacity(CAPACITY), sent: 0, reserved: 0, reply: Reply::Released }
    }

    /// Reserves room for `bytes` until [`Self::unreserve`]. Returns false if there is not enough.
    /// If the held reply alone fills the buffer, releases it so that sending can make room.
    pub(super) fn reserve(&mut self, bytes: usize) -> bool {
        if self.sent > 0 && (!self.has_sendable() || self.sent >= CAPACITY / 2) {
            self.bytes.drain(..self.sent);
            if let Reply::Held(start) | Reply::Failed(start) = &mut self.reply {
                *start -= self.sent;
            }
            self.sent = 0;
        }
        let has_room = self.bytes.len() + self.reserved + bytes <= CAPACITY;
        if has_room {
            self.reserved += bytes;
        } else if self.reserved == 0 && matches!(self.reply, Reply::Held(0)) {
            self.reply = Reply::Released;
        }
        has_room
    }

    pub(super) fn unreserve(&mut self, bytes: usize) {
        self.reserved -= bytes;
    }

    pub(super) fn begin(&mut self, cookie: Cookie) {
        self.reply = Reply::Held(self.bytes.len());
        self.bytes.extend(MAGIC.to_be_bytes().into_iter().chain([0; 4]).chain(cookie));
    }

    pub(super) fn append(&mut self, data: &[u8]) {
        if !matches!(self.reply, Reply::Failed(_)) {
            self.bytes.extend_from_slice(data);
        }
    }

    /// Turns the current reply into an error. Returns false if the reply is no longer held back, so
    /// that its header may have been sent.
    pub(super) fn fail(&mut self, errno: u32) -> bool {
        if let Reply::Held(start) = self.reply {
            self.bytes.truncate(start + HEADER_BYTES);
            self.bytes[start + 4..start + 8].copy_from_slice(&errno.to_be_bytes());
            self.reply = Reply::Failed(start);
        }
        matches!(self.reply, Reply::Failed(_))
    }

    pub(super) fn end(&mut self) {
        self.reply = Reply::Released;
    }

    pub(super) fn has_sendable(&self) -> bool {
        !self.sendable().is_empty()
    }

    /// Sends as many bytes as one `write` takes, except those of a reply that is still held back.
    pub(super) fn send(&mut self, socket: &mut impl Write) -> io::Result<()> {
        self.sent += socket.write(self.sendable())?;
        Ok(())
    }

    fn sendable(&self) -> &[u8] {
        match self.reply {
            Reply::Held(start) | Reply::Failed(start) => &self.bytes[self.sent..start],
            Reply::Released => &self.bytes[self.sent..],
        }
    }
}
