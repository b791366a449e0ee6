//! Changes a named volume's size, number of copies or name, whether or not it is attached.
//!
//! 1. *Grant* the new slabs, which is slow, while the borrower goes on. Donors free them again if
//!    the command ends before its claim.
//! 2. *Claim* the volume, without a new generation. The borrower's I/O waits from here on.
//! 3. *Enlist* the new slabs' donors, and make sure of every grant.
//! 4. *Store* the changed record. This one step makes the whole change.
//!
//! Then the borrower resumes (`resume.rs`), or a tender takes a turn, and adds or drops copies. So
//! it does after a command that has ended anywhere in between.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::{join_all, try_join_all};
use swapmeet_allocator::{Offer, place};
use swapmeet_protocol::limits::{DEAD_SILENCE, MAX_SLABS, PAGE_BYTES, VOLUME_BYTES};
use swapmeet_protocol::{
    DonorError, Identity, Incarnation, Kind, Layout, Name, Price, Record, Refusal, RemoteAddr,
    Request, Serial, SlabCopy, Usage, Version,
};

use super::claim::ChecksumTableId;
use super::lock::{Locked, Presence};
use super::quorum::list;
use super::shares::report;
use super::{ConnectedDonor, donor_error};
use crate::error::VolumeError;
use crate::geometry::Geometry;
use crate::options::SPARE_DONORS;

/// What is to change about a named volume.
#[derive(Clone, Debug, Default)]
pub struct Change {
    /// The new size, which may not be less than the old.
    pub size_bytes: Option<u64>,
    /// The new number of copies.
    pub copies: Option<u8>,
    /// The new name.
    pub name: Option<Name>,
}

/// A volume's geometry before and after a change, and where its new slabs go.
struct Plan {
    old: Geometry,
    new: Geometry,
    /// The donors of each slab that is added.
    added: Vec<Vec<Identity>>,
}

/// The address of each slab that has been granted, by its donor and its number.
type Regions = BTreeMap<(Incarnation, usize), RemoteAddr>;

impl Locked {
    /// Makes `change`, and returns false if the volume is like that already. `empty_table` gives
    /// the saved checksums of a slab with no written page. `granted_bytes` counts the new memory.
    pub async fn change(
        &mut self,
        change: &Change,
        empty_table: fn(ChecksumTableId) -> Vec<u8>,
        granted_bytes: &AtomicU64,
    ) -> Result<bool, VolumeError> {
        let [old, new] = self.geometries(change)?;
        let name = change.name.clone().unwrap_or(self.record.name.clone());
        if (old, &self.record.name) == (new, &name) {
            return Ok(false);
        }
        self.pool.find_members().await?;
        self.check_borrower().await?;
        self.check_holders()?;
        if name != self.record.name {
            self.pool.reserve(&name).await?;
        }
        self.act_for_owner().await;
        let plan = self.plan(old, new).map_err(|it| self.pool.name_shares(it))?;
        let sequence = Serial::first(self.next_claim()).next().next();
        self.grant(&plan, sequence, granted_bytes).await?;

        let (here, first) = (self.pool.access.host(), self.record.clone());
        let claim =
            self.fence_all(&here, |it| it.check_is_like(&first).and(it.check_holders())).await?;
        let host = self.record.borrower().cloned().unwrap_or(here.as_tender());
        self.begin_claim(claim, host, self.record.generation).await?;
        self.enlist(&plan).await?;
        let regions = self.grant(&plan, self.record.sequence.next(), &AtomicU64::new(0)).await?;
        self.save_tables(&plan, empty_table).await?;

        let changed = Record { name, ..plan.apply(&self.record, &regions) };
        self.store(&changed, &changed).await?;
        self.record = changed;
        self.catch_up().await.map(|()| true)
    }

    /// The volume's geometry now, and after `change`.
    fn geometries(&self, change: &Change) -> Result<[Geometry; 2], VolumeError> {
        let (record, name) = (&self.record, self.record.name.clone());
        let (Kind::Named, &Layout::Mirrored { slab_bytes, copies }) = (record.kind, &record.layout)
        else {
            return Err(match record.kind {
                Kind::Named => VolumeError::BadRecord(name),
                kind => VolumeError::EndsWithHost(name, kind),
            });
        };
        let old = Geometry::new(record.size_bytes, Some(slab_bytes), copies).ok();
        let old = old.filter(|it| it.slabs() == record.slabs.len());
        let old = old.ok_or(VolumeError::BadRecord(name.clone()))?;
        let size_bytes = change.size_bytes.unwrap_or(old.bytes());
        let size_bytes = size_bytes.checked_next_multiple_of(PAGE_BYTES as u64).unwrap_or(u64::MAX);
        if size_bytes < old.bytes() {
            return Err(VolumeError::Shrinking(name, old.bytes()));
        }
        // One slab number stays free, for lengthening the last slab.
        let most_bytes =
            (u64::from(MAX_SLABS - 1) * slab_bytes).clamp(old.bytes(), *VOLUME_BYTES.end());
        match Geometry::new(size_bytes, Some(slab_bytes), change.copies.unwrap_or(copies)) {
            Ok(new) if size_bytes <= most_bytes => Ok([old, new]),
            _ => Err(VolumeError::TooLarge(name, most_bytes)),
        }
    }

