//! Passes a named volume from one writer to the next, by way of its donors.
//!
//! Detaching saves the checksums, and then stores a last record on the donors that took them, its
//! *witnesses*. Attaching replaces that record on every witness that lives before it writes a byte.
//! So whoever finds a volume detached has found its newest record, and is its only writer (G7).

use std::time::Instant;

use futures_util::future::join_all;
use swapmeet_protocol::{Custody, DonorError, Identity, Kind, Record, Refusal, Request, Session};

use super::shared::Shared;
use super::{Serving, Volume};
use crate::map::{DonorIndex, Map, Provenance};
use crate::pool::{Standing, blame};
use crate::steward::{Ending, Steward};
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
            sequence: found.sequence + 1,
            generation: found.generation + 1,
            custody: Custody::claim(swapmeet_host::identity()),
            ..found.clone()
        };
        let attached = Self::claim(&mut locked, &claim, serving.clone()).await;
        if attached.is_err() {
            serving.remove_state();
            // Some of its sessions may have broken, so this starts afresh.
            let Locked { access, .. } = { locked };
            let restored = Record { sequence: found.sequence + 2, ..found };
            let restore = |&donor: &u16| restore(&access, &restored, donor, &claim.custody);
            if !join_all(witnesses.iter().map(restore)).await.iter().any(Result::is_ok) {
                log::warn!("no donor answered, so {} may stay attached", restored.name);
            }
        }
        attached
    }

    async fn claim(
        locked: &mut Locked,
        claim: &Record,
        serving: Serving,
    ) -> Result<(Self, Vec<Queue>), VolumeError> {
        let map = serving.new_map(claim)?;
        load_checksums(&map, locked).await?;
        let store = async |(_, it): (_, &mut Session)| {
            it.tell(Request::Store(claim.clone())).await.map_err(blame(it))
        };
        join_all(locked.sessions().map(store)).await.into_iter().collect::<Result<(), _>>()?;

        let mut steward =
            Steward::new(map.clone(), claim, serving.zone.clone(), serving.queues, Instant::now());
        let gone = locked.donors.iter().enumerate().filter(|(_, it)| matches!(it, Standing::Gone));
        gone.for_each(|(donor, _)| steward.lose(DonorIndex(donor)));
        steward.take_notes();
        let sessions = locked.donors.iter_mut().map(Standing::session).collect();
        let (volume, queues, driver) =
            Self::connect(locked.access.clone(), map, steward, serving, sessions).await?;
        Ok((volume.drive(driver), queues))
    }

    pub(super) async fn hand_back(&self) -> Result<(), VolumeError> {
        let shared = &*self.shared;
        // While any witness lives, new ones could leave it unknown to the next writer.
        let mut witnesses = living_witnesses(shared);
        if witnesses.is_empty() {
            witnesses = save_checksums(shared).await?;
        }
        let last = shared.steward.borrow_mut().detach(&witnesses);
        let tell = async |(donor, identity): (DonorIndex, Identity)| {
            let stored = async {
                shared.access.reopen(&identity).await?.tell(Request::Store(last.clone())).await
            };
            match stored.await.inspect_err(|error| heed(shared, donor, error)) {
                // An earlier try worked, and the next writer has come already.
                Ok(()) | Err(DonorError::Refused(Refusal::Outdated)) => witnesses.contains(&donor),
                Err(_) => false,
            }
        };
        // To a donor that it does not list, the record only says to free the volume.
        let told = donors(shared, |donor, is_listed| witnesses.contains(&donor) || !is_listed);
        if join_all(told.into_iter().map(tell)).await.contains(&true) || witnesses.is_empty() {
            return Ok(());
        }
        Err(needs(shared, |donor| witnesses.contains(&donor)))
    }
}

/// Takes back `claim` on one donor, if that is what it has.
async fn restore(
    access: &Access,
    record: &Record,
    donor: u16,
    claim: &Custody,
) -> Result<(), DonorError> {
    let mut session = access.reopen(&record.donors[usize::from(donor)]).await?;
    let theirs: Record = session.ask_in_turn(Request::Lock(record.volume)).await?;
    if theirs.custody == *claim {
        session.tell(Request::Store(record.clone())).await
    } else {
        Ok(())
    }
}

