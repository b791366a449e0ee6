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

use swapmeet_volume::{Command, IoError, Queue, Tag};

use self::outbox::Outbox;
use self::request::{Cookie, EIO, Request};

const INBOX_BYTES: usize = 2 * Queue::BUFFER_BYTES + 4096;
/// The rest are for other clients, should all of this one's be waiting for a donor.
const MAX_TAGS: usize = Queue::DEPTH as usize - 2;

/// About how much RAM a client takes.
pub(crate) const MEMORY_BYTES: usize = INBOX_BYTES + outbox::CAPACITY;

/// A queue, as its clients share it.
pub(crate) trait Tags {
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
}

/// One direction of the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    Ready,
    Blocked,
    Ended,
}

/// A command in flight, and its part in a reply.
struct Step {
    tag: Tag,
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

    /// Submits all that it can. Returns whether more is waiting for a tag or for room.
    pub(crate) fn submit(&mut self, tags: &mut impl Tags) -> bool {
        while let Some((mut request, has_begun)) =
            self.request.take().or_else(|| self.next_request())
        {
            let piece = request.next_piece();
            let promised_bytes = outbox::HEADER_BYTES + piece.answer.len();
            let has_payload = self.fill(piece.payload.len());
            let has_tag = tags.has_free() && self.steps.len() < MAX_TAGS;
            if !(has_payload && has_tag && self.outbox.promise(promised_bytes)) {
                self.request = (self.input != Flow::Ended).then_some((request, has_begun));
                return has_payload;
            }
            let is_last = request.pass(&piece);
            let payload = self.take(piece.payload.len());
            let tag = tags.submit(piece.command, |buffer| {
                buffer[piece.payload].copy_from_slice(payload);
                buffer[piece.zeros].fill(0);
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
        while let Some(outcome) = self.steps.front().and_then(|step| tags.collect(step.tag))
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

    fn record(&mut self, step: Step, outcome: Result<&[u8], IoError>) {
        self.outbox.redeem(step.promised_bytes);
        step.begins.into_iter().for_each(|cookie| self.outbox.begin(cookie));
        match step.refusal.map_or(outcome.map_err(|_| EIO), Err) {
            Ok(buffer) => self.outbox.append(&buffer[step.answer]),
            Err(errno) if self.outbox.fail(errno) => {}
            Err(_) => self.break_off(),
        }
        if step.is_last {
            self.outbox.end();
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
                Ok(more @ 1..) => self.unread.end += more,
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
