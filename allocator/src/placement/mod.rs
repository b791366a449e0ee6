//! Places a new volume's slabs, in three steps.
//!
//! 1. *Which donors.* Only the cheapest that have room between them count. All borrowers put those
//!    in the same ring, by a hash of their names, and a volume takes the roomiest of the shortest
//!    arcs that it fits in. So only neighbours share a slab, and a few machines that reboot
//!    together seldom have all the copies of anything.
//! 2. *How much each.* One slab after another goes to the donor with the most room left, so that
//!    donors of any sizes run out together. No zone gets more copies than it must.
//! 3. *Which slabs.* The shares are laid end to end, zone by zone, and cut into one row for each
//!    copy. A column is then a slab's donors, and changes only where a share ends.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use swapmeet_protocol::{DonorInfo, Name, Price};
use twox_hash::XxHash64;

/// Copying a GiB stalls somebody for about a second, and should be paid back within ten minutes.
const COST_OF_A_MOVE: f64 = 1.0 / 600.0;

/// The room that one donor has.
#[derive(Clone, Debug)]
pub struct Offer {
    /// Gives it its place in the ring.
    pub name: Name,
    /// Donors in one zone are expected to fail together.
    pub zone: Name,
    /// How many of this volume's slabs it could hold.
    pub free_slabs: u64,
    /// It is in the borrower's zone, and gets only what fits nowhere else.
    pub is_last_resort: bool,
    /// What a GiB is worth to its own host.
    pub ask: Price,
}

impl Offer {
    /// What `donor` has for a volume whose borrower is in `own_zone`.
    pub fn of(donor: &DonorInfo, slab_bytes: u64, own_zone: &Name) -> Self {
        Self {
            name: donor.identity.name.clone(),
            zone: donor.identity.zone.clone(),
            free_slabs: donor.free_bytes / slab_bytes,
            is_last_resort: donor.identity.zone == *own_zone,
            ask: donor.ask,
        }
    }
}

/// Where a volume's slabs go.
#[derive(Debug, PartialEq, Eq)]
pub struct Placement {
    /// For each slab, the offers that hold its copies, by index.
    pub slabs: Vec<Vec<usize>>,
    /// Whether the copies of some slab share a zone.
    pub shares_zones: bool,
}

/// Why a volume does not fit.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlacementError {
    /// Each copy needs a donor of its own.
    #[error("there are fewer donors than copies")]
    TooFewDonors,
    /// The donors lack the room.
    #[error("there is room for only {room_slabs} slabs")]
    TooSmall {
        /// The most slabs that would fit, with all their copies.
        room_slabs: u64,
    },
}

/// One way to try.
struct Attempt<'a> {
    offers: &'a [Offer],
    slabs: u64,
    copies: usize,
    /// The most copies of a slab that one zone may have.
    per_zone: u64,
}

/// Gives each of `slabs` slabs `copies` different donors, in different zones where that fits.
pub fn place(offers: &[Offer], slabs: u64, copies: usize) -> Result<Placement, PlacementError> {
    if offers.len() < copies {
        return Err(PlacementError::TooFewDonors);
    }
    let mut ring: Vec<_> = (0..offers.len()).filter(|&it| offers[it].free_slabs > 0).collect();
    ring.sort_by_cached_key(|&donor| XxHash64::oneshot(0, offers[donor].name.as_str().as_bytes()));
    let preferred: Vec<_> = ring.iter().copied().filter(|&it| !offers[it].is_last_resort).collect();
    for per_zone in 1..=copies as u64 {
        let (attempt, shares_zones) = (Attempt { offers, slabs, copies, per_zone }, per_zone > 1);
        if let Some(donors) = attempt.cheapest(&preferred).or_else(|| attempt.cheapest(&ring)) {
            return Ok(Placement { slabs: attempt.cut(attempt.shares(&donors)), shares_zones });
        }
    }
    let usable = |slabs: u64| offers.iter().map(|it| it.free_slabs.min(slabs)).sum::<u64>();
    let room_slabs = (0..slabs).rfind(|&slabs| usable(slabs) >= slabs * copies as u64);
    Err(PlacementError::TooSmall { room_slabs: room_slabs.unwrap_or(0) })
}

