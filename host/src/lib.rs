//! What both programs need from the machine that they run on.

mod address;
pub mod allocations;
mod bell;
pub mod config;
mod descriptors;
mod duration;
pub mod harden;
pub mod heap;
pub mod key_file;
pub mod logging;
mod machine;
pub mod manual;
pub mod memory;
pub mod metrics;
mod network;
pub mod numa;
mod pool_flags;
mod resolver;
mod signals;
mod size;
mod strangers;
mod vigil;
mod words;

pub use address::{Address, BadAddress};
pub use bell::Bell;
pub use duration::{BadDuration, parse_duration};
pub use machine::{cpus, identity, name};
pub use network::{Network, NetworkError, Transport, interface_with, own_addresses, route_to};
pub use pool_flags::PoolFlags;
pub use resolver::Resolver;
pub use signals::{StopSignals, notify_ready};
pub use size::{BadSize, parse_size, warn_of_a_tiny_limit};
pub use strangers::Strangers;
pub use vigil::Vigil;
pub use words::Words;
