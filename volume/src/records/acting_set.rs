//! Chooses a named volume's acting set, so that its next writer can tell which record is the
//! newest.
//!
//! Each record names an *acting set* of donors, and becomes *active* when all of them have stored
//! it. Only then may a write be acknowledged that depends on it. The *overlap set* is the donors
//! that are in the acting set of the active record and of every later one. Each new record must
//! name at least one donor of the overlap set.
//!
//! Suppose that a new writer fences the whole acting set of some record, and finds no later record
//! on those donors. The next record to become active would have had to be stored on one of them. So
//! none has become active, and none ever will. This takes no majority, so a volume can go on with a
//! single donor (G3, G10).
//!
//! [`RecordLog::start_again_on`] is the one exception, for a volume that has nothing left to lose.

use std::fmt;
use std::time::{Duration, Instant};

use swapmeet_protocol::{Identity, Kind, Refusal};
use swapmeet_queue::DonorIndex;

use super::RecordLog;
use crate::donors::{DonorEntry, DonorTable, Phase};

/// How long an acting donor may take to answer before the volume goes on without it.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// The timeout for a donor that the queues have lost too, and that is therefore probably dead.
const UNREACHABLE_ANSWER_TIMEOUT: Duration = Duration::from_millis(200);

/// Why no record can become active, that is, be stored by all of a valid acting set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RecordBlocker {
    /// No donor answers among the overlap set, of which every new record must name one. The list is
    /// the overlap set.
    Silent(Vec<Identity>),
    /// The volume has lost every donor of its overlap set, of which every new record must name one.
    /// Any of those donors may have let another writer in.
    Orphaned,
    /// A donor has said that this worker is no longer the volume's writer.
    Superseded(Refusal),
    /// A donor has told of a later claim, and this worker has yet to find out if it can resume.
    Displaced,
}

impl RecordLog {
    /// What keeps the next record from becoming active, if anything does.
    pub fn blocker(&self, donors: &DonorTable, now: Instant) -> Option<RecordBlocker> {
        let overlap = || donors.iter().filter(|&(donor, _)| self.is_in_overlap(donor));
        match &self.superseded {
            Some(refusal) => Some(RecordBlocker::Superseded(refusal.clone())),
            None if self.is_displaced => Some(RecordBlocker::Displaced),
            None if !self.has_acting_set() => None,
            None if overlap().any(|(donor, _)| self.answers(donor, donors, now)) => None,
            None if overlap().next().is_none() => Some(RecordBlocker::Orphaned),
            None => Some(RecordBlocker::Silent(
                overlap().map(|(_, it)| it.identity().clone()).collect(),
            )),
        }
    }

    /// Records for good that this worker is no longer the volume's writer, so that
    /// [`Self::blocker`] reports `refusal` from now on. Call it when a donor has refused a request
    /// because the volume was taken over or deleted.
    pub fn supersede(&mut self, refusal: Refusal) {
        self.superseded.get_or_insert(refusal);
    }

    /// Has [`Self::blocker`] report [`RecordBlocker::Displaced`] from now on.
    pub fn displace(&mut self) {
        self.is_displaced = true;
    }

    /// True if `donor` is to be in the acting set although it holds no slab.
    pub fn is_witness(&self, donor: DonorIndex) -> bool {
        self.witnesses.contains(&donor)
    }

    pub(crate) fn set_witnesses(&mut self, witnesses: Vec<DonorIndex>) {
        self.witnesses = witnesses;
    }

    /// True once a donor has said that the volume was taken over or deleted ([`Self::supersede`]).
    pub fn is_superseded(&self) -> bool {
        self.superseded.is_some()
    }

    /// True if the active record and every later one name `donor` in their acting sets.
    pub fn is_in_overlap(&self, donor: DonorIndex) -> bool {
        self.progress[donor.0].is_in_overlap
    }

    /// True if the volume's next writer is sure to find the copies on `donor`.
    pub fn is_findable(&self, donor: DonorIndex) -> bool {
        !self.has_acting_set() || self.is_in_overlap(donor)
    }

    /// True if the volume could go on with `donor` alone. If all others died now, it could take the
    /// next record, and so let writes be acknowledged.
    pub fn is_confirmed(&self, donor: DonorIndex, donors: &DonorTable, now: Instant) -> bool {
        !self.has_acting_set() || self.is_in_overlap(donor) && self.answers(donor, donors, now)
    }

