//! Which machine this is.

use std::fs;

use swapmeet_protocol::{Host, Name};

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

/// This boot of it. An id that the host does not have is all zeros.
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
