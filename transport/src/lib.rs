//! Reads and writes on remote slabs, at both ends.
//!
//! A borrower's queue lends its [`Buffers`] to a [`Connection`] for the length of a [`Transfer`].
//! A donor puts each slab in a [`Mapping`] and opens it to its holder.

mod buffers;
mod connection;
mod mapping;
pub mod rdma;
mod task;

pub use buffers::{Buffers, Loan, Memory};
pub use connection::{Connection, Direction, Fault, Remains, Tag, Transfer};
pub use mapping::Mapping;
