//! The ledger's market: decides who gets memory when there is not enough for all.
//!
//! A donor uses idle memory first, then the caches' slabs that would be missed least, and last of
//! all swap whose lease has run out (G5 in `docs/guarantees.md`). It gets other slabs of swap and
//! named volumes back only when their borrowers move them.
//!
//! Throughout, `spare_bytes` is the host's available RAM less its floor (`--keep-free`).

use std::time::Duration;

use swapmeet_allocator::MemoryPressure;
use swapmeet_protocol::limits::CACHE_SLAB_BYTES;
use swapmeet_protocol::{Advert, DonorInfo, Duty, Price, Refusal, VolumeId};

use super::holding::Holding;
use super::{DonorHost, Ledger};

/// Caches get idle memory only while the host stays this far above its floor, so that small changes
/// in available RAM do not take their slabs away again.
const CACHE_HEADROOM_BYTES: i64 = 16 << 20;

impl<P: DonorHost> Ledger<P> {
    /// Reports the donor's state, capacity and prices.
    pub fn describe(&self) -> DonorInfo {
        let (spare_bytes, held_bytes) = (self.donor_host.spare_bytes(), self.held_bytes());
        DonorInfo {
            identity: self.identity.clone(),
            duty: self.duty,
            lend_bytes: self.lend_bytes,
            held_bytes,
            free_bytes: self.free_bytes(spare_bytes),
            excess_bytes: self.room(spare_bytes).min(0).unsigned_abs().min(held_bytes),
            wish_bytes: self.ask.wish_bytes(),
            ask: if spare_bytes < 0 { Price::FIRM } else { self.ask.price() },
            price: self.offer(spare_bytes, None).0,
            adverts: self.adverts.clone(),
            forgotten: self.forgotten.iter().copied().collect(),
        }
    }

    /// Updates the donor's ask from its host's memory pressure. If the host wants RAM back, takes
    /// it from the caches whose price is no higher than the ask.
    pub fn observe(&mut self, pressure: MemoryPressure) {
        self.ask.observe(pressure);
        let wish_slabs = self.ask.wish_bytes().div_ceil(CACHE_SLAB_BYTES);
        for _ in 0..wish_slabs {
            match self.cheapest_cache(None) {
                Some((price, cache)) if price <= self.ask.price() => self.revoke(cache),
                _ => break,
            }
        }
    }

    /// Stores the other donors' adverts from gossip, to be passed on to borrowers.
    pub fn set_adverts(&mut self, adverts: Vec<Advert>) {
        self.adverts = adverts;
    }

    /// Advances the leases by `time`, drops abandoned volumes, and takes back what it can of the
    /// memory that the donor needs. Count only time in which the donor could have heard from
    /// borrowers.
    pub fn pass(&mut self, time: Duration) {
        self.volumes.values_mut().for_each(|holding| holding.pass(time));
        self.region_limit.pass(time);
        let donor = self.identity.incarnation;
        self.release_if(|holding| holding.is_abandoned(donor));
        self.take_back(match self.duty {
            Duty::Lending => self.idle_bytes(self.donor_host.spare_bytes()).saturating_neg(),
            Duty::Draining | Duty::Stopping => i64::MAX,
        });
    }

    /// Makes room for `bytes` of swap or of a named volume. Refuses if the donor is full, or if
    /// swap with a higher bid is waiting for the room.
    pub(super) fn make_room(
        &mut self,
        volume: VolumeId,
        bytes: u64,
        bid: Price,
    ) -> Result<(), Refusal> {
        let spare_bytes = self.spare_after_pending_bytes();
        let free_bytes = self.free_bytes(spare_bytes);
        let demands =
            self.volumes.iter().filter(|it| *it.0 != volume).filter_map(|it| it.1.demand());
        let higher = Vec::from_iter(demands.filter(|demand| demand.bid > bid));
        if bytes > free_bytes && self.registrable_bytes() < self.idle_ram_bytes(spare_bytes) {
            return Err(self.lack_of_regions());
        } else if bytes > free_bytes {
            return Err(Refusal::Full { free_bytes });
        } else if higher.iter().fold(bytes, |sum, it| sum.saturating_add(it.bytes)) > free_bytes {
            return Err(Refusal::Outbid(higher.iter().map(|it| it.bid).max().unwrap_or(bid)));
        }
        // A slab of any size takes one memory region, which taking back any one slab frees.
        let lacking_bytes = bytes.cast_signed().saturating_sub(self.idle_ram_bytes(spare_bytes));
        self.take_back(lacking_bytes.max((self.registrable_bytes() == 0).into()));
        Ok(())
    }

