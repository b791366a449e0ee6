//! Starts a named volume again on new donors, once it has lost its overlap set and every copy.
//!
//! With an empty overlap set no record may become active, because any of the lost donors may have
//! let another writer in. But a volume with no copy left is in the position of `create
//! --if-missing`, and follows the same rule: every donor of the pool must answer that it knows no
//! other writer's volume of this name, and must reserve the name. The first record goes out while
//! that reservation lasts.

use std::time::Instant;

use swapmeet_allocator::Offer;
use swapmeet_protocol::{DonorInfo, Identity};
use swapmeet_volume::{Phase, RecordBlocker, Task};

use super::MirrorController;

impl MirrorController {
    /// True if the volume is served, and has neither an overlap set nor any data left.
    pub fn must_start_again(&self, now: Instant) -> bool {
        !self.detach.has_begun()
            && self.record_blocker(now) == Some(RecordBlocker::Orphaned)
            && self.map.slabs().all(|slab| slab.copies().current.is_empty())
    }

    /// After each survey: asks for the name, if the volume needs it and some donor has room.
    pub(super) fn reserve_name_if_orphaned(&mut self, now: Instant) {
        if self.must_start_again(now) && self.first_donor().is_some() && !self.is_reserving {
            self.is_reserving = true;
            self.tasks.push(Task::ReserveName(self.record().name.clone()));
        }
    }

    /// Takes the outcome of a [`Task::ReserveName`].
    pub(super) fn start_again(&mut self, is_reserved: bool, now: Instant) {
        self.is_reserving = false;
        let first = self.first_donor().filter(|_| is_reserved && self.must_start_again(now));
        let Some(identity) = first.cloned() else { return };
        // If this donor was dismissed, it has had no record since, and can simply be enlisted
        // again.
        self.donors.remove(|entry| *entry.identity() == identity);
        let (planner, mut cx) = self.planning(now);
        let Some(donor) = planner.enlist(&identity, &mut cx) else { return };
        log::warn!("every donor of the volume is gone, so it starts again on donor {identity}");
        self.records.start_again_on(donor);
        self.append_record(&[donor]);
    }

    /// A donor from the last survey that has room, and that can be sent a record at once.
    fn first_donor(&self) -> Option<&Identity> {
        let is_fit = |donor: &&DonorInfo| {
            let offer = Offer::of(donor, self.map.geometry.slab_bytes(), &self.record().zone);
            offer.free_slabs > 0
                && !self.pool.is_forgotten(donor.identity.incarnation)
                && self.donors.find(donor.identity.incarnation).is_none_or(|(_, entry)| {
                    entry.pending().is_none()
                        && (entry.phase() == Phase::Serving || !entry.is_connected())
                })
        };
        self.pool.donors().iter().find(is_fit).map(|donor| &donor.identity)
    }
}
