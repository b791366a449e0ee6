//! A borrower that is out of memory and swapping all the while lives through every kind of fault.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use swapmeet_lab::{
    Fabric, Guest, Lab, MIB, PATIENCE, Plan, Pool, Process, Served, Signal, State, wait_until,
};
use swapmeet_tests::{check, in_lab};

use crate::observe::{
    Pages, expect_io_error, expect_no_device, expect_no_failed_request, major_faults,
    mib_swapped_in, wait_until_no_slab_is_held,
};

const VOLUME: &str = "--size 96M --queues 2";
const LONG_OUTAGE: Duration = Duration::from_secs(60);

struct Fixture<'lab> {
    lab: &'lab Lab,
    pool: Pool<'lab>,
    swap: Served<'lab>,
    /// A workload that verifies and rewrites its pages, over and over.
    workload: Process<'lab>,
}

#[test]
#[ignore = "it is lengthy"]
fn every_page_verifies_through_crashes_cuts_and_a_drain() -> Result<()> {
    survive_crashes_cuts_and_a_drain(Plan::with_donors(4))
}

#[test]
#[ignore = "it is lengthy"]
fn over_iwarp_every_page_verifies_through_crashes_and_cuts() -> Result<()> {
    survive_crashes_cuts_and_a_drain(Plan { fabric: Some(Fabric::Iwarp), ..Plan::with_donors(4) })
}

fn survive_crashes_cuts_and_a_drain(plan: Plan) -> Result<()> {
    in_lab(plan, |lab| {
        let pool = Pool::start(lab, 96)?;
        let swap = pool.swap(VOLUME)?;
        lab.borrower().run("modprobe brd rd_nr=1 rd_size=16384; mkswap /dev/ram0")?;
        let mib = lab.borrower().memory_figure("/proc/meminfo", "MemAvailable")? / MIB + 40;
        let mut workload = lab
            .borrower()
            .spawn(&format!("lab-guest workload {mib} --rewrites 1000 --until /run/go"))?;
        workload.line_with("fill 100%")?;
        let mut fixture = Fixture { lab, pool, swap, workload };
        check!(&mut fixture =>
            the_worker_is_killed_ten_times,
            parent_and_worker_are_killed_together,
            every_connection_breaks_at_once,
            every_donor_is_cut_off_for_a_minute,
            a_link_is_cut_and_restored,
            a_donor_is_drained,
            a_donor_is_killed_and_its_copies_are_rebuilt,
        );
        lab.borrower().run("touch /run/go")?;
        ensure!(fixture.workload.succeed()?.ends_with("pages are right\n"));
        let status = fixture.swap.status()?;
        assert_eq!((status.checksum_errors, status.queue_allocations), (0, 0));
        expect_no_failed_request(lab.borrower())
    })
}

fn the_worker_is_killed_ten_times(fixture: &mut Fixture) -> Result<()> {
    let (borrower, parent) = (fixture.lab.borrower(), fixture.swap.daemon.pid());
    let faults = major_faults(borrower, parent)?;
    for kill in 1..=10 {
        borrower.run(&format!(
            "read worker </proc/{parent}/task/{parent}/children || true; kill -9 $worker"
        ))?;
        fixture.swap.daemon.wait_for_logs("serving swap", kill + 1)?;
        fixture.wait_for_more_swapping()?;
    }
    assert_eq!(major_faults(borrower, parent)?, faults);
    Ok(())
}

fn parent_and_worker_are_killed_together(fixture: &mut Fixture) -> Result<()> {
    let (borrower, worker) = (fixture.lab.borrower(), fixture.swap.status()?.worker_pid);
    // A command needs memory to start, so pause the workload and lower the kernel's reserve of free
    // memory.
    fixture.workload.signal(Signal::STOP)?;
    borrower.run(&format!(
        "kill -9 {} {worker}; echo 4096 >/proc/sys/vm/min_free_kbytes",
        fixture.swap.daemon.pid()
    ))?;
    fixture.workload.signal(Signal::CONT)?;
    fixture.swap.daemon.wait(PATIENCE)?;
    let recovered = fixture.pool.swap(VOLUME)?;
    assert_eq!(recovered.device, fixture.swap.device);
    fixture.swap = recovered;
    fixture.wait_for_more_swapping()
}

