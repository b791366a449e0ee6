//! The record log: writes the map and the donor table into records, and tracks which donors have
//! them. A [`Record`] is the description of a volume that each of its donors stores.
//!
//! ```text
//!            the map or the table changes      append
//! active ─────────────────────────────▶ outdated ─────▶ pending
//!    ▲                                                     │
//!    └──────────── every donor of its acting set has it ───┘
//! ```
//!
//! A record of swap has no acting set, and so is active at once. `acting_set.rs` explains the rest.
//! Invariants:
//!
//! - Sequence numbers only rise. The caller saves each one in the state file before any donor sees
//!   it, so that a new worker never reuses one.
//! - The overlap set is part of the newest record's acting set.
//! - Donors free memory only when a record tells them to. A record that frees a slab goes to that
//!   donor only after every queue has finished the transfers that it began earlier (G7).

mod acting_set;

use std::sync::Arc;
use std::time::Instant;

use swapmeet_protocol::{Host, Record, Refusal, Serial, SlabCopy};
use swapmeet_queue::DonorIndex;

pub(crate) use self::acting_set::ANSWER_TIMEOUT;
pub use self::acting_set::RecordBlocker;
use crate::donors::{DonorEntry, DonorTable};
use crate::slab_map::{CopySnapshot, Location, SlabMap, SlabSnapshot};

/// A volume's newest and active [`Record`]s, and each donor's progress with them. A record is
/// *active* once all its acting donors have stored it.
pub struct RecordLog {
    map: Arc<dyn SlabMap>,
    /// The newest record, active or not. Until the first [`Self::append`] it is only an outline,
    /// without donors and slabs.
    newest: Record,
    active: Option<Record>,
    /// True while the newest record has yet to become active (stored by all its acting donors).
    is_pending: bool,
    /// True if a new record is needed for a reason that the slabs' versions do not show.
    is_outdated: bool,
    /// By slab number: the version of the slab's set of copies in the newest [`Record`], the
    /// description of the volume that donors store. A slab whose version in the map differs has
    /// changed since, and needs a new record.
    slabs: Vec<RecordedSlab>,
    /// How far each donor has come with storing the records, by [`DonorIndex`].
    progress: Vec<Progress>,
    /// The host that serves the volume.
    host: Option<Host>,
    /// False once a detach has begun. No transfer can be in flight then.
    has_queues: bool,
    /// True once a detach has fixed the acting set. Later records name no host.
    is_sealed: bool,
    /// Since when some donor of the overlap set (see `acting_set.rs`) has been unfit to stay in the
    /// acting set.
    doubt_since: Option<Instant>,
    /// The refusal by which a donor has said that this worker is no longer the writer.
    superseded: Option<Refusal>,
    /// True once a donor has told of a later claim, after which this borrower may yet resume.
    is_displaced: bool,
    /// The donors that are to be in the acting set although they hold no slab.
    witnesses: Vec<DonorIndex>,
}

#[derive(Clone, Copy)]
struct RecordedSlab {
    version: u64,
    /// The sequence number of the first [`Record`] that listed the slab's copies as of `version`.
    since: Serial,
}

/// How far one donor has come with the records.
#[derive(Clone, Copy, Default)]
struct Progress {
    /// True if the active record and every later one name the donor in their acting sets.
    is_in_overlap: bool,
    /// The last record that the donor has stored.
    stored: Option<Serial>,
    /// Records up to this one must not go to the donor. They are older than its latest grant or
    /// than the volume's dropping of the donor, and could make it free a slab that is in use.
    outdated: Serial,
    /// How many slabs the donor has in the newest record, plus those that it has granted since.
    lent_slabs: u64,
    /// The epoch ([`SlabMap::next_epoch`]) of the last record that frees a slab on this donor.
    /// While the volume is served, the donor gets no record until every queue has ended the
    /// transfers that it began before that epoch.
    frees_in_epoch: u64,
}

impl RecordLog {
    /// A log that goes on from `outline`, a record without donors and slabs, with these donors in
    /// the overlap set (see `acting_set.rs`).
    pub fn new(map: Arc<dyn SlabMap>, outline: Record, overlap: &[DonorIndex]) -> Self {
        let progress = |(donor, lent_slabs)| Progress {
            is_in_overlap: overlap.contains(&DonorIndex(donor)),
            outdated: outline.sequence,
            lent_slabs,
            ..Progress::default()
        };
        Self {
            progress: map.copies_held().into_iter().enumerate().map(progress).collect(),
            map,
            host: outline.host.clone(),
            newest: outline,
            active: None,
            is_pending: false,
            is_outdated: true,
            slabs: Vec::new(),
            has_queues: true,
            is_sealed: false,
            doubt_since: None,
            superseded: None,
            is_displaced: false,
            witnesses: Vec::new(),
        }
    }

    /// The newest record, active or not.
    pub fn newest(&self) -> &Record {
        &self.newest
    }

    /// The newest record without its donors and slabs, and with this host, for the state file.
    pub fn outline(&self) -> Record {
        Self::outline_of(&self.newest, self.host.clone())
    }

