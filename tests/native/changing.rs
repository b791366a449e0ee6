//! `swapmeet set` changes a volume's size, copies and name, whether or not it is attached.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use swapmeet_lab::local::{Daemon, LocalPool};
use swapmeet_lab::{MIB, Signal, State, wait_until};
use swapmeet_tests::{programs, released_programs};

use crate::{PAGES, detached_volume, pool, refuses, served_volume};

#[test]
fn a_volume_under_load_gains_a_copy_grows_and_loses_the_copy_again() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[64; 3], "", "")?;
    pool.under_load("db", PAGES.end, |pool| {
        pool.run("set db --size 32M --copies 3")?;
        let status = pool.status("db")?;
        assert_eq!((status.size_bytes, status.copies, status.held_bytes), (32 * MIB, 3, 96 * MIB));
        assert_eq!(pool.script("nbdinfo --size 'nbd+unix:///?socket=db.nbd'")?, "33554432\n");
        pool.connect("db")?.verify(4096..8192, 0)?;
        pool.connect("db")?.write(4096..8192, 7)?;
        pool.run("set db --copies 2").map(drop)
    })?;
    wait_until("the third copy is freed", || Ok(pool.survey()?.held_bytes() == 64 * MIB))?;
    pool.wait_for_repair("db", &[])?;
    pool.donors[1].kill();
    pool.connect("db")?.verify(PAGES, 1)?;
    pool.connect("db")?.verify(4096..8192, 7)?;
    assert_eq!(pool.status("db")?.checksum_errors, 0);
    Ok(())
}

#[test]
fn a_worker_that_dies_after_a_change_is_replaced_by_one_that_has_it() -> Result<()> {
    let pool = detached_volume(&[32; 2])?;
    let daemon = pool.attach("db", "--size 32M --copies 3")?;
    daemon.wait_for_log("stays as it is. `swapmeet set` changes it")?;
    pool.run("set db --size 32M")?;
    pool.connect("db")?.write(8000..8192, 2)?;
    daemon.kill_worker()?;
    wait_until("a worker serves", || Ok(pool.connect("db").is_ok()))?;
    pool.connect("db")?.verify(PAGES, 1)?;
    pool.connect("db")?.verify(8000..8192, 2)
}

#[test]
fn a_donor_that_dies_before_the_borrower_has_resumed_is_repaired_as_ever() -> Result<()> {
    let (mut pool, daemon) = served_volume(&[32; 2], "", "")?;
    daemon.signal_worker(Signal::STOP)?;
    let mut set = Daemon::spawn(pool.swapmeet("set db --size 32M"))?;
    wait_until("the donors have the change", || Ok(dimensions(&pool)?.0 == 32 * MIB))?;
    pool.donors[1].kill();
    pool.add_donor("c", "--lend 32M --listen 127.0.0.1:0")?;
    daemon.signal_worker(Signal::CONT)?;
    assert!(set.wait()?.success(), "{}", set.log()?);
    pool.connect("db")?.verify(PAGES, 1)?;
    pool.connect("db")?.write(0..8192, 2)
}

#[test]
fn a_worker_whose_state_file_cannot_be_replaced_still_resumes() -> Result<()> {
    let (pool, daemon) = served_volume(&[32; 2], "", "")?;
    std::fs::create_dir(pool.path("run/db.draft"))?;
    pool.run("set db --size 32M")?;
    pool.connect("db")?.verify(PAGES, 1)?;
    daemon.wait_for_log("cannot be replaced")
}

#[test]
fn a_detached_volume_of_the_release_is_changed_and_the_release_still_opens_it() -> Result<()> {
    // The volume's last slab is short, and has to be lengthened.
    const ALL: std::ops::Range<u64> = 0..4099;
    let mut pool = pool(&[64; 3])?;
    pool.programs = released_programs().into();
    pool.run("create db --size 16396K")?;
    let mut daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(ALL, 1)?;
    pool.programs = programs().into();
    refuses(&pool, "set db --size 32M", &["too old", "Detach it"]);
    pool.run("detach db")?;
    daemon.wait()?;

    pool.run("set db --size 32M --copies 3 --name data")?;
    let survey = pool.survey()?;
    let volume = &survey.volumes[0];
    assert_eq!(
        (&*volume.name, volume.state, survey.held_bytes()),
        ("data", State::Healthy, 96 * MIB)
    );
    for release in [released_programs(), programs()] {
        pool.programs = release.into();
        let mut daemon = pool.attach("data", "")?;
        assert!(!daemon.log()?.contains("agreement"), "the checksums were not kept");
        assert_eq!(pool.status("data")?.written_bytes, ALL.end * 4096);
        pool.connect("data")?.verify(ALL, 1)?;
        pool.connect("data")?.verify(ALL.end..8192, 0)?;
        pool.run("detach data")?;
        daemon.wait()?;
    }
    pool.run("create db --size 16M").map(drop)
}

#[test]
fn a_change_that_cannot_be_made_is_explained_and_changes_nothing() -> Result<()> {
    let pool = detached_volume(&[48; 2])?;
    pool.run("create other --size 16M")?;
    pool.run("set db --size 20M")?;
    refuses(&pool, "set db --size 16M", &["20 MiB", "cannot shrink"]);
    refuses(&pool, "set db --size 64M", &["no room", "stays as it is"]);
    refuses(&pool, "set db --copies 3", &["3 copies", "donors"]);
    refuses(&pool, "set db --size 24M --name other", &["other", "exists"]);
    refuses(&pool, "set bd --size 24M", &["bd"]);
    assert_eq!(pool.swapmeet("set db").output()?.status.code(), Some(2));
    pool.run("set db --size 20M --copies 2 --name db")?;
    assert_eq!(pool.survey()?.held_bytes(), 2 * (20 + 16) * MIB);
    Ok(())
}

#[test]
fn a_set_that_is_killed_at_any_moment_has_made_all_of_its_change_or_none() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[160; 3], "", "")?;
    let mut rng = fastrand::Rng::with_seed(1);
    pool.under_load("db", PAGES.end, |pool| {
        for round in 1..=8 {
            let (before, wanted) = (dimensions(pool)?, (16 * MIB * (round + 1), 2 + round % 2));
            let words = format!("set db --size {} --copies {}", wanted.0, wanted.1);
            let mut set = Daemon::spawn(pool.swapmeet(&words))?;
            thread::sleep(Duration::from_millis(rng.u64(..20 * round)));
            set.kill();
            wait_until("the volume is whole, and nothing else is held", || {
                let (now, status) = (dimensions(pool)?, pool.status("db")?);
                assert!(now == before || now == wanted, "{now:?}");
                Ok((status.state, status.size_bytes, status.copies)
                    == (State::Healthy, now.0, now.1)
                    && pool.survey()?.held_bytes() == now.0 * now.1)
            })?;
        }
        Ok(())
    })?;
    pool.connect("db")?.verify(PAGES, 1)
}

/// The size and the copies of `db`, as its donors have them.
fn dimensions(pool: &LocalPool) -> Result<(u64, u64)> {
    let volume = pool.survey()?.volumes.remove(0);
    Ok((volume.size_bytes, volume.copies))
}
