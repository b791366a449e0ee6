//! The donor's state machine: which volumes hold what, and whether there is room for more.
//!
//! The ledger does no I/O and reads no clock. Its [`DonorHost`] admits and fences connections, and
//! its caller allocates and unmaps slabs. `holding` has the state of each volume, and `market`
//! decides who gets memory when it is short. The donor as a whole is in one [`Duty`]:
//!
//! ```text
//!          Drain                 stop(), from either state
//! Lending ------> Draining     -------------------------> Stopping (final)
//!         <------
//!          Lend
//! ```
//!
//! A grant has two steps, because allocating is slow: [`Ledger::handle`] returns [`Step::Lend`],
//! and the caller passes the memory to [`Ledger::finish_grant`]. Other sessions are served in
//! between.
//!
//! Invariants:
//!
//! - Only a donor that is lending opens volumes and allocates slabs.
//! - A slab counts as lent from the first step of its grant, so concurrent grants cannot
//!   overcommit.
//! - The donor never revokes a slab of a named volume, or of swap whose lease is running (G5 in
//!   `docs/guarantees.md`).
//! - A volume in the list of deletions is not held, and cannot be opened again.
//! - The end of a session releases its name, its locks, its pending grant and its uncommitted
//!   volumes.

mod accounts;
mod audit;
mod holding;
mod market;
mod regions;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use swapmeet_allocator::Ask;
use swapmeet_protocol::limits::{MAX_CONNECTIONS, MAX_DELETED, MAX_VOLUMES};
use swapmeet_protocol::{
    Advert, Bytes, DonorInfo, Duty, Identity, Incarnation, Inspection, Kind, Listing, Member, Name,
    Price, Record, Refusal, RemoteAddr, Reply, Request, Serial, Ticket, Version, VolumeId,
};

pub use self::accounts::Peer;
use self::holding::Holding;
use self::regions::RegionLimit;

/// How many departed or forgotten donors the ledger remembers.
const MAX_FORGOTTEN: usize = 256;

/// Identifies one control channel. A later channel has a higher id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionId(pub u64);

/// What a [`Ledger`] needs from its machine, so that a simulator can replace the machine.
pub trait DonorHost {
    /// Admits one volume's data connections.
    type Gate;
    /// A slab's memory, which the volume's connections can reach until it is dropped.
    type Slab;

    /// Makes the gate for a new volume: the entry point that admits its data connections.
    fn open_gate(&self) -> Result<Self::Gate, Refusal>;
    /// Fences a queue's data connection, and issues the [`Ticket`] that admits the queue's next
    /// connection.
    fn admit(gate: &Self::Gate, queue: u16) -> Ticket;
    /// Fences all the data connections of the gate's volume, so that none of their writes can land
    /// any more.
    fn fence(gate: &Self::Gate);
    /// Copies all of the slab `shorter` to the start of `longer`. Both are one volume's.
    fn copy(shorter: &Self::Slab, longer: &Self::Slab);
    /// The host's available RAM less its floor, the RAM that it keeps for itself. Negative if the
    /// host is below its floor.
    fn spare_bytes(&self) -> i64;
    /// Checks that the host could ever lend this much.
    fn check_limit(&self, lend_bytes: u64) -> Result<(), Refusal>;
}

/// What the caller of [`Ledger::handle`] must do next. First drop the slabs from
/// [`Ledger::take_freed`], since a new slab may need their memory.
pub enum Step<'a, P: DonorHost> {
    /// Send this reply.
    Reply(Box<Reply>),
    /// Allocate a slab of this many bytes, register it with the volume's gate so that its
    /// connections can reach the slab, and pass the outcome to [`Ledger::finish_grant`].
    Lend(&'a P::Gate, u64),
}

