//! What both programs need from the machine that they run on.

mod address;
pub mod harden;
pub mod heap;
pub mod key_file;
pub mod logging;
pub mod memory;
mod network;
mod pool_flags;
mod signals;
mod size;
mod strangers;

pub use address::{Address, BadAddress};
pub use network::{Network, NetworkError, Transport, own_addresses, route_to};
pub use pool_flags::PoolFlags;
pub use signals::StopSignals;
pub use size::{BadSize, parse_size};
pub use strangers::Strangers;

use swapmeet_protocol::Name;

/// This host's name: the default for a donor's name and for the zone.
pub fn name() -> Name {
    Name::lossy(&rustix::system::uname().nodename().to_string_lossy())
}

/// How many CPUs this host has, whichever of them this process may use.
pub fn cpus() -> u16 {
    // SAFETY: sysconf takes no pointers.
    let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    u16::try_from(cpus).map_or(1, |cpus| cpus.max(1))
}
