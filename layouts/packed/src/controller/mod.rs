//! The controller of a packed volume: keeps it at the room that it needs, in groups without flaws.
//!
//! Each poll goes through these steps:
//!
//! 1. `budget.rs` works out how much room the volume should hold.
//! 2. `planner.rs` decides which group to get and which to retire, and `placement.rs` where a new
//!    group goes. `reclaims.rs` tells them what donors want back.
//! 3. `forming.rs` follows the group that is being got.
//! 4. The [`RecordLog`] makes a new record if any group has changed.
//! 5. Each donor that is free is sent its next request: see `rpc.rs`.
//!
//! The controller moves no data. It marks a group as retiring, and the cleaner empties it.
//!
//! Invariants: every slab of a group is on a serving donor, and no donor has two slabs of one
//! group. A donor is in the state file before any group names it.

mod budget;
mod forming;
mod placement;
mod planner;
mod reclaims;
mod rpc;

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_protocol::{DonorInfo, Incarnation, Layout, Price, Record};
use swapmeet_queue::DonorIndex;
use swapmeet_volume::{
    Controller, DetachPhase, DonorEntry, DonorTable, DonorTimeouts, PendingRpc, Phase, PoolView,
    RecordLog, RestartState, RpcResult, SlabMap, Task, Urgency,
};

use self::budget::Budget;
use self::forming::Forming;
use self::placement::Placement;
pub(crate) use self::placement::{Candidate, Placer};
use self::planner::{Flaw, NewSlab, Plan, Planner};
use self::reclaims::Reclaims;
use crate::log::{GroupSummary, Supply};
use crate::state::GroupHead;
use crate::store::Store;

const BUSY_TICK: Duration = Duration::from_millis(20);
const IDLE_TICK: Duration = Duration::from_millis(250);
const TIMEOUTS: DonorTimeouts = DonorTimeouts {
    // After this, the donor's groups are replaced.
    unreachable: Duration::from_secs(3),
    // A donor without a slab is kept for a while, in case it is about to get one.
    idle: Duration::from_secs(10),
};
/// How long the volume must have found no room before writes that need room fail at once. That is
/// time for a second survey, since one survey can miss a donor that is slow to answer.
const POOL_FULL_DELAY: Duration = Duration::from_millis(1500);

/// A packed volume's decisions about its donors.
pub struct PackedController {
    store: Arc<Store>,
    donors: DonorTable,
    records: RecordLog,
    pool: PoolView,
    budget: Budget,
    reclaims: Reclaims,
    forming: Option<Forming>,
    /// The volume's bid for more room, if it wants more.
    bid: Option<Price>,
    /// Since when the volume has wanted to grow and found no room.
    short_since: Option<Instant>,
    /// How many strips of data the groups in service had room for at the last poll.
    held_strips: u64,
    /// True if, at the last poll, a group had to be replaced and the pool had no room for that.
    lacks_room_to_replace: bool,
    /// The donors that have asked for slabs back which no other donors have room for.
    waiting_donors: Vec<DonorIndex>,
    is_at_rest: bool,
    /// How many queues the front end has, for the state file.
    queues: u16,
    is_ending: bool,
    /// The tasks that the next poll returns.
    tasks: Vec<Task>,
}

impl Controller for PackedController {
    fn poll(&mut self, now: Instant) -> (Vec<Task>, Duration) {
        if self.records.is_superseded() || self.is_ending {
            return (std::mem::take(&mut self.tasks), IDLE_TICK);
        }
        self.donors.update_reachability(&*self.store, now);
        self.tend_groups();
        self.forming.take_if(|it| it.has_failed(&self.donors, now));
        self.plan(now);
        self.dismiss_unused_donors(now);
        if !self.forming.as_ref().is_some_and(|it| it.is_granting)
            && let Some(acting) = self.records.due(&self.donors, now)
        {
            self.records.append(&acting, &self.donors);
            self.save_restart_state();
            self.records.activate(&self.donors);
            self.tasks.push(Task::Wake);
        }
        if let Some(forming) = &mut self.forming {
            forming.start_granting(&self.donors, &self.records, now);
        }
        for donor in self.donors.indices() {
            self.tasks.extend(self.donors.connect(donor));
            self.send_next_rpc(donor, now);
        }
        let is_busy = self.forming.is_some() || !self.store.has_caught_up_with(self.store.epoch());
        (std::mem::take(&mut self.tasks), if is_busy { BUSY_TICK } else { IDLE_TICK })
    }

