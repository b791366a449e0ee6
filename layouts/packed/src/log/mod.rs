//! The log: keeps track of which strips and rows are in use, and of how much of each is live.
//!
//! A strip of data goes through these states:
//!
//! ```text
//!          ┌───────── in the stage ─────────┐
//! free ──▶ open ──▶ full ──▶ being written ──▶ stored ──too many donors die──▶ lost
//!  ▲                 │ ▲──a WRITE fails──┘       │                               │
//!  └─────────────────┴──── no object is live ────┴───────────────────────────────┘
//! ```
//!
//! Every change to the state file's index and tables goes through the one [`Log`], behind a lock.
//! No method blocks or allocates, so a queue never waits long for that lock.
//!
//! | File | Job |
//! |---|---|
//! | `mod.rs` | Looks pages up, and changes the index |
//! | `stage.rs` | Opens and closes strips, and turns full strips into stripes |
//! | `groups.rs` | Adds and removes groups and their slabs |
//! | `slab_move.rs` | Follows a slab that is being copied to another donor |
//! | `victims.rs` | Chooses the next stripe for the cleaner |
//! | `recover.rs` | Counts everything again from the state file, and checks the invariants |
//!
//! Invariants:
//!
//! - The index points only to strips that are not free, and the counts of live bytes agree with it.
//! - A strip leaves the stage only once its whole stripe has arrived (P1).
//! - A row is written only while none of its strips is live, so a stored stripe never changes.

mod groups;
mod recover;
mod slab_move;
mod stage;
mod victims;

use std::ops::Range;

pub(crate) use self::groups::{Group, GroupSummary};
use self::slab_move::SlabMove;
use self::stage::Stage;
pub(crate) use self::stage::{NewStripe, OpenStrip, Writer};
pub(crate) use self::victims::{Purpose, Victim};
use crate::columns::Stripe;
use crate::object::{ALIGNMENT, Object, StripId, object_bytes};
use crate::state::{Entry, Place, State};

pub(crate) struct Log {
    state: State,
    /// The size of the live objects in each strip, by the strip's number. It is counted in units of
    /// [`ALIGNMENT`], which halves the RAM that this takes.
    live_units: Box<[u16]>,
    /// How many strips' numbers are free, and where the search for the next one starts.
    free_strips: usize,
    next_strip: usize,
    /// How many strips are in the state [`Place::Lost`].
    lost_strips: usize,
    stage: Stage,
    /// The groups, by number.
    groups: Box<[Option<Box<Group>>]>,
    slab_move: Option<SlabMove>,
    /// The groups at which the searches for a free row and for a stripe to clean start. They move
    /// on each time, which spreads the load over the donors.
    next_group_to_write: usize,
    next_group_to_clean: usize,
    /// The group and the row that the scrub takes next.
    next_to_scrub: (usize, usize),
    /// The most live bytes that the groups have room for.
    limit_bytes: u64,
    /// Whether the pool has more room, as far as the controller knows.
    pub(crate) supply: Supply,
    /// The live bytes beyond which the controller wants to be polled at once, to get more room.
    pub(crate) alarm_bytes: u64,
    /// True if some queue's write is waiting for a buffer or for room.
    has_waiting_writes: bool,
    pub(crate) totals: Totals,
    /// The threads that have new work. Whoever holds the lock wakes them after releasing it.
    pub(crate) wakes: Wakes,
}

/// The volume's figures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals {
    /// The size of all live objects.
    pub(crate) live_bytes: u64,
    /// How many pages are written, how many of those are objects, and how many are lost.
    pub(crate) written_pages: u64,
    pub(crate) object_pages: u64,
    pub(crate) lost_pages: u64,
    /// The size of the objects that front ends, and the cleaner, have appended in this worker.
    pub(crate) appended_bytes: u64,
    pub(crate) cleaned_bytes: u64,
    /// How many slabs this worker has copied to other donors.
    pub(crate) moved_slabs: u64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Wakes {
    pub(crate) front_queues: bool,
    pub(crate) background: bool,
    pub(crate) controller: bool,
}

