//! A volume reports `healthy` only when it is, and no health check passes while it cannot reach
//! what it checks.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use swapmeet_lab::local::{Daemon, LocalPool};
use swapmeet_lab::{PATIENCE, Signal, State, wait_until};

use crate::{PAGES, refuses, served_volume};

const SPARE: &str = "--lend 16M --listen 127.0.0.1:0";

/// `db` is on `a` and `b`, and commands reach the pool through `c`, which has no room.
fn volume_beside_a_third_donor() -> Result<(LocalPool, Daemon)> {
    let (mut pool, daemon) = served_volume(&[16; 2], "", "")?;
    pool.add_donor("c", "--lend 0 --listen 127.0.0.1:0")?;
    pool.join = pool.donors[2].line.clone();
    wait_until("the pool's check passes", || Ok(pool.run("pool --check").is_ok()))?;
    pool.run("doctor")?;
    Ok((pool, daemon))
}

#[test]
fn a_donor_can_be_lost_the_moment_that_the_volume_is_healthy_again() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[16; 2], "", "")?;
    let mut export = pool.connect("db")?;
    pool.donors[0].signal(Signal::STOP)?;
    thread::sleep(Duration::from_secs(4));
    wait_until("the volume is degraded", || Ok(pool.status("db")?.state == State::Degraded))?;
    pool.donors[0].signal(Signal::CONT)?;
    // No pause, because a false `healthy` would last only a moment.
    let deadline = Instant::now() + PATIENCE;
    while pool.status("db")?.state != State::Healthy {
        assert!(Instant::now() < deadline, "the volume is not healthy again");
    }
    pool.restart_donor(1, "b", "--lend 16M")?;
    export.verify(PAGES, 1)?;
    export.write(PAGES, 2)?;
    pool.wait_for_repair("db", &[])?;
    export.verify(PAGES, 2)
}

#[test]
fn checks_fail_on_every_host_while_all_of_a_volumes_donors_are_frozen() -> Result<()> {
    let (mut pool, _daemon) = volume_beside_a_third_donor()?;
    (0..2).try_for_each(|donor| pool.donors[donor].signal(Signal::STOP))?;
    wait_until("I/O waits", || Ok(pool.status("db")?.state == State::Waiting))?;
    refuses(&pool, "pool --check", &["db is waiting on this host"]);
    refuses(&pool, "doctor", &["a volume"]);
    pool.run_dir = "elsewhere";
    refuses(&pool, "pool --check", &["do not answer", "a at ", "b at ", "swapmeet forget"]);

    (0..2).try_for_each(|donor| pool.donors[donor].signal(Signal::CONT))?;
    wait_until("the pool's check passes", || Ok(pool.run("pool --check").is_ok()))
}

#[test]
fn checks_fail_when_all_of_a_volumes_donors_have_restarted() -> Result<()> {
    let (mut pool, _daemon) = volume_beside_a_third_donor()?;
    pool.donors[..2].iter_mut().for_each(Daemon::kill);
    pool.restart_donor(0, "a", "--lend 16M")?;
    pool.restart_donor(1, "b", "--lend 16M")?;
    wait_until("the volume has failed", || Ok(pool.status("db")?.state == State::Failed))?;
    wait_until("the donors are back", || Ok(pool.survey()?.up() == "abc"))?;
    refuses(&pool, "pool --check", &["db is failed on this host", "16 MiB is lost"]);
    refuses(&pool, "doctor", &["a volume"]);
    Ok(())
}

#[test]
fn a_volume_whose_borrower_is_dead_is_not_healthy_and_a_drains_check_says_so() -> Result<()> {
    let (mut pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    pool.add_donor("c", SPARE)?;
    daemon.kill();
    pool.run_dir = "elsewhere";
    refuses(&pool, "drain a --check", &["would stay", "db is attached on", "not heard from"]);
    refuses(&pool, "pool --check", &["db is degraded", "not heard from"]);
    assert!(pool.run("pool")?.contains("(silent)"));
    assert!(pool.run("pool --json")?.contains(r#""served": false"#));

    pool.donors[0].signal(Signal::TERM)?;
    pool.donors[0].wait_for_log("not heard from")?;
    let _daemon = pool.attach("db", "")?;
    assert!(pool.donors[0].wait()?.success());
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn a_frozen_borrower_counts_as_silent_until_it_thaws() -> Result<()> {
    let (mut pool, daemon) = served_volume(&[16; 2], "", "")?;
    pool.run_dir = "elsewhere";
    daemon.signal_worker(Signal::STOP)?;
    wait_until("the pool shows the volume as degraded", || {
        Ok(pool.survey()?.volumes[0].state == State::Degraded)
    })?;
    refuses(&pool, "drain a --check", &["not heard from"]);
    daemon.signal_worker(Signal::CONT)?;
    wait_until("a donor could stop", || Ok(pool.run("drain a --check").is_ok()))
}

#[test]
fn a_drains_check_fails_for_a_detached_volume_that_cannot_be_attached() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[16; 3], "--copies 3", "")?;
    pool.run("detach db")?;
    pool.donors[2].kill();
    refuses(&pool, "drain a --check", &["would stay", "swapmeet forget c"]);
    pool.run("forget c --yes")?;
    pool.run("drain a --check")?;
    pool.donors[0].signal(Signal::TERM)?;
    assert!(pool.donors[0].wait()?.success());
    Ok(())
}

#[test]
fn the_log_says_that_a_donor_wants_its_memory_back_only_if_one_does() -> Result<()> {
    // A false message could come only between a volume's regaining its copies and its next plan.
    // That moment is short, so many volumes are used.
    let pool = crate::pool(&[384; 2])?;
    let attach = |number| pool.attach(&format!("db{number}"), "--size 16M --queues 1");
    let daemons = (0..24).map(attach).collect::<Result<Vec<_>>>()?;
    let count_logs =
        |words: &str| daemons.iter().filter(|it| it.log().unwrap().contains(words)).count();
    pool.donors[1].signal(Signal::STOP)?;
    wait_until("every volume lacks room", || Ok(count_logs("for repair") == daemons.len()))?;
    pool.donors[1].signal(Signal::CONT)?;
    wait_until("every volume is healthy", || {
        Ok(count_logs("the volume is healthy") == daemons.len())
    })?;
    assert_eq!(count_logs("memory back"), 0);

    pool.run("lend b 380M")?;
    wait_until(
        "a volume is asked to move",
        || Ok(count_logs("donor b wants its memory back") > 0),
    )?;
    Ok(())
}
