//! Moves pages between a borrower's buffers and a donor's slabs, by RDMA or by TCP.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! This crate has both ends. A borrower's [`Dialer`] makes a [`Connection`], to which a queue lends
//! its [`Buffers`] for the length of a [`Transfer`]. A donor exposes each [`Slab`] to its volume
//! through a [`Gate`]. To *fence* a connection is to destroy the donor's end, so that none of its
//! writes can land any more.
//!
//! Read the modules in this order:
//!
//! 1. `connection` and `buffers`: the contract that both transports keep, and the rule for buffers.
//! 2. `tcp`: the simpler transport, at both ends.
//! 3. [`rdma`]: the same contract with one-sided verbs. `rdma::sys` wraps the C libraries.
//! 4. `dialer` and `choice`: how a borrower connects, and falls back to TCP.
//! 5. `gate`, `inbound` and `slabs`: how a donor admits connections and lends memory.
//!
//! `mapping` (locked memory) and `task` (owned background tasks) are helpers.

mod buffers;
mod choice;
mod connection;
mod dialer;
mod gate;
mod inbound;
mod mapping;
pub mod rdma;
mod slabs;
mod task;
mod tcp;

pub use buffers::{Buffers, Loan, Memory, Tag};
pub use choice::{FallbackReason, Transport};
pub use connection::{Connection, DeferredDrop, Direction, Fault, Transfer, Watchdog};
pub use dialer::{DialError, Dialed, Dialer, Hangup};
pub use gate::Gate;
use mapping::Mapping;
pub use slabs::{Registrar, Slab};
#[cfg(any(test, feature = "fuzz"))]
pub use tcp::fuzz;