    fn surveyed(&mut self, donors: Vec<DonorInfo>, now: Instant) {
        donors.iter().for_each(|donor| self.forget(&donor.forgotten));
        self.pool.surveyed(donors, self.store.spec.min_slab_bytes(), now);
    }

    fn answered(&mut self, donor: DonorIndex, answer: RpcResult, now: Instant) {
        self.handle_answer(donor, answer, now);
    }

    fn disconnected(&mut self, donor: DonorIndex) {
        self.donors.disconnected(donor);
    }

    fn keeps_session(&self, donor: DonorIndex) -> bool {
        self.donors.keeps_session(donor)
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        self.donors.addresses()
    }
}

impl PackedController {
    /// Takes charge of the volume whose groups are in `store`, and whose donors are in `state`.
    pub(crate) fn new(store: Arc<Store>, state: RestartState, now: Instant) -> Self {
        let max_donors = store.max_donors();
        Self {
            donors: DonorTable::restore(max_donors, TIMEOUTS, &state.donors, now),
            is_ending: state.is_ending(),
            records: RecordLog::new(store.clone(), state.record, &[]),
            pool: PoolView::default(),
            budget: Budget::new(store.spec, now),
            reclaims: Reclaims::new(max_donors),
            forming: None,
            bid: None,
            short_since: None,
            held_strips: 0,
            lacks_room_to_replace: false,
            waiting_donors: Vec::new(),
            is_at_rest: false,
            queues: state.queues,
            tasks: Vec::new(),
            store,
        }
    }

    /// The volume's donors.
    pub fn donors(&self) -> &DonorTable {
        &self.donors
    }

    /// The volume's newest [`Record`]: the description of it that its donors store.
    pub fn record(&self) -> &Record {
        self.records.newest()
    }

    /// # Panics
    /// If an invariant of the controller, of one of its parts or of the log does not hold.
    pub fn check_invariants(&self) {
        self.donors.check_invariants();
        self.records.check_invariants(&self.donors);
        self.store.with_log(|log| log.check_invariants());
        for group in self.store.groups() {
            for donor in group.members.iter().map(|column| group.donors[column]) {
                let is_serving = self.donors.is(donor, |it| it.phase() == Phase::Serving);
                assert!(is_serving, "{donor:?} has a slab and is not serving");
                assert_eq!(group.members_on(|it| it == donor).len(), 1, "{donor:?} has two slabs");
            }
        }
    }

    pub(crate) fn store(&self) -> &Arc<Store> {
        &self.store
    }

    pub(crate) fn records(&self) -> &RecordLog {
        &self.records
    }

    /// The size of the slabs that each donor holds, by donor index.
    pub(crate) fn held_bytes(&self) -> Vec<u64> {
        let mut held = vec![0; self.store.max_donors()];
        for GroupSummary { members, donors, shape, .. } in self.store.groups() {
            members.iter().for_each(|column| held[donors[column].0] += shape.slab_bytes);
        }
        held
    }

    pub(crate) fn offered_bytes(&self) -> u64 {
        self.budget.offered_bytes()
    }

    pub(crate) fn lacks_room_to_replace(&self) -> bool {
        self.lacks_room_to_replace
    }

    pub(crate) fn waiting_donors(&self) -> &[DonorIndex] {
        &self.waiting_donors
    }

    /// True if no group is being got or emptied, and none could be for now.
    pub(crate) fn is_at_rest(&self) -> bool {
        self.is_at_rest && self.records.is_up_to_date()
    }

    pub(crate) fn is_ending(&self) -> bool {
        self.is_ending
    }

    /// Budgets an area of swap, and returns true once the volume holds the room for it.
    pub(crate) fn occupy(&mut self, bytes: Range<u64>, bid: Price) -> bool {
        self.budget.occupy(bytes, bid, self.held_strips)
    }

