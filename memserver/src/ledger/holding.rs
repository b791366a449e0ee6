//! What one volume has on a donor, and who may change it.

use std::collections::BTreeMap;

use swapmeet_protocol::limits::{MAX_SLABS, PAGE_BYTES, SLAB_BYTES};
use swapmeet_protocol::{Listing, Record, Refusal};

use super::SessionId;

/// A table of checksums has four bytes for each page, and this much more at most.
const TABLE_SLACK_BYTES: u64 = 64;

/// Its fields are dropped in order, so the holder is cut off before its memory is freed (G7).
pub(crate) struct Holding<G, S> {
    pub(crate) gate: G,
    /// By number.
    slabs: BTreeMap<u32, Place<S>>,
    bytes: u64,
    record: Option<Record>,
    /// The earliest writer that may still connect.
    generation: u64,
    /// The session whose end frees it, until it is committed.
    opened_by: Option<SessionId>,
    locked_by: Option<SessionId>,
}

struct Place<S> {
    bytes: u64,
    /// `None` while it is being taken.
    memory: Option<S>,
    checksums: Vec<u8>,
}

/// Whether the volume's connections belong to a writer that has been superseded.
#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Fence {
    Needed,
    Needless,
}

impl<G, S> Holding<G, S> {
    pub(super) fn new(session: SessionId, gate: G) -> Self {
        Self {
            gate,
            slabs: BTreeMap::new(),
            bytes: 0,
            record: None,
            generation: 0,
            opened_by: Some(session),
            locked_by: None,
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn record(&self) -> Result<&Record, Refusal> {
        self.record.as_ref().ok_or(Refusal::Invalid)
    }

    pub(super) fn listing(&self) -> Option<Listing> {
        let &Record { volume, ref name, kind, sequence, .. } = self.record.as_ref()?;
        self.opened_by.is_none().then(|| Listing { volume, name: name.clone(), kind, sequence })
    }

    pub(super) fn can_take(&self, slab: u32, bytes: u64) -> bool {
        (1..=*SLAB_BYTES.end()).contains(&bytes)
            && bytes.is_multiple_of(PAGE_BYTES as u64)
            && slab < MAX_SLABS
            && !self.slabs.contains_key(&slab)
    }

    pub(super) fn reserve(&mut self, slab: u32, bytes: u64) {
        self.slabs.insert(slab, Place { bytes, memory: None, checksums: Vec::new() });
        self.bytes += bytes;
    }

    /// Fills a reservation with its memory, or cancels it if there is none.
    pub(crate) fn settle(&mut self, slab: u32, memory: Option<S>) -> Result<(), Refusal> {
        let place = self.slabs.get_mut(&slab).filter(|place| place.memory.is_none());
        let place = place.ok_or(Refusal::Invalid)?;
        place.memory = memory;
        if place.memory.is_none() {
            self.bytes -= place.bytes;
            self.slabs.remove(&slab);
        }
        Ok(())
    }

    /// Takes a later record from a writer that has not been fenced, or from the lock's holder. The
    /// same one may come again, if its answer was lost.
    pub(super) fn store(&mut self, session: SessionId, record: Record) -> Result<Fence, Refusal> {
        let is_later = self.record.as_ref().is_none_or(|it| it.sequence < record.sequence);
        let may_store = record.generation >= self.generation || self.locked_by == Some(session);
        if !record.is_sound() {
            return Err(Refusal::Invalid);
        } else if !(is_later && may_store) && self.record.as_ref() != Some(&record) {
            return Err(Refusal::Outdated);
        }
        let fence = self.advance(record.generation + u64::from(record.host().is_none()));
        self.record = Some(record);
        Ok(fence)
    }

    pub(crate) fn commit(&mut self) -> Result<(), Refusal> {
        self.record()?;
        self.opened_by = None;
        Ok(())
    }

    pub(crate) fn lock(&mut self, session: SessionId) -> Result<&Record, Refusal> {
        if [self.opened_by, self.locked_by].into_iter().flatten().any(|other| other != session) {
            return Err(Refusal::Busy);
        }
        self.locked_by = Some(session);
        self.record()
    }

    /// Lets the writer of `generation` connect. This donor may have been away when it attached.
    pub(crate) fn admit(&mut self, generation: u64) -> Result<Fence, Refusal> {
        if generation < self.generation {
            Err(Refusal::Outdated)
        } else {
            Ok(self.advance(generation))
        }
    }

    pub(crate) fn save_checksums(&mut self, slab: u32, table: Vec<u8>) -> Result<(), Refusal> {
        let place = self.slabs.get_mut(&slab).ok_or(Refusal::Invalid)?;
        if table.len() as u64 > place.bytes / PAGE_BYTES as u64 * 4 + TABLE_SLACK_BYTES {
            return Err(Refusal::Invalid);
        }
        place.checksums = table;
        Ok(())
    }

    pub(crate) fn checksums(&self, slab: u32) -> Result<&[u8], Refusal> {
        Ok(&self.slabs.get(&slab).ok_or(Refusal::Invalid)?.checksums)
    }

    /// Frees the session's lock, and returns whether the volume ends with it.
    pub(super) fn ends_with(&mut self, session: SessionId) -> bool {
        self.locked_by.take_if(|holder| *holder == session);
        self.opened_by == Some(session)
    }

    /// Fences the volume, and returns its memory.
    pub(crate) fn into_slabs(self) -> Vec<S> {
        drop(self.gate);
        self.slabs.into_values().filter_map(|place| place.memory).collect()
    }

    fn advance(&mut self, generation: u64) -> Fence {
        if generation <= self.generation {
            return Fence::Needless;
        }
        self.generation = generation;
        Fence::Needed
    }
}
