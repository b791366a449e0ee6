//! The reserve prices at which a donor auctions the slabs that it has lent to caches.
//!
//! Each second, each cache names what it would lose with the first slab taken from it on this
//! donor, with the second, and so on. A bid that beats the lowest such price by a margin gets that
//! memory at once.

use std::collections::VecDeque;

use swapmeet_protocol::Price;
use swapmeet_protocol::limits::MAX_RESERVES;

/// One cache's reserve prices on one donor, lowest first: what it would lose with each slab taken.
#[derive(Clone, Debug, Default)]
pub struct Reserves(VecDeque<Price>);

impl Reserves {
    /// Sorts and keeps the `prices` that a cache has sent, in any order, up to [`MAX_RESERVES`] of
    /// them.
    pub fn new(mut prices: Vec<Price>) -> Self {
        prices.truncate(MAX_RESERVES);
        prices.sort_unstable();
        Self(prices.into())
    }

    /// The reserves of a cache that has gone silent: all zero, so that its slabs are taken first.
    pub fn abandoned() -> Self {
        Self::new(vec![Price::ZERO; MAX_RESERVES])
    }

    /// The least bid that wins one of the cache's slabs. Once the prices are used up, this is
    /// [`Price::FIRM`], which no other cache can bid.
    pub fn price(&self) -> Price {
        self.0.front().map_or(Price::FIRM, |reserve| reserve.with_margin())
    }

    /// Uses up the lowest price, because a slab has been taken from the cache.
    pub fn sell(&mut self) {
        self.0.pop_front();
    }
}
