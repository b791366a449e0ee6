//! Puts the map and the seats into records, and notes when they come into force.
//!
//! Memory is freed by records alone. So a record goes to a donor that it frees anything on only
//! after every queue has finished the transfers that it began before the record was made (G7).

use std::sync::atomic::Ordering::Acquire;
use std::time::Instant;

use swapmeet_protocol::{Record, Serial, SlabCopy};
use swapmeet_queue::DonorIndex;

use super::MirrorController;
use super::ending::DetachPhase;
use super::seat::DonorEntry;
use crate::driver::Task;
use crate::map::{Copies, CopySet, Location, Provisioning};

/// How the latest record has one slab.
#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    state: u64,
    /// The first record that had it so.
    since: Serial,
}

impl MirrorController {
    pub(super) fn is_recorded(&self) -> bool {
        let states = self.map.slabs().map(|slab| slab.state());
        !self.is_outdated
            && self.record.has_lost_pages() == self.has_lost_pages()
            && states.eq(self.entries.iter().map(|entry| entry.state))
    }

    /// Whether some pages are lost. An earlier writer's word counts until the sweep has checked it.
    pub(crate) fn has_lost_pages(&self) -> bool {
        self.record.has_lost_pages() && self.map.resync_pages.load(Acquire) > 0
            || (0..self.map.geometry.slabs()).any(|slab| self.map.checksums.lost_pages(slab) > 0)
    }

    /// Whether the donor has freed any copy of `slab` that it used to have.
    pub(super) fn knows_of(&self, seat: &DonorEntry, slab: usize) -> bool {
        let is_known =
            |it: &Entry| it.state == self.map.slab(slab).state() && seat.stored >= Some(it.since);
        self.entries.get(slab).is_some_and(is_known)
    }

    /// Makes a record if one is due. Changes wait for the one that is on its way.
    pub(super) fn record_changes(&mut self, now: Instant) {
        let Some(acting_set) = self.choose_witnesses(now) else { return };
        let seats = acting_set.iter().filter_map(|donor| self.seats[donor.0].as_ref());
        // It was made while that witness was granting a slab, which it would free.
        let is_stuck = |seat: &DonorEntry| {
            seat.outdated >= self.record.sequence && seat.stored < Some(seat.outdated)
        };
        let may_follow = !self.is_pending || seats.clone().any(is_stuck);
        if !seats.map(|seat| &seat.identity).eq(self.record.acting_set())
            || may_follow && !self.is_recorded()
        {
            self.make_record(&acting_set);
        }
    }

    pub(super) fn make_record(&mut self, acting_set: &[DonorIndex]) {
        let slabs: Vec<_> = self.map.slabs().map(|slab| slab.copies()).collect();
        let (sequence, epoch) = (self.record.sequence.next(), self.map.next_epoch());
        let mut held = vec![0; self.seats.len()];
        slabs.iter().flat_map(|it| it.each(CopySet::ALL)).for_each(|(_, it)| held[it.donor.0] += 1);
        for (donor, seat) in self.seats.iter_mut().enumerate() {
            let Some(seat) = seat else { continue };
            seat.is_in_overlap &= acting_set.contains(&DonorIndex(donor));
            if std::mem::replace(&mut seat.lent_slabs, held[donor]) > held[donor] {
                seat.frees_in_epoch = epoch;
            }
        }
        self.entries.resize(slabs.len(), Entry { state: u64::MAX, since: sequence });
        for (entry, state) in self.entries.iter_mut().zip(slabs.iter().map(Copies::state)) {
            if entry.state != state {
                *entry = Entry { state, since: sequence };
            }
        }

        let places: Vec<_> = (0..self.seats.len()).map(|it| self.place_in_record(it)).collect();
        let describe = |copies: &Copies| {
            let describe = |(copy, Location { donor, region }): (CopySet, _)| SlabCopy {
                donor: places[donor.0],
                region,
                is_current: copy != copies.rebuilding,
            };
            copies.each(CopySet::ALL).map(describe).collect()
        };
        let vacant = (0..)
            .zip(&slabs)
            .filter(|it| it.1.provisioning != Provisioning::Offered)
            .map(|it| it.0);
        self.record = Record {
            layout: self.record.layout.clone(),
            zone: self.record.zone.clone(),
            name: self.record.name.clone(),
            sequence,
            host: self.host.clone().filter(|_| self.ending != DetachPhase::Sealed),
            acting_set: acting_set.iter().map(|donor| places[donor.0]).collect(),
            donors: self.donors().filter(|it| it.2).map(|it| it.1.clone()).collect(),
            slabs: slabs.iter().map(describe).collect(),
            vacant: Record::vacant_list(vacant, self.has_lost_pages()),
            ..self.record
        };
        (self.is_pending, self.is_outdated) = (true, false);
        self.save_restart_state();
        self.tasks.push(Task::Wake);
        self.bring_into_force();
    }

    /// Does so if every witness has the latest record.
    pub(super) fn bring_into_force(&mut self) {
        let has_it =
            |_, it: &DonorEntry| self.is_witness(it) && it.stored == Some(self.record.sequence);
        let acting_set = self.seats_where(has_it);
        if !self.is_pending || acting_set.len() < self.record.acting_set.len() {
            return;
        }
        for donor in acting_set {
            self.seats[donor.0].iter_mut().for_each(|seat| seat.is_in_overlap = seat.is_listed());
        }
        self.map
            .slabs()
            .zip(&self.entries)
            .for_each(|(slab, entry)| slab.set_recorded(entry.state));
        self.map.flags.note_active_record();
        (self.active, self.is_pending) = (Some(self.record.clone()), false);
        self.save_restart_state();
        self.tasks.push(Task::Wake);
    }

    /// The record that the donor is to be given now, if any.
    ///
    /// One that is no witness gets only records active. It may free all that it has on seeing
    /// one, and the next writer must not be left with a record that still needs it.
    pub(super) fn news_for(&self, seat: &DonorEntry) -> Option<&Record> {
        let record = match &self.active {
            _ if self.is_witness(seat) => &self.record,
            Some(record) if record.host.is_some() || !seat.is_listed() => record,
            _ => return None,
        };
        let is_safe = self.ending != DetachPhase::NotBegun
            || self.map.has_caught_up_with(seat.frees_in_epoch);
        let is_new = record.sequence > seat.outdated && Some(record.sequence) > seat.stored;
        (is_new && is_safe).then_some(record)
    }

    fn place_in_record(&self, seat: usize) -> u16 {
        number(self.seats[..seat].iter().flatten().filter(|seat| seat.is_listed()).count())
    }
}

/// Seats and slabs are few.
pub(super) fn number(place: usize) -> u16 {
    place.try_into().unwrap_or(u16::MAX)
}
