//! Makes this host a named volume's only writer (G7), with its newest record (G10).
//!
//! 1. *Judge* whether the record can be shown to be the newest. See `steward/witnesses.rs`.
//! 2. *Fence* its donors with a higher claim, so that the old writer can change nothing more, and
//!    judge again, since it may have got a last record in.
//! 3. *Store* a record of the new claim on every witness, before a byte is written.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use swapmeet_protocol::{Bytes, Host, Identity, Kind, Record, Request, Serial, Session, SlabCopy};

use super::lock::Standing::{self, Away, Gone, Here};
use super::{Locked, Present, blame};
use crate::VolumeError;
use crate::map::{Map, Provenance};

/// Puts a claim above any that donors out of reach may have seen.
const LEAP: u64 = 1 << 32;

/// What a new writer may do in order to get a volume.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// Whom it may take it from.
    pub takeover: Takeover,
    /// Whether it goes on without the donors that it needs.
    pub accepts_loss: bool,
}

/// Whom a volume may be taken from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takeover {
    /// It must be detached.
    Nobody,
    /// A writer that has died.
    TheDead,
    /// Any writer.
    Anybody,
}

/// The donors that a safe claim needs, and does not have.
struct Doubt {
    /// They may have a later record.
    witnesses: Vec<Identity>,
    /// They have the only copies of some slabs.
    holders: Vec<Identity>,
    stranded_slabs: u64,
}

impl Locked {
    /// Takes the volume for `host`, and gives `map` its checksums. The record is then the new one.
    pub async fn claim(&mut self, host: Host, terms: Terms, map: &Map) -> Result<(), VolumeError> {
        self.check_terms(&host, terms).await?;
        let leap = if self.doubt().is_some() { LEAP } else { 1 };
        let claim = self.accounts.values().map(|it| it.claim).max().unwrap_or(0) + leap;
        let mut fenced = Vec::new();
        while self.fence(claim, &host, &mut fenced).await? {
            self.catch_up().await?;
            self.judge(terms)?;
        }
        let doubt = self.doubt().inspect(|doubt| doubt.warn(&self.record, map));
        let is_clean = self.record.host.is_none() && doubt.is_none();
        for slab in 0..self.record.slabs.len() {
            if !is_clean || !self.load_checksums(slab, map).await {
                map.lose_checksums(slab);
            }
        }

        let claimed = self.successor(Serial::first(claim), host, is_clean);
        let stored = self.store(&claimed, &claimed).await;
        if stored.is_ok() {
            self.pool.tidy(&claimed).await;
        } else if is_clean {
            let restored = Record { sequence: claimed.sequence.next(), ..self.record.clone() };
            let _ = self.store(&restored, &claimed).await;
        }
        self.record = claimed;
        stored
    }

    async fn check_terms(&mut self, host: &Host, terms: Terms) -> Result<(), VolumeError> {
        if self.record.kind == Kind::Swap {
            return Err(VolumeError::IsSwap(self.record.name.clone()));
        }
        let may_take = match terms.takeover {
            Takeover::Nobody => false,
            Takeover::TheDead => self.is_unserved(Some(host)).await?,
            Takeover::Anybody => true,
        };
        match (self.judge(terms), &self.record.host) {
            (Err(doubt), _) if terms.takeover != Takeover::Nobody => Err(doubt),
            (_, Some(writer)) if !may_take => Err(VolumeError::Attached {
                name: self.record.name.clone(),
                host: writer.name.clone(),
            }),
            (verdict, _) => verdict,
        }
    }

    fn judge(&self, terms: Terms) -> Result<(), VolumeError> {
        let is_gone = |copy: &SlabCopy| self.standing_of(copy.donor) == Gone;
        if self.record.generation == Serial::default()
            && self.record.slabs.iter().any(|copies| copies.iter().all(is_gone))
            && self.doubt().is_none()
        {
            return Err(VolumeError::Unfinished(self.record.name.clone()));
        }
        let Some(doubt) = self.doubt().filter(|_| !terms.accepts_loss) else { return Ok(()) };
        let needed = || doubt.witnesses.iter().chain(&doubt.holders);
        // Forgetting a witness helps only where another says that the volume is detached.
        let may_forget = doubt.witnesses.is_empty()
            || self.record.host.is_none() && self.witnesses(Here).next().is_some();
        let error = if may_forget { VolumeError::NeedsDonors } else { VolumeError::Unproven };
        Err(error(self.record.name.clone(), list(needed())))
    }

    fn doubt(&self) -> Option<Doubt> {
        let is_vouched_for = self.record.host.is_none() && self.witnesses(Here).next().is_some();
        let gone = self.witnesses(Gone).filter(|_| !is_vouched_for);
        let witnesses = self.witnesses(Away).chain(gone).cloned().collect();
        let mut doubt = Doubt { witnesses, holders: Vec::new(), stranded_slabs: 0 };
        let mut holders = BTreeSet::new();
        for copies in &self.record.slabs {
            let current = |standing| {
                copies
                    .iter()
                    .filter(move |it| it.is_current && self.standing_of(it.donor) == standing)
            };
            if current(Here).next().is_none() && current(Away).next().is_some() {
                doubt.stranded_slabs += 1;
                holders.extend(current(Away).map(|copy| usize::from(copy.donor)));
            }
        }
        doubt.holders.extend(holders.into_iter().map(|it| self.record.donors[it].clone()));
        (!doubt.witnesses.is_empty() || doubt.stranded_slabs > 0).then_some(doubt)
    }

