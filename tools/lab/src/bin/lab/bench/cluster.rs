//! A pool on the benchmark's machines, and the block devices that it serves.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use swapmeet_lab::{PoolStatus, State, Status, wait_until};

use super::Options;
use super::comparison::Device;
use super::machine::{Machine, Network, process_seconds};

/// The port of each machine's first memserver. It is not the default, since a real machine may
/// already run a memserver.
const PORT: u16 = 7466;

pub(super) struct Cluster<'a> {
    borrower: &'a Machine<'a>,
    network: Network,
    /// The machine and process id of each memserver.
    pub(super) memservers: Vec<(&'a Machine<'a>, u32)>,
    /// The flags with which a volume is served.
    flags: String,
}

impl<'a> Cluster<'a> {
    /// Starts the pool of `layout`, to which each of `donors` lends `lend_mib`. Each layout has a
    /// pool of its own. A mirrored volume's has one memserver on each machine, so that its copies
    /// are where the peer's are. A packed volume's has several, so that its stripes are wide.
    pub(super) fn start(
        options: &Options,
        borrower: &'a Machine<'a>,
        donors: &'a [Machine<'a>],
        network: Network,
        layout: Device,
        lend_mib: u64,
    ) -> Result<Self> {
        let (first_port, each) = match layout {
            Device::Packed => (PORT + 1, u16::from(options.memservers)),
            _ => (PORT, 1),
        };
        let (layout, lend_mib) = (layout.name(), lend_mib.div_ceil(each.into()).max(32));
        eprintln!("Setting up the pool for the {layout} volume.");
        let key = borrower
            .run(&format!("modprobe ublk_drv; swapmeet keygen {layout}.key; cat {layout}.key"))?;
        let address = |donor: &Machine, number| SocketAddr::new(donor.address, first_port + number);
        let join = Vec::from_iter(donors.iter().map(|it| address(it, 0).to_string())).join(",");
        let pool_flags = format!("--key-file {layout}.key --join {join}");
        let flags = format!("--transport {} {pool_flags}", network.name());
        let mut memservers = Vec::new();
        for donor in donors {
            donor.run(&format!("echo '{}' >{layout}.key", key.trim()))?;
            for address in (0..each).map(|number| address(donor, number).to_string()) {
                let name = format!("{layout}{}", memservers.len());
                let command = format!(
                    "memserver --lend {lend_mib}M --listen {address} --name {name} --zone {name} \
                     {flags}"
                );
                memservers.push((donor, donor.start(&name, &command, &address)?.0));
            }
        }
        wait_until("the pool knows all its donors", || {
            let json = borrower.run(&format!("swapmeet pool --json {pool_flags}"))?;
            Ok(serde_json::from_str::<PoolStatus>(&json)?.donors.len() == memservers.len())
        })?;
        let flags = format!("{flags} {}", options.swapmeet_flags);
        Ok(Self { borrower, network, memservers, flags })
    }

    /// Runs `swapmeet WORDS`, which serves the volume `name`. Returns the process id of its parent
    /// process, and its block device.
    pub(super) fn serve(&self, name: &str, words: &str) -> Result<(u32, String)> {
        self.borrower.start(name, &format!("swapmeet {words} --run-dir . {}", self.flags), "/dev/")
    }

    pub(super) fn status(&self, name: &str) -> Result<Status> {
        let json = self.borrower.run(&format!("swapmeet status {name} --json --run-dir ."))?;
        Ok(serde_json::from_str(&json)?)
    }

    /// Fails unless the volume `name` has all its copies, and reaches them by the pool's network.
    /// A volume that has lost a copy would be unfairly fast.
    pub(super) fn check(&self, name: &str) -> Result<()> {
        let status = self.status(name)?;
        let is_on_network = status.donors.iter().all(|it| it.transport == self.network.name());
        ensure!(
            status.state == State::Healthy && !status.donors.is_empty() && is_on_network,
            "{name} is not healthy over {}: {status:?}",
            self.network.name()
        );
        Ok(())
    }

    /// The CPU seconds that all the memservers have used so far.
    pub(super) fn memservers_seconds(&self) -> Result<f64> {
        let stat = |(donor, pid): &(&Machine, _)| donor.run(&format!("cat /proc/{pid}/stat"));
        self.memservers.iter().map(|it| Ok(process_seconds(&stat(it)?))).sum()
    }
}
