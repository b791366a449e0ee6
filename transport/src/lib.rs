//! Reads and writes on remote slabs, at both ends, by RDMA or by TCP.
//!
//! A borrower's [`Dialer`] makes a [`Connection`], to which a queue lends its [`Buffers`] for the
//! length of a [`Transfer`]. A donor opens each [`Slab`] to its holder through a [`Gate`].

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
pub use tcp::Cancel;
#[cfg(any(test, feature = "fuzz"))]
pub use tcp::fuzz;
