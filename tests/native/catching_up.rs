//! A donor that returns with its memory is given only the pages that it has missed.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use swapmeet_lab::local::LocalPool;
use swapmeet_lab::{MIB, PAGE, Signal, wait_until};
use swapmeet_tests::{programs, released_programs};

use crate::{PAGES, pool, served_volume};

#[test]
fn a_freeze_of_4_s_costs_only_what_was_missed_although_a_spare_donor_has_room() -> Result<()> {
    const ALL: std::ops::Range<u64> = 0..65_536;
    let mut pool = pool(&[256; 2])?;
    pool.run("create db --size 256M")?;
    let _daemon = pool.attach("db", "")?;
    let mut export = pool.connect("db")?;
    export.write(ALL, 1)?;
    pool.add_donor("c", "--lend 256M --listen 127.0.0.1:0")?;

    let (mut rng, mut missed) = (fastrand::Rng::with_seed(1), BTreeSet::new());
    pool.donors[1].signal(Signal::STOP)?;
    thread::scope(|scope| {
        let thaw = scope.spawn(|| {
            thread::sleep(Duration::from_secs(4));
            pool.donors[1].signal(Signal::CONT)
        });
        let deadline = Instant::now() + Duration::from_secs(4);
        while Instant::now() < deadline {
            let page = rng.u64(ALL);
            export.write(page..page + 1, 2)?;
            missed.insert(page);
            thread::sleep(Duration::from_millis(10));
        }
        thaw.join().unwrap()
    })?;
    pool.wait_for_repair("db", &[])?;
    let (copied, missed_bytes) = (pool.status("db")?.repaired_bytes, (missed.len() * PAGE) as u64);
    println!("{copied} bytes were copied for {missed_bytes} that were missed");
    assert!((1..=20 * missed_bytes).contains(&copied), "{copied} for {missed_bytes}");

    pool.donors[0].kill();
    for page in ALL {
        export.verify(page..page + 1, if missed.contains(&page) { 2 } else { 1 })?;
    }
    assert_eq!(pool.status("db")?.checksum_errors, 0);
    Ok(())
}

#[test]
fn a_discard_that_a_donor_has_missed_lasts_whichever_worker_finishes_the_repair() -> Result<()> {
    for successor in [None, Some(programs()), Some(released_programs())] {
        let (mut pool, mut daemon) = served_volume(&[16; 2], "", "")?;
        pool.donors[1].signal(Signal::STOP)?;
        pool.connect("db")?.discard(100..3000)?;
        if let Some(release) = successor {
            daemon.kill();
            pool.programs = release.into();
            daemon = pool.attach("db", "")?;
            pool.programs = programs().into();
        }
        pool.donors[1].signal(Signal::CONT)?;
        pool.wait_for_repair("db", &[])?;
        assert_eq!(pool.survey()?.held_bytes(), 32 * MIB);

        // After a crash of the host, only the bytes on the donor say what was discarded.
        keep_only_the_second_donor(&mut pool)?;
        daemon.kill();
        pool.run_dir = "elsewhere";
        let _daemon = pool.attach("db", "--force")?;
        for (pages, version) in [(0..100, 1), (100..3000, 0), (3000..PAGES.end, 1)] {
            pool.connect("db")?.verify(pages, version)?;
        }
    }
    Ok(())
}

fn keep_only_the_second_donor(pool: &mut LocalPool) -> Result<()> {
    pool.donors[0].kill();
    pool.join = pool.donors[1].line.clone();
    // A write is acknowledged only once the record has left the dead donor out.
    pool.connect("db")?.write(0..1, 1)?;
    wait_until("the dead donor is seen to be down", || Ok(pool.survey()?.up() == "b"))
}
