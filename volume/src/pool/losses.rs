//! Predicts how many donors could die, one after another, with a full repair after each.
//!
//! There are too many orders of deaths to try them all. The first death is tried for every donor.
//! Each later one is tried for the [`RIVALS`] donors of the largest *capacity*, which is what a
//! donor holds and what it has free, since their deaths leave the others the least room. Then the
//! largest is taken to have died, and its slabs to have moved as repair would move them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use swapmeet_protocol::{Incarnation, Record};

use super::Pool;
use super::room::{Mover, Placed, Rooms};
use crate::error::VolumeError;

/// How many donors are tried as the next to die, after the first death.
const RIVALS: usize = 8;

/// What the loss of donors would do to a pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resilience {
    /// How many donors could die, one after another, with a full repair after each.
    pub can_lose: usize,
    /// The most that could not be repaired for lack of room, if any one donor died now. Volumes
    /// that would have too few donors anyway do not count.
    pub repair_shortfall_bytes: u64,
}

/// The pool's slabs, as the predicted deaths move them.
struct Forecast<'a> {
    volumes: Vec<Mover<'a>>,
    /// Every group that is in use, with the index of its volume.
    groups: Vec<(usize, Placed)>,
    /// The indices of the groups that each donor has a slab of.
    on_donor: BTreeMap<Incarnation, BTreeSet<usize>>,
    /// The size of the slabs that each donor has.
    held_bytes: BTreeMap<Incarnation, u64>,
    rooms: Rooms,
}

/// What the repair after one death would leave undone.
#[derive(Default)]
struct Shortfall {
    bytes: u64,
    lacks_donors: bool,
}

impl Pool {
    /// Fetches every record, and predicts what the loss of donors would do.
    pub async fn resilience(mut self) -> Result<Resilience, VolumeError> {
        let records = self.all_records().await?;
        Ok(self.resilience_of(&records))
    }

    pub(super) fn resilience_of(&self, records: &[Record]) -> Resilience {
        let rooms = Rooms::of(self.present.iter().filter(|it| !self.is_gone(it.identity())));
        let (groups, on_donor, held_bytes) = Default::default();
        let volumes = records.iter().map(|record| self.mover(record)).collect();
        let mut forecast = Forecast { volumes, groups, on_donor, held_bytes, rooms };
        // A death that comes before the present repairs have ended must lose nothing either.
        let mut is_safe = true;
        for (volume, record) in records.iter().enumerate() {
            for group in record.groups().filter(|group| !group.is_vacant) {
                is_safe &= group.current_copies(|member| forecast.rooms.keeps(record, member)) > 1;
                forecast.groups.push((volume, Placed::of(record, &group)));
                forecast.count(forecast.groups.len() - 1, true);
            }
        }
        is_safe &= forecast.repair((0..forecast.groups.len()).collect());
        let first = Vec::from_iter(forecast.rooms.donors().map(|it| forecast.try_death(it.1)));
        Resilience {
            repair_shortfall_bytes: first.iter().map(|it| it.bytes).max().unwrap_or(0),
            can_lose: if is_safe && first.iter().all(Shortfall::is_none) {
                forecast.deaths()
            } else {
                0
            },
        }
    }
}

impl Shortfall {
    fn is_none(&self) -> bool {
        self.bytes == 0 && !self.lacks_donors
    }
}

impl Forecast<'_> {
    /// Lets donors die until one could not be repaired, or only one is left. Returns how many died.
    fn deaths(mut self) -> usize {
        let mut deaths = 0;
        loop {
            let capacity = |(free_bytes, donor): (u64, Incarnation)| {
                (
                    Reverse(free_bytes.saturating_add(*self.held_bytes.get(&donor).unwrap_or(&0))),
                    donor,
                )
            };
            let mut donors = Vec::from_iter(self.rooms.donors().map(capacity));
            donors.sort_unstable();
            let [(_, largest), _, ..] = donors[..] else { return deaths };
            if !donors.iter().take(RIVALS).all(|&(_, donor)| self.try_death(donor).is_none()) {
                return deaths;
            }
            self.rooms.remove(largest);
            self.repair(self.on_donor.get(&largest).cloned().unwrap_or_default());
            deaths += 1;
        }
    }

    /// What would be left unrepaired if `donor` died now. This changes nothing.
    fn try_death(&self, donor: Incarnation) -> Shortfall {
        let mut shortfall = Shortfall::default();
        let Some(groups) = self.on_donor.get(&donor) else { return shortfall };
        let mut rooms = self.rooms.clone();
        rooms.remove(donor);
        for (volume, group) in groups.iter().map(|&it| &self.groups[it]) {
            let volume = &self.volumes[*volume];
            let last_copy = usize::from(volume.record.layout.copies()).saturating_sub(1);
            match rooms.relocate(volume, &mut group.clone()) {
                0 => {}
                _ if rooms.usable_donors(volume.record).nth(last_copy).is_none() => {
                    shortfall.lacks_donors = true;
                }
                bytes => shortfall.bytes = shortfall.bytes.saturating_add(bytes),
            }
        }
        shortfall
    }

    /// Gives each of `groups` the slabs that it lacks. Returns true if there was room for all.
    fn repair(&mut self, groups: BTreeSet<usize>) -> bool {
        let mut is_whole = true;
        for index in groups {
            self.count(index, false);
            let (volume, group) = &mut self.groups[index];
            is_whole &= self.rooms.relocate(&self.volumes[*volume], group) == 0;
            self.count(index, true);
        }
        is_whole
    }

    /// Adds the group at `index` to what its donors have if it `is_held`, and else takes it away.
    fn count(&mut self, index: usize, is_held: bool) {
        let Placed { slab_bytes, donors, .. } = &self.groups[index].1;
        for &donor in donors {
            let groups = self.on_donor.entry(donor).or_default();
            let held_bytes = self.held_bytes.entry(donor).or_default();
            if is_held && groups.insert(index) {
                *held_bytes = held_bytes.saturating_add(*slab_bytes);
            } else if !is_held && groups.remove(&index) {
                *held_bytes = held_bytes.saturating_sub(*slab_bytes);
            }
        }
    }
}