/// A donor's accounts of what it has lent to whom, and its decisions on each request.
pub struct Ledger<P: DonorHost> {
    donor_host: P,
    identity: Identity,
    lend_bytes: u64,
    region_limit: RegionLimit,
    duty: Duty,
    ask: Ask,
    /// The cheapest other donors' adverts, which are passed on to borrowers.
    adverts: Vec<Advert>,
    volumes: BTreeMap<VolumeId, Holding<P>>,
    /// The most that one host may hold here, if there is a limit.
    pub per_host_bytes: Option<u64>,
    /// Who is at the other end of each session.
    peers: BTreeMap<SessionId, Peer>,
    /// The name that each session is creating a volume under.
    names: BTreeMap<SessionId, Name>,
    /// Each session's pending grant: the volume, the slab's number and its size.
    pending_grants: BTreeMap<SessionId, (VolumeId, u32, u64)>,
    /// The donors that are known to be gone for good.
    forgotten: VecDeque<Incarnation>,
    /// The volumes that are known to be deleted, the latest first. A donor that missed a deletion
    /// learns from this list what to free.
    deleted: VecDeque<VolumeId>,
    /// The named volumes that this donor has released, each with its last record's sequence number.
    /// A delayed `Enlist` with no newer record is refused. Otherwise this donor would present as
    /// current a record that it knew to be old.
    released: VecDeque<(VolumeId, Serial)>,
    /// Slabs that no volume holds any more, until the caller takes them to unmap.
    freed: Vec<P::Slab>,
}

impl<P: DonorHost> Ledger<P> {
    /// Makes the ledger of a donor that has lent nothing yet.
    pub fn new(donor_host: P, identity: Identity, lend_bytes: u64) -> Self {
        Self {
            donor_host,
            identity,
            lend_bytes,
            region_limit: RegionLimit::default(),
            duty: Duty::Lending,
            ask: Ask::default(),
            adverts: Vec::new(),
            volumes: BTreeMap::new(),
            per_host_bytes: None,
            peers: BTreeMap::new(),
            names: BTreeMap::new(),
            pending_grants: BTreeMap::new(),
            forgotten: VecDeque::new(),
            deleted: VecDeque::new(),
            released: VecDeque::new(),
            freed: Vec::new(),
        }
    }

    /// Refuses an older program's claim of a detached volume, unless the pool's `members` include a
    /// quorum of its acting donors. Such a program takes one donor's word that the volume is
    /// detached, although a newer one may have claimed it without that donor.
    pub fn check_quorum(
        &mut self,
        session: SessionId,
        volume: VolumeId,
        members: &[Member],
    ) -> Result<(), Refusal> {
        let is_older = self.version_of(session) < Version(4);
        let record = self.get(volume)?.record()?;
        let is_up = |donor: &&Identity| members.iter().any(|it| it.is_up && it.identity == **donor);
        let away = record.dispensable_donors();
        if is_older
            && record.host.is_none()
            && record.acting_set().filter(is_up).count() <= away
            && away > 0
        {
            log::warn!(
                "{} may have been written elsewhere. Attach it with a newer swapmeet",
                record.name
            );
            return Err(Refusal::Outdated);
        }
        Ok(())
    }

