//! Follows each page to its stripe, and judges whether the faults so far excuse its loss (P1).
//!
//! A loss is excused only by what the scenario itself has done to donors, never by what their
//! memory holds. So a strip that did not arrive, or that a late write has spoiled, excuses nothing.

use std::collections::BTreeSet;

use swapmeet_packed::{PackedController, StoredObject, Whereabouts};
use swapmeet_protocol::{Duty, Identity, Incarnation, RemoteAddr, VolumeId};
use swapmeet_volume::Location;

use crate::sim::tap::{STRIP_BYTES, StripAddress};
use crate::sim::wire::Gate;
use crate::sim::world::World;

pub(super) struct Losses {
    volume: VolumeId,
    /// Where each page was at the last look.
    whereabouts: Vec<Whereabouts>,
    /// For each page that was on donors at the last look: its object, as it was first seen, but
    /// for the strips whose slabs have moved since.
    objects: Vec<Option<Object>>,
    /// The worker's count of moved slabs at the last look.
    moved_slabs: u64,
    /// The donors that the scenario has killed.
    pub(super) killed: BTreeSet<Incarnation>,
    /// False while the only faults are ones that the volume has promised to survive.
    pub(super) is_excusing: bool,
}

pub(super) struct Object {
    pub(super) stored: StoredObject,
    pub(super) strips: Vec<Strip>,
}

/// One strip of an object's stripe.
pub(super) struct Strip {
    pub(super) column: usize,
    pub(super) donor: usize,
    incarnation: Incarnation,
    pub(super) start: RemoteAddr,
    /// True if the scenario has damaged the object's bytes here. A slab's move copies that damage.
    is_damaged: bool,
}

/// What has become of an object's bytes in one strip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Intact,
    /// The donor is stopping or has stopped, and so may take a strip that the stripe can spare.
    Stopped,
    Killed,
    Damaged,
}

impl Losses {
    pub(super) fn new(volume: VolumeId, pages: u64) -> Self {
        let (whereabouts, objects) = (0..pages).map(|_| (Whereabouts::Local, None)).unzip();
        let (moved_slabs, killed) = Default::default();
        Self { volume, whereabouts, objects, moved_slabs, killed, is_excusing: true }
    }

    /// Looks where the pages are now, and checks each new loss. Returns how many there are.
    pub(super) fn look(&mut self, controller: &PackedController, world: &World) -> u64 {
        let (mut losses, moved_slabs) = (0, controller.moved_slabs());
        if std::mem::replace(&mut self.moved_slabs, moved_slabs) != moved_slabs {
            self.follow_moves(controller);
        }
        for (page, now) in controller.whereabouts().enumerate() {
            if now == self.whereabouts[page] {
                continue;
            }
            if now == Whereabouts::Lost {
                let fates = self.objects[page].as_ref().map(|it| self.fates(it, world));
                assert!(self.is_excused(page, world), "P1: page {page} is lost: {fates:?}");
                losses += 1;
            }
            self.whereabouts[page] = now;
            self.objects[page] = match now {
                Whereabouts::Stored(..) => Object::of(page, controller),
                Whereabouts::Local | Whereabouts::Lost => None,
            };
        }
        losses
    }

    fn follow_moves(&mut self, controller: &PackedController) {
        for (page, now) in controller.whereabouts().enumerate() {
            let old = self.objects[page].as_mut().filter(|_| now == self.whereabouts[page]);
            let Some((old, new)) = old.zip(Object::of(page, controller)) else { continue };
            for strip in new.strips {
                if let Some(old) = old.strips.iter_mut().find(|it| it.column == strip.column) {
                    *old = Strip { is_damaged: old.is_damaged, ..strip };
                }
            }
        }
    }

