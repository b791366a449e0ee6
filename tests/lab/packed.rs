//! Packed swap and scratch devices keep every page while donors and the worker are killed.

use anyhow::{Context, Result};
use swapmeet_lab::{Fabric, Guest, Lab, MIB, Plan, Pool, Served, State, wait_until};
use swapmeet_tests::{check, in_lab};

use crate::observe::{expect_no_device, expect_no_failed_request, expect_rdma, mib_swapped_in};
use crate::packed_probes::{kill_the_worker, swap_areas};

#[test]
fn packed_swap_over_rdma_outlives_a_donor_and_the_worker() -> Result<()> {
    in_lab(Plan { donor_mib: 256, ..Plan::with_donors(3) }, |lab| {
        let swap = Pool::start(lab, 96)?.swap("--layout packed --size 48M")?;
        let areas = swap_areas(swap.borrower)?;
        assert_eq!((areas.count, areas.offered_bytes), (4, 48 * MIB));
        swap.wait_for(State::Healthy)?;
        assert!(swap.status()?.donors.iter().all(|donor| donor.transport == "rdma"));

        let mut workload =
            swap.borrower.spawn("lab-guest workload 28 --limit-mib 8 --heap-like --rewrites 0")?;
        workload.line_with("fill 70%")?;
        lab.donors()[1].kill();
        workload.line_with("verify 10%")?;
        kill_the_worker(&swap)?;
        workload.succeed()?;
        assert!(mib_swapped_in(swap.borrower)? >= 16);
        assert_eq!(swap.status()?.queue_allocations, 0);
        swap.detach()?;
        expect_no_device(lab.borrower())?;
        expect_no_failed_request(lab.borrower())
    })
}

#[test]
#[ignore = "it is lengthy"]
fn the_only_slabs_of_packed_swap_are_copied_off_a_donor_over_rdma_under_load() -> Result<()> {
    in_lab(Plan { donor_mib: 256, ..Plan::with_donors(2) }, |lab| {
        let pool = Pool::start(lab, 96)?;
        let swap = pool.swap("--layout packed --size 64M --copies 1 --transport rdma")?;
        let mut workload = swap.borrower.spawn("lab-guest workload 48 --limit-mib 8")?;
        workload.line_with("fill 70%")?;
        let before = swap.status()?;
        let leaving = &before.donors.iter().find(|it| it.held_bytes > 0).context("no slabs")?.name;
        lab.donors()[0].run(&pool.command(&format!("drain {leaving}")))?;
        lab.donors().iter().filter(|it| it.name() == leaving).for_each(Guest::kill);
        workload.succeed()?;
        let after = swap.status()?;
        assert_eq!((after.held_bytes, after.checksum_errors), (before.held_bytes, 0));
        assert_eq!((after.state, after.queue_allocations), (State::Healthy, 0));
        expect_no_failed_request(swap.borrower)
    })
}

#[test]
#[ignore = "it is lengthy"]
fn twice_the_ram_verifies_on_packed_swap_with_a_donor_and_the_worker_killed() -> Result<()> {
    in_lab(Plan { donor_mib: 400, ..Plan::with_donors(4) }, |lab| overload(lab, 2))
}

#[test]
#[ignore = "it is lengthy"]
fn over_iwarp_twice_the_ram_verifies_on_packed_swap() -> Result<()> {
    let plan = Plan { fabric: Some(Fabric::Iwarp), donor_mib: 400, ..Plan::with_donors(4) };
    in_lab(plan, |lab| overload(lab, 2))
}

#[test]
#[ignore = "it is lengthy"]
fn twice_the_ram_verifies_on_three_packed_copies_with_two_donors_killed_at_once() -> Result<()> {
    in_lab(Plan { donor_mib: 400, ..Plan::with_donors(5) }, |lab| overload(lab, 3))
}

