//! One client's connection, after the handshake. Nothing here blocks or allocates.
//!
//! A command is submitted only once its payload has come and its answer has room. So no tag ever
//! waits for a client, and one that stalls holds up nobody else. Replies go in the requests' order.

mod outbox;
mod request;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::ops::Range;

use swapmeet_queue::{BUFFER_BYTES, Command, DEPTH, IoError, Tag};

use self::outbox::Outbox;
use self::request::{Cookie, Request};

const INBOX_BYTES: usize = 2 * BUFFER_BYTES + 4096;
/// The rest are for other clients, should all of this one's be waiting for a donor.
const MAX_TAGS: usize = DEPTH as usize - 2;

/// About how much RAM a client takes.
pub(crate) const MEMORY_BYTES: usize = INBOX_BYTES + outbox::CAPACITY;

/// A queue, as its clients share it.
pub(crate) trait Tags {
    /// Whether `command` can no longer be overtaken by a write of a closed connection. The client
    /// clears `has_checked_closes` whenever it has read more from its socket.
    fn passes_fence(&mut self, command: &Command, has_checked_closes: &mut bool) -> bool;
    fn has_free(&self) -> bool;
    /// Takes a free tag, has `fill` prepare its buffer, and submits `command`.
    fn submit(&mut self, command: Command, fill: impl FnOnce(&mut [u8])) -> Tag;
    /// If the tag's command has ended, frees the tag and returns its buffer or its error.
    fn collect(&mut self, tag: Tag) -> Option<Result<&[u8], IoError>>;
}

pub(crate) struct Client<S> {
    socket: S,
    size_bytes: u64,
    inbox: Box<[u8]>,
    unread: Range<usize>,
    /// The request that is being cut up, and whether any of it has been submitted.
    request: Option<(Request, bool)>,
    steps: VecDeque<Step>,
    outbox: Outbox,
    input: Flow,
    output: Flow,
    has_checked_closes: bool,
    /// Whether the peer has closed both directions.
    is_closed: bool,
}

/// One direction of the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    Ready,
    Blocked,
    Ended,
}

/// A piece of a request, and its part in a reply.
struct Step {
    /// That of its command, if it needs one.
    tag: Option<Tag>,
    /// If it is its request's first.
    begins: Option<Cookie>,
    refusal: Option<u32>,
    answer: Range<usize>,
    is_last: bool,
    promised_bytes: usize,
}

impl<S: Read + Write> Client<S> {
    /// `socket` must not block.
    pub(crate) fn new(socket: S, size_bytes: u64) -> Self {
        Self {
            socket,
            size_bytes,
            inbox: vec![0; INBOX_BYTES].into(),
            unread: 0..0,
            request: None,
            steps: VecDeque::with_capacity(MAX_TAGS),
            outbox: Outbox::new(),
            input: Flow::Ready,
            output: Flow::Ready,
            has_checked_closes: false,
            is_closed: false,
        }
    }

    pub(crate) fn socket(&self) -> &S {
        &self.socket
    }

    /// The socket has news, in these directions.
    pub(crate) fn wake(&mut self, input: bool, output: bool) {
        for (flow, has_news) in [(&mut self.input, input), (&mut self.output, output)] {
            if has_news && *flow == Flow::Blocked {
                *flow = Flow::Ready;
            }
        }
    }

    /// Takes no more requests.
    pub(crate) fn hang_up(&mut self) {
        (self.input, self.request, self.unread) = (Flow::Ended, None, 0..0);
    }

    /// The peer has closed both directions. Submits what needs no wait, for a client that has left
    /// without its replies, and drops the rest. None of it is acknowledged, so it skips the fence.
    pub(crate) fn close(&mut self, tags: &mut impl Tags) {
        self.is_closed = true;
        self.submit(tags);
        self.break_off();
    }

    /// The tags that it has yet to collect.
    pub(crate) fn tags(&self) -> impl Iterator<Item = Tag> {
        self.steps.iter().filter_map(|step| step.tag)
    }

    /// Whether it has nothing in flight.
    pub(crate) fn is_idle(&self) -> bool {
        self.steps.is_empty()
    }

    /// Whether its socket is too full for its replies.
    pub(crate) fn lacks_room(&self) -> bool {
        self.output == Flow::Blocked
    }

    /// Whether it can be dropped.
    pub(crate) fn has_ended(&self) -> bool {
        let has_news = self.outbox.has_news() && self.output != Flow::Ended;
        self.input == Flow::Ended && self.is_idle() && !has_news
    }

