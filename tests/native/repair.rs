//! Lost copies are rebuilt, and the commands say plainly when one cannot be.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use swapmeet_lab::stamp::held_by;
use swapmeet_lab::{MIB, PAGE, Signal, State, local, wait_until};

use crate::{PAGES, access, block_on, refuses, served_volume};

#[test]
fn donors_that_are_killed_or_frozen_one_after_another_cost_nothing() -> Result<()> {
    local::soak(swapmeet_tests::programs(), local::Layout::Mirrored, 4).map(drop)
}

#[test]
fn a_packed_volume_whose_cleaner_is_busy_outlives_all_its_first_donors() -> Result<()> {
    local::soak(swapmeet_tests::programs(), local::Layout::Packed, 6).map(drop)
}

#[test]
fn a_donor_that_returns_is_used_again_and_until_then_status_says_what_is_short() -> Result<()> {
    let (pool, _daemon) = served_volume(&[16; 2], "", "")?;
    pool.donors[1].signal(Signal::STOP)?;
    pool.connect("db")?.write(PAGES, 2)?;
    let is_explained = |reason: String| reason.contains("lacks 16 MiB for repair");
    wait_until("status explains the lack of room", || {
        Ok(pool.status("db")?.reason.is_some_and(is_explained))
    })?;
    assert_eq!(pool.status("db")?.repair_bytes, 16 * MIB);
    refuses(&pool, "pool --check", &["db is degraded"]);

    pool.donors[1].signal(Signal::CONT)?;
    pool.wait_for_repair("db", &[])?;
    wait_until("the pool's check passes", || Ok(pool.run("pool --check").is_ok()))?;
    pool.donors[0].signal(Signal::KILL)?;
    pool.connect("db")?.verify(PAGES, 2)
}

#[test]
fn a_donor_that_returns_too_late_frees_what_it_had() -> Result<()> {
    let (pool, _daemon) = served_volume(&[16; 3], "", "")?;
    pool.donors[1].signal(Signal::STOP)?;
    pool.wait_for_repair("db", &["b"])?;
    pool.donors[1].signal(Signal::CONT)?;
    wait_until("the donor has freed its slabs", || {
        Ok(pool.survey().is_ok_and(|it| it.up() == "abc" && it.held_bytes() == 32 * MIB))
    })
}

#[test]
fn when_all_copies_of_a_slab_are_gone_exactly_its_pages_fail() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[12; 3], "", "")?;
    pool.donors[1..].iter().try_for_each(|donor| donor.signal(Signal::STOP))?;
    let survivors = held_by(pool.donors[0].pid())?;
    pool.donors[1..].iter_mut().for_each(local::Daemon::kill);
    wait_until("I/O waits", || Ok(pool.status("db")?.state == State::Waiting))?;
    refuses(&pool, "forget a --yes", &["answers", "drain"]);
    refuses(&pool, "forget b", &["nothing has changed", "--yes"]);
    let lost_bytes = 16 * MIB - (survivors.len() * PAGE) as u64;
    let listed = pool.run("forget b --yes")? + &pool.run("forget c --yes")?;
    assert!(
        lost_bytes > 0 && listed.contains(&format!("db loses {} MiB", lost_bytes / MIB)),
        "{listed}"
    );

    let mut export = pool.connect("db")?;
    for page in PAGES {
        let outcome = export.verify(page..page + 1, 1).map_err(|error| error.to_string());
        let is_kept = survivors.iter().any(|(_, it)| it.page == page);
        assert_eq!(
            outcome,
            if is_kept { Ok(()) } else { Err("the export answered with error 5".into()) }
        );
    }
    let status = pool.status("db")?;
    assert_eq!((status.state, status.lost_bytes), (State::Failed, lost_bytes));
    assert!(status.reason.unwrap().contains(&format!("{} MiB is lost", lost_bytes / MIB)));
    assert_eq!(pool.survey()?.donors.len(), 1);
    Ok(())
}

#[test]
fn forgetting_a_dead_donor_frees_a_detached_volume_from_it() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[16; 2], "", "")?;
    pool.run("detach db")?;
    pool.donors[1].kill();
    // This donor comes too late to be a witness.
    pool.add_donor("c", "--lend 16M --listen 127.0.0.1:0")?;
    refuses(&pool, "attach db --nbd db.nbd", &["needs donors", "forget"]);
    assert!(pool.run("forget b --yes")?.contains("db loses nothing"));
    let _daemon = pool.attach("db", "")?;
    pool.wait_for_repair("db", &["b"])?;
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn a_detach_that_needs_a_dead_donor_goes_on_once_that_is_forgotten() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[8; 2], "--copies 1", "")?;
    pool.donors[1].kill();
    refuses(&pool, "detach db --force", &["needs donors", "forget"]);
    pool.run("forget b --yes")?;
    let _daemon = pool.attach("db", "")?;
    let mut export = pool.connect("db")?;
    assert_eq!(PAGES.filter(|&page| export.verify(page..page + 1, 1).is_ok()).count(), 2048);
    Ok(())
}

#[test]
fn a_forgotten_donor_that_comes_back_gets_nothing() -> Result<()> {
    let pool = crate::pool(&[16, 64])?;
    pool.donors[1].signal(Signal::STOP)?;
    pool.run("forget b --yes")?;
    pool.donors[1].signal(Signal::CONT)?;
    wait_until("the donor is back", || Ok(pool.survey()?.donors.len() == 2))?;
    pool.run("create db --size 16M --copies 1")?;
    assert_eq!(pool.survey()?.volumes[0].donors, ["a"]);
    Ok(())
}

