//! What `swapmeet doctor` checks on this host: the kernel, ublk, RDMA, limits, the key and swap.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use swapmeet_cli::key_file::KeyFile;
use swapmeet_host::{SwapArea, harden, memory, own_addresses};
use swapmeet_protocol::limits::{CACHE_SLAB_BYTES, offer_limit_bytes};
use swapmeet_transport::rdma;
use swapmeet_transport::rdma::RdmaError;
use swapmeet_ublk_target as ublk;

use super::{Finding, quoted};

const NEEDED_KERNEL: [u32; 2] = [6, 4];
const NEWER_KERNEL: &str = "sudo apt install linux-image-6.12-amd64  # on Debian 12; then reboot";
const RDMA_PACKAGES: &str =
    "sudo apt install rdma-core librdmacm1 ibverbs-providers && sudo modprobe rdma_ucm";
const UBUNTU_MODULES: &str = "Ubuntu may need linux-modules-extra-$(uname -r) first";

pub(super) fn check_all(key_file: &KeyFile) -> Vec<Finding> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut findings = vec![kernel(&release), ublk(), io_uring()];
    findings.extend(rdma_links(Path::new("/sys/class/infiniband")));
    findings.extend([memlock(), key(key_file)]);
    findings.extend(sysctls(|name| read(Path::new("/proc/sys/vm").join(name)).parse().ok()));
    findings.extend(disk_swap(SwapArea::list()));
    findings
}

fn kernel(release: &str) -> Finding {
    if let Some(fixed) = ublk::first_fixed_kernel(release).filter(|_| !ublk::is_kernel_patched()) {
        let text = format!(
            "Linux {release} can lend and serve NBD, but crashes when a block device is added"
        );
        let fix = format!("sudo apt full-upgrade  # then boot {fixed} or later");
        return Finding::warning("kernel", text, fix);
    }
    let version = Vec::from_iter(release.split(['.', '-']).map_while(|it| it.parse::<u32>().ok()));
    if version[..] >= NEEDED_KERNEL[..] {
        return Finding::fine("kernel", format!("Linux {release}"));
    }
    let text = format!("Linux {release} can lend and serve NBD, but a block device needs 6.4");
    Finding::warning("kernel", text, NEWER_KERNEL)
}

fn ublk() -> Finding {
    if Path::new("/dev/ublk-control").exists() {
        return Finding::fine("ublk", "the driver is loaded");
    }
    let text = "the driver is not loaded, and a block device needs it. A donor does not";
    Finding::warning("ublk", text, format!("sudo modprobe ublk_drv  # {UBUNTU_MODULES}"))
}

fn io_uring() -> Finding {
    match ublk::check_io_uring() {
        Ok(()) => Finding::fine("io_uring", "it is allowed"),
        Err(error) => {
            let text = format!("it is refused, and a block device needs it: {error}");
            Finding::warning("io_uring", text, "sudo sysctl kernel.io_uring_disabled=0")
        }
    }
}

fn rdma_links(devices: &Path) -> Vec<Finding> {
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let link = |device: &fs::DirEntry, port: fs::DirEntry| {
        let name = format!("RDMA {}/{}", device.file_name().display(), port.file_name().display());
        let [state, rate, interface] =
            ["state", "rate", "gid_attrs/ndevs/0"].map(|it| read(port.path().join(it)));
        match state.rsplit(' ').next().unwrap_or_default() {
            "ACTIVE" => Finding::fine(name, format!("its link is active at {rate}")),
            state if interface.is_empty() => Finding::warning(
                name,
                format!("its link is {state}"),
                "sudo systemctl start opensm",
            ),
            state => {
                let fix = format!("sudo ip link set {} up", quoted(interface));
                Finding::warning(name, format!("its link is {state}"), fix)
            }
        }
    };
    let mut findings = Vec::new();
    for device in entries(devices) {
        findings.extend(entries(&device.path().join("ports")).map(|port| link(&device, port)));
    }
    findings.extend(rdma::check_host().err().map(|error| {
        let fix = match error {
            RdmaError::NoDevice if findings.is_empty() => format!(
                "sudo rdma link add rxe0 type rxe netdev eth0  # Soft-RoCE, if there is no card. \
                 {UBUNTU_MODULES}"
            ),
            _ => RDMA_PACKAGES.to_owned(),
        };
        Finding::warning("RDMA", format!("{}, so pages go by TCP", error.cause()), fix)
    }));
    findings
}

