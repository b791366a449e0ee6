//! A write of a closed NBD connection never lands after a request that was sent later (G1).

use std::io::Write;
use std::net::Shutdown;
use std::ops::Range;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use swapmeet_lab::local::{Daemon, LocalPool, Nbd};
use swapmeet_lab::stamp::held_by;
use swapmeet_lab::{MIB, Signal, wait_until};

use crate::{PAGES, pool, served_volume};

const OLD: u64 = 2;
const NEW: u64 = 3;
/// Time for the export to act on what it has been sent. Too short a pause could hide a bug, but
/// cannot fail a test.
const PAUSE: Duration = Duration::from_millis(200);

/// A volume with one copy, split over two donors of which one is frozen. `page` is on the donor
/// that answers, and the page before it is on the frozen donor.
struct Split {
    pool: LocalPool,
    _daemon: Daemon,
    frozen: usize,
    page: u64,
}

impl Split {
    fn new(queues: u16) -> Result<Self> {
        let (pool, daemon) = served_volume(&[8; 2], "--copies 1", &format!("--queues {queues}"))?;
        let held = held_by(pool.donors[0].pid())?;
        let donor_of = |page| usize::from(!held.iter().any(|(_, it)| it.page == page));
        let frozen = donor_of(0);
        let page = PAGES.step_by(512).find(|&it| donor_of(it) != frozen).expect("both lend");
        pool.donors[frozen].signal(Signal::STOP)?;
        Ok(Self { pool, _daemon: daemon, frozen, page })
    }

    fn resume(&self) -> Result<()> {
        self.pool.donors[self.frozen].signal(Signal::CONT)
    }

    /// Checks that `page` ends up with `version`. First reads a page of the donor that was frozen,
    /// so that the requests which waited for that donor have had time to land.
    fn expect_in_the_end(&self, export: &mut Nbd, version: u64) -> Result<()> {
        export.verify(0..1, 1)?;
        thread::sleep(PAUSE + PAUSE);
        export.verify(self.page..self.page + 1, version)
    }

    /// Sends a write of two pages and closes its connection. The write waits for the frozen donor
    /// before it reaches `page`.
    fn leave_a_write(&self) -> Result<()> {
        let mut export = self.pool.connect("db")?;
        export.send_write(self.page - 1..self.page + 1, OLD)?;
        close(export)?;
        thread::sleep(PAUSE);
        Ok(())
    }
}

/// Closes a connection at once. Dropping it is not enough: a child that another test is starting
/// holds a copy of every descriptor until it has called `exec`, and so keeps the connection open.
fn close(export: Nbd) -> std::io::Result<()> {
    export.0.shutdown(Shutdown::Both)
}

#[test]
fn a_write_that_waited_for_a_tag_does_not_land_after_the_next_connections() -> Result<()> {
    let split = Split::new(2)?;
    let page = split.page..split.page + 1;
    // Connections are given to the two queues in turn, so the even-numbered ones share a queue.
    let mut old = (0..5).map(|_| split.pool.connect("db")).collect::<Result<Vec<_>>>()?;
    for filler in [0, 2] {
        old[filler].0.write_all(&Nbd::header(0, 0, 4096).repeat(30))?;
    }
    thread::sleep(PAUSE);
    old[4].send_write(page.clone(), OLD)?;
    thread::sleep(PAUSE);
    // Once the export has closed the odd-numbered connections, the next connection gets their
    // queue.
    for idle in [1, 3] {
        old[idle].0.shutdown(Shutdown::Write)?;
        std::io::copy(&mut old[idle].0, &mut std::io::sink())?;
    }
    old.into_iter().try_for_each(close)?;
    thread::sleep(PAUSE);

    let mut export = split.pool.connect("db")?;
    export.write(page, NEW)?;
    export.exchange(&Nbd::header(3, 0, 0))?;
    split.resume()?;
    split.expect_in_the_end(&mut export, NEW)
}

#[test]
fn a_write_that_waits_for_a_donor_holds_up_its_own_pages_and_no_others() -> Result<()> {
    for queues in [1, 2] {
        let split = Split::new(queues)?;
        let mut export = split.pool.connect("db")?;
        split.leave_a_write()?;
        export.write(split.page + 1..split.page + 9, NEW)?;
        export.send_write(split.page..split.page + 1, NEW)?;
        thread::sleep(PAUSE);
        split.resume()?;
        export.await_reply()?;
        split.expect_in_the_end(&mut export, NEW)?;
    }
    Ok(())
}

