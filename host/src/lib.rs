//! What both programs need from the machine that they run on.

mod address;
mod duration;
pub mod harden;
pub mod heap;
pub mod key_file;
pub mod logging;
mod machine;
pub mod memory;
mod network;
mod pool_flags;
pub mod pressure;
mod signals;
mod size;
mod strangers;
mod words;

pub use address::{Address, BadAddress};
pub use duration::{BadDuration, parse_duration};
pub use machine::{cpus, identity, name};
pub use network::{Network, NetworkError, Transport, own_addresses, route_to};
pub use pool_flags::PoolFlags;
pub use signals::StopSignals;
pub use size::{BadSize, parse_size};
pub use strangers::Strangers;
pub use words::Words;
