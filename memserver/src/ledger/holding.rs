//! One volume's state on a donor: its slabs, its [`Record`] (the writer's description of the
//! volume), and which writer may change them.
//!
//! ```text
//!         Open               Commit or Enlist
//! (none) ------> uncommitted ----------------> committed
//!                  |     |                        |  released, deleted, left out of a record,
//!            Trade |     | its session ends       |  abandoned, or taken after its lease
//!                  v     v                        |
//!              cache --> freed <------------------+
//! ```
//!
//! `Enlist` and `Trade` open the volume if need be. A cache is never committed: it ends with the
//! session of its latest `Trade`. Each slab is *pending* while its memory is being allocated, and
//! *granted* afterwards.
//!
//! Invariants:
//!
//! - The writer's generation never falls. Each rise fences all the volume's data connections (G7 in
//!   `docs/guarantees.md`).
//! - A record is never replaced by one with a lower sequence number.
//! - A record frees only the slabs that were granted before it. A request that its sender has given
//!   up on may still arrive after later ones, so grants carry sequence numbers too.
//! - `bytes` is the total size of the slabs, pending ones included.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use swapmeet_allocator::Reserves;
use swapmeet_protocol::limits::{
    CACHE_SLAB_BYTES, DEAD_HOST_SILENCE, DEAD_SILENCE, MAX_CACHE_SLABS, MAX_SLABS, PAGE_BYTES,
    SLAB_BYTES,
};
use swapmeet_protocol::{
    Bytes, Demand, Greeting, Incarnation, Inspection, Kind, Listing, Name, Price, Record, Refusal,
    RemoteAddr, Serial, SlabCopy, Usage, Version, VolumeState,
};

use super::{DonorHost, SessionId};

/// A saved table of checksums has four bytes for each page, and at most this many bytes more.
const TABLE_SLACK_BYTES: u64 = 64;
/// How long a volume that has no slab on this donor may be silent before the donor drops it.
const ABANDON_AFTER: Duration = Duration::from_secs(60);
/// How long a swap volume's demand for room stays valid after its writer was last heard.
const DEMAND_LIFETIME: Duration = Duration::from_secs(3);

/// Everything that a donor keeps for one volume.
pub(super) struct Holding<P: DonorHost> {
    pub(super) gate: P::Gate,
    /// The volume's slabs on this donor, by slab number.
    slabs: BTreeMap<u32, SlabEntry<P::Slab>>,
    bytes: u64,
    record: Option<Record>,
    /// The protocol version of the session that stored `record`.
    pub(super) writer_version: Version,
    /// The latest generation seen: the number that identifies the volume's current writer. Writers
    /// of earlier generations are refused.
    generation: Serial,
    /// The host whose `attach` began the claim in `generation`, if known. Refused writers are told
    /// this name.
    claimant: Option<Name>,
    /// The time since the writer was last heard.
    silence: Duration,
    /// The session on which the writer last renewed, while that session is open.
    renewed_by: Option<SessionId>,
    /// The session whose end frees the volume. `None` once the volume is committed.
    opened_by: Option<SessionId>,
    /// The session that holds the volume's lock.
    locked_by: Option<SessionId>,
    /// The session that began the latest claim.
    fenced_by: Option<SessionId>,
    /// The reserve prices of a cache's slabs. Unused for other volumes.
    reserves: Reserves,
    /// The room that a swap volume asked for in its last renewal.
    demand: Option<Demand>,
    pub(super) usage: Usage,
    /// The greeting on the session of the writer's last heartbeat.
    pub(super) writer: Option<Greeting>,
}

/// One slab of a volume, pending or granted.
struct SlabEntry<S> {
    bytes: u64,
    /// The highest record sequence number that a grant of this slab has carried.
    sequence: Serial,
    /// The slab's memory and address, or while the grant is pending, the session that asked for it.
    memory: Result<(S, RemoteAddr), SessionId>,
    checksums: Vec<u8>,
}

