//! Starts a named volume again on new donors, once it has lost every copy and is *orphaned*: it has
//! lost its whole overlap set, the donors of which one must store each new record (see
//! `volume/src/records/acting_set.rs`).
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
    /// True if the volume is served, and has lost all its data and every donor that could have
    /// stored its next record (its overlap set).
    pub fn must_start_again(&self, now: Instant) -> bool {
        !self.detach.has_begun()
            && self.record_blocker(now) == Some(RecordBlocker::Orphaned)
            && self.map.slabs().all(|slab| slab.copies().current.is_empty())
    }

    /// After each survey of the pool: starts to reserve the volume's name, if the volume [must
    /// start again](Self::must_start_again) and some donor has room.
    pub(super) fn reserve_name_if_orphaned(&mut self, now: Instant) {
        if self.must_start_again(now) && self.first_donor().is_some() && !self.is_reserving {
            self.is_reserving = true;
            self.tasks.push(Task::ReserveName(self.record().name.clone()));
        }
    }

    /// Handles the outcome of a [`Task::ReserveName`]. If the name `is_reserved`, adds one donor
    /// with room, and makes a record that names that donor as the only acting donor.
    pub(super) fn start_again(&mut self, is_reserved: bool, now: Instant) {
        self.is_reserving = false;
        let first = self.first_donor().filter(|_| is_reserved && self.must_start_again(now));
        let Some(identity) = first.cloned() else { return };
        // If this donor was dropped from the volume (`Phase::Dismissed`), it has had no record
        // since, and can simply be added again.
        self.donors.remove(|entry| *entry.identity() == identity);
        let (planner, mut cx) = self.planning(now);
        let Some(donor) = planner.enlist(&identity, &mut cx) else { return };
        log::warn!("every donor of the volume is gone, so it starts again on donor {identity}");
        self.records.start_again_on(donor);
        self.append_record(&[donor]);
    }

    /// A donor from the last survey of the pool that has room, and that can be sent a record at
    /// once.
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
