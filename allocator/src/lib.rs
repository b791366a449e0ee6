//! The pool's policies: who its donors are, what memory is worth, and where slabs go.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! Nothing here does I/O or reads a clock. Callers pass in the time and carry out the decisions, so
//! the simulator runs the same code as the daemons. `docs/market.md` describes the prices for
//! users.
//!
//! The modules are largely independent. A good order is:
//!
//! 1. `membership`: donors find each other and spread their prices by gossip ([`Membership`]).
//! 2. `placement`: a borrower chooses the donors for each slab's copies ([`place`]).
//! 3. `shortage` and `ask`: a host values its own RAM ([`Shortage`], [`Ask`]).
//! 4. `curve`: a cache values each further slab ([`Sampler`], [`Valuation`]).
//! 5. `reserves`: a donor prices the slabs that caches hold ([`Reserves`]).
//! 6. `areas`: swap decides when to grow and shrink, and what to bid ([`Areas`]), and packed
//!    swap decides when to discard dead slots ([`Recycling`]).
//! 7. `offload`: a host decides which cgroups give up cold pages, and when ([`Offload`]).

#![forbid(unsafe_code)]

mod areas;
mod ask;
mod curve;
mod membership;
mod offload;
mod placement;
mod reserves;
mod shortage;

pub use areas::{Areas, Change, Contents, Recycling, bid_for_room};
pub use ask::{Ask, MemoryPressure, REFAULT_TIME};
pub use curve::{Curve, Sampler, Valuation};
pub use membership::{Membership, News};
pub use offload::{Activity, Offload, Scan, Terms, Usage, plan_reclaim};
pub use placement::{Offer, Placement, PlacementError, is_worth_moving, place, place_copy};
pub use reserves::Reserves;
pub use shortage::{HostMemory, Shortage};
