//! Works out the highest price at which a host gives up its cgroups' pages.

use swapmeet_protocol::Price;

/// Pages whose price is below this, in seconds of stall per second for a GiB, count as causing no
/// stall. A donor's ask is noise below the same figure.
const NEGLIGIBLE_PRICE: f64 = 0.001;

/// What the RAM that offloading frees is worth, and what the pool takes in exchange.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// What a GiB is worth to the host's own work: the ask that it has, or would have, as a donor.
    pub ask: Price,
    /// What a GiB of the pool is worth.
    pub pool_price: Price,
    /// The bytes of the pool that each further byte of swap takes.
    pub cost: f64,
    /// True if the host lends its RAM to the pool.
    pub is_donor: bool,
}

impl Terms {
    /// The highest marginal utility at which pages are offloaded. `None` if not even those go that
    /// cause no stall.
    pub fn highest_price(&self) -> Option<Price> {
        let Self { ask, pool_price, cost, is_donor } = *self;
        let worth = if is_donor { ask.max(pool_price) } else { ask }.seconds();
        if cost < 1.0 {
            return Some(Price::new((worth - cost * pool_price.seconds()).max(NEGLIGIBLE_PRICE)));
        }
        // At this cost the cluster loses memory with each page. Two donors that each offloaded to
        // the other would make each other shorter, and so offload more. A donor that is short takes
        // back what it has lent instead.
        let gain = worth - cost * pool_price.with_margin().seconds();
        (!is_donor && gain > NEGLIGIBLE_PRICE).then(|| Price::new(gain))
    }
}
