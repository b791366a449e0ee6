//! Finds a volume by its name, and keeps other commands off it while it is attached or deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use swapmeet_protocol::limits::{DEAD_HOST_SILENCE, DEAD_SILENCE};
use swapmeet_protocol::{
    DonorError, Host, Identity, Incarnation, Kind, Name, Record, Refusal, Request, Serial, Session,
    VolumeId, VolumeState,
};
use tokio::time::{Instant, sleep};

use super::access::Access;
use super::{Pool, donor_error};
use crate::error::VolumeError;

const WATCH_INTERVAL: Duration = Duration::from_millis(200);
/// How far a donor's count of a silence may lag behind this host's clock.
const SLACK: Duration = Duration::from_secs(2);

/// A volume that no other command can lock for as long as this lasts.
pub struct Locked {
    pub(super) pool: Pool,
    /// The newest that any donor in reach has.
    pub(super) record: Record,
    /// Of the donors that have given the lock.
    pub(super) states: BTreeMap<Incarnation, VolumeState>,
    /// Those that have said that they hold nothing of it.
    empty: BTreeSet<Incarnation>,
}

/// What has become of one of a volume's donors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    /// It holds the volume, and has given the lock.
    Here,
    /// It does not answer.
    Away,
    /// It surely holds nothing of the volume any more.
    Gone,
}

impl Pool {
    /// Whether the writer of `generation` is known to have lost `volume`, or else its `name`.
    pub fn has_superseded(&self, name: &Name, volume: VolumeId, generation: Serial) -> bool {
        let namesakes = || self.listings().filter(|it| it.kind == Kind::Named && it.name == *name);
        self.deleted.contains(&volume)
            || namesakes().next().is_some() && namesakes().all(|it| it.volume != volume)
            || self.listings().any(|it| it.volume == volume && it.sequence.claim > generation.claim)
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
        let record = self.fetch(volume).await.ok_or(VolumeError::NotFound(name.clone()))?;
        let (states, empty) = Default::default();
        let mut locked = Locked { pool: self, record, states, empty };
        locked.catch_up().await?;
        Ok(locked)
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
    /// The newest record so far.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// The access to the pool through which the volume was locked.
    pub fn access(&self) -> Access {
        self.pool.access.clone()
    }

    /// For each of the record's donors, its session if it is here.
    pub fn sessions(&mut self) -> Vec<Option<&mut Session>> {
        let mut sessions = Vec::from_iter(self.record.donors.iter().map(|_| None));
        for donor in &mut self.pool.present {
            if self.states.contains_key(&donor.identity().incarnation)
                && let Some(place) = self.record.donors.iter().position(|it| it == donor.identity())
            {
                sessions[place] = Some(&mut donor.session);
            }
        }
        sessions
    }

    pub(super) fn presence(&self, donor: &Identity) -> Presence {
        if self.pool.is_gone(donor) || self.empty.contains(&donor.incarnation) {
            Presence::Gone
        } else if self.states.contains_key(&donor.incarnation) {
            Presence::Here
        } else {
            Presence::Away
        }
    }

    /// Hears every donor anew, until no record names one that has not been tried.
    pub(super) async fn catch_up(&mut self) -> Result<(), VolumeError> {
        let mut tried = BTreeSet::new();
        loop {
            let Self { pool, record, .. } = self;
            if record.donors.iter().any(|it| pool.place_of(it).is_none() && !pool.is_gone(it)) {
                record.donors.iter().for_each(|donor| pool.call(donor.address));
                pool.find_all().await?;
            }
            let sequence = record.sequence;
            for place in 0..self.pool.present.len() {
                let donor = &self.pool.present[place];
                if (self.record.donors.contains(donor.identity())
                    || donor.holds(self.record.volume))
                    && !self.pool.is_gone(donor.identity())
                    && tried.insert(donor.identity().incarnation)
                {
                    let (donor, volume) = (&mut self.pool.present[place], self.record.volume);
                    let answer = donor.session.ask_retrying_busy(Request::Lock(volume)).await;
                    self.take_answer(place, answer)?;
                }
            }
            if self.states.is_empty() || self.pool.deleted.contains(&self.record.volume) {
                return Err(VolumeError::NotFound(self.record.name.clone()));
            } else if self.record.sequence == sequence {
                return Ok(());
            }
        }
    }

    /// Takes in what the donor at `place` in the pool says of the volume.
    pub(super) fn take_answer(
        &mut self,
        place: usize,
        answer: Result<VolumeState, DonorError>,
    ) -> Result<(), VolumeError> {
        let (donor, name) = (self.pool.present[place].identity().incarnation, &self.record.name);
        self.states.remove(&donor);
        match answer {
            Ok(account) => {
                if account.record.sequence > self.record.sequence {
                    self.record = account.record.clone();
                }
                self.empty.remove(&donor);
                self.states.insert(donor, account);
            }
            Err(DonorError::Refused(Refusal::NoSuchVolume)) => drop(self.empty.insert(donor)),
            Err(DonorError::Refused(Refusal::Deleted)) => {
                return Err(VolumeError::NotFound(name.clone()));
            }
            Err(DonorError::Refused(Refusal::Busy)) => return Err(VolumeError::Busy(name.clone())),
            Err(error @ DonorError::Refused(_)) => {
                return Err(donor_error(&self.pool.present[place].session)(error));
            }
            // Its session is of no further use, so it stays away.
            Err(_) => {}
        }
        Ok(())
    }

    /// Whether it is detached, or its writer proves dead within a few seconds.
    ///
    /// A frozen writer is silent too, but its kernel keeps its channels open. Those of an earlier
    /// boot of `this` host only seem so.
    pub(super) async fn is_unserved(&mut self, this: Option<&Host>) -> Result<bool, VolumeError> {
        let (start, mut longest_silence) = (Instant::now(), Duration::ZERO);
        while let Some(writer) = &self.record.host {
            let silence = self.states.values().map(|it| it.silence).min().unwrap_or_default();
            let is_connected = self.states.values().any(|it| it.is_connected)
                && !this.is_some_and(|this| this.succeeds(writer));
            if silence >= DEAD_SILENCE && !is_connected {
                break;
            } else if silence < longest_silence
                || silence + SLACK < start.elapsed()
                || silence > DEAD_HOST_SILENCE + SLACK
            {
                return Ok(false);
            } else if longest_silence < SLACK && silence >= SLACK {
                log::info!("waiting to see whether {} is dead", writer.name);
            }
            longest_silence = silence;
            sleep(WATCH_INTERVAL).await;
            self.catch_up().await?;
        }
        Ok(true)
    }
}
