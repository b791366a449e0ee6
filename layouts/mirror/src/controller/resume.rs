//! Takes a named volume back after a tender or `swapmeet set` has claimed it, while its front end
//! goes on (`volume/src/pool/resume.rs`).
//!
//! ```text
//! serving ──a donor tells of a later claim──▶ displaced ──another borrower has it──▶ superseded
//!    ▲                                            │ the pool has given it back
//!    └────a new map, state file and controller────┘
//! ```
//!
//! While the volume is displaced, its I/O waits. Resuming is then much like the start of a new
//! worker: the copies are those of the newest record, every queue connects again under a new
//! generation, and each unfinished request starts again. Only the checksums are kept.
//!
//! A donor that a tender has moved the volume off says only that it holds nothing. So before such a
//! loss may make I/O fail, the pool is asked whether there has been a later claim.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_protocol::Record;
use swapmeet_queue::DonorIndex;
use swapmeet_volume::{DonorEntry, Flag, ServeOptions, SlabMap, StateFile, Task, VolumeError};
use tokio::sync::watch;

use super::MirrorController;
use crate::layout::geometry_of;
use crate::map::Map;

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// What the borrower of a named volume needs in order to resume.
pub(super) struct Resumer {
    options: ServeOptions,
    /// Announces each resumption.
    changes: watch::Sender<()>,
    /// The maps that have been replaced, until the last engine has left them.
    retired: Vec<Arc<Map>>,
    /// The donors that have lost the volume, and are kept until the pool has been asked.
    doubted: BTreeSet<DonorIndex>,
    /// Those of `doubted` that were so when the pool was last asked.
    asked_about: BTreeSet<DonorIndex>,
    /// The map's epoch at which I/O was paused, if the volume is displaced.
    paused_in: Option<u64>,
    /// When to ask the pool next. `None` while a question is under way.
    ask_at: Option<Instant>,
    /// The record that the pool has given back.
    record: Option<Record>,
    last_error: String,
    /// False if an earlier worker died while it was resuming. It may have left a claim on just a
    /// few donors, so this worker must reach all that a stranger would need.
    knows_its_claims: bool,
}

impl Resumer {
    fn new(options: ServeOptions, changes: watch::Sender<()>, now: Instant) -> Self {
        let (retired, doubted, asked_about, paused_in, record, last_error) = Default::default();
        let ask_at = Some(now);
        Self {
            options,
            changes,
            retired,
            doubted,
            asked_about,
            paused_in,
            ask_at,
            record,
            last_error,
            knows_its_claims: true,
        }
    }

    fn failed(&mut self, error: &VolumeError, now: Instant) {
        if std::mem::replace(&mut self.last_error, error.to_string()) != self.last_error {
            log::warn!("cannot take the volume back yet: {error}");
        }
        self.ask_at = Some(now + RETRY_INTERVAL);
    }
}

impl MirrorController {
    /// Lets this controller of a named volume resume, with a state file as `options` describe.
    pub(crate) fn allow_resuming(&mut self, options: ServeOptions, now: Instant) {
        let knows_its_claims = !self.map.file.has(Flag::Displaced);
        self.resumer = Some(Resumer {
            knows_its_claims,
            ..Resumer::new(options, watch::Sender::new(()), now)
        });
        if !knows_its_claims && self.can_resume() {
            self.displace();
        }
    }

    /// A receiver that sees a change each time that the volume has resumed. `None` if it never
    /// does.
    pub(crate) fn changes(&self) -> Option<watch::Receiver<()>> {
        self.resumer.as_ref().map(|it| it.changes.subscribe())
    }

    pub(super) fn is_displaced(&self) -> bool {
        self.resumer.as_ref().is_some_and(|it| it.paused_in.is_some())
    }

    pub(super) fn can_resume(&self) -> bool {
        self.resumer.is_some() && !self.detach.has_begun() && !self.map.flags.is_abandoned()
    }

    /// Pauses the volume's I/O and disconnects from its donors, because of a later claim.
    pub(super) fn displace(&mut self) {
        let Some(resumer) = &mut self.resumer else { return };
        if resumer.paused_in.is_none() {
            self.map.file.set(Flag::Displaced);
            self.map.flags.pause();
            resumer.paused_in = Some(self.map.next_epoch());
            self.records.displace();
            self.tasks.extend(self.donors.disconnect_all());
            self.tasks.push(Task::Wake);
        }
    }

    /// True if the loss of `donor` must wait until the pool has been asked, because it would leave
    /// a slab without a copy, or the volume without an acting donor.
    pub(super) fn doubts_loss(&mut self, donor: DonorIndex) -> bool {
        let is_last_copy = self.map.slabs().map(|slab| slab.copies()).any(|copies| {
            !copies.current.is_empty() && (copies.current - copies.on(|it| it == donor)).is_empty()
        });
        let is_fatal =
            is_last_copy || self.donors.select(|it, _| self.records.is_in_overlap(it)) == [donor];
        let is_doubtful = is_fatal && self.can_resume();
        self.resumer.iter_mut().filter(|_| is_doubtful).for_each(|it| _ = it.doubted.insert(donor));
        is_doubtful
    }

