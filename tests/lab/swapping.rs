//! The main job: a borrower with no disk and default sysctls swaps to its donors.

use anyhow::Result;
use swapmeet_lab::{
    Fabric, Guest, Lab, MIB, Plan, Pool, Process, Served, State, daemon_memory_bound,
};
use swapmeet_tests::{check, in_lab};

use crate::observe::{
    expect_no_failed_request, expect_rdma, major_faults, mib_swapped_in, threads,
};

const PLAN: Plan = Plan::with_donors(3);
const VOLUME_MIB: u64 = 336;
const QUEUES: u64 = 2;

/// `PF_MEMALLOC_NOIO | PF_LOCAL_THROTTLE`, which `PR_SET_IO_FLUSHER` sets.
const IO_FLUSHER: u64 = 0x0008_0000 | 0x0010_0000;

#[test]
#[ignore = "it is lengthy"]
fn a_workload_of_twice_the_ram_verifies_and_the_daemon_stays_out_of_swap() -> Result<()> {
    swap_twice_the_ram(PLAN)
}

#[test]
fn over_iwarp_twice_the_ram_verifies_and_the_daemon_stays_out_of_swap() -> Result<()> {
    swap_twice_the_ram(Plan { fabric: Some(Fabric::Iwarp), ..PLAN })
}

fn swap_twice_the_ram(plan: Plan) -> Result<()> {
    in_lab(plan, |lab| {
        let default_reserve = min_free_kbytes(lab.borrower())?;
        let mut swap = start_swap(lab)?;
        assert!(min_free_kbytes(lab.borrower())? > default_reserve);
        swap.daemon.wait_for_log("min_free_kbytes")?;

        let faults_at_start = major_faults(swap.borrower, swap.status()?.worker_pid)?;
        check!(&swap => twice_a_cgroups_limit_verifies);
        swap.wait_for(State::Healthy)?;
        expect_rdma(lab, &swap)?;
        check!((lab, &swap) => twice_the_ram_verifies_with_a_donor_killed_in_mid_run);
        check!(&swap =>
            every_thread_is_safe_to_swap_through,
            the_daemon_stays_within_its_memory_bound,
            the_queue_threads_never_allocated,
        );
        assert_eq!(major_faults(swap.borrower, swap.status()?.worker_pid)?, faults_at_start);
        expect_no_failed_request(lab.borrower())
    })
}

fn twice_the_ram_verifies_with_a_donor_killed_in_mid_run(
    (lab, swap): (&Lab, &Served),
) -> Result<()> {
    let victim = &lab.donors()[1];
    assert!(swap.status()?.donors.iter().any(|it| it.name == victim.name() && it.held_bytes > 0));
    let (workload_mib, before) =
        (twice_the_ram_mib(swap.borrower)?, mib_swapped_in(swap.borrower)?);
    let mut workload = overload(swap.borrower, workload_mib)?;
    workload.line_with("fill 80%")?;
    victim.kill();
    workload.succeed()?;
    assert!(mib_swapped_in(swap.borrower)? >= before + workload_mib / 2);

    let status = swap.status()?;
    assert_eq!(status.state, State::Degraded);
    for donor in &status.donors {
        assert_eq!(donor.reachable, donor.name != victim.name(), "{status:?}");
    }
    expect_rdma(lab, swap)
}

fn twice_a_cgroups_limit_verifies(swap: &Served) -> Result<()> {
    let before = mib_swapped_in(swap.borrower)?;
    swap.borrower.run("lab-guest workload 32 --limit-mib 16")?;
    assert!(mib_swapped_in(swap.borrower)? >= before + 16);
    Ok(())
}

fn every_thread_is_safe_to_swap_through(swap: &Served) -> Result<()> {
    let pid = swap.status()?.worker_pid;
    let threads = threads(swap.borrower, pid)?;
    let queues = threads.iter().filter(|thread| thread.name.starts_with("queue-"));
    assert_eq!(queues.count() as u64, QUEUES, "{threads:?}");
    for thread in threads.iter().chain(&crate::observe::threads(swap.borrower, swap.daemon.pid())?)
    {
        assert_eq!(thread.flags & IO_FLUSHER, IO_FLUSHER, "{thread:?}");
    }
    assert_eq!(swap.borrower.run(&format!("cat /proc/{pid}/oom_score_adj"))?, "-1000\n");
    assert_eq!(swap.daemon_memory("VmSwap")?, 0);
    Ok(())
}

fn the_daemon_stays_within_its_memory_bound(swap: &Served) -> Result<()> {
    let peak = swap.daemon_peak_memory()?;
    let bound = daemon_memory_bound(QUEUES, VOLUME_MIB * MIB);
    assert!(peak <= bound, "{peak} bytes are more than {bound}");
    Ok(())
}

fn the_queue_threads_never_allocated(swap: &Served) -> Result<()> {
    assert_eq!(swap.status()?.queue_allocations, 0);
    Ok(())
}

fn start_swap(lab: &Lab) -> Result<Served<'_>> {
    // The pool has no room for repair, so the volume stays degraded once a donor has been killed.
    Pool::start(lab, 2 * VOLUME_MIB / 3 + 2)?
        .swap(&format!("--size {VOLUME_MIB}M --queues {QUEUES}"))
}

/// Starts a workload that fills `mib` and then verifies it.
fn overload(guest: &Guest, mib: u64) -> Result<Process<'_>> {
    guest.spawn(&format!("lab-guest workload {mib} --rewrites 0"))
}

fn twice_the_ram_mib(guest: &Guest) -> Result<u64> {
    Ok(2 * guest.memory_figure("/proc/meminfo", "MemTotal")?.div_ceil(MIB))
}

fn min_free_kbytes(guest: &Guest) -> Result<u64> {
    Ok(guest.run("cat /proc/sys/vm/min_free_kbytes")?.trim().parse()?)
}
