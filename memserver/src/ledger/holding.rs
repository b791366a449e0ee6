//! What one volume has on a donor, and who may change it.
//!
//! A request that its sender has given up on may still arrive, after later ones. So grants and
//! records carry sequence numbers, and a record frees only the slabs that were granted before it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use swapmeet_allocator::Reserves;
use swapmeet_protocol::limits::{
    CACHE_SLAB_BYTES, DEAD_SILENCE, MAX_CACHE_SLABS, MAX_SLABS, PAGE_BYTES, SLAB_BYTES,
};
use swapmeet_protocol::{
    Account, Bytes, Demand, Incarnation, Inspection, Kind, Listing, Name, Price, Record, Refusal,
    RemoteAddr, Serial,
};

use super::{DonorHost, SessionId};

/// A table of checksums has four bytes for each page, and this much more at most.
const TABLE_SLACK_BYTES: u64 = 64;
/// For a volume that has no slab here.
const ABANDON_AFTER: Duration = Duration::from_secs(60);
const DEMAND_LIFETIME: Duration = Duration::from_secs(3);

pub(super) struct Holding<P: DonorHost> {
    pub(super) gate: P::Gate,
    /// By number.
    slabs: BTreeMap<u32, Place<P::Slab>>,
    bytes: u64,
    record: Option<Record>,
    /// The earliest writer that may still connect.
    generation: Serial,
    /// The host that made the claim of that generation.
    claimant: Option<Name>,
    /// How long it is since the writer was heard.
    silence: Duration,
    /// The writer's own session, while that lasts.
    renewed_by: Option<SessionId>,
    /// The session whose end frees it, until it is committed.
    opened_by: Option<SessionId>,
    locked_by: Option<SessionId>,
    /// Those of a cache.
    reserves: Reserves,
    demand: Option<Demand>,
}

struct Place<S> {
    bytes: u64,
    /// That of the latest grant.
    sequence: Serial,
    /// Or the session that it is being taken for.
    memory: Result<(S, RemoteAddr), SessionId>,
    checksums: Vec<u8>,
}

