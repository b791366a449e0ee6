//! A slab that has lost every copy can be written again, and its other pages go on failing.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use swapmeet_lab::local::{Daemon, LocalPool, Nbd};
use swapmeet_lab::stamp::held_by;
use swapmeet_lab::{PAGE, Signal, State, wait_until};
use swapmeet_tests::{programs, released_programs};

use crate::{PAGES, refuses, served_volume};

const TRIM: u16 = 4;

/// The version that each page must have, or `None` if reading it must fail.
type Expected = Vec<Option<u64>>;

#[test]
fn lost_pages_fail_until_they_are_written_through_crashes_and_moves() -> Result<()> {
    let (mut pool, mut daemon) = served_volume(&[12; 3], "", "")?;
    let lost = lose_two_donors(&mut pool)?;
    let mut expected = Vec::from_iter(PAGES.map(|page| (!lost.contains(&page)).then_some(1)));
    for name in ["d", "e"] {
        pool.add_donor(name, "--lend 16M --listen 127.0.0.1:0")?;
    }

    let mut export = pool.connect("db")?;
    let [written, discarded, patched] = [0, 1, 2].map(|it| *lost.iter().nth(it).unwrap());
    wait_until("a lost page can be written", || Ok(export.write(written..written + 1, 2).is_ok()))?;
    trim(&mut export, discarded)?;
    assert!(export.write_at(patched * PAGE as u64, b"the rest of this page is lost").is_err());
    for (page, version) in [(written, 2), (discarded, 0)] {
        expected[usize::try_from(page)?] = Some(version);
    }
    wait_until_copied(&pool)?;
    check(&pool, &expected)?;

    daemon.kill_worker()?;
    wait_until("another worker serves", || Ok(pool.connect("db").is_ok()))?;
    check(&pool, &expected)?;

    pool.add_donor("f", "--lend 32M --listen 127.0.0.1:0")?;
    pool.run("drain d")?;
    pool.run("detach db")?;
    daemon.wait()?;
    refuses(&pool, "pool --check", &["db is failed"]);
    // The released program must refuse this volume. It would read the markers of lost pages as data
    // once the checksums were gone.
    pool.programs = released_programs().into();
    refuses(&pool, "attach db --nbd db.nbd", &["Use the one that made it"]);
    pool.programs = programs().into();
    let mut daemon = pool.attach("db", "")?;
    check(&pool, &expected)?;

    daemon.kill();
    pool.programs = released_programs().into();
    refuses(&pool, "attach db --nbd db.nbd", &["state file", "Use the release that made it"]);
    pool.programs = programs().into();
    pool.run_dir = "elsewhere";
    let _daemon = pool.attach("db", "")?;
    check(&pool, &expected)?;

    pool.connect("db")?.write(PAGES, 3)?;
    pool.wait_for_repair("db", &[])?;
    wait_until("the pool's check passes", || Ok(pool.run("pool --check").is_ok()))?;
    pool.run("detach db")?;
    pool.programs = released_programs().into();
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 3)
}

#[test]
fn a_volume_that_loses_all_its_donors_starts_again_once_the_whole_pool_answers() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[16; 2], "", "")?;
    for name in ["c", "d", "e"] {
        pool.add_donor(name, "--lend 0 --listen 127.0.0.1:0")?;
    }
    pool.run("detach db")?;
    pool.join = pool.donors[2].line.clone();
    let _daemon = pool.attach("db", "")?;
    wait_until("the witness has been dropped", || Ok(pool.survey()?.volumes[0].donors.len() == 2))?;
    pool.donors[..2].iter_mut().for_each(Daemon::kill);
    assert!(pool.run("forget a --yes")?.contains("db, which is served here"));
    pool.run("forget b --yes")?;

    // While `e` is silent, the volume must not start again: `e` might hold it for another writer.
    pool.donors[4].kill();
    pool.run("lend c 16M")?;
    pool.run("lend d 16M")?;
    wait_until("the volume has failed", || Ok(pool.status("db")?.state == State::Failed))?;
    thread::sleep(Duration::from_secs(5));
    let mut export = pool.connect("db")?;
    assert!(export.write(0..1, 2).is_err());
    assert!(pool.status("db")?.reason.unwrap().contains("every donor of the pool answers"));

    pool.run("forget e --yes")?;
    wait_until("a lost page can be written", || Ok(export.write(0..1, 2).is_ok()))?;
    wait_until_copied(&pool)?;
    drop(export);
    pool.run("detach db")?;
    let _daemon = pool.attach("db", "")?;
    check(&pool, &PAGES.map(|page| (page == 0).then_some(2)).collect())
}

