//! The claim, the first step of an attach: makes this host a named volume's only writer (G7), with
//! its newest record (G10).
//!
//! ```text
//! Locked ──▶ Checked ──▶ Fenced ──▶ Restored ──▶ Claimed
//!               ▲          │
//!               └──────────┘ until no donor that answers is left to fence
//! ```
//!
//! 1. *Check* that the volume may be taken from its writer, and that the record can be shown to be
//!    the newest. `quorum.rs` says which donors that takes.
//! 2. *Fence* the donors with a higher claim number, so that the old writer can change nothing
//!    more. Then check the record again, since the old writer may have stored a last one.
//! 3. *Restore* the checksums that the last writer saved, if it detached cleanly.
//! 4. *Store* the first record of the new claim on every acting donor.
//!
//! Invariants:
//!
//! - The new claim number is higher than any that a locked donor has seen.
//! - Acting donors are fenced before other donors.
//! - The claim succeeds, and so the caller may write, only once the new acting set has the record.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use swapmeet_protocol::{Host, Identity, Record, Request, Serial, Session, SlabCopy, VolumeId};

use super::lock::Locked;
use super::lock::Presence::{Gone, Here};
use super::{ConnectedDonor, donor_error};
use crate::error::VolumeError;

/// What the claim number (which orders a volume's attaches) rises by, instead of 1, when the claim
/// goes on without donors that it needs. That puts it above any claim number that those donors may
/// have seen.
const CLAIM_STEP_AFTER_LOSS: u64 = 1 << 32;

/// What a new writer may do in order to get a volume.
#[derive(Clone, Copy, Debug)]
pub struct ClaimOptions {
    /// Which kind of writer the volume may be taken from.
    pub takeover: Takeover,
    /// True to go on without donors that may have a newer record or the only copies of some slabs.
    /// This is `attach --accept-loss`.
    pub accepts_loss: bool,
    /// True for a tender, which changes no page. It keeps the last writer's generation, so that the
    /// saved checksums stay valid, and so that the last writer can resume.
    pub is_tender: bool,
}

impl ClaimOptions {
    /// A tender's claim. Call [`Locked::check_is_unserved`] first, or it takes a live borrower's
    /// volume, whose I/O then waits until that has resumed.
    pub const TENDER: Self =
        Self { takeover: Takeover::Anybody, accepts_loss: false, is_tender: true };
}

/// Whom a volume may be taken from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takeover {
    /// Take the volume if it is detached, if a tender has it, or if its writer has died.
    TheDead,
    /// Take the volume even from a live writer. This is `attach --force`.
    Anybody,
}

/// Loads the checksums that a volume's last writer saved on its donors. A layout implements this.
pub trait ChecksumRestore {
    /// Loads one slab's `table`, if it is intact and is the one that `id` names. Returns whether it
    /// was loaded. If not, nothing has changed.
    fn load_checksums(&self, id: ChecksumTableId, table: &[u8]) -> bool;

    /// Records that `slab` has no usable table, so that its pages are whatever its donors hold.
    fn lose_checksums(&self, slab: usize);
}

/// Says which slab of which volume a table of saved checksums belongs to.
#[derive(Clone, Copy)]
pub struct ChecksumTableId {
    /// The volume.
    pub volume: VolumeId,
    /// The writer that saved the table.
    pub generation: Serial,
    /// The slab's number.
    pub slab: u32,
}

impl Locked {
    /// Takes the volume for this host, and restores its saved checksums into `map`. Afterwards
    /// [`Self::record`] is the first record of the new claim.
    pub async fn claim(
        &mut self,
        options: ClaimOptions,
        map: &impl ChecksumRestore,
    ) -> Result<(), VolumeError> {
        let (host, first) = (self.pool.access.host(), self.record.clone());
        self.check_options(&host, options).await?;
        let check = |it: &Self| it.check_is_like(&first).and(it.check_donors(options.accepts_loss));
        let claim = self.fence_all(&host, check).await?;
        self.missing_donors().inspect(|missing_donors| missing_donors.warn(&self.record));
        self.restore_checksums(self.is_clean(), map).await;
        match options.is_tender {
            true => self.begin_claim(claim, host.as_tender(), self.record.generation).await,
            false => self.begin_claim(claim, host, Serial::first(claim)).await,
        }
    }

    /// Fails if the volume no longer has the name, size and layout of `first`, for which the caller
    /// has prepared. The record of a `set` that has lost its lock can land until the fence.
    pub(super) fn check_is_like(&self, first: &Record) -> Result<(), VolumeError> {
        let Record { name, size_bytes, layout, .. } = &self.record;
        let is_like = (name, *size_bytes, layout) == (&first.name, first.size_bytes, &first.layout);
        is_like.then_some(()).ok_or_else(|| VolumeError::Busy(first.name.clone()))
    }

