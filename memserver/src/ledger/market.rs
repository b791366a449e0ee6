//! Who gets memory when there is not enough for all.
//!
//! Idle memory goes first, then the caches' slabs that would be missed least, and last of all swap
//! whose lease has run out (G5). Other firm slabs come back only by being moved.

use std::time::Duration;

use swapmeet_allocator::Strain;
use swapmeet_protocol::limits::CACHE_SLAB_BYTES;
use swapmeet_protocol::{Advert, DonorInfo, Duty, Price, Refusal, VolumeId};

use super::holding::Holding;
use super::{DonorHost, Ledger};

/// Caches leave the host this much above its floor, so that noise does not take their slabs.
const CUSHION_BYTES: i64 = 16 << 20;

impl<P: DonorHost> Ledger<P> {
    /// Its account of itself.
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
            leads: self.leads.clone(),
            forgotten: self.forgotten.iter().copied().collect(),
        }
    }

    /// Takes in how its host has fared. The host then bids for the caches' slabs like anybody.
    pub fn sense(&mut self, strain: Strain) {
        self.ask.sense(strain);
        let wish_slabs = self.ask.wish_bytes().div_ceil(CACHE_SLAB_BYTES);
        for _ in 0..wish_slabs {
            match self.cheapest_cache(None) {
                Some((price, cache)) if price <= self.ask.price() => self.revoke(cache),
                _ => break,
            }
        }
    }

    /// Takes in the adverts that gossip has brought.
    pub fn set_leads(&mut self, leads: Vec<Advert>) {
        self.leads = leads;
    }

    /// So much time has passed in which borrowers could have been heard.
    pub fn pass(&mut self, time: Duration) {
        self.volumes.values_mut().for_each(|holding| holding.pass(time));
        let donor = self.identity.incarnation;
        self.release_if(|holding| holding.is_abandoned(donor));
        self.take_back(match self.duty {
            Duty::Lending => self.idle_bytes(self.donor_host.spare_bytes()).saturating_neg(),
            Duty::Draining | Duty::Stopping => i64::MAX,
        });
    }

    /// Frees `bytes` for a firm volume, unless those who bid more are waiting for them.
    pub(super) fn make_room(
        &mut self,
        volume: VolumeId,
        bytes: u64,
        bid: Price,
    ) -> Result<(), Refusal> {
        let spare_bytes = self.unpromised_bytes();
        let free_bytes = self.free_bytes(spare_bytes);
        let demands =
            self.volumes.iter().filter(|it| *it.0 != volume).filter_map(|it| it.1.demand());
        let higher = Vec::from_iter(demands.filter(|demand| demand.bid > bid));
        if bytes > free_bytes {
            return Err(Refusal::Full { free_bytes });
        } else if higher.iter().fold(bytes, |sum, it| sum.saturating_add(it.bytes)) > free_bytes {
            return Err(Refusal::Outbid(higher.iter().map(|it| it.bid).max().unwrap_or(bid)));
        }
        self.take_back(bytes.cast_signed().saturating_sub(self.idle_bytes(spare_bytes)));
        Ok(())
    }

    /// Frees a slab for `cache`, if its bid wins one.
    pub(super) fn auction(&mut self, cache: VolumeId, bid: Price) -> Result<(), Refusal> {
        match self.offer(self.unpromised_bytes(), Some(cache)) {
            (price, _) if bid < price || price == Price::FIRM => {
                return Err(Refusal::Outbid(price));
            }
            (_, loser) => loser.into_iter().for_each(|loser| self.revoke(loser)),
        }
        Ok(())
    }

    /// The least bid with which `bidder` wins a slab, and the cache that would lose it.
    pub(super) fn offer(
        &self,
        spare_bytes: i64,
        bidder: Option<VolumeId>,
    ) -> (Price, Option<VolumeId>) {
        let floor = self.ask.price().with_margin();
        if self.duty != Duty::Lending || self.idle_bytes(spare_bytes) < 0 {
            (Price::FIRM, None)
        } else if self.idle_bytes(spare_bytes - CUSHION_BYTES) >= CACHE_SLAB_BYTES.cast_signed() {
            (floor, None)
        } else {
            let cheapest = self.cheapest_cache(bidder);
            cheapest.map_or((Price::FIRM, None), |(price, cache)| (price.max(floor), Some(cache)))
        }
    }

    /// What the host can spare once the grants that are under way have taken their memory.
    fn unpromised_bytes(&self) -> i64 {
        let promised_bytes = self.lending.values().map(|&(_, _, bytes)| bytes).sum();
        self.donor_host.spare_bytes().saturating_sub_unsigned(promised_bytes)
    }

    fn free_bytes(&self, spare_bytes: i64) -> u64 {
        let room = self.room(spare_bytes).try_into().ok();
        room.filter(|_| self.duty == Duty::Lending).unwrap_or(0)
    }

    /// What it could find for firm volumes. Less than nothing if they hold too much.
    fn room(&self, spare_bytes: i64) -> i64 {
        let soft_bytes = self.volumes.values().filter(|it| it.is_soft()).map(Holding::bytes).sum();
        self.idle_bytes(spare_bytes).saturating_add_unsigned(soft_bytes)
    }

    /// What it could lend and take from nobody. Less than nothing if it has lent too much.
    fn idle_bytes(&self, spare_bytes: i64) -> i64 {
        let allowed = i64::try_from(self.lend_bytes).unwrap_or(i64::MAX);
        allowed.saturating_sub_unsigned(self.held_bytes()).min(spare_bytes)
    }

    fn cheapest_cache(&self, except: Option<VolumeId>) -> Option<(Price, VolumeId)> {
        let others = self.volumes.iter().filter(|it| Some(*it.0) != except);
        others.filter_map(|(&volume, holding)| Some((holding.price()?, volume))).min()
    }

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

    /// Dropping the slab voids its key, so the cache's late writes land nowhere (G7).
    fn revoke(&mut self, cache: VolumeId) {
        self.freed.extend(self.volumes.get_mut(&cache).and_then(Holding::revoke));
    }
}
