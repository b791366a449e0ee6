//! `swapmeet offload` moves cold pages to the pool, within the stall budget and by price.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::Signal;
use swapmeet_lab::{Guest, MIB, PATIENCE, Plan, Pool, PoolStatus, Served, wait_until};
use swapmeet_tests::{check, in_lab};

use crate::observe::{expect_no_failed_request, vmstat};
use crate::offload_probes::{Service, offloading, start_offloading, wait_for_state};

/// With fewer donors, the service's pages would cost about a byte of the pool for each byte.
const PLAN: Plan = Plan { borrower_mib: 768, donor_mib: 320, ..Plan::with_donors(5) };
const LEND_MIB: u64 = 160;
const SWAP: &str = "--layout packed --size 64M --max 1G";
/// The default budget of 0.1% of a minute.
const BUDGET_MICROS: u64 = 60_000;
/// More than a swap-in takes in a guest that is not loaded.
const FAULT_MICROS: u64 = 10_000;

#[test]
#[ignore = "it is lengthy"]
fn cold_pages_go_within_the_budget_and_offloading_stops_when_the_hot_set_doubles() -> Result<()> {
    in_lab(PLAN, |lab| {
        let (swap, guest) = (Pool::start(lab, LEND_MIB)?.swap(SWAP)?, lab.borrower());
        let mut service = Service::start(guest, "db", "--hot-mib 32 --cold-mib 192")?;
        let (_daemon, start) = (start_offloading(guest, "db")?, Instant::now());
        while service.offloaded_bytes()? < 192 * MIB * 8 / 10 {
            ensure!(start.elapsed() < Duration::from_secs(300), "{:?}", offloading(guest)?);
            thread::sleep(Duration::from_secs(2));
        }
        println!("80% of the cold pages were offloaded after {:.0?}", start.elapsed());
        stall_stays_within_the_budget(&service)?;
        println!("{}", guest.run("swapmeet status")?);
        let (report, held_bytes) = (offloading(guest)?, swap.status()?.held_bytes);
        assert!(report.freed_bytes.abs_diff(service.offloaded_bytes()?) < 4 * MIB, "{report:?}");
        assert!(report.saved_bytes > 0, "{report:?}");
        assert!(report.held_bytes.abs_diff(held_bytes) < 16 * MIB, "{report:?}");
        assert_eq!(
            report.saved_bytes,
            report.freed_bytes.cast_signed() - report.held_bytes.cast_signed()
        );

        // More cold pages in the same cgroup keep offloading busy, so that there is something to
        // stop.
        let _more = guest.spawn(
            "sh -ec 'echo 0 >/sys/fs/cgroup/db/cgroup.procs; exec lab-guest service /run --cold-mib 160'",
        )?;
        wait_until("the new pages are there", || Ok(service.figure("anon")? > 180 * MIB))?;
        wait_for_state(guest, "offloading")?;
        service.double_the_hot_pages()?;
        let doubled = Instant::now();
        wait_for_state(guest, "at-budget")?;
        println!("offloading had stopped after {:.1?}", doubled.elapsed());
        let swapped_out = vmstat(guest, "pswpout")?;
        service.process.line_with("doubled")?;
        println!("the new hot pages were back after {:.1?}", doubled.elapsed());
        thread::sleep(Duration::from_secs(3));
        let faults = service.figure("pgmajfault")?;
        thread::sleep(Duration::from_secs(45));
        assert_eq!(service.figure("pgmajfault")?, faults, "the service still waits for pages");
        assert_eq!(vmstat(guest, "pswpout")?, swapped_out);
        assert!(service.figure("anon")? > (64 + 32) * MIB, "no cold pages were left to take");
        service.verify()?;
        expect_no_failed_request(guest)
    })
}

/// Checks each minute of the next three and a half, in which the last cold pages go. PSI misses
/// most swap-ins, so the major faults are held against the budget too.
fn stall_stays_within_the_budget(service: &Service) -> Result<()> {
    let mut samples = Vec::new();
    for _ in 0..=42 {
        samples.push([service.stalled_micros()?, service.figure("pgmajfault")?]);
        thread::sleep(Duration::from_secs(5));
    }
    let worst = |figure: usize| samples.windows(13).map(|it| it[12][figure] - it[0][figure]).max();
    let [micros, faults] = [0, 1].map(|figure| worst(figure).unwrap_or(u64::MAX));
    println!("the worst minute had {micros} µs of stall by PSI, and {faults} major faults");
    ensure!(micros.max(faults * FAULT_MICROS) <= BUDGET_MICROS, "{samples:?}");
    Ok(())
}

