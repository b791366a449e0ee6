//! The benchmark's peer, all in the kernel: md-raid1 over a RAM disk on each donor, by NVMe-oF/RDMA.

use anyhow::{Result, ensure};
use swapmeet_lab::{Guest, Lab, wait_until};

const DEVICE: &str = "/dev/md0";
const PORT: u16 = 4420;

/// Builds a mirror of `size_mib` on the borrower, and returns its device.
pub(crate) fn assemble(lab: &Lab, size_mib: u64) -> Result<&'static str> {
    let borrower = lab.borrower();
    borrower.run("modprobe --all nvme_rdma raid1")?;
    let mut legs = Vec::new();
    for (index, donor) in lab.donors().iter().enumerate() {
        // The rest is room for md's superblock.
        export_ram_disk(donor, size_mib + 8)?;
        legs.push(connect(borrower, donor, index)?);
    }
    // Neither a write-intent bitmap nor a first resync may slow it down.
    borrower.run(&format!(
        "MDADM_NO_UDEV=1 mdadm --create {DEVICE} --run --level=1 --metadata=1.2 --bitmap=none \
         --assume-clean --size={size_mib}M --raid-devices={} {}",
        legs.len(),
        legs.join(" "),
    ))?;
    check(borrower)?;
    Ok(DEVICE)
}

/// Fails unless the mirror has both legs and is doing no work of its own.
pub(crate) fn check(borrower: &Guest) -> Result<()> {
    let state = borrower.run("cd /sys/block/md0/md; cat degraded sync_action bitmap/location")?;
    ensure!(state == "0\nidle\nnone\n", "the mirror is not whole and idle: {state:?}");
    Ok(())
}

fn export_ram_disk(donor: &Guest, size_mib: u64) -> Result<()> {
    let (name, address, size_kib) = (donor.name(), donor.ipv4(), size_mib << 10);
    donor.run(&format!(
        "modprobe brd rd_nr=1 rd_size={size_kib}
         modprobe nvmet_rdma
         mount -t configfs configfs /sys/kernel/config
         cd /sys/kernel/config/nvmet
         mkdir subsystems/{name} subsystems/{name}/namespaces/1 ports/1
         echo 1 >subsystems/{name}/attr_allow_any_host
         echo /dev/ram0 >subsystems/{name}/namespaces/1/device_path
         echo 1 >subsystems/{name}/namespaces/1/enable
         echo rdma >ports/1/addr_trtype
         echo ipv4 >ports/1/addr_adrfam
         echo {address} >ports/1/addr_traddr
         echo {PORT} >ports/1/addr_trsvcid
         ln -s \"$PWD/subsystems/{name}\" ports/1/subsystems/"
    ))?;
    Ok(())
}

/// Connects the borrower's controller number `index` to `donor`, and returns the disk.
fn connect(borrower: &Guest, donor: &Guest, index: usize) -> Result<String> {
    let (name, address, disk) = (donor.name(), donor.ipv4(), format!("nvme{index}n1"));
    borrower.run(&format!(
        "echo transport=rdma,traddr={address},trsvcid={PORT},nqn={name} >/dev/nvme-fabrics"
    ))?;
    wait_until(&format!("{disk} appears"), || {
        Ok(borrower.run("ls /dev")?.lines().any(|device| device == disk))
    })?;
    // With native multipath the scheduler belongs to the hidden path, nvmeNcNn1.
    borrower.run(&format!(
        "for scheduler in /sys/block/nvme{index}*n1/queue/scheduler; do
             grep -qxE 'none|.*\\[none\\].*' $scheduler || echo none >$scheduler
         done"
    ))?;
    Ok(format!("/dev/{disk}"))
}
