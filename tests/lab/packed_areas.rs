//! Packed swap holds no more of the pool than it needs: it grows, shrinks and discards dead slots.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use swapmeet_lab::{Guest, MIB, Plan, Pool, Process, Served, State, wait_until};
use swapmeet_tests::{check, in_lab};

use crate::observe::{expect_no_device, expect_no_failed_request};
use crate::packed_probes::{kill_the_worker, swap_areas};

const PLAN: Plan = Plan { borrower_mib: 320, donor_mib: 320, ..Plan::with_donors(3) };
const LEND_MIB: u64 = 200;
/// Makes the rest of a script run in a cgroup with 16 MiB of RAM.
const IN_CGROUP: &str = "echo +memory >/sys/fs/cgroup/cgroup.subtree_control
    mkdir -p /sys/fs/cgroup/jobs; cd /sys/fs/cgroup/jobs
    echo 16M >memory.max; echo 0 >cgroup.procs";

#[test]
#[ignore = "it is lengthy"]
fn packed_swap_grows_in_proportion_and_shrinks_again() -> Result<()> {
    in_lab(PLAN, |lab| {
        let swap = Pool::start(lab, LEND_MIB)?.swap("--layout packed --size 16M --max 32G")?;
        assert_eq!(swap_areas(swap.borrower)?.offered_bytes, 16 * MIB);
        swap.wait_for(State::Healthy)?;
        let is_small = || Ok::<_, anyhow::Error>(swap.status()?.held_bytes < 64 * MIB);
        assert!(is_small()?, "{:?}", swap.status()?);

        let mut workload = swap.borrower.spawn(
            "lab-guest workload 140 --limit-mib 12 --heap-like --fill-seconds 60 --rewrites 0 \
             --wait-for /run/go",
        )?;
        workload.line_with("fill 50%")?;
        kill_the_worker(&swap)?;
        workload.line_with("fill 100%")?;
        let (areas, status) = (swap_areas(swap.borrower)?, swap.status()?);
        println!("{areas:?} take {} MiB of the pool", status.held_bytes / MIB);
        assert!(areas.used_bytes > 120 * MIB && areas.offered_bytes < 3 * areas.used_bytes);
        assert!(status.held_bytes < 3 * areas.used_bytes, "{status:?}");
        swap.borrower.run("touch /run/go")?;
        workload.succeed()?;

        wait_until("only `--size` is on, and the pool has its memory back", || {
            Ok(swap_areas(swap.borrower)?.offered_bytes == 16 * MIB && is_small()?)
        })?;
        check!(&swap => swap_that_the_operator_turns_off_stays_off);
        swap.detach()?;
        expect_no_failed_request(lab.borrower())
    })
}

fn swap_that_the_operator_turns_off_stays_off(swap: &Served) -> Result<()> {
    swap.borrower.run("swapoff -a; sleep 3")?;
    kill_the_worker(swap)?;
    swap.borrower.run("sleep 3")?;
    assert_eq!(swap_areas(swap.borrower)?.count, 0);
    Ok(())
}

#[test]
#[ignore = "it is lengthy"]
fn dead_slots_are_discarded_from_packed_swap_of_a_fixed_size() -> Result<()> {
    in_lab(PLAN, |lab| {
        dead_slots_are_discarded(
            Pool::start(lab, LEND_MIB)?.swap("--layout packed --size 256M")?,
            256,
        )
    })
}

#[test]
#[ignore = "it is lengthy"]
fn dead_slots_are_discarded_from_packed_swap_that_grows() -> Result<()> {
    in_lab(PLAN, |lab| {
        dead_slots_are_discarded(
            Pool::start(lab, LEND_MIB)?.swap("--layout packed --size 64M --max 1G")?,
            64,
        )
    })
}

/// Short-lived processes come and go beside a long-lived one, whose pages keep the kernel from
/// freeing whole clusters. All share a cgroup that is at its limit.
fn dead_slots_are_discarded(mut swap: Served, size_mib: u64) -> Result<()> {
    // If a process is killed, the console then has the kernel's whole report.
    swap.borrower.run("echo 7 >/proc/sys/kernel/printk")?;
    let mut resident = start_resident(swap.borrower, 16, 120)?;
    for _ in 0..4 {
        let job = fill_in_cgroup(swap.borrower, 90)?;
        swap.borrower.run(&format!("kill {}", job.pid()))?;
    }
    resident.line_with("fill 100%")?;

    let start = Instant::now();
    for seconds in [0, 20, 40, 60] {
        thread::sleep(Duration::from_secs(seconds).saturating_sub(start.elapsed()));
        let (stored, areas) = (swap.status()?.written_bytes, swap_areas(swap.borrower)?);
        println!("after {seconds} s of quiet, {} MiB are stored for {areas:?}", stored / MIB);
    }
    ensure!(is_lean(&swap)?, "too many dead slots are left");
    // An area may be off at this moment, in the course of being recycled.
    wait_until("all of `--size` is on", || {
        Ok(swap_areas(swap.borrower)?.offered_bytes >= size_mib * MIB)
    })?;
    swap.daemon.wait_for_log("that the kernel has freed")?;
    swap.borrower.run("touch /run/go")?;
    resident.succeed()?;
    expect_no_failed_request(swap.borrower)
}

