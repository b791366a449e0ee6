//! The donor's decisions, apart from its sockets and its memory, so that a simulator can run them.

#![forbid(unsafe_code)]

mod ledger;

pub use ledger::{DonorHost, Ledger, SessionId, Step};
