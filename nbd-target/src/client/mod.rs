//! One client's connection, after the handshake. Nothing here blocks or allocates.
//!
//! Each request is split into pieces that fit a tag's buffer, and each piece moves along this path:
//!
//! ```text
//! socket ──▶ inbox ──submit──▶ steps (in flight) ──reply──▶ outbox ──▶ socket
//! ```
//!
//! The socket's input and output each have a [`Readiness`]:
//!
//! ```text
//! Ready ──would block──▶ Blocked ──wake──▶ Ready          either ──▶ Ended, which is final
//! ```
//!
//! Invariants:
//!
//! - A piece is submitted only once its payload has arrived and the outbox has reserved room for
//!   its reply. So no tag ever waits for a client, and a stalled client holds up no other.
//! - Replies are sent in the order of the requests.
//! - A client is dropped only when it has no command in flight.

mod chunks;
mod outbox;
mod request;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::ops::Range;

use swapmeet_queue::{BUFFER_BYTES, Command, DEPTH, IoError, Tag};

use self::chunks::Chunk;
use self::outbox::Outbox;
use self::request::{Form, Request};
use crate::Terms;

const INBOX_BYTES: usize = 2 * BUFFER_BYTES + 4096;
/// The most tags that one client may hold. The queue's remaining tags let other clients make
/// progress even if all of this client's commands are waiting for a donor.
const MAX_TAGS: usize = DEPTH as usize - 2;

/// About how much RAM a client takes.
pub(crate) const MEMORY_BYTES: usize = INBOX_BYTES + outbox::CAPACITY;

/// A client's view of the queue whose tags it shares with other clients. Tests supply fakes.
pub(crate) trait Tags {
    /// True if `command` may be submitted, because no write of a closed connection can land after
    /// it (see `fence.rs`). `has_checked_closes` caches the check for unacknowledged closes, and
    /// the client clears it whenever it reads more from its socket.
    fn passes_fence(&mut self, command: &Command, has_checked_closes: &mut bool) -> bool;
    fn has_free(&self) -> bool;
    /// Takes a free tag, has `fill` prepare its buffer, and submits `command`.
    fn submit(&mut self, command: Command, fill: impl FnOnce(&mut [u8])) -> Tag;
    /// If the tag's command has ended, frees the tag and returns its buffer or its error.
    fn collect(&mut self, tag: Tag) -> Option<Result<&[u8], IoError>>;
}

pub(crate) struct Client<S> {
    socket: S,
    terms: Terms,
    inbox: Box<[u8]>,
    /// The part of `inbox` that has been received but not yet consumed.
    unread: Range<usize>,
    /// The request that is being split into pieces (commands that each fit a tag's buffer), and
    /// whether any piece has been submitted.
    request: Option<(Request, bool)>,
    /// The pieces of requests that have been submitted but not yet added to the outbox, oldest
    /// first.
    steps: VecDeque<Step>,
    outbox: Outbox,
    input: Readiness,
    output: Readiness,
    has_checked_closes: bool,
    /// True once the peer has closed both directions of the socket.
    is_closed: bool,
    /// True while the client begins to read no further request. See `handover.rs`.
    pub(crate) is_paused: bool,
}

/// The state of one direction of the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Readiness {
    Ready,
    Blocked,
    Ended,
}

/// A submitted piece of a request, and what it contributes to the reply.
struct Step {
    /// The tag of the piece's command. A piece of a failed or empty request has no command.
    tag: Option<Tag>,
    chunk: Chunk,
    /// True if this is the request's first piece, and so begins the reply.
    is_first: bool,
    /// The NBD error, if the request had already failed when this piece was submitted.
    error: Option<u32>,
    /// The part of the tag's buffer that goes into the reply.
    reply_data: Range<usize>,
    /// The room that is reserved in the outbox for this piece.
    reserved_bytes: usize,
}

impl<S: Read + Write> Client<S> {
    /// Creates a client that has agreed to `terms`. `socket` must be non-blocking.
    pub(crate) fn new(socket: S, terms: Terms) -> Self {
        Self {
            socket,
            terms,
            inbox: vec![0; INBOX_BYTES].into(),
            unread: 0..0,
            request: None,
            steps: VecDeque::with_capacity(MAX_TAGS),
            outbox: Outbox::new(),
            input: Readiness::Ready,
            output: Readiness::Ready,
            has_checked_closes: false,
            is_closed: false,
            is_paused: false,
        }
    }

