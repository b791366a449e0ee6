//! The slabs that growing swap has only while it needs them.
//!
//! ```text
//! Vacant ──occupy──▶ Wanted ──it has all its copies──▶ Offered
//!    ▲─────────────────┴────────────vacate────────────────┘
//! ```
//!
//! A wanted slab lacks all its copies, and gets them as any other slab that lacks one does.

use std::ops::Range;

use swapmeet_protocol::{Demand, Price};
use swapmeet_volume::GrowthRoom;

use super::{Candidate, Planner};
use crate::map::{Copies, CopySet, Provisioning, Slab};

impl Planner {
    /// Bids for the slabs in `bytes`. Returns whether they all have their copies, so that the
    /// kernel may write to them.
    pub(crate) fn occupy(&mut self, bytes: Range<u64>, bid: Price) -> bool {
        let (slabs, copies) = (self.map.geometry.slabs_of(bytes), self.map.geometry.copies());
        for slab in slabs
            .clone()
            .filter(|&it| self.map.slab(it).copies().provisioning == Provisioning::Vacant)
        {
            self.map.erase(slab);
            self.map.slab(slab).set_provisioning(Provisioning::Wanted);
        }
        let has_all_copies =
            |slab| self.map.usable(&self.map.slab(slab).copies()).len() >= copies.into();
        let is_ready = slabs.clone().all(has_all_copies);
        let bytes = slabs.len() as u64 * self.map.geometry.slab_bytes();
        self.demand = (!is_ready).then_some(Demand { bid, bytes });
        slabs
            .filter(|_| is_ready)
            .for_each(|slab| self.map.slab(slab).set_provisioning(Provisioning::Offered));
        is_ready
    }

    /// Gives up the slabs in `bytes`, and whatever they hold.
    pub(crate) fn vacate(&mut self, bytes: Range<u64>) {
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

    /// The bid for a new copy of `slab`. A slab that holds data outbids everything.
    pub(crate) fn bid_for(&self, slab: usize) -> Price {
        match self.map.slab(slab).copies().provisioning {
            Provisioning::Offered => Price::FIRM,
            Provisioning::Wanted | Provisioning::Vacant => {
                self.demand.map_or(Price::LEAST, |demand| demand.bid)
            }
        }
    }

    /// The room that donors should keep for this swap to grow into. `None` if swap is not bidding,
    /// or if the pool has too little room for the growth anyway, which leaves that room to lower
    /// bidders.
    pub(crate) fn standing_demand(&self) -> Option<Demand> {
        self.demand.filter(|_| !self.is_room_too_small)
    }

    /// True if `candidates` have room for every *wanted* slab, which is one that swap is growing
    /// into, and `growth_room` allows that much. If not, and `is_certain` says that no donor's
    /// answer is missing, the volume gives up the copies of its wanted slabs. Part of an area is of
    /// no use, and two volumes that each held a part could wait for each other for ever.
    pub(super) fn can_grow(
        &mut self,
        candidates: &[Candidate],
        growth_room: GrowthRoom,
        is_certain: bool,
    ) -> bool {
        let wanted =
            || self.map.slabs().filter(|slab| slab.copies().provisioning == Provisioning::Wanted);
        let lack =
            |it: &Copies| u64::from(self.map.geometry.copies()).saturating_sub(it.live().len());
        let short = Vec::from_iter(wanted().map(Slab::copies).filter(|it| lack(it) > 0));
        let could_take = |donor: &Candidate| {
            donor.offer.free_slabs.min(short.iter().filter(|it| donor.lacks(it)).count() as u64)
        };
        let room: u64 = candidates.iter().map(could_take).sum();
        let geometry = self.map.geometry;
        let room = room.min(growth_room.bytes_for(geometry.copies()) / geometry.slab_bytes());
        let has_room = room >= short.iter().map(lack).sum();
        self.is_room_too_small = is_certain && room > 0 && !has_room;
        if !has_room && is_certain && self.busy_slabs == 0 {
            wanted().for_each(|slab| slab.drop_unoffered(CopySet::ALL));
        }
        has_room
    }
}
