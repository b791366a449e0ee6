//! The pool looks after a volume that nobody serves, and gives it up to whoever wants to.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use swapmeet_lab::local::LocalPool;
use swapmeet_lab::{MIB, PoolVolume, Signal, State, wait_until};
use swapmeet_protocol::limits::TENDING_GRACE;
use swapmeet_protocol::{Member, Request};
use swapmeet_tests::{programs, released_programs};

use crate::upgrades::session_with;
use crate::{PAGES, block_on, corrupt, detached_volume, pool, refuses, served_volume};

const DONOR: &str = "--lend 16M --listen 127.0.0.1:0";

/// Waits until `db` is detached and has all its copies, with no part on the donors called
/// `without`. Returns what the pool then says of it.
fn wait_until_whole(pool: &LocalPool, without: &[&str]) -> Result<PoolVolume> {
    let mut whole = None;
    wait_until(&format!("db is whole without {without:?}"), || {
        whole = pool.survey()?.volumes.pop().filter(|it| {
            let uses = |name: &String| without.contains(&name.as_str());
            (it.state, &it.host, &it.tender) == (State::Healthy, &None, &None)
                && !it.donors.iter().chain(&it.witnesses).any(uses)
        });
        Ok(whole.is_some())
    })?;
    whole.context("there is no survey")
}

/// The place in `LocalPool::donors` of the donor that [`pool`] has given `name`.
fn place(name: &str) -> usize {
    usize::from(name.as_bytes()[0] - b'a')
}

/// Lets commands find the pool, whichever donors die.
fn join_all(pool: &mut LocalPool) {
    pool.join = Vec::from_iter(pool.donors.iter().map(|it| it.line.as_str())).join(",");
}

/// Attaches `db` with no flag, checks every page, and returns the daemon's log.
fn verify(pool: &LocalPool) -> Result<String> {
    let daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 1)?;
    assert_eq!(pool.wait_for_resync("db")?.checksum_errors, 0);
    daemon.log()
}

#[test]
fn a_detached_volume_of_either_release_outlives_the_restart_of_both_its_donors() -> Result<()> {
    for maker in [programs(), released_programs()] {
        let mut pool = pool(&[16; 2])?;
        pool.programs = maker.into();
        pool.run("create db --size 16M")?;
        let mut daemon = pool.attach("db", "")?;
        pool.connect("db")?.write(PAGES, 1)?;
        pool.run("detach db")?;
        daemon.wait()?;
        pool.programs = programs().into();
        ["c", "d", "e"].into_iter().try_for_each(|name| pool.add_donor(name, DONOR))?;
        join_all(&mut pool);
        for (donor, name) in ["a", "b"].into_iter().enumerate() {
            pool.restart_donor(donor, name, "--lend 16M")?;
            wait_until_whole(&pool, &[])?;
        }
        assert!(!verify(&pool)?.contains("agreement"), "the checksums have not moved along");
    }
    Ok(())
}

#[test]
fn a_detached_volume_outlives_donors_that_die_one_after_another() -> Result<()> {
    kill_in_turn(3, Duration::ZERO)
}

#[test]
#[ignore = "it is lengthy"]
fn a_detached_volume_outlives_20_donors_that_die_30_s_apart() -> Result<()> {
    kill_in_turn(20, Duration::from_secs(30))
}

/// Kills `deaths` donors of a detached volume, each for good, and has a new donor join for each.
/// Each death is `pause` after the last. With no pause, it comes as soon as the volume is whole.
fn kill_in_turn(deaths: usize, pause: Duration) -> Result<()> {
    let mut pool = detached_volume(&[16; 4])?;
    let mut volume = wait_until_whole(&pool, &[])?;
    for death in 0..deaths {
        let mut acting = [volume.donors, volume.witnesses].concat();
        let victim = acting.remove(death % 3);
        pool.donors[place(&victim)].kill();
        pool.join = pool.donors[place(&acting[0])].line.clone();
        let name = char::from(b'a' + u8::try_from(pool.donors.len())?).to_string();
        pool.add_donor(&name, DONOR)?;
        thread::sleep(pause);
        if !pause.is_zero() {
            assert_eq!(pool.survey()?.volumes[0].state, State::Healthy, "after death {death}");
        }
        volume = wait_until_whole(&pool, &[&victim])?;
    }
    assert!(!verify(&pool)?.contains("agreement"), "the checksums have not moved along");
    Ok(())
}

#[test]
fn after_the_borrower_and_later_a_donor_have_died_attach_needs_no_flag() -> Result<()> {
    let (mut pool, mut daemon) = served_volume(&[16; 4], "", "")?;
    join_all(&mut pool);
    daemon.kill();
    fs::remove_dir_all(pool.path("run"))?;
    let victim = wait_until_whole(&pool, &[])?.donors.remove(0);
    pool.donors[place(&victim)].kill();
    verify(&pool).map(drop)
}

