//! Leaves a named volume for its next writer.
//!
//! The witnesses of a record active are given the checksums, and then a last record that names the
//! very same witnesses and no host. A claim replaces it on all of them that live before a byte is
//! written. So whoever finds it on even one has found the newest record, and checksums that hold.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use swapmeet_protocol::Identity;
use swapmeet_queue::DonorIndex;

use super::MirrorController;
use super::acting_set::RecordBlocker;
use super::market::Urgency;
use super::seat::{DonorEntry, Phase};
use crate::driver::Task;
use crate::map::Slab;

/// How far a volume has come in ending. Once it has begun, it is never served again.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DetachPhase {
    /// It is being served.
    NotBegun,
    /// Its queues are gone.
    Begun,
    /// Its witnesses have its checksums, and may have been told that it is detached.
    Sealed,
}

impl MirrorController {
    /// How far it has come.
    pub fn ending(&self) -> DetachPhase {
        self.ending
    }

    /// The queues have ended, that of repair too.
    pub fn begin_ending(&mut self) {
        if self.ending == DetachPhase::NotBegun {
            self.ending = DetachPhase::Begun;
            self.market.expect_change();
            self.disconnect_all();
            self.save_restart_state();
        }
    }

    /// Whether there is nothing more that it can do.
    pub fn has_ended(&self, now: Instant) -> bool {
        let has_it = |seat: &DonorEntry| seat.stored == Some(self.record.sequence);
        let is_done = |(donor, seat): (_, &DonorEntry)| match seat.phase {
            Phase::Dismissed => {
                self.news_for(seat).is_none() || !seat.is_prompt(DonorEntry::PATIENCE, now)
            }
            _ => !seat.is_in_overlap || has_it(seat) || !self.answers(donor, now),
        };
        matches!(
            self.record_blocker(now),
            Some(RecordBlocker::Orphaned | RecordBlocker::Superseded(_))
        ) || self.record.host.is_none()
            && self.seated().any(|(_, seat)| seat.is_in_overlap && has_it(seat))
            && self.seated().all(is_done)
    }

    /// The donors that do not answer, and that it cannot end without.
    pub(crate) fn awaited(&self, now: Instant) -> Vec<Identity> {
        if let Some(RecordBlocker::Silent(core)) = self.record_blocker(now) {
            return core;
        }
        let slabs = self.map.slabs().map(Slab::copies);
        let stranded =
            Vec::from_iter(slabs.filter(|it| it.on(|it| self.answers(it, now)).is_empty()));
        let is_needed = |donor| stranded.iter().any(|it| !it.on(|it| it == donor).is_empty());
        self.seated().filter(|it| is_needed(it.0)).map(|(_, it)| it.identity.clone()).collect()
    }

    /// Takes the place of planning. Nothing is rebuilt, so donors with no current copy are let go.
    pub(super) fn wind_up(&mut self, now: Instant) {
        self.map.slabs().for_each(Slab::cancel_rebuild);
        let held = self.copies_held();
        for donor in self.seats_where(|donor, seat| held[donor.0] == 0 && !seat.is_in_overlap) {
            self.dismiss(donor);
        }
        // A donor that it needs may have been forgotten, and then others know.
        let is_needy = !self.awaited(now).is_empty();
        self.tasks
            .extend(self.market.wants_survey(is_needy, Urgency::High, now).then_some(Task::Survey));

        let core = self.seats_where(|_, seat| seat.is_in_overlap);
        let is_saved = |slab: Slab<'_>| {
            let copies = slab.copies();
            copies.current.is_empty() || !self.witnessed(&copies).is_empty()
        };
        if self.ending == DetachPhase::Begun
            && !self.is_pending
            && self.is_recorded()
            && !core.is_empty()
            && core.iter().all(|&donor| self.unsaved_slab(donor).is_none())
            && self.map.slabs().all(is_saved)
        {
            self.ending = DetachPhase::Sealed;
            self.make_record(&core);
        }
    }

    /// The next slab whose checksums the donor should be given.
    pub(super) fn unsaved_slab(&self, donor: DonorIndex) -> Option<usize> {
        let seat = self.seats[donor.0].as_ref();
        let seat = seat.filter(|seat| seat.is_in_overlap && self.ending == DetachPhase::Begun)?;
        let is_held = |&slab: &usize| !self.map.slab(slab).copies().on(|it| it == donor).is_empty();
        (seat.saved_slabs..self.map.geometry.slabs()).find(is_held)
    }
}
