//! Placement keeps copies apart, uses few donors for a volume, and wastes no room.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;

/// Makes an offer from each pair of a zone and its free slabs. The zone `own` is the borrower's.
fn offers(rooms: impl IntoIterator<Item = (impl AsRef<str>, u64)>) -> Vec<Offer> {
    let offers = rooms.into_iter().enumerate().map(|(number, (zone, free_slabs))| Offer {
        name: Name::lossy(&format!("node{number}")),
        zone: Name::lossy(zone.as_ref()),
        free_slabs,
        is_last_resort: zone.as_ref() == "own",
        ask: Price::ZERO,
    });
    offers.collect()
}

fn hosts(rooms: impl IntoIterator<Item = u64>) -> Vec<Offer> {
    offers(rooms.into_iter().enumerate().map(|(host, room)| (host.to_string(), room)))
}

fn held(placement: &Placement, donor: usize) -> u64 {
    placement.slabs.iter().filter(|slab| slab.contains(&donor)).count() as u64
}

fn groups(placement: &Placement) -> BTreeSet<BTreeSet<usize>> {
    placement.slabs.iter().map(|slab| slab.iter().copied().collect()).collect()
}

/// Places a volume of two copies, and takes its room from the pool.
fn take(pool: &mut [Offer], slabs: u64) -> Option<Placement> {
    let placement = place(pool, slabs, 2).ok()?;
    placement.slabs.iter().flatten().for_each(|&donor| pool[donor].free_slabs -= 1);
    Some(placement)
}

/// The most slabs that any placement could give all their copies.
fn most_that_fit(pool: &[Offer], copies: u64) -> u64 {
    let usable = |slabs: u64| pool.iter().map(|offer| offer.free_slabs.min(slabs)).sum::<u64>();
    (0..=usable(u64::MAX)).rfind(|&slabs| usable(slabs) >= slabs * copies).unwrap()
}

#[test]
fn equal_donors_get_equal_shares() {
    let placement = place(&hosts([99; 3]), 30, 2).unwrap();
    assert_eq!([0, 1, 2].map(|donor| held(&placement, donor)), [20; 3]);
}

#[test]
fn copies_share_a_zone_only_when_they_must() {
    let pool = offers([("a", 50), ("a", 50), ("b", 10)]);
    let apart = place(&pool, 10, 2).unwrap();
    assert!(!apart.shares_zones && held(&apart, 2) == 10);
    assert!(place(&pool, 11, 2).unwrap().shares_zones);
}

#[test]
fn with_fewer_zones_than_copies_every_zone_still_gets_one() {
    let pool = offers([("a", 99), ("a", 99), ("a", 99), ("b", 10)]);
    assert_eq!(held(&place(&pool, 10, 3).unwrap(), 3), 10);
}

#[test]
fn the_borrowers_zone_gets_only_what_fits_nowhere_else() {
    let pool = offers([("own", 999), ("a", 20), ("b", 20)]);
    assert_eq!(held(&place(&pool, 20, 2).unwrap(), 0), 0);
    assert_eq!(held(&place(&pool, 21, 2).unwrap(), 0), 2);
}

#[test]
fn a_new_copy_goes_to_another_zone_then_to_a_donor_in_use_then_to_the_roomiest() {
    let pool = offers([("a", 99), ("own", 99), ("b", 9), ("c", 5), ("d", 1), ("e", 0)]);
    let best_of = |count| {
        let offers = pool[..count].iter().enumerate().map(|(n, offer)| (n, offer, n >= 4));
        place_copy(offers, &[&Name::lossy("a")])
    };
    assert_eq!([0, 1, 2, 4, 6].map(best_of), [None, Some(0), Some(1), Some(2), Some(4)]);
}

#[test]
fn each_copy_needs_a_donor() {
    assert_eq!(place(&hosts([99]), 1, 2), Err(PlacementError::TooFewDonors));
}

#[test]
fn a_volume_uses_few_donors_in_few_groups() {
    let pool = hosts([100; 60]);
    for (slabs, most_donors) in [(8, 3), (100, 3), (500, 10), (1020, 21)] {
        let placement = place(&pool, slabs, 2).unwrap();
        let donors = placement.slabs.iter().flatten().collect::<BTreeSet<_>>().len();
        assert!(donors <= most_donors && groups(&placement).len() <= donors, "{slabs} slabs");
    }
}

#[test]
fn in_a_large_pool_few_pairs_of_donors_share_anything() {
    let (mut pool, mut rng) = (hosts([1000; 100]), Rng::with_seed(4));
    let mut pairs = BTreeSet::new();
    for _ in 0..400 {
        pairs.extend(groups(&take(&mut pool, rng.u64(8..200)).unwrap()));
    }
    // A pool of 100 donors has 4950 possible pairs.
    assert!(pairs.len() <= 250, "{} pairs", pairs.len());
}

#[test]
fn one_volume_after_another_fills_donors_of_unequal_sizes() {
    let mut rng = Rng::with_seed(5);
    for _ in 0..100 {
        let mut pool = hosts((0..rng.usize(2..12)).map(|_| 32 << rng.u8(..6)));
        let (possible, mut placed) = (most_that_fit(&pool, 2), 0);
        while take(&mut pool, 8).is_some() {
            placed += 8;
        }
        assert!(placed + 8 >= possible * 95 / 100, "{placed} of {possible}: {pool:?}");
    }
}

#[test]
fn whatever_can_fit_does_and_a_refusal_says_how_much_that_is() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..500 {
        let copies = rng.usize(1..=4);
        let donors = 0..rng.usize(copies..8);
        let pool = offers(donors.map(|_| (["a", "b", "c", "own"][rng.usize(..4)], rng.u64(1..40))));
        let most = most_that_fit(&pool, copies as u64);
        for slabs in [most, rng.u64(1..=most)] {
            let placement = place(&pool, slabs, copies).unwrap();
            assert_eq!(placement.slabs.len() as u64, slabs);
            for group in groups(&placement) {
                let zones: BTreeSet<_> = group.iter().map(|&donor| &pool[donor].zone).collect();
                assert!(group.len() == copies && (zones.len() == copies || placement.shares_zones));
            }
            assert!((0..pool.len()).all(|donor| held(&placement, donor) <= pool[donor].free_slabs));
        }
        let refusal = PlacementError::TooSmall { room_slabs: most };
        assert_eq!(place(&pool, most + rng.u64(1..99), copies), Err(refusal));
    }
}

#[test]
fn the_cheapest_donors_that_have_room_are_used_evenly() {
    let mut offers = hosts([100; 5]);
    for (offer, ask) in offers.iter_mut().zip([0.9, 0.0, 0.05, 0.0001, 0.0]) {
        offer.ask = Price::new(ask);
    }
    for (slabs, shares) in [(90, [0, 60, 0, 60, 60]), (160, [0, 80, 80, 80, 80])] {
        let placement = place(&offers, slabs, 2).unwrap();
        assert_eq!([0, 1, 2, 3, 4].map(|donor| held(&placement, donor)), shares);
    }
    let others = [0, 2].map(|donor| (donor, &offers[donor], donor == 0));
    assert_eq!(place_copy(others, &[]), Some(2));
}