    /// Returns whether there was a donor left to fence.
    ///
    /// Witnesses come first. Were a claim to reach only others, a later one might not outrank it.
    async fn fence(
        &mut self,
        claim: u64,
        host: &Host,
        fenced: &mut Vec<Identity>,
    ) -> Result<bool, VolumeError> {
        let is_unfenced =
            |donor: &Identity| self.standing(donor) == Here && !fenced.contains(donor);
        let mut due = Vec::from_iter(self.record.witnesses().filter(|it| is_unfenced(it)).cloned());
        if due.is_empty() {
            due.extend(self.record.donors.iter().filter(|it| is_unfenced(it)).cloned());
        }
        let request = Request::Fence { volume: self.record.volume, claim, host: host.name.clone() };
        let donors = self.pool.present.iter_mut().enumerate();
        let fence =
            async |(place, it): (_, &mut Present)| (place, it.session.ask(request.clone()).await);
        let answers =
            join_all(donors.filter(|(_, it)| due.contains(it.identity())).map(fence)).await;
        answers.into_iter().try_for_each(|(place, answer)| self.heed(place, answer))?;
        fenced.extend_from_slice(&due);
        Ok(!due.is_empty())
    }

    /// Returns whether any copy of `slab` has a table that the last writer saved.
    async fn load_checksums(&mut self, slab: usize, map: &Map) -> bool {
        let Record { volume, generation, .. } = self.record;
        if generation == Serial::default() {
            return true;
        }
        let (copies, slab) = (self.record.slabs[slab].clone(), slab.try_into().unwrap_or(u32::MAX));
        let mut sessions = self.sessions();
        for copy in copies {
            if let Some(session) = &mut sessions[usize::from(copy.donor)]
                && let Ok::<Vec<u8>, _>(table) =
                    session.ask(Request::LoadChecksums { volume, slab }).await
                && map.load_checksums(Provenance { volume, generation, slab }, &table)
            {
                return true;
            }
        }
        false
    }

    /// The first record of a claim. After a crash, only the copies that have been fenced count.
    fn successor(&self, serial: Serial, host: Host, is_clean: bool) -> Record {
        let places = (0..).take(self.record.donors.len());
        let kept = Vec::from_iter(places.filter(|&donor| self.standing_of(donor) != Gone));
        let renumber = |donor| kept.binary_search(&donor).ok()?.try_into().ok();
        let keep = |copy: &SlabCopy| {
            let counts = copy.is_current && (is_clean || self.standing_of(copy.donor) == Here);
            Some(SlabCopy { donor: renumber(copy.donor).filter(|_| counts)?, ..*copy })
        };
        let holders =
            self.record.slabs.iter().flatten().filter(|it| it.is_current).map(|it| it.donor);
        let witnesses = BTreeSet::from_iter(holders.chain(self.record.witnesses.iter().copied()));
        let witnesses = witnesses.into_iter().filter(|&donor| self.standing_of(donor) == Here);
        Record {
            zone: self.record.zone.clone(),
            name: self.record.name.clone(),
            layout: self.record.layout.clone(),
            sequence: serial,
            generation: serial,
            host: Some(host),
            vacant: Record::vacant_list([], self.record.has_lost_pages()),
            witnesses: witnesses.filter_map(renumber).collect(),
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

    /// Gives `record` to the witnesses of `claimed`.
    async fn store(&mut self, record: &Record, claimed: &Record) -> Result<(), VolumeError> {
        if claimed.witnesses.is_empty() {
            return Err(VolumeError::NothingLeft(claimed.name.clone()));
        }
        let store = async |it: &mut Session| {
            it.tell(Request::Store(record.clone())).await.map_err(blame(it))
        };
        let is_witness =
            |it: &&mut Session| claimed.witnesses().any(|witness| *witness == it.donor.identity);
        let witnesses = self.sessions().into_iter().flatten().filter(is_witness);
        join_all(witnesses.map(store)).await.into_iter().collect()
    }

    fn witnesses(&self, standing: Standing) -> impl Iterator<Item = &Identity> {
        self.record.witnesses().filter(move |donor| self.standing(donor) == standing)
    }

    fn standing_of(&self, donor: u16) -> Standing {
        self.standing(&self.record.donors[usize::from(donor)])
    }
}

impl Doubt {
    fn warn(&self, record: &Record, map: &Map) {
        if !self.witnesses.is_empty() {
            let writer = record.host.as_ref().map_or("a later writer", |host| host.name.as_str());
            log::warn!(
                "whatever {writer} wrote only to {} is lost, and pages may be of different ages. If \
                 it is still running, stop it. Check the data before you trust it",
                list(&self.witnesses)
            );
        }
        if self.stranded_slabs > 0 {
            log::warn!(
                "{} is lost, and reading it fails: only {} had it",
                Bytes(self.stranded_slabs * map.geometry.slab_bytes()),
                list(&self.holders)
            );
        }
    }
}

fn list<'a>(donors: impl IntoIterator<Item = &'a Identity>) -> String {
    let donors = BTreeSet::from_iter(donors.into_iter().map(Identity::to_string));
    Vec::from_iter(donors).join(", ")
}
