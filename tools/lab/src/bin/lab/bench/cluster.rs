//! A pool on the benchmark's machines that talks RDMA, and the block devices that it serves.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use swapmeet_lab::{PoolStatus, Status, wait_until};

use super::fio::{self, Run};
use super::machine::{CPU_LINE, Machine, busy_seconds, process_seconds};

/// The port of each machine's first memserver. It is not the default, since a real machine may
/// already run a memserver.
const PORT: u16 = 7466;

pub(super) struct Cluster<'a> {
    pub(super) borrower: &'a Machine<'a>,
    pub(super) donors: &'a [Machine<'a>],
    /// The machine and process id of each memserver.
    pub(super) memservers: Vec<(&'a Machine<'a>, u32)>,
    /// The flags with which a program joins the pool.
    flags: String,
}

impl<'a> Cluster<'a> {
    /// Starts `each` memservers on each of `donors`. Every memserver has a zone of its own.
    pub(super) fn start(
        borrower: &'a Machine<'a>,
        donors: &'a [Machine<'a>],
        each: u8,
        lend_mib: u64,
    ) -> Result<Self> {
        eprintln!("Setting up swapmeet.");
        let key = borrower.run("modprobe ublk_drv; swapmeet keygen key; cat key")?;
        let address = |donor: &Machine, number| SocketAddr::new(donor.address, PORT + number);
        let join = Vec::from_iter(donors.iter().map(|it| address(it, 0).to_string())).join(",");
        let pool_flags = format!("--key-file key --join {join}");
        let flags = format!("--transport rdma {pool_flags}");
        let mut memservers = Vec::new();
        for donor in donors {
            donor.run(&format!("echo '{}' >key", key.trim()))?;
            for address in (0..each.into()).map(|number| address(donor, number).to_string()) {
                let name = format!("memserver{}", memservers.len());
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
        Ok(Self { borrower, donors, memservers, flags })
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

    /// Runs a fio job on `device`. Returns its results, and the borrower's CPU seconds without
    /// fio's start-up.
    pub(super) fn fio(&self, device: &str, job: &str) -> Result<(Run, f64)> {
        let output = self.borrower.run(&format!(
            "fio {} --ioengine=libaio --direct=1 --filename={device} --exec_prerun='{CPU_LINE}' \
             --exec_postrun='{CPU_LINE}'\ncat bench.prerun.txt bench.postrun.txt",
            fio::arguments(job)
        ))?;
        let mut lines = output.lines().rev().map(busy_seconds);
        let (after, before) = lines.next().zip(lines.next()).context("fio printed nothing")?;
        Ok((Run::parse(&output)?, after - before))
    }

    /// Runs `load`, which returns its results and the borrower's CPU seconds. Adds the CPU seconds
    /// that the donors' machines used meanwhile.
    pub(super) fn with_donors_seconds(
        &self,
        load: impl FnOnce() -> Result<(Run, f64)>,
    ) -> Result<(Run, [f64; 2])> {
        let seconds = || -> Result<f64> {
            self.donors.iter().map(|donor| Ok(busy_seconds(&donor.run(CPU_LINE)?))).sum()
        };
        let (before, (run, borrower_seconds)) = (seconds()?, load()?);
        Ok((run, [borrower_seconds, seconds()? - before]))
    }

    /// The CPU seconds that all the memservers have used so far.
    pub(super) fn memservers_seconds(&self) -> Result<f64> {
        let stat = |(donor, pid): &(&Machine, _)| donor.run(&format!("cat /proc/{pid}/stat"));
        self.memservers.iter().map(|it| Ok(process_seconds(&stat(it)?))).sum()
    }
}