    /// Drops the budget of the areas of swap in `bytes`.
    pub(crate) fn vacate(&mut self, bytes: Range<u64>) {
        self.budget.vacate(bytes);
    }

    /// Stops looking after the volume, for good. All queues must have ended.
    pub(crate) fn begin_ending(&mut self) {
        self.is_ending = true;
        self.save_restart_state();
    }

    /// Writes all that the next worker's controller needs to the state file.
    pub(crate) fn save_restart_state(&self) {
        // The groups are in the state file already, and would not fit in the restart state.
        let layout = Layout::Packed { copies: self.store.spec.copies, groups: Vec::new() };
        let state = RestartState {
            record: Record { layout, vacant: Vec::new(), ..self.records.outline() },
            queues: self.queues,
            donors: self.donors.save(|_| false),
            phase: if self.is_ending { DetachPhase::Begun } else { DetachPhase::NotBegun },
        };
        state.write(&self.store.file);
    }

    /// Removes the retiring groups that are empty, and notes for the next record which slabs lack
    /// some of their groups' stripes.
    fn tend_groups(&mut self) {
        for group in self.store.groups() {
            let GroupSummary { number, shape, members, incomplete, donors, .. } = group;
            if group.is_retiring && self.store.with_log(|log| log.remove_if_empty(number)).is_some()
            {
                members.iter().for_each(|it| self.reclaims.gave_back(donors[it], shape.slab_bytes));
                self.pool.expect_change();
            } else {
                self.store.state.set_head(number, GroupHead { shape, members, incomplete });
            }
        }
    }

    /// Runs the planner, and starts what it has decided.
    fn plan(&mut self, now: Instant) {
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
        if self.forming.as_ref().is_some_and(|it| it.is_granting) {
            // The slabs granted so far count neither as the pool's room nor as the volume's. So the
            // pool looks fuller than it is, and nothing may be given up for that.
            (plan.retire, plan.cannot_grow, plan.cannot_replace) = (None, false, false);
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
        if let Some((placement, is_firm)) = get.filter(|_| self.forming.is_none()) {
            let bid = if is_firm { Price::FIRM } else { self.budget.bid(held) };
            self.forming = self.begin_group(&placement, bid, now);
        } else if let Some(NewSlab { group, column, donor }) =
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
            .with_new_donors(self.donors.vacancies())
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

    fn dismiss_unused_donors(&mut self, now: Instant) {
        for (donor, held_bytes) in self.donors.indices().zip(self.held_bytes()) {
            let Some(entry) = self.donors.get_mut(donor).filter(|it| it.is_listed()) else {
                continue;
            };
            if held_bytes > 0 || matches!(entry.pending(), Some(PendingRpc::Grant(_))) {
                entry.mark_used(now);
            } else if (entry.is_leaving() || entry.is_idle(now))
                && !self.forming.as_ref().is_some_and(|it| it.has(donor))
            {
                // A donor that answers, and that the queues cannot reach, would only be chosen again.
                if entry.is_away(now) && entry.duty().is_some() {
                    self.pool.exclude(entry.identity().incarnation, now);
                }
                self.dismiss(donor);
            }
        }
    }

    /// Gives up the slabs of the donors that the user has declared `dead`.
    fn forget(&mut self, dead: &[Incarnation]) {
        self.pool.forget(dead);
        for donor in self.donors.forgotten(dead) {
            self.dismiss(donor);
        }
    }

    /// Gives up the slabs on `donor`, and leaves that donor out of the next record.
    fn dismiss(&mut self, donor: DonorIndex) {
        let Some(entry) = self.donors.get_mut(donor).filter(|it| it.is_listed()) else { return };
        for group in self.store.groups() {
            let columns = group.members_on(|it| it == donor);
            if !columns.is_empty() {
                self.store.with_log(|log| log.drop_slabs(group.number, columns));
            }
        }
        entry.set_phase(Phase::Dismissed);
        self.forming.take_if(|it| it.has(donor));
        self.records.donor_dismissed(donor);
        self.tasks.extend(self.donors.disconnect(donor));
        self.save_restart_state();
    }
}
