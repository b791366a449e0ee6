//! The donor's accounts: which volumes hold what, and whether there is room for more.
//!
//! It does no I/O. The gates (`G`) and slabs (`S`) that it keeps are made and freed by its caller.

use std::collections::BTreeMap;

use swapmeet_protocol::limits::{MAX_SLABS, MAX_VOLUMES, PAGE_BYTES, SLAB_BYTES};
use swapmeet_protocol::{Name, Refusal, VolumeId};

/// Tells control channels apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SessionId(pub(crate) u64);

pub(crate) struct Ledger<G, S> {
    lend_bytes: u64,
    held_bytes: u64,
    is_stopping: bool,
    volumes: BTreeMap<VolumeId, Holding<G, S>>,
}

/// What one volume has here.
pub(crate) struct Holding<G, S> {
    pub(crate) name: Name,
    pub(crate) bytes: u64,
    pub(crate) gate: G,
    /// By number. `None` while its memory is being taken.
    pub(crate) slabs: BTreeMap<u32, Option<S>>,
    /// The session whose end frees it, until it is committed.
    opened_by: Option<SessionId>,
}

impl<G, S> Ledger<G, S> {
    pub(crate) fn new(lend_bytes: u64) -> Self {
        Self { lend_bytes, held_bytes: 0, is_stopping: false, volumes: BTreeMap::new() }
    }

    pub(crate) fn lend_bytes(&self) -> u64 {
        self.lend_bytes
    }

    pub(crate) fn held_bytes(&self) -> u64 {
        self.held_bytes
    }