/// Checks that each RDMA device could register all of this host's RAM. Needs a tokio runtime.
pub(super) fn check_region_limits() -> Vec<Finding> {
    let ram_bytes = memory::total_bytes().unwrap_or(0);
    let check =
        |address| region_limit(address, rdma::max_regions((address, 0).into()).ok()?, ram_bytes);
    own_addresses().unwrap_or_default().into_iter().filter_map(check).collect()
}

fn region_limit(address: IpAddr, max_regions: u64, ram_bytes: u64) -> Option<Finding> {
    let bytes = offer_limit_bytes(max_regions);
    let text = format!(
        "its max_mr is {max_regions}, so a donor here can lend at most {} in small slabs",
        swapmeet_protocol::Bytes(bytes)
    );
    let fix = "sudoedit /etc/swapmeet/config.toml  # to lend more, set transport to tcp, or raise \
               max_mr in the NIC's firmware";
    (bytes < ram_bytes).then(|| Finding::warning(format!("RDMA at {address}"), text, fix))
}

fn memlock() -> Finding {
    match harden::memlock_limit() {
        None => Finding::fine("memlock", "there is no limit"),
        Some(bytes) => Finding::warning(
            "memlock",
            format!(
                "daemons started from here can lock only {}. The units have no limit",
                swapmeet_protocol::Bytes(bytes)
            ),
            "sudo prlimit --pid $$ --memlock=unlimited",
        ),
    }
}

fn key(file: &KeyFile) -> Finding {
    let path = file.path_or_default();
    let (name, is_root) = (quoted(path.display()), rustix::process::geteuid().is_root());
    match (file.load(), fs::metadata(path).map(|it| (it.mode() & 0o777, it.uid()))) {
        (Ok(keys), _) if keys.is_public() => {
            let fix = format!("sudo swapmeet keygen {name}  # or copy it from a member");
            Finding::warning("key", "there is none, so both programs keep to loopback", fix)
        }
        (Ok(_), Ok((mode, _))) if mode & 0o077 != 0 => {
            let text = format!("others than its owner may use {name}, whose mode is {mode:o}");
            Finding::problem("key", text, format!("sudo chmod 600 {name}"))
        }
        (Ok(_), Ok((_, owner @ 1..))) if is_root => {
            let text = format!("{name} belongs to user {owner}, so the units cannot read it");
            Finding::problem("key", text, format!("sudo chown root: {name}"))
        }
        (Ok(_), _) => Finding::fine("key", format!("{name} is private")),
        (Err(error), Ok(_)) if fs::File::open(path).is_err() => {
            Finding::problem("key", error, "sudo swapmeet doctor")
        }
        (Err(error), _) => {
            Finding::problem("key", error, format!("sudo scp -p MEMBER:{name} {name}"))
        }
    }
}

