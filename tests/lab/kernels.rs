//! Swap works on Debian's long-term kernel and on its newest, and is refused on one that it would
//! crash.

use anyhow::{Result, ensure};
use swapmeet_lab::{
    Exit, Guest, KernelVersion, Lab, PATIENCE, Plan, Pool, Process, Served, wait_until,
};
use swapmeet_tests::{check, in_lab, released_programs};

use crate::observe::{Pages, expect_no_device, expect_no_failed_request, mib_swapped_in};

const VOLUME: &str = "--size 48M --copies 1 --queues 2";

fn on(kernel: KernelVersion, donors: u8) -> Plan {
    Plan { kernel, borrower_mib: 256, ..Plan::with_donors(donors) }
}

#[test]
fn on_linux_6_12_swap_survives_a_killed_worker_and_an_upgrade() -> Result<()> {
    released_programs();
    in_lab(on(KernelVersion::Exactly("6.12"), 1), |lab| {
        assert!(lab.borrower().run("uname -r")?.starts_with("6.12."));
        let pool = Pool::start(lab, 48)?;
        check!((lab, &pool) =>
            swap_survives_a_killed_worker,
            a_new_worker_takes_over_a_released_workers_device,
            a_device_grows_at_its_next_attach,
        );
        Ok(())
    })
}

#[test]
fn on_the_newest_linux_swap_survives_a_killed_worker() -> Result<()> {
    in_lab(on(KernelVersion::Newest, 1), |lab| {
        print!("the newest is Linux {}", lab.borrower().run("uname -r")?);
        swap_survives_a_killed_worker((lab, &Pool::start(lab, 48)?))
    })
}

#[test]
#[ignore = "it is lengthy"]
fn linux_6_18_5_is_refused_a_block_device_before_it_can_crash() -> Result<()> {
    in_lab(on(KernelVersion::Exactly("6.18.5"), 0), |lab| {
        let guest = lab.borrower();
        let pool = Pool::start_on(lab, &[guest], 32, |guest| guest.ipv4().into())?;
        guest.run(&pool.command("create db --size 16M --copies 1"))?;
        for words in ["swap --size 16M --copies 1 --zone other", "attach db"] {
            let refusal = guest.attempt(&format!("timeout -s KILL 40 {}", pool.command(words)))?;
            let has_words = ["6.18.5", "crashes", "6.18.6"].map(|it| refusal.stderr.contains(it));
            ensure!(refusal.exit == Exit::Code(1) && has_words == [true; 3], "{refusal:?}");
            expect_no_device(guest)?;
        }
        let findings = guest.attempt(&pool.command("doctor"))?.stdout;
        let is_found = |line: &str| line.starts_with("warning") && line.contains("crashes");
        ensure!(findings.lines().any(is_found), "{findings}");
        guest.spawn(&pool.command("attach db --nbd /run/db.nbd"))?.line_with("nbd+unix").map(drop)
    })
}

fn swap_survives_a_killed_worker((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let mut swap = pool.swap(VOLUME)?;
    let workload = start_swapping(lab.borrower())?;
    lab.borrower().run(&format!("kill -9 {}", swap.status()?.worker_pid))?;
    swap.daemon.wait_for_logs("serving swap", 2)?;
    verify_and_detach(workload, swap)
}

fn a_new_worker_takes_over_a_released_workers_device((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let (borrower, command) = (lab.borrower(), pool.command(&format!("swap {VOLUME}")));
    let mut released = borrower.spawn(&format!("{}/{command}", released_programs().display()))?;
    let (device, parent) = (released.line_with("/dev/ublkb")?, released.pid());
    let workload = start_swapping(borrower)?;
    borrower.run(&format!(
        "read worker </proc/{parent}/task/{parent}/children || true
         cmp /proc/$worker/exe {}/swapmeet
         kill -9 {parent} $worker",
        released_programs().display()
    ))?;
    released.wait(PATIENCE)?;
    let swap = pool.swap(VOLUME)?;
    assert_eq!(swap.device, device);
    verify_and_detach(workload, swap)
}

fn a_device_grows_at_its_next_attach((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let borrower = lab.borrower();
    let size = |it: &Served| borrower.run(&format!("blockdev --getsize64 {}", it.device));
    borrower.run(&pool.command("create db --size 16M --copies 1"))?;
    let mut volume = pool.attach(borrower, "db")?;
    volume.write(0..64, 1)?;
    borrower.run(&pool.command("set db --size 32M"))?;
    volume.daemon.wait_for_log("at its next attach")?;
    assert_eq!(size(&volume)?, "16777216\n");
    volume.verify(0..64, 1)?;
    volume.detach()?;
    let volume = pool.attach(borrower, "db")?;
    assert_eq!(size(&volume)?, "33554432\n");
    volume.verify(0..64, 1)?;
    volume.detach()
}

/// Starts a workload with most of its pages in swap. It verifies and rewrites them until `/run/go`
/// exists.
fn start_swapping(borrower: &Guest) -> Result<Process<'_>> {
    borrower.run("rm -f /run/go")?;
    let mut workload =
        borrower.spawn("lab-guest workload 16 --limit-mib 6 --rewrites 1000 --until /run/go")?;
    workload.line_with("rewrite 10%")?;
    Ok(workload)
}

fn verify_and_detach(mut workload: Process, swap: Served) -> Result<()> {
    let borrower = swap.borrower;
    let before = mib_swapped_in(borrower)?;
    borrower.run("touch /run/go")?;
    ensure!(workload.succeed()?.ends_with("pages are right\n"));
    ensure!(mib_swapped_in(borrower)? >= before + 8, "the pages did not come from the new worker");
    assert_eq!(swap.status()?.checksum_errors, 0);
    swap.detach()?;
    wait_until("the device is gone", || Ok(expect_no_device(borrower).is_ok()))?;
    expect_no_failed_request(borrower)
}