#[test]
fn a_borrower_that_is_started_again_after_a_tender_has_moved_everything_goes_on() -> Result<()> {
    let (mut pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    daemon.kill();
    ["c", "d", "e"].into_iter().try_for_each(|name| pool.add_donor(name, DONOR))?;
    wait_until("all have joined", || Ok(pool.survey()?.up() == "abcde"))?;
    wait_until_whole(&pool, &[])?;
    pool.run("drain a b")?;
    wait_until_whole(&pool, &["a", "b"])?;

    let daemon = pool.attach("db", "")?;
    let mut export = pool.connect("db")?;
    export.verify(PAGES, 1)?;
    export.write(PAGES, 2)?;
    pool.wait_for_repair("db", &["a", "b"])?;
    let log = daemon.log()?;
    assert!(log.contains("took the volume back") && !log.contains("agreement"), "{log}");
    assert_eq!(pool.status("db")?.lost_bytes, 0);
    export.verify(PAGES, 2)
}

#[test]
fn a_tender_without_checksums_leaves_the_choice_of_a_copy_to_the_borrower() -> Result<()> {
    let (pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    daemon.kill();
    corrupt(&pool.donors[0], 10)?;
    corrupt(&pool.donors[1], 20)?;
    wait_until_whole(&pool, &[])?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn the_release_is_refused_a_stale_copy_whose_donor_a_quorum_has_gone_without() -> Result<()> {
    let mut pool = detached_volume(&[16, 16, 0])?;
    wait_until("c is a witness", || Ok(wait_until_whole(&pool, &[])?.witnesses == ["c"]))?;
    join_all(&mut pool);
    pool.donors[0].signal(Signal::STOP)?;
    let mut daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(PAGES, 2)?;
    daemon.kill();
    fs::remove_dir_all(pool.path("run"))?;
    let join = format!("--lend 16M --join {}", pool.join);
    pool.restart_donor(1, "b", &join)?;
    pool.restart_donor(2, "c", &join)?;
    pool.donors[0].signal(Signal::CONT)?;
    wait_until("a has heard of the restarts", || {
        block_on(async {
            let members: Vec<Member> =
                session_with(&pool, 0).await?.ask(Request::Meet(Vec::new())).await?;
            let mut restarted = Vec::new();
            for donor in [1, 2] {
                restarted.push(session_with(&pool, donor).await?.donor.identity);
            }
            Ok(restarted.iter().all(|it| members.iter().any(|member| member.identity == *it)))
        })
    })?;
    refuses(&pool, "attach db --nbd db.nbd", &["--accept-loss"]);
    pool.programs = released_programs().into();
    assert!(pool.attach("db", "").is_err());
    pool.donors[0].wait_for_log("may have been written elsewhere")?;
    Ok(())
}

#[test]
fn a_frozen_borrower_and_a_dead_one_that_could_not_resume_keep_their_volumes() -> Result<()> {
    let (mut pool, frozen) = served_volume(&[32; 3], "", "")?;
    pool.programs = released_programs().into();
    pool.run("create old --size 16M")?;
    let mut dead = pool.attach("old", "")?;
    pool.connect("old")?.write(PAGES, 1)?;
    dead.kill();
    frozen.signal_worker(Signal::STOP)?;
    thread::sleep(TENDING_GRACE + Duration::from_secs(10));
    assert!(pool.survey()?.volumes.iter().all(|it| it.host.is_some()));

    frozen.signal_worker(Signal::CONT)?;
    let _old = pool.attach("old", "")?;
    for name in ["db", "old"] {
        pool.connect(name)?.verify(PAGES, 1)?;
        pool.connect(name)?.write(PAGES, 2)?;
    }
    Ok(())
}

#[test]
fn a_donor_gets_its_memory_back_from_a_detached_volume() -> Result<()> {
    let mut pool = detached_volume(&[16; 2])?;
    pool.run("lend a 4M")?;
    pool.add_donor("c", DONOR)?;
    wait_until(
        "a holds only what it lends",
        || Ok(pool.survey()?.donors[0].held_bytes <= 4 * MIB),
    )?;
    wait_until_whole(&pool, &[])?;
    verify(&pool).map(drop)
}

#[test]
fn a_detached_volume_is_scrubbed() -> Result<()> {
    let mut pool = pool(&[])?;
    for name in ["a", "b"] {
        pool.add_donor(name, &format!("{DONOR} --scrub-period 2s"))?;
        join_all(&mut pool);
    }
    pool.run("create db --size 16M")?;
    let mut daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(PAGES, 1)?;
    corrupt(&pool.donors[0], 4000)?;
    pool.run("detach db")?;
    daemon.wait()?;
    wait_until("a scrub finds the page", || {
        let logs = pool.donors[0].log()? + &pool.donors[1].log()?;
        Ok(logs.contains("scrubbed db: 1 copies of pages failed"))
    })?;
    pool.restart_donor(1, "b", "--lend 0")?;
    verify(&pool).map(drop)
}

#[test]
fn attach_takes_a_volume_from_a_tender_at_work_and_finds_its_checksums() -> Result<()> {
    const ALL: std::ops::Range<u64> = 0..65_536;
    let mut pool = pool(&[256; 2])?;
    pool.run("create db --size 256M")?;
    let mut daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(ALL, 1)?;
    pool.run("detach db")?;
    daemon.wait()?;
    pool.add_donor("c", "--lend 256M --listen 127.0.0.1:0")?;
    // `set` is the tender here, since a test can freeze it.
    let mut tender = swapmeet_lab::local::Daemon::spawn(pool.swapmeet("set db --copies 3"))?;
    wait_until("it copies", || Ok(pool.survey()?.donors[2].held_bytes > 0))?;
    tender.signal(Signal::STOP)?;
    assert!(pool.survey()?.volumes[0].tender.is_some(), "the tender was done too soon");

    let daemon = pool.attach("db", "")?;
    assert!(!daemon.log()?.contains("agreement"), "the checksums were not found");
    pool.connect("db")?.write(0..1000, 2)?;
    tender.signal(Signal::CONT)?;
    assert!(tender.wait()?.success(), "{}", tender.log()?);
    pool.wait_for_repair("db", &[])?;
    pool.donors[..2].iter_mut().for_each(|donor| donor.kill());
    pool.connect("db")?.verify(0..1000, 2)?;
    pool.connect("db")?.verify(1000..ALL.end, 1)
}
