//! The borrower's engine, and the loop that drives it.
//!
//! A front end hands a request to its [`Queue`]. The queue's `engine` decides, from the `map` that
//! all queues share, which copies to read or write, and the queue starts those transfers. Whatever
//! may block (grants, connecting, fencing) belongs to the [`Volume`], on the control thread.

#![forbid(unsafe_code)]

mod control;
mod engine;
mod geometry;
mod map;
mod queue;
mod status;

pub use control::{CreateError, Spec, Volume};
pub use engine::{Command, IoError, Op};
pub use geometry::{Geometry, GeometryError};
pub use queue::Queue;
pub use status::{DonorStatus, State, Status};
pub use swapmeet_transport::Tag;
