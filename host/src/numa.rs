//! Keeps a process on the NUMA node of its NIC. The kernel then allocates its memory there too.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::network::interface_with;

/// Confines this thread, and those that it starts, to the NUMA node of the NIC that has `address`.
pub fn bind_to_nic_node(address: IpAddr) {
    let near =
        interface_with(address).and_then(|name| cpus_near(&Path::new("/sys/class/net").join(name)));
    let (Some(near), Ok(allowed)) = (near, sched_getaffinity(None)) else { return };
    let mut both = CpuSet::new();
    near.into_iter().filter(|&cpu| allowed.is_set(cpu)).for_each(|cpu| both.set(cpu));
    if (1..allowed.count()).contains(&both.count()) && sched_setaffinity(None, &both).is_ok() {
        log::info!("keeping to the {} CPUs that are nearest to the NIC", both.count());
    }
}

/// True if this thread's CPU affinity excludes some of the host's CPUs.
pub fn is_confined() -> bool {
    sched_getaffinity(None).is_ok_and(|allowed| allowed.count() < crate::cpus().into())
}

/// The CPUs that are local to the NIC whose sysfs directory is `interface`. A VLAN or a bond has no
/// device of its own, so the first interface beneath it is used.
fn cpus_near(interface: &Path) -> Option<Vec<usize>> {
    let Ok(list) = fs::read_to_string(interface.join("device/local_cpulist")) else {
        let is_lower = |it: &fs::DirEntry| it.file_name().as_encoded_bytes().starts_with(b"lower_");
        return cpus_near(&fs::read_dir(interface).ok()?.flatten().find(is_lower)?.path());
    };
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1))
    };
    Some(list.trim().split(',').filter_map(range).flatten().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_is_near_the_cpus_of_the_device_beneath_it() {
        let vlan = tempfile::tempdir().unwrap();
        assert_eq!(cpus_near(vlan.path()), None);
        let device = vlan.path().join("lower_bond0/lower_eth0/device");
        fs::create_dir_all(&device).unwrap();
        fs::write(device.join("local_cpulist"), "0-2,8,10-11\n").unwrap();
        assert_eq!(cpus_near(vlan.path()).unwrap(), [0, 1, 2, 8, 10, 11]);
    }
}
