//! Draining or stopping a donor, or lowering its limit, moves its slabs and loses no page.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::thread;

use anyhow::Result;
use swapmeet_lab::{MIB, Signal, State, wait_until};

use crate::{PAGES, refuses, served_volume};

const SPARE: &str = "--lend 16M --listen 127.0.0.1:0";

#[test]
fn both_of_a_volumes_donors_are_drained_at_once_under_load() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[16; 2], "", "")?;
    assert!(pool.run("drain a --check")?.contains("lose nothing"));
    refuses(&pool, "drain a b --check", &["would lose 16 MiB of db"]);
    pool.add_donor("c", SPARE)?;
    refuses(&pool, "drain a b", &["16 MiB short"]);
    refuses(&pool, "drain nobody", &["no donor \"nobody\""]);
    assert_eq!(pool.survey()?.up(), "abc", "a refused drain changes nothing");

    pool.add_donor("d", SPARE)?;
    pool.under_load("db", PAGES.end, |pool| pool.run("drain a b").map(drop))?;
    let donors = pool.survey()?.donors;
    assert!(
        donors[..2].iter().all(|it| (&*it.state, it.held_bytes) == ("draining", 0)),
        "{donors:?}"
    );
    assert_eq!(pool.status("db")?.state, State::Healthy);
    pool.run("lend a 20M")?;
    assert_eq!(
        (pool.survey()?.up(), pool.survey()?.donors[0].lend_bytes),
        ("acd".into(), 20 * MIB)
    );
    refuses(&pool, "lend a 1000T", &["has only"]);
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn a_volume_that_nobody_has_attached_is_drained_too() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[16], "--copies 1", "")?;
    pool.run("detach db")?;
    pool.add_donor("b", SPARE)?;
    pool.run("drain a")?;
    pool.donors[0].kill();
    pool.join = pool.donors[1].line.clone();
    assert_eq!(pool.survey()?.volumes[0].host, None);
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn a_detached_volume_that_cannot_be_moved_does_not_hold_up_the_next() -> Result<()> {
    let mut pool = crate::pool(&[64, 16])?;
    pool.run("create stuck --size 16M")?;
    pool.donors[1].kill();
    let free = ["w", "x", "y"];
    for name in free {
        pool.run(&format!("create {name} --size 16M --copies 1"))?;
    }
    for name in ["c", "d"] {
        pool.add_donor(name, "--lend 64M --listen 127.0.0.1:0")?;
    }
    refuses(&pool, "drain a", &["cannot move stuck"]);
    let volumes = pool.survey()?.volumes;
    assert_eq!(volumes.iter().filter(|it| !it.donors.contains(&"a".into())).count(), free.len());
    Ok(())
}

#[test]
fn a_drain_that_a_dead_borrower_holds_up_ends_with_its_timeout() -> Result<()> {
    let (mut pool, mut daemon) = served_volume(&[16], "--copies 1", "")?;
    daemon.kill();
    pool.add_donor("b", SPARE)?;
    refuses(&pool, "drain a --timeout 1s", &["time is up", "16 MiB of db"]);
    Ok(())
}

#[test]
fn a_donor_that_goes_silent_is_not_taken_for_drained() -> Result<()> {
    let (mut pool, mut daemon) = served_volume(&[16], "--copies 1", "")?;
    daemon.kill();
    pool.add_donor("b", SPARE)?;
    pool.join = pool.donors[1].line.clone();
    thread::scope(|scope| {
        scope.spawn(|| refuses(&pool, "drain a --timeout 3s", &["donor a does not answer"]));
        wait_until("the donor is draining", || Ok(pool.survey()?.donors[0].state == "draining"))?;
        pool.donors[0].signal(Signal::STOP)
    })?;
    assert!(!pool.swapmeet("drain a --check").output()?.status.success());
    Ok(())
}

#[test]
fn a_volume_whose_drain_is_killed_can_be_attached() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[16], "--copies 1", "")?;
    pool.run("detach db")?;
    pool.add_donor("b", SPARE)?;
    let mut drain = pool.swapmeet("drain a").stderr(Stdio::piped()).spawn()?;
    let mut log = BufReader::new(drain.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.is_ok_and(|line| line.contains("taking on donor b"))));
    drain.kill()?;
    drain.wait()?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn a_lower_limit_moves_the_excess_once_there_is_room_for_it() -> Result<()> {
    let (mut pool, daemon) = served_volume(&[16], "--copies 1", "")?;
    pool.run("lend a 10M")?;
    daemon.wait_for_log("no other has room")?;
    pool.add_donor("b", SPARE)?;
    let held = || {
        Ok::<_, anyhow::Error>(Vec::from_iter(
            pool.survey()?.donors.iter().map(|it| it.held_bytes / MIB),
        ))
    };
    wait_until("the excess has moved", || Ok(held()? == [10, 6]))?;
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn several_donors_given_sigterm_at_once_lose_nothing() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[16; 3], "", "")?;
    ["d", "e"].into_iter().try_for_each(|name| pool.add_donor(name, SPARE))?;
    pool.under_load("db", PAGES.end, |pool| {
        pool.donors[..3].iter().try_for_each(|donor| donor.signal(Signal::TERM))?;
        pool.donors[..3]
            .iter_mut()
            .try_for_each(|donor| donor.wait().map(|it| assert!(it.success())))
    })?;
    assert_eq!(pool.status("db")?.state, State::Healthy);
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn of_two_donors_that_stop_with_nowhere_to_move_one_stays_until_there_is() -> Result<()> {
    for is_attached in [true, false] {
        let (mut pool, _daemon) = served_volume(&[16; 2], "", "")?;
        if !is_attached {
            pool.run("detach db")?;
        }
        pool.donors.iter().try_for_each(|donor| donor.signal(Signal::TERM))?;
        wait_until("one donor has exited", || {
            Ok(pool.donors.iter_mut().any(|donor| !donor.is_running()))
        })?;
        pool.donors.retain_mut(|donor| donor.is_running());
        pool.donors[0].wait_for_log("could lose pages of db")?;

        pool.join = pool.donors[0].line.clone();
        pool.add_donor("c", SPARE)?;
        assert!(pool.donors[0].wait()?.success());
        pool.join = pool.donors[1].line.clone();
        let _daemon = if is_attached { None } else { Some(pool.attach("db", "")?) };
        pool.connect("db")?.verify(PAGES, 1)?;
    }
    Ok(())
}
