//! The borrower's engine, and the loop that drives it.
//!
//! A front end hands a request to its [`Queue`]. The queue's `engine` decides, from the `map` that
//! all queues share, which copies to read or write, and the queue starts those transfers. Whatever
//! may block (connecting, fencing, handing over) belongs to the [`Volume`], on the control thread.
//! There the `steward` chooses donors for new copies, which `repair` fills.
//! Volumes are made, found and deleted in a [`Pool`]. A [`Cache`] has an engine and a steward of
//! its own, behind the same kind of queue.

#![forbid(unsafe_code)]

mod cache;
mod control;
mod engine;
mod error;
mod geometry;
mod health;
mod lines;
mod map;
mod pool;
mod queue;
mod repair;
mod status;
mod steward;

pub use cache::{Appetite, Cache, Origin, OriginError};
pub use control::{Extent, Serving, Volume};
pub use engine::{Command, IoError, Op};
pub use error::VolumeError;
pub use geometry::{Geometry, GeometryError};
pub use map::StateFile;
pub use pool::{
    Access, Blocker, DonorState, Grants, Locked, Outlook, Pool, PoolDonor, PoolStatus, PoolVolume,
    Seed, Spec, Stake, Takeover, Terms,
};
pub use queue::{Queue, Shape, Traffic};
pub use status::{CacheStatus, DonorStatus, State, Status};
pub use steward::left_behind;
pub use swapmeet_transport::Tag;

/// The state machines that a [`Volume`] drives, for a simulator to drive instead. Not stable.
pub mod machines {
    pub use crate::cache::{CacheSteward, Desk, Entry, Index, Job, Parts, Supplier, Work};
    pub use crate::health::Health;
    pub use crate::lines::{Broken, Lines, QueueSpec};
    pub use crate::map::{Copies, CopySet, DonorIndex, Location, Map, Slab, Tenure};
    pub use crate::repair::Repairer;
    pub use crate::steward::{Ending, Notes, Obstacle, Steward, Stewardship, Task};
}