    /// Makes room for one slab of `cache`, if `bid` wins idle memory or another cache's slab.
    pub(super) fn auction(&mut self, cache: VolumeId, bid: Price) -> Result<(), Refusal> {
        match self.offer(self.spare_after_pending_bytes(), Some(cache)) {
            (price, _) if bid < price || price == Price::FIRM => {
                return Err(Refusal::Outbid(price));
            }
            (_, loser) => loser.into_iter().for_each(|loser| self.revoke(loser)),
        }
        Ok(())
    }

    /// Returns the least bid with which `bidder` wins a slab, and the cache that would lose one, if
    /// any. The price is [`Price::FIRM`] if no slab can be won.
    pub(super) fn offer(
        &self,
        spare_bytes: i64,
        bidder: Option<VolumeId>,
    ) -> (Price, Option<VolumeId>) {
        let floor = self.ask.price().with_margin();
        let is_over_share =
            bidder.is_some_and(|it| self.share_left(it, |_| true) < CACHE_SLAB_BYTES);
        if self.duty != Duty::Lending || self.idle_bytes(spare_bytes) < 0 || is_over_share {
            (Price::FIRM, None)
        } else if self.idle_bytes(spare_bytes - CACHE_HEADROOM_BYTES)
            >= CACHE_SLAB_BYTES.cast_signed()
        {
            (floor, None)
        } else {
            let cheapest = self.cheapest_cache(bidder);
            cheapest.map_or((Price::FIRM, None), |(price, cache)| (price.max(floor), Some(cache)))
        }
    }

    /// The RAM that the host has above its floor (`--keep-free`), less what the pending grants have
    /// yet to allocate.
    fn spare_after_pending_bytes(&self) -> i64 {
        let pending_bytes = self.pending_grants.values().map(|&(_, _, bytes)| bytes).sum();
        self.donor_host.spare_bytes().saturating_sub_unsigned(pending_bytes)
    }

    fn free_bytes(&self, spare_bytes: i64) -> u64 {
        let room = self.room(spare_bytes).try_into().ok();
        room.filter(|_| self.duty == Duty::Lending).unwrap_or(0)
    }

    /// What the donor could lend to swap and named volumes, counting the memory that it may revoke.
    /// Negative if those volumes hold too much already.
    fn room(&self, spare_bytes: i64) -> i64 {
        let revocable_bytes =
            self.volumes.values().filter(|it| it.is_revocable()).map(Holding::bytes).sum();
        self.idle_bytes(spare_bytes).saturating_add_unsigned(revocable_bytes)
    }

    /// The memory that the donor could lend without taking any back from a volume. Negative if it
    /// has lent too much.
    fn idle_bytes(&self, spare_bytes: i64) -> i64 {
        self.idle_ram_bytes(spare_bytes).min(self.registrable_bytes())
    }

    /// [`Self::idle_bytes`], if the RDMA device could register any number of slabs.
    fn idle_ram_bytes(&self, spare_bytes: i64) -> i64 {
        let allowed = i64::try_from(self.lend_bytes).unwrap_or(i64::MAX);
        allowed.saturating_sub_unsigned(self.held_bytes()).min(spare_bytes)
    }

    fn cheapest_cache(&self, except: Option<VolumeId>) -> Option<(Price, VolumeId)> {
        let others = self.volumes.iter().filter(|it| Some(*it.0) != except);
        others.filter_map(|(&volume, holding)| Some((holding.price()?, volume))).min()
    }

    /// Tries to free `bytes`: from the cheapest caches first, and then from swap whose lease has
    /// run out.
    fn take_back(&mut self, mut bytes: i64) {
        while bytes > 0
            && let Some((_, cache)) = self.cheapest_cache(None)
        {
            self.revoke(cache);
            bytes -= CACHE_SLAB_BYTES.cast_signed();
        }
        self.release_if(|holding| {
            let is_taken = bytes > 0 && holding.is_expired();
            bytes -= if is_taken { holding.bytes().cast_signed() } else { 0 };
            is_taken
        });
    }

    /// Takes one slab from `cache`. Dropping the slab invalidates its key, so the cache's late
    /// writes land nowhere (G7).
    pub(super) fn revoke(&mut self, cache: VolumeId) {
        self.freed.extend(self.volumes.get_mut(&cache).and_then(Holding::revoke));
    }
}
