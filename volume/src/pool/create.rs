//! Chooses the donors for a new volume, and has them grant its slabs.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::{join_all, try_join_all};
use swapmeet_protocol::{
    DonorError, DonorInfo, Host, Kind, Name, Price, Record, Refusal, RemoteAddr, Request, Serial,
    Session, SlabCopy, Usage, Version, VolumeId,
};

use super::access::Access;
use super::claim::ChecksumTableId;
use super::shares::report;
use super::spec::{FirstSlabs, NewVolume, Spec};
use super::{ConnectedDonor, Pool, donor_error};
use crate::error::VolumeError;

/// The slabs that donors have granted to a new volume. Until [`Self::commit`], dropping this closes
/// the sessions, and the donors then free the slabs.
pub struct Grants {
    access: Access,
    record: Record,
    /// One session for each donor, in the order of `record.donors`.
    sessions: Vec<Session>,
}

impl Pool {
    /// Makes the named volume that `spec` describes: reserves its name, gets its slabs from donors,
    /// and has those donors keep it.
    pub async fn create(mut self, spec: &Spec) -> Result<(), VolumeError> {
        // `self` outlives the commit, so the donors that got no slab keep the name reserved.
        self.grant_named(spec).await?.commit().await
    }

    /// Gets the slabs of the named volume that `spec` describes. Its name stays reserved until both
    /// this pool and the grants are dropped.
    pub async fn grant_named(&mut self, spec: &Spec) -> Result<Grants, VolumeError> {
        // Wait for every donor that is thought to be alive, since any of them may have the name.
        self.find_members().await?;
        self.keep_to_shares().await;
        let place = |donors: &[&DonorInfo]| spec.place(Kind::Named, donors);
        if self.choose(Version::FIRST, place).is_err() {
            self.find_all().await?;
        }
        self.reserve(&spec.name).await?;
        self.grant(&spec.new_volume(Kind::Named), Version::FIRST, place).await
    }