#[test]
fn a_page_does_not_change_between_two_reads_after_its_writer_has_gone() -> Result<()> {
    let split = Split::new(2)?;
    split.leave_a_write()?;
    let (mut export, page) = (split.pool.connect("db")?, split.page..split.page + 1);
    thread::scope(|scope| {
        let read = scope.spawn(|| export.verify(page, OLD));
        thread::sleep(PAUSE);
        split.resume()?;
        read.join().unwrap()
    })?;
    split.expect_in_the_end(&mut export, OLD)
}

#[test]
fn a_close_counts_before_its_queue_has_seen_it_for_volumes_and_caches() -> Result<()> {
    let pool = pool(&[48; 2])?;
    pool.make_origin("slow", 16 * MIB)?;
    pool.run("create one --size 16M")?;
    pool.run("create two --size 16M")?;
    for (name, daemon) in [
        ("slow", pool.cache("slow", "")?),
        ("one", pool.attach("one", "--queues 1")?),
        ("two", pool.attach("two", "--queues 2")?),
    ] {
        for page in 0..6 {
            let mut both = vec![pool.connect(name)?, pool.connect(name)?];
            both.iter_mut().try_for_each(|it| it.verify(page..page + 1, 0))?;
            both.rotate_left(usize::from(page % 2 == 0));
            daemon.signal_worker(Signal::STOP)?;
            (0..3).try_for_each(|_| both[1].send_write(page..page + 1, OLD))?;
            close(both.remove(1))?;
            both[0].send_write(page..page + 1, NEW)?;
            daemon.signal_worker(Signal::CONT)?;
            both[0].await_reply()?;
            thread::sleep(PAUSE / 4);
            both[0].verify(page..page + 1, NEW)?;
        }
    }
    Ok(())
}

#[test]
fn a_client_that_has_only_stopped_sending_is_served_and_holds_up_nobody() -> Result<()> {
    let (pool, _daemon) = served_volume(&[16; 2], "", "--queues 2")?;
    let half_closes: [fn(&mut Nbd) -> std::io::Result<()>; 2] =
        [|it| it.0.shutdown(Shutdown::Write), |it| it.0.write_all(&Nbd::header(2, 0, 0))];
    for (version, half_close) in (2..).zip(half_closes) {
        // The closing client's writes are stuck behind a large reply that it does not read yet.
        let mut closing_client = pool.connect("db")?;
        closing_client.0.write_all(&Nbd::header(0, 8 * MIB, 4 << 20))?;
        (0..4).try_for_each(|page| closing_client.send_write(page..page + 1, version))?;
        half_close(&mut closing_client)?;
        let mut export = pool.connect("db")?;
        export.write(0..8, 9)?;

        let replies = std::io::copy(&mut closing_client.0, &mut std::io::sink())?;
        assert_eq!(replies, 5 * 16 + 4 * MIB);
        export.verify(0..4, version)?;
    }
    Ok(())
}

#[test]
fn a_write_of_a_dead_worker_does_not_land_after_its_successors() -> Result<()> {
    const WRITTEN: Range<u64> = 0..16;
    let (pool, daemon) = served_volume(&[16; 2], "", "")?;
    let (mut old, worker) = (pool.connect("db")?, pool.status("db")?.worker_pid);
    pool.donors[1].signal(Signal::STOP)?;
    old.send_write(WRITTEN, OLD)?;
    thread::sleep(PAUSE);
    daemon.kill_worker()?;
    wait_until("a new worker answers", || {
        Ok(pool.status("db").is_ok_and(|it| it.worker_pid != worker))
    })?;
    let mut export = pool.connect("db")?;
    export.send_write(WRITTEN, NEW)?;
    thread::sleep(PAUSE);
    pool.donors[1].signal(Signal::CONT)?;
    export.await_reply()?;
    pool.wait_for_repair("db", &[])?;
    pool.donors[0].signal(Signal::KILL)?;
    export.verify(WRITTEN, NEW)
}