    /// Fails unless the volume has no borrower, or one that is running and will resume.
    async fn check_borrower(&mut self) -> Result<(), VolumeError> {
        let Some(host) = self.record.borrower().map(|host| host.name.clone()) else {
            return Ok(());
        };
        let name = self.record.name.clone();
        if !self.states.values().any(|it| it.is_connected && it.silence < DEAD_SILENCE) {
            Err(VolumeError::SilentBorrower { name, host })
        } else if !self.can_borrower_resume().await {
            Err(VolumeError::OldBorrower { name, host })
        } else {
            Ok(())
        }
    }

    /// Fails unless a claim is safe, and would keep every current copy that may still exist.
    fn check_holders(&self) -> Result<(), VolumeError> {
        let current = self.record.slabs.iter().flatten().filter(|copy| copy.is_current);
        let away = current.filter(|copy| self.presence_of(copy.donor) == Presence::Away);
        let away = list(away.map(|copy| &self.record.donors[usize::from(copy.donor)]));
        match away.is_empty() {
            true => self.check_donors(false),
            false => Err(VolumeError::NeedsDonors(self.record.name.clone(), away)),
        }
    }

    /// Places the new slabs. Fails unless the pool has room for them, and for all further copies of
    /// the old ones.
    fn plan(&self, old: Geometry, new: Geometry) -> Result<Plan, VolumeError> {
        let (donors, copies) = (Vec::from_iter(self.pool.usable()), usize::from(new.copies()));
        let offer = |donor| Offer::of(donor, new.slab_bytes(), &self.record.zone);
        let mut offers = Vec::from_iter(donors.iter().copied().map(offer));
        let no_room = || VolumeError::NoRoomToChange(self.record.name.clone());
        let mut plan = Plan { old, new, added: Vec::new() };
        let place_of = |holder: &Identity| donors.iter().position(|it| it.identity == *holder);
        if donors.len() < copies && new.copies() > old.copies() {
            return Err(VolumeError::TooFewDonors { copies: new.copies(), donors: donors.len() });
        }
        for slab in 0..old.slabs() {
            let mut holders =
                Vec::from_iter(current_holders(&self.record, slab).filter_map(place_of));
            let mut takers = holders.clone();
            takers.retain(|_| plan.lengthened_slab() == Some(slab));
            while new.copies() > old.copies() && (1..copies).contains(&holders.len()) {
                let others = (0..offers.len()).filter(|it| !holders.contains(it));
                let roomiest = others.min_by_key(|&it| Reverse(offers[it].free_slabs));
                holders.extend(roomiest);
                takers.push(roomiest.ok_or_else(no_room)?);
            }
            for taker in takers {
                offers[taker].free_slabs =
                    offers[taker].free_slabs.checked_sub(1).ok_or_else(no_room)?;
            }
        }
        if let added @ 1.. = new.slabs() - old.slabs() {
            let placement = place(&offers, added as u64, copies).map_err(|_| no_room())?;
            let identities =
                |it: &Vec<usize>| it.iter().map(|&it| donors[it].identity.clone()).collect();
            plan.added = placement.slabs.iter().map(identities).collect();
        }
        // The borrower's donor table has a fixed size, which is only known to be at least this.
        let most_donors = self.record.donors.len().max(SPARE_DONORS);
        let all = self.record.donors.iter().chain(plan.added.iter().flatten());
        if self.record.borrower().is_some()
            && BTreeSet::from_iter(all.map(|it| it.incarnation)).len() > most_donors
        {
            return Err(VolumeError::TooManyDonors(self.record.name.clone()));
        }
        Ok(plan)
    }