    pub(super) fn is_doubted(&self, donor: DonorIndex) -> bool {
        self.resumer.as_ref().is_some_and(|it| it.doubted.contains(&donor))
    }

    /// Asks the pool what is due, and resumes once the pool has given the volume back and the
    /// queues have let go of the old map.
    pub(super) fn continue_resuming(&mut self, now: Instant) {
        let can_resume = self.can_resume();
        let Some(resumer) = &mut self.resumer else { return };
        resumer.retired.retain(|map| Arc::strong_count(map) > 1);
        resumer.doubted.retain(|&donor| can_resume && self.donors.is(donor, DonorEntry::is_listed));
        let is_due = resumer.ask_at.is_some_and(|due| now >= due);
        let Some(epoch) = resumer.paused_in else {
            if is_due && !resumer.doubted.is_empty() {
                (resumer.ask_at, resumer.asked_about) = (None, resumer.doubted.clone());
                self.tasks.push(Task::FindLaterClaim);
            }
            return;
        };
        let is_quiet = self.map.has_caught_up_with(epoch)
            && self.donors.iter().all(|(_, it)| !it.is_connected());
        if !is_due || !can_resume {
            return;
        }
        if resumer.record.is_none() {
            let overlap =
                self.donors.iter().filter(|&(donor, _)| self.records.is_in_overlap(donor));
            let overlap = overlap
                .filter(|_| resumer.knows_its_claims)
                .map(|(_, entry)| entry.identity().incarnation)
                .collect();
            resumer.ask_at = None;
            self.tasks.push(Task::Resume(self.records.outline().into(), overlap));
        } else if is_quiet && let Err(error) = self.restart(now) {
            self.resumer.iter_mut().for_each(|it| it.failed(&error, now));
        }
    }

    pub(super) fn handle_later_claim(&mut self, is_found: Option<bool>, now: Instant) {
        let Some(resumer) = &mut self.resumer else { return };
        resumer.ask_at = Some(if is_found.is_some() { now } else { now + RETRY_INTERVAL });
        let asked_about = std::mem::take(&mut resumer.asked_about);
        let lost = Vec::from_iter(resumer.doubted.intersection(&asked_about).copied());
        match is_found {
            Some(true) if self.can_resume() => self.displace(),
            Some(false) if !self.is_displaced() => {
                lost.into_iter().for_each(|it| self.drop_lost_donor(it))
            }
            _ => {}
        }
    }

    pub(super) fn handle_resumption(&mut self, record: Result<Record, VolumeError>, now: Instant) {
        let Some(resumer) = &mut self.resumer else { return };
        match record {
            Ok(record) => (resumer.record, resumer.ask_at) = (Some(record), Some(now)),
            Err(VolumeError::Superseded(refusal)) => self.supersede(refusal),
            Err(error) => resumer.failed(&error, now),
        }
    }

    /// Replaces this controller, its map and its state file by ones for the record that the pool
    /// has given back. The new file takes the old one's name only when it is complete.
    fn restart(&mut self, now: Instant) -> Result<(), VolumeError> {
        let Some(Resumer { options, changes, retired, record: Some(record), .. }) =
            &mut self.resumer
        else {
            return Ok(());
        };
        if record.donors.len() > self.map.max_donors() {
            return Err(VolumeError::TooManyDonors(record.name.clone()));
        }
        // The host's free RAM is not checked, since it may be waiting for this volume to free some.
        let geometry = geometry_of(record).ok_or(VolumeError::BadRecord(record.name.clone()))?;
        let create = |path: Option<&Path>| StateFile::create(path, geometry, self.map.max_donors());
        let draft = options.state_file.as_ref().map(|path| path.with_extension("draft"));
        // Without a new file, a later worker finds the old one outdated, and serves nothing.
        let file = create(draft.as_deref()).or_else(|_| {
            draft.iter().for_each(|draft| _ = fs::remove_file(draft));
            create(None)
        })?;
        let map = Arc::new(self.map.carry_over(file, self.queues + 1));
        let mut next = Self::new(map.clone(), record, options.zone.clone(), self.queues, now);
        next.save_restart_state();
        if let Some(Err(error)) =
            draft.zip(options.state_file.as_ref()).map(|it| fs::rename(it.0, it.1))
        {
            log::warn!(
                "the volume would not survive a crash of this worker, since its state file cannot \
                 be replaced: {error}. Detach it, and attach it again"
            );
        }
        log::info!("took the volume back, and no other host has written to it");
        changes.send_replace(());
        retired.push(self.map.clone());
        let resumer = Resumer::new(options.clone(), changes.clone(), now);
        next.resumer = Some(Resumer { retired: std::mem::take(retired), ..resumer });
        next.tasks = vec![Task::Restart(record.generation), Task::Wake];
        self.map.successor.get_or_init(|| map);
        *self = next;
        Ok(())
    }
}