#[test]
fn a_writer_that_was_taken_over_does_not_start_again() -> Result<()> {
    let (mut pool, old) = served_volume(&[16], "--copies 1", "")?;
    pool.add_donor("b", "--lend 16M --listen 127.0.0.1:0")?;
    old.signal_worker(Signal::STOP)?;
    pool.run_dir = "elsewhere";
    let _new = Daemon::start(pool.swapmeet("attach db --nbd new.nbd --force"))?;
    pool.run("drain a")?;
    pool.restart_donor(0, "a", "--lend 16M")?;
    wait_until("the donor has rejoined", || Ok(pool.survey()?.up() == "ab"))?;

    old.signal_worker(Signal::CONT)?;
    pool.run_dir = "run";
    wait_until("the volume has failed", || Ok(pool.status("db")?.state == State::Failed))?;
    thread::sleep(Duration::from_secs(5));
    assert!(pool.connect("db")?.write(0..1, 2).is_err());
    assert_eq!(pool.survey()?.donors[0].held_bytes, 0);
    pool.connect("new")?.verify(PAGES, 1)
}

#[test]
fn a_write_that_fails_leaves_its_pages_lost_and_a_detach_is_refused_while_io_waits() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[16], "--copies 1", "--io-timeout 1s")?;
    pool.restart_donor(0, "a", "--lend 16M")?;
    let mut export = pool.connect("db")?;
    wait_until("a lost page can be written", || Ok(export.write(0..1, 2).is_ok()))?;
    wait_until_copied(&pool)?;
    pool.donors[0].signal(Signal::STOP)?;
    assert!(export.write(1..2, 2).is_err());
    drop(export);
    assert!(pool.status("db")?.reason.unwrap().contains("I/O waits: cannot reach a"));
    refuses(&pool, "detach db", &["while it waits"]);
    pool.donors[0].signal(Signal::CONT)?;
    wait_until("the donor is reachable", || Ok(pool.status("db")?.donors[0].reachable))?;
    check(&pool, &PAGES.map(|page| (page == 0).then_some(2)).collect())
}

fn wait_until_copied(pool: &LocalPool) -> Result<()> {
    wait_until("every slab has its copies", || {
        let status = pool.status("db")?;
        let has_all_copies =
            status.held_bytes == status.copies * status.size_bytes && status.repair_bytes == 0;
        Ok(has_all_copies && status.reason.is_some_and(|it| !it.contains("copy left")))
    })
}

/// Kills and forgets `b` and `c`, and returns the pages that only they had.
fn lose_two_donors(pool: &mut LocalPool) -> Result<BTreeSet<u64>> {
    pool.donors[1..].iter().try_for_each(|donor| donor.signal(Signal::STOP))?;
    let kept = BTreeSet::from_iter(held_by(pool.donors[0].pid())?.iter().map(|(_, it)| it.page));
    pool.donors[1..].iter_mut().for_each(Daemon::kill);
    pool.run("forget b --yes")?;
    pool.run("forget c --yes")?;
    wait_until("the volume has failed", || Ok(pool.status("db")?.state == State::Failed))?;
    Ok(PAGES.filter(|page| !kept.contains(page)).collect())
}

fn trim(export: &mut Nbd, page: u64) -> Result<()> {
    export.exchange(&Nbd::header(TRIM, page * PAGE as u64, PAGE.try_into()?))
}

fn check(pool: &LocalPool, expected: &Expected) -> Result<()> {
    let mut export = pool.connect("db")?;
    for (page, version) in PAGES.zip(expected) {
        let outcome = export.verify(page..page + 1, version.unwrap_or(1));
        let wanted = version.map(drop).ok_or("the export answered with error 5".to_owned());
        assert_eq!(outcome.map_err(|error| error.to_string()), wanted, "page {page}");
    }
    let (status, lost_pages) =
        (pool.status("db")?, expected.iter().filter(|it| it.is_none()).count());
    assert_eq!(
        (status.state, status.lost_bytes, status.checksum_errors),
        (State::Failed, (lost_pages * PAGE) as u64, 0)
    );
    Ok(())
}
