//! What memory is worth, and what donors tell each other of that.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Identity;

const NANOS_PER_SECOND: f64 = 1e9;

/// Marginal utility: the nanoseconds of stall per second that one GiB saves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Price(u64);

/// A donor's prices, as gossip carries them. They are advice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Advert {
    /// Whose they are.
    pub donor: Identity,
    /// What a GiB is worth to its own host.
    pub ask: Price,
    /// What a cache must bid for its next slab.
    pub price: Price,
    /// What it has for firm volumes.
    pub free_bytes: u64,
    /// How long ago it said so.
    pub age: Duration,
}

/// The room that a swap volume is waiting to grow into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demand {
    /// What its host would lose without it.
    pub bid: Price,
    /// The most that it could use on one donor.
    pub bytes: u64,
}

impl Price {
    /// That of idle memory.
    pub const ZERO: Self = Self(0);
    /// Wins idle memory, and nothing else.
    pub const LEAST: Self = Self(1);
    /// That of memory which is not for sale, and the bid of a volume that cannot do without.
    pub const FIRM: Self = Self(u64::MAX);

    /// From seconds per second and GiB. It is always less than [`Self::FIRM`].
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    pub fn new(seconds: f64) -> Self {
        Self(((seconds * NANOS_PER_SECOND) as u64).min(u64::MAX - 1))
    }

    /// In seconds per second and GiB.
    pub fn seconds(self) -> f64 {
        self.0 as f64 / NANOS_PER_SECOND
    }

    /// The least bid that takes memory from one who values it at this. The gap pays for the pages
    /// that are lost in the trade, and keeps noise from moving slabs to and fro.
    pub fn with_margin(self) -> Self {
        Self(self.0.saturating_add(self.0 / 2 + 1))
    }
}