    /// `record` without its donors and slabs, and attached on `host`.
    pub fn outline_of(record: &Record, host: Option<Host>) -> Record {
        let (acting_set, donors, slabs) = Default::default();
        let (name, zone, layout) =
            (record.name.clone(), record.zone.clone(), record.layout.clone());
        let vacant = Record::vacant_list([], record.has_lost_pages());
        Record { name, host, zone, layout, acting_set, donors, slabs, vacant, ..*record }
    }

    /// True if this process is a tender, and not the volume's borrower.
    pub fn is_tender(&self) -> bool {
        self.host.as_ref().is_some_and(Host::is_tender)
    }

    /// True while the newest record has yet to become active (stored by all its acting donors).
    pub fn is_pending(&self) -> bool {
        self.is_pending
    }

    /// True if the newest record matches the map and the donor table.
    pub fn is_up_to_date(&self) -> bool {
        !self.is_outdated && self.matches_map()
    }

    /// True if the map has not changed since the newest record.
    pub fn matches_map(&self) -> bool {
        let versions = (0..self.map.slab_count()).map(|slab| self.map.version(slab));
        self.newest.has_lost_pages() == self.has_lost_pages()
            && versions.eq(self.slabs.iter().map(|slab| slab.version))
    }

    /// True if reading some of the volume's pages fails until they are written again.
    pub fn has_lost_pages(&self) -> bool {
        self.map.has_lost_pages(self.newest.has_lost_pages())
    }

    /// True if `donor` has stored the newest record.
    pub fn has_newest(&self, donor: DonorIndex) -> bool {
        self.progress[donor.0].stored == Some(self.newest.sequence)
    }

    /// True if `donor` has a record of `slab` as it is now, and so has freed any older copy of it.
    pub fn knows_slab(&self, donor: DonorIndex, slab: usize) -> bool {
        self.slabs.get(slab).is_some_and(|it| {
            it.version == self.map.version(slab) && self.progress[donor.0].stored >= Some(it.since)
        })
    }

    /// How many slabs `donor` holds for the volume, as far as the donor knows.
    pub fn lent_slabs(&self, donor: DonorIndex) -> u64 {
        self.progress[donor.0].lent_slabs
    }

    /// Resets the progress at this index, which a new donor has taken. A new record is then due.
    pub fn donor_added(&mut self, donor: DonorIndex) {
        self.progress[donor.0] = Progress { outdated: self.newest.sequence, ..Progress::default() };
        self.is_outdated = true;
    }

    /// Makes a new record due, which leaves out `donor`, because the volume has dropped that donor.
    pub fn donor_dismissed(&mut self, donor: DonorIndex) {
        let progress = &mut self.progress[donor.0];
        (progress.outdated, progress.is_in_overlap) = (self.newest.sequence, false);
        self.is_outdated = true;
    }

    /// Counts a slab that `donor` has granted, and makes a new record due, since none lists it yet.
    pub fn slab_granted(&mut self, donor: DonorIndex) {
        let progress = &mut self.progress[donor.0];
        (progress.outdated, progress.lent_slabs) = (self.newest.sequence, progress.lent_slabs + 1);
        self.is_outdated = true;
    }

    /// Makes a new record due, because a grant has come to nothing. The donor may hold the slab all
    /// the same, until a new record.
    pub fn grant_failed(&mut self) {
        self.is_outdated = true;
    }

    /// Remembers that `donor` has stored the record with this `sequence`. Returns true if that
    /// record is later than the donor's last grant and than any [`Self::donor_dismissed`] for the
    /// donor.
    pub fn stored(&mut self, donor: DonorIndex, sequence: Serial) -> bool {
        self.progress[donor.0].stored = Some(sequence);
        sequence > self.progress[donor.0].outdated
    }

    /// The acting set for a new record, if one is due. While a record is pending, changes to the
    /// map wait for it, and only a change of the acting set does not.
    pub fn due(&mut self, donors: &DonorTable, now: Instant) -> Option<Vec<DonorIndex>> {
        let acting = self.choose_acting_set(donors, now)?;
        // A record that was made while an acting donor was granting a slab can never go to that
        // donor.
        let is_stuck = |donor: &DonorIndex| {
            let Progress { outdated, stored, .. } = self.progress[donor.0];
            outdated >= self.newest.sequence && stored < Some(outdated)
        };
        let may_follow = !self.is_pending || acting.iter().any(is_stuck);
        let identities = acting.iter().filter_map(|&donor| Some(donors.get(donor)?.identity()));
        let is_due =
            !identities.eq(self.newest.acting_set()) || may_follow && !self.is_up_to_date();
        is_due.then_some(acting)
    }

