//! Sets up the system that swapmeet's block devices are compared with. It is all in the kernel:
//! md-raid1 over one RAM disk on each donor, reached by NVMe over RDMA or TCP.
//!
//! A real machine has disks of its own, which must not be touched. So every device is looked up by
//! a name that this module gave it.

use anyhow::{Result, ensure};
use swapmeet_lab::wait_until;

use super::loads::VOLUME_MIB;
use super::machine::{Machine, Network};

const DEVICE: &str = "/dev/md/swapmeet-bench";
const NAME: &str = "swapmeet-bench";
const PORT: u16 = 7465;

/// Assembles the mirror, and returns its block device.
pub(super) fn assemble(borrower: &Machine, donors: &[Machine], network: Network) -> Result<String> {
    eprintln!("Setting up the peer.");
    let transport = network.name();
    borrower.run(&format!("modprobe --all nvme_{transport} raid1"))?;
    let mut legs = Vec::new();
    for (number, donor) in donors.iter().enumerate() {
        let name = format!("{NAME}-{number}");
        export_ram_disk(donor, &name, transport)?;
        legs.push(connect(borrower, donor, &name, transport)?);
    }
    // Use no write-intent bitmap and no initial resync, either of which would slow the mirror down.
    let create = format!(
        "MDADM_NO_UDEV=1 mdadm --create {DEVICE} --run --level=1 --metadata=1.2 --bitmap=none \
         --assume-clean --size={VOLUME_MIB}M --raid-devices={} {}",
        legs.len(),
        legs.join(" "),
    );
    borrower
        .change(&create, &format!("MDADM_NO_UDEV=1 mdadm --stop {DEVICE} && rm -f {DEVICE}"))?;
    check(borrower).map(|()| DEVICE.to_owned())
}

/// Fails unless the mirror has both legs and is doing no work of its own.
pub(super) fn check(borrower: &Machine) -> Result<()> {
    let state = borrower.run(&format!(
        "cd /sys/block/$(basename $(realpath {DEVICE}))/md; cat degraded sync_action bitmap/location"
    ))?;
    ensure!(state == "0\nidle\nnone\n", "the mirror is not whole and idle: {state:?}");
    Ok(())
}

fn export_ram_disk(donor: &Machine, name: &str, transport: &str) -> Result<()> {
    // The extra 8 MiB is room for md's superblock.
    let (address, size_kib) = (donor.address, (VOLUME_MIB + 8) << 10);
    let family = if address.is_ipv4() { "ipv4" } else { "ipv6" };
    let (disk, port) = (format!("subsystems/{name}/namespaces/1"), format!("ports/{PORT}"));
    // `--first-time` fails if `brd` is already loaded, since its RAM disks may then be in use.
    donor.run(&format!("modprobe --first-time brd rd_nr=1 rd_size={size_kib}"))?;
    let export = format!(
        "modprobe nvmet_{transport}
         mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
         cd /sys/kernel/config/nvmet
         mkdir subsystems/{name} {disk} {port}
         echo 1 >subsystems/{name}/attr_allow_any_host
         echo /dev/ram0 >{disk}/device_path
         echo 1 >{disk}/enable
         echo {transport} >{port}/addr_trtype
         echo {family} >{port}/addr_adrfam
         echo {address} >{port}/addr_traddr
         echo {PORT} >{port}/addr_trsvcid
         ln -s \"$PWD/subsystems/{name}\" {port}/subsystems/"
    );
    let undo = format!(
        "(cd /sys/kernel/config/nvmet && rm {port}/subsystems/{name} && rmdir {port} {disk} \
         subsystems/{name}); rmmod brd"
    );
    donor.change(&export, &undo).map(drop)
}

/// Connects the borrower to the donor's NVMe-oF subsystem `name`, and returns the disk's path.
fn connect(borrower: &Machine, donor: &Machine, name: &str, transport: &str) -> Result<String> {
    let address = donor.address;
    let all = |files| format!("$(grep -slx {name} {files}/subsysnqn | sed 's,/subsysnqn,,')");
    borrower.change(
        &format!(
            "echo transport={transport},traddr={address},trsvcid={PORT},nqn={name} \
             >/dev/nvme-fabrics"
        ),
        &format!("for it in {}; do echo 1 >$it/delete_controller; done", all("/sys/class/nvme/*")),
    )?;
    // With native multipath the scheduler belongs to a hidden path, which has no device node.
    let find = format!(
        "for device in {}; do
             cd $(dirname $device)
             grep -sqE '^none *$|\\[none' queue/scheduler || ! test -e mq || echo none >queue/scheduler
             ! test -b /dev/$(basename $PWD) || echo /dev/$(basename $PWD)
         done",
        all("/sys/block/nvme*/device")
    );
    let mut disk = String::new();
    wait_until(&format!("the disk {name} appears"), || {
        disk = borrower.run(&find)?;
        Ok(!disk.is_empty())
    })?;
    Ok(disk.trim().to_owned())
}
