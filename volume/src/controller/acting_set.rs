//! Chooses a named volume's witnesses, so that its next writer can tell that a record is the newest.
//!
//! A record comes into *force* when all the witnesses that it names have it. Only then may a write
//! be acknowledged that depends on it. The *core* is the donors that every record has named since
//! the last one active, that one included, and each new record must name one of them.
//!
//! Now let somebody fence all the witnesses of some record, and find no later one on them. The next
//! record to come into force would have to be on one of those very donors. So none has, and none
//! ever will. That takes no majority, and the volume goes on with a single donor (G3, G10).
//!
//! `orphaned.rs` has the one exception, for a volume that has nothing left to lose.

use std::fmt;
use std::time::{Duration, Instant};

use swapmeet_protocol::{Identity, Refusal};
use swapmeet_queue::DonorIndex;

use super::MirrorController;
use super::ending::DetachPhase;
use super::seat::{DonorEntry, Phase};
use crate::map::{Copies, CopySet};

/// How long a witness may take to answer if the queues have lost it.
const SHORT_PATIENCE: Duration = Duration::from_millis(200);

/// Why no record can come into force.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RecordBlocker {
    /// None of the core answers.
    Silent(Vec<Identity>),
    /// None is left. Any of them may have let another writer in, and nobody could tell.
    Orphaned,
    /// A donor says that this is the volume's writer no more.
    Superseded(Refusal),
}

impl MirrorController {
    /// What is in the way of the next record, if anything is.
    pub fn record_blocker(&self, now: Instant) -> Option<RecordBlocker> {
        let core = || self.seated().filter(|(_, seat)| seat.is_in_overlap);
        match &self.superseded {
            Some(refusal) => Some(RecordBlocker::Superseded(refusal.clone())),
            None if !self.map.is_durable || core().any(|(it, _)| self.answers(it, now)) => None,
            None if core().next().is_none() => Some(RecordBlocker::Orphaned),
            None => {
                Some(RecordBlocker::Silent(core().map(|(_, it)| it.identity.clone()).collect()))
            }
        }
    }

    /// Those that a record made now would name, unless none may be made.
    pub(super) fn choose_witnesses(&mut self, now: Instant) -> Option<Vec<DonorIndex>> {
        let core = self.seats_where(|_, seat| seat.is_in_overlap);
        if !self.map.is_durable {
            return Some(Vec::new());
        } else if self.ending == DetachPhase::Sealed {
            return Some(core).filter(|core| !core.is_empty());
        }
        let held = self.copies_held();
        let is_fit = |donor: DonorIndex, seat: &DonorEntry| {
            // While a record is on its way the witnesses only get fewer, so one is sure to arrive.
            let may_join = !self.is_pending && self.is_linked(donor);
            self.answers(donor, now) && (seat.is_in_overlap || self.is_witness(seat) || may_join)
        };
        let mut chosen = self.seats_where(|donor, seat| is_fit(donor, seat) && held[donor.0] > 0);
        if !chosen.iter().any(|donor| core.contains(donor)) {
            chosen = self
                .seats_where(|it, seat| is_fit(it, seat) && (held[it.0] > 0 || seat.is_in_overlap));
        }

        // If this host is the one that is cut off, it must stay free to go on with any of them.
        let is_narrower = !core.iter().all(|donor| chosen.contains(donor));
        self.doubt_since = is_narrower.then(|| self.doubt_since.unwrap_or(now));
        let has_answered_since = |(donor, seat): (_, &DonorEntry)| {
            seat.is_in_overlap && chosen.contains(&donor) && seat.heard_as_of >= self.doubt_since
        };
        self.seated().any(has_answered_since).then_some(chosen)
    }

    /// Whether the latest record names it.
    pub(super) fn is_witness(&self, seat: &DonorEntry) -> bool {
        self.record.acting_set().any(|it| it.incarnation == seat.identity.incarnation)
    }

    /// Those of `copies` that the next writer is sure to find.
    pub(super) fn witnessed(&self, copies: &Copies) -> CopySet {
        let is_in_overlap =
            |it: DonorIndex| self.seats[it.0].as_ref().is_some_and(|seat| seat.is_in_overlap);
        copies.on(|donor| !self.map.is_durable || is_in_overlap(donor))
    }

    /// Those of `copies` with which alone the volume could go on: each one's donor could take the
    /// next record, and so let writes be acknowledged, if all the others died now.
    pub(crate) fn confirmed(&self, copies: &Copies, now: Instant) -> CopySet {
        self.witnessed(copies) & copies.on(|donor| !self.map.is_durable || self.answers(donor, now))
    }

    pub(super) fn answers(&self, donor: DonorIndex, now: Instant) -> bool {
        let patience = if self.is_linked(donor) { DonorEntry::PATIENCE } else { SHORT_PATIENCE };
        let seat = self.seats[donor.0].as_ref();
        seat.is_some_and(|seat| seat.phase == Phase::Serving && seat.is_prompt(patience, now))
    }

    /// A volume that is ending has no queues to ask.
    fn is_linked(&self, donor: DonorIndex) -> bool {
        self.ending != DetachPhase::NotBegun || self.map.reachability(donor).is_whole()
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
            Self::Superseded(refusal) => write!(f, "{refusal}, so all I/O here fails"),
        }
    }
}
