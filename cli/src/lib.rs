//! The command-line parts that `swapmeet` and `memserver` share.
//!
//! Start with [`config`], which merges the configuration file into the arguments. The other modules
//! are independent: flags that both programs take, the key file, man pages and the metrics endpoint.
//! No crate on the path of a page depends on this one.

#![forbid(unsafe_code)]

pub mod config;
mod duration;
pub mod key_file;
pub mod manual;
pub mod metrics;
mod pool_flags;
mod size;
mod transport_flag;

pub use duration::{BadDuration, parse_duration};
pub use pool_flags::PoolFlags;
pub use size::{BadSize, parse_size, warn_of_a_tiny_limit};
pub use transport_flag::TransportFlag;
