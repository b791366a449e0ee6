//! Puts the map and the seats into records, up to the last one.
//!
//! Memory is freed by records alone. So a record goes out only after every queue has finished the
//! transfers that it began before the record was made (G7).

use swapmeet_protocol::{Custody, Record, SlabCopy};

use super::seat::Seat;
use super::{Ending, Steward, Task};
use crate::map::{CopySet, DonorIndex, Location, Slab};

impl Steward {
    pub(crate) fn ending(&self) -> &Ending {
        &self.ending
    }

    /// Nothing is rebuilt from now on, so donors with no current copy are let go.
    pub(crate) fn begin_ending(&mut self) {
        self.map.slabs().for_each(Slab::cancel_rebuild);
        let held = self.copies_held();
        (0..held.len())
            .filter(|&seat| held[seat] == 0)
            .for_each(|seat| self.dismiss(DonorIndex(seat)));
        if self.ending == Ending::NotBegun {
            self.ending = Ending::Begun;
            self.take_notes();
        }
    }

    /// Makes the record that says that the volume is detached, as `witnesses` may know.
    pub(crate) fn detach(&mut self, witnesses: &[DonorIndex]) -> Record {
        self.ending = Ending::Witnessed(witnesses.iter().map(|&donor| number(donor.0)).collect());
        self.make_record();
        let is_listed =
            |donor: &&DonorIndex| self.seats[donor.0].as_ref().is_some_and(Seat::is_listed);
        let witnesses =
            witnesses.iter().filter(is_listed).map(|&donor| self.place_in_record(donor));
        Record {
            custody: Custody::Detached { witnesses: witnesses.collect() },
            ..self.record.clone()
        }
    }

    pub(super) fn is_recorded(&self) -> bool {
        self.map.slabs().map(|slab| slab.state()).eq(self.recorded.iter().copied())
    }

    pub(super) fn record_changes(&mut self) {
        if self.map.is_caught_up() && !self.is_recorded() {
            self.make_record();
            self.map.next_epoch();
            self.tasks.push(Task::Wake);
        }
    }

    pub(super) fn make_record(&mut self) {
        self.recorded = self.map.slabs().map(|slab| slab.state()).collect();
        let places: Vec<_> =
            (0..self.seats.len()).map(|donor| self.place_in_record(DonorIndex(donor))).collect();
        let describe = |slab: Slab<'_>| {
            let copies = slab.copies();
            let describe = |(copy, Location { donor, region }): (CopySet, _)| SlabCopy {
                donor: places[donor.0],
                region,
                is_current: copy != copies.rebuilding,
            };
            copies.each(CopySet::ALL).map(describe).collect()
        };
        self.record.slabs = self.map.slabs().map(describe).collect();
        self.record.donors = self.donors().filter(|it| it.2).map(|it| it.1.clone()).collect();
        self.record.sequence += 1;
        self.take_notes();
    }

    fn place_in_record(&self, donor: DonorIndex) -> u16 {
        number(self.seats[..donor.0].iter().flatten().filter(|seat| seat.is_listed()).count())
    }
}

/// Seats and slabs are few.
pub(super) fn number(place: usize) -> u16 {
    place.try_into().unwrap_or(u16::MAX)
}
