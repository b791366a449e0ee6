//! Decides whether a command has reached enough of a volume's donors to trust its record (G10).
//!
//! A record that names a host needs its whole acting set: see `records/acting_set.rs`. One that
//! says that the volume is detached needs only a *quorum*. With `f` for
//! `Record::dispensable_donors`, more than `f` acting donors must answer, and at most `f` may be
//! silent. The rest are known to have lost the volume.
//!
//! A claim replaces the record on all the acting donors that it reaches, and so on all but `f` of
//! those that live. Any later quorum includes one of them, and finds the newer record.

use std::collections::BTreeSet;

use swapmeet_protocol::{Bytes, Identity, Record, SlabCopy};

use super::lock::Locked;
use super::lock::Presence::{self, Away, Gone, Here};
use crate::error::VolumeError;

/// The donors that a safe claim (the takeover of a volume) needs, and cannot reach or has lost.
pub(super) struct MissingDonors {
    /// The missing acting donors, any of which may have or have had a later record.
    acting_set: Vec<Identity>,
    /// The donors that do not answer and have the only current copies of some slabs.
    holders: Vec<Identity>,
    pub(super) stranded_slabs: u64,
}

impl Locked {
    /// Fails if the volume was never fully created or imported, or if the claim lacks donors that
    /// it needs, unless it `accepts_loss`.
    pub(super) fn check_donors(&self, accepts_loss: bool) -> Result<(), VolumeError> {
        let is_gone = |copy: &SlabCopy| self.presence_of(copy.donor) == Gone;
        let lacks_slabs = self.record.slabs.iter().any(|copies| copies.iter().all(is_gone))
            && self.missing_donors().is_none();
        // A creation that has reached too few donors leaves no quorum.
        let lacks_donors = self.record.host.is_none()
            && !self.is_known_detached()
            && self.pool.absences().is_none();
        if (lacks_slabs || lacks_donors && !accepts_loss) && self.record.is_unused() {
            return Err(VolumeError::Unfinished(self.record.name.clone()));
        } else if (lacks_slabs || lacks_donors) && self.record.is_as_imported() && !accepts_loss {
            return Err(VolumeError::PartlyImported(self.record.name.clone()));
        }
        let Some(missing_donors) = self.missing_donors().filter(|_| !accepts_loss) else {
            return Ok(());
        };
        let needed = || missing_donors.acting_set.iter().chain(&missing_donors.holders);
        // Advise `swapmeet forget` only where it would help. Forgetting an acting donor helps only
        // if the other acting donors show that the volume is detached.
        let may_forget = missing_donors.acting_set.is_empty() || self.is_known_detached();
        let error = if may_forget { VolumeError::NeedsDonors } else { VolumeError::Unproven };
        Err(error(self.record.name.clone(), list(needed())))
    }

    /// The donors that a safe claim lacks, if any. An acting donor that has lost the volume counts
    /// as missing too, unless the others show that the volume is detached.
    pub(super) fn missing_donors(&self) -> Option<MissingDonors> {
        let has_quorum = self.is_known_detached()
            && self.acting_set(Away).count() <= self.record.dispensable_donors();
        let away = self.acting_set(Away).filter(|_| !has_quorum);
        let gone = self.acting_set(Gone).filter(|_| !self.is_known_detached());
        let acting_set = away.chain(gone).cloned().collect();
        let mut missing_donors =
            MissingDonors { acting_set, holders: Vec::new(), stranded_slabs: 0 };
        let mut holders = BTreeSet::new();
        for copies in &self.record.slabs {
            let current = |presence| {
                copies
                    .iter()
                    .filter(move |it| it.is_current && self.presence_of(it.donor) == presence)
            };
            if current(Here).next().is_none() && current(Away).next().is_some() {
                missing_donors.stranded_slabs += 1;
                holders.extend(current(Away).map(|copy| usize::from(copy.donor)));
            }
        }
        missing_donors.holders.extend(holders.into_iter().map(|it| self.record.donors[it].clone()));
        (!missing_donors.acting_set.is_empty() || missing_donors.stranded_slabs > 0)
            .then_some(missing_donors)
    }

    /// True if the record says that the volume is detached, and so many acting donors answer that a
    /// later claim would have reached one of them.
    pub(super) fn is_known_detached(&self) -> bool {
        self.record.host.is_none()
            && self.acting_set(Here).count() > self.record.dispensable_donors()
    }

    /// The acting donors that have the given `presence`.
    fn acting_set(&self, presence: Presence) -> impl Iterator<Item = &Identity> {
        self.record.acting_set().filter(move |donor| self.presence(donor) == presence)
    }

    pub(super) fn presence_of(&self, donor: u16) -> Presence {
        self.presence(&self.record.donors[usize::from(donor)])
    }
}

impl MissingDonors {
    /// Logs what may be lost by going on without these donors.
    pub(super) fn warn(&self, record: &Record) {
        if !self.acting_set.is_empty() {
            let writer = record.host.as_ref().map_or("a later writer", |host| host.name.as_str());
            log::warn!(
                "whatever {writer} wrote only to {} is lost, and pages may be of different ages. If \
                 it is still running, stop it. Check the data before you trust it",
                list(&self.acting_set)
            );
        }
        if self.stranded_slabs > 0 {
            log::warn!(
                "{} is lost, and reading it fails: only {} had it",
                Bytes(self.stranded_slabs * record.layout.slab_bytes()),
                list(&self.holders)
            );
        }
    }
}

pub(super) fn list<'a>(donors: impl IntoIterator<Item = &'a Identity>) -> String {
    let donors = BTreeSet::from_iter(donors.into_iter().map(Identity::to_string));
    Vec::from_iter(donors).join(", ")
}
