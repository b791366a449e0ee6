//! The controller of a mirrored volume: keeps every slab at its number of copies.
//!
//! The controller joins five parts, each of which owns its state, and keeps none of consequence
//! itself. Each poll goes through them in this order:
//!
//! 1. The [`DonorTable`] learns from the map which donors the queues can reach.
//! 2. The [`Planner`] drops the copies that are not needed, and picks donors for new ones from the
//!    [`PoolView`]. Once the volume is detaching, [`Detach`] takes its place.
//! 3. The [`RecordLog`] makes a new record if anything has changed.
//! 4. Each donor that is free is sent its next request: see `rpc.rs`.
//!
//! The controller copies no data. It adds an empty copy to the map, and the repairer fills it.
//!
//! Invariants: every copy in the map is on a serving donor, and no donor has two copies of one
//! slab. Whatever a new worker needs is in the state file before a donor or a queue can act on it.

mod orphaned;
mod restart;
mod resume;
mod rpc;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_protocol::{DonorInfo, Incarnation, Name, Record, Refusal};
use swapmeet_queue::{DonorIndex, to_bytes};
use swapmeet_volume::{
    Controller, Detach, DetachPhase, DonorEntry, DonorTable, DonorTimeouts, GrowthRoom, PendingRpc,
    Phase, PoolView, RecordBlocker, RecordLog, RpcResult, SlabMap, Task, Urgency, VolumeError,
    Witnesses,
};

use self::resume::Resumer;
use crate::map::{Map, Slab};
use crate::planner::Context;
use crate::planner::{Planner, WantedGrant};

const BUSY_TICK: Duration = Duration::from_millis(10);
const IDLE_TICK: Duration = Duration::from_millis(250);
const TIMEOUTS: DonorTimeouts = DonorTimeouts {
    // After this, the donor's copies are rebuilt elsewhere.
    unreachable: Duration::from_secs(3),
    // A donor without a copy is kept for a while, in case it is about to get one.
    idle: Duration::from_secs(10),
};

/// A mirrored volume's decisions about its donors.
pub struct MirrorController {
    map: Arc<Map>,
    donors: DonorTable,
    records: RecordLog,
    pool: PoolView,
    planner: Planner,
    detach: Detach,
    witnesses: Witnesses,
    /// `None` unless this is the borrower of a named volume.
    resumer: Option<Resumer>,
    /// The new copies, by donor and slab, whose checksums a tender has yet to save. A host that
    /// takes the volume from the tender then finds them wherever the slab has moved.
    unsaved_tables: Vec<(DonorIndex, usize)>,
    /// How many queues the front end has, for the state file.
    queues: u16,
    /// True while a [`Task::ReserveName`] is under way.
    is_reserving: bool,
    /// The tasks that the next poll returns.
    tasks: Vec<Task>,
}

impl Controller for MirrorController {
    fn poll(&mut self, now: Instant) -> (Vec<Task>, Duration) {
        if self.records.is_superseded() {
            return (std::mem::take(&mut self.tasks), IDLE_TICK);
        }
        self.continue_resuming(now);
        if self.is_displaced() {
            return (std::mem::take(&mut self.tasks), BUSY_TICK);
        }
        self.donors.update_reachability(&*self.map, now);
        let mut grants = Vec::new();
        match self.detach.has_begun() {
            false => grants = self.plan(now),
            true => self.continue_detach(now),
        }
        if !self.is_batching_grants(&grants, now)
            && let Some(acting) = self.records.due(&self.donors, now)
        {
            self.append_record(&acting);
        }
        for donor in self.donors.indices() {
            if !self.detach.has_begun() {
                self.tasks.extend(self.donors.connect(donor));
            }
            self.send_next_rpc(donor, grants.iter().find(|it| it.donor == donor), now);
        }
        let is_moving = !grants.is_empty() || self.planner.is_busy();
        let is_recording =
            self.records.is_pending() || !self.map.has_caught_up_with(self.map.epoch());
        let is_busy = !self.detach.has_begun()
            && (is_moving || is_recording)
            && self.record_blocker(now).is_none();
        (std::mem::take(&mut self.tasks), if is_busy { BUSY_TICK } else { IDLE_TICK })
    }

