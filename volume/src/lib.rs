//! The borrower's engine, and the loop that drives it.
//!
//! A front end hands a request to its [`Queue`]. The queue's `engine` decides, from the `map` that
//! all queues share, which copies to read or write, and the queue starts those transfers. Whatever
//! may block (connecting, fencing, handing over) belongs to the [`Volume`], on the control thread.
//! Volumes are made, found and deleted in a [`Pool`].

#![forbid(unsafe_code)]

mod control;
mod engine;
mod error;
mod geometry;
mod map;
mod pool;
mod queue;
mod status;

pub use control::{Serving, Volume};
pub use engine::{Command, IoError, Op};
pub use error::VolumeError;
pub use geometry::{Geometry, GeometryError};
pub use pool::{Access, DonorState, Grants, Locked, Pool, PoolDonor, PoolStatus, PoolVolume, Spec};
pub use queue::Queue;
pub use status::{DonorStatus, State, Status};
pub use swapmeet_transport::Tag;
