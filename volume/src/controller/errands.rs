//! What to ask of each donor next, and what to make of its answer.

use std::time::Instant;

use swapmeet_protocol::{Duty, Record, Refusal, Reply, Request, Serial};
use swapmeet_queue::DonorIndex;

use super::MirrorController;
use super::ending::DetachPhase;
use super::record::number;
use super::seat::{DonorEntry, PendingRpc, Phase};
use crate::driver::Task;
use crate::map::{Location, Provisioning};
use crate::pool::ChecksumTableId;

impl MirrorController {
    pub(super) fn end_errand(
        &mut self,
        donor: DonorIndex,
        answer: Result<Reply, Option<Refusal>>,
        now: Instant,
    ) {
        let (sequence, slab_bytes) = (self.record.sequence, self.map.geometry.slab_bytes());
        let is_recorded = self.is_recorded();
        let Some(seat) = &mut self.seats[donor.0] else { return };
        let Some(errand) = seat.end_errand(answer.as_ref().map(drop), now) else { return };
        match (errand, answer) {
            (_, Err(Some(refusal @ (Refusal::TakenOver(_) | Refusal::Deleted)))) => {
                self.supersede(refusal)
            }
            (_, Err(Some(Refusal::NoSuchVolume))) => self.lose(donor),
            (PendingRpc::Renew, Ok(Reply::Donor(info))) => {
                if seat.duty.map_or(Duty::Lending, |(duty, _)| duty) != info.duty {
                    self.market.expect_change();
                }
                self.market.hear(&info, slab_bytes, now);
                seat.renewed(&info, slab_bytes, is_recorded && seat.stored == Some(sequence), now);
                self.forget(&info.forgotten);
            }
            (PendingRpc::Store { sequence }, Ok(_)) => self.stored(donor, sequence, now),
            (PendingRpc::Save { slab }, Ok(_)) => seat.saved_slabs = slab + 1,
            (PendingRpc::Grant { slab }, Ok(Reply::Granted(region)))
                if seat.phase == Phase::Serving =>
            {
                (seat.outdated, seat.last_used) = (sequence, now);
                seat.lent_slabs += 1;
                self.market.expect_change();
                self.market.take(seat.identity.incarnation, slab_bytes);
                let (slab, copy) = (self.map.slab(slab), Location { donor, region });
                // One that is not offered has nothing to copy.
                let is_empty = |_: &u32| slab.copies().provisioning == Provisioning::Wanted;
                slab.add(copy).filter(is_empty).into_iter().for_each(|it| slab.complete(it));
                self.is_outdated = true;
            }
            (PendingRpc::Grant { .. }, answer) => {
                self.market.rebuff(seat.identity.incarnation, answer.err().flatten(), now);
                // It may have granted the slab all the same.
                self.is_outdated = true;
            }
            (PendingRpc::Store { .. }, Err(refusal)) if seat.phase == Phase::Enlisting => {
                self.market.rebuff(seat.identity.incarnation, refusal, now);
                self.dismiss(donor);
            }
            _ => {}
        }
    }

    /// Asks the next thing of one donor. It would `wish` for a copy of this slab.
    pub(super) fn tend(&mut self, donor: DonorIndex, wish: Option<usize>, now: Instant) {
        let next =
            self.seats[donor.0].as_ref().and_then(|it| self.errand_for(donor, it, wish, now));
        let Some(seat) = &mut self.seats[donor.0] else { return };
        if seat.phase == Phase::Serving
            && !seat.is_connected
            && self.ending == DetachPhase::NotBegun
        {
            seat.is_connected = true;
            self.tasks.push(Task::Connect(donor, seat.identity.clone()));
        }
        if let Some((errand, request)) = next {
            seat.begin_errand(errand, now);
            self.tasks.push(Task::Ask(donor, seat.identity.clone(), request.into()));
        }
    }

    fn errand_for(
        &self,
        donor: DonorIndex,
        seat: &DonorEntry,
        wish: Option<usize>,
        now: Instant,
    ) -> Option<(PendingRpc, Request)> {
        let Record { volume, generation, sequence, .. } = self.record;
        if !seat.can_be_asked(now) {
            None
        } else if seat.is_due_for_renewal(now)
            || seat.is_in_overlap
                && seat.phase == Phase::Serving
                && seat.heard_as_of < self.doubt_since
        {
            Some((
                PendingRpc::Renew,
                Request::Renew { volume, generation, demand: self.standing_demand() },
            ))
        } else if let Some(record) = self.news_for(seat) {
            let request =
                if seat.phase == Phase::Enlisting { Request::Enlist } else { Request::Store };
            Some((PendingRpc::Store { sequence: record.sequence }, request(record.clone())))
        } else if let Some(place) = self.unsaved_slab(donor) {
            let slab = number(place).into();
            let table = self.map.save_checksums(ChecksumTableId { volume, generation, slab });
            Some((
                PendingRpc::Save { slab: place },
                Request::SaveChecksums { volume, generation, slab, table },
            ))
        } else {
            let place = wish.filter(|&slab| self.can_grant(donor, slab))?;
            let (bytes, slab) = (self.map.geometry.bytes_of(place), number(place).into());
            Some((
                PendingRpc::Grant { slab: place },
                Request::Grant { volume, slab, bytes, sequence, bid: self.bid_for(place) },
            ))
        }
    }

    /// The memory must be fresh, and with every link up, no lost write is left to land in it.
    pub(super) fn can_grant(&self, donor: DonorIndex, slab: usize) -> bool {
        let is_fit = |seat: &DonorEntry| seat.phase == Phase::Serving && self.knows_of(seat, slab);
        !self.is_pending
            && self.map.reachability(donor).is_whole()
            && self.seats[donor.0].as_ref().is_some_and(is_fit)
    }

    fn stored(&mut self, donor: DonorIndex, sequence: Serial, now: Instant) {
        let Some(seat) = &mut self.seats[donor.0] else { return };
        seat.stored = Some(sequence);
        match seat.phase {
            Phase::Enlisting => (seat.phase, seat.out_of_reach_since) = (Phase::Serving, Some(now)),
            Phase::Dismissed if sequence > seat.outdated => seat.phase = Phase::Gone,
            _ => {}
        }
        self.bring_into_force();
    }

    fn supersede(&mut self, refusal: Refusal) {
        self.superseded.get_or_insert(refusal);
        self.map.flags.abandon();
        self.disconnect_all();
        self.tasks.push(Task::Wake);
    }
}