/// What a page held at one moment. Two versions are equal only if the page has the same content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Version {
    /// These four bytes, repeated.
    Filled(u32),
    Lost,
    Object(Object),
}

/// Where a page is to be read from.
#[expect(clippy::large_enum_variant, reason = "a queue thread may not allocate")]
pub(crate) enum Found {
    Filled(u32),
    Lost,
    /// The object was in the stage, and has been copied to the caller's buffer.
    Staged(Object),
    /// The object is in this column of this stripe.
    Stored(Object, Stripe, usize),
}

/// What the controller has found out about the pool's room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Supply {
    /// The volume wants no more room, or may be about to get it.
    Open,
    /// One survey has found no room. A donor that was slow to answer may still have some.
    Doubtful,
    /// The volume wants more room, and the pool has none.
    Full,
}

/// Why an object cannot be appended now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blocked {
    /// The stage has no free buffer. The write must wait for a stripe to reach its donors.
    Stage,
    /// The groups have room for only this many live bytes. The write may wait for another group.
    Room { limit_bytes: u64, is_doubtful: bool },
    /// The groups are full, and so is the pool.
    PoolFull,
}

impl Log {
    /// Looks `page` up. An object in the stage is copied to the start of `staged`.
    pub(crate) fn find(&self, page: u64, staged: &mut [u8]) -> Found {
        let object = match self.version(page) {
            Version::Filled(bytes) => return Found::Filled(bytes),
            Version::Lost => return Found::Lost,
            Version::Object(object) => object,
        };
        match self.state.place(object.strip.number) {
            Place::Staged(buffer) => {
                self.state.read_stage(buffer, object.offset, &mut staged[..object.bytes()]);
                Found::Staged(object)
            }
            Place::Stored { group, row, column, .. } => {
                Found::Stored(object, self.group(group).stripe(row), column)
            }
            Place::Lost | Place::Free => Found::Lost,
        }
    }

    pub(crate) fn version(&self, page: u64) -> Version {
        match self.state.entry(page) {
            Entry::Unwritten => Version::Filled(0),
            Entry::Filled(bytes) => Version::Filled(bytes),
            Entry::Lost => Version::Lost,
            Entry::Object { strip, offset, body_bytes } => {
                Version::Object(Object { page, strip: self.state.strip(strip), offset, body_bytes })
            }
        }
    }

    /// Checks that there is room for `page` to become an object of `bytes` (P2). A write that adds
    /// nothing always has room, and so does any while the volume stores no more than `--size`.
    pub(crate) fn admit(&mut self, page: u64, bytes: usize) -> Result<(), Blocked> {
        let (old_bytes, new_pages) = match self.state.entry(page) {
            Entry::Object { body_bytes, .. } => (object_bytes(body_bytes), 0),
            _ => (0, 1),
        };
        let added_bytes = bytes.saturating_sub(old_bytes) as u64;
        if added_bytes == 0
            || self.totals.live_bytes + added_bytes <= self.limit_bytes
            || self.totals.object_pages + new_pages <= self.state.spec.base_pages
        {
            return Ok(());
        }
        let is_first = !std::mem::replace(&mut self.has_waiting_writes, true);
        self.wakes.controller |= is_first && self.supply == Supply::Open;
        Err(match self.supply {
            Supply::Full => Blocked::PoolFull,
            supply => Blocked::Room {
                limit_bytes: self.limit_bytes,
                is_doubtful: supply == Supply::Doubtful,
            },
        })
    }

    /// Points the index at `entry`, unless `page` is no longer the `expected` version. Returns
    /// whether it did. An object must be in the stage by now.
    pub(crate) fn commit(&mut self, page: u64, entry: Entry, expected: Option<Version>) -> bool {
        let is_current = expected.is_none_or(|version| version == self.version(page));
        if is_current {
            self.replace(page, entry);
        }
        if self.totals.live_bytes > self.alarm_bytes {
            (self.alarm_bytes, self.wakes.controller) = (u64::MAX, true);
        }
        is_current
    }

    /// Makes `pages` unwritten.
    pub(crate) fn discard(&mut self, pages: Range<u64>) {
        for page in pages {
            if self.state.entry(page) != Entry::Unwritten {
                self.replace(page, Entry::Unwritten);
            }
        }
        self.wake_waiting_writes();
    }

