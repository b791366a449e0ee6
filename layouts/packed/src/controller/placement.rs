//! Chooses the shapes and the donors of new groups.
//!
//! In order, a group prefers: no more of its slabs in one zone than it has parity; donors that are
//! cheap, and outside the borrower's zone; the widest stripes; and slabs of the ideal size.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use swapmeet_allocator::{Offer, is_worth_moving, place_copy};
use swapmeet_protocol::limits::SLAB_BYTES;
use swapmeet_protocol::{DonorInfo, GroupShape, Kind, Name, Price};

use crate::spec::PackedSpec;

/// A volume's slabs are about as large as lets it have this many groups. More groups would follow
/// the volume's needs more closely, but each costs a round of grants and a longer record.
const IDEAL_GROUPS: u64 = 16;
/// A wider group is preferred unless its slabs would be more than this many times too small.
const MAX_SHRINK: u64 = 8;

/// A donor that could take slabs.
#[derive(Clone)]
pub(crate) struct Candidate {
    /// The number by which the caller knows the donor.
    pub(crate) key: usize,
    /// The donor's room, in the volume's smallest slabs.
    offer: Offer,
    is_in_use: bool,
}

/// One new group.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    pub(crate) shape: GroupShape,
    /// The [`Candidate::key`] of each donor, the most preferred first.
    donors: Vec<usize>,
    /// True if the loss of one zone could lose data.
    pub(crate) shares_zones: bool,
}

/// Chooses groups among some donors, and deducts each from their room.
#[derive(Clone)]
pub(crate) struct Placer {
    spec: PackedSpec,
    candidates: Vec<Candidate>,
    /// The strips of data that the volume is to have in all, which sets the ideal size of a slab.
    total_strips: u64,
}

impl Candidate {
    /// The room of `donor` for a volume of this `kind`, whose borrower is in `own_zone`. `None` if
    /// the volume may not use the donor: swap never goes to its own zone.
    pub(crate) fn new(
        key: usize,
        donor: &DonorInfo,
        is_in_use: bool,
        spec: &PackedSpec,
        (kind, own_zone): (Kind, &Name),
    ) -> Option<Self> {
        let offer = Offer::of(donor, spec.min_slab_bytes(), own_zone);
        (!offer.is_last_resort || kind != Kind::Swap).then_some(Self { key, offer, is_in_use })
    }

    pub(crate) fn ask(&self) -> Price {
        self.offer.ask
    }
}

impl Placement {
    /// The donor of each column, if the group gets this `number`. The columns rotate from one
    /// number to the next, because a donor that only ever held parity would serve no reads.
    pub(crate) fn columns(&self, number: usize) -> Vec<usize> {
        let mut donors = self.donors.clone();
        donors.rotate_left(number % self.donors.len());
        donors
    }

    /// The memory that the group takes on all its donors.
    pub(crate) fn held_bytes(&self) -> u64 {
        self.donors.len() as u64 * self.shape.slab_bytes
    }

    /// How many strips of data the group has room for.
    pub(crate) fn strips(&self, spec: &PackedSpec) -> u64 {
        u64::from(self.shape.data) * self.shape.slab_bytes / spec.strip_bytes as u64
    }
}

/// The size of slab for a group with `data` columns of data, in a volume of `total_strips`.
pub(crate) fn ideal_slab_bytes(spec: &PackedSpec, total_strips: u64, data: u8) -> u64 {
    let bytes = total_strips * spec.strip_bytes as u64 / (IDEAL_GROUPS * u64::from(data));
    1 << bytes.clamp(spec.min_slab_bytes(), *SLAB_BYTES.end()).ilog2()
}

impl Placer {
    pub(crate) fn new(spec: PackedSpec, candidates: Vec<Candidate>, total_strips: u64) -> Self {
        Self { spec, candidates, total_strips }
    }

    /// How many donors there are to choose from, with room or without.
    pub(crate) fn donor_count(&self) -> usize {
        self.candidates.len()
    }

    /// True if the donor with this `key` is in the borrower's own zone.
    pub(crate) fn is_last_resort(&self, key: usize) -> bool {
        self.candidates.iter().any(|it| it.key == key && it.offer.is_last_resort)
    }

    /// This placer with only the donors that pass `test`.
    pub(crate) fn only(mut self, test: impl Fn(&Candidate) -> bool) -> Self {
        self.candidates.retain(test);
        self
    }

    /// This placer, limited so that its widest group takes at most `bytes` in all.
    pub(crate) fn within(mut self, bytes: u64) -> Self {
        let width = self.spec.max_width().min(self.candidates.len()).max(1) as u64;
        let slabs = bytes / width / self.spec.min_slab_bytes();
        self.candidates
            .iter_mut()
            .for_each(|it| it.offer.free_slabs = it.offer.free_slabs.min(slabs));
        self
    }

