//! The donor's accounts: which volumes hold what, and whether there is room for more.
//!
//! It does no I/O. The gates (`G`) and slabs (`S`) that it keeps are made and freed by its caller.

mod holding;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub(crate) use holding::{Fence, Holding};
use swapmeet_protocol::limits::MAX_VOLUMES;
use swapmeet_protocol::{Kind, Listing, Name, Record, Refusal, VolumeId};

/// Tells control channels apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SessionId(pub(crate) u64);

pub(crate) struct Ledger<G, S> {
    lend_bytes: u64,
    is_stopping: bool,
    volumes: BTreeMap<VolumeId, Holding<G, S>>,
    /// The name that each session is creating a volume under.
    names: BTreeMap<SessionId, Name>,
}

impl<G, S> Ledger<G, S> {
    pub(crate) fn new(lend_bytes: u64) -> Self {
        Self { lend_bytes, is_stopping: false, volumes: BTreeMap::new(), names: BTreeMap::new() }
    }

    pub(crate) fn lend_bytes(&self) -> u64 {
        self.lend_bytes
    }

    pub(crate) fn held_bytes(&self) -> u64 {
        self.volumes.values().map(Holding::bytes).sum()
    }

    /// What can be lent now, given how much the host can spare.
    pub(crate) fn free_bytes(&self, spare_bytes: u64) -> u64 {
        if self.is_stopping { 0 } else { spare_bytes.min(self.lend_bytes - self.held_bytes()) }
    }

    /// The volumes that have been committed.
    pub(crate) fn listings(&self) -> Vec<Listing> {
        self.volumes.values().filter_map(Holding::listing).collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.volumes.is_empty()
    }

    /// Refuses new volumes and slabs from now on.
    pub(crate) fn stop(&mut self) {
        self.is_stopping = true;
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    /// Keeps `name` from other creators for as long as `session` lasts.
    pub(crate) fn reserve_name(&mut self, session: SessionId, name: Name) -> Result<(), Refusal> {
        if self.names.iter().any(|(&holder, held)| holder != session && *held == name) {
            return Err(Refusal::Busy);
        } else if self.listings().iter().any(|it| it.kind == Kind::Named && it.name == name) {
            return Err(Refusal::NameTaken);
        }
        self.names.insert(session, name);
        Ok(())
    }

    pub(crate) fn open(
        &mut self,
        session: SessionId,
        volume: VolumeId,
        gate: G,
    ) -> Result<(), Refusal> {
        if self.is_stopping {
            return Err(Refusal::Stopping);
        } else if self.volumes.len() >= MAX_VOLUMES || self.volumes.contains_key(&volume) {
            return Err(Refusal::Invalid);
        }
        self.volumes.insert(volume, Holding::new(session, gate));
        Ok(())
    }

    pub(crate) fn get(&mut self, volume: VolumeId) -> Result<&mut Holding<G, S>, Refusal> {
        self.volumes.get_mut(&volume).ok_or(Refusal::NoSuchVolume)
    }

    /// Sets room aside for a slab, until [`Holding::settle`].
    pub(crate) fn reserve(
        &mut self,
        volume: VolumeId,
        slab: u32,
        bytes: u64,
        spare_bytes: u64,
    ) -> Result<&G, Refusal> {
        let (free_bytes, is_stopping) = (self.free_bytes(spare_bytes), self.is_stopping);
        let holding = self.get(volume)?;
        if !holding.can_take(slab, bytes) {
            return Err(Refusal::Invalid);
        } else if is_stopping {
            return Err(Refusal::Stopping);
        } else if bytes > free_bytes {
            return Err(Refusal::Full { free_bytes });
        }
        holding.reserve(slab, bytes);
        Ok(&holding.gate)
    }

    pub(crate) fn store(
        &mut self,
        session: SessionId,
        record: Record,
    ) -> Result<(&G, Fence), Refusal> {
        let holding = self.get(record.volume)?;
        let fence = holding.store(session, record)?;
        Ok((&holding.gate, fence))
    }

    pub(crate) fn release(&mut self, volume: VolumeId) -> Result<Holding<G, S>, Refusal> {
        self.volumes.remove(&volume).ok_or(Refusal::NoSuchVolume)
    }

    /// Frees the session's name and locks, and returns the volumes that end with it.
    pub(crate) fn end_session(&mut self, session: SessionId) -> Vec<Holding<G, S>> {
        self.names.remove(&session);
        let ended = self.volumes.extract_if(.., |_, holding| holding.ends_with(session));
        ended.map(|(_, holding)| holding).collect()
    }
}
