//! Finds witnesses for a named volume that is being detached.
//!
//! A *witness* is an acting donor that keeps the volume's record, and none of its slabs. With two
//! acting donors, neither can tell whether the other is dead or only cut off. With a third, any two
//! can go on: see `pool/quorum.rs`. Witnesses are optional, so a detach waits only briefly for
//! them.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use swapmeet_protocol::{DonorInfo, Duty, Identity, Incarnation, Kind};
use swapmeet_queue::DonorIndex;

use crate::donors::{DonorEntry, DonorTable, Phase};
use crate::pool_view::PoolView;
use crate::records::RecordLog;

/// How long a detach waits for witnesses to be found and to store the record.
const DEADLINE: Duration = Duration::from_secs(2);

/// One detach's search for witnesses.
#[derive(Default)]
pub struct Witnesses {
    since: Option<Instant>,
    /// The donors that have been chosen, whether or not they have proved fit.
    tried: BTreeSet<Incarnation>,
}

impl Witnesses {
    /// Chooses witnesses until the acting set is large enough, and tells `records` of them. Returns
    /// true while the detach should wait, for a survey of the pool or for the acting set to grow.
    pub fn recruit(
        &mut self,
        donors: &mut DonorTable,
        records: &mut RecordLog,
        pool: &PoolView,
        now: Instant,
    ) -> bool {
        if records.newest().kind != Kind::Named {
            return false;
        }
        let since = *self.since.get_or_insert(now);
        let (is_late, held) = (now >= since + DEADLINE, records.map().copies_held());
        let is_fit = |donor: DonorIndex, entry: &DonorEntry| {
            let is_coming =
                entry.phase() == Phase::Enlisting || records.answers(donor, donors, now);
            !entry.is_leaving() && if is_late { records.is_in_overlap(donor) } else { is_coming }
        };
        let holders = donors.select(|it, _| held[it.0] > 0 && records.answers(it, donors, now));
        let wanted = records.newest().wanted_acting_donors().saturating_sub(holders.len());
        let mut chosen = donors.select(|donor, entry| held[donor.0] == 0 && is_fit(donor, entry));
        chosen.sort_by_key(|&donor| !records.is_in_overlap(donor));
        chosen.truncate(wanted);
        while chosen.len() < wanted
            && !is_late
            && let Some(identity) = self.choose(donors, pool, now)
            && let Some(donor) = donors.enlist(identity, now)
        {
            records.donor_added(donor);
            chosen.push(donor);
        }
        let is_searching = chosen.len() < wanted && !pool.was_surveyed_since(since);
        let is_joining = !holders.iter().chain(&chosen).all(|&it| records.is_in_overlap(it));
        records.set_witnesses(chosen);
        !is_late && (is_searching || is_joining)
    }

    /// A donor that the volume does not use yet, in another zone than those that it does if
    /// possible.
    fn choose<'a>(
        &mut self,
        donors: &DonorTable,
        pool: &'a PoolView,
        now: Instant,
    ) -> Option<&'a Identity> {
        let is_fit =
            |DonorInfo { identity: Identity { incarnation, .. }, duty, .. }: &&DonorInfo| {
                *duty == Duty::Lending
                    && pool.admits(*incarnation, now)
                    && donors.find(*incarnation).is_none()
                    && !self.tried.contains(incarnation)
            };
        let rank = |it: &&DonorInfo| {
            let sharers =
                donors.listed().filter(|(_, other)| other.identity().zone == it.identity.zone);
            (sharers.count(), it.held_bytes)
        };
        let chosen = &pool.donors().iter().filter(is_fit).min_by_key(rank)?.identity;
        self.tried.insert(chosen.incarnation);
        Some(chosen)
    }
}
