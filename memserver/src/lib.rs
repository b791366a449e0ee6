//! The donor's decisions: what to lend, what to free and whom to fence.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! This library has no sockets, memory or clock, so that the simulator can run it too. The
//! `memserver` binary in the same package supplies those.
//!
//! Read the library first:
//!
//! 1. `ledger`: the handling of each request.
//! 2. `ledger::holding`: one volume's slabs, record and writer.
//! 3. `ledger::market`: who gets memory when it is short. `ledger::regions`: the NIC's limit.
//! 4. `ledger::accounts` and `ledger::audit`: which host holds what, and what is logged of it.
//! 5. `schedule`: when to start a tender for a volume that nobody serves.
//!
//! Then read the binary, from `main.rs`.

#![forbid(unsafe_code)]

mod ledger;
mod schedule;

pub use ledger::{DonorHost, Ledger, Peer, SessionId, Step};
pub use schedule::{Job, Schedule};