/// Works on twice the borrower's RAM, with no cgroup and with pages that do not compress. Kills as
/// many donors at once as `copies` allows, and then the worker.
fn overload(lab: &Lab, copies: usize) -> Result<()> {
    let options = format!("--layout packed --size 336M --copies {copies}");
    let swap = Pool::start(lab, 256)?.swap(&options)?;
    swap.wait_for(State::Healthy)?;
    expect_rdma(lab, &swap)?;
    let (victims, status) = (&lab.donors()[1..copies], swap.status()?);
    for victim in victims {
        assert!(status.donors.iter().any(|it| it.name == victim.name() && it.held_bytes > 0));
    }
    let mib = 2 * swap.borrower.memory_figure("/proc/meminfo", "MemTotal")?.div_ceil(MIB);
    let mut workload = swap.borrower.spawn(&format!("lab-guest workload {mib} --rewrites 0"))?;
    workload.line_with("fill 70%")?;
    victims.iter().for_each(Guest::kill);
    workload.line_with("fill 90%")?;
    swap.borrower.run(&format!("kill -9 {}", status.worker_pid))?;
    workload.succeed()?;
    assert!(mib_swapped_in(swap.borrower)? >= mib / 2);

    let after = swap.status()?;
    assert_ne!(after.worker_pid, status.worker_pid);
    assert_eq!((after.lost_bytes, after.queue_allocations), (0, 0));
    assert_eq!(swap.daemon_memory("VmSwap")?, 0);
    expect_no_failed_request(swap.borrower)
}

#[test]
#[ignore = "it is lengthy"]
fn a_scratch_device_carries_a_file_system_larger_than_its_size() -> Result<()> {
    in_lab(Plan { donor_mib: 256, ..Plan::with_donors(4) }, |lab| {
        let (pool, borrower) = (Pool::start(lab, 96)?, lab.borrower());
        let scratch = pool.serve(borrower, "tmp", "scratch tmp --size 16M --max 256M")?;
        assert_eq!(swap_areas(borrower)?.count, 0);
        let size = borrower.run(&format!("blockdev --getsize64 {}", scratch.device))?;
        assert_eq!(size.trim().parse::<u64>()?, 256 * MIB);
        check!((lab, &scratch) =>
            files_outlive_a_donor_and_the_worker,
            trimming_gives_the_pool_its_memory_back,
        );
        assert!(borrower.attempt("swapmeet detach tmp")?.stderr.contains("is mounted"));
        borrower.run(&format!("umount /run/mnt; e2fsck -fn {}", scratch.device))?;
        assert_eq!(scratch.status()?.queue_allocations, 0);
        scratch.detach()?;
        expect_no_device(borrower)?;
        expect_no_failed_request(borrower)
    })
}

fn files_outlive_a_donor_and_the_worker((lab, scratch): (&Lab, &Served)) -> Result<()> {
    let (borrower, device) = (scratch.borrower, &scratch.device);
    let sums = borrower.run(&format!(
        "mkfs.ext4 -q {device}; mkdir /run/mnt; mount {device} /run/mnt; cd /run/mnt
         head -c 32M /dev/urandom >random; seq 1000000 >text
         mkdir small; head -c 500000 text | split -b 5000 - small/
         cksum random text small/*; cd /; umount /run/mnt"
    ))?;
    scratch.wait_for(State::Healthy)?;
    let status = scratch.status()?;
    assert_eq!((&*status.kind, status.queue_allocations), ("scratch", 0));
    assert!(status.written_bytes > 32 * MIB && status.compressed_bytes < status.written_bytes);

    borrower.run(&format!("echo 3 >/proc/sys/vm/drop_caches; mount {device} /run/mnt"))?;
    lab.donors()[0].kill();
    kill_the_worker(scratch)?;
    assert_eq!(borrower.run("cd /run/mnt; cksum random text small/*")?, sums);
    scratch.wait_for(State::Healthy)
}

fn trimming_gives_the_pool_its_memory_back((_, scratch): (&Lab, &Served)) -> Result<()> {
    let held_bytes = scratch.status()?.held_bytes;
    scratch.borrower.run("rm /run/mnt/random; sync; fstrim /run/mnt")?;
    wait_until("the pool holds less", || Ok(scratch.status()?.held_bytes + 16 * MIB <= held_bytes))
}
