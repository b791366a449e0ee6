//! Decides when this donor starts a tender for a named volume that nobody serves.
//!
//! Every donor of such a volume watches it, and starts a tender when the volume's *situation*
//! changes: its writer, its donors, or what this donor wants back. The tender asks the pool what
//! needs doing, which is often nothing. Donors wait for different times, so that usually only the
//! first has work, but it is the volume's lock and claim that keep two tenders apart.
//!
//! ```text
//! (served) ──▶ due ──▶ running ──it has succeeded──▶ due after RECHECK, or at a change
//!               ▲         │ it has failed
//!               └─────────┘ after a back-off
//! ```

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use swapmeet_protocol::limits::{DEAD_SILENCE, TENDING_GRACE};
use swapmeet_protocol::{
    DonorInfo, Duty, Identity, Incarnation, Inspection, Member, Record, Serial, VolumeId,
};

/// How long the first of a volume's donors waits after a change. A volume that has just been
/// created or detached is often attached within that time.
const FIRST_DELAY: Duration = Duration::from_secs(2);
/// How much longer each further donor waits, for up to [`MAX_RANK`] donors.
const DELAY_PER_RANK: Duration = Duration::from_secs(2);
const MAX_RANK: u32 = 4;
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(60);
/// How often a volume is checked although nothing has changed that this donor can see.
const RECHECK: Duration = Duration::from_secs(600);
/// The most tenders that one donor runs at once. Only one of them may scrub.
const MAX_TENDERS: usize = 4;

/// The named volumes that this donor watches, and its tenders.
pub struct Schedule {
    scrub_period: Duration,
    watched: BTreeMap<VolumeId, Watch>,
    running: BTreeMap<VolumeId, Job>,
}

/// What a tender is started for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// Repair or move the volume's copies, if that is needed.
    Check,
    /// Read and check every copy.
    Scrub,
}

struct Watch {
    situation: Situation,
    /// How many of the volume's other donors go before this one.
    rank: u32,
    next_check: Instant,
    /// The pause after the next failure.
    retry: Duration,
    scrubbed_at: Instant,
}

/// What a check depends on, as far as this donor can see. The record's sequence number is left out:
/// a tender that achieves nothing raises that too, and must not start the next one.
#[derive(PartialEq, Eq)]
struct Situation {
    generation: Serial,
    is_detached: bool,
    /// Each of the volume's donors, and whether it is up.
    donors: Vec<(Incarnation, bool)>,
    /// How many of the volume's donors are gone for good.
    forgotten: usize,
    duty: Duty,
    wants_memory: bool,
    /// How many of the pool's donors are up. It is 0 if the volume could not use another.
    members: usize,
}

impl Schedule {
    /// A schedule under which every copy is read at least once in each `scrub_period`.
    pub fn new(scrub_period: Duration) -> Self {
        Self { scrub_period, watched: BTreeMap::new(), running: BTreeMap::new() }
    }

    /// Returns the tenders to start now, given this `donor`'s named `volumes`. Report the end of
    /// each to [`Self::ended`].
    pub fn poll<'a>(
        &mut self,
        volumes: impl Iterator<Item = (&'a Record, Inspection)>,
        donor: &DonorInfo,
        members: &[Member],
        now: Instant,
    ) -> Vec<(VolumeId, Job)> {
        let (mut known, mut started) = (std::mem::take(&mut self.watched), Vec::new());
        for (record, writer) in volumes {
            let (volume, watch) = (record.volume, known.remove(&record.volume));
            if self.running.contains_key(&volume) || !is_unserved(record, &writer) {
                // A tender's turn keeps the watch, and with it the back-off.
                let kept = watch.filter(|_| !writer.is_served() || record.borrower().is_none());
                self.watched.extend(kept.map(|watch| (volume, watch)));
                continue;
            }
            let watch = Watch::update(watch, record, donor, members, now);
            if let Some(job) = self.due_job(&watch, now) {
                self.running.insert(volume, job);
                started.push((volume, job));
            }
            self.watched.insert(volume, watch);
        }
        started
    }

    /// Notes that the tender of `volume` has ended, and whether it did all that was needed.
    pub fn ended(&mut self, volume: VolumeId, has_succeeded: bool, now: Instant) {
        let job = self.running.remove(&volume);
        let Some(watch) = self.watched.get_mut(&volume) else { return };
        match (job, has_succeeded) {
            (Some(Job::Scrub), true) => watch.scrubbed_at = now,
            (Some(Job::Scrub), false) => watch.scrubbed_at += self.scrub_period / 16,
            (_, true) => (watch.next_check, watch.retry) = (now + RECHECK, FIRST_RETRY),
            (_, false) => {
                (watch.next_check, watch.retry) =
                    (now + watch.retry, LAST_RETRY.min(2 * watch.retry));
            }
        }
    }

    /// True while a tender runs that may have claimed its volume.
    pub fn is_busy(&self) -> bool {
        self.running.values().any(|&job| job == Job::Check)
    }