    /// True while some entries of the index point to lost strips.
    pub(crate) fn has_lost_strips(&self) -> bool {
        self.lost_strips > 0
    }

    /// Marks those of `pages` as lost whose strips are, so that the strips' numbers can be reused.
    pub(crate) fn sweep_lost(&mut self, pages: Range<u64>) {
        for page in pages {
            if let Entry::Object { strip, .. } = self.state.entry(page)
                && self.state.place(strip) == Place::Lost
            {
                self.replace(page, Entry::Lost);
            }
        }
    }

    /// True if `strip` is on donors, and has a live object.
    pub(crate) fn is_stored(&self, strip: StripId) -> bool {
        self.state.strip(strip.number) == strip
            && matches!(self.state.place(strip.number), Place::Stored { .. })
    }

    /// Wakes the queues whose writes are waiting, if there are any.
    pub(crate) fn wake_waiting_writes(&mut self) {
        self.wakes.front_queues |= std::mem::take(&mut self.has_waiting_writes);
    }

    fn replace(&mut self, page: u64, entry: Entry) {
        let old = self.state.entry(page);
        self.state.set_entry(page, entry);
        self.count(entry, 1);
        self.count(old, -1);
        if let Entry::Object { strip, .. } = old
            && self.live_bytes(strip) == 0
        {
            self.release(strip);
        }
    }

    /// Adds `entry` to the counts if `sign` is 1, and takes it out if `sign` is -1.
    fn count(&mut self, entry: Entry, sign: i32) {
        let add = |total: &mut u64, more: i32| *total = total.wrapping_add_signed(more.into());
        add(&mut self.totals.written_pages, if entry == Entry::Unwritten { 0 } else { sign });
        add(&mut self.totals.lost_pages, if entry == Entry::Lost { sign } else { 0 });
        let Entry::Object { strip, body_bytes, .. } = entry else { return };
        let bytes = sign * i32::try_from(object_bytes(body_bytes)).unwrap_or(0);
        add(&mut self.totals.object_pages, sign);
        add(&mut self.totals.live_bytes, bytes);
        let units = sign * i32::try_from(object_bytes(body_bytes) / ALIGNMENT).unwrap_or(0);
        self.live_units[strip] =
            self.live_units[strip].wrapping_add_signed(units.try_into().unwrap_or(0));
        if let Place::Stored { group, row, .. } = self.state.place(strip) {
            self.group_mut(group).count(row, bytes);
        }
    }

    /// The size of the live objects in `strip`.
    fn live_bytes(&self, strip: usize) -> u32 {
        u32::try_from(usize::from(self.live_units[strip]) * ALIGNMENT).unwrap_or(u32::MAX)
    }

    /// Frees a strip that has no live object, unless it is still open or being written.
    fn release(&mut self, strip: usize) {
        let place = self.state.place(strip);
        if matches!(place, Place::Staged(_)) && !self.stage.remove_full(strip) {
            return;
        }
        self.state.set_place(strip, Place::Free);
        self.free_strips += 1;
        match place {
            Place::Staged(buffer) => self.stage.free_buffer(buffer),
            Place::Stored { group, row, column, .. } => self.remove_strip(group, row, column),
            Place::Lost => self.lost_strips -= 1,
            Place::Free => unreachable!("strip {strip} was freed twice"),
        }
        self.wake_waiting_writes();
    }

    fn group(&self, number: usize) -> &Group {
        self.groups[number].as_deref().expect("a group stays while its rows are in use")
    }

    fn group_mut(&mut self, number: usize) -> &mut Group {
        self.groups[number].as_deref_mut().expect("a group stays while its rows are in use")
    }

    /// Every group with its number, starting at number `first` and wrapping around.
    fn groups_from(&self, first: usize) -> impl Iterator<Item = (usize, &Group)> {
        let numbers = (first..self.groups.len()).chain(0..first.min(self.groups.len()));
        numbers.filter_map(|number| Some((number, self.groups[number].as_deref()?)))
    }
}
