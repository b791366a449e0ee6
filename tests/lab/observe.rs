//! What scenarios do to a volume's pages, and what they can see from outside the product.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use swapmeet_lab::{Exit, Guest, Lab, MIB, PAGE, PATIENCE, Pool, Process, Served, wait_until};

/// Twice the time that a borrower takes to notice a silent donor. I/O that would wrongly end has
/// ended by then.
pub(crate) const LONG_SILENCE: Duration = Duration::from_secs(10);

/// The version of a page that reads as zeros.
pub(crate) const ZEROS: u64 = 0;

/// The slab size of the volumes that scenarios make.
pub(crate) const SLAB_BYTES: u64 = 2 * MIB;
pub(crate) const SLAB_PAGES: u64 = SLAB_BYTES / PAGE as u64;

/// Stamped direct I/O on a volume's device.
pub(crate) trait Pages<'lab> {
    /// Starts `lab-guest write` or `lab-guest verify`.
    fn start(&self, verb: &str, pages: Range<u64>, version: u64) -> Result<Process<'lab>>;

    fn write(&self, pages: Range<u64>, version: u64) -> Result<()> {
        self.start("write", pages, version)?.succeed().map(drop)
    }

    fn verify(&self, pages: Range<u64>, version: u64) -> Result<()> {
        self.start("verify", pages, version)?.succeed().map(drop)
    }
}

impl<'lab> Pages<'lab> for Served<'lab> {
    fn start(&self, verb: &str, pages: Range<u64>, version: u64) -> Result<Process<'lab>> {
        self.borrower.spawn(&format!("lab-guest {verb} {} {pages:?} {version}", self.device))
    }
}

/// Fails unless `process` ends with an I/O error, as opposed to a wrong page or success.
pub(crate) fn expect_io_error(mut process: Process) -> Result<()> {
    let output = process.wait(PATIENCE)?;
    ensure!(
        output.exit == Exit::Code(1) && output.stderr.contains("Input/output error"),
        "{process} got no I/O error: {output:?}"
    );
    Ok(())
}

/// Fails if `process` ends, with any status, within [`LONG_SILENCE`].
pub(crate) fn expect_waiting(process: &mut Process) -> Result<()> {
    thread::sleep(LONG_SILENCE);
    ensure!(process.is_running(), "{process} did not wait: {:?}", process.wait(Duration::ZERO)?);
    Ok(())
}

/// Fails if the guest's kernel has logged a failed block request. Only the log shows a failed write
/// to swap, because the kernel keeps the page and carries on.
pub(crate) fn expect_no_failed_request(guest: &Guest) -> Result<()> {
    let log = guest.run("dmesg")?;
    let failure = log.lines().find(|line| {
        ["error, dev ublkb", "-error on swap-device"].iter().any(|sign| line.contains(sign))
    });
    ensure!(failure.is_none(), "a request failed: {failure:?}");
    Ok(())
}

pub(crate) fn is_swapping_to(guest: &Guest, device: &str) -> Result<bool> {
    Ok(guest.run("cat /proc/swaps")?.split_whitespace().any(|word| word == device))
}

/// Fails if the guest has a ublk device, started or not.
pub(crate) fn expect_no_device(guest: &Guest) -> Result<()> {
    let names = guest.run("ls /dev")?;
    let device = names.lines().find(|name| name.starts_with("ublk") && *name != "ublk-control");
    ensure!(device.is_none(), "a device is left: {device:?}");
    Ok(())
}

/// The RAM that each memserver has registered for RDMA, by its kernel's count.
pub(crate) fn pinned_bytes(lab: &Lab, pool: &Pool) -> Result<Vec<u64>> {
    let pinned = |(donor, memserver): (&Guest, &Process)| {
        donor.memory_figure(&format!("/proc/{}/status", memserver.pid()), "VmPin")
    };
    lab.donors().iter().zip(&pool.memservers).map(pinned).collect()
}

pub(crate) fn wait_until_no_slab_is_held(lab: &Lab, pool: &Pool) -> Result<()> {
    wait_until("no donor holds a slab", || {
        Ok(pinned_bytes(lab, pool)?.iter().all(|&bytes| bytes < SLAB_BYTES))
    })
}

/// The number and version of each stamped page in one donor's memory, in order.
pub(crate) fn pages_held(lab: &Lab, pool: &Pool, donor: usize) -> Result<Vec<(u64, u64)>> {
    let found =
        lab.donors()[donor].run(&format!("lab-guest find {}", pool.memservers[donor].pid()))?;
    let parse = |line: &str| {
        let (page, version) = line.split_once(' ').context("expected a page and its version")?;
        Ok((page.parse()?, version.parse()?))
    };
    let mut pages = found.lines().map(parse).collect::<Result<Vec<_>>>()?;
    pages.sort_unstable();
    Ok(pages)
}

/// One thread, as its `stat` file shows it.
#[derive(Debug)]
pub(crate) struct Thread {
    pub(crate) name: String,
    pub(crate) state: String,
    pub(crate) flags: u64,
    pub(crate) major_faults: u64,
}

pub(crate) fn threads(guest: &Guest, pid: u32) -> Result<Vec<Thread>> {
    let parse = |stat: &str| {
        let (_, rest) = stat.split_once(" (").context("a thread has no name")?;
        let (name, rest) = rest.rsplit_once(") ").context("a thread has no figures")?;
        // proc_pid_stat(5) counts from 1, and the state is its third field.
        let field = |number: usize| rest.split(' ').nth(number - 3).context("a field is missing");
        Ok(Thread {
            name: name.to_owned(),
            state: field(3)?.to_owned(),
            flags: field(9)?.parse()?,
            major_faults: field(12)?.parse()?,
        })
    };
    guest.run(&format!("cat /proc/{pid}/task/*/stat"))?.lines().map(parse).collect()
}

/// Stops process `pid` with SIGSTOP, and returns once none of its threads can run.
pub(crate) fn freeze(guest: &Guest, pid: u32) -> Result<()> {
    guest.run(&format!("kill -STOP {pid}"))?;
    wait_until("the process has stopped", || {
        Ok(threads(guest, pid)?.iter().all(|it| it.state == "T"))
    })
}

pub(crate) fn major_faults(guest: &Guest, pid: u32) -> Result<u64> {
    Ok(threads(guest, pid)?.iter().map(|thread| thread.major_faults).sum())
}

pub(crate) fn mib_swapped_in(guest: &Guest) -> Result<u64> {
    Ok(vmstat(guest, "pswpin")? * PAGE as u64 / MIB)
}

pub(crate) fn vmstat(guest: &Guest, counter: &str) -> Result<u64> {
    Ok(guest.run(&format!("sed -n 's/^{counter} //p' /proc/vmstat"))?.trim().parse()?)
}

/// Checks that the borrower reaches its live donors by RDMA, on the lab's fabric and no other.
pub(crate) fn expect_rdma(lab: &Lab, volume: &Served) -> Result<()> {
    let status = volume.status()?;
    let mut reachable = status.donors.iter().filter(|it| it.reachable);
    ensure!(reachable.all(|it| it.transport == "rdma"), "{status:?}");
    let pairs = volume.borrower.run("rdma resource show qp")?;
    let link = format!("link {}0/", lab.fabric().driver());
    let is_connected = |pair: &str| pair.starts_with(&link) && pair.contains("type RC state RTS");
    ensure!(pairs.lines().any(is_connected), "{pairs}");
    Ok(())
}
