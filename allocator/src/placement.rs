//! Places a new volume's slabs.
//!
//! Each slab goes to the domains with the most room left, which fits whatever can fit. The domains
//! are zones if they suffice, and single donors otherwise.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use swapmeet_protocol::Name;

/// The room that one donor has.
#[derive(Clone, Debug)]
pub struct Offer {
    /// Donors in one zone are expected to fail together.
    pub zone: Name,
    /// How many of this volume's slabs it could hold.
    pub free_slabs: u64,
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

/// Gives each of `slabs` slabs `copies` different donors, in different zones where that fits.
pub fn place(offers: &[Offer], slabs: u64, copies: usize) -> Result<Placement, PlacementError> {
    if offers.len() < copies {
        return Err(PlacementError::TooFewDonors);
    }
    let mut zones = BTreeMap::<&Name, Vec<usize>>::new();
    for (index, offer) in offers.iter().enumerate() {
        zones.entry(&offer.zone).or_default().push(index);
    }
    let by_zone = fill(offers, zones.into_values().collect(), slabs, copies);
    if by_zone.len() as u64 == slabs {
        return Ok(Placement { slabs: by_zone, shares_zones: false });
    }
    let by_donor =
        fill(offers, (0..offers.len()).map(|index| vec![index]).collect(), slabs, copies);
    if by_donor.len() as u64 == slabs {
        return Ok(Placement { slabs: by_donor, shares_zones: true });
    }
    Err(PlacementError::TooSmall { room_slabs: by_donor.len() as u64 })
}

/// Places up to `slabs` slabs, with no two copies in one of `domains`.
fn fill(
    offers: &[Offer],
    mut domains: Vec<Vec<usize>>,
    slabs: u64,
    copies: usize,
) -> Vec<Vec<usize>> {
    // No donor can use more room than one copy of everything, and beyond that all are equal.
    let mut free: Vec<u64> = offers.iter().map(|offer| offer.free_slabs.min(slabs)).collect();
    let mut placed = Vec::new();
    while (placed.len() as u64) < slabs {
        domains.sort_by_key(|donors| Reverse(donors.iter().map(|&donor| free[donor]).sum::<u64>()));
        let roomiest = |donors: &Vec<usize>| donors.iter().copied().max_by_key(|&d| free[d]);
        let mut chosen: Vec<usize> =
            domains.iter().take(copies).filter_map(roomiest).filter(|&d| free[d] > 0).collect();
        if chosen.len() < copies {
            break;
        }
        chosen.iter().for_each(|&donor| free[donor] -= 1);
        // Reads prefer a slab's first copy, so the donors take turns at it.
        chosen.sort_unstable();
        chosen.rotate_left(placed.len() % copies);
        placed.push(chosen);
    }
    placed
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn offers(rooms: &[(&str, u64)]) -> Vec<Offer> {
        let offer =
            |&(zone, free_slabs): &(&str, u64)| Offer { zone: Name::lossy(zone), free_slabs };
        rooms.iter().map(offer).collect()
    }

    fn held(placement: &Placement, donor: usize) -> u64 {
        placement.slabs.iter().filter(|slab| slab.contains(&donor)).count() as u64
    }

    #[test]
    fn equal_donors_get_equal_shares() {
        let placement = place(&offers(&[("a", 99), ("b", 99), ("c", 99)]), 30, 2).unwrap();
        assert_eq!([0, 1, 2].map(|donor| held(&placement, donor)), [20; 3]);
    }

    #[test]
    fn copies_share_a_zone_only_when_they_must() {
        let pool = offers(&[("a", 50), ("a", 50), ("b", 10)]);
        let apart = place(&pool, 10, 2).unwrap();
        assert!(!apart.shares_zones && held(&apart, 2) == 10);
        assert!(place(&pool, 11, 2).unwrap().shares_zones);
    }

    #[test]
    fn each_copy_needs_a_donor() {
        assert_eq!(place(&offers(&[("a", 99)]), 1, 2), Err(PlacementError::TooFewDonors));
    }

    #[test]
    fn whatever_can_fit_does_and_a_refusal_says_how_much_that_is() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..500 {
            let copies = rng.usize(1..=4);
            let rooms: Vec<_> = (0..rng.usize(copies..8))
                .map(|_| (["a", "b", "c"][rng.usize(..3)], rng.u64(..40)))
                .collect();
            let usable = |slabs: u64| rooms.iter().map(|room| room.1.min(slabs)).sum::<u64>();
            let most = (0..300).rfind(|&slabs| usable(slabs) >= slabs * copies as u64).unwrap();

            let placement = place(&offers(&rooms), most, copies).unwrap();
            for slab in &placement.slabs {
                assert_eq!(slab.iter().collect::<BTreeSet<_>>().len(), copies);
            }
            assert!((0..rooms.len()).all(|donor| held(&placement, donor) <= rooms[donor].1));
            assert_eq!(
                place(&offers(&rooms), most + rng.u64(1..99), copies),
                Err(PlacementError::TooSmall { room_slabs: most })
            );
        }
    }
}
