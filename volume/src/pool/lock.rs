//! Finds a volume by its name, and keeps other commands off it while it is attached or deleted.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use futures_util::future::join_all;
use swapmeet_protocol::{
    Custody, DonorError, Kind, Listing, Name, Record, Refusal, Request, Session, VolumeId,
};

use super::{Access, Pool, Present, blame};
use crate::VolumeError;

/// A volume that no other command can lock for as long as this lasts.
pub struct Locked {
    pub(crate) access: Access,
    /// The newest that any donor in reach has.
    pub(crate) record: Record,
    /// In the record's order.
    pub(crate) donors: Vec<Standing>,
}

/// What has become of one of a volume's donors.
pub(crate) enum Standing {
    /// It holds the volume, and has given the lock.
    Here(Box<Session>),
    /// It does not answer.
    Away,
    /// It surely holds nothing of the volume any more.
    Gone,
}

impl Standing {
    pub(crate) fn session(&mut self) -> Option<&mut Session> {
        match self {
            Self::Here(session) => Some(session),
            Self::Away | Self::Gone => None,
        }
    }
}

impl Pool {
    /// Whether `name` now belongs to another named volume than `volume`.
    pub fn has_replaced(&self, name: &Name, volume: VolumeId) -> bool {
        self.id_of(name).is_ok_and(|found| found != volume)
    }

    /// Sees only those volumes called `name` that `donor` has a part of.
    pub async fn narrow(&mut self, name: &Name, donor: &Name) -> Result<(), VolumeError> {
        self.find_all().await?;
        let named = self.present.iter().filter(|it| it.identity().name == *donor);
        let wanted: Vec<_> = named.flat_map(|it| &it.volumes).map(|it| it.volume).collect();
        for donor in &mut self.present {
            donor.volumes.retain(|it| it.name != *name || wanted.contains(&it.volume));
        }
        Ok(())
    }

    /// Locks the volume called `name` on all its donors that answer.
    pub async fn lock(mut self, name: &Name) -> Result<Locked, VolumeError> {
        if self.id_of(name).is_err() {
            self.find_all().await?;
        }
        let volume = self.id_of(name)?;
        let mut record = self.fetch(volume).await.ok_or(VolumeError::NotFound(name.clone()))?;
        // Each record may name donors that have a later one.
        while record.donors.iter().any(|it| self.place_of(it).is_none() && !self.is_gone(it)) {
            record.donors.iter().for_each(|donor| self.call(donor.address));
            self.find_all().await?;
            match self.fetch(volume).await {
                Some(later) if later.sequence > record.sequence => record = later,
                _ => break,
            }
        }
        self.tidy(&record).await;
        let gone_or_away = |it| if self.is_gone(it) { Standing::Gone } else { Standing::Away };
        let mut donors: Vec<_> = record.donors.iter().map(gone_or_away).collect();
        for mut donor in self.present {
            let Some(place) = record.donors.iter().position(|it| it == donor.identity()) else {
                continue;
            };
            if matches!(donors[place], Standing::Gone) {
                continue;
            }
            donors[place] = match donor.session.ask_in_turn::<Record>(Request::Lock(volume)).await {
                Ok(theirs)
                    if theirs.sequence > record.sequence && theirs.donors != record.donors =>
                {
                    return Err(VolumeError::Busy(name.clone()));
                }
                Ok(theirs) => {
                    record = std::cmp::max_by_key(record, theirs, |it| it.sequence);
                    Standing::Here(Box::new(donor.session))
                }
                Err(DonorError::Refused(Refusal::NoSuchVolume)) => Standing::Gone,
                Err(DonorError::Refused(Refusal::Busy)) => {
                    return Err(VolumeError::Busy(name.clone()));
                }
                Err(_) => Standing::Away,
            };
        }
        if donors.iter().all(|donor| matches!(donor, Standing::Gone)) {
            return Err(VolumeError::NotFound(name.clone()));
        }
        Ok(Locked { access: self.access, record, donors })
    }

    /// The newest record of every volume.
    pub(super) async fn records(&mut self) -> Vec<Record> {
        let mut records = Vec::new();
        for volume in BTreeSet::from_iter(self.listings().map(|listing| listing.volume)) {
            records.extend(self.fetch(volume).await);
        }
        records
    }