fn every_connection_breaks_at_once(fixture: &mut Fixture) -> Result<()> {
    // The last worker's start may have begun a repair, on a donor that is about to be dropped
    // again.
    fixture.wait_for_repair_without("")?;
    // Ask first. Without its donors, the borrower may have no memory to run a command with.
    let donors = fixture.swap.status()?.donors;
    fixture.lab.borrower().cut_link();
    for donor in donors.iter().filter(|it| it.held_bytes > 0) {
        fixture
            .swap
            .daemon
            .wait_for_log(&format!("lost its connection to donor {}", donor.name))?;
    }
    fixture.lab.borrower().restore_link();
    fixture.wait_for_more_swapping()?;
    fixture.wait_for_repair_without("")
}

fn every_donor_is_cut_off_for_a_minute(fixture: &mut Fixture) -> Result<()> {
    let borrower = fixture.lab.borrower();
    let worker = fixture.swap.status()?.worker_pid;
    // Add a second swap device of lower priority. Nothing may overflow to it during the outage.
    borrower.run("swapon --priority 1 /dev/ram0")?;
    let disk_writes = || {
        borrower
            .run("read reads merged sectors ticks writes rest </sys/block/ram0/stat; echo $writes")
    };
    let (writes, faults) = (disk_writes()?, major_faults(borrower, worker)?);
    fixture.lab.donors().iter().for_each(Guest::cut_link);
    thread::sleep(LONG_OUTAGE);
    assert!(fixture.workload.is_running(), "I/O did not wait");
    fixture.lab.donors().iter().for_each(Guest::restore_link);
    fixture.wait_for_more_swapping()?;
    assert_eq!((disk_writes()?, major_faults(borrower, worker)?), (writes, faults));
    fixture.wait_for_repair_without("")
}

fn a_link_is_cut_and_restored(fixture: &mut Fixture) -> Result<()> {
    let victim = fixture.a_donor_in_use()?;
    victim.cut_link();
    fixture.swap.wait_for(State::Degraded)?;
    fixture.wait_for_more_swapping()?;
    victim.restore_link();
    fixture.wait_for_repair_without("")
}

fn a_donor_is_drained(fixture: &mut Fixture) -> Result<()> {
    let victim = fixture.a_donor_in_use()?;
    victim.run(&fixture.pool.command(&format!("drain {}", victim.name())))?;
    fixture.wait_for_repair_without(victim.name())?;
    fixture.wait_for_more_swapping()
}

fn a_donor_is_killed_and_its_copies_are_rebuilt(fixture: &mut Fixture) -> Result<()> {
    let victim = fixture.a_donor_in_use()?;
    victim.kill();
    fixture.wait_for_repair_without(victim.name())?;
    // Kill a second donor, so that the rest of the run must read the rebuilt copies.
    fixture.a_donor_in_use()?.kill();
    Ok(())
}

impl<'lab> Fixture<'lab> {
    /// Waits until more pages have come back from swap, each of which the workload verifies.
    fn wait_for_more_swapping(&mut self) -> Result<()> {
        let before = mib_swapped_in(self.lab.borrower())?;
        wait_until("swapping goes on", || Ok(mib_swapped_in(self.lab.borrower())? > before + 1))?;
        ensure!(self.workload.is_running(), "{:?}", self.workload.wait(PATIENCE)?);
        Ok(())
    }

    /// The donor in use that holds the least, so that its repair is short.
    fn a_donor_in_use(&self) -> Result<&'lab Guest> {
        let donors = self.swap.status()?.donors.into_iter().filter(|it| it.held_bytes > 0);
        let name =
            donors.min_by_key(|donor| donor.held_bytes).context("no donor holds anything")?.name;
        self.lab
            .donors()
            .iter()
            .find(|guest| guest.name() == name)
            .context("no guest has that name")
    }

    fn wait_for_repair_without(&self, donor: &str) -> Result<()> {
        wait_until("the volume is healthy again", || {
            thread::sleep(Duration::from_secs(1));
            let status = self.swap.status()?;
            Ok(status.state == State::Healthy
                && status.donors.iter().all(|it| it.name != donor || it.held_bytes == 0))
        })
    }
}

