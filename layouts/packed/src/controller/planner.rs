//! Decides which group to get next, and which to retire.
//!
//! Repair, draining, following a price, widening and shrinking share one mechanism: a group that
//! has a *flaw* is replaced.
//!
//! ```text
//! get better groups ──the rest have enough room──▶ retire it ──the cleaner empties it──▶ remove it
//! ```
//!
//! One group retires at a time, the one with the worst flaw, so the volume needs little more of the
//! pool meanwhile than it holds anyway. New groups are got only if the pool has room for all that
//! the replacement needs, and a retirement always leaves `--size` backed (P2).
//!
//! Two cases replace a single slab instead. A slab that its donor wants back is copied to a donor
//! outside its group if one has room, because that takes no more of the pool. And in a pool that is
//! too full for a new group, a group that lacks parity gets just the slab that it lacks. The
//! cleaner then writes its stripes again within the room that the volume has.

use std::time::Instant;

use swapmeet_allocator::is_worth_moving;
use swapmeet_protocol::Duty;
use swapmeet_queue::DonorIndex;
use swapmeet_volume::{DonorEntry, DonorTable, PoolView};

use super::budget::Targets;
use super::placement::{Placement, Placer, ideal_slab_bytes};
use super::reclaims::Reclaims;
use crate::columns::Columns;
use crate::log::GroupSummary;
use crate::spec::PackedSpec;

/// Why a group should go, from the most urgent reason to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Flaw {
    /// The group could lose only this many more donors, which is fewer than `--copies` promises.
    LacksParity(usize),
    /// A donor is draining or stopping, or must have some of its memory back.
    WantedBack,
    /// This donor's own host values its memory clearly more than other donors' hosts do.
    Costly(DonorIndex),
    /// The group's slabs are too large for the volume to follow its needs closely.
    Oversized,
    /// The group's stripes could be wider, and so cost less.
    Narrow,
}

/// What the planner sees at one poll.
pub(super) struct Planner<'a> {
    pub(super) spec: &'a PackedSpec,
    pub(super) groups: &'a [GroupSummary],
    pub(super) donors: &'a DonorTable,
    pub(super) reclaims: &'a Reclaims,
    pub(super) pool: &'a PoolView,
    /// True if the last survey began after the volume came to need it, so that a lack of room in
    /// `pool` is real.
    pub(super) is_surveyed: bool,
    pub(super) targets: Targets,
    pub(super) now: Instant,
}

/// What to do next.
#[derive(Default)]
pub(super) struct Plan {
    /// A group to get, and whether the volume's data needs it, so that it outbids all others.
    pub(super) get: Option<(Placement, bool)>,
    /// A slab to get for a group that lacks one, or to move one of its slabs to.
    pub(super) slab: Option<NewSlab>,
    /// The number of a group to retire, and its flaw. One without a flaw is simply not needed.
    pub(super) retire: Option<(usize, Option<Flaw>)>,
    /// True if the volume should grow, and no donors have the room.
    pub(super) cannot_grow: bool,
    /// True if a group must be replaced, and no donors have the room.
    pub(super) cannot_replace: bool,
    /// True if the plan depends on what the pool has to offer.
    pub(super) needs_survey: bool,
}

/// A new slab for one column of a group.
#[derive(Clone, Copy)]
pub(super) struct NewSlab {
    pub(super) group: usize,
    pub(super) column: usize,
    /// The donor's key in the placer.
    pub(super) donor: usize,
    /// False if the slab makes the group depend more on one zone than it can afford, or lies in the
    /// borrower's own zone.
    is_as_safe: bool,
}

impl Flaw {
    fn is_urgent(self) -> bool {
        self <= Self::WantedBack
    }
}

