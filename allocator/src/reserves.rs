//! A donor's auction of the slabs that it has lent to caches.
//!
//! Each second, each cache names the price at which it would lose its first slab here, its second,
//! and so on. Whoever clearly beats the lowest of all those gets that memory at once.

use std::collections::VecDeque;

use swapmeet_protocol::Price;
use swapmeet_protocol::limits::MAX_RESERVES;

/// What one cache would lose with each of its slabs on one donor.
#[derive(Clone, Debug, Default)]
pub struct Reserves(VecDeque<Price>);

impl Reserves {
    /// As a cache has named them.
    pub fn new(mut prices: Vec<Price>) -> Self {
        prices.truncate(MAX_RESERVES);
        prices.sort_unstable();
        Self(prices.into())
    }

    /// Those of a cache that is not heard any more.
    pub fn abandoned() -> Self {
        Self::new(vec![Price::ZERO; MAX_RESERVES])
    }

    /// The least bid that wins a slab. Once the prices are used up, no cache's does.
    pub fn price(&self) -> Price {
        self.0.front().map_or(Price::FIRM, |reserve| reserve.with_margin())
    }

    /// A slab has been taken.
    pub fn sell(&mut self) {
        self.0.pop_front();
    }
}