#[test]
fn a_dead_daemon_leaves_nothing_that_cannot_be_cleared_up() -> Result<()> {
    in_lab(Plan::with_donors(1), |lab| {
        let pool = Pool::start(lab, 16)?;
        check!((lab, &pool) =>
            a_death_with_every_tag_busy_is_recovered_from,
            a_forced_detach_removes_a_dead_daemons_device,
            an_export_does_not_displace_a_dead_daemons_device,
            swap_of_an_earlier_boot_is_freed,
            swap_whose_lease_has_run_out_is_taken_when_it_is_needed,
        );
        Ok(())
    })
}

const WHOLE_POOL: &str = "--size 16M --copies 1 --queues 1";

fn a_death_with_every_tag_busy_is_recovered_from((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let mut swap = pool.raw_device(WHOLE_POOL)?;
    lab.borrower().cut_link();
    // The kernel cuts this into twice as many requests as there are tags.
    let mut write = lab
        .borrower()
        .spawn(&format!("lab-guest write {} 0..1024 1 --request-pages 1024", swap.device))?;
    let in_flight = format!("cat {}/inflight", swap.device.replace("/dev/", "/sys/block/"));
    wait_until("the queue is full", || Ok(lab.borrower().run(&in_flight)?.ends_with(" 31\n")))?;
    lab.borrower().run(&format!("kill -9 {}", swap.status()?.worker_pid))?;
    swap.daemon.wait_for_logs("serving swap", 2)?;
    lab.borrower().restore_link();
    write.succeed()?;
    swap.verify(0..1024, 1)?;
    swap.detach()
}

fn a_forced_detach_removes_a_dead_daemons_device((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let mut swap = pool.swap(WHOLE_POOL)?;
    kill_both(&mut swap)?;
    let read = swap.start("verify", 0..1, 1)?;
    lab.borrower().run(&format!("swapmeet detach swap --force --key-file {}", pool.key_file))?;
    expect_io_error(read)?;
    assert_eq!(lab.borrower().run("cat /proc/swaps")?.lines().count(), 1);
    wait_until("the device is gone", || Ok(expect_no_device(lab.borrower()).is_ok()))?;
    wait_until_no_slab_is_held(lab, pool)
}

fn an_export_does_not_displace_a_dead_daemons_device((lab, pool): (&Lab, &Pool)) -> Result<()> {
    lab.borrower().run(&pool.command("create db --size 16M --copies 1"))?;
    let mut db = pool.attach(lab.borrower(), "db")?;
    db.write(0..8, 1)?;
    kill_both(&mut db)?;
    let refusal = lab.borrower().attempt(&pool.command("attach db --nbd /run/db.nbd"))?.stderr;
    assert!(refusal.contains("swapmeet detach db --force"), "{refusal}");
    let again = pool.attach(lab.borrower(), "db")?;
    assert_eq!(again.device, db.device);
    again.verify(0..8, 1)?;
    again.detach()?;
    lab.borrower().run(&pool.command("delete db"))?;
    wait_until_no_slab_is_held(lab, pool)
}

fn swap_of_an_earlier_boot_is_freed((lab, pool): (&Lab, &Pool)) -> Result<()> {
    kill_both(&mut pool.raw_device(WHOLE_POOL)?)?;
    // Imitate a reboot. To the next command, that is an empty run directory and a new boot id.
    lab.borrower().run(
        "rm -r /run/swapmeet; cat /proc/sys/kernel/random/uuid >/run/boot_id
         mount --bind /run/boot_id /proc/sys/kernel/random/boot_id",
    )?;
    pool.swap(WHOLE_POOL)?.detach()
}

fn swap_whose_lease_has_run_out_is_taken_when_it_is_needed(
    (lab, pool): (&Lab, &Pool),
) -> Result<()> {
    kill_both(&mut pool.raw_device(&format!("{WHOLE_POOL} --lease 8s"))?)?;
    let create = pool.command("create db --size 16M --copies 1");
    assert!(lab.borrower().attempt(&create)?.stderr.contains("has room for 0 B"));
    wait_until("there is room", || Ok(lab.borrower().run(&create).is_ok()))
}

fn kill_both(it: &mut Served) -> Result<()> {
    it.borrower.run(&format!("kill -9 {} {}", it.daemon.pid(), it.status()?.worker_pid))?;
    it.daemon.wait(PATIENCE).map(drop)
}