    /// What can be lent now, given how much the host can spare.
    pub(crate) fn free_bytes(&self, spare_bytes: u64) -> u64 {
        if self.is_stopping { 0 } else { spare_bytes.min(self.lend_bytes - self.held_bytes) }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &Name> {
        self.volumes.values().map(|holding| &holding.name)
    }

    /// Refuses new volumes and slabs from now on.
    pub(crate) fn stop(&mut self) {
        self.is_stopping = true;
    }

    pub(crate) fn open(
        &mut self,
        session: SessionId,
        volume: VolumeId,
        name: Name,
        gate: G,
    ) -> Result<(), Refusal> {
        if self.is_stopping {
            return Err(Refusal::Stopping);
        } else if self.volumes.len() >= MAX_VOLUMES || self.volumes.contains_key(&volume) {
            return Err(Refusal::Invalid);
        }
        let slabs = BTreeMap::new();
        self.volumes
            .insert(volume, Holding { name, bytes: 0, gate, slabs, opened_by: Some(session) });
        Ok(())
    }

    pub(crate) fn get(&mut self, volume: VolumeId) -> Result<&mut Holding<G, S>, Refusal> {
        self.volumes.get_mut(&volume).ok_or(Refusal::NoSuchVolume)
    }

    /// Sets room aside for a slab, until [`Self::settle`].
    pub(crate) fn reserve(
        &mut self,
        volume: VolumeId,
        slab: u32,
        bytes: u64,
        spare_bytes: u64,
    ) -> Result<&G, Refusal> {
        let free_bytes = self.free_bytes(spare_bytes);
        let holding = self.volumes.get_mut(&volume).ok_or(Refusal::NoSuchVolume)?;
        let is_valid = (1..=*SLAB_BYTES.end()).contains(&bytes)
            && bytes.is_multiple_of(PAGE_BYTES as u64)
            && slab < MAX_SLABS
            && !holding.slabs.contains_key(&slab);
        if !is_valid {
            return Err(Refusal::Invalid);
        } else if self.is_stopping {
            return Err(Refusal::Stopping);
        } else if bytes > free_bytes {
            return Err(Refusal::Full { free_bytes });
        }
        holding.slabs.insert(slab, None);
        holding.bytes += bytes;
        self.held_bytes += bytes;
        Ok(&holding.gate)
    }

    /// Fills a reservation with its memory, or cancels it if there is none.
    pub(crate) fn settle(
        &mut self,
        volume: VolumeId,
        slab: u32,
        bytes: u64,
        memory: Option<S>,
    ) -> Result<(), Refusal> {
        let holding = self.get(volume)?;
        match holding.slabs.get_mut(&slab) {
            Some(place @ None) if memory.is_some() => *place = memory,
            Some(None) if bytes <= holding.bytes => {
                holding.slabs.remove(&slab);
                holding.bytes -= bytes;
                self.held_bytes -= bytes;
            }
            _ => return Err(Refusal::Invalid),
        }
        Ok(())
    }

    pub(crate) fn commit(&mut self, volume: VolumeId) -> Result<&Holding<G, S>, Refusal> {
        let holding = self.get(volume)?;
        holding.opened_by = None;
        Ok(holding)
    }

    pub(crate) fn release(&mut self, volume: VolumeId) -> Result<Holding<G, S>, Refusal> {
        let holding = self.volumes.remove(&volume).ok_or(Refusal::NoSuchVolume)?;
        self.held_bytes -= holding.bytes;
        Ok(holding)
    }

    /// The volumes that end with `session`.
    pub(crate) fn uncommitted(&self, session: SessionId) -> Vec<VolumeId> {
        let opened = self.volumes.iter().filter(|(_, it)| it.opened_by == Some(session));
        opened.map(|(&volume, _)| volume).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const PLENTY: u64 = u64::MAX;
    const A: VolumeId = VolumeId([1; 16]);
    const B: VolumeId = VolumeId([2; 16]);

    fn ledger() -> Ledger<(), ()> {
        let mut ledger = Ledger::new(6 * MIB);
        ledger.open(SessionId(1), A, Name::lossy("a"), ()).unwrap();
        ledger.open(SessionId(2), B, Name::lossy("b"), ()).unwrap();
        ledger
    }

    #[test]
    fn slabs_that_are_still_being_made_count_against_the_limit() {
        let mut ledger = ledger();
        ledger.reserve(A, 0, 4 * MIB, PLENTY).unwrap();
        assert_eq!(
            ledger.reserve(B, 0, 4 * MIB, PLENTY),
            Err(Refusal::Full { free_bytes: 2 * MIB })
        );
        ledger.settle(A, 0, 4 * MIB, None).unwrap();
        ledger.reserve(B, 0, 4 * MIB, PLENTY).unwrap();
        ledger.release(B).unwrap();
        assert_eq!(ledger.settle(B, 0, 4 * MIB, Some(())), Err(Refusal::NoSuchVolume));
        assert_eq!(ledger.held_bytes(), 0);
    }

    #[test]
    fn a_host_that_is_short_lends_less_than_its_limit() {
        assert_eq!(ledger().reserve(A, 0, 2 * MIB, MIB), Err(Refusal::Full { free_bytes: MIB }));
    }

    #[test]
    fn requests_outside_the_limits_change_nothing() {
        let mut ledger = ledger();
        ledger.reserve(A, 0, MIB, PLENTY).unwrap();
        for (slab, bytes) in [(0, MIB), (1, 0), (1, 100), (1, u64::MAX), (MAX_SLABS, MIB)] {
            assert_eq!(ledger.reserve(A, slab, bytes, PLENTY), Err(Refusal::Invalid));
        }
        assert_eq!(ledger.open(SessionId(3), A, Name::lossy("c"), ()), Err(Refusal::Invalid));
        assert_eq!(ledger.held_bytes(), MIB);
    }

    #[test]
    fn only_a_committed_volume_outlasts_its_session() {
        let mut ledger = ledger();
        ledger.commit(A).unwrap();
        assert_eq!(ledger.uncommitted(SessionId(1)), []);
        assert_eq!(ledger.uncommitted(SessionId(2)), [B]);
    }

    #[test]
    fn a_stopping_donor_keeps_what_it_has_and_takes_no_more() {
        let mut ledger = ledger();
        ledger.stop();
        assert_eq!(ledger.reserve(A, 0, MIB, PLENTY), Err(Refusal::Stopping));
        assert_eq!((ledger.names().count(), ledger.free_bytes(PLENTY)), (2, 0));
    }
}
