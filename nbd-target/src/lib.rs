//! The NBD front end: serves a volume as an NBD export on a Unix socket.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! The daemon's control thread accepts each client and runs its handshake. It then hands the
//! connection to one of the queue threads, each of which passes its clients' requests to one
//! [`Queue`](swapmeet_queue::Queue). This crate knows nothing of layouts or donors. It implements
//! NBD itself, because the existing crates serve one request at a time and allocate for each.
//!
//! | Read in this order | For |
//! |---|---|
//! | `export.rs`, `socket.rs` | Starting and stopping the export, and accepting clients |
//! | `handshake.rs` | NBD's option negotiation |
//! | `serve.rs` | A queue thread's loop over its clients |
//! | `client/mod.rs` | One connection, from the bytes of a request to the bytes of its reply |
//! | `client/request.rs` | Decoding a request, and splitting it into the queue's commands |
//! | `client/outbox.rs` | Buffering replies |
//! | `client/chunks.rs` | Structured replies, which can report holes |
//! | `fence.rs` | Keeping a closed connection's writes from landing after later requests |
//! | `handover.rs` | Passing the clients to another process, which they do not notice |
//! | `fuzz.rs` | Entry points for the fuzzers and the tests |

#![forbid(unsafe_code)]

mod client;
mod export;
mod fence;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod handover;
mod handshake;
mod serve;
mod socket;

use std::io;
use std::path::PathBuf;

pub use export::Export;
pub use handover::Handover;
use serde::{Deserialize, Serialize};
pub use socket::Socket;

/// The most connections to one export.
const MAX_CLIENTS: usize = 64;

/// The most bytes that one request may read or write. NBD clients that do not ask for the server's
/// limit assume this value.
const MAX_REQUEST_BYTES: u32 = 32 << 20;

/// The number by which replies name `base:allocation`, the only metadata context: which bytes are
/// holes.
const ALLOCATION_CONTEXT: u32 = 1;

/// The RAM that an export takes with as many clients as it allows.
pub const MAX_MEMORY_BYTES: u64 = (MAX_CLIENTS * client::MEMORY_BYTES) as u64;

/// What the handshake has settled for one connection. The names of the fields are part of the
/// format in which a worker hands its clients over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    size_bytes: u64,
    is_read_only: bool,
    has_structured_replies: bool,
    /// True if the client may ask which bytes are holes.
    has_block_status: bool,
}

/// Why an export could not be served.
#[derive(Debug, thiserror::Error)]
pub enum NbdError {
    /// Something else is at the socket's path.
    #[error(
        "{0:?} exists and is not an abandoned socket. It may be another volume's export, or a \
         daemon's own NAME.sock in the run directory. Give --nbd another path"
    )]
    PathTaken(PathBuf),
    /// The socket could not be made.
    #[error("cannot listen on {0:?}: {1}. Give --nbd a short path in a directory of yours")]
    Listen(PathBuf, io::Error),
    /// A client's request did not end in time, so the client cannot be handed over.
    #[error(
        "an NBD client has stalled in the middle of a request, or the request is waiting for a \
         donor. Try again once `swapmeet status` is healthy, and if that fails, end the client"
    )]
    Stalled,
    /// A system call failed, such as one that creates a thread or an `epoll`.
    #[error("cannot serve the export: {0}. Free some memory, or lower --queues")]
    Host(#[from] io::Error),
}