    /// Makes a new record from the map and `donors`, with this `acting` set. The caller must then
    /// save the [`outline`](Self::outline), and wake the queues so that they see the new epoch
    /// ([`SlabMap::next_epoch`]) and report when their older transfers have ended.
    pub fn append(&mut self, acting: &[DonorIndex], donors: &DonorTable) {
        let slabs = Vec::from_iter((0..self.map.slab_count()).map(|slab| self.map.snapshot(slab)));
        let (sequence, epoch) = (self.newest.sequence.next(), self.map.next_epoch());
        let mut held = vec![0; self.progress.len()];
        slabs.iter().flat_map(SlabSnapshot::donors).for_each(|donor| held[donor.0] += 1);
        for (donor, progress) in self.progress.iter_mut().enumerate() {
            progress.is_in_overlap &= acting.contains(&DonorIndex(donor));
            if std::mem::replace(&mut progress.lent_slabs, held[donor]) > held[donor] {
                progress.frees_in_epoch = epoch;
            }
        }
        self.slabs.resize(slabs.len(), RecordedSlab { version: u64::MAX, since: sequence });
        for (recorded, &SlabSnapshot { version, .. }) in self.slabs.iter_mut().zip(&slabs) {
            if recorded.version != version {
                *recorded = RecordedSlab { version, since: sequence };
            }
        }
        // A record names a donor by its place in the record's own list of donors, not by its
        // `DonorIndex`.
        let mut places = vec![0; self.progress.len()];
        (0..).zip(donors.listed()).for_each(|(place, (donor, _))| places[donor.0] = place);
        let describe = |&CopySnapshot { location: Location { donor, region }, is_current }| {
            SlabCopy { donor: places[donor.0], region, is_current }
        };
        let vacant =
            (0..).zip(&slabs).filter(|(_, slab)| !slab.is_offered).map(|(number, _)| number);
        self.newest = Record {
            sequence,
            host: self.host.clone().filter(|_| !self.is_sealed),
            acting_set: acting.iter().map(|donor| places[donor.0]).collect(),
            donors: donors.listed().map(|(_, entry)| entry.identity().clone()).collect(),
            slabs: slabs
                .iter()
                .map(|it| it.copies.iter().flatten().map(describe).collect())
                .collect(),
            vacant: Record::vacant_list(vacant, self.has_lost_pages()),
            layout: self.map.layout().unwrap_or_else(|| self.newest.layout.clone()),
            ..self.outline()
        };
        (self.is_pending, self.is_outdated) = (true, false);
    }

    /// Makes the pending record active if all its acting donors have it. If so, returns the version
    /// of each slab in it, and the caller must save the overlap set before it acknowledges a write.
    pub fn activate(&mut self, donors: &DonorTable) -> Option<Vec<u64>> {
        let holders = donors.select(|donor, entry| self.is_acting(entry) && self.has_newest(donor));
        if !self.is_pending || holders.len() < self.newest.acting_set.len() {
            return None;
        }
        for donor in holders {
            self.progress[donor.0].is_in_overlap = donors.is(donor, DonorEntry::is_listed);
        }
        (self.active, self.is_pending) = (Some(self.newest.clone()), false);
        Some(self.slabs.iter().map(|slab| slab.version).collect())
    }

    /// The record that `donor` should be sent now, if any.
    ///
    /// A donor outside the acting set gets only active records. A record may make it free all that
    /// it has, and the next writer must not be left with an older record that still needs those
    /// slabs.
    pub fn record_for(&self, donor: DonorIndex, entry: &DonorEntry) -> Option<&Record> {
        let record = match &self.active {
            _ if self.is_acting(entry) => &self.newest,
            Some(record) if record.host.is_some() || !entry.is_listed() => record,
            _ => return None,
        };
        let Progress { stored, outdated, frees_in_epoch, .. } = self.progress[donor.0];
        let is_safe = !self.has_queues || self.map.has_caught_up_with(frees_in_epoch);
        let is_new = record.sequence > outdated && Some(record.sequence) > stored;
        (is_new && is_safe).then_some(record)
    }

    /// # Panics
    /// If an invariant of this module does not hold.
    pub fn check_invariants(&self, donors: &DonorTable) {
        let newest = self.newest.sequence;
        if let Some(active) = &self.active {
            assert!(active.sequence <= newest, "the active record is ahead of the newest");
            assert_eq!(
                self.is_pending,
                active.sequence < newest,
                "a record is neither pending nor active"
            );
        }
        let (held, has_appended) = (self.map.copies_held(), !self.slabs.is_empty());
        for (donor, entry) in donors.iter() {
            let progress = &self.progress[donor.0];
            assert!(progress.stored <= Some(newest), "{donor:?} has a record that was never made");
            assert!(
                progress.lent_slabs >= held[donor.0],
                "{donor:?} has a copy that it never lent"
            );
            assert!(
                !progress.is_in_overlap
                    || entry.is_listed() && (self.is_acting(entry) || !has_appended),
                "{donor:?} is in the overlap set and not in the acting set"
            );
        }
    }

    pub(crate) fn map(&self) -> &dyn SlabMap {
        &*self.map
    }

    /// Stops records from waiting for the queues' transfers to end. Call it once the queues have
    /// ended.
    pub(crate) fn queues_ended(&mut self) {
        self.has_queues = false;
    }

    /// Prepares for the last record of a detach. From now on records name no host, and their acting
    /// set is fixed to the overlap set (see `acting_set.rs`).
    pub(crate) fn seal(&mut self) {
        self.is_sealed = true;
    }
}