#[test]
fn a_volume_whose_known_donors_all_die_learns_from_another_that_they_are_forgotten() -> Result<()> {
    let mut pool = crate::pool(&[16; 2])?;
    pool.run("create db --size 16M")?;
    pool.add_donor("c", "--lend 2M --listen 127.0.0.1:0")?;
    let access = access(&pool, &[0])?;
    wait_until("a has c's advert", || {
        let first = block_on(access.open(pool.donors[0].line.parse()?))?.donor;
        Ok(first.adverts.iter().any(|advert| advert.donor.name.as_str() == "c"))
    })?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(PAGES, 1)?;
    (0..2).try_for_each(|donor| pool.donors[donor].signal(Signal::KILL))?;
    pool.join = pool.donors[2].line.clone();
    pool.run("forget a --yes")?;
    pool.run("forget b --yes")?;
    wait_until("the volume has failed", || Ok(pool.status("db")?.state == State::Failed))
}

#[test]
fn io_fails_after_the_io_timeout_and_works_again_when_the_donors_do() -> Result<()> {
    let (pool, _daemon) = served_volume(&[16; 2], "", "--io-timeout 500ms")?;
    pool.donors.iter().try_for_each(|donor| donor.signal(Signal::STOP))?;
    let mut export = pool.connect("db")?;
    for outcome in [export.write(0..1, 2), export.verify(1..2, 1)] {
        assert!(outcome.is_err_and(|error| error.to_string().ends_with("error 5")));
    }
    pool.donors.iter().try_for_each(|donor| donor.signal(Signal::CONT))?;
    pool.wait_for_repair("db", &[])?;
    export.verify(1..PAGES.end, 1)?;
    export.verify(0..1, 1).or_else(|_| export.verify(0..1, 2))
}

#[test]
fn the_scrub_repairs_copies_that_nobody_reads() -> Result<()> {
    let (pool, _daemon) = served_volume(&[16; 2], "", "--scrub-period 1s")?;
    for (donor, victim) in pool.donors.iter().zip([7, 4000]) {
        let (address, _) =
            held_by(donor.pid())?.into_iter().find(|(_, stamp)| stamp.page == victim).unwrap();
        File::options()
            .write(true)
            .open(format!("/proc/{}/mem", donor.pid()))?
            .write_all_at(b"rot", address + 99)?;
    }
    wait_until("both corrupt pages are found", || Ok(pool.status("db")?.checksum_errors == 2))?;
    for donor in &pool.donors {
        wait_until("the page is repaired", || Ok(held_by(donor.pid())?.len() as u64 == PAGES.end))?;
    }
    Ok(())
}

#[test]
fn a_silent_donor_delays_only_its_own_slabs() -> Result<()> {
    let (pool, _daemon) = served_volume(&[8; 2], "--copies 1", "--queues 1")?;
    let [on_live_donor, on_frozen_donor] =
        [0, 1].map(|donor| held_by(pool.donors[donor].pid()).unwrap()[0].1.page);
    pool.donors[1].signal(Signal::STOP)?;
    thread::scope(|scope| {
        let delayed =
            scope.spawn(|| pool.connect("db")?.verify(on_frozen_donor..on_frozen_donor + 1, 1));
        wait_until("the volume is waiting", || Ok(pool.status("db")?.state == State::Waiting))?;
        pool.connect("db")?.verify(on_live_donor..on_live_donor + 1, 1)?;
        assert!(!delayed.is_finished());
        pool.donors[1].signal(Signal::CONT)?;
        delayed.join().unwrap()
    })
}

#[test]
fn a_dead_donor_is_called_at_a_bounded_rate() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[16; 2], "", "--queues 2")?;
    pool.donors[1].kill();
    let listener = std::net::TcpListener::bind(&pool.donors[1].line)?;
    listener.set_nonblocking(true)?;
    let (start, mut calls) = (std::time::Instant::now(), 0);
    while start.elapsed() < Duration::from_secs(5) {
        calls += std::iter::from_fn(|| listener.accept().ok()).count();
        thread::sleep(Duration::from_millis(1));
    }
    // The three queues, the controller, its survey and the other donor each connect about once a
    // second.
    assert!((1..100).contains(&calls), "{calls} calls");
    Ok(())
}

#[test]
fn surveys_get_rare_while_there_is_no_room_and_new_room_is_still_found() -> Result<()> {
    let mut pool = crate::pool(&[&[16; 2][..], &[0; 18]].concat())?;
    pool.run("create db --size 16M")?;
    // Each survey connects to every address in --join, so this listener counts the surveys.
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    let join = format!("--join {},{}", pool.join, listener.local_addr()?);
    let surveys = Arc::new(AtomicU32::new(0));
    let counter = surveys.clone();
    thread::spawn(move || listener.incoming().for_each(|_| _ = counter.fetch_add(1, Relaxed)));
    let _daemon = pool.attach("db", &join)?;
    pool.donors[1].kill();
    let is_explained = |reason: String| reason.contains("for repair");
    wait_until("the volume lacks room", || {
        Ok(pool.status("db")?.reason.is_some_and(is_explained))
    })?;

    let before = surveys.load(Relaxed);
    thread::sleep(Duration::from_secs(10));
    let count = surveys.load(Relaxed) - before;
    assert!(before > 1 && count <= 4, "{count} surveys in 10 s, after {before}");
    pool.run("lend t 16M")?;
    pool.wait_for_repair("db", &["b"])
}