    fn due_job(&self, watch: &Watch, now: Instant) -> Option<Job> {
        // Donors do not know of each other's scrubs. Each later one takes twice the period, so all
        // of them together read twice as much as the first.
        let scrub_period = self.scrub_period.saturating_mul(2u32.saturating_pow(watch.rank));
        let may_scrub = self.running.values().all(|&job| job != Job::Scrub);
        if self.running.len() >= MAX_TENDERS {
            None
        } else if now >= watch.next_check {
            Some(Job::Check)
        } else {
            let since_scrub = now.saturating_duration_since(watch.scrubbed_at);
            (may_scrub && since_scrub >= scrub_period).then_some(Job::Scrub)
        }
    }
}

impl Watch {
    /// The watch on the volume of `record`, with a check due soon if its situation has changed.
    fn update(
        old: Option<Self>,
        record: &Record,
        donor: &DonorInfo,
        members: &[Member],
        now: Instant,
    ) -> Self {
        let is_up = |donor: &Identity| members.iter().any(|it| it.is_up && it.identity == *donor);
        let is_forgotten = |it: &&Identity| donor.forgotten.contains(&it.incarnation);
        let could_use_a_donor = record.acting_set.len() < record.wanted_acting_donors()
            || record.slabs.iter().any(|copies| copies.len() < record.layout.copies().into())
            || !record.donors.iter().all(is_up);
        let situation = Situation {
            generation: record.generation,
            is_detached: record.host.is_none(),
            donors: record.donors.iter().map(|it| (it.incarnation, is_up(it))).collect(),
            forgotten: record.donors.iter().filter(is_forgotten).count(),
            duty: donor.duty,
            wants_memory: donor.excess_bytes > 0 || donor.wish_bytes > 0,
            members: members.iter().filter(|it| could_use_a_donor && it.is_up).count(),
        };
        let (next_check, scrubbed_at) = match old {
            Some(old) if old.situation == situation => return old,
            Some(old) => (Some(old.next_check), old.scrubbed_at),
            None => (None, now),
        };
        let rank = rank(record, &donor.identity, is_up);
        let soon = now + FIRST_DELAY + DELAY_PER_RANK * rank.min(MAX_RANK);
        let next_check = next_check.map_or(soon, |due| due.min(soon));
        Self { situation, rank, next_check, retry: FIRST_RETRY, scrubbed_at }
    }
}

/// True if the volume of `record` is detached, or its `writer` has long been silent. A frozen
/// borrower keeps its control channel open, and is left alone.
fn is_unserved(record: &Record, writer: &Inspection) -> bool {
    match &record.host {
        None => true,
        Some(host) if host.is_tender() => writer.silence >= DEAD_SILENCE,
        Some(_) => writer.silence >= TENDING_GRACE && !writer.is_connected,
    }
}

/// How many of the volume's donors that are up go before `own`. Witnesses go first, since the death
/// of a tender's host then costs no copy. The rest of the order differs from volume to volume.
fn rank(record: &Record, own: &Identity, is_up: impl Fn(&Identity) -> bool) -> u32 {
    let holders = Vec::from_iter(record.holders());
    let order = |donor: &Identity| {
        let mixed = u128::from_le_bytes(donor.incarnation.0) ^ u128::from_le_bytes(record.volume.0);
        (holders.contains(&donor), mixed)
    };
    record.donors.iter().map(|it| u32::from(is_up(it) && order(it) < order(own))).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::tests::{identity, idle_donor, record};

    const SCRUB_PERIOD: Duration = Duration::from_secs(100);

    /// The seconds at which tenders start within 200 s, and their jobs. Each ends at once with the
    /// outcome `has_succeeded`. The volume's writer falls silent at the start.
    fn starts(record: &Record, is_connected: bool, has_succeeded: bool) -> Vec<(u64, Job)> {
        let (mut schedule, start) = (Schedule::new(SCRUB_PERIOD), Instant::now());
        let members = [Member { identity: identity(), epoch: 0, is_up: true }];
        let second = |second| {
            let (silence, &Record { volume, sequence, .. }) = (Duration::from_secs(second), record);
            let volumes = [(record, Inspection { volume, sequence, silence, is_connected })];
            let (_, job) = schedule
                .poll(volumes.into_iter(), &idle_donor(), &members, start + silence)
                .pop()?;
            schedule.ended(volume, has_succeeded, start + silence);
            Some((second, job))
        };
        (0..200).filter_map(second).collect()
    }

    #[test]
    fn a_detached_volume_is_checked_once_and_then_only_scrubbed() {
        let detached = Record { host: None, ..record(0, 0, 1) };
        assert_eq!(starts(&detached, false, true), [(2, Job::Check), (100, Job::Scrub)]);
    }

    #[test]
    fn a_check_that_fails_is_repeated_less_and_less_often() {
        let detached = Record { host: None, ..record(0, 0, 1) };
        let checks = starts(&detached, false, false).into_iter().filter(|it| it.1 == Job::Check);
        assert_eq!(Vec::from_iter(checks.map(|it| it.0)), [2, 4, 8, 16, 32, 64, 124, 184]);
    }

    #[test]
    fn a_dead_borrower_has_its_grace_and_a_frozen_one_keeps_its_volume() {
        assert_eq!(starts(&record(0, 0, 1), false, true)[0], (17, Job::Check));
        assert_eq!(starts(&record(0, 0, 1), true, true), []);
    }
}