    /// This placer, limited so that a group takes at most `most` donors that are not in use yet.
    /// A group with more new donors than the donor table has room for could never be formed.
    pub(crate) fn with_new_donors(mut self, most: usize) -> Self {
        if most < self.spec.max_width() {
            self.candidates.sort_by_key(|Candidate { offer, is_in_use, .. }| {
                let room = offer.free_slabs;
                (!is_in_use, room == 0, offer.is_last_resort, offer.ask, Reverse(room))
            });
            let in_use = self.candidates.iter().filter(|it| it.is_in_use).count();
            self.candidates.truncate(in_use + most);
        }
        self
    }

    /// Groups with this much `parity` that have room for `strips` of data, or as many such groups
    /// as fit. The plan also ends at the first group that `accept` refuses.
    pub(crate) fn plan(
        mut self,
        strips: u64,
        parity: u8,
        accept: impl Fn(&Placement) -> bool,
    ) -> Vec<Placement> {
        let (mut plan, mut planned) = (Vec::new(), 0);
        while planned < strips
            && plan.len() < self.spec.max_groups()
            && let Some(group) = self.choose(parity).filter(&accept)
        {
            let slabs = group.shape.slab_bytes / self.spec.min_slab_bytes();
            for donor in self.candidates.iter_mut().filter(|it| group.donors.contains(&it.key)) {
                (donor.offer.free_slabs, donor.is_in_use) = (donor.offer.free_slabs - slabs, true);
            }
            planned += group.strips(&self.spec);
            plan.push(group);
        }
        plan
    }

    /// The key of a donor for one more slab of a group whose other slabs are in `zones`. Only
    /// donors whose keys pass `test` are considered.
    pub(crate) fn one_slab(
        &self,
        slab_bytes: u64,
        zones: &[&Name],
        test: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let slabs = slab_bytes / self.spec.min_slab_bytes();
        let fit = self.candidates.iter().filter(|it| it.offer.free_slabs >= slabs && test(it.key));
        place_copy(fit.map(|it| (it.key, &it.offer, it.is_in_use)), zones)
    }

    fn choose(&self, parity: u8) -> Option<Placement> {
        let with_room = Vec::from_iter(self.candidates.iter().filter(|it| it.offer.free_slabs > 0));
        let elsewhere =
            Vec::from_iter(with_room.iter().copied().filter(|it| !it.offer.is_last_resort));
        // A donor is cheap unless a slab would soon be moved off it to the narrowest group's
        // donors.
        let mut asks = Vec::from_iter(elsewhere.iter().map(|it| it.offer.ask));
        asks.sort_unstable();
        let is_cheap = |it: &&Candidate| {
            asks.get(usize::from(parity)).is_some_and(|&ask| !is_worth_moving(it.offer.ask, ask))
        };
        let cheap = Vec::from_iter(elsewhere.iter().copied().filter(is_cheap));

        let zone_limits = [Some(usize::from(parity)).filter(|&it| it > 0), Some(usize::MAX)];
        zone_limits.into_iter().flatten().find_map(|per_zone| {
            [&cheap, &elsewhere, &with_room].into_iter().find_map(|donors| {
                let widest = |max_shrink| self.widest(donors, parity, per_zone, max_shrink);
                widest(MAX_SHRINK).or_else(|| widest(u64::MAX))
            })
        })
    }

    /// The widest group on `donors` whose slabs are at most `max_shrink` times too small.
    fn widest(
        &self,
        donors: &[&Candidate],
        parity: u8,
        per_zone: usize,
        max_shrink: u64,
    ) -> Option<Placement> {
        let most_data = self.spec.max_data_strips().min(donors.len().checked_sub(parity.into())?);
        (1..=u8::try_from(most_data).ok()?).rev().find_map(|data| {
            let ideal = ideal_slab_bytes(&self.spec, self.total_strips, data);
            let smallest = (ideal / max_shrink).max(self.spec.min_slab_bytes());
            let sizes = std::iter::successors(Some(ideal), |bytes| Some(bytes / 2));
            sizes.take_while(|&bytes| bytes >= smallest).find_map(|slab_bytes| {
                self.fill(donors, GroupShape { data, parity, slab_bytes }, per_zone)
            })
        })
    }

