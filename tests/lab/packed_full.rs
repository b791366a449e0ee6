//! The pool is full and swapped data stops compressing: the host goes on, and loses no page.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use swapmeet_lab::{Exit, MIB, Plan, Pool, Served};
use swapmeet_tests::in_lab;

use crate::packed_probes::swap_areas;

const PLAN: Plan = Plan { donor_mib: 256, allows_oom_kills: true, ..Plan::with_donors(2) };
/// How long the workload may make no progress before it must have been killed.
const STALL_LIMIT: Duration = Duration::from_secs(60);

#[test]
#[ignore = "it is lengthy"]
fn a_full_pool_freezes_neither_a_cgroup_nor_the_host() -> Result<()> {
    in_lab(PLAN, |lab| {
        let pool = Pool::start(lab, 32)?;
        let start_swap = || pool.swap("--layout packed --size 16M --max 512M");
        outgrow_the_pool(start_swap()?, Some(8))?;
        outgrow_the_pool(start_swap()?, None)
    })
}

/// Runs a workload whose pages fit in the pool only while they compress, in a cgroup of `limit_mib`
/// or else under global pressure.
fn outgrow_the_pool(swap: Served, limit_mib: Option<u64>) -> Result<()> {
    let borrower = swap.borrower;
    borrower.run("rm -f /run/go")?;
    let mut bystander = borrower
        .spawn("lab-guest workload 8 --limit-mib 4 --heap-like --rewrites 0 --wait-for /run/go")?;
    bystander.line_with("fill 100%")?;
    // Lift the bystander's limit, so that it can take its pages back without swapping others out.
    borrower.run(&format!("echo max >/sys/fs/cgroup/workload-{}/memory.max", bystander.pid()))?;
    let available_mib = borrower.memory_figure("/proc/meminfo", "MemAvailable")? / MIB;
    let mib = limit_mib.unwrap_or(available_mib) + 32;
    let limit = limit_mib.map(|mib| format!("--limit-mib {mib}")).unwrap_or_default();
    let mut workload = borrower.spawn(&format!(
        "lab-guest workload {mib} {limit} --heap-like --fill-seconds 25 --stop-compressing"
    ))?;
    workload.line_with("fill 100%")?;
    println!("{mib} MiB {limit} are filled, with {:?}", swap_areas(borrower)?);
    let mut progress = Instant::now();
    while let Some(line) = workload.next_line()? {
        println!("{line} after {:?}", progress.elapsed());
        ensure!(progress.elapsed() < STALL_LIMIT, "the workload stalled before `{line}`");
        progress = Instant::now();
    }
    let end = workload.wait(Duration::ZERO)?;
    println!("the workload ended with {:?} after {:?}", end.exit, progress.elapsed());
    ensure!(progress.elapsed() < STALL_LIMIT, "the workload stalled before its end");
    ensure!([Exit::Code(0), Exit::Signal(9)].contains(&end.exit), "{end:?}");

    let status = swap.status()?;
    println!("{} writes were refused", status.refused_writes);
    assert!(status.refused_writes > 0 && status.lost_bytes == 0, "{status:?}");
    borrower.run("touch /run/go")?;
    bystander.succeed()?;
    borrower.run("lab-guest workload 8 --limit-mib 6 --rewrites 0")?;
    assert!(!borrower.run("dmesg")?.contains("Read-error on swap-device"));
    swap.detach()
}
