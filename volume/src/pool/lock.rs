//! Finds a volume by its name, and locks it on its donors, so that only one command at a time can
//! attach or delete it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use swapmeet_protocol::limits::{DEAD_HOST_SILENCE, DEAD_SILENCE};
use swapmeet_protocol::{
    DonorError, Host, Identity, Incarnation, Kind, Name, Record, Refusal, Request, Session,
    VolumeId, VolumeState,
};
use tokio::time::{Instant, sleep};

use super::access::Access;
use super::{Pool, donor_error};
use crate::error::VolumeError;

/// How often to ask the donors while waiting to see whether a writer is dead.
const WATCH_INTERVAL: Duration = Duration::from_millis(200);
/// How far a donor's measure of a writer's silence may lag behind this host's clock.
const SLACK: Duration = Duration::from_secs(2);

/// A volume that is locked on all its donors that answer. Dropping this closes the sessions, which
/// releases the locks.
pub struct Locked {
    pub(super) pool: Pool,
    /// The newest record of the volume that any donor has returned.
    pub(super) record: Record,
    /// The latest answer of each donor that has given the lock.
    pub(super) states: BTreeMap<Incarnation, VolumeState>,
    /// The donors that have answered that they hold nothing of the volume.
    empty: BTreeSet<Incarnation>,
}

/// What has become of one of a volume's donors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    /// The donor holds the volume, and has given the lock.
    Here,
    /// The donor does not answer, and may still hold its copies.
    Away,
    /// The donor holds nothing of the volume any more: it says so, or it has restarted, left the
    /// pool or been forgotten.
    Gone,
}

impl Pool {
    /// Hides every volume called `name` of which `donor` holds no part. `delete --on` uses this to
    /// choose among several volumes with one name.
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
        let locked = self.lock_record(record).await?;
        // A donor that has missed a renaming still lists the volume under its old name.
        if locked.record.name == *name {
            Ok(locked)
        } else {
            Err(VolumeError::NotFound(name.clone()))
        }
    }

    /// Locks the volume that has `record`, or a later one, on all its donors that answer.
    pub async fn lock_record(self, record: Record) -> Result<Locked, VolumeError> {
        let (states, empty) = Default::default();
        let mut locked = Locked { pool: self, record, states, empty };
        locked.catch_up().await?;
        Ok(locked)
    }

    fn id_of(&self, name: &Name) -> Result<VolumeId, VolumeError> {
        let all = || self.listings().filter(|it| it.name == *name && it.kind != Kind::Cache);
        // A named volume takes precedence over swap or scratch of the same name. Those are looked
        // up by name only to be deleted, and must not make a named volume's name ambiguous.
        let has_named = all().any(|it| it.kind == Kind::Named);
        let called = || all().filter(|it| it.kind == Kind::Named || !has_named);
        match (called().next(), self.absences()) {
            (Some(first), _) if called().all(|it| it.volume == first.volume) => Ok(first.volume),
            (Some(_), _) => Err(VolumeError::Ambiguous(name.clone())),
            (None, None) => Err(VolumeError::NotFound(name.clone())),
            (None, Some(absences)) => Err(VolumeError::NotInReach(name.clone(), absences)),
        }
    }
}

impl Locked {
    /// The newest record of the volume that has been found so far.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// The access to the pool through which the volume was locked.
    pub fn access(&self) -> Access {
        self.pool.access.clone()
    }

    /// The session with each of the record's donors, in the record's order. `None` for a donor that
    /// has not given the lock.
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

    /// Asks each of the volume's donors for the lock and its current record. A newer record may
    /// name more donors, so this repeats until no newer record turns up.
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

    /// Stores the answer to a lock or fence request from the donor at index `place` of
    /// `Pool::present`, and adopts that donor's record if that is newer.
    pub(super) fn take_answer(
        &mut self,
        place: usize,
        answer: Result<VolumeState, DonorError>,
    ) -> Result<(), VolumeError> {
        let (donor, name) = (self.pool.present[place].identity().incarnation, &self.record.name);
        self.states.remove(&donor);
        match answer {
            Ok(state) => {
                if state.record.sequence > self.record.sequence {
                    self.record = state.record.clone();
                }
                self.empty.remove(&donor);
                self.states.insert(donor, state);
            }
            Err(DonorError::Refused(Refusal::NoSuchVolume)) => drop(self.empty.insert(donor)),
            Err(DonorError::Refused(Refusal::Deleted)) => {
                return Err(VolumeError::NotFound(name.clone()));
            }
            Err(DonorError::Refused(Refusal::Busy)) => return Err(VolumeError::Busy(name.clone())),
            Err(error @ DonorError::Refused(_)) => {
                return Err(donor_error(&self.pool.present[place].session)(error));
            }
            // The session has broken. The donor is not in `states`, and so counts as away.
            Err(_) => {}
        }
        Ok(())
    }

    /// True if no borrower has the volume, or if its writer proves to be dead within a few seconds.
    ///
    /// A writer is dead if every donor has long heard nothing from it, and none has a control
    /// channel open to it. A frozen writer is silent too, but its kernel keeps its channels open.
    /// If the writer ran in an earlier boot of `this` host, its channels only seem open, and are
    /// ignored.
    pub(super) async fn is_unserved(&mut self, this: Option<&Host>) -> Result<bool, VolumeError> {
        let (start, mut longest_silence) = (Instant::now(), Duration::ZERO);
        while let Some(writer) = self.record.borrower() {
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
