//! Chooses the next request for each donor, and acts on its answer.
//!
//! A donor is asked one thing at a time. In order of priority, that is: a renewal, a record that it
//! lacks, or a slab for the group that is forming.

use std::time::Instant;

use swapmeet_protocol::{
    Demand, DonorInfo, Duty, Price, Record, Refusal, RemoteAddr, Reply, Request,
};
use swapmeet_queue::DonorIndex;
use swapmeet_volume::{PendingRpc, Phase, RpcResult, Task};

use super::PackedController;
use super::reclaims::Holding;
use crate::log::Group;

impl PackedController {
    /// Sends `donor` its next request, if one is due and none is pending.
    pub(super) fn send_next_rpc(&mut self, donor: DonorIndex, now: Instant) {
        if let Some(rpc) = self.next_rpc(donor, now) {
            self.tasks.extend(self.donors.ask(donor, rpc, now));
        }
    }

    pub(super) fn handle_answer(&mut self, donor: DonorIndex, answer: RpcResult, now: Instant) {
        let Some(entry) = self.donors.get_mut(donor) else { return };
        let Some(rpc) = entry.end_rpc(&answer, now) else { return };
        let (incarnation, phase) = (entry.identity().incarnation, entry.phase());
        match (rpc, answer) {
            (_, Err(Some(refusal @ (Refusal::TakenOver(_) | Refusal::Deleted)))) => {
                self.records.supersede(refusal);
                self.store.abandon();
                self.tasks.extend(self.donors.disconnect_all());
                self.tasks.push(Task::Wake);
            }
            (_, Err(Some(Refusal::NoSuchVolume))) => {
                if phase == Phase::Serving {
                    let name = &entry.identity().name;
                    log::warn!(
                        "donor {name} has restarted or freed the volume: its slabs are gone"
                    );
                }
                self.dismiss(donor);
                self.donors.get_mut(donor).into_iter().for_each(|it| it.set_phase(Phase::Gone));
            }
            (PendingRpc::Renew, Ok(Reply::Donor(info))) => self.renewed(donor, &info, now),
            (PendingRpc::Store(sequence), Ok(_)) => {
                entry.stored(self.records.stored(donor, sequence), now);
            }
            (PendingRpc::Grant(_), Ok(Reply::Granted(region))) if phase == Phase::Serving => {
                self.records.slab_granted(donor);
                self.granted(donor, region, now);
            }
            (PendingRpc::Grant(_), answer) => {
                self.pool.offer_failed(incarnation, answer.err().flatten(), now);
                self.records.grant_failed();
                self.forming.take_if(|it| it.awaits_grant(donor));
            }
            (PendingRpc::Store(_), Err(refusal)) if phase == Phase::Enlisting => {
                self.pool.offer_failed(incarnation, refusal, now);
                self.dismiss(donor);
            }
            _ => {}
        }
    }

    fn next_rpc(&self, donor: DonorIndex, now: Instant) -> Option<(PendingRpc, Request)> {
        let entry = self.donors.get(donor).filter(|entry| entry.can_be_asked(now))?;
        let Record { volume, generation, sequence, .. } = *self.records.newest();
        if entry.phase() == Phase::Serving && entry.is_due_for_renewal(now) {
            let demand = self
                .bid
                .filter(|&bid| bid < Price::FIRM)
                .map(|bid| Demand { bid, bytes: self.store.spec.min_slab_bytes() });
            Some((PendingRpc::Renew, Request::Renew { volume, generation, demand }))
        } else if let Some(record) = self.records.record_for(donor, entry) {
            Some(entry.store_request(record))
        } else {
            let group = self.forming.as_ref().filter(|it| it.awaits_grant(donor))?;
            let (slab, bytes, bid) =
                (group.number.try_into().ok()?, group.shape.slab_bytes, group.bid);
            Some((
                PendingRpc::Grant(group.number),
                Request::Grant { volume, slab, bytes, sequence, bid },
            ))
        }
    }

    fn renewed(&mut self, donor: DonorIndex, info: &DonorInfo, now: Instant) {
        let may_wait = self.donors.is_large();
        let Some(entry) = self.donors.get_mut(donor) else { return };
        if entry.duty().map_or(Duty::Lending, |(duty, _)| duty) != info.duty {
            self.pool.expect_change();
        }
        entry.renewed(info, may_wait, now);
        let slab_bytes = self.store.spec.min_slab_bytes();
        let is_up_to_date = self.records.has_newest(donor) && self.records.is_up_to_date();
        let holding = Holding { bytes: self.held_bytes()[donor.0], is_up_to_date };
        self.pool.take_adverts(info, slab_bytes, now);
        self.reclaims.renewed(donor, info, holding, slab_bytes, now);
        self.forget(&info.forgotten);
    }

    /// Takes a slab for the group that is forming, and puts that group into service if the slab was
    /// its last. A slab that comes after its group was given up is freed by the next record.
    fn granted(&mut self, donor: DonorIndex, region: RemoteAddr, now: Instant) {
        let Some(forming) = self.forming.as_mut().filter(|it| it.awaits_grant(donor)) else {
            return;
        };
        if let Some(entry) = self.donors.get(donor) {
            self.pool.deduct(entry.identity().incarnation, forming.shape.slab_bytes);
        }
        if let Some(slabs) = forming.granted(donor, region) {
            if let Some(column) = forming.column {
                let source = self.store.state.slabs(forming.number)[column].donor;
                if self.store.with_log(|log| log.begin_move(forming.number, column, slabs[0])) {
                    return forming.start_copying(source, now);
                }
                self.store.with_log(|log| log.add_slab(forming.number, column, slabs[0]));
            } else {
                let group = Group::new(forming.shape, &slabs, self.store.spec.strip_bytes);
                self.store.with_log(|log| log.add_group(forming.number, group));
                self.short_since = None;
            }
            self.pool.expect_change();
            self.forming = None;
        }
    }
}
