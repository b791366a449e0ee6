//! Swap keeps its pages when the daemon's log blocks, its run directory is removed, or its worker
//! or a queue fails.

use anyhow::{Result, ensure};
use swapmeet_lab::{Exit, Guest, Lab, PATIENCE, Plan, Pool, Served, Signal, State, wait_until};
use swapmeet_tests::{check, in_lab};

use crate::observe::{
    Thread, expect_no_device, expect_no_failed_request, freeze, is_swapping_to, threads,
    wait_until_no_slab_is_held,
};
use crate::stopping::Parked;

const VOLUME: &str = "--size 32M --copies 1 --queues 1";

#[test]
fn recovery_does_not_wait_for_a_log_that_is_swapped_out() -> Result<()> {
    in_lab(Plan::with_donors(1), |lab| {
        let (pool, borrower) = (Pool::start(lab, 32)?, lab.borrower());
        // The log's first page, which takes all that is logged here, gets a cgroup of its own.
        borrower.run(
            "cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; mkdir log
             echo $$ >log/cgroup.procs; echo >/run/log",
        )?;
        let options = format!("{VOLUME} --metrics 127.0.0.1:9464 2>>/run/log");
        let swap = pool.swap(&options)?;
        let workload = Parked::start(&swap)?;

        println!("checking that a worker is replaced");
        swap_out_the_log(borrower)?;
        replace_worker(&swap)?;
        wait_for_lines(borrower, "serving swap", 2)?;

        println!("checking that the same command recovers while the dead parent is still writing");
        // Freeze the parent until the link is cut, because a line logged before that would bring
        // the log's page back into RAM.
        freeze(borrower, swap.daemon.pid())?;
        swap_out_the_log(borrower)?;
        borrower.cut_link();
        borrower.run(&format!("kill -CONT {}", swap.daemon.pid()))?;
        replace_worker(&swap)?;
        let is_writing = |it: &Thread| it.name == "log" && it.state == "D";
        wait_until("the parent waits for its log", || {
            Ok(threads(borrower, swap.daemon.pid())?.iter().any(is_writing))
        })?;
        borrower.run(&format!("kill -9 {} {}", swap.daemon.pid(), swap.status()?.worker_pid))?;
        let swap = pool.swap(&options)?;
        borrower.restore_link();
        swap.wait_for(State::Healthy)?;

        workload.finish(lab)?;
        swap.detach()?;
        expect_no_failed_request(borrower)
    })
}

fn swap_out_the_log(borrower: &Guest) -> Result<()> {
    // The kernel updates these figures only every few seconds, so zeros may be from the last time.
    wait_until("the figures show the log in RAM", || {
        let figures = borrower.run("cat /sys/fs/cgroup/log/memory.stat")?;
        Ok(figures.lines().all(|line| line != "shmem 0"))
    })?;
    wait_until("the log is only in swap", || {
        let figures = borrower.run(
            "cd /sys/fs/cgroup/log; echo 1M >memory.reclaim || true
             cat memory.stat; echo swap $(cat memory.swap.current)",
        )?;
        let is_zero = |name| figures.lines().any(|line| line == format!("{name} 0"));
        Ok(is_zero("shmem") && is_zero("swapcached") && !is_zero("swap"))
    })
}

fn wait_for_lines(borrower: &Guest, words: &str, count: usize) -> Result<()> {
    wait_until("the log has caught up", || {
        Ok(borrower.run("cat /run/log")?.matches(words).count() == count)
    })
}

/// Kills the worker, and waits until another answers.
fn replace_worker(swap: &Served) -> Result<()> {
    let worker = swap.status()?.worker_pid;
    swap.borrower.run(&format!("kill -9 {worker}"))?;
    wait_until("another worker answers", || {
        Ok(swap.status().is_ok_and(|status| status.worker_pid != worker))
    })
}

#[test]
#[ignore = "it is lengthy"]
fn swap_outlasts_the_faults_of_its_daemon() -> Result<()> {
    in_lab(Plan::with_donors(1), |lab| {
        let pool = Pool::start(lab, 32)?;
        check!((lab, &pool) =>
            a_queue_error_and_a_removed_run_directory_lose_no_page,
            a_signal_just_after_swapon_loses_no_page,
            a_frozen_worker_has_its_link_and_can_be_removed,
        );
        expect_no_failed_request(lab.borrower())
    })
}

fn a_queue_error_and_a_removed_run_directory_lose_no_page(
    (lab, pool): (&Lab, &Pool),
) -> Result<()> {
    let (borrower, mut swap) = (lab.borrower(), pool.swap(VOLUME)?);
    let workload = Parked::start(&swap)?;
    // The injected error ends the queue's thread, and strace then exits.
    borrower.run(&format!(
        "thread=$(basename $(dirname $(grep -l queue-0 /proc/{}/task/*/comm)))
         strace -p $thread -e trace=io_uring_enter -e inject=io_uring_enter:error=EIO",
        swap.status()?.worker_pid
    ))?;
    swap.daemon.wait_for_logs("serving swap", 2)?;

    borrower.run(&format!("rm -r /run/swapmeet; kill -9 {}", swap.status()?.worker_pid))?;
    swap.daemon.wait_for_logs("serving swap", 3)?;
    ensure!(is_swapping_to(borrower, &swap.device)?);
    workload.finish(lab)?;
    swap.detach()
}

fn a_signal_just_after_swapon_loses_no_page((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let borrower = lab.borrower();
    // Wrap the real swapon in a script that does not exit until the test lets it.
    borrower.run(
        r#"printf '#!/bin/sh\n/sbin/swapon "$@"; read _ </run/gate\n' >/run/bin/swapon
           chmod +x /run/bin/swapon; mkfifo /run/gate"#,
    )?;
    let mut daemon = borrower.spawn(&pool.command(&format!("swap {VOLUME}")))?;
    wait_until("swap is on", || Ok(borrower.run("cat /proc/swaps")?.contains("ublkb")))?;
    let workload = Parked::on(borrower)?;
    daemon.signal(Signal::TERM)?;
    // The `status` command gives the worker time to act on the signal.
    borrower.run("swapmeet status swap || true; echo >/run/gate; rm /run/bin/swapon")?;
    let ended = daemon.wait(PATIENCE)?;
    workload.finish(lab)?;
    assert_eq!(ended.exit, Exit::Code(0), "{ended:?}");
    wait_until_no_slab_is_held(lab, pool)
}

fn a_frozen_worker_has_its_link_and_can_be_removed((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let (borrower, mut swap) = (lab.borrower(), pool.swap(VOLUME)?);
    let worker = swap.status()?.worker_pid;
    freeze(borrower, worker)?;
    assert_eq!(borrower.run(&format!("swapmeet name-of {}", swap.device))?, "swap\n");
    // No signal resumes a process in a frozen cgroup.
    borrower.run(&format!(
        "cd /sys/fs/cgroup; mkdir frozen; echo {worker} >frozen/cgroup.procs
         echo 1 >frozen/cgroup.freeze; kill -CONT {worker}
         swapmeet detach swap --force --key-file {}",
        pool.key_file
    ))?;
    swap.daemon.succeed()?;
    ensure!(!is_swapping_to(borrower, &swap.device)?);
    wait_until("the device is gone", || Ok(expect_no_device(borrower).is_ok()))?;
    wait_until_no_slab_is_held(lab, pool)
}
