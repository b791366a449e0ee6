//! The pool is full and swapped data stops compressing: the host goes on, and loses no page.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use swapmeet_lab::{Exit, Lab, Plan, Pool};
use swapmeet_tests::in_lab;

use crate::packed_probes::swap_areas;

const PLAN: Plan = Plan { donor_mib: 256, allows_oom_kills: true, ..Plan::with_donors(3) };
/// How long the workload may make no progress before it must have been killed.
const STALL_LIMIT: Duration = Duration::from_secs(60);

#[test]
#[ignore = "it is lengthy"]
fn a_full_pool_does_not_freeze_a_cgroup() -> Result<()> {
    in_lab(PLAN, |lab| outgrow_the_pool(lab, "100 --limit-mib 16"))
}

#[test]
#[ignore = "it is lengthy"]
fn a_full_pool_does_not_freeze_the_host() -> Result<()> {
    in_lab(PLAN, |lab| outgrow_the_pool(lab, "180"))
}

/// Runs `lab-guest workload WORKLOAD`, whose pages fit in the pool only while they compress.
fn outgrow_the_pool(lab: &Lab, workload: &str) -> Result<()> {
    let borrower = lab.borrower();
    let swap = Pool::start(lab, 48)?.swap("--layout packed --size 32M --max 512M")?;
    let mut bystander = borrower
        .spawn("lab-guest workload 16 --limit-mib 4 --heap-like --rewrites 0 --wait-for /run/go")?;
    bystander.line_with("fill 100%")?;
    // Lift the bystander's limit, so that it can take its pages back without swapping others out.
    borrower.run("echo max >$(echo /sys/fs/cgroup/workload-*/memory.max)")?;
    let mut workload = borrower.spawn(&format!(
        "lab-guest workload {workload} --heap-like --fill-seconds 40 --rewrites 2 \
         --stop-compressing"
    ))?;
    workload.line_with("fill 100%")?;
    println!("{:?} {:?}", swap_areas(borrower)?, swap.status()?);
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
    assert!(status.refused_writes > 0 && status.lost_bytes == 0, "{status:?}");
    borrower.run("touch /run/go")?;
    bystander.succeed()?;
    borrower.run("lab-guest workload 24 --limit-mib 8")?;
    assert!(!borrower.run("dmesg")?.contains("Read-error on swap-device"));
    swap.detach()
}
