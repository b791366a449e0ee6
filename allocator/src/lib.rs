//! Knows the pool's donors, and decides which hold which slabs. It does no I/O and reads no clock.

#![forbid(unsafe_code)]

mod membership;
mod placement;

pub use membership::{Membership, News};
pub use placement::{Offer, Placement, PlacementError, place, place_copy};
