//! The groups of slabs, and the stripes in their rows.
//!
//! ```text
//! a row:    free ──▶ being written ──▶ stored ──its last live object dies──▶ free
//! a group:  in service ──retire──▶ retiring ──the cleaner has emptied it──▶ removed
//! ```
//!
//! A group is *broken* once it has fewer slabs than columns of data. It then retires for good.

use swapmeet_protocol::GroupShape;
use swapmeet_protocol::limits::MAX_GROUP_SLABS;
use swapmeet_queue::{DonorIndex, to_usize};
use swapmeet_volume::Location;

use super::{Log, Supply};
use crate::columns::{Columns, Stripe};
use crate::object::StripId;
use crate::spec::{MAX_DATA_STRIPS, MAX_FILL};
use crate::state::{GroupHead, Place};

/// The value in [`Row::strips`] for a column that has no live strip.
const NO_STRIP: u32 = u32::MAX;

pub(crate) struct Group {
    shape: GroupShape,
    /// The columns whose slabs the volume still has.
    pub(super) members: Columns,
    pub(super) slabs: [Location; MAX_GROUP_SLABS],
    pub(super) rows: Box<[Row]>,
    free: Vec<usize>,
    rows_in_flight: usize,
    pub(super) live_bytes: u64,
    /// By column: how many stripes were written without it, or are being so.
    rows_missing: [usize; MAX_GROUP_SLABS],
    /// How many stored stripes have had an object that failed to open.
    pub(super) suspect_rows: usize,
    /// True if the group gets no new stripes, and the cleaner is to empty it.
    pub(super) is_retiring: bool,
    /// True while the group gets no new stripes, because one of its slabs is being copied.
    pub(super) is_moving: bool,
}

#[derive(Clone)]
pub(super) struct Row {
    /// The number of the strip in each column of data.
    strips: [u32; MAX_DATA_STRIPS],
    /// The size of the row's live objects. A row holds a stripe exactly while this is not 0.
    pub(super) live_bytes: u32,
    /// The columns that the stripe was written without.
    pub(super) missing: Columns,
    /// True if an object here has failed to open, so that the stripe should be written again.
    pub(super) is_suspect: bool,
    /// True while a stripe is being written here.
    is_in_flight: bool,
}

/// What the controller sees of a group.
#[derive(Clone, Copy)]
pub(crate) struct GroupSummary {
    pub(crate) number: usize,
    pub(crate) shape: GroupShape,
    pub(crate) members: Columns,
    /// The members that some stripe was written without.
    pub(crate) incomplete: Columns,
    pub(crate) donors: [DonorIndex; MAX_GROUP_SLABS],
    /// How many strips of data the group has room for.
    pub(crate) strips: u64,
    pub(crate) live_bytes: u64,
    pub(crate) has_suspect_rows: bool,
    pub(crate) is_retiring: bool,
}

impl Group {
    /// The RAM that a group takes for each of its rows.
    pub(crate) const ROW_BYTES: u64 = (size_of::<Row>() + size_of::<usize>()) as u64;

    /// An empty group with these `slabs`, one for each column. This allocates, so call it without
    /// the log's lock.
    pub(crate) fn new(shape: GroupShape, slabs: &[Location], strip_bytes: usize) -> Box<Self> {
        let rows = to_usize(shape.slab_bytes) / strip_bytes;
        let empty = Row {
            strips: [NO_STRIP; _],
            live_bytes: 0,
            missing: Columns::NONE,
            is_suspect: false,
            is_in_flight: false,
        };
        Box::new(Self {
            shape,
            members: Columns::all_of(shape),
            slabs: std::array::from_fn(|column| slabs.get(column).copied().unwrap_or_default()),
            rows: vec![empty; rows].into(),
            free: (0..rows).rev().collect(),
            rows_in_flight: 0,
            live_bytes: 0,
            rows_missing: [0; _],
            suspect_rows: 0,
            is_retiring: false,
            is_moving: false,
        })
    }

    /// How many of the group's columns hold data.
    pub(super) fn data(&self) -> usize {
        self.shape.data.into()
    }

    pub(super) fn free_rows(&self) -> usize {
        self.free.len()
    }

    pub(super) fn has_row_in_flight(&self) -> bool {
        self.rows_in_flight > 0
    }

    /// The members whose donors pass `test`.
    pub(super) fn members_on(&self, test: &impl Fn(DonorIndex) -> bool) -> Columns {
        self.members.filter(|column| test(self.slabs[column].donor))
    }

    /// The members that some stripe was written without.
    pub(super) fn incomplete(&self) -> Columns {
        self.members.filter(|column| self.rows_missing[column] > 0)
    }

    /// True if a stripe that could be read back can be written here, to the donors that are `up`.
    pub(super) fn takes_writes(&self, up: &impl Fn(DonorIndex) -> bool) -> bool {
        !self.is_retiring && !self.is_moving && self.members_on(up).len() >= self.data()
    }

    pub(super) fn stripe(&self, row: usize) -> Stripe {
        let offset = self.shape.slab_bytes / self.rows.len() as u64 * row as u64;
        let present = self.members - self.rows[row].missing;
        Stripe { data: self.data(), present, slabs: self.slabs, offset }
    }