#[test]
#[ignore = "it is lengthy"]
fn recycling_spares_a_cgroup_that_cannot_swap_and_outlives_its_worker_and_a_detach() -> Result<()> {
    in_lab(PLAN, |lab| {
        let (pool, borrower) = (Pool::start(lab, LEND_MIB)?, lab.borrower());
        // Each of these programs waits while a file is there, so that a step can be interrupted.
        borrower.run(
            r#"mkdir /run/shims; for it in swapoff delpart addpart mkswap swapon; do
                   { echo '#!/bin/sh'
                     echo "while [ -e /run/hold-$it ]; do touch /run/at-$it; sleep 0.2; done"
                     echo "exec $(command -v $it) \"\$@\""; } >/run/shims/$it; chmod +x /run/shims/$it
               done"#,
        )?;
        let command = pool.command("swap --layout packed --size 160M");
        let mut swap =
            Served::start(borrower, "swap", &format!("env PATH=/run/shims:$PATH {command}"))?;
        let mut resident = start_resident(borrower, 20, 30)?;
        let job = fill_in_cgroup(borrower, 130)?;
        resident.line_with("fill 100%")?;
        // The limit leaves no room for the pages of an area, even once the job has gone.
        borrower.run("cd /sys/fs/cgroup/jobs; echo 4M >memory.max; echo 0 >memory.swap.max")?;
        borrower.run(&format!("kill {}", job.pid()))?;
        swap.daemon.wait_for_log("keeps it from swapping")?;
        assert!(!is_lean(&swap)?);

        let steps = ["swapoff", "delpart", "addpart", "mkswap", "swapon"];
        borrower.run(&format!("cd /run; touch hold-{}", steps.join(" hold-")))?;
        borrower.run("cd /sys/fs/cgroup/jobs; echo max >memory.swap.max")?;
        for step in steps {
            println!("killing the worker at {step}");
            borrower.run(&format!("until [ -e /run/at-{step} ]; do sleep 0.2; done"))?;
            kill_the_worker(&swap)?;
            borrower.run(&format!("rm /run/hold-{step}"))?;
        }
        wait_until("all areas are on, with few dead slots", || {
            Ok(swap_areas(borrower)?.offered_bytes == 160 * MIB && is_lean(&swap)?)
        })?;
        borrower.run("touch /run/go")?;
        resident.succeed()?;

        println!("detaching while an area is off");
        // The daemon may be recycling the area itself just now, and then `swapoff` fails.
        borrower.run(&format!(
            "rm /run/at-*; touch /run/hold-swapon
             until [ -e /run/at-swapon ]; do
                 if swapoff {0}p2; then delpart {0} 2; fi; sleep 0.2
             done",
            swap.device
        ))?;
        let mut detach = borrower.spawn("swapmeet detach swap")?;
        swap.daemon.wait_for_log("detaching")?;
        borrower.run("rm /run/hold-swapon")?;
        detach.succeed()?;
        swap.daemon.succeed()?;
        assert_eq!(swap_areas(borrower)?.count, 0);
        expect_no_device(borrower)?;
        expect_no_failed_request(borrower)
    })
}

/// Starts a process that fills `mib` slowly, and verifies them once `/run/go` exists.
fn start_resident(guest: &Guest, mib: u64, seconds: u32) -> Result<Process<'_>> {
    let options = format!("--heap-like --fill-seconds {seconds} --rewrites 0 --wait-for /run/go");
    start_in_cgroup(guest, &format!("lab-guest workload {mib} {options}"))
}

/// Starts a process that lives until it is killed, and waits until it has filled `mib`.
fn fill_in_cgroup(guest: &Guest, mib: u64) -> Result<Process<'_>> {
    let options = "--heap-like --fill-seconds 30 --wait-for /never";
    let mut job = start_in_cgroup(guest, &format!("lab-guest workload {mib} {options}"))?;
    job.line_with("fill 100%")?;
    Ok(job)
}

fn start_in_cgroup<'lab>(guest: &'lab Guest, command: &str) -> Result<Process<'lab>> {
    guest.spawn(&format!("sh -ec '{IN_CGROUP}\nexec {command}'"))
}

/// True if the volume stores at most twice what the kernel has in swap, plus 32 MiB.
fn is_lean(swap: &Served) -> Result<bool> {
    Ok(swap.status()?.written_bytes <= 2 * swap_areas(swap.borrower)?.used_bytes + 32 * MIB)
}
