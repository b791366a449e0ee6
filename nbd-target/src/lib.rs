//! Serves a volume as an NBD export on a Unix socket.
//!
//! The control thread greets each client, and hands its connection to one of the queue threads.
//! The protocol is spoken here, because the crates for it serve one request at a time and allocate
//! for each.

#![forbid(unsafe_code)]

mod client;
mod export;
mod fence;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod handshake;
mod serve;
mod socket;

use std::io;
use std::path::PathBuf;

pub use export::Export;
pub use socket::Socket;

/// The most connections to one export.
const MAX_CLIENTS: usize = 64;

/// The most that one request may read or write. Clients that do not ask assume this much.
const MAX_REQUEST_BYTES: u32 = 32 << 20;

/// The RAM that an export takes with as many clients as it allows.
pub const MAX_MEMORY_BYTES: u64 = (MAX_CLIENTS * client::MEMORY_BYTES) as u64;

/// Why an export could not be served.
#[derive(Debug, thiserror::Error)]
pub enum NbdError {
    /// Something else is at the socket's path.
    #[error(
        "{0:?} exists and is not an abandoned socket. The daemon itself uses NAME.sock in the run \
         directory. Give --nbd another path"
    )]
    PathTaken(PathBuf),
    /// The socket could not be made.
    #[error("cannot listen on {0:?}: {1}. Give --nbd a short path in a directory of yours")]
    Listen(PathBuf, io::Error),
    /// This host failed.
    #[error("cannot serve the export: {0}. Free some memory, or lower --queues")]
    Host(#[from] io::Error),
}