    /// True if `donor` is serving, and answers its requests promptly.
    pub fn answers(&self, donor: DonorIndex, donors: &DonorTable, now: Instant) -> bool {
        let timeout =
            if self.is_reachable(donor) { ANSWER_TIMEOUT } else { UNREACHABLE_ANSWER_TIMEOUT };
        donors.is(donor, |it| it.phase() == Phase::Serving && it.answers_within(timeout, now))
    }

    /// True if `donor` should be sent a renewal at once. The acting set shrinks only after a donor
    /// that stays in it has answered a request which was sent after the others failed.
    pub fn needs_sign_of_life(&self, donor: DonorIndex, entry: &DonorEntry) -> bool {
        self.is_in_overlap(donor) && entry.heard_as_of() < self.doubt_since
    }

    /// Makes `donor` the whole overlap set (the donors of which each new record must name one), for
    /// a volume that has lost all of those. The caller must have reserved the volume's name on
    /// every donor of the pool, which shows that there is no other writer.
    pub fn start_again_on(&mut self, donor: DonorIndex) {
        self.progress[donor.0].is_in_overlap = true;
    }

    /// The acting set that a record made now would have. `None` if no record may be made.
    pub(super) fn choose_acting_set(
        &mut self,
        donors: &DonorTable,
        now: Instant,
    ) -> Option<Vec<DonorIndex>> {
        if !self.has_acting_set() {
            return Some(Vec::new());
        }
        let overlap = donors.select(|donor, _| self.is_in_overlap(donor));
        if self.is_sealed {
            return Some(overlap).filter(|overlap| !overlap.is_empty());
        }
        let held = self.map.copies_held();
        let is_wanted = |donor: DonorIndex| held[donor.0] > 0 || self.is_witness(donor);
        let is_fit = |donor: DonorIndex, entry: &DonorEntry| {
            // While a record is pending the acting set only shrinks, so one is sure to become
            // active.
            let may_join = !self.is_pending
                && self.is_reachable(donor)
                // A witness that an earlier writer has only listed may not have the volume at all.
                && (held[donor.0] > 0 || self.progress[donor.0].stored.is_some());
            self.answers(donor, donors, now)
                && (self.is_in_overlap(donor) || self.is_acting(entry) || may_join)
        };
        let mut chosen = donors.select(|donor, entry| is_fit(donor, entry) && is_wanted(donor));
        if !chosen.iter().any(|donor| overlap.contains(donor)) {
            chosen = donors
                .select(|it, entry| is_fit(it, entry) && (is_wanted(it) || overlap.contains(&it)));
        }
        // When donors fall silent, this host may be the one that is cut off, and must then stay
        // free to go on with any of them. So it drops none until another has answered since.
        let is_narrower = !overlap.iter().all(|donor| chosen.contains(donor));
        self.doubt_since = is_narrower.then(|| self.doubt_since.unwrap_or(now));
        let has_answered_since = |&donor: &DonorIndex| {
            chosen.contains(&donor) && donors.is(donor, |it| it.heard_as_of() >= self.doubt_since)
        };
        overlap.iter().any(has_answered_since).then_some(chosen)
    }

    /// True if the newest record names this donor in its acting set.
    pub(super) fn is_acting(&self, entry: &DonorEntry) -> bool {
        self.newest.acting_set().any(|it| it.incarnation == entry.identity().incarnation)
    }

    /// True for a named volume. No other kind has an acting set, since no other kind can get a
    /// writer on another host.
    fn has_acting_set(&self) -> bool {
        self.newest.kind == Kind::Named
    }

    /// True if every queue is connected to `donor`. A volume that is detaching has no queues, so
    /// every donor counts as reachable then.
    fn is_reachable(&self, donor: DonorIndex) -> bool {
        !self.has_queues || self.map.is_reachable(donor)
    }
}

impl fmt::Display for RecordBlocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Silent(donors) => {
                let names = Vec::from_iter(donors.iter().map(|it| it.name.as_str()));
                write!(f, "cannot reach {}", names.join(", "))
            }
            Self::Orphaned => f.write_str(
                "has lost every donor that could show that it is the only writer. Use `swapmeet \
                 detach --force`, and then `swapmeet attach --accept-loss`",
            ),
            Self::Displaced => f.write_str(
                "a tender or `swapmeet set` may have had the volume, and it has yet to be taken back",
            ),
            Self::Superseded(refusal) => write!(f, "{refusal}, so all I/O here fails"),
        }
    }
}