    /// Picks a donor for each column of `shape`, with at most `per_zone` of them in one zone.
    fn fill(&self, donors: &[&Candidate], shape: GroupShape, per_zone: usize) -> Option<Placement> {
        let slabs = shape.slab_bytes / self.spec.min_slab_bytes();
        // The donors with the most room come first, so that all run out together. One that is in
        // use counts a quarter more, which keeps the volume's donors few in a large pool.
        let weighted = |it: &&Candidate| {
            let bonus = if it.is_in_use { it.offer.free_slabs / 4 } else { 0 };
            (it.key, Offer { free_slabs: it.offer.free_slabs + bonus, ..it.offer.clone() })
        };
        let offers =
            Vec::from_iter(donors.iter().filter(|it| it.offer.free_slabs >= slabs).map(weighted));
        let (mut keys, mut zones) = (Vec::new(), Vec::<&Name>::new());
        for _ in 0..shape.data + shape.parity {
            let in_zone = |offer: &Offer| zones.iter().filter(|&&zone| *zone == offer.zone).count();
            let left = offers
                .iter()
                .filter(|(key, offer)| !keys.contains(key) && in_zone(offer) < per_zone);
            let (key, offer) = place_copy(left.map(|it| (it, &it.1, false)), &zones)?;
            keys.push(*key);
            zones.push(&offer.zone);
        }
        let shares_zones = per_zone == usize::MAX
            && shape.parity > 0
            && BTreeSet::from_iter(&zones).len() < zones.len();
        Some(Placement { shape, donors: keys, shares_zones })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::Codec;

    /// The plan for 1 GiB of data, on donors that each have a zone, MiB of room and an ask.
    fn plan(copies: u8, donors: &[(&str, u64, f64)]) -> Vec<Placement> {
        let spec = PackedSpec::new(16 << 20, 1 << 30, copies, Codec::None).unwrap();
        let candidate = |(key, &(zone, mib, ask)): (usize, &(&str, u64, f64))| {
            let (name, zone) = (Name::lossy(&format!("donor{key}")), Name::lossy(zone));
            let ask = Price::new(ask);
            let offer = Offer { name, zone, free_slabs: mib / 2, is_last_resort: false, ask };
            Candidate { key, offer, is_in_use: false }
        };
        let candidates = donors.iter().enumerate().map(candidate).collect();
        Placer::new(spec, candidates, 8192).plan(8192, spec.parity(), |_| true)
    }

    fn shape(group: &Placement) -> (u8, u8) {
        (group.shape.data, group.shape.parity)
    }

    const ZONES: [&str; 12] = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"];

    #[test]
    fn stripes_are_as_wide_as_the_donors_allow() {
        let on = |copies, count| shape(&plan(copies, &ZONES.map(|it| (it, 4096, 0.0))[..count])[0]);
        assert_eq!([2, 3, 6, 12].map(|it| on(2, it)), [(1, 1), (2, 1), (4, 1), (4, 1)]);
        assert_eq!([on(1, 6), on(3, 3), on(3, 12), on(4, 12)], [(1, 0), (1, 2), (8, 2), (8, 3)]);
        assert!(plan(3, &[("a", 4096, 0.0), ("b", 4096, 0.0)]).is_empty());
    }

    #[test]
    fn equal_donors_take_turns_to_hold_the_parity() {
        let plan = plan(2, &ZONES.map(|it| (it, 4096, 0.0))[..5]);
        let with_parity = BTreeSet::from_iter((0..5).map(|number| plan[number].columns(number)[4]));
        assert_eq!(with_parity.len(), 5);
    }

    #[test]
    fn a_stripe_is_narrower_where_that_lets_it_survive_a_zone() {
        let three_zones = plan(2, &["a", "a", "b", "b", "c", "c"].map(|it| (it, 4096, 0.0)));
        assert!(three_zones.iter().all(|it| shape(it) == (2, 1) && !it.shares_zones));
        let one_zone = plan(2, &[("a", 4096, 0.0); 6]);
        assert!(one_zone.iter().all(|it| shape(it) == (4, 1) && it.shares_zones));
    }

    #[test]
    fn a_group_takes_no_more_new_donors_than_the_table_has_room_for() {
        let spec = PackedSpec::new(16 << 20, 1 << 30, 2, Codec::None).unwrap();
        // Donors 0 to 5 are in use, and the rest have far more room.
        let candidate = |(key, zone): (usize, &str)| {
            let (name, is_in_use) = (Name::lossy(zone), key < 6);
            let free_slabs = if is_in_use { 100 } else { 1000 + key as u64 };
            let (zone, ask) = (name.clone(), Price::ZERO);
            let offer = Offer { name, zone, free_slabs, is_last_resort: false, ask };
            Candidate { key, offer, is_in_use }
        };
        let placer = Placer::new(spec, ZONES.into_iter().enumerate().map(candidate).collect(), 64);
        for vacancies in 0..=5 {
            let group = &placer.clone().with_new_donors(vacancies).plan(1, 1, |_| true)[0];
            let new_donors = group.donors.iter().filter(|&&key| key >= 6).count();
            assert_eq!((shape(group), new_donors), ((4, 1), vacancies));
        }
    }

    #[test]
    fn a_pool_is_filled_evenly_and_a_costly_donor_last() {
        let plan_bytes = |plan: Vec<Placement>| {
            plan.iter().map(|it| u64::from(it.shape.data) * it.shape.slab_bytes).sum::<u64>()
        };
        // Six donors of 200 MiB could hold 960 MiB at 4+1.
        assert!(plan_bytes(plan(2, &ZONES.map(|it| (it, 200, 0.0))[..6])) >= 930 << 20);
        let costly =
            plan(2, &[("a", 4096, 0.0), ("b", 4096, 0.0), ("c", 4096, 0.0), ("d", 9999, 1.0)]);
        assert!(costly.iter().all(|it| shape(it) == (2, 1) && !it.donors.contains(&3)));
    }
}