    pub(crate) fn socket(&self) -> &S {
        &self.socket
    }

    /// Lets the client read or write its socket again, because `epoll` has reported the socket as
    /// readable (`input`) or writable (`output`).
    pub(crate) fn wake(&mut self, input: bool, output: bool) {
        for (readiness, is_ready) in [(&mut self.input, input), (&mut self.output, output)] {
            if is_ready && *readiness == Readiness::Blocked {
                *readiness = Readiness::Ready;
            }
        }
    }

    /// Stops reading requests, and drops any that are not yet submitted. Replies are still sent.
    pub(crate) fn end_input(&mut self) {
        (self.input, self.request, self.unread) = (Readiness::Ended, None, 0..0);
    }

    /// Handles a peer that has closed both directions. A client may leave without waiting for its
    /// replies, so this submits the requests that need no wait, and drops the rest. The submitted
    /// requests skip [`Tags::passes_fence`], since none of them will be acknowledged.
    pub(crate) fn close(&mut self, tags: &mut impl Tags) {
        self.is_closed = true;
        self.submit(tags);
        self.abort();
    }

    /// The tags whose results this client has yet to collect.
    pub(crate) fn tags(&self) -> impl Iterator<Item = Tag> {
        self.steps.iter().filter_map(|step| step.tag)
    }

    /// True if this client has no command in flight.
    pub(crate) fn is_idle(&self) -> bool {
        self.steps.is_empty()
    }

    /// True if every byte that has been read is answered, and the client may yet send more.
    pub(crate) fn is_quiet(&self) -> bool {
        let is_between_requests = self.request.is_none() && self.unread.is_empty();
        is_between_requests
            && self.is_idle()
            && !self.outbox.has_sendable()
            && self.input != Readiness::Ended
    }

    /// True if the socket is too full to take more replies.
    pub(crate) fn is_output_blocked(&self) -> bool {
        self.output == Readiness::Blocked
    }

    /// True if this client can be dropped: no request is left to read or finish, nor reply to send.
    pub(crate) fn has_ended(&self) -> bool {
        let has_sendable = self.outbox.has_sendable() && self.output != Readiness::Ended;
        self.input == Readiness::Ended && self.is_idle() && !has_sendable
    }

    /// Reads requests, and submits as many of their pieces (one command each) as possible. Returns
    /// true if the next piece is waiting for a tag, for room in the outbox or for a closed
    /// connection's writes (`fence.rs`), and false if it needs more input.
    pub(crate) fn submit(&mut self, tags: &mut impl Tags) -> bool {
        while let Some((mut request, has_begun)) =
            self.request.take().or_else(|| self.next_request())
        {
            let piece = request.next_piece();
            let reserved_bytes = chunks::max_bytes(request.form, piece.reply_data.len());
            let has_payload = self.fill(piece.payload.len());
            let may_start = has_payload
                && self.steps.len() < MAX_TAGS
                && piece.command.as_ref().is_none_or(|it| self.may_submit(it, tags));
            if !(may_start && self.outbox.reserve(reserved_bytes)) {
                self.request = (self.input != Readiness::Ended).then_some((request, has_begun));
                return has_payload;
            }
            let is_last = request.advance(&piece);
            let payload = self.take(piece.payload.len());
            let tag = piece.command.map(|command| {
                tags.submit(command, |buffer| {
                    buffer[piece.payload].copy_from_slice(payload);
                    buffer[piece.zeros].fill(0);
                })
            });
            let Request { cookie, form, error, .. } = request;
            self.steps.push_back(Step {
                tag,
                chunk: Chunk { cookie, form, bytes: piece.bytes, is_last },
                is_first: !has_begun,
                error,
                reply_data: piece.reply_data,
                reserved_bytes,
            });
            self.request = (!is_last).then_some((request, true));
        }
        false
    }

