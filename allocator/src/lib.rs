//! Decides which donors hold which slabs. It does no I/O and reads no clock.

#![forbid(unsafe_code)]

mod placement;

pub use placement::{Offer, Placement, PlacementError, place};
