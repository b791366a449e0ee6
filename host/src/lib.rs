//! What both programs need from the machine that they run on.

mod adaptive_poll;
mod address;
pub mod allocations;
mod descriptors;
mod event_fd;
pub mod harden;
pub mod heap;
pub mod logging;
mod machine;
mod mapped_atomics;
pub mod memory;
mod network;
pub mod numa;
mod pending_handshakes;
mod resolver;
mod signals;

pub use adaptive_poll::AdaptivePoll;
pub use address::{Address, BadAddress};
pub use event_fd::EventFd;
pub use machine::{cpus, identity, name};
pub use mapped_atomics::MappedAtomics;
pub use network::{Network, NetworkError, interface_with, own_addresses, route_to};
pub use pending_handshakes::PendingHandshakes;
pub use resolver::Resolver;
pub use signals::{StopSignals, notify_ready};
