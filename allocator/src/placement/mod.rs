//! Places a new volume's slabs on donors, in three steps.
//!
//! 1. *Which donors.* Only the cheapest donors that together have room are considered. Every
//!    borrower orders those in the same ring, by a hash of their names. A volume takes an *arc*, a
//!    run of neighbours in the ring: the one with the most room among the shortest that it fits in.
//!    So only neighbours share a slab, and a few machines that reboot together seldom hold all the
//!    copies of anything.
//! 2. *How many copies on each.* One copy after another goes to the donor with the most room left,
//!    so that donors of different sizes run out together. No zone gets more copies than it must.
//! 3. *Which slabs.* The donors' shares are laid end to end, zone by zone, and cut into one row for
//!    each copy. Each column then lists one slab's donors, and neighbouring columns differ only
//!    where a share ends.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use swapmeet_protocol::{DonorInfo, Name, Price};
use twox_hash::XxHash64;

/// The least difference in price that pays for moving a slab. Copying a GiB stalls somebody for
/// about a second, which should be paid back within ten minutes.
const COST_OF_A_MOVE: f64 = 1.0 / 600.0;

/// The room that one donor has.
#[derive(Clone, Debug)]
pub struct Offer {
    /// The donor's name, whose hash gives its position in the placement ring.
    pub name: Name,
    /// Donors in one zone are expected to fail together.
    pub zone: Name,
    /// How many of this volume's slabs the donor could hold.
    pub free_slabs: u64,
    /// True if the donor is in the borrower's zone, and so gets only what fits nowhere else.
    pub is_last_resort: bool,
    /// What a GiB is worth to the donor's own host.
    pub ask: Price,
}

impl Offer {
    /// The room and the ask that `donor` has for a volume whose borrower is in `own_zone`.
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
    /// The donors have too little free memory for all copies of the volume's slabs.
    #[error("there is room for only {room_slabs} slabs")]
    TooSmall {
        /// The most slabs that would fit, with all their copies.
        room_slabs: u64,
    },
}

/// One attempt at a placement, with a fixed limit on the copies of a slab in one zone.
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

/// Chooses a donor for one more copy of a slab whose other copies are in `zones`. Each offer comes
/// with the key to return for it, and with whether the volume uses that donor already.
///
/// In order, the choice prefers a zone with fewer copies, a zone other than the borrower's, a lower
/// ask, a donor in use (which keeps the volume's donors few), and more room.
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

/// Whether a slab of swap or of a named volume should move from a donor whose ask is `from` to one
/// whose ask is `to`.
pub fn is_worth_moving(from: Price, to: Price) -> bool {
    from.seconds() > to.with_margin().seconds() + COST_OF_A_MOVE
}

impl Offer {
    /// The price tier of the donor's ask, 0 being the cheapest. Asks in one tier are too close to
    /// justify moving a slab, so their donors count as equally cheap.
    fn tier(&self) -> u32 {
        let bounds = std::iter::successors(Some(COST_OF_A_MOVE), |bound| Some(bound * 1.5));
        (0..).zip(bounds).find(|&(_, bound)| self.ask.seconds() < bound).map_or(0, |it| it.0)
    }
}

impl Attempt<'_> {
    /// Chooses donors from `ring`, using no more expensive a price tier than the volume needs.
    fn cheapest(&self, ring: &[usize]) -> Option<Vec<usize>> {
        let tiers = BTreeSet::from_iter(ring.iter().map(|&donor| self.offers[donor].tier()));
        let up_to = |tier| {
            Vec::from_iter(ring.iter().copied().filter(|&it| self.offers[it].tier() <= tier))
        };
        tiers.into_iter().find_map(|tier| self.best_arc(&up_to(tier)))
    }

    /// Chooses the run of neighbours in `ring` to hold the volume. `None` if it does not fit.
    fn best_arc(&self, ring: &[usize]) -> Option<Vec<usize>> {
        let arc = |start| ring.iter().copied().cycle().skip(start).take(ring.len());
        // One donor more than there are copies lets the shares even out. With a single copy,
        // another donor only adds risk.
        let min_length = ring.len().min(self.copies + usize::from(self.copies > 1));
        let rank = |start| {
            let length = self.donors_needed(arc(start))?.max(min_length);
            let free = || arc(start).take(length).map(|donor| self.offers[donor].free_slabs);
            // Arcs of up to twice the minimum length count as equally short, so that one with the
            // roomiest donor can win. That donor might otherwise be left with room, and no other
            // donor to hold the second copies.
            let shortness = Reverse(length.max(2 * min_length));
            let room = free().fold(0, u64::saturating_add);
            Some((shortness, free().max(), Reverse(length), room, start))
        };
        let (_, _, Reverse(length), _, start) = (0..ring.len()).filter_map(rank).max()?;
        Some(arc(start).take(length).collect())
    }

    /// How many of `donors`, taken in order, are needed to hold the volume. `None` if all are too
    /// few.
    fn donors_needed(&self, mut donors: impl Iterator<Item = usize>) -> Option<usize> {
        let (mut held, mut unplaced) = (BTreeMap::new(), self.slabs * self.copies as u64);
        let last = donors.position(|donor| {
            let held = held.entry(&self.offers[donor].zone).or_insert(0);
            let more = self.max_copies_on(donor).min(self.per_zone * self.slabs - *held);
            *held += more;
            unplaced = unplaced.saturating_sub(more);
            unplaced == 0
        });
        last.map(|last| last + 1)
    }

    /// Decides how many copies each donor holds. A donor appears in the result once for each copy.
    fn shares(&self, donors: &[usize]) -> Vec<usize> {
        let rank = |&it: &usize| (!self.offers[it].is_last_resort, self.offers[it].free_slabs, it);
        let mut roomiest: BinaryHeap<_> = donors.iter().map(rank).collect();
        let (mut held, mut shares) = (BTreeMap::new(), Vec::new());
        while (shares.len() as u64) < self.slabs * self.copies as u64
            && let Some((is_preferred, free, donor)) = roomiest.pop()
        {
            let held = held.entry(&self.offers[donor].zone).or_insert(0);
            let has_room = self.offers[donor].free_slabs - free < self.max_copies_on(donor);
            if has_room && *held < self.per_zone * self.slabs {
                *held += 1;
                shares.push(donor);
                roomiest.push((is_preferred, free - 1, donor));
            }
        }
        shares
    }

    /// Turns `shares` into the list of donors for each slab.
    fn cut(&self, mut shares: Vec<usize>) -> Vec<Vec<usize>> {
        shares.sort_by_key(|&donor| (&self.offers[donor].zone, donor));
        let slabs = shares.len() / self.copies;
        let column = |slab| {
            let mut donors: Vec<_> = shares[slab..].iter().copied().step_by(slabs).collect();
            // Reads prefer a slab's first copy, so rotate the donors to spread the reads.
            donors.rotate_left(slab % self.copies);
            donors
        };
        (0..slabs).map(column).collect()
    }

    /// The most copies that `donor` can hold: its room, and at most one copy of each slab.
    fn max_copies_on(&self, donor: usize) -> u64 {
        self.offers[donor].free_slabs.min(self.slabs)
    }
}
