//! Runs the planner at each poll, and carries its plan out.

use std::time::{Duration, Instant};

use swapmeet_protocol::{DonorInfo, Price};
use swapmeet_queue::DonorIndex;
use swapmeet_volume::{DonorEntry, SlabMap, Urgency};

use super::PackedController;
use super::forming::Forming;
use super::placement::{Candidate, Placement, Placer};
use super::planner::{Flaw, NewSlab, Plan, Planner};
use crate::log::Supply;

/// How long the volume must have found no room before writes that need room fail at once. That is
/// time for a second survey, since one survey can miss a donor that is slow to answer.
const POOL_FULL_DELAY: Duration = Duration::from_millis(1500);

impl PackedController {
    /// Runs the planner, and starts what it has decided.
    pub(super) fn plan(&mut self, now: Instant) {
        let (totals, is_stuck) = self.store.with_log(|log| (log.totals, log.is_stage_stuck()));
        self.budget.update(totals, now);
        let (groups, targets) = (self.store.groups(), self.budget.targets(now));
        let Self { store, donors, reclaims, pool, .. } = &*self;
        let mut planner = Planner {
            spec: &store.spec,
            groups: &groups,
            donors,
            reclaims,
            pool,
            is_surveyed: pool.has_fresh_survey(),
            targets,
            now,
        };
        let held = planner.held_strips();
        if is_stuck {
            planner.targets.wanted = targets.wanted.max(held + 1);
            planner.targets.most = targets.most.max(held + 1);
        }
        let mut plan = planner.plan(&|| self.placer(targets.wanted, now));
        if let Some(forming) = self.forming.as_ref().filter(|it| it.is_granting) {
            // The slabs granted so far count neither as the pool's room nor as the volume's. So the
            // pool looks fuller than it is, and nothing may be given up for that.
            (plan.retire, plan.cannot_replace) = (None, false);
            plan.cannot_grow &= forming.column.is_some();
        }
        let Plan { get, slab, retire, cannot_grow, cannot_replace, needs_survey } = plan;
        let (waiting, stopping) = match cannot_replace {
            true => (planner.waiting_donors(), planner.slabs_of_stopping_donors()),
            false => Default::default(),
        };
        let is_emptying = planner.is_emptying();
        let wants_more = held < planner.targets.wanted;

        let is_settled = self.forming.is_none() && (!needs_survey || planner.is_surveyed);
        self.is_at_rest =
            get.is_none() && slab.is_none() && retire.is_none() && !is_emptying && is_settled;
        (self.held_strips, self.lacks_room_to_replace, self.waiting_donors) =
            (held, cannot_replace, waiting);
        self.bid = wants_more.then(|| self.budget.bid(held));
        if cannot_grow && self.short_since.is_none() {
            self.pool.expect_change();
        }
        self.short_since = cannot_grow.then(|| self.short_since.unwrap_or(now));
        let supply = self.supply(now);
        let alarm_bytes = self.budget.alarm_bytes(held);
        self.store.with_log(|log| {
            if std::mem::replace(&mut log.supply, supply) != supply {
                log.wake_waiting_writes();
            }
            log.alarm_bytes = alarm_bytes;
            stopping
                .iter()
                .for_each(|&(group, column, alive)| log.drop_spare_slab(group, column, alive));
            retire.into_iter().for_each(|(group, _)| log.retire(group));
        });
        if let Some((group, Some(Flaw::Costly(donor)))) = retire {
            self.reclaims.spend(donor, self.store.state.head(group).shape.slab_bytes);
        }
        if get.is_some() && held < targets.least {
            // Writes will soon need the new group, and a large slab's move may take long.
            self.end_move();
        }
        if let Some((placement, is_firm)) = get.filter(|_| self.forming.is_none()) {
            let bid = if is_firm { Price::FIRM } else { self.budget.bid(held) };
            self.forming = self.begin_group(&placement, bid, now);
        } else if let Some(NewSlab { group, column, donor, .. }) =
            slab.filter(|_| self.forming.is_none())
        {
            let shape = self.store.state.head(group).shape;
            self.forming = self
                .enlist(donor, now)
                .map(|donor| Forming::one_slab(group, shape, column, donor, now));
        }

        // A donor that is away may have been declared dead with `swapmeet forget`, which only other
        // donors can say.
        let is_needy = needs_survey || self.donors.listed().any(|(_, it)| it.is_away(now));
        let urgency = if wants_more { Urgency::High } else { Urgency::Low };
        self.tasks.extend(self.pool.survey(is_needy, urgency, now));
    }

    /// What to tell the queues about the pool's room.
    fn supply(&self, now: Instant) -> Supply {
        let Some(since) = self.short_since else { return Supply::Open };
        let has_answered =
            |entry: &DonorEntry| entry.is_away(now) || self.pool.has(entry.identity());
        if now >= since + POOL_FULL_DELAY && self.pool.was_surveyed_since(since) {
            Supply::Full
        } else if self.pool.has_fresh_survey()
            && self.donors.listed().all(|(_, it)| has_answered(it))
        {
            Supply::Doubtful
        } else {
            Supply::Open
        }
    }

    /// A placer over the donors that answered the last survey, and could take a slab now. Their
    /// keys are their positions in the survey.
    fn placer(&self, total_strips: u64, now: Instant) -> Placer {
        let (spec, record) = (self.store.spec, self.records.newest());
        let candidate = |(key, info): (usize, &DonorInfo)| {
            let known = self.donors.find(info.identity.incarnation);
            let is_fit = self.pool.admits(info.identity.incarnation, now)
                && known.is_none_or(|(donor, it)| {
                    let is_granting =
                        self.forming.as_ref().is_some_and(|it| it.awaits_grant(donor));
                    it.is_listed() && !it.is_leaving() && (is_granting || !it.is_unresponsive(now))
                });
            Candidate::new(key, info, known.is_some(), &spec, (record.kind, &record.zone))
                .filter(|_| is_fit)
        };
        let has_vacant_number = self.vacant_number().is_some();
        let donors = self.pool.donors().iter().enumerate().filter(|_| has_vacant_number);
        Placer::new(spec, donors.filter_map(candidate).collect(), total_strips)
            .with_new_donors(self.donors.vacancies(now))
    }

    fn vacant_number(&self) -> Option<usize> {
        (0..self.store.slab_count()).find(|&group| self.store.state.head(group).is_vacant())
    }

    fn begin_group(&mut self, placement: &Placement, bid: Price, now: Instant) -> Option<Forming> {
        let number = self.vacant_number()?;
        let members = placement
            .columns(number)
            .into_iter()
            .map(|key| self.enlist(key, now))
            .collect::<Option<_>>()?;
        Some(Forming::new(number, placement.shape, members, bid, now))
    }

    /// The index of the donor that has this `key` in the placer. A new donor is added to the table.
    fn enlist(&mut self, key: usize, now: Instant) -> Option<DonorIndex> {
        let identity = &self.pool.donors()[key].identity;
        if let Some((donor, _)) = self.donors.find(identity.incarnation) {
            return Some(donor);
        }
        let donor = self.donors.enlist(identity, now)?;
        self.records.donor_added(donor);
        self.reclaims.reset(donor);
        Some(donor)
    }
}