fn donors(
    shared: &Shared,
    is_wanted: impl Fn(DonorIndex, bool) -> bool,
) -> Vec<(DonorIndex, Identity)> {
    let steward = shared.steward.borrow();
    let wanted = steward.donors().filter(|&(donor, _, is_listed)| is_wanted(donor, is_listed));
    wanted.map(|(donor, identity, _)| (donor, identity.clone())).collect()
}

fn living_witnesses(shared: &Shared) -> Vec<DonorIndex> {
    let Ending::Witnessed(seats) = shared.steward.borrow().ending().clone() else {
        return Vec::new();
    };
    let is_witness = |donor: DonorIndex| seats.iter().any(|&seat| usize::from(seat) == donor.0);
    donors(shared, |donor, is_listed| is_listed && is_witness(donor))
        .into_iter()
        .map(|it| it.0)
        .collect()
}

/// Takes a donor's word for it if `error` says that it has nothing of the volume.
fn heed(shared: &Shared, donor: DonorIndex, error: &DonorError) {
    if matches!(error, DonorError::Refused(Refusal::NoSuchVolume)) {
        shared.steward.borrow_mut().lose(donor);
    }
}

/// Gives each slab's checksums to its donors, and returns those that took all of theirs.
async fn save_checksums(shared: &Shared) -> Result<Vec<DonorIndex>, VolumeError> {
    let save = async |(donor, identity)| {
        let saved = save_on(shared, donor, &identity).await;
        saved.inspect_err(|error| heed(shared, donor, error)).ok().map(|()| donor)
    };
    let saved = join_all(donors(shared, |_, is_listed| is_listed).into_iter().map(save)).await;
    let witnesses: Vec<_> = saved.into_iter().flatten().collect();
    let mut slabs = shared.map.slabs().map(|slab| slab.copies());
    match slabs.find(|it| !it.current.is_empty() && it.on(|it| witnesses.contains(&it)).is_empty())
    {
        Some(unsaved) => Err(needs(shared, |donor| !unsaved.on(|it| it == donor).is_empty())),
        None => Ok(witnesses),
    }
}

async fn save_on(
    shared: &Shared,
    donor: DonorIndex,
    identity: &Identity,
) -> Result<(), DonorError> {
    let (volume, generation) = shared.writer();
    let mut session = shared.access.reopen(identity).await?;
    for (slab, copies) in (0..).zip(shared.map.slabs().map(|slab| slab.copies())) {
        if !copies.on(|holder| holder == donor).is_empty() {
            let table = shared.map.save_checksums(Provenance { volume, generation, slab });
            session.tell(Request::SaveChecksums { volume, generation, slab, table }).await?;
        }
    }
    Ok(())
}

async fn load_checksums(
    map: &Map,
    Locked { record, donors, .. }: &mut Locked,
) -> Result<(), VolumeError> {
    let &mut Record { volume, generation, .. } = record;
    if generation == 0 {
        return Ok(());
    }
    'slabs: for (slab, copies) in (0..).zip(&record.slabs) {
        for copy in copies {
            if let Some(session) = donors[usize::from(copy.donor)].session()
                && let Ok::<Vec<u8>, _>(table) =
                    session.ask(Request::LoadChecksums { volume, slab }).await
                && map.load_checksums(Provenance { volume, generation, slab }, &table)
            {
                continue 'slabs;
            }
        }
        if copies.iter().any(|copy| !matches!(donors[usize::from(copy.donor)], Standing::Gone)) {
            return Err(VolumeError::NoChecksums(record.name.clone(), slab));
        }
        map.lose_checksums(slab as usize);
    }
    Ok(())
}

fn needs(shared: &Shared, is_needed: impl Fn(DonorIndex) -> bool) -> VolumeError {
    let needed = donors(shared, |donor, _| is_needed(donor)).into_iter().map(|it| it.1.to_string());
    VolumeError::NeedsDonors(
        shared.steward.borrow().record().name.clone(),
        Vec::from_iter(needed).join(", "),
    )
}
