//! The borrower's engine, and the loop that drives it.
//!
//! A front end hands a request to its [`Queue`]. The queue's `engine` decides, from the `map` that
//! all queues share, which copies to read or write, and the queue starts those transfers. Whatever
//! may block (connecting, fencing, handing over) belongs to the [`Volume`], on the control thread.
//! There the `controller` chooses donors for new copies, which `repair` fills.
//! Volumes are made, found and deleted in a [`Pool`]. A [`Cache`] has an engine and a controller of
//! its own, behind the same kind of queue.

#![forbid(unsafe_code)]

mod cache;
mod clock;
mod controller;
mod driver;
mod engine;
mod error;
mod geometry;
mod health;
mod map;
mod mirrored;
mod options;
mod platform;
mod pool;
mod repair;
mod status;

pub use cache::{Cache, CacheOptions, Origin, OriginError};
pub use clock::now;
pub use controller::left_behind;
pub use driver::{Controller, ControllerHandle, Driver, RpcResult, Task};
pub use error::VolumeError;
pub use geometry::{Geometry, GeometryError};
pub use map::StateFile;
pub use mirrored::{SwapSlabs, Volume, buffer_bytes};
pub use options::ServeOptions;
pub use platform::{ControlEnds, Dialing, Linux, Platform, QueueHandle};
pub use pool::{
    Access, Blocker, ChecksumRestore, ChecksumTableId, ClaimOptions, DonorState, Grants, Locked,
    Pool, PoolDonor, PoolStatus, PoolVolume, RemovalImpact, Seed, Spec, Takeover, VolumeImpact,
};
pub use status::{CacheStatus, DonorStatus, State, Status};

/// The state machines that a [`Volume`] drives, for a simulator to drive instead. Not stable.
pub mod machines {
    pub use crate::cache::{
        CacheController, Entry, Index, Job, JobQueue, OriginHandle, Parts, SlabAllocator, Work,
    };
    pub use crate::controller::{DetachPhase, MirrorController, RecordBlocker, RestartState};
    pub use crate::engine::{MirrorEngine, QueueSpec};
    pub use crate::health::Health;
    pub use crate::map::{Copies, CopySet, Location, Map, Provisioning, Slab};
}
