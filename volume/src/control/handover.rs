//! Passes a named volume from one writer to the next, by way of its donors.
//!
//! Detaching saves the checksums, and then stores one last record on the donors that took them, its
//! *witnesses*. Attaching replaces that record on every witness that lives before it writes a byte.
//! So whoever finds a volume detached has found its newest record, and is its only writer (G7).

use futures_util::future::join_all;
use swapmeet_protocol::{Custody, DonorError, Kind, Record, Refusal, Request, Session};

use super::shared::Shared;
use super::{Serving, Volume};
use crate::map::{CopySet, DonorIndex, Provenance};
use crate::pool::{Standing, blame};
use crate::{Access, Locked, Queue, VolumeError};

impl Volume {
    /// Becomes the writer of a detached volume. If this fails, the volume is left as it was.
    pub async fn attach(
        mut locked: Locked,
        serving: Serving,
    ) -> Result<(Self, Vec<Queue>), VolumeError> {
        if locked.record.kind == Kind::Swap {
            return Err(VolumeError::IsSwap(locked.record.name));
        }
        let witnesses = locked.witnesses()?;
        locked.require(&witnesses)?;
        let found = locked.record.clone();
        let claim = Record {
            generation: found.generation + 1,
            custody: Custody::claim(swapmeet_host::name()),
            ..found.clone()
        };
        let shared = Shared::new(locked.access.clone(), claim, serving)?;
        let gone = locked.donors.iter().enumerate().filter(|(_, it)| matches!(it, Standing::Gone));
        gone.for_each(|(donor, _)| shared.lose(DonorIndex(donor)));
        load_checksums(&shared, &mut locked).await?;

        let claim = shared.record.borrow().custody.clone();
        let attached = Self::claim(shared, &mut locked).await;
        if attached.is_err() {
            // Some of its sessions may have broken, so this starts afresh.
            let Locked { access, .. } = { locked };
            let restored = Record { sequence: found.sequence + 2, ..found };
            let restore = |&donor: &u16| restore(&access, &restored, donor, &claim);
            if !join_all(witnesses.iter().map(restore)).await.iter().any(Result::is_ok) {
                log::warn!("no donor answered, so {} may stay attached", restored.name);
            }
        }
        attached
    }

    async fn claim(shared: Shared, locked: &mut Locked) -> Result<(Self, Vec<Queue>), VolumeError> {
        let store = Request::Store(shared.next_record());
        let store =
            async |(_, it): (_, &mut Session)| it.tell(store.clone()).await.map_err(blame(it));
        join_all(locked.sessions().map(store)).await.into_iter().collect::<Result<(), _>>()?;
        Self::connect(shared, locked.donors.iter_mut().map(Standing::session).collect()).await
    }

    pub(super) async fn hand_back(&mut self) -> Result<(), VolumeError> {
        let shared = &*self.shared;
        // A second last record could leave a witness of the first unknown to the next writer.
        let last =
            self.last_record.take().filter(|last| !living_witnesses(shared, last).is_empty());
        let last = match last {
            Some(last) => last,
            None => {
                let witnesses = save_checksums(shared).await?;
                Record { custody: Custody::Detached { witnesses }, ..shared.next_record() }
            }
        };
        let last = self.last_record.insert(last);
        let store = async |donor| {
            let stored =
                async { shared.reopen(donor).await?.tell(Request::Store(last.clone())).await };
            match stored.await.inspect_err(|error| shared.heed(donor, error)) {
                // An earlier try worked, and the next writer has come already.
                Err(DonorError::Refused(Refusal::Outdated)) => Ok(()),
                stored => stored,
            }
        };
        let witnesses = living_witnesses(shared, last);
        let stored = join_all(witnesses.iter().copied().map(store)).await;
        if witnesses.is_empty() || stored.iter().any(Result::is_ok) {
            return Ok(());
        }
        Err(needs(shared, witnesses))
    }
}

/// Takes back `claim` on one donor, if that is what it has.
async fn restore(
    access: &Access,
    record: &Record,
    donor: u16,
    claim: &Custody,
) -> Result<(), DonorError> {
    let mut session = access.open(record.donors[usize::from(donor)].address).await?;
    let theirs: Record = session.ask_in_turn(Request::Lock(record.volume)).await?;
    if theirs.custody == *claim {
        session.tell(Request::Store(record.clone())).await
    } else {
        Ok(())
    }
}

fn living_witnesses(shared: &Shared, record: &Record) -> Vec<DonorIndex> {
    let Custody::Detached { witnesses } = &record.custody else { return Vec::new() };
    let witnesses = witnesses.iter().map(|&donor| DonorIndex(donor.into()));
    witnesses.filter(|&donor| !shared.donor(donor).is_gone()).collect()
}

/// Gives each slab's checksums to its donors, and returns those that took all of theirs.
async fn save_checksums(shared: &Shared) -> Result<Vec<u16>, VolumeError> {
    let save = async |donor| save_on(shared, donor).await.ok().map(|()| donor);
    let saved = join_all(shared.living_donors().map(save)).await;
    let witnesses: Vec<_> = saved.into_iter().flatten().collect();
    let unsaved = shared.map.slabs.iter().find(|slab| {
        !slab.current().is_empty() && slab.copies_on(|it| witnesses.contains(&it)).is_empty()
    });
    match unsaved {
        Some(slab) => Err(needs(shared, slab.locations(slab.current()).map(|copy| copy.donor))),
        None => Ok(witnesses.iter().filter_map(|donor| donor.0.try_into().ok()).collect()),
    }
}

async fn save_on(shared: &Shared, donor: DonorIndex) -> Result<(), DonorError> {
    let (volume, generation) = (shared.id, shared.record.borrow().generation);
    let mut session = shared.reopen(donor).await?;
    for (slab, copies) in (0..).zip(&shared.map.slabs) {
        if !copies.copies_on(|holder| holder == donor).is_empty() {
            let table = shared.map.save_checksums(Provenance { volume, generation, slab });
            let saved =
                session.tell(Request::SaveChecksums { volume, generation, slab, table }).await;
            saved.inspect_err(|error| shared.heed(donor, error))?;
        }
    }
    Ok(())
}

async fn load_checksums(shared: &Shared, locked: &mut Locked) -> Result<(), VolumeError> {
    let Record { volume, generation, .. } = locked.record;
    if generation == 0 {
        return Ok(());
    }
    'slabs: for (slab, copies) in (0..).zip(&shared.map.slabs) {
        for copy in copies.locations(CopySet::ALL) {
            if let Some(session) = locked.donors[copy.donor.0].session()
                && let Ok::<Vec<u8>, _>(table) =
                    session.ask(Request::LoadChecksums { volume, slab }).await
                && shared.map.load_checksums(Provenance { volume, generation, slab }, &table)
            {
                continue 'slabs;
            }
        }
        if !copies.current().is_empty() {
            return Err(VolumeError::NoChecksums(locked.record.name.clone(), slab));
        }
        shared.map.lose_checksums(slab as usize);
    }
    Ok(())
}

fn needs(shared: &Shared, donors: impl IntoIterator<Item = DonorIndex>) -> VolumeError {
    let donors = donors.into_iter().map(|donor| shared.donor(donor).identity.to_string());
    VolumeError::NeedsDonors(shared.record.borrow().name.clone(), Vec::from_iter(donors).join(", "))
}
