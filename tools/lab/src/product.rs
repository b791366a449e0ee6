//! Drives `memserver` and `swapmeet` in the guests, through their command lines alone.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::Signal;

use crate::guest::Guest;
use crate::lab::Lab;
use crate::process::{PATIENCE, Process, wait_until};
use crate::tool::output_of;
use crate::{MIB, State, Status};

const PORT: u16 = 7464;

/// The most RAM that the borrower's daemon may use: 32 MiB, plus 4 MiB for each queue, plus 0.15%
/// of the volume's size.
pub fn daemon_memory_bound(queues: u64, volume_bytes: u64) -> u64 {
    (32 + 4 * queues) * MIB + volume_bytes * 15 / 10_000
}

/// A memserver on every donor, all with one key.
pub struct Pool<'lab> {
    lab: &'lab Lab,
    donors: Vec<&'lab Guest>,
    lend_mib: u64,
    /// The key, at a path that every guest can read.
    pub key_file: String,
    /// Where each memserver listens, in the order of the donors.
    pub addresses: Vec<SocketAddr>,
    /// The memserver processes, in the order of the donors.
    pub memservers: Vec<Process<'lab>>,
}

impl<'lab> Pool<'lab> {
    /// Has every donor lend `lend_mib`, over IPv4.
    pub fn start(lab: &'lab Lab, lend_mib: u64) -> Result<Self> {
        Self::start_on(lab, &Vec::from_iter(lab.donors()), lend_mib, |donor| donor.ipv4().into())
    }

    /// Has each of `donors` lend `lend_mib`, at the address that `address_of` picks.
    pub fn start_on(
        lab: &'lab Lab,
        donors: &[&'lab Guest],
        lend_mib: u64,
        address_of: impl Fn(&Guest) -> IpAddr,
    ) -> Result<Self> {
        let key_file = lab.directory().join("key");
        if !key_file.exists() {
            let swapmeet = lab.directory().join("bin/swapmeet");
            output_of(Command::new(swapmeet).arg("keygen").arg(&key_file))?;
        }
        let mut pool = Self {
            lab,
            donors: donors.to_vec(),
            lend_mib,
            key_file: key_file.display().to_string(),
            addresses: donors.iter().map(|donor| (address_of(donor), PORT).into()).collect(),
            memservers: Vec::new(),
        };
        pool.memservers =
            (0..donors.len()).map(|donor| pool.spawn(donor)).collect::<Result<_>>()?;
        for (memserver, address) in pool.memservers.iter_mut().zip(&pool.addresses) {
            memserver.line_with(&address.to_string())?;
        }
        Ok(pool)
    }

    /// Kills one donor's memserver and starts another, which holds nothing, in its place.
    pub fn restart(&mut self, donor: usize) -> Result<()> {
        self.memservers[donor].signal(Signal::KILL)?;
        self.memservers[donor].wait(PATIENCE)?;
        self.memservers[donor] = self.spawn(donor)?;
        self.memservers[donor].line_with(&self.addresses[donor].to_string())?;
        Ok(())
    }

    /// The command line `swapmeet WORDS`, for this pool.
    pub fn command(&self, words: &str) -> String {
        format!("swapmeet {words} {}", self.flags())
    }

    /// Gives the borrower swap in this pool.
    pub fn swap(&self, options: &str) -> Result<Served<'lab>> {
        self.swap_on(self.lab.borrower(), options)
    }

    /// Gives any guest swap in this pool.
    pub fn swap_on(&self, guest: &'lab Guest, options: &str) -> Result<Served<'lab>> {
        self.serve(guest, "swap", &format!("swap {options}"))
    }

    /// Serves a named volume as a block device.
    pub fn attach(&self, guest: &'lab Guest, name: &'static str) -> Result<Served<'lab>> {
        self.serve(guest, name, &format!("attach {name}"))
    }

    /// Serves a swap volume on the borrower and then runs `swapoff`, which frees the device for
    /// direct I/O.
    pub fn raw_device(&self, options: &str) -> Result<Served<'lab>> {
        let swap = self.swap(options)?;
        swap.borrower.run(&format!("swapoff {}", swap.device))?;
        Ok(swap)
    }

    /// Runs `swapmeet WORDS`, which serves the volume `name` as a block device.
    pub fn serve(
        &self,
        borrower: &'lab Guest,
        name: &'static str,
        words: &str,
    ) -> Result<Served<'lab>> {
        Served::start(borrower, name, &self.command(words))
    }

    fn spawn(&self, donor: usize) -> Result<Process<'lab>> {
        let (lend_mib, address, flags) = (self.lend_mib, self.addresses[donor], self.flags());
        self.donors[donor]
            .spawn(&format!("memserver --lend {lend_mib}M --listen {address} {flags}"))
    }

    fn flags(&self) -> String {
        let join: Vec<_> = self.addresses.iter().map(SocketAddr::to_string).collect();
        format!("--join {} --key-file {}", join.join(","), self.key_file)
    }
}

/// A volume, and the daemon that serves it.
pub struct Served<'lab> {
    /// The guest that serves the volume.
    pub borrower: &'lab Guest,
    name: &'static str,
    /// The daemon's process, such as `swapmeet swap` or `swapmeet attach`.
    pub daemon: Process<'lab>,
    /// The volume's block device, `/dev/ublkbN`.
    pub device: String,
}

impl<'lab> Served<'lab> {
    /// Runs `command`, which serves the volume `name` as a block device.
    pub fn start(borrower: &'lab Guest, name: &'static str, command: &str) -> Result<Self> {
        let mut daemon = borrower.spawn(command)?;
        let device = daemon.line_with("/dev/ublkb")?;
        Ok(Self { borrower, name, daemon, device })
    }

    /// Runs `swapmeet status` for the volume, and parses its output.
    pub fn status(&self) -> Result<Status> {
        let json = self.borrower.run(&format!("swapmeet status {} --json", self.name))?;
        serde_json::from_str(&json).with_context(|| format!("cannot read the status {json}"))
    }

    /// Waits until the status shows `state`.
    pub fn wait_for(&self, state: State) -> Result<()> {
        wait_until(&format!("the volume is {state:?}"), || Ok(self.status()?.state == state))
    }

    /// A memory figure such as `VmRSS`, in bytes, summed over the daemon's parent and worker
    /// processes.
    pub fn daemon_memory(&self, field: &str) -> Result<u64> {
        let figure = |pid| self.borrower.memory_figure(&format!("/proc/{pid}/status"), field);
        Ok(figure(self.daemon.pid())? + figure(self.status()?.worker_pid)?)
    }

    /// The most RAM that the daemon has taken. The parent and the worker map the same program and
    /// libraries, which are in RAM only once.
    pub fn daemon_peak_memory(&self) -> Result<u64> {
        let parent = format!("/proc/{}/status", self.daemon.pid());
        Ok(self.daemon_memory("VmHWM")? - self.borrower.memory_figure(&parent, "RssFile")?)
    }

    /// Detaches the volume, and waits for its daemon to exit with status 0.
    pub fn detach(mut self) -> Result<()> {
        self.borrower.run(&format!("swapmeet detach {}", self.name))?;
        self.daemon.succeed().map(drop)
    }
}
