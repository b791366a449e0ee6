//! The replies that a client has yet to read.
//!
//! A reply's verdict comes before its data, so a reply is held back until it is whole. One that is
//! too long for that is sent as it comes, and can then fail only by ending the connection.
//! An error is held back too, until the request's last piece: a client that is still sending a
//! write's payload does not expect its reply, and hangs up.

use std::io::{self, Write};

use super::request::Cookie;

const MAGIC: u32 = 0x6744_6698;
pub(super) const HEADER_BYTES: usize = 16;
pub(super) const CAPACITY: usize = (1 << 20) + 4096;

pub(super) struct Outbox {
    /// It never grows past its first capacity.
    bytes: Vec<u8>,
    sent: usize,
    /// The room that commands in flight will need.
    promised: usize,
    reply: Reply,
}

/// The reply that is being made.
#[derive(Clone, Copy)]
enum Reply {
    /// It starts here, and none of it may be sent yet.
    Held(usize),
    /// It is held likewise, and is an error, so its data is dropped.
    Failed(usize),
    /// It has ended, or is being sent as it comes.
    Released,
}

impl Outbox {
    pub(super) fn new() -> Self {
        Self { bytes: Vec::with_capacity(CAPACITY), sent: 0, promised: 0, reply: Reply::Released }
    }

    /// Sets room aside, if there is any. It is given back by [`Self::redeem`].
    pub(super) fn promise(&mut self, bytes: usize) -> bool {
        if self.sent > 0 && (!self.has_news() || self.sent >= CAPACITY / 2) {
            self.bytes.drain(..self.sent);
            if let Reply::Held(start) | Reply::Failed(start) = &mut self.reply {
                *start -= self.sent;
            }
            self.sent = 0;
        }
        let has_room = self.bytes.len() + self.promised + bytes <= CAPACITY;
        if has_room {
            self.promised += bytes;
        } else if self.promised == 0 && matches!(self.reply, Reply::Held(0)) {
            self.reply = Reply::Released;
        }
        has_room
    }

    pub(super) fn redeem(&mut self, bytes: usize) {
        self.promised -= bytes;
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

    /// Turns the reply into an error. Returns false if it is too late for that.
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

    pub(super) fn has_news(&self) -> bool {
        !self.news().is_empty()
    }

    /// Sends as much as one call will take.
    pub(super) fn send(&mut self, socket: &mut impl Write) -> io::Result<()> {
        self.sent += socket.write(self.news())?;
        Ok(())
    }

    fn news(&self) -> &[u8] {
        match self.reply {
            Reply::Held(start) | Reply::Failed(start) => &self.bytes[self.sent..start],
            Reply::Released => &self.bytes[self.sent..],
        }
    }
}
