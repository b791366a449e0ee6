//! Knows the pool's donors, puts prices on memory, and decides who holds which slabs.
//!
//! It does no I/O and reads no clock.

#![forbid(unsafe_code)]

mod areas;
mod ask;
mod curve;
mod membership;
mod placement;
mod reserves;
mod tenant;

pub use areas::{Areas, Change};
pub use ask::{Ask, Strain};
pub use curve::{Curve, Sampler, Valuation};
pub use membership::{Membership, News};
pub use placement::{Offer, Placement, PlacementError, is_worth_moving, place, place_copy};
pub use reserves::Reserves;
pub use tenant::{Move, Tenant};