    /// The number that a claim would get now.
    pub(super) fn next_claim(&self) -> u64 {
        let step = if self.missing_donors().is_some() { CLAIM_STEP_AFTER_LOSS } else { 1 };
        self.states.values().map(|it| it.claim).max().unwrap_or(0) + step
    }

    /// Fences every donor that answers, in the name of `host`, and returns the new claim's number.
    /// `check` must accept the record and the donors before, and after each batch.
    pub(super) async fn fence_all(
        &mut self,
        host: &Host,
        check: impl Fn(&Self) -> Result<(), VolumeError>,
    ) -> Result<u64, VolumeError> {
        check(self)?;
        let (claim, mut fenced) = (self.next_claim(), Vec::new());
        while self.fence(claim, host, &mut fenced).await? {
            self.catch_up().await?;
            check(self)?;
        }
        Ok(claim)
    }

    /// Stores the first record of `claim`, which names `host` and `generation`, and makes it
    /// [`Self::record`]. If that fails, a volume that was detached is put back as it was.
    pub(super) async fn begin_claim(
        &mut self,
        claim: u64,
        host: Host,
        generation: Serial,
    ) -> Result<(), VolumeError> {
        let first = self.first_record_of_claim(Serial::first(claim), host, self.is_clean());
        let claimed = Record { generation, ..first };
        let stored = self.store(&claimed, &claimed).await;
        if stored.is_ok() {
            self.pool.free_leftovers(&claimed).await;
        } else if self.is_clean() && self.record.host.is_none() {
            let restored = Record { sequence: claimed.sequence.next(), ..self.record.clone() };
            let _ = self.store(&restored, &claimed).await;
        }
        self.record = claimed;
        stored
    }

    /// True if no page can have changed since the record was made, because no borrower has the
    /// volume. The saved checksums then count, and so do the copies on donors that do not answer.
    fn is_clean(&self) -> bool {
        self.record.borrower().is_none() && self.missing_donors().is_none()
    }

    /// Prepares to read a detached volume without claiming it, and restores its saved checksums
    /// into `map`. Afterwards [`Self::record`] lists only the copies in reach, under a generation
    /// that their donors accept. No donor is given that record.
    ///
    /// It needs the same donors as a claim, unless it `accepts_loss`. The locks keep the volume
    /// detached. If they are lost, the next writer fences this reader, and the checksums reject
    /// newer pages.
    pub async fn open_for_reading(
        &mut self,
        accepts_loss: bool,
        map: &impl ChecksumRestore,
    ) -> Result<(), VolumeError> {
        let name = self.record.name.clone();
        if self.record.kind.ends_with_host() {
            return Err(VolumeError::EndsWithHost(name, self.record.kind));
        } else if let Some(tender) = self.record.tender() {
            return Err(VolumeError::Tended { name, host: tender.name.clone() });
        } else if let Some(writer) = &self.record.host {
            return Err(VolumeError::NotDetached { name, host: writer.name.clone() });
        }
        self.check_donors(accepts_loss)?;
        self.missing_donors().inspect(|missing_donors| missing_donors.warn(&self.record));
        self.restore_checksums(true, map).await;
        let claim = self.states.values().map(|it| it.claim).max().unwrap_or(0);
        let generation = self.record.generation.max(Serial::first(claim));
        self.record = self.first_record_of_claim(generation, self.pool.access.host(), false);
        Ok(())
    }

    /// Fails unless `options` allow this claim, given the volume's writer and its missing donors.
    async fn check_options(
        &mut self,
        host: &Host,
        options: ClaimOptions,
    ) -> Result<(), VolumeError> {
        if self.record.kind.ends_with_host() {
            return Err(VolumeError::EndsWithHost(self.record.name.clone(), self.record.kind));
        }
        let may_take = options.takeover == Takeover::Anybody
            || self.record.borrower().is_none()
            || self.is_unserved(Some(host)).await?;
        self.check_donors(options.accepts_loss)?;
        match self.record.borrower() {
            Some(writer) if !may_take => Err(VolumeError::Attached {
                name: self.record.name.clone(),
                host: writer.name.clone(),
            }),
            _ => Ok(()),
        }
    }