    /// Makes a named volume, or succeeds without change if one of that name exists. Otherwise it
    /// fails if any donor does not answer, since that donor might have the volume.
    pub async fn create_if_missing(mut self, spec: &Spec) -> Result<(), VolumeError> {
        let exists =
            |pool: &Self| pool.listings().any(|it| it.kind == Kind::Named && it.name == spec.name);
        if !exists(&self) {
            self.find_all().await?;
        }
        let created = match self.absences() {
            _ if exists(&self) => Err(VolumeError::Exists(spec.name.clone())),
            Some(absences) => Err(VolumeError::MayExist(spec.name.clone(), absences)),
            None => self.create(spec).await,
        };
        match created {
            Ok(()) => log::warn!("no donor had {}, so it has been made anew, empty", spec.name),
            Err(VolumeError::Exists(name)) => {
                log::info!("{name} exists already, and stays as it is. `swapmeet set` changes it")
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Reserves `name` on every donor, for the writer of a volume that has lost all its donors. The
    /// reservation lasts until the returned pool is dropped. Returns `None` unless every donor
    /// answers that no other writer has the name.
    pub(crate) async fn reserve_for_writer(
        access: Access,
        name: Name,
        (volume, generation): (VolumeId, Serial),
    ) -> Option<Self> {
        let mut pool = Self::gather(access, false).await.ok()?;
        pool.find_all().await.ok()?;
        if pool.absences().is_some()
            || pool.has_given_up(&name, volume)
            || pool.has_later_claim(volume, generation)
        {
            return None;
        }
        // Skip the donors that have this writer's own record: that record already holds the name on
        // them.
        let has_own_record = |donor: &ConnectedDonor| {
            donor
                .volumes
                .iter()
                .any(|it| (it.volume, it.sequence.claim) == (volume, generation.claim))
        };
        pool.present.retain(|donor| !has_own_record(donor));
        if !pool.present.is_empty() {
            pool.reserve(&name).await.ok()?;
        }
        Some(pool)
    }

    /// Gets the slabs of a new mirrored volume of a `kind` that ends with its host.
    pub async fn grant_swap(self, spec: &Spec, kind: Kind) -> Result<Grants, VolumeError> {
        let version = if kind == Kind::Scratch { Version(3) } else { Version::FIRST };
        self.grant_placed(&spec.new_volume(kind), version, |donors| spec.place(kind, donors)).await
    }

    /// Gets the slabs of new swap or scratch, after freeing any of this host's earlier boots.
    /// `place` chooses them among the donors that speak `version`.
    pub async fn grant_placed(
        mut self,
        new: &NewVolume,
        version: Version,
        place: impl FnOnce(&[&DonorInfo]) -> Result<FirstSlabs, VolumeError>,
    ) -> Result<Grants, VolumeError> {
        self.find_all().await?;
        let host = self.access.host();
        join_all(self.present.iter_mut().map(|donor| donor.free_swap_of_earlier_boots(&host)))
            .await;
        self.grant(new, version, place).await
    }

    /// Reserves `name` on every donor that answers. Two creators that reach any donor in common
    /// therefore cannot both succeed.
    pub(super) async fn reserve(&mut self, name: &Name) -> Result<(), VolumeError> {
        let reserve = async |donor: &mut ConnectedDonor| {
            donor.session.ask_retrying_busy(Request::Reserve(name.clone())).await.map_err(|error| {
                match error {
                    DonorError::Refused(Refusal::NameTaken) => VolumeError::Exists(name.clone()),
                    DonorError::Refused(Refusal::Busy) => VolumeError::Busy(name.clone()),
                    error => donor_error(&donor.session)(error),
                }
            })
        };
        let (first, rest) = self.present.split_at_mut(1);
        let () = reserve(&mut first[0]).await?;
        try_join_all(rest.iter_mut().map(reserve)).await.map(drop)
    }

    /// Chooses donors, has them grant the slabs, and stores the volume's first record on each.
    async fn grant(
        &mut self,
        new: &NewVolume,
        version: Version,
        place: impl FnOnce(&[&DonorInfo]) -> Result<FirstSlabs, VolumeError>,
    ) -> Result<Grants, VolumeError> {
        self.keep_to_shares().await;
        let (donors, first) = self.choose(version, place).map_err(|it| self.name_shares(it))?;
        let (slabs, shares_zones) = (&first.slabs, first.shares_zones);
        if shares_zones {
            log::warn!("too few zones have room, so losing one zone could lose data");
        }
        if let Some(absences) = self.absences() {
            log::warn!("going on without {absences}");
        }
        let mut taken = (0..).map(|place| donors.contains(&place));
        let chosen = self.present.extract_if(.., |_| taken.next() == Some(true));
        let mut sessions: Vec<_> = chosen.map(|donor| donor.session).collect();
        let mut record = first_record(new, &first, self.access.host(), &sessions);

        let requests = sessions.iter_mut().enumerate().map(async |(donor, session)| {
            let wanted = (0..).zip(slabs).filter(|(_, (_, holders))| holders.contains(&donor));
            let granted = request(session, &record, new, wanted.map(|(slab, it)| (slab, it.0)));
            granted.await.map(Vec::into_iter).map_err(donor_error(session))
        });
        let mut regions = try_join_all(requests).await?;
        let mut locate = |&donor: &usize| {
            let region = regions[donor].next()?;
            Some(SlabCopy { donor: donor.try_into().ok()?, region, is_current: true })
        };
        record.slabs =
            slabs.iter().map(|it| it.1.iter().filter_map(&mut locate).collect()).collect();
        record.slabs.resize(first.slab_count, Vec::new());
        record.vacant = (0..).take(record.slabs.len()).skip(slabs.len()).collect();
        let store = async |session: &mut Session| {
            session.tell(Request::Store(record.clone())).await.map_err(donor_error(session))
        };
        try_join_all(sessions.iter_mut().map(store)).await?;
        Ok(Grants { access: self.access.clone(), record, sessions })
    }

    /// Has `place` choose among the donors that speak `version`. Returns the donors that get any
    /// slab, as indices into `present`, and the slabs, whose donors are indices into that list.
    fn choose(
        &self,
        version: Version,
        place: impl FnOnce(&[&DonorInfo]) -> Result<FirstSlabs, VolumeError>,
    ) -> Result<(Vec<usize>, FirstSlabs), VolumeError> {
        let alive = self.present.iter().enumerate().filter(|(_, it)| !self.is_gone(it.identity()));
        let (usable, old): (Vec<_>, Vec<_>) =
            alive.partition(|(_, it)| it.session.route.version >= version);
        let name_old = |error| {
            let mut names = Vec::from_iter(old.iter().map(|(_, it)| it.identity().name.as_str()));
            names.sort_unstable();
            match error {
                error if old.is_empty() => error,
                _ if usable.is_empty() => {
                    VolumeError::OldDonors(names.join(", "), "no other donor answers".to_owned())
                }
                error => VolumeError::OldDonors(names.join(", "), error.to_string()),
            }
        };
        let mut first = place(&Vec::from_iter(usable.iter().map(|(_, it)| &it.session.donor)))
            .map_err(name_old)?;
        let mut used =
            Vec::from_iter(first.slabs.iter().flat_map(|(_, donors)| donors.iter().copied()));
        used.sort_unstable();
        used.dedup();
        for donor in first.slabs.iter_mut().flat_map(|(_, donors)| donors) {
            *donor = used.partition_point(|it| it < donor);
        }
        Ok((used.iter().map(|&donor| usable[donor].0).collect(), first))
    }
}

impl ConnectedDonor {
    /// Has this donor free the swap volumes that the host `here` left behind when it rebooted.
    async fn free_swap_of_earlier_boots(&mut self, here: &Host) -> Result<(), DonorError> {
        let is_earlier = |it: &Host| here.succeeds(it);
        for swap in self
            .volumes
            .iter()
            .filter(|it| it.kind.ends_with_host() && it.host.as_ref().is_some_and(is_earlier))
        {
            let () = self.session.ask_retrying_busy(Request::Reclaim(swap.volume)).await?;
            log::info!(
                "donor {} has freed {} of an earlier boot",
                self.session.donor.identity.name,
                swap.name
            );
            self.session.donor = self.session.ask(Request::Describe).await?;
        }
        Ok(())
    }
}

impl Grants {
    /// The volume's first record, which each of its donors has.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// The access to the pool through which the slabs were granted.
    pub fn access(&self) -> Access {
        self.access.clone()
    }

    /// The session with each donor, in the record's order.
    pub fn sessions(&mut self) -> Vec<Option<&mut Session>> {
        self.sessions.iter_mut().map(Some).collect()
    }

    /// Makes this process the writer of the new named volume, until it is committed.
    pub fn claim(&mut self) {
        (self.record.sequence, self.record.generation) = (Serial::first(1), Serial::first(1));
    }

    /// Commits a named volume that has been [claimed](Self::claim) and written, as a detached one.
    /// `table` gives each slab's checksums. Until every donor has those, none keeps the volume.
    pub async fn commit_written(
        &mut self,
        stored_bytes: u64,
        table: impl Fn(ChecksumTableId) -> Vec<u8>,
    ) -> Result<(), VolumeError> {
        let (record, Record { volume, generation, .. }) = (&self.record, &self.record);
        let (volume, generation) = (*volume, *generation);
        let usage = Usage { owner: self.access.owner(), stored_bytes: Some(stored_bytes) };
        let save = async |session: &mut Session| {
            let failed = donor_error(session);
            for slab in record.slabs_on(session.donor.identity.incarnation).unwrap_or_default() {
                let table = table(ChecksumTableId { volume, generation, slab });
                let request = Request::SaveChecksums { volume, generation, slab, table };
                session.tell(request).await.map_err(&failed)?;
            }
            session.tell(Request::Store(record.clone())).await.map_err(&failed)?;
            report(session, record, usage.clone()).await.map_err(failed)
        };
        try_join_all(self.sessions.iter_mut().map(save)).await?;
        self.commit().await
    }

    /// Has the donors keep the volume after these sessions close. If any donor fails, all of them
    /// are told to release it.
    pub async fn commit(&mut self) -> Result<(), VolumeError> {
        let volume = self.record.volume;
        let commit = async |it: &mut Session| {
            it.tell(Request::Commit(volume)).await.map_err(donor_error(it))
        };
        let committed: Result<(), _> =
            join_all(self.sessions.iter_mut().map(commit)).await.into_iter().collect();
        if committed.is_err() {
            join_all(self.sessions.iter_mut().map(|it| it.tell(Request::Release(volume)))).await;
        }
        committed
    }
}

/// The first record of a new volume. The caller fills in its slabs.
fn first_record(new: &NewVolume, first: &FirstSlabs, host: Host, sessions: &[Session]) -> Record {
    // A named volume starts with writer generation zero, which no writer ever has. That shows that
    // the volume has never been attached, and so never written.
    let (serial, host, acting_set) = if new.kind == Kind::Named {
        (Serial::default(), None, (0..).take(sessions.len()).collect())
    } else {
        (Serial::first(1), Some(host), Vec::new())
    };
    Record {
        volume: new.volume,
        name: new.name.clone(),
        kind: new.kind,
        size_bytes: first.size_bytes,
        base_bytes: first.base_bytes,
        layout: first.layout.clone(),
        lease: new.lease,
        sequence: serial,
        generation: serial,
        host,
        zone: new.zone.clone(),
        acting_set,
        donors: sessions.iter().map(|session| session.donor.identity.clone()).collect(),
        slabs: Vec::new(),
        vacant: Vec::new(),
    }
}

/// Opens the volume on one donor, and has it grant `slabs`, each a number and a size. Returns their
/// addresses, in order.
async fn request(
    session: &mut Session,
    &Record { volume, sequence, .. }: &Record,
    new: &NewVolume,
    slabs: impl Iterator<Item = (u32, u64)>,
) -> Result<Vec<RemoteAddr>, DonorError> {
    session.tell(Request::Open(volume)).await?;
    let mut regions = Vec::new();
    for (slab, bytes) in slabs {
        regions.push(
            session.ask(Request::Grant { volume, slab, bytes, sequence, bid: Price::FIRM }).await?,
        );
        new.granted_bytes.fetch_add(bytes, Relaxed);
    }
    Ok(regions)
}
