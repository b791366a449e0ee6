//! The price of memory, and the adverts and demands that carry prices.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Identity;

const NANOS_PER_SECOND: f64 = 1e9;

/// Marginal utility: the nanoseconds of stall per second that one GiB saves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Price(u64);

/// A donor's prices, as gossip carries them. An advert may be out of date, so it is only a hint of
/// where to ask.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Advert {
    /// The donor that made the advert.
    pub donor: Identity,
    /// What a GiB is worth to the donor's own host.
    pub ask: Price,
    /// What a cache must bid for its next slab.
    pub price: Price,
    /// What the donor could lend to swap and named volumes.
    pub free_bytes: u64,
    /// The time since the donor made the advert.
    pub age: Duration,
}

/// The room that a swap volume is waiting to grow into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demand {
    /// The swap volume's bid: what its host would lose without the room.
    pub bid: Price,
    /// The most room that the volume could use on one donor.
    pub bytes: u64,
}

impl Price {
    /// The price of idle memory.
    pub const ZERO: Self = Self(0);
    /// The lowest bid that wins idle memory.
    pub const LEAST: Self = Self(1);
    /// The highest price: the price of memory that is not for sale, and the bid of a volume that
    /// cannot do without the slab.
    pub const FIRM: Self = Self(u64::MAX);

    /// Makes a price from seconds of stall per second per GiB. The result is always less than
    /// [`Self::FIRM`].
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    pub fn new(seconds: f64) -> Self {
        Self(((seconds * NANOS_PER_SECOND) as u64).min(u64::MAX - 1))
    }

    /// The price in seconds of stall per second per GiB.
    pub fn seconds(self) -> f64 {
        self.0 as f64 / NANOS_PER_SECOND
    }

    /// The least bid that takes memory from a holder who values it at `self`: just over 1.5 times
    /// as much. The margin pays for the pages that are lost in the trade, and keeps noise from
    /// moving slabs back and forth.
    pub fn with_margin(self) -> Self {
        Self(self.0.saturating_add(self.0 / 2 + 1))
    }

    /// What a holder values its memory at, if `self` is the least bid that takes it.
    pub fn without_margin(self) -> Self {
        Self(self.0 / 3 * 2)
    }
}
