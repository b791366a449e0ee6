//! Chooses the next request for each donor, and acts on its answer.
//!
//! A donor is asked one thing at a time. In order of priority, that is: a renewal, a record that it
//! lacks, a slab's checksums during a detach, or memory for a new copy.

use std::time::Instant;

use swapmeet_protocol::{DonorInfo, Duty, Record, Refusal, Reply, Serial};
use swapmeet_queue::DonorIndex;
use swapmeet_volume::{
    ChecksumTableId, DonorEntry, Location, PendingRpc, Phase, RpcResult, SlabMap, Task,
};

use super::MirrorController;
use crate::map::Provisioning;
use crate::planner::WantedGrant;
use swapmeet_protocol::Request;

impl MirrorController {
    /// Sends `donor` its next request, if one is due and none is pending. `grant` is the slab that
    /// the planner wants from this donor, if any.
    pub(super) fn send_next_rpc(
        &mut self,
        donor: DonorIndex,
        grant: Option<&WantedGrant>,
        now: Instant,
    ) {
        if let Some(rpc) = self.next_rpc(donor, grant, now) {
            self.tasks.extend(self.donors.ask(donor, rpc, now));
        }
    }

    pub(super) fn handle_answer(&mut self, donor: DonorIndex, answer: RpcResult, now: Instant) {
        let Some(entry) = self.donors.get_mut(donor) else { return };
        let Some(rpc) = entry.end_rpc(&answer, now) else { return };
        let (incarnation, phase) = (entry.identity().incarnation, entry.phase());
        let is_table_of =
            |&(holder, slab): &_| (holder, PendingRpc::SaveChecksums(slab)) == (donor, rpc);
        match (rpc, answer) {
            (_, Err(Some(Refusal::TakenOver(_)))) if self.can_resume() => self.displace(),
            (_, Err(Some(refusal @ (Refusal::TakenOver(_) | Refusal::Deleted)))) => {
                self.supersede(refusal)
            }
            (_, Err(Some(Refusal::NoSuchVolume))) if self.must_drop_now(donor) => {
                self.drop_lost_donor(donor);
            }
            (_, Err(Some(Refusal::NoSuchVolume))) => {}
            _ if self.is_displaced() => {}
            (PendingRpc::Renew, Ok(Reply::Donor(info))) => self.renewed(donor, &info, now),
            (PendingRpc::Store(sequence), Ok(_)) => self.stored(donor, sequence, now),
            (_, Ok(_) | Err(Some(_))) if self.unsaved_tables.iter().any(is_table_of) => {
                self.unsaved_tables.retain(|it| !is_table_of(it));
            }
            (PendingRpc::SaveChecksums(slab), Ok(_)) => self.detach.saved(donor, slab),
            (PendingRpc::Grant(slab), Ok(Reply::Granted(region))) if phase == Phase::Serving => {
                self.donors.get_mut(donor).into_iter().for_each(|it| it.mark_used(now));
                self.records.slab_granted(donor);
                self.pool.expect_change();
                self.pool.deduct(incarnation, self.map.geometry.slab_bytes());
                self.unsaved_tables.extend(self.records.is_tender().then_some((donor, slab)));
                self.add_copy(slab, Location { donor, region });
            }
            (PendingRpc::Grant(_), answer) => {
                self.pool.offer_failed(incarnation, answer.err().flatten(), now);
                self.records.grant_failed();
            }
            (PendingRpc::Store(_), Err(refusal)) if phase == Phase::Enlisting => {
                self.pool.offer_failed(incarnation, refusal, now);
                self.dismiss(donor);
            }
            _ => {}
        }
    }

    /// True if the next record should wait, because swap is growing and more of its grants can be
    /// had first. No grant is asked for while a record is pending, so one record for each would be
    /// slow.
    pub(super) fn is_batching_grants(&self, grants: &[WantedGrant], now: Instant) -> bool {
        let is_for_growth =
            |slab| self.map.slab(slab).copies().provisioning == Provisioning::Wanted;
        let is_granting = |(donor, entry): (DonorIndex, &DonorEntry)| match entry.pending() {
            _ if entry.is_unresponsive(now) => false,
            Some(PendingRpc::Grant(slab)) => is_for_growth(slab),
            _ => grants.iter().find(|it| it.donor == donor).is_some_and(|it| self.can_ask_for(it)),
        };
        grants.iter().all(|grant| is_for_growth(grant.slab)) && self.donors.iter().any(is_granting)
    }