    /// Frees what donors still hold of volumes that went on without them while they were away.
    pub async fn tidy_all(&mut self) {
        for record in self.records().await {
            self.tidy(&record).await;
        }
    }

    async fn tidy(&mut self, record: &Record) {
        let is_left_over = |donor: &&mut Present| {
            !record.donors.contains(donor.identity())
                && donor.volumes.iter().any(|it| it.volume == record.volume)
        };
        let left_over = self.present.iter_mut().filter(is_left_over);
        join_all(left_over.map(|donor| donor.session.tell(Request::Store(record.clone())))).await;
    }

    /// The newest record of `volume` that a donor will give.
    pub(super) async fn fetch(&mut self, volume: VolumeId) -> Option<Record> {
        let mut holders: Vec<_> = (self.present.iter_mut())
            .filter_map(|it| Some((it.volumes.iter().find(|it| it.volume == volume)?.sequence, it)))
            .collect();
        holders.sort_by_key(|&(sequence, _)| Reverse(sequence));
        for (_, donor) in holders {
            if let Ok(record) = donor.session.ask(Request::Fetch(volume)).await {
                return Some(record);
            }
        }
        None
    }

    pub(super) fn listings(&self) -> impl Iterator<Item = &Listing> {
        self.present.iter().flat_map(|donor| &donor.volumes)
    }

    fn id_of(&self, name: &Name) -> Result<VolumeId, VolumeError> {
        let called = |kind| self.listings().filter(move |it| it.name == *name && it.kind == kind);
        // Swap is not found by its name except to be deleted, so it cannot make a name ambiguous.
        let kind = if called(Kind::Named).next().is_some() { Kind::Named } else { Kind::Swap };
        match (called(kind).next(), self.absences()) {
            (Some(first), _) if called(kind).all(|it| it.volume == first.volume) => {
                Ok(first.volume)
            }
            (Some(_), _) => Err(VolumeError::Ambiguous(name.clone())),
            (None, None) => Err(VolumeError::NotFound(name.clone())),
            (None, Some(absences)) => Err(VolumeError::NotInReach(name.clone(), absences)),
        }
    }
}

impl Locked {
    /// Frees the volume. With `force`, it does so under its writer and without absent donors.
    pub async fn delete(mut self, force: bool) -> Result<(), VolumeError> {
        let everybody: Vec<_> = (0..).take(self.donors.len()).collect();
        if !force {
            self.witnesses()?;
            self.require(&everybody)?;
        } else if let Some(away) = self.away(&everybody) {
            log::warn!("delete it again when these donors are back: {away}");
        }
        let request = Request::Release(self.record.volume);
        let release = async |it: &mut Session| it.tell(request.clone()).await.map_err(blame(it));
        join_all(self.sessions().map(|(_, session)| release(session))).await.into_iter().collect()
    }

    /// The donors that may have the record, unless it says that the volume is attached.
    pub(crate) fn witnesses(&self) -> Result<Vec<u16>, VolumeError> {
        match self.record.custody.clone() {
            Custody::Detached { witnesses } => Ok(witnesses),
            Custody::Attached { host, .. } => {
                Err(VolumeError::Attached { name: self.record.name.clone(), host: host.name })
            }
        }
    }

    /// Fails unless each of `donors` is here or gone.
    pub(crate) fn require(&self, donors: &[u16]) -> Result<(), VolumeError> {
        let needs = |away| VolumeError::NeedsDonors(self.record.name.clone(), away);
        self.away(donors).map(needs).map_or(Ok(()), Err)
    }

    /// The donors that are here, with their places in the record.
    pub(crate) fn sessions(&mut self) -> impl Iterator<Item = (u16, &mut Session)> {
        (0..).zip(&mut self.donors).filter_map(|(place, donor)| Some((place, donor.session()?)))
    }

    fn away(&self, donors: &[u16]) -> Option<String> {
        let away: Vec<_> = (donors.iter().map(|&donor| usize::from(donor)))
            .filter(|&donor| matches!(self.donors[donor], Standing::Away))
            .map(|donor| self.record.donors[donor].to_string())
            .collect();
        (!away.is_empty()).then(|| away.join(", "))
    }
}
