//! The steps by which a named volume is left for its next writer.
//!
//! ```text
//! NotBegun ──the queues end──▶ Begun ──the acting donors have the checksums──▶ Sealed
//! ```
//!
//! The *acting donors* are those that must store each record before it counts. Once sealed, the
//! volume makes a last record that names the same acting donors and no host. A new writer replaces
//! that record on a quorum of them before it writes a byte (`pool/quorum.rs`). So whoever finds it
//! on a quorum has found the newest record, and checksums that are still right.
//!
//! Invariants: the phase never goes back, not even in a new worker. A record names no host only
//! once the volume is sealed, and all such records of one detach have the same acting set.

use std::collections::BTreeSet;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use swapmeet_protocol::Identity;
use swapmeet_queue::DonorIndex;

use crate::donors::{DonorEntry, DonorTable, Phase};
use crate::records::{ANSWER_TIMEOUT, RecordBlocker, RecordLog};
use crate::slab_map::{SlabMap, SlabSnapshot};

/// How far a detach has come. The state file stores this, so the order of the variants is fixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DetachPhase {
    /// The volume is being served.
    NotBegun,
    /// The queues are gone, and the checksums are being saved on the acting donors.
    Begun,
    /// The acting donors have the checksums, and may have been told that the volume is detached.
    Sealed,
}

/// The progress of a detach.
pub struct Detach {
    phase: DetachPhase,
    /// By [`DonorIndex`]: the donor has the checksums of its slabs below this number.
    saved_slabs: Vec<usize>,
    /// The acting donors that have lost the volume since it was sealed.
    lost: BTreeSet<DonorIndex>,
}

impl Detach {
    /// Resumes a detach at `phase`. Tells `records` what that phase implies: that the queues have
    /// ended, and in [`DetachPhase::Sealed`] that records name no host.
    pub fn resume(phase: DetachPhase, records: &mut RecordLog) -> Self {
        if phase != DetachPhase::NotBegun {
            records.queues_ended();
        }
        if phase == DetachPhase::Sealed {
            records.seal();
        }
        Self { phase, saved_slabs: vec![0; records.map().max_donors()], lost: BTreeSet::new() }
    }

    /// How far the detach has come.
    pub fn phase(&self) -> DetachPhase {
        self.phase
    }

    /// True once the volume is no longer served.
    pub fn has_begun(&self) -> bool {
        self.phase != DetachPhase::NotBegun
    }

    /// Begins the detach, once all queues have ended. Returns false if it had begun already.
    pub fn begin(&mut self, records: &mut RecordLog) -> bool {
        let is_new = !self.has_begun();
        if is_new {
            self.phase = DetachPhase::Begun;
            records.queues_ended();
        }
        is_new
    }

    /// The next slab whose checksums `donor` should be given.
    pub fn next_slab_to_save(&self, donor: DonorIndex, records: &RecordLog) -> Option<usize> {
        if self.phase != DetachPhase::Begun || !records.is_in_overlap(donor) {
            return None;
        }
        let is_held = |&slab: &usize| records.map().snapshot(slab).donors().any(|it| it == donor);
        (self.saved_slabs[donor.0]..records.map().slab_count()).find(is_held)
    }

    /// Records that `donor` has stored the checksums of `slab`.
    pub fn saved(&mut self, donor: DonorIndex, slab: usize) {
        self.saved_slabs[donor.0] = slab + 1;
    }

    /// Moves on to [`DetachPhase::Sealed`] if the active record is up to date and every slab's
    /// checksums are saved. If so, returns the acting set of the last record, which the caller must
    /// then append.
    pub fn seal(
        &mut self,
        donors: &DonorTable,
        records: &mut RecordLog,
    ) -> Option<Vec<DonorIndex>> {
        let overlap = donors.select(|donor, _| records.is_in_overlap(donor));
        let is_findable = |slab: SlabSnapshot| {
            !slab.has_current_copy() || slab.donors().any(|donor| records.is_findable(donor))
        };
        let is_ready = self.phase == DetachPhase::Begun
            && !records.is_pending()
            && records.is_up_to_date()
            && !overlap.is_empty()
            && overlap.iter().all(|&donor| self.next_slab_to_save(donor, records).is_none())
            && snapshots(records.map()).all(is_findable);
        is_ready.then(|| {
            self.phase = DetachPhase::Sealed;
            records.seal();
            overlap
        })
    }

    /// Notes that `donor` has lost the volume, and returns true if it must stay in the acting set.
    ///
    /// That donor may have been dropped by the next writer. A last record without it would have a
    /// smaller quorum, which that writer's claim need not have reached.
    pub fn keeps_lost_donor(
        &mut self,
        donor: DonorIndex,
        donors: &DonorTable,
        records: &RecordLog,
    ) -> bool {
        let is_fixed = self.phase == DetachPhase::Sealed && records.is_in_overlap(donor);
        self.lost.extend(is_fixed.then_some(donor));
        is_fixed
            && donors.iter().any(|(it, _)| records.is_in_overlap(it) && !self.lost.contains(&it))
    }

    /// True if the detach can do nothing more: the donors that answer have the last record, or no
    /// record can ever become active.
    pub fn is_done(&self, donors: &DonorTable, records: &RecordLog, now: Instant) -> bool {
        let is_informed = |(donor, entry): (_, &DonorEntry)| match entry.phase() {
            Phase::Dismissed => {
                records.record_for(donor, entry).is_none()
                    || !entry.answers_within(ANSWER_TIMEOUT, now)
            }
            _ => {
                !records.is_in_overlap(donor)
                    || records.has_newest(donor)
                    || !records.answers(donor, donors, now)
            }
        };
        matches!(
            records.blocker(donors, now),
            Some(RecordBlocker::Orphaned | RecordBlocker::Superseded(_))
        ) || records.newest().host.is_none()
            && donors.iter().any(|(it, _)| records.is_in_overlap(it) && records.has_newest(it))
            && donors.iter().all(is_informed)
    }

    /// The donors that do not answer, and without which the detach cannot finish.
    pub fn awaited(&self, donors: &DonorTable, records: &RecordLog, now: Instant) -> Vec<Identity> {
        if let Some(RecordBlocker::Silent(overlap)) = records.blocker(donors, now) {
            return overlap;
        }
        let mut needed = BTreeSet::new();
        for slab in snapshots(records.map()) {
            if !slab.donors().any(|donor| records.answers(donor, donors, now)) {
                needed.extend(slab.donors());
            }
        }
        needed.into_iter().filter_map(|donor| Some(donors.get(donor)?.identity().clone())).collect()
    }

    /// # Panics
    /// If an invariant of this module does not hold.
    pub fn check_invariants(&self, records: &RecordLog) {
        assert!(
            records.newest().host.is_some() || self.phase == DetachPhase::Sealed,
            "a record says that the volume is detached, and its checksums are not saved"
        );
    }
}

fn snapshots(map: &dyn SlabMap) -> impl Iterator<Item = SlabSnapshot> {
    (0..map.slab_count()).map(|slab| map.snapshot(slab))
}
