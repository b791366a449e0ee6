//! Starts a named volume again on new donors, once it has lost every witness and every copy.
//!
//! No record can come into force without a witness, because any of the lost ones may have let
//! another writer in. But with no copy left, this is the case of `create --if-missing`, and the same
//! rule is safe: every donor of the pool must answer that it knows no other writer's volume of this
//! name, and must reserve the name. The first record then goes out while that reservation lasts.

use std::time::Instant;

use swapmeet_allocator::Offer;
use swapmeet_protocol::DonorInfo;

use super::MirrorController;
use super::acting_set::RecordBlocker;
use super::ending::DetachPhase;
use super::seat::Phase;
use crate::driver::Task;

impl MirrorController {
    /// Whether it has neither a witness nor any data left.
    pub fn must_start_again(&self, now: Instant) -> bool {
        self.ending == DetachPhase::NotBegun
            && self.record_blocker(now) == Some(RecordBlocker::Orphaned)
            && self.map.slabs().all(|slab| slab.copies().current.is_empty())
    }

    /// After each survey: asks for the name, if the volume needs it and some donor has room.
    pub(super) fn seek_to_start_again(&mut self, now: Instant) {
        if self.must_start_again(now) && self.first_witness().is_some() && !self.is_reserving {
            self.is_reserving = true;
            self.tasks.push(Task::ReserveName(self.record.name.clone()));
        }
    }

    /// Takes the outcome of a [`Task::ReserveName`].
    pub(super) fn start_again(&mut self, is_reserved: bool, now: Instant) {
        self.is_reserving = false;
        let place = self.first_witness().filter(|_| is_reserved && self.must_start_again(now));
        let Some(place) = place else { return };
        let identity = self.market.donors[place].identity.clone();
        // One that was dismissed has had no record since, and can simply be taken on again.
        for seat in &mut self.seats {
            seat.take_if(|seat| seat.identity == identity && !seat.is_listed());
        }
        let Some(donor) = self.seat_for(place, now) else { return };
        log::warn!("every donor of the volume is gone, so it starts again on donor {identity}");
        self.seats[donor.0].iter_mut().for_each(|seat| seat.is_in_overlap = true);
        self.make_record(&[donor]);
    }

    /// The place in the market of a donor that has room, and that can be asked at once.
    fn first_witness(&self) -> Option<usize> {
        let is_fit = |donor: &DonorInfo| {
            let offer = Offer::of(donor, self.map.geometry.slab_bytes(), &self.record.zone);
            let mut seats = self.seated().filter(|(_, seat)| seat.identity == donor.identity);
            offer.free_slabs > 0
                && !self.market.is_forgotten(donor.identity.incarnation)
                && seats.all(|(_, seat)| {
                    seat.errand.is_none() && (seat.phase == Phase::Serving || !seat.is_connected)
                })
        };
        self.market.donors.iter().position(is_fit)
    }
}
