//! The controller of a packed volume: keeps it at the room that it needs, in groups without flaws.
//!
//! Each poll goes through these steps:
//!
//! 1. `budget.rs` works out how much room the volume should hold.
//! 2. `planner.rs` decides which group to get and which to retire, and `placement.rs` where a new
//!    group goes. `reclaims.rs` tells them what donors want back.
//! 3. `apply.rs` carries the plan out, and `forming.rs` follows the group that is being got.
//! 4. The [`RecordLog`] makes a new record if any group has changed.
//! 5. Each donor that is free is sent its next request: see `rpc.rs`.
//!
//! The controller moves no data. It marks a group as retiring, or a slab as moving, and the
//! background queue does the rest.
//!
//! Invariants: every slab of a group is on a serving donor, and no donor has two slabs of one
//! group. A donor is in the state file before any group names it.

mod apply;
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
use swapmeet_queue::{DonorIndex, to_bytes};
use swapmeet_volume::{
    Controller, DetachPhase, DonorEntry, DonorTable, DonorTimeouts, GrowthRoom, PendingRpc, Phase,
    PoolView, RecordLog, RestartState, RpcResult, SlabMap, Task,
};

use self::budget::Budget;
use self::forming::Forming;
pub(crate) use self::placement::{Candidate, Placer};
use self::reclaims::Reclaims;
use crate::log::{GroupSummary, Log};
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
        // No record can be made during a move, so a move gives way to any other change.
        let has_failed = self.forming.as_ref().is_some_and(|it| it.has_failed(&self.donors, now));
        if has_failed || !self.store.with_log(|log| log.is_moving()) || !self.records.matches_map()
        {
            self.end_move();
        }
        self.forming.take_if(|_| has_failed);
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

    fn growth_room_found(&mut self, room: GrowthRoom) {
        self.pool.growth_room = room;
    }

    fn stored_bytes(&self) -> u64 {
        to_bytes(self.store.with_log(|log| log.totals.written_pages))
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

    pub(crate) fn room_per_byte(&self) -> f64 {
        self.budget.room_per_byte()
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

    /// Keeps all of the volume's room until it is told which areas of swap are on.
    pub(crate) fn expect_areas(&mut self) {
        self.budget.expect_areas();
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

    /// Ends the move of a slab, if there is one, whether or not that slab has been copied.
    fn end_move(&mut self) {
        let Some(Forming { number, shape, column: Some(column), source: Some(source), .. }) =
            self.forming.take_if(|it| it.source.is_some())
        else {
            return;
        };
        self.store.with_log(Log::end_move);
        if self.store.state.slabs(number)[column].donor != source {
            self.reclaims.gave_back(source, shape.slab_bytes);
        }
        self.pool.expect_change();
    }

    fn dismiss_unused_donors(&mut self, now: Instant) {
        // During a move, the background queue can give an unused donor a slab at any moment.
        if self.forming.as_ref().is_some_and(|it| it.source.is_some()) {
            return;
        }
        for (donor, held_bytes) in self.donors.indices().zip(self.held_bytes()) {
            let Some(entry) = self.donors.get_mut(donor).filter(|it| it.is_listed()) else {
                continue;
            };
            if held_bytes > 0 || matches!(entry.pending(), Some(PendingRpc::Grant(_))) {
                entry.mark_used(now);
            } else if (entry.is_leaving() || entry.is_idle(now))
                && !self.forming.as_ref().is_some_and(|it| it.has(donor))
            {
                // A donor that answers, and that the queues cannot reach, would only be chosen
                // again.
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
        if !self.donors.is(donor, DonorEntry::is_listed) {
            return;
        }
        self.end_move();
        for group in self.store.groups() {
            let columns = group.members_on(|it| it == donor);
            if !columns.is_empty() {
                self.store.with_log(|log| log.drop_slabs(group.number, columns));
            }
        }
        self.donors.get_mut(donor).into_iter().for_each(|it| it.set_phase(Phase::Dismissed));
        self.forming.take_if(|it| it.has(donor));
        self.records.donor_dismissed(donor);
        self.tasks.extend(self.donors.disconnect(donor));
        self.save_restart_state();
    }
}
