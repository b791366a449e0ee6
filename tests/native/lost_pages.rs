//! A slab that has lost every copy can be written again, and its other pages go on failing.

use std::collections::BTreeSet;

use anyhow::Result;
use swapmeet_lab::local::{Daemon, LocalPool, Nbd};
use swapmeet_lab::stamp::held_by;
use swapmeet_lab::{MIB, PAGE, Signal, State, wait_until};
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
    wait_until("every slab has its copies", || {
        let status = pool.status("db")?;
        Ok(status.held_bytes == 32 * MIB && status.repair_bytes == 0)
    })?;
    check(&pool, &expected)?;

    daemon.kill_worker()?;
    wait_until("another serves", || Ok(pool.connect("db").is_ok()))?;
    check(&pool, &expected)?;

    pool.add_donor("f", "--lend 32M --listen 127.0.0.1:0")?;
    pool.run("drain d")?;
    pool.run("detach db")?;
    daemon.wait()?;
    refuses(&pool, "pool --check", &["db is failed"]);
    // The released program would take the markers for data once the checksums were gone.
    pool.programs = released_programs().into();
    refuses(&pool, "attach db --nbd db.nbd", &["Use the one that made it"]);
    pool.programs = programs().into();
    let mut daemon = pool.attach("db", "")?;
    check(&pool, &expected)?;

    daemon.kill();
    pool.run_dir = "elsewhere";
    let _daemon = pool.attach("db", "")?;
    check(&pool, &expected)?;

    pool.connect("db")?.write(PAGES, 3)?;
    pool.wait_for_repair("db", &[])?;
    wait_until("the pool knows", || Ok(pool.run("pool --check").is_ok()))?;
    pool.run("detach db")?;
    pool.programs = released_programs().into();
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 3)
}

/// Kills and forgets `b` and `c`, and returns the pages that only they had.
fn lose_two_donors(pool: &mut LocalPool) -> Result<BTreeSet<u64>> {
    pool.donors[1..].iter().try_for_each(|donor| donor.signal(Signal::STOP))?;
    let kept = BTreeSet::from_iter(held_by(pool.donors[0].pid())?.iter().map(|(_, it)| it.page));
    pool.donors[1..].iter_mut().for_each(Daemon::kill);
    pool.run("forget b --yes")?;
    pool.run("forget c --yes")?;
    wait_until("it has failed", || Ok(pool.status("db")?.state == State::Failed))?;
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
