//! What both programs need from the machine that they run on.

mod address;
pub mod harden;
pub mod heap;
pub mod key_file;
pub mod logging;
pub mod memory;
mod signals;
mod size;

pub use address::{Address, BadAddress};
pub use signals::StopSignals;
pub use size::{BadSize, parse_size};

use swapmeet_protocol::Name;

/// This host's name: the default for a donor's name and for the zone.
pub fn name() -> Name {
    Name::lossy(&rustix::system::uname().nodename().to_string_lossy())
}