impl<P: DonorHost> Holding<P> {
    pub(super) fn new(session: SessionId, gate: P::Gate) -> Self {
        Self {
            gate,
            slabs: BTreeMap::new(),
            bytes: 0,
            record: None,
            generation: Serial::default(),
            claimant: None,
            silence: Duration::ZERO,
            renewed_by: None,
            opened_by: Some(session),
            locked_by: None,
            reserves: Reserves::default(),
            demand: None,
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn record(&self) -> Result<&Record, Refusal> {
        self.record.as_ref().ok_or(Refusal::Invalid)
    }

    pub(super) fn listing(&self) -> Option<Listing> {
        let record =
            self.record.as_ref().filter(|_| self.opened_by.is_none() || self.is_cache())?;
        let &Record { volume, ref name, kind, sequence, .. } = record;
        Some(Listing { volume, name: name.clone(), kind, sequence, host: record.host.clone() })
    }

    pub(super) fn inspect(&self) -> Option<Inspection> {
        let Listing { volume, sequence, .. } = self.listing()?;
        // A cache ends with its control channel, so one that is here is connected.
        let is_connected = self.renewed_by.is_some() || self.is_cache();
        Some(Inspection { volume, sequence, silence: self.silence, is_connected })
    }

    /// Checks a grant, and returns the slab if it is here already.
    pub(super) fn regrant(
        &mut self,
        slab: u32,
        bytes: u64,
        sequence: Serial,
    ) -> Result<Option<RemoteAddr>, Refusal> {
        let (sizes, slabs) = match self.is_cache() {
            true => (CACHE_SLAB_BYTES..=CACHE_SLAB_BYTES, MAX_CACHE_SLABS),
            false => (1..=*SLAB_BYTES.end(), MAX_SLABS),
        };
        self.check_claim(sequence)?;
        if !sizes.contains(&bytes) || !bytes.is_multiple_of(PAGE_BYTES as u64) || slab >= slabs {
            return Err(Refusal::Invalid);
        } else if self.record.as_ref().is_some_and(|record| sequence < record.sequence) {
            return Err(Refusal::Outdated);
        }
        self.silence = Duration::ZERO;
        match self.slabs.get_mut(&slab) {
            None => Ok(None),
            Some(place) if place.bytes != bytes => Err(Refusal::Invalid),
            Some(place) => {
                place.sequence = place.sequence.max(sequence);
                place.memory.as_ref().map(|&(_, region)| Some(region)).map_err(|_| Refusal::Busy)
            }
        }
    }

    pub(super) fn begin_grant(
        &mut self,
        session: SessionId,
        slab: u32,
        bytes: u64,
        sequence: Serial,
    ) {
        self.slabs
            .insert(slab, Place { bytes, sequence, memory: Err(session), checksums: Vec::new() });
        self.bytes += bytes;
    }

    /// Ends a grant with its memory, or cancels it if there is none.
    pub(super) fn settle(
        &mut self,
        session: SessionId,
        slab: u32,
        lent: Result<(P::Slab, RemoteAddr), Refusal>,
    ) -> Result<RemoteAddr, Refusal> {
        let place =
            self.slabs.get_mut(&slab).filter(|it| it.memory.as_ref().err() == Some(&session));
        let place = place.ok_or(Refusal::Outdated)?;
        match lent {
            Ok((memory, region)) => {
                place.memory = Ok((memory, region));
                Ok(region)
            }
            Err(refusal) => {
                self.bytes -= place.bytes;
                self.slabs.remove(&slab);
                Err(refusal)
            }
        }
    }

    /// Takes a later record. The same one may come again, if its answer was lost.
    pub(super) fn store(&mut self, record: Record) -> Result<(), Refusal> {
        self.check_claim(record.sequence)?;
        if !record.is_sound() || record.kind == Kind::Cache || self.is_cache() {
            return Err(Refusal::Invalid);
        } else if self
            .record
            .as_ref()
            .is_some_and(|it| it.sequence >= record.sequence && *it != record)
        {
            return Err(Refusal::Outdated);
        }
        self.advance(record.generation.max(Serial::first(record.sequence.claim)));
        match &record.host {
            Some(host) => self.claimant = Some(host.name.clone()),
            None => P::fence(&self.gate),
        }
        self.record = Some(record);
        Ok(())
    }

    /// Gives up the slabs that were granted before the record was made, except those `kept`.
    pub(super) fn free_all_but(&mut self, kept: &BTreeSet<u32>) -> Vec<P::Slab> {
        let sequence = self.record.as_ref().map(|record| record.sequence).unwrap_or_default();
        self.free_if(|slab, place| place.sequence < sequence && !kept.contains(&slab))
    }

    pub(super) fn commit(&mut self) -> Result<(), Refusal> {
        log::info!("lending to {}", self.record()?.name);
        self.opened_by = None;
        Ok(())
    }

    pub(super) fn lock(&mut self, session: SessionId) -> Result<Account, Refusal> {
        if [self.opened_by, self.locked_by].into_iter().flatten().any(|other| other != session) {
            return Err(Refusal::Busy);
        }
        self.locked_by = Some(session);
        let (record, claim) = (self.record()?.clone(), self.generation.claim);
        Ok(Account {
            record,
            claim,
            silence: self.silence,
            is_connected: self.renewed_by.is_some(),
        })
    }

    /// From now on, nothing of an earlier claim changes a byte here, or the record.
    pub(super) fn fence(
        &mut self,
        session: SessionId,
        claim: u64,
        host: Name,
    ) -> Result<Account, Refusal> {
        if !Serial::first(claim).is_sound() {
            return Err(Refusal::Invalid);
        } else if self.locked_by != Some(session) || claim <= self.generation.claim {
            return Err(Refusal::Busy);
        }
        self.advance(Serial::first(claim));
        self.claimant = Some(host);
        self.lock(session)
    }

    /// Hears from the writer of `generation`. This donor may have been away when it attached.
    pub(super) fn hear(&mut self, generation: Serial) -> Result<&mut Self, Refusal> {
        self.check_claim(generation)?;
        if generation < self.generation || !generation.is_sound() {
            return Err(Refusal::Outdated);
        }
        self.advance(generation);
        Ok(self)
    }

    pub(super) fn renew(
        &mut self,
        session: SessionId,
        generation: Serial,
        demand: Option<Demand>,
    ) -> Result<(), Refusal> {
        self.hear(generation)?;
        (self.renewed_by, self.demand) = (Some(session), demand);
        Ok(())
    }

    /// Returns those of `kept` that are not here, and the slabs that are here and not among them.
    pub(super) fn trade(
        &mut self,
        session: SessionId,
        cache: Record,
        mut kept: Vec<u32>,
        reserves: Vec<Price>,
    ) -> Result<(Vec<u32>, Vec<P::Slab>), Refusal> {
        let is_fit = self.is_cache() || self.record.is_none() && self.slabs.is_empty();
        if !is_fit || self.opened_by > Some(session) {
            return Err(Refusal::Outdated);
        }
        (self.record, self.opened_by, self.silence) = (Some(cache), Some(session), Duration::ZERO);
        kept.sort_unstable();
        let freed = self.free_if(|slab, _| kept.binary_search(&slab).is_err());
        kept.retain(|slab| !self.slabs.contains_key(slab));
        // It named its prices before it knew of these.
        self.reserves = Reserves::new(reserves);
        kept.iter().for_each(|_| self.reserves.sell());
        Ok((kept, freed))
    }

    /// The least bid that wins one of its slabs, if it is a cache and has any.
    pub(super) fn price(&self) -> Option<Price> {
        let has_one = self.is_cache() && self.slabs.values().any(|place| place.memory.is_ok());
        has_one.then(|| self.reserves.price())
    }

    pub(super) fn revoke(&mut self) -> Option<P::Slab> {
        let (&last, _) = self.slabs.iter().rfind(|(_, place)| place.memory.is_ok())?;
        self.reserves.sell();
        self.bytes -= CACHE_SLAB_BYTES;
        self.slabs.remove(&last)?.into_slab()
    }

    pub(super) fn demand(&self) -> Option<Demand> {
        self.demand.filter(|_| self.silence < DEMAND_LIFETIME)
    }

    pub(super) fn save_checksums(&mut self, slab: u32, table: Vec<u8>) -> Result<(), Refusal> {
        let place = self.slabs.get_mut(&slab).ok_or(Refusal::Invalid)?;
        if table.len() as u64 > place.bytes / PAGE_BYTES as u64 * 4 + TABLE_SLACK_BYTES {
            return Err(Refusal::Invalid);
        }
        place.checksums = table;
        Ok(())
    }

    pub(super) fn checksums(&self, slab: u32) -> Result<&[u8], Refusal> {
        Ok(&self.slabs.get(&slab).ok_or(Refusal::Invalid)?.checksums)
    }

    /// Frees the session's lock, and returns whether the volume ends with it.
    pub(super) fn ends_with(&mut self, session: SessionId) -> bool {
        self.locked_by.take_if(|holder| *holder == session);
        self.renewed_by.take_if(|writer| *writer == session);
        self.opened_by == Some(session)
    }

    pub(super) fn pass(&mut self, time: Duration) {
        self.silence = self.silence.saturating_add(time);
        if self.price().is_some() && self.silence >= DEAD_SILENCE {
            self.reserves = Reserves::abandoned();
        }
    }

    pub(super) fn is_cache(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.kind == Kind::Cache)
    }

    /// Whether its memory can be taken without being moved.
    pub(super) fn is_soft(&self) -> bool {
        self.is_cache() || self.is_expired()
    }

    pub(super) fn is_expired(&self) -> bool {
        self.swap()
            .and_then(|record| record.lease)
            .is_some_and(|lease| self.silence > lease.max(DEAD_SILENCE))
    }

    pub(super) fn is_reclaimable(&self) -> bool {
        self.swap().is_some() && self.silence >= DEAD_SILENCE
    }

    /// Whether `donor`, which this is, has nothing of the volume that anybody could want.
    pub(super) fn is_abandoned(&self, donor: Incarnation) -> bool {
        let mut acting_set = self.record.iter().flat_map(Record::acting_set);
        self.slabs.is_empty()
            && self.opened_by.is_none()
            && self.silence >= ABANDON_AFTER
            && !acting_set.any(|it| it.incarnation == donor)
    }

    /// Returns its memory, once its holder is cut off (G7).
    pub(super) fn into_slabs(self) -> impl Iterator<Item = P::Slab> {
        P::fence(&self.gate);
        if let Some(record) = self.record.as_ref().filter(|_| self.bytes > 0) {
            log::info!("took {} back from {}", Bytes(self.bytes), record.name);
        }
        self.slabs.into_values().filter_map(Place::into_slab)
    }

    fn free_if(&mut self, is_doomed: impl Fn(u32, &Place<P::Slab>) -> bool) -> Vec<P::Slab> {
        let freed = self.slabs.extract_if(.., |&slab, place| is_doomed(slab, place));
        let freed = freed.map(|(_, place)| place).inspect(|place| self.bytes -= place.bytes);
        freed.filter_map(Place::into_slab).collect()
    }

    fn swap(&self) -> Option<&Record> {
        self.record.as_ref().filter(|record| record.kind == Kind::Swap)
    }

    fn check_claim(&self, serial: Serial) -> Result<(), Refusal> {
        let claimant = || self.claimant.clone().unwrap_or(Name::lossy("another"));
        if serial.claim < self.generation.claim {
            Err(Refusal::TakenOver(claimant()))
        } else {
            Ok(())
        }
    }

    fn advance(&mut self, generation: Serial) {
        self.silence = Duration::ZERO;
        if generation > self.generation {
            self.claimant.take_if(|_| generation.claim > self.generation.claim);
            (self.generation, self.renewed_by) = (generation, None);
            P::fence(&self.gate);
        }
    }
}

impl<S> Place<S> {
    fn into_slab(self) -> Option<S> {
        self.memory.ok().map(|(slab, _)| slab)
    }
}
