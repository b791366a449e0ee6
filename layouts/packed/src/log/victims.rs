//! Chooses the *victim*: the next stripe whose live objects the cleaner appends again.
//!
//! Cleaning waits until free rows run short, because each stripe has more dead objects the longer
//! it is left. A victim is chosen only if the stage has the buffers for all of it, so the cleaner
//! never waits halfway, and needs nothing from the pool.

use swapmeet_queue::{DonorIndex, to_usize};

use super::Log;
use super::groups::{Group, Row};
use crate::columns::{Columns, Stripe};
use crate::object::StripId;
use crate::spec::{BUSY_FILL, LAST_RESORT_FILL, MAX_DATA_STRIPS};

/// Cleaning starts when the free rows have room for fewer than this many stripes.
const FREE_STRIPES: usize = 4;
/// The search for the emptiest stripe ends after this many rows if it has found a good one.
const SAMPLE_ROWS: usize = 2048;
/// The search ends after this many rows unless writes depend on it and it has found nothing. It
/// holds the log's lock, and a large volume has millions of rows.
const MAX_SAMPLE_ROWS: usize = 8 * SAMPLE_ROWS;

/// Why a stripe is emptied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To gain the room of its dead objects.
    Room,
    /// Its group is retiring, it lacks a strip, or one of its objects has failed to open.
    Move,
    /// It is its turn to be checked. Writing it again also renews its parity.
    Scrub,
}

pub(crate) struct Victim {
    pub(crate) stripe: Stripe,
    /// The strip in each column of data that has live objects.
    pub(crate) strips: [Option<StripId>; MAX_DATA_STRIPS],
    /// True if an object of the stripe has failed to open, so that every strip may be needed.
    pub(crate) is_suspect: bool,
}

impl Log {
    /// The stripe to empty for `purpose`, if there is one that the donors which are `up` can give.
    pub(crate) fn victim(
        &mut self,
        purpose: Purpose,
        up: &impl Fn(DonorIndex) -> bool,
    ) -> Option<Victim> {
        let (number, row) = match purpose {
            Purpose::Room => self.victim_for_room(up),
            _ if self.strips_to_open() < self.state.spec.reserved_strips() => None,
            Purpose::Move => self.victim_to_move(up),
            Purpose::Scrub => self.victim_to_scrub(up),
        }?;
        let group = self.group(number);
        let mut strips = [None; MAX_DATA_STRIPS];
        for (column, strip) in group.rows[row].strips() {
            strips[column] = Some(self.state.strip(strip));
        }
        Some(Victim { stripe: group.stripe(row), strips, is_suspect: group.rows[row].is_suspect })
    }

    /// How many stripes are stored.
    pub(crate) fn stripe_count(&self) -> usize {
        self.groups_from(0).map(|(_, group)| group.rows.len() - group.free_rows()).sum()
    }

    /// True if the donor of every slab is `up`.
    pub(crate) fn reaches_all(&self, up: &impl Fn(DonorIndex) -> bool) -> bool {
        self.groups_from(0).all(|(_, group)| group.members_on(up) == group.members)
    }

    fn victim_for_room(&mut self, up: &impl Fn(DonorIndex) -> bool) -> Option<(usize, usize)> {
        let spec = self.state.spec;
        let writable =
            self.groups_from(0).filter(|(_, it)| it.free_rows() > 0 && it.takes_writes(up));
        let free_places: usize = writable.map(|(_, group)| group.free_rows() * group.data()).sum();
        let lacks_numbers = self.free_strips <= spec.reserved_strips();
        let worst_fill = if free_places == 0 || lacks_numbers {
            LAST_RESORT_FILL
        } else if free_places < self.stage.full.len() + FREE_STRIPES * spec.max_data_strips() {
            BUSY_FILL
        } else {
            return None;
        };

        let (mut emptiest, mut seen_rows, mut last_seen) = (None::<(u64, usize, usize)>, 0, 0);
        let groups = self.groups_from(self.next_group_to_clean);
        for (number, group) in groups.filter(|(_, it)| lacks_numbers || it.takes_writes(up)) {
            let (reachable, usable_bytes) =
                (group.members_on(up), group.data() as u64 * spec.usable_strip_bytes());
            for (place, row) in group.rows.iter().enumerate() {
                let fill = (100 * u64::from(row.live_bytes)).div_ceil(usable_bytes);
                if fill <= worst_fill
                    && emptiest.is_none_or(|(least, ..)| fill < least)
                    && can_empty(group, row, reachable)
                {
                    emptiest = Some((fill, number, place));
                }
            }
            (seen_rows, last_seen) = (seen_rows + group.rows.len(), number);
            let enough_rows = match emptiest {
                Some((..=BUSY_FILL, ..)) => SAMPLE_ROWS,
                None if worst_fill == LAST_RESORT_FILL => usize::MAX,
                _ => MAX_SAMPLE_ROWS,
            };
            if seen_rows >= enough_rows {
                break;
            }
        }
        self.next_group_to_clean = emptiest.map_or(last_seen, |(_, number, _)| number) + 1;
        let (_, number, row) = emptiest?;
        let live_bytes = u64::from(self.group(number).rows[row].live_bytes);
        let needed = to_usize(live_bytes.div_ceil(spec.usable_strip_bytes()));
        (needed <= self.strips_to_open()).then_some((number, row))
    }

    fn victim_to_move(&self, up: &impl Fn(DonorIndex) -> bool) -> Option<(usize, usize)> {
        self.groups_from(0).find_map(|(number, group)| {
            // A stripe that lacks a strip is written again only once that would get it more.
            let reachable = group.members_on(up);
            let mendable =
                if reachable == group.members { group.incomplete() } else { Columns::NONE };
            if !group.is_retiring && group.suspect_rows == 0 && mendable.is_empty() {
                return None;
            }
            let should_move = |row: &Row| {
                (group.is_retiring || row.is_suspect || !(row.missing & mendable).is_empty())
                    && can_empty(group, row, reachable)
            };
            Some((number, group.rows.iter().position(should_move)?))
        })
    }

    fn victim_to_scrub(&mut self, up: &impl Fn(DonorIndex) -> bool) -> Option<(usize, usize)> {
        // The scrub waits while any donor is out of reach, since a stripe that it wrote again could
        // get less parity than it has.
        if !self.reaches_all(up) {
            return None;
        }
        let (first, first_row) = self.next_to_scrub;
        let stored_from = |number: usize, start: usize| {
            let mut rows = self.groups.get(number)?.as_ref()?.rows.iter().enumerate().skip(start);
            Some((number, rows.find(|(_, row)| row.live_bytes > 0)?.0))
        };
        let (number, row) = stored_from(first, first_row)
            .or_else(|| self.groups_from(first + 1).find_map(|(it, _)| stored_from(it, 0)))?;
        self.next_to_scrub = (number, row + 1);
        Some((number, row))
    }
}

/// True if `row` holds a stripe, and the `reachable` members are enough to empty it. A suspect
/// stripe needs all its strips, since nothing is given up while one of them could still rebuild it.
fn can_empty(group: &Group, row: &Row, reachable: Columns) -> bool {
    row.live_bytes > 0
        && match row.is_suspect {
            true => (group.members - row.missing - reachable).is_empty(),
            false => group.can_read(row, reachable),
        }
}