#[test]
#[ignore = "it is lengthy"]
fn prices_decide_who_gives_up_memory_and_offloading_raises_no_ask() -> Result<()> {
    in_lab(PLAN, |lab| {
        let (pool, guest) = (Pool::start(lab, LEND_MIB)?, lab.borrower());
        let swap = pool.swap(SWAP)?;
        check!(guest => the_service_whose_memory_is_worth_less_gives_up_more);
        check!((&pool, guest) => offloaded_pages_that_come_back_leave_a_donors_ask_at_zero);
        swap.detach()?;
        let swap = pool.swap(SWAP)?;
        check!(&swap => pages_that_do_not_compress_stay);
        Ok(())
    })
}

/// The budget is so large that only the prices can tell the two services apart.
fn the_service_whose_memory_is_worth_less_gives_up_more(guest: &Guest) -> Result<()> {
    // A huge page has one accessed bit, so the dear service would seem to touch none for a minute.
    guest.run("echo never >/sys/kernel/mm/transparent_hugepage/enabled")?;
    let dear = Service::start(guest, "dear", "--hot-mib 8 --cold-mib 64 --cold-rate 10")?;
    let cheap = Service::start(guest, "cheap", "--hot-mib 8 --cold-mib 64")?;
    let mut daemon = start_offloading(guest, "dear cheap --stall 100")?;
    wait_until("the cheap pages are offloaded", || Ok(cheap.offloaded_bytes()? > 56 * MIB))?;
    wait_for_state(guest, "at-price")?;
    println!("{}", guest.run("swapmeet status --offload")?);
    assert_eq!(dear.offloaded_bytes()?, 0);

    // A host that is short of RAM values it above that price.
    let spare_mib = (guest.memory_figure("/proc/meminfo", "MemAvailable")?
        - guest.memory_figure("/proc/meminfo", "MemTotal")? / 20)
        / MIB;
    let mut other = Service::start(guest, "other", &format!("--cold-mib {spare_mib} --random"))?;
    wait_until("dear pages go too", || {
        Ok(offloading(guest)?.cgroups[0].state == "offloading" && dear.offloaded_bytes()? > MIB)
    })?;
    for process in [&mut daemon, &mut other.process] {
        process.signal(Signal::TERM)?;
        process.wait(PATIENCE)?;
    }
    [dear, cheap].into_iter().try_for_each(Service::verify)
}

fn offloaded_pages_that_come_back_leave_a_donors_ask_at_zero(
    (pool, guest): (&Pool, &Guest),
) -> Result<()> {
    let flags = pool.command("").replacen("swapmeet", "", 1);
    let mut memserver =
        guest.spawn(&format!("memserver --lend 64M --listen {}:7464 {flags}", guest.ipv4()))?;
    memserver.line_with(":7464")?;
    let mut service = Service::start(guest, "db", "--hot-mib 24 --cold-mib 32")?;
    let mut daemon = start_offloading(guest, "db")?;
    wait_until("the cold pages are offloaded", || Ok(service.offloaded_bytes()? > 26 * MIB))?;
    // A host with idle RAM asks nothing anyway, so the page cache is made to fill it.
    let file = tempfile::NamedTempFile::new()?;
    let [free, total] = ["MemFree", "MemTotal"].map(|it| guest.memory_figure("/proc/meminfo", it));
    let total = total?;
    file.as_file().set_len(free? - total / 14)?;
    guest.run(&format!("dd if={} of=/dev/null bs=1M", file.path().display()))?;

    let swap_ins = vmstat(guest, "pswpin")?;
    service.double_the_hot_pages()?;
    wait_until("the pages are back", || Ok(vmstat(guest, "pswpin")? > swap_ins + 4000))?;
    assert!(guest.memory_figure("/proc/meminfo", "MemFree")? < total / 8, "the host is idle");
    let all: PoolStatus = serde_json::from_str(&guest.run(&pool.command("pool --json"))?)?;
    let asks =
        Vec::from_iter(all.donors.iter().filter(|it| it.name == guest.name()).map(|it| it.ask));
    assert_eq!(asks, [0.0]);
    service.process.line_with("doubled")?;
    daemon.signal(Signal::TERM)?;
    daemon.succeed()?;
    service.verify()
}

fn pages_that_do_not_compress_stay(swap: &Served) -> Result<()> {
    let service = Service::start(swap.borrower, "db", "--cold-mib 128 --random")?;
    let mut daemon = start_offloading(swap.borrower, "db")?;
    daemon.wait_for_log("would gain no memory")?;
    assert!(service.offloaded_bytes()? < 32 * MIB);
    service.verify()
}