    fn next_rpc(
        &self,
        donor: DonorIndex,
        grant: Option<&WantedGrant>,
        now: Instant,
    ) -> Option<(PendingRpc, Request)> {
        let entry = self.donors.get(donor).filter(|entry| entry.can_be_asked(now))?;
        let Record { volume, generation, sequence, .. } = *self.records.newest();
        let fenced = self.records.newest().fenced_generation();
        let unsaved = self.unsaved_tables.iter().find(|it| it.0 == donor).map(|it| it.1);
        let wire_number = |slab: usize| u32::try_from(slab).unwrap_or(u32::MAX);
        if entry.phase() == Phase::Serving
            && (entry.is_due_for_renewal(now) || self.records.needs_sign_of_life(donor, entry))
        {
            let demand = self.planner.standing_demand();
            Some((PendingRpc::Renew, Request::Renew { volume, generation: fenced, demand }))
        } else if let Some(record) = self.records.record_for(donor, entry) {
            Some(entry.store_request(record))
        } else if let Some(number) =
            unsaved.or_else(|| self.detach.next_slab_to_save(donor, &self.records))
        {
            let slab = wire_number(number);
            let table = self.map.save_checksums(ChecksumTableId { volume, generation, slab });
            Some((
                PendingRpc::SaveChecksums(number),
                Request::SaveChecksums { volume, generation: fenced, slab, table },
            ))
        } else {
            let number = grant.filter(|grant| self.can_ask_for(grant))?.slab;
            let (slab, bytes) = (wire_number(number), self.map.geometry.bytes_of(number));
            let bid = self.planner.bid_for(number);
            Some((PendingRpc::Grant(number), Request::Grant { volume, slab, bytes, sequence, bid }))
        }
    }

    /// True if a grant now would give memory that no old write can land in. For that the donor must
    /// have freed any earlier copy of the slab, and have fenced every queue's earlier connections.
    fn can_ask_for(&self, &WantedGrant { donor, slab }: &WantedGrant) -> bool {
        !self.records.is_pending()
            && self.map.is_reachable(donor)
            && self.donors.is(donor, |entry| entry.phase() == Phase::Serving)
            && self.records.knows_slab(donor, slab)
    }

    fn renewed(&mut self, donor: DonorIndex, info: &DonorInfo, now: Instant) {
        let may_wait = self.donors.is_large();
        let Some(entry) = self.donors.get_mut(donor) else { return };
        if entry.duty().map_or(Duty::Lending, |(duty, _)| duty) != info.duty {
            self.pool.expect_change();
        }
        entry.renewed(info, may_wait, now);
        self.pool.take_adverts(info, self.map.geometry.slab_bytes(), now);
        self.planner.renewed(donor, info, &self.records);
        self.forget(&info.forgotten);
    }

    fn stored(&mut self, donor: DonorIndex, sequence: Serial, now: Instant) {
        let Some(entry) = self.donors.get_mut(donor) else { return };
        entry.stored(self.records.stored(donor, sequence), now);
        self.activate_record();
    }

    /// Adds a copy for the repairer to fill. A slab that swap is still growing into (not yet
    /// `Offered`) has nothing to copy, so its new copy is current at once.
    fn add_copy(&self, slab: usize, location: Location) {
        let slab = self.map.slab(slab);
        if let Some(rebuild) = slab.add(location)
            && slab.copies().provisioning == Provisioning::Wanted
        {
            slab.complete(rebuild);
        }
    }

    /// Drops `donor` and its copies, after the donor has said that it holds nothing of the volume.
    pub(super) fn drop_lost_donor(&mut self, donor: DonorIndex) {
        if let Some(entry) = self.donors.get(donor).filter(|it| it.phase() == Phase::Serving) {
            log::warn!(
                "donor {} has restarted or freed the volume: its copies are gone",
                entry.identity().name
            );
        }
        self.dismiss(donor);
        if let Some(entry) = self.donors.get_mut(donor) {
            entry.set_phase(Phase::Gone);
        }
    }

    /// Makes all of the volume's I/O fail for good, and disconnects from its donors. Called when a
    /// donor has said that the volume was taken over or deleted (G7).
    pub(super) fn supersede(&mut self, refusal: Refusal) {
        self.records.supersede(refusal);
        self.map.flags.abandon();
        self.tasks.extend(self.donors.disconnect_all());
        self.tasks.push(Task::Wake);
    }
}
