//! Decides whether a named volume needs a tender, and whether one may take it.
//!
//! A *tender* does for a volume that nobody serves what its borrower would: it claims the volume,
//! repairs and moves its copies, and detaches it again. That is one *turn*. A turn changes no page,
//! so `attach` may take the volume from a tender at once, and a dead borrower may still resume.

use swapmeet_allocator::is_worth_moving;
use swapmeet_protocol::limits::{DEAD_SILENCE, TENDING_GRACE};
use swapmeet_protocol::{DonorInfo, Duty, Identity, Record, Request, SlabCopy, Version, VolumeId};

use super::Pool;
use super::lock::Locked;
use crate::error::VolumeError;

/// The state of one named volume's copies, as the donors that answer show it.
pub struct Assessment {
    /// The volume's newest record.
    pub record: Record,
    /// True if the volume's borrower or tender is alive and running.
    pub is_served: bool,
    /// What is to be done about the volume's copies and acting donors.
    pub need: Need,
    /// The part of `need` that is about copies.
    pub copies_need: Need,
    /// The size of the copies that the volume lacks, or has too many.
    pub unsettled_bytes: u64,
}

/// What a volume needs, from the least urgent to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// The volume is as it should be.
    Nothing,
    /// A copy should be made or moved, but no donor has room for it.
    Room,
    /// A tender has work to do, for this reason.
    Turn(&'static str),
}

impl Pool {
    /// Assesses `volume`, and has the donors that it no longer uses free their parts. `None` if no
    /// donor that answers has the volume.
    pub async fn assess(&mut self, volume: VolumeId) -> Option<Assessment> {
        let record = self.fetch(volume).await?;
        self.free_leftovers_if_active(&record).await;
        self.inspect().await;
        self.act_for_owner_of(volume).await;
        let holders = Vec::from_iter(record.donors.iter().map(|it| self.holder(&record, it)));
        let (mut copies_need, mut unsettled_bytes) = (Need::Nothing, 0);
        for copies in &record.slabs {
            let current = copies.iter().filter(|it| it.is_current);
            let holder = |copy: &SlabCopy| holders[usize::from(copy.donor)];
            let sources = Vec::from_iter(current.filter_map(holder));
            copies_need = copies_need.max(self.need_of_slab(&record, copies, &sources));
            let unsettled = sources.len().abs_diff(record.layout.copies().into()) as u64;
            unsettled_bytes +=
                if sources.is_empty() { 0 } else { unsettled * record.layout.slab_bytes() };
        }
        let need = match self.need_of_acting_set(&record) {
            Need::Nothing => copies_need,
            need => need,
        };
        Some(Assessment {
            is_served: self.is_served(&record),
            record,
            need,
            copies_need,
            unsettled_bytes,
        })
    }

    fn need_of_acting_set(&self, record: &Record) -> Need {
        let (is_acting, holders) = (
            |it: &Identity| record.acting_set().any(|acting| acting == it),
            Vec::from_iter(record.holders()),
        );
        let is_leaving_witness =
            |it: &DonorInfo| it.duty != Duty::Lending && !holders.contains(&&it.identity);
        let could_witness = |it: &DonorInfo| it.duty == Duty::Lending && !is_acting(&it.identity);
        if record.host.is_some() {
            Need::Turn("its host is not heard from")
        } else if record.acting_set().any(|it| self.holder(record, it).is_none()) {
            Need::Turn("a donor is down or has restarted")
        } else if holders.iter().any(|it| !is_acting(it) && self.holder(record, it).is_some()) {
            Need::Turn("a donor is back")
        } else if record
            .acting_set()
            .filter_map(|it| self.holder(record, it))
            .any(is_leaving_witness)
            || record.acting_set.len() < record.wanted_acting_donors()
                && self.usable().any(could_witness)
        {
            Need::Turn("it needs a witness")
        } else {
            Need::Nothing
        }
    }

    /// What a slab with these `copies` needs. `sources` are the donors that answer and have a
    /// current one.
    fn need_of_slab(&self, record: &Record, copies: &[SlabCopy], sources: &[&DonorInfo]) -> Need {
        let wanted = usize::from(record.layout.copies());
        let mut takers = self.usable().filter(|it| {
            it.free_bytes >= record.layout.slab_bytes()
                && sources.iter().all(|source| source.identity != it.identity)
        });
        let if_room = |has_room, reason| if has_room { Need::Turn(reason) } else { Need::Room };
        let wishing = sources.iter().filter(|it| it.wish_bytes > 0).map(|it| it.ask).max();
        if sources.is_empty() {
            Need::Nothing
        } else if sources.len() < wanted {
            // A copy that is being filled has its room already.
            let is_filling = |copy: &SlabCopy| {
                let donor = &record.donors[usize::from(copy.donor)];
                !copy.is_current && self.holder(record, donor).is_some()
            };
            if_room(copies.iter().any(is_filling) || takers.next().is_some(), "it lacks a copy")
        } else if copies.len() > wanted {
            Need::Turn("it has a copy too many")
        } else if sources.iter().any(|it| it.duty != Duty::Lending || it.excess_bytes > 0) {
            if_room(takers.next().is_some(), "a donor wants its memory back")
        } else if let Some(ask) = wishing {
            if_room(takers.any(|it| is_worth_moving(ask, it.ask)), "a donor's host is stalling")
        } else {
            Need::Nothing
        }
    }

    /// The report of `donor`, if it answers and still has the volume of `record`.
    fn holder(&self, record: &Record, donor: &Identity) -> Option<&DonorInfo> {
        let present = &self.present[self.place_of(donor)?];
        (present.holds(record.volume) && !self.is_gone(donor)).then_some(&present.session.donor)
    }

    /// The reports of the donors that answer and have not been forgotten.
    pub(super) fn usable(&self) -> impl Iterator<Item = &DonorInfo> {
        self.present.iter().map(|it| &it.session.donor).filter(|it| !self.is_gone(&it.identity))
    }
}

impl Locked {
    /// Fails unless a tender may take the volume: it is detached, its tender is silent, or its
    /// borrower has been dead for [`TENDING_GRACE`] and would be able to resume.
    pub async fn check_is_unserved(&mut self) -> Result<(), VolumeError> {
        let Some(host) = self.record.host.clone() else { return Ok(()) };
        let (name, silence) =
            (self.record.name.clone(), self.states.values().map(|it| it.silence).min());
        if host.is_tender() {
            let is_silent = silence >= Some(DEAD_SILENCE);
            return is_silent.then_some(()).ok_or(VolumeError::Tended { name, host: host.name });
        }
        // A frozen borrower is silent too, but its kernel keeps its channels open.
        let is_dead =
            silence >= Some(TENDING_GRACE) && self.states.values().all(|it| !it.is_connected);
        match is_dead && self.can_borrower_resume().await {
            true => Ok(()),
            false => Err(VolumeError::Attached { name, host: host.name }),
        }
    }

    /// True if some donor says that the newest record came from a program that can resume. An older
    /// borrower would take any claim for the loss of its volume.
    pub(super) async fn can_borrower_resume(&mut self) -> bool {
        let Record { volume, sequence, .. } = self.record;
        for donor in &mut self.pool.present {
            let state = self.states.get(&donor.identity().incarnation);
            if state.is_some_and(|it| it.record.sequence == sequence)
                && let Ok(Version(4..)) = donor.session.ask(Request::WriterVersion(volume)).await
            {
                return true;
            }
        }
        false
    }
}