impl Planner<'_> {
    /// True if the cleaner is emptying a retiring group, and can finish. A group that may have to
    /// wait for a donor which is away does not count, so that it holds up no other group's repair.
    pub(super) fn is_emptying(&self) -> bool {
        self.groups.iter().filter(|group| group.is_retiring).any(|group| {
            let present = self.present(group);
            present == group.members
                || !group.has_suspect_rows && (present - group.incomplete).len() >= group.data()
        })
    }

    /// How many strips of data the groups that are in service have room for.
    pub(super) fn held_strips(&self) -> u64 {
        self.in_service().map(|group| group.strips).sum()
    }

    /// Makes the plan. `placer` returns the donors that the last survey found.
    pub(super) fn plan(&self, placer: &dyn Fn() -> Placer) -> Plan {
        let (held, Targets { least, wanted, most, .. }) = (self.held_strips(), self.targets);
        let mut plan = Plan::default();
        if held < wanted {
            plan.needs_survey = true;
            plan.get = self.growth(placer(), held).map(|group| (group, held < least));
            plan.cannot_grow = plan.get.is_none();
        }
        let is_any_retiring = self.is_emptying();
        for (flaw, group) in self.worst_groups() {
            let rest = held - group.strips;
            if rest >= wanted && (flaw != Flaw::Narrow || self.has_wider(group)) {
                plan.retire = Some((group.number, Some(flaw))).filter(|_| !is_any_retiring);
                return plan;
            }
            plan.needs_survey |= flaw != Flaw::Narrow || self.may_widen(group);
            if plan.get.is_some() {
                return plan;
            }
            if flaw == Flaw::WantedBack
                && let Some(slab) = self.slabs_to_move(&placer()).find(|it| it.is_as_safe)
            {
                plan.slab = Some(slab).filter(|_| !is_any_retiring);
                return plan;
            }
            let missing = wanted.saturating_sub(rest).max(1);
            let replacements = self.replacements(placer(), group, flaw, missing);
            let total = rest + replacements.iter().map(|it| it.strips(self.spec)).sum::<u64>();
            // Headroom is given up only for a replacement that ends an urgent flaw. Any other must
            // fit in full, or its first groups would be got, found spare and given back for ever.
            let is_of_use =
                flaw == Flaw::WantedBack || flaw.is_urgent() && self.has_enough_donors(&placer());
            if total >= if is_of_use { least } else { wanted }
                && let Some(first) = replacements.into_iter().next()
            {
                plan.get = Some((first, flaw.is_urgent()));
                return plan;
            } else if matches!(flaw, Flaw::LacksParity(_))
                && self.is_surveyed
                && let Some(slab) = self.new_slab(&placer())
            {
                plan.slab = Some(slab);
                return plan;
            } else if flaw.is_urgent() && self.is_surveyed && !is_any_retiring {
                plan.slab = self.slabs_to_move(&placer()).next();
                if plan.slab.is_some() {
                    return plan;
                }
                // The pool is full. Giving up headroom frees slabs that the next group can have.
                if rest >= least && is_of_use {
                    plan.retire = Some((group.number, Some(flaw)));
                    return plan;
                }
                plan.cannot_replace = true;
            }
        }
        let spare = self.in_service().filter(|group| held - group.strips >= most);
        let emptiest = spare.min_by_key(|group| group.live_bytes / group.strips);
        plan.retire = emptiest.filter(|_| !is_any_retiring).map(|group| (group.number, None));
        plan
    }

    /// The donors that want back the slabs of groups which cannot be replaced.
    pub(super) fn waiting_donors(&self) -> Vec<DonorIndex> {
        let holds_a_slab =
            |donor| self.in_service().any(|it| !it.members_on(|it| it == donor).is_empty());
        self.donors.select(|donor, _| self.wants_back(donor) && holds_a_slab(donor))
    }

    /// For each group, a slab that a stopping donor may take away without a replacement, and the
    /// members that are known to be alive. A connection can seem up for seconds after its donor has
    /// died, so only a survey that began after the donor said that it is stopping is evidence.
    pub(super) fn slabs_of_stopping_donors(&self) -> Vec<(usize, usize, Columns)> {
        let is_stopping = |entry: &DonorEntry| {
            entry.duty().is_some_and(|(duty, since)| {
                duty == Duty::Stopping && self.pool.was_surveyed_since(since)
            })
        };
        let is_alive = |entry: &DonorEntry| entry.is_reachable() && self.pool.has(entry.identity());
        let slab = |group: &GroupSummary| {
            let stopping = group.members_on(|donor| self.donors.is(donor, is_stopping));
            let column = stopping.iter().min_by_key(|&column| group.donors[column])?;
            Some((group.number, column, group.members_on(|donor| self.donors.is(donor, is_alive))))
        };
        self.in_service().filter_map(slab).collect()
    }

    /// The members of `group` whose donors are not away.
    fn present(&self, group: &GroupSummary) -> Columns {
        group.members_on(|donor| self.donors.is(donor, |it| !it.is_away(self.now)))
    }

    /// The groups that are not retiring, and have enough donors present to be read and written.
    fn in_service(&self) -> impl Iterator<Item = &GroupSummary> {
        self.groups.iter().filter(|it| !it.is_retiring && self.present(it).len() >= it.data())
    }

    /// The next group for a volume that holds fewer strips than it wants.
    ///
    /// Data that is safe must not become unsafe only because the volume fills the pool. So a group
    /// goes without some parity only if there are too few donors for any, or to back `--size`.
    fn growth(&self, placer: Placer, held: u64) -> Option<Placement> {
        let (parity, base_strips) = (self.spec.parity(), self.spec.base_strips());
        let may_be_short = held < base_strips || !self.has_enough_donors(&placer);
        let least_parity = if may_be_short && self.is_surveyed { 0 } else { parity };
        let growth_bytes = self.pool.growth_room.bytes_for(self.spec.copies);
        let most_bytes = if held < self.targets.promised { u64::MAX } else { growth_bytes };
        let next = |parity| {
            let fits = |group: &Placement| group.held_bytes() <= most_bytes;
            let ideal = placer.clone().plan(1, parity, fits).pop();
            ideal.or_else(|| placer.clone().within(most_bytes).plan(1, parity, fits).pop())
        };
        (least_parity..=parity).rev().find_map(next)
    }

    /// A slab for a column that some group lacks. The slab of a donor that is only away is never
    /// replaced in this way, since a damaged object may yet have to be rebuilt from it (G4).
    fn new_slab(&self, placer: &Placer) -> Option<NewSlab> {
        self.in_service().find_map(|group| {
            let columns = Columns::first(group.data() + usize::from(self.spec.parity()));
            self.slab_for(group, (columns - group.members).iter().next()?, placer)
        })
    }

    /// New slabs, to each of which one that its donor wants back could be copied.
    fn slabs_to_move(&self, placer: &Placer) -> impl Iterator<Item = NewSlab> {
        let can_move = |it| self.wants_back(it) && self.donors.is(it, DonorEntry::is_reachable);
        self.in_service().filter_map(move |group| {
            self.slab_for(group, group.members_on(can_move).iter().next()?, placer)
        })
    }

    /// A slab for `column` of `group`, on a donor that has none of that group's slabs.
    fn slab_for(&self, group: &GroupSummary, column: usize, placer: &Placer) -> Option<NewSlab> {
        let identity = |it: usize| self.donors.get(group.donors[it]).map(DonorEntry::identity);
        let members = Vec::from_iter(group.members.iter().filter_map(identity));
        let others = self.present(group) - Columns::one(column);
        let zones = Vec::from_iter(others.iter().filter_map(|it| Some(&identity(it)?.zone)));
        let is_new = |key: usize| !members.contains(&&self.pool.donors()[key].identity);
        let donor = placer.one_slab(group.shape.slab_bytes, &zones, is_new)?;
        let zone = &self.pool.donors()[donor].identity.zone;
        let is_in_old_zone = identity(column).is_some_and(|old| old.zone == *zone);
        let sharers = zones.iter().filter(|&&it| it == zone).count();
        let is_as_safe = is_in_old_zone
            || sharers < group.shape.parity.max(1).into() && !placer.is_last_resort(donor);
        Some(NewSlab { group: group.number, column, donor, is_as_safe })
    }

    /// True if the pool has donors enough for a stripe with all its parity, with room or without.
    fn has_enough_donors(&self, placer: &Placer) -> bool {
        let in_use = self.donors.listed().filter(|(_, entry)| !entry.is_away(self.now)).count();
        placer.donor_count().max(in_use) >= self.spec.copies.into()
    }

    /// The groups that would take over `strips` of data from `group`, and do not have its `flaw`.
    fn replacements(
        &self,
        placer: Placer,
        group: &GroupSummary,
        flaw: Flaw,
        strips: u64,
    ) -> Vec<Placement> {
        let (parity, data) = (self.spec.parity(), group.shape.data);
        match flaw {
            Flaw::LacksParity(spare) => {
                // With too few donors for all the parity, some of it is still better than less.
                let least = if self.has_enough_donors(&placer) { parity.into() } else { spare + 1 };
                let options = (0..=parity).rev().take_while(|&it| usize::from(it) >= least);
                let mut plans = options.map(|it| placer.clone().plan(strips, it, |_| true));
                plans.find(|plan| !plan.is_empty()).unwrap_or_default()
            }
            Flaw::WantedBack => placer.plan(strips, parity, |_| true),
            Flaw::Costly(donor) => {
                let ask = self.reclaims.ask(donor);
                let cheaper = placer.only(|it| is_worth_moving(ask, it.ask()));
                cheaper.plan(strips, parity, |it| self.is_as_safe(it, group))
            }
            Flaw::Oversized => placer
                .plan(strips, parity, |it| it.shape.data >= data && self.is_as_safe(it, group)),
            Flaw::Narrow => {
                placer.plan(strips, parity, |it| it.shape.data > data && self.is_as_safe(it, group))
            }
        }
    }

    /// True unless `new` could be lost with one zone, and `old` could not.
    fn is_as_safe(&self, new: &Placement, old: &GroupSummary) -> bool {
        let zone = |donor| self.donors.get(donor).map(|entry| &entry.identity().zone);
        let sharers =
            |column: usize| old.members_on(|it| zone(it) == zone(old.donors[column])).len();
        !new.shares_zones || old.members.iter().any(|it| sharers(it) > old.shape.parity.into())
    }

    /// True if some group in service has wider stripes than `group`.
    fn has_wider(&self, group: &GroupSummary) -> bool {
        self.in_service().any(|other| other.data() > group.data())
    }

    /// True if a donor that is not in `group` has lately been said to have room.
    fn may_widen(&self, group: &GroupSummary) -> bool {
        self.reclaims.donors_with_room(self.now).any(|incarnation| {
            self.donors
                .find(incarnation)
                .is_none_or(|(donor, _)| group.members_on(|it| it == donor).is_empty())
        })
    }

    /// For each flaw that any group has, the group to replace first. The worst flaw comes first.
    fn worst_groups(&self) -> Vec<(Flaw, &GroupSummary)> {
        let mut flawed =
            Vec::from_iter(self.in_service().filter_map(|it| Some((self.flaw(it)?, it))));
        flawed.sort_by_key(|&(flaw, group)| {
            (
                flaw,
                if flaw == Flaw::Narrow { group.data() } else { 0 },
                group.strips,
                group.live_bytes,
            )
        });
        flawed.dedup_by_key(|(flaw, _)| *flaw);
        flawed
    }

    fn flaw(&self, group: &GroupSummary) -> Option<Flaw> {
        let (spare, shape) = (self.present(group).len() - group.data(), group.shape);
        let costly = group.members_on(|donor| self.reclaims.has_credit(donor, shape.slab_bytes));
        if spare < self.spec.parity().into() {
            Some(Flaw::LacksParity(spare))
        } else if !group.members_on(|donor| self.wants_back(donor)).is_empty() {
            Some(Flaw::WantedBack)
        } else if let Some(column) = costly.iter().next() {
            Some(Flaw::Costly(group.donors[column]))
        } else if shape.slab_bytes > 2 * ideal_slab_bytes(self.spec, self.targets.most, shape.data)
        {
            Some(Flaw::Oversized)
        } else {
            (group.data() < self.spec.max_data_strips()).then_some(Flaw::Narrow)
        }
    }

    /// True if `donor` wants more back than the slabs that it is about to get.
    fn wants_back(&self, donor: DonorIndex) -> bool {
        let retiring = self.groups.iter().filter(|it| it.is_retiring);
        let on_donor = retiring.filter(|group| !group.members_on(|it| it == donor).is_empty());
        self.donors.is(donor, DonorEntry::is_leaving)
            || self.reclaims.excess_bytes(donor) > 0
                && self.reclaims.excess_bytes(donor) > on_donor.map(|it| it.shape.slab_bytes).sum()
    }
}
