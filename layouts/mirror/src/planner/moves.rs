//! Moves copies off a donor whose own host values its memory clearly more than another's does.
//!
//! The donor sets the pace, because its ask shows the effect of a move only seconds later. With
//! each renewal it says how much it would like back. A borrower earns *credit* for its share of
//! that, and spends one credit on each slab that it moves.

use swapmeet_allocator::{Offer, is_worth_moving};
use swapmeet_protocol::Name;
use swapmeet_queue::DonorIndex;

use super::{Candidate, Context, MAX_MOVES, Planner};
use crate::map::{Copies, Provisioning};

impl Planner {
    /// Forgets the moves that are over. Returns true if any donor has enough credit (slabs that it
    /// would like back) for another move.
    pub(super) fn review_moves(&mut self, cx: &Context<'_>) -> bool {
        let is_there = |slab, from| {
            let copies = self.map.slab(slab).copies();
            !(copies.current & copies.on(|it| it == from)).is_empty()
        };
        self.moves.retain(|&slab, &mut from| is_there(slab, from));
        cx.donors.iter().any(|(donor, _)| self.has_credit(donor))
    }

    /// Marks copies as leaving if one of `candidates` is a better place for them.
    pub(super) fn start_moves(&mut self, candidates: &[Candidate], cx: &Context<'_>) {
        for from in cx.donors.select(|donor, _| self.has_credit(donor)) {
            for slab in 0..self.map.geometry.slabs() {
                let copies = self.map.slab(slab).copies();
                let is_steady = copies.provisioning == Provisioning::Offered
                    && copies.live() == self.map.usable(&copies)
                    && copies.current.len() == self.wanted_copies();
                let is_better = |it: &Candidate| {
                    it.lacks(&copies) && self.is_better(&it.offer, from, &copies, cx)
                };
                if is_steady
                    && self.moves.len() < MAX_MOVES
                    && !self.moves.contains_key(&slab)
                    && !copies.on(|it| it == from).is_empty()
                    && candidates.iter().any(is_better)
                    && self.has_credit(from)
                {
                    self.reclaims[from.0].credit -= 1.0;
                    self.moves.insert(slab, from);
                }
            }
        }
    }

    /// True if `offer` is cheaper than donor `from`, and moving there puts no more of `copies` in
    /// one zone.
    pub(super) fn is_better(
        &self,
        offer: &Offer,
        from: DonorIndex,
        copies: &Copies,
        cx: &Context<'_>,
    ) -> bool {
        let Some(entry) = cx.donors.get(from) else { return false };
        let others =
            copies.each(copies.on(|it| it != from)).filter_map(|(_, it)| cx.donors.get(it.donor));
        let zones = Vec::from_iter(others.map(|other| &other.identity().zone));
        let is_shared = |zone: &Name| zones.contains(&zone);
        is_worth_moving(self.reclaims[from.0].ask, offer.ask)
            && !offer.is_last_resort
            && (!is_shared(&offer.zone) || is_shared(&entry.identity().zone))
    }

    fn has_credit(&self, donor: DonorIndex) -> bool {
        self.reclaims[donor.0].credit >= 1.0
    }
}
