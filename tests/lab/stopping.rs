//! Stopping a borrower's daemon or a memserver loses no page and leaves nothing behind.

use anyhow::Result;
use swapmeet_lab::{
    Exit, Guest, Lab, MIB, PATIENCE, Plan, Pool, Process, Served, Signal, State, wait_until,
};
use swapmeet_tests::{check, in_lab};

use crate::observe::{
    Pages, expect_io_error, expect_no_device, expect_no_failed_request, expect_waiting,
    is_swapping_to, pinned_bytes, wait_until_no_slab_is_held,
};

/// Each volume takes the whole pool, so it can be made only if the one before was freed.
const POOL_MIB: u64 = 32;
const WHOLE_POOL: &str = "--size 32M --copies 1";

#[test]
#[ignore = "it is lengthy"]
fn stopping_loses_no_page_and_leaves_nothing_behind() -> Result<()> {
    in_lab(Plan::with_donors(1), |lab| {
        let mut pool = Pool::start(lab, POOL_MIB)?;
        check!((lab, &pool) =>
            sigterm_swaps_the_pages_in_first,
            detach_swaps_the_pages_in_first_even_while_the_device_is_open,
            a_failed_swapoff_leaves_the_volume_serving,
        );
        expect_no_failed_request(lab.borrower())?;
        check!((lab, &mut pool) =>
            sigint_under_load_ends_the_daemon_cleanly,
            a_memserver_in_use_ends_only_on_a_second_signal,
            a_forced_detach_fails_the_waiting_io,
        );
        Ok(())
    })
}

fn sigterm_swaps_the_pages_in_first((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let mut swap = pool.swap(WHOLE_POOL)?;
    let workload = Parked::start(&swap)?;
    // A terminal's other signals must neither end the daemon nor freeze it.
    for signal in [Signal::HUP, Signal::QUIT, Signal::TSTP, Signal::TTOU] {
        swap.daemon.signal(signal)?;
    }
    assert!(pinned_bytes(lab, pool)?[0] >= POOL_MIB * MIB);
    swap.daemon.signal(Signal::TERM)?;
    swap.daemon.succeed()?;
    expect_nothing_left(lab, pool)?;
    workload.finish(lab)
}

fn detach_swaps_the_pages_in_first_even_while_the_device_is_open(
    (lab, pool): (&Lab, &Pool),
) -> Result<()> {
    let swap = pool.swap(WHOLE_POOL)?;
    let workload = Parked::start(&swap)?;
    let holder = swap.borrower.spawn(&format!("sleep 1000 <{}", swap.device))?;
    swap.detach()?;
    holder.signal(Signal::KILL)?;
    expect_nothing_left(lab, pool)?;
    workload.finish(lab)
}

fn a_failed_swapoff_leaves_the_volume_serving((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let borrower = lab.borrower();
    let mut swap = pool.swap(WHOLE_POOL)?;
    let workload = Parked::start(&swap)?;
    // Under strict accounting the kernel refuses a swapoff that would leave it overcommitted. The
    // limit is set to leave room for starting programs, but not for losing the volume.
    let committed = borrower.memory_figure("/proc/meminfo", "Committed_AS")?;
    let limit_kib = (committed - 8 * MIB) >> 10;
    borrower.run(&format!(
        "cd /proc/sys/vm; echo 0 >admin_reserve_kbytes; echo 0 >user_reserve_kbytes
         echo {limit_kib} >overcommit_kbytes; echo 2 >overcommit_memory"
    ))?;
    swap.daemon.signal(Signal::TERM)?;
    swap.daemon.wait_for_log("Cannot allocate memory")?;
    let refusal = borrower.attempt("swapmeet detach swap")?;
    borrower.run("echo 0 >/proc/sys/vm/overcommit_memory")?;

    assert_eq!(refusal.exit, Exit::Code(1));
    assert!(refusal.stderr.contains("swapoff"), "{refusal:?}");
    assert!(is_swapping_to(borrower, &swap.device)?);
    assert_eq!(swap.status()?.state, State::Healthy);
    workload.finish(lab)?;
    swap.detach()?;
    expect_nothing_left(lab, pool)
}

fn sigint_under_load_ends_the_daemon_cleanly((lab, pool): (&Lab, &mut Pool)) -> Result<()> {
    let mut swap = pool.raw_device(WHOLE_POOL)?;
    let mut load = swap.start("write", 0..8192, 1)?;
    wait_until("the writes have begun", || Ok(swap.status()?.written_bytes > MIB))?;
    swap.daemon.signal(Signal::INT)?;
    swap.daemon.succeed()?;
    load.wait(PATIENCE)?;
    expect_nothing_left(lab, pool)
}

fn a_memserver_in_use_ends_only_on_a_second_signal((_, pool): (&Lab, &mut Pool)) -> Result<()> {
    let mut swap = pool.raw_device(WHOLE_POOL)?;
    let memserver = &mut pool.memservers[0];
    memserver.signal(Signal::TERM)?;
    swap.write(0..64, 1)?;
    swap.verify(0..64, 1)?;
    assert!(memserver.is_running());
    memserver.signal(Signal::TERM)?;
    memserver.wait(PATIENCE)?;

    swap.borrower.run("swapmeet detach swap --force")?;
    swap.daemon.wait(PATIENCE)?;
    pool.restart(0)
}

fn a_forced_detach_fails_the_waiting_io((lab, pool): (&Lab, &mut Pool)) -> Result<()> {
    let mut swap = pool.raw_device(WHOLE_POOL)?;
    swap.write(0..64, 1)?;
    lab.borrower().cut_link();
    let mut read = swap.start("verify", 0..64, 1)?;
    expect_waiting(&mut read)?;
    lab.borrower().run("swapmeet detach swap --force")?;
    expect_io_error(read)?;
    swap.daemon.wait(PATIENCE)?;
    expect_no_device(lab.borrower())
}

fn expect_nothing_left(lab: &Lab, pool: &Pool) -> Result<()> {
    wait_until("the device is gone", || Ok(expect_no_device(lab.borrower()).is_ok()))?;
    wait_until_no_slab_is_held(lab, pool)
}

/// A workload that waits with pages in swap, and with room in RAM for them to come back.
pub(crate) struct Parked<'lab>(Process<'lab>);

impl<'lab> Parked<'lab> {
    pub(crate) fn start(swap: &Served<'lab>) -> Result<Self> {
        Self::on(swap.borrower)
    }

    pub(crate) fn on(borrower: &'lab Guest) -> Result<Self> {
        let mut workload = borrower
            .spawn("lab-guest workload 12 --limit-mib 6 --rewrites 0 --wait-for /run/go")?;
        workload.line_with("fill 100%")?;
        let pid = workload.pid();
        borrower.run(&format!("echo max >/sys/fs/cgroup/workload-{pid}/memory.max"))?;
        assert!(borrower.memory_figure(&format!("/proc/{pid}/status"), "VmSwap")? >= 4 * MIB);
        Ok(Self(workload))
    }

    /// Has the workload verify its pages and exit.
    pub(crate) fn finish(mut self, lab: &Lab) -> Result<()> {
        lab.borrower().run("touch /run/go")?;
        self.0.succeed()?;
        lab.borrower().run("rm /run/go").map(drop)
    }
}
