//! This host's name, identity and number of CPUs.

use std::fs;

use swapmeet_protocol::{Host, Name};

/// This host's name: the default for a donor's name and for the zone.
pub fn name() -> Name {
    Name::lossy(&rustix::system::uname().nodename().to_string_lossy())
}

/// The number of online CPUs on this host, including any that this process may not run on.
pub fn cpus() -> u16 {
    // SAFETY: sysconf takes no pointers.
    let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    u16::try_from(cpus).map_or(1, |cpus| cpus.max(1))
}

/// Identifies this host and its current boot. An id that cannot be read is all zeros.
pub fn identity() -> Host {
    let id = |path| {
        let digits = fs::read_to_string(path).unwrap_or_default().trim().replace('-', "");
        u128::from_str_radix(&digits, 16).unwrap_or(0).to_be_bytes()
    };
    Host {
        name: name(),
        machine_id: id("/etc/machine-id"),
        boot_id: id("/proc/sys/kernel/random/boot_id"),
    }
}