    /// Fences one batch of the donors that have given the lock, and adds them to `fenced`. Returns
    /// false if none was left to fence.
    ///
    /// Acting donors are fenced first, in a batch of their own. If an interrupted claim had reached
    /// only other donors, a later claim might not see its number, and so might not outrank it.
    async fn fence(
        &mut self,
        claim: u64,
        host: &Host,
        fenced: &mut Vec<Identity>,
    ) -> Result<bool, VolumeError> {
        let is_unfenced =
            |donor: &Identity| self.presence(donor) == Here && !fenced.contains(donor);
        let mut due =
            Vec::from_iter(self.record.acting_set().filter(|it| is_unfenced(it)).cloned());
        if due.is_empty() {
            due.extend(self.record.donors.iter().filter(|it| is_unfenced(it)).cloned());
        }
        let request = Request::Fence { volume: self.record.volume, claim, host: host.name.clone() };
        let donors = self.pool.present.iter_mut().enumerate();
        let fence = async |(place, it): (_, &mut ConnectedDonor)| {
            (place, it.session.ask(request.clone()).await)
        };
        let answers =
            join_all(donors.filter(|(_, it)| due.contains(it.identity())).map(fence)).await;
        answers.into_iter().try_for_each(|(place, answer)| self.take_answer(place, answer))?;
        fenced.extend_from_slice(&due);
        Ok(!due.is_empty())
    }

    /// Gives `map` each slab's saved checksums, or tells it that there are none. They count only if
    /// the last writer detached cleanly (`is_clean`).
    async fn restore_checksums(&mut self, is_clean: bool, map: &impl ChecksumRestore) {
        let mut has_all = true;
        for slab in 0..self.record.slabs.len() {
            if !is_clean || !self.load_checksums(slab, map).await {
                map.lose_checksums(slab);
                has_all = false;
            }
        }
        if !has_all {
            let name = &self.record.name;
            log::info!(
                "{name} lacks saved checksums, so its copies are brought into agreement as it is used"
            );
        }
    }

    /// Loads into `map` the checksums of `slab` that the last writer saved, from any donor of the
    /// slab. Returns false if none has a valid table. A volume that was never attached needs no
    /// table.
    async fn load_checksums(&mut self, slab: usize, map: &impl ChecksumRestore) -> bool {
        let Record { volume, generation, .. } = self.record;
        if self.record.is_unused() {
            return true;
        }
        let (copies, slab) = (self.record.slabs[slab].clone(), slab.try_into().unwrap_or(u32::MAX));
        let mut sessions = self.sessions();
        for copy in copies {
            if let Some(session) = &mut sessions[usize::from(copy.donor)]
                && let Ok::<Vec<u8>, _>(table) =
                    session.ask(Request::LoadChecksums { volume, slab }).await
                && map.load_checksums(ChecksumTableId { volume, generation, slab }, &table)
            {
                return true;
            }
        }
        false
    }

    /// Builds the first record of a claim (this host's takeover of the volume) from the newest
    /// record. Unless the last writer detached cleanly (`is_clean`), only the copies on donors that
    /// this claim has fenced are kept.
    fn first_record_of_claim(&self, serial: Serial, host: Host, is_clean: bool) -> Record {
        let places = (0..).take(self.record.donors.len());
        let kept = Vec::from_iter(places.filter(|&donor| self.presence_of(donor) != Gone));
        let renumber = |donor| kept.binary_search(&donor).ok()?.try_into().ok();
        let keep = |copy: &SlabCopy| {
            let counts = copy.is_current && (is_clean || self.presence_of(copy.donor) == Here);
            Some(SlabCopy { donor: renumber(copy.donor).filter(|_| counts)?, ..*copy })
        };
        let holders =
            self.record.slabs.iter().flatten().filter(|it| it.is_current).map(|it| it.donor);
        let acting_set = BTreeSet::from_iter(holders.chain(self.record.acting_set.iter().copied()));
        let acting_set = acting_set.into_iter().filter(|&donor| self.presence_of(donor) == Here);
        Record {
            zone: self.record.zone.clone(),
            name: self.record.name.clone(),
            layout: self.record.layout.clone(),
            sequence: serial,
            generation: serial,
            host: Some(host),
            vacant: Record::vacant_list([], self.record.has_lost_pages()),
            acting_set: acting_set.filter_map(renumber).collect(),
            donors: kept.iter().map(|&it| self.record.donors[usize::from(it)].clone()).collect(),
            slabs: self
                .record
                .slabs
                .iter()
                .map(|it| it.iter().filter_map(keep).collect())
                .collect(),
            ..self.record
        }
    }

    /// Stores `record` on every donor in the acting set of `claimed`.
    pub(super) async fn store(
        &mut self,
        record: &Record,
        claimed: &Record,
    ) -> Result<(), VolumeError> {
        if claimed.acting_set.is_empty() {
            return Err(VolumeError::NothingLeft(claimed.name.clone()));
        }
        let store = async |it: &mut Session| {
            it.tell(Request::Store(record.clone())).await.map_err(donor_error(it))
        };
        let is_acting =
            |it: &&mut Session| claimed.acting_set().any(|donor| *donor == it.donor.identity);
        let acting_set = self.sessions().into_iter().flatten().filter(is_acting);
        join_all(acting_set.map(store)).await.into_iter().collect()
    }
}