    /// Has donors grant the slabs of `plan`, and keep them until a record later than `sequence`.
    /// A donor that has granted a slab already only repeats its address.
    async fn grant(
        &mut self,
        plan: &Plan,
        sequence: Serial,
        granted_bytes: &AtomicU64,
    ) -> Result<Regions, VolumeError> {
        let (record, volume) = (&self.record, self.record.volume);
        let usage = Usage { owner: self.pool.access.owner(), stored_bytes: None };
        let grant = async |donor: &mut ConnectedDonor| {
            let (identity, mut regions) = (donor.identity().clone(), Vec::new());
            let slabs = plan.slabs_of(record, &identity);
            if slabs.iter().any(|&(slab, _)| slab == plan.new.slabs())
                && donor.session.route.version < Version(4)
            {
                return Err(DonorError::TooOld { donor: identity.name, needed: Version(4) });
            } else if !slabs.is_empty() {
                match donor.session.tell(Request::Open(volume)).await {
                    // The donor has the volume already, or else refuses the grants too.
                    Err(DonorError::Refused(Refusal::Invalid | Refusal::Stopping)) => {}
                    Ok(()) => report(&mut donor.session, record, usage.clone()).await?,
                    Err(error) => return Err(error),
                }
            }
            for (number, bytes) in slabs {
                let (slab, bid) = (number.try_into().unwrap_or(u32::MAX), Price::FIRM);
                let request = Request::Grant { volume, slab, bytes, sequence, bid };
                regions.push(((identity.incarnation, number), donor.session.ask(request).await?));
                granted_bytes.fetch_add(bytes, Relaxed);
            }
            Ok(regions)
        };
        let grant = async |donor: &mut ConnectedDonor| {
            grant(donor).await.map_err(donor_error(&donor.session))
        };
        // Every request is awaited, since a session whose request is cancelled loses the lock.
        let granted = join_all(self.pool.present.iter_mut().map(grant)).await;
        Ok(granted.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
    }

    /// Adds the donors of the new slabs to the record, and has them keep the volume. They stay out
    /// of the acting set, so that the next claim does not need any that this has not reached.
    async fn enlist(&mut self, plan: &Plan) -> Result<(), VolumeError> {
        self.record.sequence = self.record.sequence.next();
        for donor in plan.added.iter().flatten() {
            if !self.record.donors.contains(donor) {
                self.record.donors.push(donor.clone());
            }
        }
        let record = self.record.clone();
        self.store(&record, &record).await?;
        let enlist = async |it: &mut ConnectedDonor| {
            it.session.tell(Request::Enlist(record.clone())).await.map_err(donor_error(&it.session))
        };
        let is_taker = |it: &&mut ConnectedDonor| {
            plan.added.iter().flatten().any(|taker| taker == it.identity())
        };
        try_join_all(self.pool.present.iter_mut().filter(is_taker).map(enlist)).await.map(drop)
    }

    /// Saves each new slab's checksums on its donors, so that its pages are known to be holes.
    async fn save_tables(
        &mut self,
        plan: &Plan,
        empty_table: fn(ChecksumTableId) -> Vec<u8>,
    ) -> Result<(), VolumeError> {
        let (Record { volume, generation, .. }, fenced) =
            (&self.record, self.record.fenced_generation());
        let (volume, generation) = (*volume, *generation);
        let save = async |it: &mut ConnectedDonor| {
            for (slab, donors) in (0..).skip(plan.old.slabs()).zip(&plan.added) {
                if donors.contains(it.identity()) {
                    let table = empty_table(ChecksumTableId { volume, generation, slab });
                    let request =
                        Request::SaveChecksums { volume, generation: fenced, slab, table };
                    it.session.tell(request).await.map_err(donor_error(&it.session))?;
                }
            }
            Ok(())
        };
        try_join_all(self.pool.present.iter_mut().map(save)).await.map(drop)
    }
}

impl Plan {
    /// The old last slab, if that is short and has to become longer.
    fn lengthened_slab(&self) -> Option<usize> {
        Some(self.old.slabs() - 1).filter(|&it| self.old.bytes_of(it) < self.new.bytes_of(it))
    }

    /// The number and size of each slab that `donor` must grant. The longer form of a short slab is
    /// granted under the first number that the new record does not use: see `Request::Store`.
    fn slabs_of(&self, record: &Record, donor: &Identity) -> Vec<(usize, u64)> {
        let added = (self.old.slabs()..).zip(&self.added).filter(|(_, it)| it.contains(donor));
        let short =
            self.lengthened_slab().filter(|&it| current_holders(record, it).any(|it| it == donor));
        let longer = short.map(|slab| (self.new.slabs(), self.new.bytes_of(slab)));
        added.map(|(slab, _)| (slab, self.new.bytes_of(slab))).chain(longer).collect()
    }

    /// The record after `record`, with the new geometry and the slabs at `regions`.
    fn apply(&self, record: &Record, regions: &Regions) -> Record {
        let copies_of = |slab| {
            let copy = |(donor, identity): (u16, &Identity)| {
                let region = *regions.get(&(identity.incarnation, slab))?;
                Some(SlabCopy { donor, region, is_current: true })
            };
            Vec::from_iter((0..).zip(&record.donors).filter_map(copy))
        };
        let mut slabs = record.slabs.clone();
        if let Some(slab) = self.lengthened_slab() {
            slabs[slab] = copies_of(self.new.slabs());
        }
        slabs.extend((self.old.slabs()..self.new.slabs()).map(copies_of));
        Record {
            sequence: record.sequence.next(),
            size_bytes: self.new.bytes(),
            base_bytes: self.new.bytes(),
            layout: Layout::Mirrored {
                slab_bytes: self.new.slab_bytes(),
                copies: self.new.copies(),
            },
            slabs,
            ..record.clone()
        }
    }
}

fn current_holders(record: &Record, slab: usize) -> impl Iterator<Item = &Identity> {
    let current = record.slabs[slab].iter().filter(|copy| copy.is_current);
    current.map(|copy| &record.donors[usize::from(copy.donor)])
}