    /// Moves the results of finished commands to the outbox in order, and sends what the socket
    /// will take. Returns true if that has freed a tag or room in the outbox.
    pub(crate) fn reply(&mut self, tags: &mut impl Tags) -> bool {
        let mut has_freed = false;
        while let Some(&Step { tag, .. }) = self.steps.front()
            && let Some(outcome) = tag.map_or(Some(Ok(&[][..])), |tag| tags.collect(tag))
            && let Some(step) = self.steps.pop_front()
        {
            has_freed = true;
            self.record(&step, outcome);
        }
        // Send replies as soon as they are ready. Holding them back for larger batches gains
        // nothing that holds across machines and loads.
        while self.output == Readiness::Ready && self.outbox.has_sendable() {
            match self.outbox.send(&mut self.socket).map_err(|error| error.kind()) {
                Ok(()) | Err(ErrorKind::Interrupted) => has_freed = true,
                Err(ErrorKind::WouldBlock) => self.output = Readiness::Blocked,
                Err(_) => self.abort(),
            }
        }
        has_freed
    }

    fn may_submit(&mut self, command: &Command, tags: &mut impl Tags) -> bool {
        tags.has_free()
            && (self.is_closed || tags.passes_fence(command, &mut self.has_checked_closes))
    }

    /// Adds a finished piece's data or error to the reply that the outbox is building.
    fn record(&mut self, step: &Step, outcome: Result<&[u8], IoError>) {
        self.outbox.unreserve(step.reserved_bytes);
        let buffer = step.error.map_or(outcome.map_err(request::errno), Err);
        let outcome = buffer.map(|buffer| &buffer[step.reply_data.clone()]);
        if let Err(errno) = outcome {
            self.skip_rest_of(step, errno);
        }
        if step.chunk.form != Form::Simple {
            return step.chunk.append(outcome, &mut self.outbox);
        } else if step.is_first {
            self.outbox.begin(step.chunk.cookie);
        }
        match outcome {
            Ok(data) => self.outbox.append(data),
            Err(errno) if self.outbox.fail(errno) => {}
            Err(_) => self.abort(),
        }
        if step.chunk.is_last {
            self.outbox.end();
        }
    }

    /// Keeps a failed request from submitting its remaining pieces, since each could take a whole
    /// `--io-timeout` to fail.
    fn skip_rest_of(&mut self, failed: &Step, errno: u32) {
        let is_being_split =
            !failed.chunk.is_last && !self.steps.iter().any(|step| step.chunk.is_last);
        if is_being_split && let Some((request, _)) = &mut self.request {
            request.fail(errno);
        }
    }

    /// Gives up on the connection: nothing more is read or sent.
    fn abort(&mut self) {
        self.end_input();
        self.output = Readiness::Ended;
    }

    fn next_request(&mut self) -> Option<(Request, bool)> {
        if self.is_paused && self.unread.is_empty() {
            return None;
        }
        let (bytes, terms) = (size_of::<request::Header>(), self.terms);
        let header = self.fill(bytes).then(|| self.take(bytes))?.first_chunk()?;
        let request = Request::decode(header, terms);
        if request.is_none() {
            self.end_input();
        }
        Some((request?, false))
    }

    /// Reads from the socket until the inbox has `bytes` unread bytes. Returns false if they have
    /// not all arrived.
    fn fill(&mut self, bytes: usize) -> bool {
        while self.unread.len() < bytes && self.input == Readiness::Ready {
            self.inbox.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            let end = if self.is_paused { bytes } else { INBOX_BYTES };
            match self.socket.read(&mut self.inbox[self.unread.end..end]).map_err(|it| it.kind()) {
                Ok(more @ 1..) => {
                    self.unread.end += more;
                    self.has_checked_closes = false;
                }
                Err(ErrorKind::Interrupted) => {}
                Err(ErrorKind::WouldBlock) => self.input = Readiness::Blocked,
                Ok(0) | Err(_) => self.end_input(),
            }
        }
        self.unread.len() >= bytes
    }

    fn take(&mut self, bytes: usize) -> &[u8] {
        self.unread.start += bytes;
        &self.inbox[self.unread.start - bytes..self.unread.start]
    }
}