    /// Takes note of the damage that the scenario has just done. Returns each damaged strip's
    /// bytes.
    pub(super) fn note_damage(&mut self, world: &World) -> Vec<Vec<u8>> {
        let (mut objects, mut images) = (std::mem::take(&mut self.objects), Vec::new());
        for Object { stored, strips } in objects.iter_mut().flatten() {
            for strip in strips {
                let place = strip.start.offset(stored.offset as u64);
                let gate = self.gate(strip, world);
                if let Some(gate) = gate.filter(|it| it.is_damaged(place, stored.bytes)) {
                    strip.is_damaged = true;
                    images.push(gate.peek(strip.start, STRIP_BYTES));
                }
            }
        }
        self.objects = objects;
        images
    }

    /// True if `page` is known to be lost, or if faults have left too little to read or rebuild it.
    pub(super) fn is_excused(&self, page: usize, world: &World) -> bool {
        let Some(object) = &self.objects[page] else {
            return self.whereabouts[page] == Whereabouts::Lost;
        };
        let fates = self.fates(object, world);
        let intact = || fates.iter().filter(|(_, fate)| *fate == Fate::Intact);
        self.is_excusing
            && intact().count() < object.stored.data
            && intact().all(|&(column, _)| column != object.stored.column)
            && fates.iter().any(|(_, fate)| matches!(fate, Fate::Killed | Fate::Damaged))
    }

    /// The object of `page`, if that page was on donors at the last look.
    pub(super) fn object(&self, page: usize) -> Option<&Object> {
        self.objects[page].as_ref()
    }

    pub(super) fn objects(&self) -> impl Iterator<Item = &Object> {
        self.objects.iter().flatten()
    }

    /// True if a donor has damaged bytes that some page is read or rebuilt from.
    pub(super) fn has_damage(&self, world: &World) -> bool {
        self.objects().flat_map(|it| self.fates(it, world)).any(|(_, it)| it == Fate::Damaged)
    }

    /// The memory of the donor of `strip`, unless that donor has gone.
    pub(super) fn gate<'a>(&self, strip: &Strip, world: &'a World) -> Option<&'a Gate> {
        let donor = &world.donors[strip.donor];
        donor.gate(self.volume).filter(|_| donor.identity.incarnation == strip.incarnation)
    }

    /// The fate of the object's bytes in each strip, with that strip's column.
    fn fates(&self, object: &Object, world: &World) -> Vec<(usize, Fate)> {
        let fate = |strip: &Strip| {
            let donor = &world.donors[strip.donor];
            let duty = donor.ledger.as_ref().map(|it| it.describe().duty);
            if self.killed.contains(&strip.incarnation) {
                Fate::Killed
            } else if strip.is_damaged {
                Fate::Damaged
            } else if donor.identity.incarnation != strip.incarnation
                || duty.is_none_or(|it| it == Duty::Stopping)
            {
                Fate::Stopped
            } else {
                Fate::Intact
            }
        };
        object.strips.iter().map(|strip| (strip.column, fate(strip))).collect()
    }
}

impl Object {
    fn of(page: usize, controller: &PackedController) -> Option<Self> {
        let stored = controller.stored_object(page as u64)?;
        let strip = |(column, location): (usize, Option<Location>)| {
            let Location { donor, region: start } = location?;
            let entry = controller.donors().get(donor).expect("a slab's donor is in the table");
            let Identity { address, incarnation, .. } = *entry.identity();
            Some(Strip {
                column,
                donor: address.port().into(),
                incarnation,
                start,
                is_damaged: false,
            })
        };
        let strips = stored.strips.into_iter().enumerate().filter_map(strip).collect();
        Some(Self { stored, strips })
    }

    /// The strip that holds the object itself, unless the stripe was written without it.
    pub(super) fn own_strip(&self) -> Option<&Strip> {
        self.strips.iter().find(|strip| strip.column == self.stored.column)
    }
}

impl Strip {
    pub(super) fn address(&self) -> StripAddress {
        (self.donor, self.start.key, self.start.address)
    }
}
