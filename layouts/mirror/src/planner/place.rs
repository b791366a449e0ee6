//! Finds a donor for each slab that needs a copy.

use std::time::Instant;

use swapmeet_allocator::{Offer, place_copy};
use swapmeet_protocol::{DonorInfo, Duty, Kind};
use swapmeet_queue::DonorIndex;
use swapmeet_volume::{DonorEntry, RecordBlocker, Task, Urgency};

use super::{Candidate, Context, Need, Planner, Review, WantedGrant};
use crate::map::Provisioning;

/// How many grants to plan in one poll. Each donor is asked for one slab at a time, so there is no
/// need to look further ahead.
const MAX_GRANTS: usize = 16;

impl Planner {
    /// The task for a survey (asking every donor for its room and price), if the volume needs
    /// anything from the pool and one is due.
    pub(crate) fn survey(&self, review: &Review, cx: &mut Context<'_>) -> Option<Task> {
        // A donor that is away may have been declared dead with `swapmeet forget`, which only other
        // donors can say.
        let is_needy = review.has_credit
            || !review.needs.is_empty()
            || cx.donors.listed().any(|(_, it)| it.is_away(cx.now));
        let gets_adverts =
            cx.donors.iter().any(|(donor, _)| cx.records.answers(donor, cx.donors, cx.now));
        let urgency =
            if gets_adverts && self.demand.is_none() { Urgency::Low } else { Urgency::High };
        cx.pool.survey(is_needy, urgency, cx.now)
    }

    /// Chooses donors for the needs of `review`, adds the new ones to the donor table, and returns
    /// the grants to ask for.
    pub(crate) fn place(
        &mut self,
        Review { mut needs, .. }: Review,
        cx: &mut Context<'_>,
    ) -> Vec<WantedGrant> {
        // An orphaned volume has lost every donor that could make its next record active. So it can
        // make no record, and could not add a donor.
        let is_orphaned = cx.records.blocker(cx.donors, cx.now) == Some(RecordBlocker::Orphaned);
        let candidates = if is_orphaned { Vec::new() } else { self.candidates(cx) };
        let is_fresh = cx.pool.is_fresh();
        let is_certain = is_fresh && is_survey_complete(cx);
        if self.demand.is_none() || !self.can_grow(&candidates, cx.pool.growth_room, is_certain) {
            needs.retain(|need| need.copies.provisioning == Provisioning::Offered);
        }
        let (mut grants, mut unplaced) = (Vec::new(), Vec::new());
        for need in needs {
            match self.choose(&need, &candidates, cx).and_then(|it| self.enlist(&it.identity, cx)) {
                Some(donor) => grants.push(WantedGrant { donor, slab: need.slab }),
                None if need.costly_donor.is_some() => _ = self.moves.remove(&need.slab),
                None if need.copies.provisioning == Provisioning::Offered => unplaced.push(need),
                None => {}
            }
            if grants.len() == MAX_GRANTS {
                break;
            }
        }
        self.start_moves(&candidates, cx);

        // Only a fresh survey of the pool's donors shows that there is no room.
        let shortfall = if is_fresh { &unplaced[..] } else { &[] };
        self.unplaced_slabs = shortfall.len() as u64;
        let asked_back = shortfall.iter().flat_map(|need| need.copies.each(need.leaving));
        self.waiting_donors = asked_back.map(|(_, copy)| copy.donor).collect();
        let awaits_survey = cx.donors.iter().any(|(_, entry)| {
            stopping_since(entry).is_some_and(|since| !cx.pool.was_surveyed_since(since))
        });
        // A donor that has only just become unreachable is about to return, or to need replacing.
        let is_settled = |(donor, it): (DonorIndex, &DonorEntry)| {
            it.is_away(cx.now) || it.is_reachable() && !self.reclaims[donor.0].is_provisional
        };
        self.is_at_rest = is_fresh
            && (unplaced.is_empty() || !awaits_survey)
            && grants.is_empty()
            && !self.is_busy()
            && self.moves.is_empty()
            && cx.donors.listed().all(is_settled);
        unplaced.iter().for_each(|need| self.let_a_donor_stop(need, cx));
        grants
    }

    /// Drops a stopping donor's copy that has nowhere to move, if another copy is reachable. This
    /// needs a survey of the pool that began after the donor said that it is stopping. One planner
    /// decides for all the slab's donors, so two that stop together cannot each count on the other.
    fn let_a_donor_stop(&self, Need { slab, copies, .. }: &Need, cx: &Context<'_>) {
        let is_stopping = |donor| {
            cx.donors
                .get(donor)
                .and_then(stopping_since)
                .is_some_and(|it| cx.pool.was_surveyed_since(it))
        };
        let stopping = copies.each(copies.current & copies.on(is_stopping));
        if let Some((copy, _)) = stopping.min_by_key(|(_, copy)| copy.donor) {
            // A connection can seem up for seconds after its donor has died, so the survey of the
            // pool is better evidence.
            let is_alive = |donor| cx.donors.is(donor, |entry| cx.pool.has(entry.identity()));
            let others = self.map.usable(copies)
                & copies.on(|it| is_alive(it) && cx.records.is_findable(it));
            self.map.slab(*slab).drop_for_stopping_donor(copy, others);
        }
    }

    /// The donors that answered the last survey of the pool, and could take a slab now.
    fn candidates(&self, cx: &Context<'_>) -> Vec<Candidate> {
        let record = cx.records.newest();
        let candidate = |info: &DonorInfo| {
            let known = cx.donors.find(info.identity.incarnation);
            let offer = Offer::of(info, self.map.geometry.slab_bytes(), &record.zone);
            let is_fit = offer.free_slabs > 0
                && !(offer.is_last_resort && record.kind == Kind::Swap)
                && cx.pool.admits(info.identity.incarnation, cx.now)
                && known.is_none_or(|(_, it)| {
                    it.is_listed() && !it.is_leaving() && !it.is_unresponsive(cx.now)
                });
            let index = known.map(|(donor, _)| donor);
            is_fit.then(|| Candidate { identity: info.identity.clone(), offer, index })
        };
        cx.pool.donors().iter().filter_map(candidate).collect()
    }

    fn choose<'a>(
        &self,
        need: &Need,
        candidates: &'a [Candidate],
        cx: &Context<'_>,
    ) -> Option<&'a Candidate> {
        let holders =
            need.copies.each(need.lasting).filter_map(|(_, copy)| cx.donors.get(copy.donor));
        let zones = Vec::from_iter(holders.map(|entry| &entry.identity().zone));
        let others = candidates.iter().enumerate().filter(|(_, it)| {
            it.lacks(&need.copies)
                && need
                    .costly_donor
                    .is_none_or(|from| self.is_better(&it.offer, from, &need.copies, cx))
        });
        let chosen =
            place_copy(others.map(|(place, it)| (place, &it.offer, it.index.is_some())), &zones);
        chosen.map(|place| &candidates[place])
    }
}

/// True if every donor of the volume that is not away answered the last survey. A survey leaves out
/// a donor that is slow to answer, which says nothing about its room.
fn is_survey_complete(cx: &Context<'_>) -> bool {
    cx.donors.listed().all(|(_, entry)| entry.is_away(cx.now) || cx.pool.has(entry.identity()))
}

/// When the volume learnt that this donor is stopping, if it is.
fn stopping_since(entry: &DonorEntry) -> Option<Instant> {
    entry.duty().filter(|(duty, _)| *duty == Duty::Stopping).map(|(_, since)| since)
}
