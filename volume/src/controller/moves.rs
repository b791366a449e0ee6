//! Moves copies off a donor whose own host values the memory clearly more than another's does.
//!
//! The donor sets the pace, since its ask shows the effect of a move only seconds later. Each of its
//! borrowers earns *credit* for its share of that, and spends one on each slab.

use swapmeet_allocator::{Offer, is_worth_moving};
use swapmeet_protocol::Name;
use swapmeet_queue::DonorIndex;

use super::MirrorController;
use super::plan::Candidate;
use crate::map::{Copies, Provisioning};

/// How many may be under way at once.
const MAX_MOVES: usize = 16;

impl MirrorController {
    /// Forgets the moves that are over. Returns whether any donor has credit for another.
    pub(super) fn review_moves(&mut self) -> bool {
        let is_there = |slab, from| {
            let copies = self.map.slab(slab).copies();
            !(copies.current & copies.on(|it| it == from)).is_empty()
        };
        self.moves.retain(|&slab, &mut from| is_there(slab, from));
        self.seated().any(|(_, seat)| seat.credit >= 1.0)
    }

    /// Marks copies as leaving, for which one of `offers` is a better place.
    pub(super) fn start_moves(&mut self, offers: &[Candidate]) {
        for from in self.seats_where(|_, seat| seat.credit >= 1.0) {
            for slab in 0..self.map.geometry.slabs() {
                let copies = self.map.slab(slab).copies();
                let is_settled = copies.provisioning == Provisioning::Offered
                    && copies.live() == self.map.usable(&copies)
                    && copies.current.len() == self.map.geometry.copies().into();
                let is_better =
                    |it: &Candidate| it.lacks(&copies) && self.is_better(&it.offer, from, &copies);
                if is_settled
                    && self.moves.len() < MAX_MOVES
                    && !self.moves.contains_key(&slab)
                    && !copies.on(|it| it == from).is_empty()
                    && offers.iter().any(is_better)
                    && let Some(seat) = self.seats[from.0].as_mut().filter(|it| it.credit >= 1.0)
                {
                    seat.credit -= 1.0;
                    self.moves.insert(slab, from);
                }
            }
        }
    }

    /// Whether `offer` is cheaper than the donor of one of `copies`, and no less safe.
    pub(super) fn is_better(&self, offer: &Offer, from: DonorIndex, copies: &Copies) -> bool {
        let Some(seat) = &self.seats[from.0] else { return false };
        let others = copies
            .each(copies.on(|it| it != from))
            .filter_map(|it| self.seats[it.1.donor.0].as_ref());
        let zones = Vec::from_iter(others.map(|it| &it.identity.zone));
        let is_shared = |zone: &Name| zones.contains(&zone);
        is_worth_moving(seat.ask, offer.ask)
            && !offer.is_last_resort
            && (!is_shared(&offer.zone) || is_shared(&seat.identity.zone))
    }
}
