//! Gives a named volume back to its borrower, after a tender or `swapmeet set` has claimed it.
//!
//! Neither changes a page, and both leave the borrower's generation in their records. So a borrower
//! that is told of a takeover looks at the newest record. If that has no later generation, its
//! checksums are still right, and it *resumes*: it makes a new claim, and goes on with the copies
//! of that record (G6). Otherwise another host has attached the volume (G7).
//!
//! The first record of the new claim keeps the old generation too. A worker that dies before it has
//! saved the claim can then resume once more.

use std::cell::Cell;
use std::rc::Rc;

use swapmeet_protocol::{Incarnation, Kind, Name, Record, Refusal, Serial, VolumeId};

use super::Pool;
use super::access::Access;
use super::lock::{Locked, Presence};
use crate::error::VolumeError;

impl Pool {
    /// True if the donors show that the borrower whose own record is `own` has lost its volume: the
    /// volume was deleted, another borrower has attached it since, or its name is now another's.
    pub async fn has_superseded(&mut self, own: &Record) -> bool {
        self.has_given_up(&own.name, own.volume)
            || self.fetch(own.volume).await.is_some_and(|it| check_generation(&it, own).is_err())
    }

    /// Whether anybody has claimed `volume` since the writer of `generation` did. `None` if none is
    /// known to have, but some donor that is up does not answer.
    pub(crate) async fn find_later_claim(
        access: Access,
        (volume, generation): (VolumeId, Serial),
    ) -> Option<bool> {
        let mut pool = Self::gather(access, false).await.ok()?;
        pool.find_members().await.ok()?;
        let is_claimed = pool.has_later_claim(volume, generation);
        let mut up = pool.members.values().filter(|it| it.is_up).map(|it| &it.identity);
        (is_claimed || up.all(|it| pool.place_of(it).is_some() || pool.is_gone(it)))
            .then_some(is_claimed)
    }

    /// Claims a volume again for the borrower whose own record is `own`, and whose overlap set is
    /// `overlap`. Returns the record to go on from, with the borrower's new generation.
    ///
    /// `own_claim` carries the borrower's latest claim from one attempt to the next, as long as
    /// only `set` has come in between.
    pub(crate) async fn resume(
        access: Access,
        own: Record,
        overlap: Vec<Incarnation>,
        own_claim: Rc<Cell<u64>>,
    ) -> Result<Record, VolumeError> {
        own_claim.update(|claim| claim.max(own.generation.claim));
        let (host, mut pool) = (access.host(), Self::gather(access, false).await?);
        if pool.listings().all(|it| it.volume != own.volume) {
            pool.find_all().await?;
        }
        let is_listed = pool.listings().any(|it| it.volume == own.volume);
        if pool.deleted.contains(&own.volume) || !is_listed && pool.absences().is_none() {
            return Err(VolumeError::Superseded(Refusal::Deleted));
        }
        let not_in_reach =
            VolumeError::NotInReach(own.name.clone(), pool.absences().unwrap_or_default());
        let record = pool.fetch(own.volume).await.ok_or(not_in_reach)?;
        check_generation(&record, &own)?;
        let mut locked = pool.lock_record(record).await?;
        let is_own = |locked: &Locked| locked.is_own(own_claim.get(), &overlap);
        let claim = locked.fence_all(&host, |it| it.check_resumption(&own, is_own(it))).await?;
        if is_own(&locked) {
            own_claim.set(claim);
        }
        locked.begin_claim(claim, host, locked.record.generation).await?;
        Ok(Record { generation: Serial::first(claim), ..locked.record })
    }

    /// True if `volume` was deleted, or if the donors know only other volumes called `name`.
    pub(super) fn has_given_up(&self, name: &Name, volume: VolumeId) -> bool {
        self.deleted.contains(&volume)
            || self.listings().all(|it| it.volume != volume)
                && self.listings().any(|it| it.kind == Kind::Named && it.name == *name)
    }

    pub(super) fn has_later_claim(&self, volume: VolumeId, generation: Serial) -> bool {
        self.listings().any(|it| it.volume == volume && it.sequence.claim > generation.claim)
    }
}

impl Locked {
    /// True if the record is of the borrower's `own_claim`, or of the very next claim and still
    /// names the borrower, and if a donor of `overlap` that is acting in it answers.
    ///
    /// No tender has then had the volume, so its acting set has kept every donor of `overlap`, and
    /// any further claim would have stored its record on that donor. So the borrower can go on with
    /// that one alone, as it always can.
    fn is_own(&self, own_claim: u64, overlap: &[Incarnation]) -> bool {
        (own_claim..=own_claim + 1).contains(&self.record.sequence.claim)
            && self.record.borrower().is_some()
            && (self.record.acting_set())
                .any(|it| overlap.contains(&it.incarnation) && self.presence(it) == Presence::Here)
    }

    fn check_resumption(&self, own: &Record, is_own: bool) -> Result<(), VolumeError> {
        check_generation(&self.record, own)?;
        match self.missing_donors() {
            Some(missing) if is_own && missing.stranded_slabs == 0 => Ok(()),
            _ => self.check_donors(false),
        }
    }
}

/// Fails if `newest` shows a borrower after the one whose own record is `own`.
fn check_generation(newest: &Record, own: &Record) -> Result<(), VolumeError> {
    let host = newest.borrower().map_or(Name::lossy("another"), |host| host.name.clone());
    match newest.generation.claim > own.generation.claim {
        true => Err(VolumeError::Superseded(Refusal::TakenOver(host))),
        false => Ok(()),
    }
}
