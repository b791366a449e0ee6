//! What both programs need from the machine that they run on.

mod adaptive_poll;
mod address;
pub mod allocations;
pub mod config;
mod descriptors;
mod duration;
mod event_fd;
pub mod harden;
pub mod heap;
pub mod key_file;
pub mod logging;
mod machine;
pub mod manual;
mod mapped_atomics;
pub mod memory;
pub mod metrics;
mod network;
pub mod numa;
mod pending_handshakes;
mod pool_flags;
mod resolver;
mod signals;
mod size;

pub use adaptive_poll::AdaptivePoll;
pub use address::{Address, BadAddress};
pub use duration::{BadDuration, parse_duration};
pub use event_fd::EventFd;
pub use machine::{cpus, identity, name};
pub use mapped_atomics::MappedAtomics;
pub use network::{Network, NetworkError, Transport, interface_with, own_addresses, route_to};
pub use pending_handshakes::PendingHandshakes;
pub use pool_flags::PoolFlags;
pub use resolver::Resolver;
pub use signals::{StopSignals, notify_ready};
pub use size::{BadSize, parse_size, warn_of_a_tiny_limit};
