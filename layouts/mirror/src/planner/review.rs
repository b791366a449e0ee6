//! Looks at every slab: drops the copies that it no longer needs, and lists it if it needs one
//! more.

use std::time::Duration;

use swapmeet_protocol::Price;
use swapmeet_volume::{DonorEntry, Location, PendingRpc};

use super::{Context, Need, Planner, Review};
use crate::map::{Copies, CopySet, Provisioning, Slab, Tracking};

/// How long a silent donor may be unreachable before its copies are rebuilt elsewhere.
const RETURN_GRACE: Duration = Duration::from_secs(6);

impl Planner {
    pub(crate) fn review(&mut self, cx: &mut Context<'_>) -> Review {
        let reclaims = || cx.donors.iter().map(|(donor, _)| &self.reclaims[donor.0]);
        self.map
            .flags
            .set_repair_urgent(reclaims().any(|it| it.excess_slabs > 0 && it.ask == Price::FIRM));
        let mut excess = Vec::from_iter(self.reclaims.iter().map(|it| it.excess_slabs));
        let has_credit = self.review_moves(cx);
        self.busy_slabs = 0;
        let slabs = 0..self.map.geometry.slabs();
        let mut needs =
            Vec::from_iter(slabs.filter_map(|slab| self.review_slab(slab, &mut excess, cx)));
        // Room goes first to the data that is most at risk, and last to slabs that have none to
        // lose.
        needs.sort_by_key(|Need { copies, .. }| {
            (
                copies.provisioning == Provisioning::Wanted,
                copies.current.is_empty(),
                self.map.usable(copies).len(),
            )
        });
        cx.pool.count_needs(needs.len());
        Review { needs, has_credit }
    }

    /// Returns the slab's need, if it has one. `excess` counts down the slabs that each donor wants
    /// back, so that only that many of a donor's copies are counted as leaving.
    fn review_slab(&mut self, number: usize, excess: &mut [u64], cx: &Context<'_>) -> Option<Need> {
        let (map, wanted) = (self.map.clone(), self.wanted_copies());
        self.review_stale_copy(number, cx);
        let (slab, copies) = (map.slab(number), map.slab(number).copies());
        let away = copies.on(|donor| cx.donors.is(donor, |it| it.is_away(cx.now)));
        let mut leaving = copies.on(|donor| cx.donors.is(donor, DonorEntry::is_leaving));
        for (copy, location) in copies.each(copies.current) {
            if let Some(left) = excess[location.donor.0].checked_sub(1) {
                (excess[location.donor.0], leaving) = (left, leaving | copy);
            }
        }
        let has_enough = (copies.current - away - leaving).len() >= wanted;
        let costly_donor = self.moves.get(&number).copied().filter(|_| has_enough);
        leaving = leaving | copies.on(|donor| Some(donor) == costly_donor);
        let lasting = copies.current - away - leaving;
        let is_granting = |(_, entry): (_, &DonorEntry)| {
            entry.pending() == Some(PendingRpc::Grant(number)) && !entry.is_unresponsive(cx.now)
        };

        if copies.provisioning == Provisioning::Vacant {
            slab.drop_unoffered(CopySet::ALL);
            return None;
        } else if copies.provisioning == Provisioning::Wanted && !away.is_empty() {
            // The slab has no data yet, and would get no other copy while its only one is
            // unreachable.
            slab.drop_unoffered(away);
        } else if !copies.rebuilding.is_empty() {
            if lasting.len() >= wanted || !(copies.rebuilding & (away | leaving)).is_empty() {
                slab.cancel_rebuild();
            }
        } else if copies.current.len() > wanted {
            self.drop_worst_copy(slab, &copies, [away, leaving], cx);
        } else if lasting.len() < wanted
            && lasting.len() + expected_back(&copies, away, cx) >= wanted
        {
            // The slab counts as busy while it waits for its donor.
        } else if !cx.donors.iter().any(is_granting) {
            // A tender leaves a slab that has lost every copy to the borrower, which alone may know
            // which of its pages were written.
            let is_left = copies.current.is_empty() && cx.records.is_tender();
            let is_needy = lasting.len() < wanted && !map.is_stranded(&copies) && !is_left;
            return is_needy.then_some(Need {
                slab: number,
                copies,
                lasting,
                leaving,
                costly_donor,
            });
        }
        self.busy_slabs += 1;
        None
    }

    /// Has a slab's stale copy catch up once its donor is back, or gives the copy up if it is not
    /// wanted any more.
    fn review_stale_copy(&self, number: usize, cx: &Context<'_>) {
        let (slab, copies) = (self.map.slab(number), self.map.slab(number).copies());
        if copies.tracking == Tracking::Spent {
            self.map.forget_missed_pages(number);
        }
        let Some(donor) = copies.stale_donor() else { return };
        if copies.current.len() >= self.wanted_copies()
            || cx.donors.is(donor, DonorEntry::is_leaving)
        {
            slab.give_up_stale();
        } else if cx.donors.is(donor, DonorEntry::is_reachable) {
            slab.catch_up();
        }
    }

    /// Drops one copy of a slab that has too many.
    fn drop_worst_copy(
        &mut self,
        slab: Slab<'_>,
        copies: &Copies,
        [away, leaving]: [CopySet; 2],
        cx: &Context<'_>,
    ) {
        let usable = self.map.usable(copies);
        let worst = (copies.current & away)
            .or(copies.current - usable)
            .or(leaving)
            .or(copies.current)
            .first();
        let findable = copies.on(|donor| cx.records.is_findable(donor));
        // The new copy's donor is about to join the acting set. Waiting for that keeps the volume
        // healthy.
        let answering = copies.on(|donor| cx.records.answers(donor, cx.donors, cx.now));
        let is_early = !((usable - worst - findable) & answering).is_empty();
        if !is_early && slab.drop_surplus(worst, self.wanted_copies(), findable) {
            for (_, Location { donor, .. }) in copies.each(worst) {
                let excess = &mut self.reclaims[donor.0].excess_slabs;
                *excess = excess.saturating_sub(1);
            }
        }
    }
}

/// How many of the copies that are stale or `away` have a donor that may be about to return.
fn expected_back(copies: &Copies, away: CopySet, cx: &Context<'_>) -> u64 {
    let donors = copies.each(away).map(|(_, copy)| copy.donor).chain(copies.stale_donor());
    let may_return =
        |it: &DonorEntry| it.may_return_within(RETURN_GRACE, cx.now) && !it.is_leaving();
    donors.filter(|&donor| cx.donors.is(donor, may_return)).count() as u64
}
