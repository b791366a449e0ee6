//! Follows the one slab that is being copied to another donor, strip by strip.
//!
//! ```text
//! begin ──no stripe is being written──▶ copy each stored strip ──▶ the new slab replaces the old
//!   └──────────── a link is down, a transfer fails, or the controller cancels: given up
//! ```
//!
//! The group takes no new stripes meanwhile, so a strip that has been copied stays right. Writes
//! may be waiting for that group, so the background queue ends the move by itself either way. It
//! must not wait for the control thread, which may in turn be waiting for swap.

use swapmeet_queue::DonorIndex;
use swapmeet_volume::Location;

use super::Log;

pub(super) struct SlabMove {
    group: usize,
    column: usize,
    target: Location,
    /// The first row that has yet to be copied.
    row: usize,
    /// True once the READ of that row has begun. The transfers of an earlier move, which may end
    /// late, must not count for this one.
    has_begun: bool,
}

impl Log {
    /// Starts to move the slab in `column` of a group to the empty slab `target`. Returns false if
    /// the group is not in service, or lacks that column.
    pub(crate) fn begin_move(&mut self, group: usize, column: usize, target: Location) -> bool {
        let can_move = (self.groups[group].as_ref())
            .is_some_and(|it| !it.is_retiring && it.members.has(column));
        if can_move {
            self.group_mut(group).is_moving = true;
            self.slab_move = Some(SlabMove { group, column, target, row: 0, has_begun: false });
            self.wakes.background = true;
        }
        can_move
    }

    pub(crate) fn is_moving(&self) -> bool {
        self.slab_move.is_some()
    }

    /// Ends the move, if there is one. Unless it was complete, the group keeps its old slab.
    pub(crate) fn end_move(&mut self) {
        if let Some(SlabMove { group, .. }) = self.slab_move.take() {
            self.group_mut(group).is_moving = false;
            (self.wakes.controller, self.wakes.background) = (true, true);
        }
    }

    /// Where to read the next strip from. Completes the move if no strip is left.
    pub(crate) fn move_source(&mut self, up: &impl Fn(DonorIndex) -> bool) -> Option<Location> {
        let &SlabMove { group: number, column, target, row, .. } = self.slab_move.as_ref()?;
        let group = Some(self.group(number)).filter(|it| !it.has_row_in_flight())?;
        let has_strip =
            |&row: &usize| group.rows[row].live_bytes > 0 && !group.rows[row].missing.has(column);
        let next = (row..group.rows.len()).find(has_strip);
        if !group.members_on(up).has(column) || !up(target.donor) {
            self.end_move();
            return None;
        }
        let Some(row) = next else {
            self.state.replace_slab(number, column, target);
            self.group_mut(number).slabs[column] = target;
            self.totals.moved_slabs += 1;
            self.end_move();
            return None;
        };
        let stripe = group.stripe(row);
        self.slab_move = Some(SlabMove { group: number, column, target, row, has_begun: true });
        Some(Location { donor: stripe.donor(column), region: stripe.address(column, 0) })
    }

    /// Where to write the strip that has been read, unless its move has ended.
    pub(crate) fn move_target(&self) -> Option<Location> {
        let &SlabMove { group, target, row, .. } =
            self.slab_move.as_ref().filter(|it| it.has_begun)?;
        Some(Location {
            region: target.region.offset(self.group(group).stripe(row).offset),
            ..target
        })
    }

    /// Goes on to the next row, because the strip has arrived.
    pub(crate) fn strip_moved(&mut self) {
        if let Some(it) = self.slab_move.as_mut().filter(|it| it.has_begun) {
            (it.row, it.has_begun) = (it.row + 1, false);
        }
    }
}