/// Chooses among `offers` for one more copy of a slab whose other copies are in `zones`. Each comes
/// with whether the volume uses that donor already, which keeps its donors few.
pub fn place_copy<'a, T>(
    offers: impl IntoIterator<Item = (T, &'a Offer, bool)>,
    zones: &[&Name],
) -> Option<T> {
    let rank = |(_, offer, is_in_use): &(T, &Offer, bool)| {
        let sharers = zones.iter().filter(|&&zone| *zone == offer.zone).count();
        (
            Reverse(sharers),
            !offer.is_last_resort,
            Reverse(offer.tier()),
            *is_in_use,
            offer.free_slabs,
        )
    };
    offers.into_iter().filter(|(_, offer, _)| offer.free_slabs > 0).max_by_key(rank).map(|it| it.0)
}

/// Whether a firm slab should go `from` a donor with one ask `to` one with another.
pub fn is_worth_moving(from: Price, to: Price) -> bool {
    from.seconds() > to.with_margin().seconds() + COST_OF_A_MOVE
}

impl Offer {
    /// Donors whose asks are too close to move a slab for count as equals.
    fn tier(&self) -> u32 {
        let bounds = std::iter::successors(Some(COST_OF_A_MOVE), |bound| Some(bound * 1.5));
        (0..).zip(bounds).find(|&(_, bound)| self.ask.seconds() < bound).map_or(0, |it| it.0)
    }
}

impl Attempt<'_> {
    fn cheapest(&self, ring: &[usize]) -> Option<Vec<usize>> {
        let tiers = BTreeSet::from_iter(ring.iter().map(|&donor| self.offers[donor].tier()));
        let up_to = |tier| {
            Vec::from_iter(ring.iter().copied().filter(|&it| self.offers[it].tier() <= tier))
        };
        tiers.into_iter().find_map(|tier| self.best_arc(&up_to(tier)))
    }

    fn best_arc(&self, ring: &[usize]) -> Option<Vec<usize>> {
        let arc = |start| ring.iter().copied().cycle().skip(start).take(ring.len());
        // One donor more than it takes lets the shares even out. With one copy it only adds risk.
        let min_length = ring.len().min(self.copies + usize::from(self.copies > 1));
        let rank = |start| {
            let length = self.donors_needed(arc(start))?.max(min_length);
            let free = || arc(start).take(length).map(|donor| self.offers[donor].free_slabs);
            // The roomiest donor is the one that might be left with nobody to share a slab with,
            // so it is worth a somewhat longer arc.
            let shortness = Reverse(length.max(2 * min_length));
            let room = free().fold(0, u64::saturating_add);
            Some((shortness, free().max(), Reverse(length), room, start))
        };
        let (_, _, Reverse(length), _, start) = (0..ring.len()).filter_map(rank).max()?;
        Some(arc(start).take(length).collect())
    }

    /// How many of `donors`, taken in order, have room for the volume.
    fn donors_needed(&self, mut donors: impl Iterator<Item = usize>) -> Option<usize> {
        let (mut held, mut unplaced) = (BTreeMap::new(), self.slabs * self.copies as u64);
        let last = donors.position(|donor| {
            let held = held.entry(&self.offers[donor].zone).or_insert(0);
            let more = self.most(donor).min(self.per_zone * self.slabs - *held);
            *held += more;
            unplaced = unplaced.saturating_sub(more);
            unplaced == 0
        });
        last.map(|last| last + 1)
    }

    /// A donor for every copy of every slab.
    fn shares(&self, donors: &[usize]) -> Vec<usize> {
        let rank = |&it: &usize| (!self.offers[it].is_last_resort, self.offers[it].free_slabs, it);
        let mut roomiest: BinaryHeap<_> = donors.iter().map(rank).collect();
        let (mut held, mut shares) = (BTreeMap::new(), Vec::new());
        while (shares.len() as u64) < self.slabs * self.copies as u64
            && let Some((is_preferred, free, donor)) = roomiest.pop()
        {
            let held = held.entry(&self.offers[donor].zone).or_insert(0);
            let has_room = self.offers[donor].free_slabs - free < self.most(donor);
            if has_room && *held < self.per_zone * self.slabs {
                *held += 1;
                shares.push(donor);
                roomiest.push((is_preferred, free - 1, donor));
            }
        }
        shares
    }

    fn cut(&self, mut shares: Vec<usize>) -> Vec<Vec<usize>> {
        shares.sort_by_key(|&donor| (&self.offers[donor].zone, donor));
        let slabs = shares.len() / self.copies;
        let column = |slab| {
            let mut donors: Vec<_> = shares[slab..].iter().copied().step_by(slabs).collect();
            // Reads prefer a slab's first copy, so the donors take turns at it.
            donors.rotate_left(slab % self.copies);
            donors
        };
        (0..slabs).map(column).collect()
    }

    fn most(&self, donor: usize) -> u64 {
        self.offers[donor].free_slabs.min(self.slabs)
    }
}
