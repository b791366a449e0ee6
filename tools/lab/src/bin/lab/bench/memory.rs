//! Measures how much of its available memory a small guest loses to `swapmeet swap` over RDMA.

use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use swapmeet_lab::{Guest, Lab, MIB, Plan};

use super::Options;
use super::cluster::Cluster;
use super::comparison::Device;
use super::machine::{Machine, Network};
use super::report::Table;

const GUEST_MIB: u64 = 256;
const SWAP_MIB: u64 = 256;
const LEND_MIB: u64 = 450;
const LOSS_BOUND_MIB: f64 = 40.0;
const RESERVE: &str = "/proc/sys/vm/min_free_kbytes";
/// The time that the daemon is given to finish starting, once its swap is on.
const START_TIME: Duration = Duration::from_secs(3);

pub(super) fn run(options: &Options, programs: &Path) -> Result<Table> {
    let method = format!(
        "The fall in MemAvailable of a {GUEST_MIB} MiB guest with two CPUs, when it starts \
         `swapmeet swap --size {SWAP_MIB}M` over Soft-RoCE. Caches are dropped before each reading."
    );
    let mut table = Table::new("Memory", method);
    // Each layout has a fresh guest, since the kernel keeps some of what a daemon made it allocate.
    for layout in options.devices().into_iter().filter(|it| it.is_swapmeet()) {
        eprintln!("Booting a small borrower and two donors.");
        let plan = Plan { borrower_mib: GUEST_MIB, borrower_cpus: 2, ..Plan::with_donors(2) };
        Lab::run(plan, programs, |lab| measure(options, lab, layout, &mut table))?;
    }
    Ok(table)
}

fn measure(options: &Options, lab: &Lab, layout: Device, table: &mut Table) -> Result<()> {
    let (guest, name) = (lab.borrower(), layout.name());
    let (borrower, donors) = (Machine::guest(guest), [0, 1].map(|it| &lab.donors()[it]));
    let donors = donors.map(Machine::guest);
    let cluster = Cluster::start(options, &borrower, &donors, Network::Rdma, layout, LEND_MIB)?;
    let (old_reserve, before) = (guest.run(&format!("cat {RESERVE}"))?, available_mib(guest)?);
    let kernel_before = kernel_mib(guest)?;
    let (parent, _) = cluster.serve("swap", &format!("swap --size {SWAP_MIB}M --layout {name}"))?;
    thread::sleep(START_TIME);
    cluster.check("swap")?;
    let after = available_mib(guest)?;
    table.at_most(format!("Available memory lost, {name}"), before - after, LOSS_BOUND_MIB, "MiB");

    let pids = [parent, cluster.status("swap")?.worker_pid];
    let daemon_mib = |field| -> Result<f64> {
        let bytes = pids.map(|it| guest.memory_figure(&format!("/proc/{it}/smaps_rollup"), field));
        Ok(bytes.into_iter().sum::<Result<u64>>()? as f64 / MIB as f64)
    };
    // Measure the reserve's share by taking the raise back. The share is more than the raise, since
    // MemAvailable leaves out the watermarks that are derived from the reserve.
    let new_reserve =
        guest.run(&format!("cat {RESERVE}; echo {} >{RESERVE}", old_reserve.trim()))?;
    let reserve = format!("vm.min_free_kbytes, {} to {}", old_reserve.trim(), new_reserve.trim());
    let shares = [
        (reserve.as_str(), available_mib(guest)? - after),
        ("the daemon's anonymous memory", daemon_mib("Pss_Anon")?),
        ("the daemon's mapped files", daemon_mib("Pss_File")?),
        ("the daemon's shared memory", daemon_mib("Pss_Shmem")?),
        ("the kernel's slabs, page tables and vmalloc", kernel_mib(guest)? - kernel_before),
    ];
    // The rest may be negative, since the daemon shares libraries that were in RAM before it.
    let rest = before - after - shares.iter().map(|it| it.1).sum::<f64>();
    for (what, mib) in shares.into_iter().chain([("the rest", rest)]) {
        table.add(format!("Of that, {what}"), mib, "MiB");
    }
    Ok(())
}

/// The memory that the guest's kernel has allocated for itself, and cannot reclaim.
fn kernel_mib(guest: &Guest) -> Result<f64> {
    let fields = ["SUnreclaim", "PageTables", "VmallocUsed", "Percpu"];
    let bytes = fields.into_iter().map(|it| guest.memory_figure("/proc/meminfo", it));
    Ok(bytes.sum::<Result<u64>>()? as f64 / MIB as f64)
}

/// The guest's MemAvailable, with the free pages on its per-CPU lists. The kernel leaves those out,
/// and they vary by several MiB from one moment to the next.
fn available_mib(guest: &Guest) -> Result<f64> {
    let kib = guest.run(
        "echo 3 >/proc/sys/vm/drop_caches; echo 1 >/proc/sys/vm/stat_refresh
         awk '$1 == \"MemAvailable:\" { available = $2 } $1 == \"count:\" { listed += 4 * $2 }
              END { if (!available) exit 1; print available + listed }' /proc/meminfo /proc/zoneinfo",
    )?;
    Ok(kib.trim().parse::<f64>()? / 1024.0)
}