    /// True if every live object of `row` can be read or rebuilt from the `reachable` members.
    pub(super) fn can_read(&self, row: &Row, reachable: Columns) -> bool {
        let readable = reachable - row.missing;
        readable.len() >= self.data() || row.strips().all(|(column, _)| readable.has(column))
    }

    pub(super) fn take_free_row(&mut self) -> Option<usize> {
        let row = self.free.pop()?;
        self.rows[row].is_in_flight = true;
        self.rows_in_flight += 1;
        Some(row)
    }

    pub(super) fn add_strip(&mut self, row: usize, column: usize, strip: usize, live_bytes: u32) {
        self.rows[row].strips[column] = strip.try_into().unwrap_or(NO_STRIP);
        self.count(row, live_bytes.cast_signed());
    }

    /// Ends the write of `row`. The row is free again unless strips have been added to it.
    pub(super) fn end_write(&mut self, row: usize, missing: Columns) {
        self.rows[row].is_in_flight = false;
        self.rows_in_flight -= 1;
        if self.rows[row].live_bytes == 0 {
            self.set_missing(row, Columns::NONE);
            self.free.push(row);
        } else {
            self.set_missing(row, missing);
        }
    }

    pub(super) fn set_missing(&mut self, row: usize, missing: Columns) {
        let old = std::mem::replace(&mut self.rows[row].missing, missing);
        old.iter().for_each(|column| self.rows_missing[column] -= 1);
        missing.iter().for_each(|column| self.rows_missing[column] += 1);
    }

    /// Adds `bytes`, which may be negative, to the live bytes of `row`.
    pub(super) fn count(&mut self, row: usize, bytes: i32) {
        self.rows[row].live_bytes = self.rows[row].live_bytes.wrapping_add_signed(bytes);
        self.live_bytes = self.live_bytes.wrapping_add_signed(bytes.into());
    }

    /// Takes the rows that have strips off the list of free rows, after a new worker has added
    /// them.
    pub(super) fn find_free_rows(&mut self) {
        self.free.retain(|&row| self.rows[row].strips().next().is_none());
    }

    /// # Panics
    /// Unless each row is exactly one of free, being written and stored.
    pub(super) fn check_free_rows(&self) {
        assert!(self.free.iter().all(|&row| self.rows[row].live_bytes == 0), "a free row is live");
        let stored = self.rows.iter().filter(|row| row.live_bytes > 0).count();
        assert_eq!(self.free.len() + self.rows_in_flight + stored, self.rows.len());
    }

    fn strips(&self) -> u64 {
        (self.rows.len() * self.data()) as u64
    }

    fn is_broken(&self) -> bool {
        self.members.len() < self.data()
    }
}

impl Row {
    /// The column and the number of each strip that has live objects.
    pub(super) fn strips(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let strips = self.strips.into_iter().enumerate();
        strips.filter(|&(_, strip)| strip != NO_STRIP).map(|(column, it)| (column, it as usize))
    }
}

impl GroupSummary {
    /// How many of the group's columns hold data.
    pub(crate) fn data(&self) -> usize {
        self.shape.data.into()
    }

    /// The members whose donors pass `test`.
    pub(crate) fn members_on(&self, test: impl Fn(DonorIndex) -> bool) -> Columns {
        self.members.filter(|column| test(self.donors[column]))
    }
}

impl Log {
    /// Puts a new group into service under a vacant `number`.
    pub(crate) fn add_group(&mut self, number: usize, group: Box<Group>) {
        let Group { shape, members, .. } = *group;
        self.state.set_slabs(number, &group.slabs);
        self.state.set_head(number, GroupHead { shape, members, incomplete: Columns::NONE });
        (self.groups[number], self.supply) = (Some(group), Supply::Open);
        self.groups_changed();
    }

    /// Takes a group out of service, so that the cleaner empties it.
    pub(crate) fn retire(&mut self, number: usize) {
        self.group_mut(number).is_retiring = true;
        self.groups_changed();
    }

    /// Removes a retiring group if it is empty. Drop the result without the log's lock.
    pub(crate) fn remove_if_empty(&mut self, number: usize) -> Option<Box<Group>> {
        let group =
            self.groups[number].take_if(|it| it.is_retiring && it.free.len() == it.rows.len())?;
        self.state.set_head(number, GroupHead::default());
        Some(group)
    }

    /// Gives up the slab in `column` of a group, if the `others` are enough for every stripe.
    pub(crate) fn drop_spare_slab(&mut self, number: usize, column: usize, others: Columns) {
        let group = self.group(number);
        let left = (others & group.members) - group.incomplete() - Columns::one(column);
        if left.len() >= group.data() {
            self.drop_slabs(number, Columns::one(column));
        }
    }