impl<P: DonorHost> Holding<P> {
    pub(super) fn new(session: SessionId, owner: Name, gate: P::Gate) -> Self {
        Self {
            gate,
            slabs: BTreeMap::new(),
            bytes: 0,
            record: None,
            writer_version: Version::FIRST,
            generation: Serial::default(),
            claimant: None,
            silence: Duration::ZERO,
            renewed_by: None,
            opened_by: Some(session),
            locked_by: None,
            fenced_by: None,
            reserves: Reserves::default(),
            demand: None,
            usage: Usage { owner, stored_bytes: None },
            writer: None,
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn slab_count(&self) -> u64 {
        self.slabs.len() as u64
    }

    pub(super) fn record(&self) -> Result<&Record, Refusal> {
        self.record.as_ref().ok_or(Refusal::Invalid)
    }

    /// The volume's entry in a list. `None` unless the volume is committed or is a cache.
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

    /// Validates a grant request. Returns the slab's address if it has been granted already, and
    /// `None` if it has yet to be allocated.
    pub(super) fn check_grant(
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
            Some(entry) if entry.bytes != bytes => Err(Refusal::Invalid),
            Some(entry) => {
                entry.sequence = entry.sequence.max(sequence);
                entry.memory.as_ref().map(|&(_, region)| Some(region)).map_err(|_| Refusal::Busy)
            }
        }
    }

    /// Adds a pending slab, which counts as lent from now on.
    pub(super) fn begin_grant(
        &mut self,
        session: SessionId,
        slab: u32,
        bytes: u64,
        sequence: Serial,
    ) {
        self.slabs.insert(
            slab,
            SlabEntry { bytes, sequence, memory: Err(session), checksums: Vec::new() },
        );
        self.bytes += bytes;
    }

    /// Completes a pending grant with its memory, or cancels the grant if the allocation failed.
    pub(super) fn finish_grant(
        &mut self,
        session: SessionId,
        slab: u32,
        lent: Result<(P::Slab, RemoteAddr), Refusal>,
    ) -> Result<RemoteAddr, Refusal> {
        let entry =
            self.slabs.get_mut(&slab).filter(|it| it.memory.as_ref().err() == Some(&session));
        let entry = entry.ok_or(Refusal::Outdated)?;
        match lent {
            Ok((memory, region)) => {
                entry.memory = Ok((memory, region));
                Ok(region)
            }
            Err(refusal) => {
                self.bytes -= entry.bytes;
                self.slabs.remove(&slab);
                Err(refusal)
            }
        }
    }

    /// Stores a newer record, and fences the writers that it supersedes. The current record is
    /// accepted again, because its sender may have missed the reply.
    pub(super) fn store(&mut self, record: Record) -> Result<(), Refusal> {
        self.check_claim(record.sequence)?;
        if !record.is_valid() || record.kind == Kind::Cache || self.is_cache() {
            return Err(Refusal::Invalid);
        } else if self
            .record
            .as_ref()
            .is_some_and(|it| it.sequence >= record.sequence && *it != record)
        {
            return Err(Refusal::Outdated);
        }
        self.advance(record.fenced_generation());
        match &record.host {
            Some(host) => self.claimant = Some(host.name.clone()),
            None => P::fence(&self.gate),
        }
        if let Some(borrower) = record.borrower() {
            self.usage.owner.clone_from(&borrower.name);
        }
        self.record = Some(record);
        Ok(())
    }

    /// Takes a writer's report, unless a later writer has been heard. It is no sign of life.
    pub(super) fn report(&mut self, generation: Serial, usage: Usage) -> Result<(), Refusal> {
        if generation < self.generation {
            return Err(Refusal::Outdated);
        }
        self.usage = usage;
        Ok(())
    }

    /// Replaces a slab by a longer one if the stored record says so (see `Request::Store`), and
    /// returns the shorter one. `donor` is this donor.
    pub(super) fn lengthen_slab(&mut self, donor: Incarnation) -> Option<P::Slab> {
        let record = self.record.as_ref()?;
        let spare = u32::try_from(record.slabs.len()).ok()?;
        let (longer, region) = self.slabs.get(&spare)?.memory.as_ref().ok()?;
        let is_longer = |copy: &SlabCopy| {
            copy.region == *region && record.donors[usize::from(copy.donor)].incarnation == donor
        };
        let (number, _) = (0..).zip(&record.slabs).find(|it| it.1.iter().any(is_longer))?;
        P::copy(&self.slabs.get(&number)?.memory.as_ref().ok()?.0, longer);
        let (mut shorter, longer) = self.slabs.remove(&number).zip(self.slabs.remove(&spare))?;
        let checksums = std::mem::take(&mut shorter.checksums);
        self.slabs.insert(number, SlabEntry { checksums, ..longer });
        self.bytes -= shorter.bytes;
        shorter.into_slab()
    }

    /// Removes and returns the slabs that `session`, as the holder of the lock, was granted for a
    /// claim that it has not made. An interrupted `swapmeet set` leaves such slabs.
    pub(super) fn free_unclaimed(&mut self, session: SessionId) -> Vec<P::Slab> {
        let (is_holder, claim) = (self.locked_by == Some(session), self.generation.claim);
        self.free_if(|_, entry| is_holder && entry.sequence.claim > claim)
    }

    /// Removes and returns the slabs that were granted before the stored record was made, except
    /// those in `kept`.
    pub(super) fn free_all_but(&mut self, kept: &BTreeSet<u32>) -> Vec<P::Slab> {
        let sequence = self.record.as_ref().map(|record| record.sequence).unwrap_or_default();
        self.free_if(|slab, entry| entry.sequence < sequence && !kept.contains(&slab))
    }

    pub(super) fn commit(&mut self) -> Result<(), Refusal> {
        log::info!("lending to {}", self.record()?.name);
        self.opened_by = None;
        Ok(())
    }

    /// Gives `session` the volume's lock. A command that has stalled in the middle of a claim loses
    /// the lock, because a borrower's I/O may be waiting for that claim to end.
    pub(super) fn lock(&mut self, session: SessionId) -> Result<VolumeState, Refusal> {
        let has_stalled = self.fenced_by == self.locked_by && self.silence >= DEAD_HOST_SILENCE;
        let holder = self.locked_by.filter(|_| !has_stalled);
        if [self.opened_by, holder].into_iter().flatten().any(|other| other != session) {
            return Err(Refusal::Busy);
        }
        self.locked_by = Some(session);
        let (record, claim) = (self.record()?.clone(), self.generation.claim);
        Ok(VolumeState {
            record,
            claim,
            silence: self.silence,
            is_connected: self.renewed_by.is_some(),
        })
    }

    /// Starts a new `claim` (one attach of the volume, by its number) for the session that holds
    /// the lock. From now on, no writer with an earlier claim can change the volume's slabs or its
    /// record on this donor.
    pub(super) fn fence(
        &mut self,
        session: SessionId,
        claim: u64,
        host: Name,
    ) -> Result<VolumeState, Refusal> {
        if !Serial::first(claim).is_valid() {
            return Err(Refusal::Invalid);
        } else if self.locked_by != Some(session) || claim <= self.generation.claim {
            return Err(Refusal::Busy);
        }
        self.advance(Serial::first(claim));
        (self.claimant, self.fenced_by) = (Some(host), Some(session));
        self.lock(session)
    }

    /// Counts a request from the writer of `generation` as a sign of life, or refuses the request
    /// if that writer is superseded. A newer generation is adopted, because this donor may have
    /// been unreachable when that writer attached.
    pub(super) fn check_writer(&mut self, generation: Serial) -> Result<&mut Self, Refusal> {
        self.check_claim(generation)?;
        if generation < self.generation || !generation.is_valid() {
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
        self.check_writer(generation)?;
        (self.renewed_by, self.demand) = (Some(session), demand);
        Ok(())
    }

    /// Applies a cache's `Trade` request. Returns the numbers in `kept` that the cache has lost,
    /// and the slabs to free because `kept` omits them.
    pub(super) fn trade(
        &mut self,
        session: SessionId,
        cache: Record,
        mut kept: Vec<u32>,
        reserves: Vec<Price>,
    ) -> Result<(Vec<u32>, Vec<P::Slab>), Refusal> {
        let can_be_cache = self.is_cache() || self.record.is_none() && self.slabs.is_empty();
        if !can_be_cache || self.opened_by > Some(session) {
            return Err(Refusal::Outdated);
        }
        (self.record, self.opened_by, self.silence) = (Some(cache), Some(session), Duration::ZERO);
        kept.sort_unstable();
        let freed = self.free_if(|slab, _| kept.binary_search(&slab).is_err());
        kept.retain(|slab| !self.slabs.contains_key(slab));
        // The cache named its prices before it knew of the lost slabs, so discard one price for
        // each.
        self.reserves = Reserves::new(reserves);
        kept.iter().for_each(|_| self.reserves.sell());
        Ok((kept, freed))
    }

    /// The least bid that wins one of this cache's slabs. `None` if the volume is not a cache or
    /// has no granted slab.
    pub(super) fn price(&self) -> Option<Price> {
        let has_one = self.is_cache() && self.slabs.values().any(|entry| entry.memory.is_ok());
        has_one.then(|| self.reserves.price())
    }

    /// Takes the highest-numbered granted slab from this cache.
    pub(super) fn revoke(&mut self) -> Option<P::Slab> {
        let (&last, _) = self.slabs.iter().rfind(|(_, entry)| entry.memory.is_ok())?;
        self.reserves.sell();
        self.bytes -= CACHE_SLAB_BYTES;
        self.slabs.remove(&last)?.into_slab()
    }

    pub(super) fn demand(&self) -> Option<Demand> {
        self.demand.filter(|_| self.silence < DEMAND_LIFETIME)
    }

    pub(super) fn save_checksums(&mut self, slab: u32, table: Vec<u8>) -> Result<(), Refusal> {
        let entry = self.slabs.get_mut(&slab).ok_or(Refusal::Invalid)?;
        if table.len() as u64 > entry.bytes / PAGE_BYTES as u64 * 4 + TABLE_SLACK_BYTES {
            return Err(Refusal::Invalid);
        }
        entry.checksums = table;
        Ok(())
    }

    pub(super) fn checksums(&self, slab: u32) -> Result<&[u8], Refusal> {
        Ok(&self.slabs.get(&slab).ok_or(Refusal::Invalid)?.checksums)
    }

    /// Releases what the closed `session` held. Returns true if the volume must be freed with it.
    pub(super) fn ends_with(&mut self, session: SessionId) -> bool {
        self.locked_by.take_if(|holder| *holder == session);
        self.renewed_by.take_if(|writer| *writer == session);
        self.opened_by == Some(session)
    }

    /// Adds `time` to the writer's silence. The slabs of a cache that has gone silent lose their
    /// value.
    pub(super) fn pass(&mut self, time: Duration) {
        self.silence = self.silence.saturating_add(time);
        if self.price().is_some() && self.silence >= DEAD_SILENCE {
            self.reserves = Reserves::abandoned();
        }
    }

    pub(super) fn is_cache(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.kind == Kind::Cache)
    }

    /// Whether the donor may take this volume's memory without having it moved first.
    pub(super) fn is_revocable(&self) -> bool {
        self.is_cache() || self.is_expired()
    }

    /// Whether the volume is swap or scratch whose lease has run out.
    pub(super) fn is_expired(&self) -> bool {
        self.swap_or_scratch()
            .and_then(|record| record.lease)
            .is_some_and(|lease| self.silence > lease.max(DEAD_SILENCE))
    }

    /// Whether the volume is swap or scratch whose writer may be presumed dead.
    pub(super) fn is_reclaimable(&self) -> bool {
        self.swap_or_scratch().is_some() && self.silence >= DEAD_SILENCE
    }

    /// Whether this donor, whose incarnation is `donor`, can drop the volume: it holds no slab, is
    /// not in the acting set, and has not heard from the writer for a long time.
    pub(super) fn is_abandoned(&self, donor: Incarnation) -> bool {
        let mut acting_set = self.record.iter().flat_map(Record::acting_set);
        self.slabs.is_empty()
            && self.opened_by.is_none()
            && self.silence >= ABANDON_AFTER
            && !acting_set.any(|it| it.incarnation == donor)
    }

    /// Fences the volume's connections and then returns its slabs, so that no late write reaches
    /// memory that is reused (G7).
    pub(super) fn into_slabs(self) -> impl Iterator<Item = P::Slab> {
        P::fence(&self.gate);
        if let Some(record) = self.record.as_ref().filter(|_| self.bytes > 0) {
            log::info!("took {} back from {}", Bytes(self.bytes), record.name);
        }
        self.slabs.into_values().filter_map(SlabEntry::into_slab)
    }

    fn free_if(&mut self, should_free: impl Fn(u32, &SlabEntry<P::Slab>) -> bool) -> Vec<P::Slab> {
        let freed = self.slabs.extract_if(.., |&slab, entry| should_free(slab, entry));
        let freed = freed.map(|(_, entry)| entry).inspect(|entry| self.bytes -= entry.bytes);
        freed.filter_map(SlabEntry::into_slab).collect()
    }

    fn swap_or_scratch(&self) -> Option<&Record> {
        self.record.as_ref().filter(|record| record.kind.ends_with_host())
    }

    /// Refuses a request whose `serial` is from before the volume's latest takeover.
    fn check_claim(&self, serial: Serial) -> Result<(), Refusal> {
        let claimant = || self.claimant.clone().unwrap_or(Name::lossy("another"));
        if serial.claim < self.generation.claim {
            Err(Refusal::TakenOver(claimant()))
        } else {
            Ok(())
        }
    }

    /// Resets the time for which the volume's writer has been silent, because a writer was heard.
    /// If its `generation` is newer, fences the earlier writers.
    fn advance(&mut self, generation: Serial) {
        self.silence = Duration::ZERO;
        if generation > self.generation {
            self.claimant.take_if(|_| generation.claim > self.generation.claim);
            (self.generation, self.renewed_by) = (generation, None);
            P::fence(&self.gate);
        }
    }
}

impl<S> SlabEntry<S> {
    fn into_slab(self) -> Option<S> {
        self.memory.ok().map(|(slab, _)| slab)
    }
}
