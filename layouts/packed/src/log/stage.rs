//! Opens and closes the strips in the stage, and turns full strips into stripes.
//!
//! A stripe is put together only when it is written, from whichever strips are full. So after a
//! failed write its strips can go to a group of any width.

use std::collections::VecDeque;

use swapmeet_queue::DonorIndex;

use super::{Blocked, Log, Supply};
use crate::columns::{Columns, Stripe};
use crate::object::StripId;
use crate::spec::{LAST_RESORT_FILL, MAX_DATA_STRIPS, MAX_FILL};
use crate::state::Place;

/// The buffers of the stage that are free or full. The rest are open or being written.
pub(super) struct Stage {
    pub(super) free: Vec<usize>,
    /// The numbers of the full strips, oldest first.
    pub(super) full: VecDeque<usize>,
}

/// A strip to which one thread appends objects. Only that thread touches its unused part.
pub(crate) struct OpenStrip {
    pub(crate) id: StripId,
    pub(crate) buffer: usize,
    pub(crate) used_bytes: usize,
}

/// Who wants to open a strip.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writer {
    /// A front end's queue, which must leave the cleaner its reserve of buffers.
    Front,
    Cleaner,
}

/// A stripe that is being written. Its strips stay in the stage until [`Log::end_stripe`].
pub(crate) struct NewStripe {
    pub(crate) stripe: Stripe,
    /// The stage's buffer for each column of data.
    pub(crate) buffers: [usize; MAX_DATA_STRIPS],
    strips: [usize; MAX_DATA_STRIPS],
    group: usize,
    row: usize,
}

impl Stage {
    /// A stage of `buffers` buffers, none of which is free or full yet.
    pub(super) fn with_capacity(buffers: usize) -> Self {
        Self { free: Vec::with_capacity(buffers), full: VecDeque::with_capacity(buffers) }
    }

    pub(super) fn free_buffer(&mut self, buffer: usize) {
        self.free.push(buffer);
    }

    /// Takes `strip` out of the full strips. Returns false if it is not among them.
    pub(super) fn remove_full(&mut self, strip: usize) -> bool {
        let position = self.full.iter().position(|&it| it == strip);
        position.and_then(|it| self.full.remove(it)).is_some()
    }
}

impl Log {
    /// Opens an empty strip.
    pub(crate) fn open_strip(&mut self, writer: Writer) -> Result<OpenStrip, Blocked> {
        let reserve = if writer == Writer::Front { self.state.spec.reserved_strips() } else { 0 };
        if self.strips_to_open() <= reserve {
            // Waiting is of no use if groups have been lost, so that the rest are too full to be
            // cleaned, and the pool cannot replace them. Within `--size`, a write still waits (P2).
            let is_hopeless = self.supply == Supply::Full
                && self.totals.object_pages > self.state.spec.base_pages
                && self.totals.live_bytes * MAX_FILL > self.limit_bytes * LAST_RESORT_FILL
                && self.groups_from(0).all(|(_, group)| !group.has_row_in_flight());
            self.wakes.background |= !std::mem::replace(&mut self.has_waiting_writes, true);
            return Err(if is_hopeless { Blocked::PoolFull } else { Blocked::Stage });
        }
        while self.state.place(self.next_strip) != Place::Free {
            self.next_strip = (self.next_strip + 1) % self.state.strip_count();
        }
        let buffer = self.stage.free.pop().ok_or(Blocked::Stage)?;
        let id = self.state.renew_strip(self.next_strip);
        self.state.set_place(id.number, Place::Staged(buffer));
        self.free_strips -= 1;
        Ok(OpenStrip { id, buffer, used_bytes: 0 })
    }

    /// Closes a strip, so that it can become part of a stripe.
    pub(crate) fn close_strip(&mut self, strip: OpenStrip) {
        self.queue_full(strip.id.number);
        self.wakes.background = true;
    }

    /// Takes a free row and enough full strips to fill it. The row is in a group where the stripe
    /// gets as much parity as it can from the donors that are `up`.
    pub(crate) fn begin_stripe(&mut self, up: &impl Fn(DonorIndex) -> bool) -> Option<NewStripe> {
        self.stage.full.front()?;
        let (number, _) = (self.groups_from(self.next_group_to_write))
            .filter(|(_, group)| group.free_rows() > 0 && group.takes_writes(up))
            .min_by_key(|(_, group)| std::cmp::Reverse(group.members_on(up).len() - group.data()))
            .filter(|(_, group)| group.data() <= self.stage.full.len())?;
        self.next_group_to_write = number + 1;
        let group = self.group_mut(number);
        let row = group.take_free_row()?;
        // The group counts as incomplete from now on, and not only once the stripe is stored. A
        // donor that comes back meanwhile must not make the volume look healthy.
        group.set_missing(row, group.members - group.members_on(up));
        let stripe = group.stripe(row);
        let (mut strips, mut buffers) = ([0; MAX_DATA_STRIPS], [0; MAX_DATA_STRIPS]);
        for (column, strip) in self.stage.full.drain(..stripe.data).enumerate() {
            let Place::Staged(buffer) = self.state.place(strip) else {
                unreachable!("full strip {strip} is not in the stage")
            };
            (strips[column], buffers[column]) = (strip, buffer);
        }
        Some(NewStripe { stripe, buffers, strips, group: number, row })
    }

    /// Ends the writing of a stripe. If all of it `has_arrived`, its strips leave the stage.
    /// Otherwise they wait for another row.
    pub(crate) fn end_stripe(&mut self, new: NewStripe, has_arrived: bool) {
        let NewStripe { stripe, buffers, strips, group, row } = new;
        let head = self.state.head(group);
        // Some of the group's slabs may have been given up or replaced while the stripe was on its
        // way.
        let missing =
            (Columns::all_of(head.shape) - stripe.present) | self.group(group).rows[row].missing;
        let is_stored = has_arrived && (head.members - missing).len() >= stripe.data;
        for (column, &strip) in strips[..stripe.data].iter().enumerate() {
            let live_bytes = self.live_bytes(strip);
            if is_stored && live_bytes > 0 {
                self.state.set_place(strip, Place::Stored { group, row, column, missing });
                self.group_mut(group).add_strip(row, column, strip, live_bytes);
                self.stage.free_buffer(buffers[column]);
            } else {
                self.queue_full(strip);
            }
        }
        self.group_mut(group).end_write(row, missing);
        self.wake_waiting_writes();
    }

    /// How many more strips can be opened now. Each needs a buffer and a number.
    pub(super) fn strips_to_open(&self) -> usize {
        self.stage.free.len().min(self.free_strips)
    }

    /// True if even the cleaner has too few buffers to go on with, so that only another group can
    /// empty the stage.
    pub(crate) fn is_stage_stuck(&self) -> bool {
        self.stage.free.len() < self.state.spec.cleaning_strips()
            && self
                .groups_from(0)
                .all(|(_, it)| it.is_retiring || it.free_rows() == 0 && !it.has_row_in_flight())
    }

    pub(super) fn queue_full(&mut self, strip: usize) {
        self.stage.full.push_back(strip);
        if self.live_bytes(strip) == 0 {
            self.release(strip);
        }
    }
}
