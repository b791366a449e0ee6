//! The donor's accounts: which volumes hold what, and whether there is room for more.
//!
//! It does no I/O and reads no clock. Gates and memory are made by its [`DonorHost`] and its caller.

mod holding;
mod market;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use swapmeet_allocator::Ask;
use swapmeet_protocol::limits::{MAX_CONNECTIONS, MAX_DELETED, MAX_VOLUMES};
use swapmeet_protocol::{
    Advert, Bytes, DonorInfo, Duty, Identity, Incarnation, Inspection, Kind, Listing, Name, Price,
    Record, Refusal, RemoteAddr, Reply, Request, Serial, Ticket, VolumeId,
};

use self::holding::Holding;

const MAX_FORGOTTEN: usize = 256;

/// Tells control channels apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionId(pub u64);

/// The host that a [`Ledger`] keeps the accounts of.
pub trait DonorHost {
    /// Admits one volume's data connections.
    type Gate;
    /// Memory that can be reached through a gate until it is dropped.
    type Slab;

    /// Makes a gate.
    fn open_gate(&self) -> Result<Self::Gate, Refusal>;
    /// Fences a queue's connection, and expects another.
    fn admit(gate: &Self::Gate, queue: u16) -> Ticket;
    /// Fences every connection.
    fn fence(gate: &Self::Gate);
    /// How much more memory the host could give now, or if negative, how far it is below its floor.
    fn spare_bytes(&self) -> i64;
    /// Checks that the host could ever lend this much.
    fn check_limit(&self, lend_bytes: u64) -> Result<(), Refusal>;
}

/// What a request comes to. Drop [`Ledger::take_freed`] first.
pub enum Step<'a, P: DonorHost> {
    /// Send this.
    Reply(Box<Reply>),
    /// Open so many bytes to the gate, and pass the outcome to [`Ledger::settle`].
    Lend(&'a P::Gate, u64),
}

/// A donor's accounts.
pub struct Ledger<P: DonorHost> {
    donor_host: P,
    identity: Identity,
    lend_bytes: u64,
    duty: Duty,
    ask: Ask,
    leads: Vec<Advert>,
    volumes: BTreeMap<VolumeId, Holding<P>>,
    /// The name that each session is creating a volume under.
    names: BTreeMap<SessionId, Name>,
    /// The slab that each session is being lent, and its size.
    lending: BTreeMap<SessionId, (VolumeId, u32, u64)>,
    forgotten: VecDeque<Incarnation>,
    /// The latest first. A donor that was away learns from these what to free.
    deleted: VecDeque<VolumeId>,
    /// Named volumes that it has left, and how far each had come. Were a late request to bring one
    /// back as it was before, this donor would vouch for a record that it knew to be old.
    left: VecDeque<(VolumeId, Serial)>,
    freed: Vec<P::Slab>,
}

impl<P: DonorHost> Ledger<P> {
    /// A donor that holds nothing.
    pub fn new(donor_host: P, identity: Identity, lend_bytes: u64) -> Self {
        Self {
            donor_host,
            identity,
            lend_bytes,
            duty: Duty::Lending,
            ask: Ask::default(),
            leads: Vec::new(),
            volumes: BTreeMap::new(),
            names: BTreeMap::new(),
            lending: BTreeMap::new(),
            forgotten: VecDeque::new(),
            deleted: VecDeque::new(),
            left: VecDeque::new(),
            freed: Vec::new(),
        }
    }