fn sysctls(value_of: impl Fn(&str) -> Option<u64>) -> Vec<Finding> {
    // At worst, each slab that a donor lends is a mapping of its own.
    let mappings = memory::total_bytes().unwrap_or(0) / CACHE_SLAB_BYTES + 4096;
    let reserve_kib = (memory::base_reserve_bytes() >> 10) + 1024;
    let rules = [
        (
            "max_map_count",
            mappings..=u64::MAX,
            mappings,
            "a donor may run out of mappings for its slabs",
        ),
        ("swappiness", 60..=200, 100, "the kernel drops files from disk rather than swap to RAM"),
        ("page-cluster", 0..=3, 3, "a swap-in may fetch many pages that may not be needed"),
        (
            "min_free_kbytes",
            reserve_kib..=u64::MAX,
            if memory::is_small_host() { 16_384 } else { 32_768 },
            "packets may fail when memory runs out. A borrower raises it itself",
        ),
    ];
    let check = |(name, good, best, harm): (_, std::ops::RangeInclusive<_>, _, _)| {
        let (value, subject) = (value_of(name)?, format!("vm.{name}"));
        Some(match good.contains(&value) {
            true => Finding::fine(subject, value),
            false => Finding::warning(
                &subject,
                format!("at {value}, {harm}"),
                format!("sudo sysctl {subject}={best}"),
            ),
        })
    };
    rules.into_iter().filter_map(check).collect()
}

fn disk_swap(areas: io::Result<Vec<SwapArea>>) -> Vec<Finding> {
    let areas = match areas {
        Ok(areas) => areas.into_iter().map(|it| it.path.display().to_string()),
        Err(error) => {
            return vec![Finding::warning("disk swap", error, "zgrep CONFIG_SWAP /boot/config-*")];
        }
    };
    let disks = areas.filter(|it| !it.starts_with("/dev/ublkb") && !it.starts_with("/dev/zram"));
    let warn = |area: String| {
        let area = quoted(area);
        let text = format!("{area} would take the pages that the pool has no room for");
        Finding::warning(
            "disk swap",
            text,
            format!("sudo swapoff {area}  # and take it out of /etc/fstab"),
        )
    };
    let warnings = Vec::from_iter(disks.map(warn));
    if warnings.is_empty() { vec![Finding::fine("disk swap", "there is none")] } else { warnings }
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fixes(findings: impl IntoIterator<Item = Finding>) -> Vec<String> {
        let fix =
            |it: Finding| Some(it.to_string().split_once("$ ")?.1.split("  #").next()?.to_owned());
        findings.into_iter().filter_map(fix).collect()
    }

    #[test]
    fn only_a_failed_check_gets_a_fix_that_can_be_pasted() {
        assert_eq!(fixes(["6.1.0-37-amd64", "6.4", "6.12.9+deb12", "7.0.1"].map(kernel)).len(), 1);
        let values = |name: &str| {
            Some(if name == "page-cluster" { 4 } else { 100 }).filter(|_| !name.contains('_'))
        };
        assert_eq!(fixes(sysctls(values)), ["sudo sysctl vm.page-cluster=3"]);
        assert_eq!(fixes(sysctls(|name| (name == "max_map_count").then_some(4096))).len(), 1);
        let area =
            |path: &str| SwapArea { path: path.into(), bytes: 0, used_bytes: 0, priority: 0 };
        let areas = ["/dev/ublkb0p1", "/dev/zram0", "/my $swap"].map(area);
        assert_eq!(fixes(disk_swap(Ok(areas.into()))), ["sudo swapoff '/my $swap'"]);
        assert_eq!(fixes(disk_swap(Err(io::ErrorKind::NotFound.into()))).len(), 1);
    }

    #[test]
    fn a_device_with_too_few_regions_for_the_hosts_ram_is_named() {
        let finding = |ram_gib: u64| region_limit([192, 0, 2, 1].into(), 65_536, ram_gib << 30);
        assert!(finding(112).is_none());
        assert!(finding(113).unwrap().to_string().contains("max_mr is 65536"));
    }

    #[test]
    fn a_link_that_is_down_names_its_interface() {
        let devices = tempfile::tempdir().unwrap();
        let port = devices.path().join("mlx5_0/ports/1");
        fs::create_dir_all(port.join("gid_attrs/ndevs")).unwrap();
        fs::write(port.join("state"), "1: DOWN\n").unwrap();
        fs::write(port.join("gid_attrs/ndevs/0"), "ens1\n").unwrap();
        assert_eq!(fixes(rdma_links(devices.path()))[0], "sudo ip link set ens1 up");
    }
}