    fn growth_room_found(&mut self, room: GrowthRoom) {
        self.pool.growth_room = room;
    }

    fn stored_bytes(&self) -> u64 {
        to_bytes(self.map.written_pages())
    }

    fn surveyed(&mut self, donors: Vec<DonorInfo>, now: Instant) {
        donors.iter().for_each(|donor| self.forget(&donor.forgotten));
        self.pool.surveyed(donors, self.map.geometry.slab_bytes(), now);
        self.reserve_name_if_orphaned(now);
    }

    fn answered(&mut self, donor: DonorIndex, answer: RpcResult, now: Instant) {
        self.handle_answer(donor, answer, now);
    }

    fn disconnected(&mut self, donor: DonorIndex) {
        self.donors.disconnected(donor);
    }

    fn name_reserved(&mut self, is_reserved: bool, now: Instant) {
        self.start_again(is_reserved, now);
    }

    fn later_claim_found(&mut self, is_found: Option<bool>, now: Instant) {
        self.handle_later_claim(is_found, now);
    }

    fn resumed(&mut self, record: Result<Record, VolumeError>, now: Instant) {
        self.handle_resumption(record, now);
    }

    fn keeps_session(&self, donor: DonorIndex) -> bool {
        self.donors.keeps_session(donor)
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        self.donors.addresses()
    }
}

impl MirrorController {
    /// The map that this controller looks after.
    pub fn map(&self) -> &Arc<Map> {
        &self.map
    }

    /// The volume's donors.
    pub fn donors(&self) -> &DonorTable {
        &self.donors
    }

    /// The volume's newest [`Record`]: the description of it that its donors store.
    pub fn record(&self) -> &Record {
        self.records.newest()
    }

    /// What keeps the next record from becoming active (stored by every acting donor), if anything
    /// does.
    pub fn record_blocker(&self, now: Instant) -> Option<RecordBlocker> {
        self.records.blocker(&self.donors, now)
    }

    /// True if every reachable donor has answered and has the newest record, and nothing more can
    /// be rebuilt or moved for now.
    pub fn is_at_rest(&self, now: Instant) -> bool {
        let is_up_to_date = |(donor, entry): (_, &DonorEntry)| {
            entry.is_away(now)
                || entry.phase() == Phase::Serving
                    && entry.duty().is_some()
                    && self.records.has_newest(donor)
        };
        self.planner.is_at_rest()
            && self.unsaved_tables.is_empty()
            && self.records.is_up_to_date()
            && self.donors.iter().all(is_up_to_date)
    }

    /// # Panics
    /// If an invariant of the controller or of one of its parts does not hold.
    pub fn check_invariants(&self) {
        self.donors.check_invariants();
        self.records.check_invariants(&self.donors);
        self.detach.check_invariants(&self.records);
        self.planner.check_invariants();
        for slab in (0..self.map.slab_count()).map(|slab| self.map.snapshot(slab)) {
            for (place, donor) in slab.donors().enumerate() {
                assert!(
                    self.donors.is(donor, |it| it.phase() == Phase::Serving),
                    "{donor:?} has a copy and is not serving"
                );
                assert!(
                    slab.donors().take(place).all(|it| it != donor),
                    "{donor:?} has two copies of one slab"
                );
            }
        }
    }

    pub(crate) fn records(&self) -> &RecordLog {
        &self.records
    }

    pub(crate) fn detach(&self) -> &Detach {
        &self.detach
    }

    pub(crate) fn planner(&self) -> &Planner {
        &self.planner
    }

    pub(crate) fn planner_mut(&mut self) -> &mut Planner {
        &mut self.planner
    }

    /// Begins the detach. All queues must have ended, the repair queue too.
    pub(crate) fn begin_detach(&mut self) {
        if self.is_displaced() {
            self.supersede(Refusal::TakenOver(Name::lossy("another")));
        }
        if self.detach.begin(&mut self.records) {
            self.pool.expect_change();
            self.tasks.extend(self.donors.disconnect_all());
            self.save_restart_state();
        }
    }

    /// The planner, and the other parts that it works with.
    fn planning(&mut self, now: Instant) -> (&mut Planner, Context<'_>) {
        let Self { planner, donors, records, pool, .. } = self;
        (planner, Context { donors, records, pool, now })
    }

