//! Keeps a borrower's threads, and a donor's slabs, on the NUMA node of the NIC.

use std::ffi::{c_int, c_ulong};
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::network::interface_with;

/// Confines this thread, and those that it starts, to the NUMA node of the NIC that has `address`.
/// The kernel then allocates their memory there too.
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

/// Has the kernel take this thread's new memory from the NUMA node of the NIC that has `address`,
/// and from other nodes once that one is full. A policy that the thread already has, as from
/// `numactl`, is kept.
pub fn prefer_nic_node(address: IpAddr) {
    let node =
        interface_with(address).and_then(|name| node_of(&Path::new("/sys/class/net").join(name)));
    let has_several_nodes = Path::new("/sys/devices/system/node/node1").exists();
    let Some(node) = node.filter(|&node| has_several_nodes && node < c_ulong::BITS) else { return };
    let (mut policy, nodes): (c_int, c_ulong) = (libc::MPOL_DEFAULT, 1 << node);
    // The kernel reads one bit fewer than it is told to.
    let (bits, none) = (c_ulong::from(c_ulong::BITS) + 1, c_ulong::MIN);
    // SAFETY: the first call writes only `policy`, and the second reads only `nodes`.
    let is_set = unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, none, none, none, none) == 0
            && policy == libc::MPOL_DEFAULT
            && libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_PREFERRED, &raw const nodes, bits)
                == 0
    };
    if is_set {
        log::info!("preferring the memory of NUMA node {node}, which has the NIC");
    }
}

/// Reads `attribute` of the NIC whose sysfs directory is `interface`. A VLAN or a bond has no
/// device of its own, so the first interface beneath it is used. A virtio NIC's attributes are
/// those of the PCI device above it.
fn read_of_nic(interface: &Path, attribute: &str) -> Option<String> {
    let read = |device| fs::read_to_string(interface.join(device).join(attribute)).ok();
    read("device").or_else(|| read("device/..")).or_else(|| {
        let is_lower = |it: &fs::DirEntry| it.file_name().as_encoded_bytes().starts_with(b"lower_");
        read_of_nic(&fs::read_dir(interface).ok()?.flatten().find(is_lower)?.path(), attribute)
    })
}

/// The NUMA node of the NIC whose sysfs directory is `interface`. The kernel gives -1 for none.
fn node_of(interface: &Path) -> Option<u32> {
    read_of_nic(interface, "numa_node")?.trim().parse().ok()
}

/// The CPUs that are local to the NIC whose sysfs directory is `interface`.
fn cpus_near(interface: &Path) -> Option<Vec<usize>> {
    let list = read_of_nic(interface, "local_cpulist")?;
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
