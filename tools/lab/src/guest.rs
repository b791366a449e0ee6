//! One QEMU guest: running commands in it, and injecting faults such as a power cut.

use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::agent::Agent;
use crate::console;
use crate::process::{Output, PATIENCE, Process, wait_until};
use crate::qemu::{Machine, Qemu};
use crate::switch::Link;

const STATE_SCRIPT: &str = include_str!("state.sh");
/// How long [`STATE_SCRIPT`] may print nothing.
const STATE_PATIENCE: Duration = Duration::from_secs(20);

/// A virtual machine in the lab. Its commands run as root in `sh`, with the programs under test on
/// their `PATH`.
pub struct Guest {
    machine: Machine,
    qemu: Mutex<Qemu>,
    link: Link,
    kernel_image: PathBuf,
    agent: Agent,
    run_directory: PathBuf,
    booted: Instant,
}

impl Guest {
    /// Starts the guest's QEMU, and returns at once. The first command waits for the boot.
    pub(crate) fn boot(
        machine: Machine,
        kernel_image: &Path,
        run_directory: &Path,
        link: Link,
    ) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let qemu = Qemu::start(&machine, kernel_image, run_directory, link.plug()?, theirs)?;
        Ok(Self {
            machine,
            qemu: Mutex::new(qemu),
            link,
            kernel_image: kernel_image.to_owned(),
            agent: Agent::new(ours)?,
            run_directory: run_directory.to_owned(),
            booted: Instant::now(),
        })
    }

    /// The guest's host name.
    pub fn name(&self) -> &str {
        &self.machine.name
    }

    /// The guest's IPv4 address.
    pub fn ipv4(&self) -> Ipv4Addr {
        self.machine.ipv4()
    }

    /// The guest's IPv6 address.
    pub fn ipv6(&self) -> Ipv6Addr {
        self.machine.ipv6()
    }

    /// Runs a shell script, and returns its standard output. Fails at the first command that fails.
    pub fn run(&self, script: &str) -> Result<String> {
        self.start(script, "commands")?.succeed()
    }

    /// Runs a shell script, and returns its exit status and output whether or not it succeeds.
    pub fn attempt(&self, script: &str) -> Result<Output> {
        self.start(script, "commands")?.wait(PATIENCE)
    }

    /// Starts one program in the background, with a log file named after it.
    pub fn spawn(&self, command: &str) -> Result<Process<'_>> {
        let program = command.split_whitespace().next().unwrap_or_default();
        self.start(&format!("exec {command}"), &program.replace('/', ""))
    }

    /// The value of `field`, in bytes, from a file in the guest that is laid out like
    /// `/proc/meminfo`.
    pub fn memory_figure(&self, file: &str, field: &str) -> Result<u64> {
        crate::memory_figure(&self.run(&format!("cat {file}"))?, field)
    }

    /// Kills the guest at once, as a power cut would.
    pub fn kill(&self) {
        self.qemu.lock().unwrap_or_else(PoisonError::into_inner).kill();
    }

    /// Shuts the guest down through systemd, as for a reboot, and waits until QEMU has exited.
    pub fn shut_down(&self) -> Result<()> {
        self.spawn("systemctl reboot")?;
        wait_until(&format!("{} has shut down", self.name()), || {
            Ok(self.qemu.lock().unwrap_or_else(PoisonError::into_inner).has_ended())
        })
    }

    /// Kills the guest if it still runs, and boots the same machine again as a new `Guest`.
    pub fn reboot(&self) -> Result<Self> {
        self.kill();
        Self::boot(self.machine.clone(), &self.kernel_image, &self.run_directory, self.link.clone())
    }

    /// Silently drops every Ethernet frame to or from the guest. The guest still runs commands,
    /// which do not travel over the network.
    pub fn cut_link(&self) {
        self.link.set_cut(true);
    }

    /// Undoes [`Guest::cut_link`].
    pub fn restore_link(&self) {
        self.link.set_cut(false);
    }

    /// Has the guest write what its threads wait for to its `state` log, which tells one kind of
    /// hang from another. Gives up on a guest that is dead or frozen.
    pub(crate) fn log_state(&self) -> Result<()> {
        let (_, events) = self.agent.start(STATE_SCRIPT, self.log("state")?)?;
        // The channel closes when the script has ended.
        while events.recv_timeout(STATE_PATIENCE).is_ok() {}
        Ok(())
    }

    /// The first line on the guest's console that reports a kernel crash, lockup or OOM kill.
    pub(crate) fn kernel_failure(&self, allows_oom_kills: bool) -> Result<Option<String>> {
        let printed = fs::read(self.run_directory.join(self.machine.console_file()))
            .with_context(|| format!("{} has no console", self.name()))?;
        Ok(console::kernel_failure(&String::from_utf8_lossy(&printed), allows_oom_kills))
    }

    fn start(&self, script: &str, log_name: &str) -> Result<Process<'_>> {
        let mut log = self.log(log_name)?;
        writeln!(log, "[{:.1} s] $ {script}", self.booted.elapsed().as_secs_f64())?;
        Process::start(&self.agent, self.name(), script, log)
    }

    fn log(&self, name: &str) -> Result<File> {
        let path = self.run_directory.join(format!("{}-{name}.log", self.name()));
        Ok(File::options().create(true).append(true).open(path)?)
    }
}