    /// Runs the planner, and returns the slabs to ask donors for.
    fn plan(&mut self, now: Instant) -> Vec<WantedGrant> {
        let (planner, mut cx) = self.planning(now);
        let review = planner.review(&mut cx);
        self.dismiss_unused_donors(now);
        let (planner, mut cx) = self.planning(now);
        let survey = planner.survey(&review, &mut cx);
        let grants = planner.place(review, &mut cx);
        self.tasks.extend(survey);
        grants
    }

    /// Advances the detach, in place of the planning of a volume that is served: cancels rebuilds,
    /// finds witnesses, drops the donors that are no longer needed, and makes the last record once
    /// the checksums are saved.
    fn continue_detach(&mut self, now: Instant) {
        self.map.slabs().for_each(Slab::cancel_rebuild);
        self.map.slabs().for_each(Slab::give_up_stale);
        let awaits_witnesses = self.detach.phase() == DetachPhase::Begun
            && self.witnesses.recruit(&mut self.donors, &mut self.records, &self.pool, now);
        let held = self.map.copies_held();
        let is_acting = |it| self.records.is_in_overlap(it) || self.records.is_witness(it);
        for donor in self.donors.select(|it, _| held[it.0] == 0 && !is_acting(it)) {
            self.dismiss(donor);
        }
        // A donor that the detach waits for may have been declared dead with `swapmeet forget`,
        // which only other donors can say.
        let is_waiting = !self.detach.awaited(&self.donors, &self.records, now).is_empty();
        self.tasks.extend(self.pool.survey(is_waiting || awaits_witnesses, Urgency::High, now));
        if !awaits_witnesses && let Some(acting) = self.detach.seal(&self.donors, &mut self.records)
        {
            self.append_record(&acting);
        }
    }

    fn append_record(&mut self, acting: &[DonorIndex]) {
        self.records.append(acting, &self.donors);
        self.save_restart_state();
        self.tasks.push(Task::Wake);
        self.activate_record();
    }

    /// If the pending record has become active (stored by every acting donor), lets the writes go
    /// on that were waiting for that.
    fn activate_record(&mut self) {
        let Some(versions) = self.records.activate(&self.donors) else { return };
        self.map.slabs().zip(versions).for_each(|(slab, version)| slab.set_recorded(version));
        self.map.flags.note_active_record();
        self.save_restart_state();
        self.tasks.push(Task::Wake);
    }

    fn dismiss_unused_donors(&mut self, now: Instant) {
        for (donor, held) in self.donors.indices().zip(self.map.copies_held()) {
            let Some(entry) = self.donors.get_mut(donor).filter(|it| it.is_listed()) else {
                continue;
            };
            if held > 0 || matches!(entry.pending(), Some(PendingRpc::Grant(_))) {
                entry.mark_used(now);
            } else if (entry.is_leaving() || entry.is_idle(now))
                && !self.records.is_in_overlap(donor)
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

    /// Drops the copies of the donors that the user has declared `dead`.
    fn forget(&mut self, dead: &[Incarnation]) {
        self.pool.forget(dead);
        let is_news = |dead: &Incarnation| {
            self.donors.find(*dead).is_some_and(|(it, _)| !self.is_doubted(it))
        };
        for donor in self.donors.forgotten(&Vec::from_iter(dead.iter().copied().filter(is_news))) {
            if self.must_drop_now(donor) {
                self.dismiss(donor);
            }
        }
    }

    /// True unless `donor`, which has lost its copies, must stay in the table for the time being.
    fn must_drop_now(&mut self, donor: DonorIndex) -> bool {
        !self.is_displaced()
            && !self.doubts_loss(donor)
            && !self.detach.keeps_lost_donor(donor, &self.donors, &self.records)
    }

    /// Drops the copies on `donor`, and leaves that donor out of the next record.
    fn dismiss(&mut self, donor: DonorIndex) {
        let Some(entry) = self.donors.get_mut(donor).filter(|it| it.is_listed()) else { return };
        self.map.lose_donor(donor);
        self.unsaved_tables.retain(|&(holder, _)| holder != donor);
        entry.set_phase(Phase::Dismissed);
        self.records.donor_dismissed(donor);
        self.tasks.extend(self.donors.disconnect(donor));
        self.save_restart_state();
    }
}
