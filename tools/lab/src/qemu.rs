//! The QEMU process of one guest.

use std::fs::File;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Context, Result};

use crate::switch::Mac;
use crate::tool::output_of;

/// The initramfs's name in the run directory.
pub(crate) const INITRAMFS: &str = "initramfs";

/// One guest's identity and hardware.
#[derive(Clone)]
pub(crate) struct Machine {
    pub(crate) name: String,
    /// The last part of the guest's MAC, IPv4 and IPv6 addresses.
    pub(crate) number: u8,
    pub(crate) memory_mib: u64,
    /// How many NUMA nodes the kernel divides the RAM into.
    pub(crate) nodes: u8,
    pub(crate) cpus: u8,
    pub(crate) parallel_cpus: bool,
    pub(crate) has_disk: bool,
}

impl Machine {
    pub(crate) fn mac(&self) -> Mac {
        [2, 0, 0, 0, 0, self.number]
    }

    pub(crate) fn ipv4(&self) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, self.number)
    }

    pub(crate) fn ipv6(&self) -> Ipv6Addr {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, self.number.into())
    }

    /// QEMU's options for the guest's disk, if it has one. Creates the disk's image on first use.
    fn disk(&self, run_directory: &Path) -> Result<Vec<String>> {
        let file = format!("{}.disk", self.name);
        if !self.has_disk {
            return Ok(Vec::new());
        } else if !run_directory.join(&file).exists() {
            output_of(Command::new("mkfs.ext4").args([&file, "256M"]).current_dir(run_directory))?;
        }
        Ok(vec!["-drive".to_owned(), format!("file={file},format=raw,if=virtio,cache=unsafe")])
    }

    /// The file that receives the guest's console output, relative to the run directory.
    pub(crate) fn console_file(&self) -> PathBuf {
        format!("{}-console.log", self.name).into()
    }
}

/// A running QEMU process. It is killed when this is dropped, or when the thread that started it
/// ends.
pub(crate) struct Qemu(Child);

impl Qemu {
    /// Boots `machine`, always under emulation, because nested KVM can open successfully and then
    /// hang.
    pub(crate) fn start(
        machine: &Machine,
        kernel_image: &Path,
        run_directory: &Path,
        network: UnixStream,
        agent: UnixStream,
    ) -> Result<Self> {
        let Machine { name, memory_mib, nodes, cpus, parallel_cpus, .. } = machine;
        let threads = if *parallel_cpus { "multi" } else { "single" };
        let mac = machine.mac().map(|byte| format!("{byte:02x}")).join(":");
        let numa = if *nodes > 1 { format!(" numa=fake={nodes}") } else { String::new() };
        let kernel_options = format!(
            "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check net.ifnames=0 \
             sysctl.kernel.hung_task_check_interval_secs=10 \
             lab_name={name} lab_ipv4={} lab_ipv6={}{numa}",
            machine.ipv4(),
            machine.ipv6(),
        );
        let child = Command::new("setpriv")
            .args(["--pdeathsig", "KILL", "qemu-system-x86_64"])
            .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
            // Use a basic CPU model: emulated vector and string instructions are slower than the
            // plain code that they replace. Leave out `cmpxchg16b` too: QEMU 7.2 can put garbage in
            // the flags register after it, and an interrupt just then crashes the guest's kernel.
            .args(["-accel", &format!("tcg,thread={threads}"), "-cpu", "qemu64,-cx16"])
            .args(["-smp", &cpus.to_string(), "-m", &memory_mib.to_string()])
            .args(["-initrd", INITRAMFS, "-append", &kernel_options, "-kernel"])
            .arg(kernel_image)
            .args(["-serial", "chardev:console", "-chardev"])
            .arg(format!("file,id=console,append=on,path={}", machine.console_file().display()))
            .args(machine.disk(run_directory)?)
            .arg("-virtfs")
            .arg("local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap")
            // Pass the network and agent sockets as QEMU's stdin and stdout, so they need no paths.
            .stdin(OwnedFd::from(network))
            .args(["-netdev", "socket,id=network,fd=0"])
            .args(["-device", &format!("virtio-net-pci,netdev=network,mac={mac},romfile=")])
            .stdout(OwnedFd::from(agent))
            .args(["-chardev", "socket,id=agent,fd=1", "-device", "virtio-serial-pci,max_ports=2"])
            .args(["-device", "virtserialport,chardev=agent,nr=1,name=agent"])
            .stderr(File::create(run_directory.join(format!("{name}-qemu.log")))?)
            .current_dir(run_directory)
            .spawn()
            .context("cannot start QEMU through setpriv")?;
        Ok(Self(child))
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }

    /// Kills QEMU, which to the guest is a power cut.
    pub(crate) fn kill(&mut self) {
        // These calls fail only if the process is already gone.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        self.kill();
    }
}