    /// Carries out any request but [`Request::Meet`], which is gossip's.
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
            Request::Fetch(volume) => self.get(volume)?.record().cloned().map(Reply::Record),
            Request::Reserve(name) => self.reserve_name(session, name).map(done),
            Request::Open(volume) => self.open(session, volume).map(done),
            Request::Store(record) => self.store(record).map(done),
            Request::Commit(volume) => self.commit(session, volume).map(done),
            Request::Lock(volume) => self.get(volume)?.lock(session).map(Reply::Account),
            Request::Connect { volume, generation, queue } => {
                Ok(Reply::Ticket(P::admit(&self.get(volume)?.hear(generation)?.gate, queue)))
            }
            Request::SaveChecksums { volume, generation, slab, table } => {
                self.get(volume)?.hear(generation)?.save_checksums(slab, table).map(done)
            }
            Request::LoadChecksums { volume, slab } => {
                Ok(Reply::Checksums(self.get(volume)?.checksums(slab)?.to_vec()))
            }
            Request::Release(volume) => self.release(volume).map(done),
            Request::Enlist(record) => self.enlist(session, record).map(done),
            Request::Renew { volume, generation, demand } => {
                self.get(volume)?.renew(session, generation, demand)?;
                Ok(Reply::Donor(self.describe()))
            }
            Request::Reclaim(volume) if !self.get(volume)?.is_reclaimable() => Err(Refusal::Busy),
            Request::Reclaim(volume) => self.release(volume).map(done),
            Request::Lend(bytes) => self.set_limit(bytes).map(done),
            Request::Drain => Ok(self.drain()),
            Request::Forget(donor) => Ok(self.forget(donor)),
            Request::Fence { volume, claim, host } => {
                self.get(volume)?.fence(session, claim, host).map(Reply::Account)
            }
            Request::Delete(volume) => Ok(self.delete(volume)),
            Request::Deleted(volumes) => Ok(Reply::Deleted(self.learn_deleted(volumes))),
            Request::Trade { cache, kept, reserves } => self.trade(session, cache, kept, reserves),
        };
        reply.map(|reply| Step::Reply(reply.into()))
    }

    /// Ends a [`Step::Lend`], and returns the reply to its request.
    pub fn settle(
        &mut self,
        session: SessionId,
        lent: Result<(P::Slab, RemoteAddr), Refusal>,
    ) -> Result<Reply, Refusal> {
        let (volume, slab, _) = self.lending.remove(&session).ok_or(Refusal::Invalid)?;
        self.get(volume)?.settle(session, slab, lent).map(Reply::Granted)
    }

    /// Frees the session's name, its locks, and the volumes that it has not committed.
    pub fn end_session(&mut self, session: SessionId) {
        let _ = self.settle(session, Err(Refusal::Invalid));
        self.names.remove(&session);
        self.release_if(|holding| holding.ends_with(session));
    }

    /// Frees `volumes`, which another knows to be deleted, and returns all that this donor does.
    pub fn learn_deleted(&mut self, volumes: Vec<VolumeId>) -> Vec<VolumeId> {
        for volume in volumes.into_iter().take(MAX_DELETED) {
            let _ = self.release(volume);
            // Hearsay pushes nothing out, or two full lists would keep reviving each other's oldest.
            if self.deleted.len() < MAX_DELETED && !self.deleted.contains(&volume) {
                self.deleted.push_back(volume);
            }
        }
        self.deleted.iter().copied().collect()
    }

    /// Takes in the donors that another knows to be gone for good, and returns all that this one does.
    pub fn learn_forgotten(&mut self, donors: &[Incarnation]) -> Vec<Incarnation> {
        for donor in donors {
            // As with deletions, hearsay pushes nothing out.
            if self.forgotten.len() < MAX_FORGOTTEN && !self.forgotten.contains(donor) {
                self.forgotten.push_back(*donor);
            }
        }
        self.forgotten.iter().copied().collect()
    }

    /// Asks for all its memory back, for good.
    pub fn stop(&mut self) {
        self.duty = Duty::Stopping;
    }

    /// The memory that nobody holds any more.
    pub fn take_freed(&mut self) -> Vec<P::Slab> {
        mem::take(&mut self.freed)
    }

    /// A volume's gate.
    pub fn gate(&self, volume: VolumeId) -> Option<&P::Gate> {
        self.volumes.get(&volume).map(|holding| &holding.gate)
    }

    /// Its caches, and the volumes that have been committed.
    pub fn listings(&self) -> Vec<Listing> {
        self.volumes.values().filter_map(Holding::listing).collect()
    }

    /// How each of those volumes stands here, in the same order.
    pub fn inspections(&self) -> Vec<Inspection> {
        self.volumes.values().filter_map(Holding::inspect).collect()
    }

    /// What it has lent.
    pub fn held_bytes(&self) -> u64 {
        self.volumes.values().map(Holding::bytes).sum()
    }

    fn get(&mut self, volume: VolumeId) -> Result<&mut Holding<P>, Refusal> {
        let absence = || {
            if self.deleted.contains(&volume) { Refusal::Deleted } else { Refusal::NoSuchVolume }
        };
        self.volumes.get_mut(&volume).ok_or_else(absence)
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
        self.volumes.insert(volume, Holding::new(session, self.donor_host.open_gate()?));
        Ok(())
    }

    /// The creator keeps the lock, since it takes the volume back if another donor fails it.
    fn commit(&mut self, session: SessionId, volume: VolumeId) -> Result<(), Refusal> {
        let holding = self.get(volume)?;
        holding.lock(session)?;
        holding.commit()
    }

    fn enlist(&mut self, session: SessionId, record: Record) -> Result<(), Refusal> {
        let volume = record.volume;
        if self.left.iter().any(|&(it, last)| it == volume && record.sequence <= last) {
            return Err(Refusal::Outdated);
        } else if !self.volumes.contains_key(&volume) {
            self.open(session, volume)?;
        }
        self.store(record)?;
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
        if cache.kind != Kind::Cache || !cache.is_sound() {
            return Err(Refusal::Invalid);
        } else if !self.volumes.contains_key(&volume) {
            self.open(session, volume)?;
        }
        let (lost, freed) = self.get(volume)?.trade(session, cache, kept, reserves)?;
        self.freed.extend(freed);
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
        if let Some(region) = self.get(volume)?.regrant(slab, bytes, sequence)? {
            return Ok(Step::Reply(Reply::Granted(region).into()));
        }
        if self.get(volume)?.is_cache() {
            self.auction(volume, bid)?;
        } else {
            self.make_room(volume, bytes, bid)?;
        }
        self.lending.insert(session, (volume, slab, bytes));
        let holding = self.get(volume)?;
        holding.begin_grant(session, slab, bytes, sequence);
        Ok(Step::Lend(&holding.gate, bytes))
    }

    fn store(&mut self, record: Record) -> Result<(), Refusal> {
        let (volume, kept) = (record.volume, record.slabs_on(self.identity.incarnation));
        let holding = self.get(volume)?;
        holding.store(record)?;
        let Some(kept) = kept else { return self.release(volume) };
        let freed = holding.free_all_but(&kept);
        self.freed.extend(freed);
        Ok(())
    }

    fn delete(&mut self, volume: VolumeId) -> Reply {
        let _ = self.release(volume);
        remember(&mut self.deleted, volume, MAX_DELETED);
        Reply::Done
    }

    fn release(&mut self, volume: VolumeId) -> Result<(), Refusal> {
        let holding = self.volumes.remove(&volume).ok_or(Refusal::NoSuchVolume)?;
        self.leave(volume, holding);
        Ok(())
    }

    fn release_if(&mut self, mut is_doomed: impl FnMut(&mut Holding<P>) -> bool) {
        let doomed = self.volumes.extract_if(.., |_, holding| is_doomed(holding));
        Vec::from_iter(doomed).into_iter().for_each(|(volume, it)| self.leave(volume, it));
    }

    fn leave(&mut self, volume: VolumeId, holding: Holding<P>) {
        if let Some(last) = holding.listing().filter(|it| it.kind == Kind::Named) {
            remember(&mut self.left, (volume, last.sequence), MAX_VOLUMES);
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

fn remember<T: PartialEq>(latest: &mut VecDeque<T>, news: T, most: usize) {
    latest.retain(|it| *it != news);
    latest.truncate(most - 1);
    latest.push_front(news);
}
