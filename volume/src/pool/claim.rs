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
//!    the newest. `records/acting_set.rs` explains why reaching the acting set shows that.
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
use swapmeet_protocol::{
    Bytes, Host, Identity, Record, Request, Serial, Session, SlabCopy, VolumeId,
};

use super::lock::Locked;
use super::lock::Presence::{self, Away, Gone, Here};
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
}

/// Whom a volume may be taken from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takeover {
    /// Take the volume only if it is detached.
    Nobody,
    /// Also take the volume from a writer that has died.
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

/// The donors that a safe claim (the takeover of a volume) needs, and cannot reach or has lost.
struct MissingDonors {
    /// The missing acting donors, any of which may have or have had a later record.
    acting_set: Vec<Identity>,
    /// The donors that do not answer and have the only current copies of some slabs.
    holders: Vec<Identity>,
    stranded_slabs: u64,
}

impl Locked {
    /// Takes the volume for this host, and restores its saved checksums into `map`. Afterwards
    /// [`Self::record`] is the first record of the new claim.
    pub async fn claim(
        &mut self,
        options: ClaimOptions,
        map: &impl ChecksumRestore,
    ) -> Result<(), VolumeError> {
        let host = self.pool.access.host();
        self.check_options(&host, options).await?;
        let step = if self.missing_donors().is_some() { CLAIM_STEP_AFTER_LOSS } else { 1 };
        let claim = self.states.values().map(|it| it.claim).max().unwrap_or(0) + step;
        let mut fenced = Vec::new();
        while self.fence(claim, &host, &mut fenced).await? {
            self.catch_up().await?;
            self.check_donors(options)?;
        }
        let missing_donors =
            self.missing_donors().inspect(|missing_donors| missing_donors.warn(&self.record));
        let is_clean = self.record.host.is_none() && missing_donors.is_none();
        self.restore_checksums(is_clean, map).await;

        let claimed = self.first_record_of_claim(Serial::first(claim), host, is_clean);
        let stored = self.store(&claimed, &claimed).await;
        if stored.is_ok() {
            self.pool.free_leftovers(&claimed).await;
        } else if is_clean {
            let restored = Record { sequence: claimed.sequence.next(), ..self.record.clone() };
            let _ = self.store(&restored, &claimed).await;
        }
        self.record = claimed;
        stored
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
        } else if let Some(writer) = &self.record.host {
            return Err(VolumeError::NotDetached { name, host: writer.name.clone() });
        }
        self.check_donors(ClaimOptions { takeover: Takeover::Nobody, accepts_loss })?;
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
        let may_take = match options.takeover {
            Takeover::Nobody => false,
            Takeover::TheDead => self.is_unserved(Some(host)).await?,
            Takeover::Anybody => true,
        };
        match (self.check_donors(options), &self.record.host) {
            (Err(missing_donors), _) if options.takeover != Takeover::Nobody => Err(missing_donors),
            (_, Some(writer)) if !may_take => Err(VolumeError::Attached {
                name: self.record.name.clone(),
                host: writer.name.clone(),
            }),
            (verdict, _) => verdict,
        }
    }

    /// Fails if the volume was never fully created or imported, or if the claim lacks donors that it
    /// needs and `options` do not accept the loss.
    fn check_donors(&self, options: ClaimOptions) -> Result<(), VolumeError> {
        let is_gone = |copy: &SlabCopy| self.presence_of(copy.donor) == Gone;
        let lacks_slabs = self.record.slabs.iter().any(|copies| copies.iter().all(is_gone))
            && self.missing_donors().is_none();
        if lacks_slabs && self.record.is_unused() {
            return Err(VolumeError::Unfinished(self.record.name.clone()));
        } else if lacks_slabs && self.record.is_as_imported() && !options.accepts_loss {
            return Err(VolumeError::PartlyImported(self.record.name.clone()));
        }
        let Some(missing_donors) = self.missing_donors().filter(|_| !options.accepts_loss) else {
            return Ok(());
        };
        let needed = || missing_donors.acting_set.iter().chain(&missing_donors.holders);
        // Advise `swapmeet forget` only where it would help. Forgetting an acting donor helps only
        // if another acting donor answers and shows that the volume is detached.
        let may_forget = missing_donors.acting_set.is_empty()
            || self.record.host.is_none() && self.acting_set(Here).next().is_some();
        let error = if may_forget { VolumeError::NeedsDonors } else { VolumeError::Unproven };
        Err(error(self.record.name.clone(), list(needed())))
    }

    /// The donors that a safe claim lacks, if any. An acting donor that has lost the volume counts
    /// as missing too, unless another acting donor shows that the volume is detached.
    fn missing_donors(&self) -> Option<MissingDonors> {
        let is_known_detached =
            self.record.host.is_none() && self.acting_set(Here).next().is_some();
        let gone = self.acting_set(Gone).filter(|_| !is_known_detached);
        let acting_set = self.acting_set(Away).chain(gone).cloned().collect();
        let mut missing_donors =
            MissingDonors { acting_set, holders: Vec::new(), stranded_slabs: 0 };
        let mut holders = BTreeSet::new();
        for copies in &self.record.slabs {
            let current = |presence| {
                copies
                    .iter()
                    .filter(move |it| it.is_current && self.presence_of(it.donor) == presence)
            };
            if current(Here).next().is_none() && current(Away).next().is_some() {
                missing_donors.stranded_slabs += 1;
                holders.extend(current(Away).map(|copy| usize::from(copy.donor)));
            }
        }
        missing_donors.holders.extend(holders.into_iter().map(|it| self.record.donors[it].clone()));
        (!missing_donors.acting_set.is_empty() || missing_donors.stranded_slabs > 0)
            .then_some(missing_donors)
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
    async fn store(&mut self, record: &Record, claimed: &Record) -> Result<(), VolumeError> {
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

    /// The acting donors that have the given `presence`.
    fn acting_set(&self, presence: Presence) -> impl Iterator<Item = &Identity> {
        self.record.acting_set().filter(move |donor| self.presence(donor) == presence)
    }

    fn presence_of(&self, donor: u16) -> Presence {
        self.presence(&self.record.donors[usize::from(donor)])
    }
}

impl MissingDonors {
    /// Logs what may be lost by going on without these donors.
    fn warn(&self, record: &Record) {
        if !self.acting_set.is_empty() {
            let writer = record.host.as_ref().map_or("a later writer", |host| host.name.as_str());
            log::warn!(
                "whatever {writer} wrote only to {} is lost, and pages may be of different ages. If \
                 it is still running, stop it. Check the data before you trust it",
                list(&self.acting_set)
            );
        }
        if self.stranded_slabs > 0 {
            log::warn!(
                "{} is lost, and reading it fails: only {} had it",
                Bytes(self.stranded_slabs * record.layout.slab_bytes()),
                list(&self.holders)
            );
        }
    }
}

fn list<'a>(donors: impl IntoIterator<Item = &'a Identity>) -> String {
    let donors = BTreeSet::from_iter(donors.into_iter().map(Identity::to_string));
    Vec::from_iter(donors).join(", ")
}
