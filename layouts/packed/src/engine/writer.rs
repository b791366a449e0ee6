//! Writes pages: compresses each, and appends it to the queue's open strip.
//!
//! A write needs no donor. It waits only for a buffer of the stage, or for room in the groups.

use std::time::{Duration, Instant};

use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_transport::Tag;

use crate::appender::Appender;
use crate::codec::Compressor;
use crate::log::{Blocked, Version, Writer};
use crate::state::Entry;
use crate::store::Store;

/// How long writes wait for room while no new group comes. The controller usually says much sooner
/// that the pool is full, but it may itself be held up by the lack of memory.
const ROOM_TIMEOUT: Duration = Duration::from_secs(10);
/// A wait for room is over once no write has lacked room for this long.
const ROOM_WAIT_GAP: Duration = Duration::from_secs(2);

pub(super) struct PageWriter {
    appender: Appender,
    body: Box<[u8]>,
    /// The command and the page that `body` holds, and its length, if that page had to wait. The
    /// page is then not compressed again at each attempt.
    held: Option<(Tag, u64, usize)>,
    room_wait: Option<RoomWait>,
}

/// A time during which writes have lacked room, and the volume has not grown.
#[derive(Clone, Copy)]
struct RoomWait {
    limit_bytes: u64,
    since: Instant,
    last: Instant,
}

/// One page to write.
pub(super) struct PageWrite<'a> {
    pub(super) tag: Tag,
    pub(super) page: u64,
    pub(super) bytes: &'a [u8],
    /// The version that the page must still have, if the bytes were made from it.
    pub(super) expected: Option<Version>,
}

pub(super) enum Written {
    Done,
    /// The page is no longer the expected version, and has been left as it is.
    Changed,
    /// The page must be written again later.
    Blocked,
    /// Like `Blocked`, but the room that the page waits for will probably not come.
    Doubtful,
    NoSpace,
}

impl PageWriter {
    pub(super) fn new() -> Self {
        let (appender, body) = (Appender::new(Writer::Front), vec![0; PAGE_BYTES].into());
        Self { appender, body, held: None, room_wait: None }
    }

    pub(super) fn write(
        &mut self,
        PageWrite { tag, page, bytes, expected }: PageWrite<'_>,
        store: &Store,
        compressor: &mut Compressor,
        now: Instant,
    ) -> Written {
        let committed = match (self.held.take(), repeated_word(bytes)) {
            (_, Some(word)) => {
                Ok(store.with_log(|log| log.commit(page, Entry::Filled(word), expected)))
            }
            (held, None) => {
                let length = match held {
                    Some((held_tag, held_page, length)) if (held_tag, held_page) == (tag, page) => {
                        length
                    }
                    _ => compressor.compress(bytes, &mut self.body),
                };
                let appended = self.appender.append(store, page, &self.body[..length], expected);
                self.held = appended.is_err().then_some((tag, page, length));
                appended
            }
        };
        match committed {
            Ok(true) => Written::Done,
            Ok(false) => Written::Changed,
            Err(Blocked::Stage) => Written::Blocked,
            Err(Blocked::Room { limit_bytes, is_doubtful }) if self.may_wait(limit_bytes, now) => {
                if is_doubtful {
                    Written::Doubtful
                } else {
                    Written::Blocked
                }
            }
            Err(Blocked::Room { .. } | Blocked::PoolFull) => Written::NoSpace,
        }
    }

    /// Drops any compressed page of the command with this `tag`, which has ended.
    pub(super) fn forget(&mut self, tag: Tag) {
        self.held.take_if(|(held_tag, ..)| *held_tag == tag);
    }

    fn may_wait(&mut self, limit_bytes: u64, now: Instant) -> bool {
        let goes_on =
            |it: &RoomWait| it.limit_bytes >= limit_bytes && now < it.last + ROOM_WAIT_GAP;
        let since = self.room_wait.filter(goes_on).map_or(now, |it| it.since);
        self.room_wait = Some(RoomWait { limit_bytes, since, last: now });
        now < since + ROOM_TIMEOUT
    }
}

/// The four bytes that `page` repeats, if it does.
fn repeated_word(page: &[u8]) -> Option<u32> {
    let first = page.first_chunk()?;
    (page[4..] == page[..page.len() - 4]).then_some(u32::from_le_bytes(*first))
}