    /// Gives up the slabs in `columns` of a group. Strips that cannot be rebuilt without them are
    /// lost.
    pub(crate) fn drop_slabs(&mut self, number: usize, columns: Columns) {
        let head = self.state.head(number);
        let members = head.members - columns;
        self.state.set_head(number, GroupHead { members, ..head });
        let group = self.group_mut(number);
        group.members = members;
        group.is_retiring |= group.is_broken();
        if (members - group.incomplete()).len() < group.data() {
            for row in 0..group.rows.len() {
                let Stripe { present, data, .. } = self.group(number).stripe(row);
                for (column, strip) in self.group(number).rows[row].strips() {
                    if present.len() < data && !present.has(column) {
                        self.lose_strip(self.state.strip(strip));
                    }
                }
            }
        }
        self.groups_changed();
    }

    /// Gives a group in service an empty `slab` for a `column` that it lacks. Every stripe there
    /// then counts as written without that column, so the cleaner writes it again.
    pub(crate) fn add_slab(&mut self, number: usize, column: usize, slab: Location) {
        if self.groups[number].as_ref().is_none_or(|it| it.is_retiring || it.members.has(column)) {
            return;
        }
        // The strips say that they lack the column before the group says that it has one, so that a
        // new worker never takes the empty slab for part of a stripe.
        for row in 0..self.group(number).rows.len() {
            let group = self.group_mut(number);
            if group.rows[row].live_bytes == 0 && !group.rows[row].is_in_flight {
                continue;
            }
            let missing = group.rows[row].missing | Columns::one(column);
            group.set_missing(row, missing);
            for (column, strip) in group.rows[row].strips() {
                self.state.set_place(strip, Place::Stored { group: number, row, column, missing });
            }
        }
        let group = self.group_mut(number);
        let parity = u8::try_from(column + 1).unwrap_or(0).saturating_sub(group.shape.data);
        group.shape.parity = group.shape.parity.max(parity);
        (group.slabs[column], group.members) = (slab, group.members | Columns::one(column));
        let (slabs, head) = (
            group.slabs,
            GroupHead {
                shape: group.shape,
                members: group.members,
                incomplete: group.incomplete(),
            },
        );
        self.state.set_slabs(number, &slabs);
        self.state.set_head(number, head);
        self.groups_changed();
    }

    /// Gives up the objects that are still live in a stored `strip`.
    pub(crate) fn lose_strip(&mut self, strip: StripId) {
        if self.is_stored(strip)
            && let Place::Stored { group, row, column, .. } = self.state.place(strip.number)
        {
            self.state.set_place(strip.number, Place::Lost);
            self.lost_strips += 1;
            let live_bytes = self.live_bytes(strip.number).cast_signed();
            self.group_mut(group).count(row, -live_bytes);
            self.remove_strip(group, row, column);
        }
    }

    /// Has the cleaner write the stripe of `strip` again, because an object there failed to open.
    pub(crate) fn suspect(&mut self, strip: StripId) {
        if self.is_stored(strip)
            && let Place::Stored { group, row, .. } = self.state.place(strip.number)
        {
            let group = self.group_mut(group);
            let was_suspect = std::mem::replace(&mut group.rows[row].is_suspect, true);
            group.suspect_rows += usize::from(!was_suspect);
            self.wakes.background = true;
        }
    }

    /// Appends a summary of each group to `out`, which must have the capacity for them all.
    pub(crate) fn summarise(&self, out: &mut Vec<GroupSummary>) {
        out.extend(self.groups_from(0).map(|(number, group)| GroupSummary {
            number,
            shape: group.shape,
            members: group.members,
            incomplete: group.incomplete(),
            donors: group.slabs.map(|slab| slab.donor),
            strips: group.strips(),
            live_bytes: group.live_bytes,
            has_suspect_rows: group.suspect_rows > 0,
            is_retiring: group.is_retiring,
        }));
    }

    /// True if some live object of a group needs more than the `reachable` members to be read.
    pub(crate) fn has_unreadable(&self, number: usize, reachable: Columns) -> bool {
        let group = self.group(number);
        (reachable - group.incomplete()).len() < group.data()
            && !group.rows.iter().all(|row| group.can_read(row, reachable))
    }

    /// Takes a dead or lost strip out of its row, and frees the row if that strip was its last.
    pub(super) fn remove_strip(&mut self, number: usize, row: usize, column: usize) {
        let group = self.group_mut(number);
        group.rows[row].strips[column] = NO_STRIP;
        if group.rows[row].strips().next().is_some() {
            return;
        }
        group.set_missing(row, Columns::NONE);
        group.suspect_rows -= usize::from(std::mem::take(&mut group.rows[row].is_suspect));
        group.free.push(row);
        let is_emptied = group.is_retiring && group.live_bytes == 0;
        self.wakes.controller |= is_emptied;
        self.wakes.background |= !self.stage.full.is_empty();
    }

    pub(super) fn groups_changed(&mut self) {
        let in_service = self.groups_from(0).filter(|(_, group)| !group.is_retiring);
        let strips: u64 = in_service.map(|(_, group)| group.strips()).sum();
        self.limit_bytes = strips * self.state.spec.usable_strip_bytes() * MAX_FILL / 100;
        self.wakes.background = true;
        self.wake_waiting_writes();
    }
}