    /// Handles any request but [`Request::Meet`], which the caller must pass to gossip instead.
    pub fn handle(&mut self, session: SessionId, request: Request) -> Result<Step<'_, P>, Refusal> {
        let done = |()| Reply::Done;
        let reply = match request {
            Request::Grant { volume, slab, bytes, sequence, bid } => {
                return self.grant(session, volume, slab, bytes, sequence, bid);
            }
            Request::Describe => Ok(Reply::Donor(self.describe())),
            Request::Meet(_) | Request::Connect { queue: MAX_CONNECTIONS.., .. } => {
                Err(Refusal::Invalid)
            }
            Request::List => Ok(Reply::Volumes(self.listings())),
            Request::Inspect => Ok(Reply::Inspections(self.inspections())),
            Request::WriterVersion(it) => Ok(Reply::WriterVersion(self.get(it)?.writer_version)),
            Request::Accounts => Ok(Reply::Accounts(self.accounts())),
            Request::Report { volume, generation, usage } => {
                self.get(volume)?.report(generation, usage).map(done)
            }
            Request::Fetch(volume) => self.get(volume)?.record().cloned().map(Reply::Record),
            Request::Reserve(name) => self.reserve_name(session, name).map(done),
            Request::Open(volume) => self.open(session, volume).map(done),
            Request::Store(record) => self.store(session, record).map(done),
            Request::Commit(volume) => self.commit(session, volume).map(done),
            Request::Lock(volume) => self.get(volume)?.lock(session).map(Reply::VolumeState),
            Request::Connect { volume, generation, queue } => Ok(Reply::Ticket(P::admit(
                &self.get(volume)?.check_writer(generation)?.gate,
                queue,
            ))),
            Request::SaveChecksums { volume, generation, slab, table } => {
                self.get(volume)?.check_writer(generation)?.save_checksums(slab, table).map(done)
            }
            Request::LoadChecksums { volume, slab } => {
                Ok(Reply::Checksums(self.get(volume)?.checksums(slab)?.to_vec()))
            }
            Request::Release(volume) => self.release(volume).map(done),
            Request::Enlist(record) => self.enlist(session, record).map(done),
            Request::Renew { volume, generation, demand } => {
                self.get(volume)?.renew(session, generation, demand)?;
                self.note_writer(session, volume);
                Ok(Reply::Donor(self.describe()))
            }
            Request::Reclaim(volume) if !self.get(volume)?.is_reclaimable() => Err(Refusal::Busy),
            Request::Reclaim(volume) => self.release(volume).map(done),
            Request::Lend(bytes) => self.set_limit(bytes).map(done),
            Request::Drain => Ok(self.drain()),
            Request::Forget(donor) => Ok(self.forget(donor)),
            Request::Fence { volume, claim, host } => {
                self.get(volume)?.fence(session, claim, host).map(Reply::VolumeState)
            }
            Request::Delete(volume) => Ok(self.delete(volume)),
            Request::Deleted(volumes) => Ok(Reply::Deleted(self.learn_deleted(volumes))),
            Request::Trade { cache, kept, reserves } => self.trade(session, cache, kept, reserves),
        };
        reply.map(|reply| Step::Reply(reply.into()))
    }

    /// Ends a [`Step::Lend`], and returns the reply to its request.
    pub fn finish_grant(
        &mut self,
        session: SessionId,
        lent: Result<(P::Slab, RemoteAddr), Refusal>,
    ) -> Result<Reply, Refusal> {
        let (volume, slab, _) = self.pending_grants.remove(&session).ok_or(Refusal::Invalid)?;
        self.get(volume)?.finish_grant(session, slab, lent).map(Reply::Granted)
    }

    /// Frees the session's name, its locks, and the volumes that it has not committed.
    pub fn end_session(&mut self, session: SessionId) {
        let _ = self.finish_grant(session, Err(Refusal::Invalid));
        self.names.remove(&session);
        self.peers.remove(&session);
        self.freed.extend(self.volumes.values_mut().flat_map(|it| it.free_unclaimed(session)));
        self.release_if(|holding| holding.ends_with(session));
    }

    /// Merges another donor's list of deleted `volumes`, and frees any that are held here. Returns
    /// this donor's list.
    pub fn learn_deleted(&mut self, volumes: Vec<VolumeId>) -> Vec<VolumeId> {
        for volume in volumes.into_iter().take(MAX_DELETED) {
            let _ = self.release(volume);
            // Entries from a peer never evict others. Otherwise two donors with full lists would
            // keep restoring each other's oldest entries.
            if self.deleted.len() < MAX_DELETED && !self.deleted.contains(&volume) {
                self.deleted.push_back(volume);
            }
        }
        self.deleted.iter().copied().collect()
    }

    /// Merges another donor's list of `donors` that are gone for good, and returns this donor's
    /// list.
    pub fn learn_forgotten(&mut self, donors: &[Incarnation]) -> Vec<Incarnation> {
        for donor in donors {
            // Entries from a peer never evict others. Otherwise two donors with full lists would
            // keep restoring each other's oldest entries.
            if self.forgotten.len() < MAX_FORGOTTEN && !self.forgotten.contains(donor) {
                self.forgotten.push_back(*donor);
            }
        }
        self.forgotten.iter().copied().collect()
    }

    /// Starts to stop: the donor asks for all its memory back, and never lends again.
    pub fn stop(&mut self) {
        self.duty = Duty::Stopping;
    }

    /// Takes the slabs that no volume holds any more. The caller drops them, which may be slow.
    pub fn take_freed(&mut self) -> Vec<P::Slab> {
        mem::take(&mut self.freed)
    }

    /// The gate that admits `volume`'s data connections, if this donor holds the volume.
    pub fn gate(&self, volume: VolumeId) -> Option<&P::Gate> {
        self.volumes.get(&volume).map(|holding| &holding.gate)
    }

    /// The gate of every volume.
    pub fn gates(&self) -> impl Iterator<Item = &P::Gate> {
        self.volumes.values().map(|holding| &holding.gate)
    }

    /// Lists the caches and the committed volumes.
    pub fn listings(&self) -> Vec<Listing> {
        self.volumes.values().filter_map(Holding::listing).collect()
    }

    /// Reports on the writer of each volume in [`Self::listings`], in the same order.
    pub fn inspections(&self) -> Vec<Inspection> {
        self.volumes.values().filter_map(Holding::inspect).collect()
    }

    /// The record of each committed named volume, and what this donor knows of its writer.
    pub fn named_volumes(&self) -> impl Iterator<Item = (&Record, Inspection)> {
        let all = self.volumes.values().filter_map(|it| it.record().ok().zip(it.inspect()));
        all.filter(|(record, _)| record.kind == Kind::Named)
    }

    /// The memory that the donor has lent, pending grants included.
    pub fn held_bytes(&self) -> u64 {
        self.volumes.values().map(Holding::bytes).sum()
    }

    fn get(&mut self, volume: VolumeId) -> Result<&mut Holding<P>, Refusal> {
        let refusal = || {
            if self.deleted.contains(&volume) { Refusal::Deleted } else { Refusal::NoSuchVolume }
        };
        self.volumes.get_mut(&volume).ok_or_else(refusal)
    }

    fn reserve_name(&mut self, session: SessionId, name: Name) -> Result<(), Refusal> {
        if self.names.iter().any(|(&holder, held)| holder != session && *held == name) {
            return Err(Refusal::Busy);
        } else if self.listings().iter().any(|it| it.kind == Kind::Named && it.name == name) {
            return Err(Refusal::NameTaken);
        }
        self.names.insert(session, name);
        Ok(())
    }

    fn open(&mut self, session: SessionId, volume: VolumeId) -> Result<(), Refusal> {
        if self.deleted.contains(&volume) {
            return Err(Refusal::Deleted);
        } else if self.duty != Duty::Lending {
            return Err(Refusal::Stopping);
        } else if self.volumes.len() >= MAX_VOLUMES || self.volumes.contains_key(&volume) {
            return Err(Refusal::Invalid);
        }
        let holding = Holding::new(session, self.host_of(session), self.donor_host.open_gate()?);
        self.volumes.insert(volume, holding);
        Ok(())
    }

    /// Commits a volume and locks it for its creator. The creator needs the lock because it
    /// releases the volume again if the commit fails on another donor.
    fn commit(&mut self, session: SessionId, volume: VolumeId) -> Result<(), Refusal> {
        let holding = self.get(volume)?;
        holding.lock(session)?;
        holding.commit()
    }

    fn enlist(&mut self, session: SessionId, record: Record) -> Result<(), Refusal> {
        let volume = record.volume;
        if self.released.iter().any(|&(it, last)| it == volume && record.sequence <= last) {
            return Err(Refusal::Outdated);
        } else if !self.volumes.contains_key(&volume) {
            self.open(session, volume)?;
        }
        self.store(session, record)?;
        self.get(volume)?.commit()
    }

    fn trade(
        &mut self,
        session: SessionId,
        cache: Record,
        kept: Vec<u32>,
        reserves: Vec<Price>,
    ) -> Result<Reply, Refusal> {
        let volume = cache.volume;
        if cache.kind != Kind::Cache || !cache.is_valid() {
            return Err(Refusal::Invalid);
        } else if !self.volumes.contains_key(&volume) {
            self.open(session, volume)?;
        }
        let (lost, freed) = self.get(volume)?.trade(session, cache, kept, reserves)?;
        self.freed.extend(freed);
        self.note_writer(session, volume);
        let (price, _) = self.offer(self.donor_host.spare_bytes(), Some(volume));
        Ok(Reply::Traded { donor: DonorInfo { price, ..self.describe() }, lost })
    }

    fn grant(
        &mut self,
        session: SessionId,
        volume: VolumeId,
        slab: u32,
        bytes: u64,
        sequence: Serial,
        bid: Price,
    ) -> Result<Step<'_, P>, Refusal> {
        if let Some(region) = self.get(volume)?.check_grant(slab, bytes, sequence)? {
            return Ok(Step::Reply(Reply::Granted(region).into()));
        }
        if self.get(volume)?.is_cache() {
            self.auction(volume, bid)?;
        } else {
            self.check_share(volume, bytes)?;
            self.make_room(volume, bytes, bid)?;
            self.trim_caches_of_owner(volume, bytes);
        }
        self.pending_grants.insert(session, (volume, slab, bytes));
        let holding = self.get(volume)?;
        holding.begin_grant(session, slab, bytes, sequence);
        Ok(Step::Lend(&holding.gate, bytes))
    }

    fn store(&mut self, session: SessionId, record: Record) -> Result<(), Refusal> {
        let (volume, donor) = (record.volume, self.identity.incarnation);
        let (kept, version) = (record.slabs_on(donor), self.version_of(session));
        let holding = self.get(volume)?;
        holding.store(record)?;
        holding.writer_version = version;
        // An older writer changes the data without reporting that.
        holding.usage.stored_bytes.take_if(|_| version < Version(5));
        let Some(kept) = kept else { return self.release(volume) };
        let (shorter, freed) = (holding.lengthen_slab(donor), holding.free_all_but(&kept));
        self.freed.extend(freed.into_iter().chain(shorter));
        Ok(())
    }

    fn delete(&mut self, volume: VolumeId) -> Reply {
        let _ = self.release(volume);
        remember(&mut self.deleted, volume, MAX_DELETED);
        Reply::Done
    }

    fn release(&mut self, volume: VolumeId) -> Result<(), Refusal> {
        let holding = self.volumes.remove(&volume).ok_or(Refusal::NoSuchVolume)?;
        self.free_holding(volume, holding);
        Ok(())
    }

    fn release_if(&mut self, mut should_free: impl FnMut(&mut Holding<P>) -> bool) {
        let removed = self.volumes.extract_if(.., |_, holding| should_free(holding));
        Vec::from_iter(removed).into_iter().for_each(|(volume, it)| self.free_holding(volume, it));
    }

    /// Fences a volume that has been removed from the ledger, and frees its slabs.
    fn free_holding(&mut self, volume: VolumeId, holding: Holding<P>) {
        if let Some(last) = holding.listing().filter(|it| it.kind == Kind::Named) {
            remember(&mut self.released, (volume, last.sequence), MAX_VOLUMES);
        }
        self.freed.extend(holding.into_slabs());
    }

    fn set_limit(&mut self, lend_bytes: u64) -> Result<(), Refusal> {
        if self.duty == Duty::Stopping {
            return Err(Refusal::Stopping);
        }
        self.donor_host.check_limit(lend_bytes)?;
        (self.lend_bytes, self.duty) = (lend_bytes, Duty::Lending);
        log::info!("lending up to {}", Bytes(lend_bytes));
        self.warn_of_region_limit();
        Ok(())
    }

    fn drain(&mut self) -> Reply {
        if self.duty == Duty::Lending {
            self.duty = Duty::Draining;
            log::info!("draining");
        }
        Reply::Done
    }

    fn forget(&mut self, donor: Incarnation) -> Reply {
        remember(&mut self.forgotten, donor, MAX_FORGOTTEN);
        Reply::Done
    }
}

/// Puts `entry` at the front of `latest`, dropping the oldest entries to keep at most `most`.
fn remember<T: PartialEq>(latest: &mut VecDeque<T>, entry: T, most: usize) {
    latest.retain(|it| *it != entry);
    latest.truncate(most - 1);
    latest.push_front(entry);
}