    /// Submits all that it can. Returns whether more is waiting for a tag, room or the fence.
    pub(crate) fn submit(&mut self, tags: &mut impl Tags) -> bool {
        while let Some((mut request, has_begun)) =
            self.request.take().or_else(|| self.next_request())
        {
            let piece = request.next_piece();
            let promised_bytes = outbox::HEADER_BYTES + piece.answer.len();
            let has_payload = self.fill(piece.payload.len());
            let may_start = has_payload
                && self.steps.len() < MAX_TAGS
                && piece.command.as_ref().is_none_or(|it| self.may_submit(it, tags));
            if !(may_start && self.outbox.promise(promised_bytes)) {
                self.request = (self.input != Flow::Ended).then_some((request, has_begun));
                return has_payload;
            }
            let is_last = request.pass(&piece);
            let payload = self.take(piece.payload.len());
            let tag = piece.command.map(|command| {
                tags.submit(command, |buffer| {
                    buffer[piece.payload].copy_from_slice(payload);
                    buffer[piece.zeros].fill(0);
                })
            });
            let (begins, refusal) = ((!has_begun).then_some(request.cookie), request.refusal);
            let answer = piece.answer;
            self.steps.push_back(Step { tag, begins, refusal, answer, is_last, promised_bytes });
            self.request = (!is_last).then_some((request, true));
        }
        false
    }

    /// Replies as far as it can. Returns whether that has freed a tag or room.
    pub(crate) fn reply(&mut self, tags: &mut impl Tags) -> bool {
        let mut has_freed = false;
        while let Some(&Step { tag, .. }) = self.steps.front()
            && let Some(outcome) = tag.map_or(Some(Ok(&[][..])), |tag| tags.collect(tag))
            && let Some(step) = self.steps.pop_front()
        {
            has_freed = true;
            self.record(step, outcome);
        }
        while self.output == Flow::Ready && self.outbox.has_news() {
            match self.outbox.send(&mut self.socket).map_err(|error| error.kind()) {
                Ok(()) | Err(ErrorKind::Interrupted) => has_freed = true,
                Err(ErrorKind::WouldBlock) => self.output = Flow::Blocked,
                Err(_) => self.break_off(),
            }
        }
        has_freed
    }

    fn may_submit(&mut self, command: &Command, tags: &mut impl Tags) -> bool {
        tags.has_free()
            && (self.is_closed || tags.passes_fence(command, &mut self.has_checked_closes))
    }

    fn record(&mut self, step: Step, outcome: Result<&[u8], IoError>) {
        self.outbox.redeem(step.promised_bytes);
        step.begins.into_iter().for_each(|cookie| self.outbox.begin(cookie));
        match step.refusal.map_or(outcome.map_err(request::errno), Err) {
            Ok(buffer) => self.outbox.append(&buffer[step.answer.clone()]),
            Err(errno) if self.outbox.fail(errno) => self.skip_rest_of(&step, errno),
            Err(_) => self.break_off(),
        }
        if step.is_last {
            self.outbox.end();
        }
    }

    /// A failed request submits no more commands, since each could take a whole `--io-timeout`.
    fn skip_rest_of(&mut self, failed: &Step, errno: u32) {
        let is_being_cut_up = !failed.is_last && !self.steps.iter().any(|step| step.is_last);
        if is_being_cut_up && let Some((request, _)) = &mut self.request {
            request.refuse(errno);
        }
    }

    fn break_off(&mut self) {
        self.hang_up();
        self.output = Flow::Ended;
    }

    fn next_request(&mut self) -> Option<(Request, bool)> {
        let (bytes, size_bytes) = (size_of::<request::Header>(), self.size_bytes);
        let header = self.fill(bytes).then(|| self.take(bytes))?.first_chunk()?;
        let request = Request::decode(header, size_bytes);
        if request.is_none() {
            self.hang_up();
        }
        Some((request?, false))
    }

    /// Returns whether `bytes` have come.
    fn fill(&mut self, bytes: usize) -> bool {
        while self.unread.len() < bytes && self.input == Flow::Ready {
            self.inbox.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            match self.socket.read(&mut self.inbox[self.unread.end..]).map_err(|it| it.kind()) {
                Ok(more @ 1..) => {
                    self.unread.end += more;
                    self.has_checked_closes = false;
                }
                Err(ErrorKind::Interrupted) => {}
                Err(ErrorKind::WouldBlock) => self.input = Flow::Blocked,
                Ok(0) | Err(_) => self.hang_up(),
            }
        }
        self.unread.len() >= bytes
    }

    fn take(&mut self, bytes: usize) -> &[u8] {
        self.unread.start += bytes;
        &self.inbox[self.unread.start - bytes..self.unread.start]
    }
}
