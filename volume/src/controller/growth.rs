//! The slabs that swap has only while it needs them.
//!
//! A slab that is wanted lacks all its copies, and gets them as any other that lacks one. It is
//! offered only when it has them.

use std::ops::Range;
use std::time::Instant;

use swapmeet_protocol::{Demand, Price};
use swapmeet_queue::DonorIndex;

use super::MirrorController;
use super::plan::Candidate;
use super::seat::{DonorEntry, PendingRpc};
use crate::map::{Copies, CopySet, Provisioning, Slab};

impl MirrorController {
    /// Bids for the slabs in `bytes`. Returns whether they all have their copies, and are offered.
    pub fn occupy(&mut self, bytes: Range<u64>, bid: Price) -> bool {
        let (slabs, copies) = (self.map.geometry.slabs_of(bytes), self.map.geometry.copies());
        for slab in slabs
            .clone()
            .filter(|&it| self.map.slab(it).copies().provisioning == Provisioning::Vacant)
        {
            self.map.erase(slab);
            self.map.slab(slab).set_provisioning(Provisioning::Wanted);
        }
        let is_whole = |slab| self.map.usable(&self.map.slab(slab).copies()).len() >= copies.into();
        let is_ready = slabs.clone().all(is_whole);
        let bytes = slabs.len() as u64 * self.map.geometry.slab_bytes();
        self.demand = (!is_ready).then_some(Demand { bid, bytes });
        slabs
            .filter(|_| is_ready)
            .for_each(|slab| self.map.slab(slab).set_provisioning(Provisioning::Offered));
        is_ready
    }

    /// Gives up the slabs in `bytes`, and whatever they hold.
    pub fn vacate(&mut self, bytes: Range<u64>) {
        for number in self.map.geometry.slabs_of(bytes) {
            let slab = self.map.slab(number);
            if slab.copies().provisioning == Provisioning::Vacant {
                continue;
            }
            self.demand = None;
            slab.set_provisioning(Provisioning::Vacant);
            slab.drop_unoffered(CopySet::ALL);
            self.map.erase(number);
        }
    }

    /// Whether more grants for growth can be had before the next record, which would hold them up.
    pub(super) fn is_gathering(&self, wishes: &[(DonorIndex, usize)], now: Instant) -> bool {
        let is_wanted = |slab| self.map.slab(slab).copies().provisioning == Provisioning::Wanted;
        let is_granting = |(donor, seat): (DonorIndex, &DonorEntry)| match seat.errand {
            _ if seat.is_unresponsive(now) => false,
            Some(PendingRpc::Grant { slab }) => is_wanted(slab),
            _ => {
                wishes.iter().find(|it| it.0 == donor).is_some_and(|it| self.can_grant(it.0, it.1))
            }
        };
        wishes.iter().all(|wish| is_wanted(wish.1)) && self.seated().any(is_granting)
    }

    /// What a new copy of `slab` is worth.
    pub(super) fn bid_for(&self, slab: usize) -> Price {
        match self.map.slab(slab).copies().provisioning {
            Provisioning::Offered => Price::FIRM,
            Provisioning::Wanted | Provisioning::Vacant => {
                self.demand.map_or(Price::LEAST, |demand| demand.bid)
            }
        }
    }

    /// What donors should keep for it. Room that is too little for it is left to lower bidders.
    pub(super) fn standing_demand(&self) -> Option<Demand> {
        self.demand.filter(|_| !self.market.is_too_small)
    }

    /// Whether `offers` have room for all that is wanted. Part of it would be of no use, and two
    /// volumes that each held a part could wait for each other, so then it gives up what it has.
    pub(super) fn can_grow(&mut self, offers: &[Candidate], is_informed: bool) -> bool {
        let wanted =
            || self.map.slabs().filter(|slab| slab.copies().provisioning == Provisioning::Wanted);
        let lack =
            |it: &Copies| u64::from(self.map.geometry.copies()).saturating_sub(it.live().len());
        let short = Vec::from_iter(wanted().map(Slab::copies).filter(|it| lack(it) > 0));
        let could_take = |donor: &Candidate| {
            donor.offer.free_slabs.min(short.iter().filter(|it| donor.lacks(it)).count() as u64)
        };
        let room: u64 = offers.iter().map(could_take).sum();
        let has_room = room >= short.iter().map(lack).sum();
        self.market.is_too_small = is_informed && room > 0 && !has_room;
        if !has_room && is_informed && self.market.busy_slabs == 0 {
            wanted().for_each(|slab| slab.drop_unoffered(CopySet::ALL));
        }
        has_room
    }
}
