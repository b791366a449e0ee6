//! A named volume passes from a dead or living writer to the next, with the newest version of every
//! page.

use std::process::{Child, Stdio};
use std::thread;

use anyhow::Result;
use swapmeet_lab::local::{Daemon, LocalPool, Nbd};
use swapmeet_lab::{MIB, PAGE, Signal, State, wait_until};

use crate::{PAGES, in_mid_write, pool, refuses, served_volume};

const TRIM: u16 = 4;
const WRITE_ZEROES: u16 = 6;

#[test]
fn after_a_crash_in_mid_write_the_copies_agree_and_have_checksums_again() -> Result<()> {
    let (mut pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    // The checksums that this detach saves must not be trusted after the writes that follow.
    pool.run("detach db")?;
    daemon.wait()?;
    daemon = pool.attach("db", "")?;
    let mut export = pool.connect("db")?;
    export.write(1024..2048, 2)?;
    for (command, page) in [(TRIM, 2048), (WRITE_ZEROES, 2560)] {
        export.exchange(&Nbd::header(command, page * PAGE as u64, 2 << 20))?;
    }
    in_mid_write(export, || daemon.kill());

    let _daemon = elsewhere(&mut pool, "")?;
    assert_eq!(pool.wait_for_resync("db")?.written_bytes, 12 * MIB);
    let mut unacknowledged = [vec![0; 4 << 20], vec![0; 4 << 20]];
    for bytes in &mut unacknowledged {
        let mut export = pool.connect("db")?;
        export.read_at(0, bytes)?;
        export.verify(1024..2048, 2)?;
        export.verify(2048..3072, 0)?;
        export.verify(3072..PAGES.end, 1)?;
        pool.donors[0].kill();
    }
    assert!(unacknowledged[0] == unacknowledged[1] && pool.status("db")?.checksum_errors == 0);
    Ok(())
}

#[test]
fn after_a_crash_a_volume_is_served_before_its_copies_are_compared() -> Result<()> {
    const LAST_PAGES: std::ops::Range<u64> = 523_264..524_288;
    let mut pool = pool(&[2048; 2])?;
    pool.run("create db --size 2G")?;
    let mut daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(LAST_PAGES, 1)?;
    daemon.kill();

    let mut daemon = elsewhere(&mut pool, "--force")?;
    // The comparison cannot end while the donors are frozen.
    pool.donors.iter().try_for_each(|donor| donor.signal(Signal::STOP))?;
    assert!(pool.status("db")?.resync_bytes > 0 && pool.run("status")?.contains("comparing"));
    pool.donors.iter().try_for_each(|donor| donor.signal(Signal::CONT))?;
    pool.connect("db")?.verify(LAST_PAGES, 1)?;
    // The next writer goes on from where a detach has left the comparison.
    pool.run("detach db")?;
    daemon.wait()?;
    let _daemon = pool.attach("db", "")?;
    assert_eq!(pool.wait_for_resync("db")?.written_bytes, 4 * MIB);
    pool.connect("db")?.verify(LAST_PAGES, 1)
}

#[test]
fn a_volume_that_is_made_anew_says_so_until_its_next_attach() -> Result<()> {
    let (mut pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    pool.run("detach db")?;
    daemon.wait()?;
    for (donor, name) in ["a", "b"].into_iter().enumerate() {
        pool.restart_donor(donor, name, "--lend 16M")?;
    }
    pool.wait_for_donors()?;
    refuses(&pool, "attach db --nbd db.nbd", &["no volume called db"]);
    let mut daemon = pool.attach("db", "--size 16M")?;
    daemon.wait_for_log("db is NEW and empty")?;
    assert!(daemon.log()?.contains("made anew") && pool.run("status")?.contains("db is NEW"));
    daemon.kill_worker()?;
    wait_until("a new worker serves", || Ok(pool.status("db").is_ok()))?;
    assert!(pool.status("db")?.is_new);

    pool.run("detach db")?;
    daemon.wait()?;
    let daemon = pool.attach("db", "--size 16M")?;
    assert!(!pool.status("db")?.is_new && !daemon.log()?.contains("NEW"));
    Ok(())
}

#[test]
fn a_stale_copy_is_served_only_to_one_who_accepts_the_loss() -> Result<()> {
    let (mut pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    pool.donors[1].signal(Signal::STOP)?;
    pool.connect("db")?.write(2048..PAGES.end, 2)?;
    daemon.kill();
    pool.donors[0].signal(Signal::STOP)?;
    pool.donors[1].signal(Signal::CONT)?;
    (pool.join, pool.run_dir) = (pool.donors[1].line.clone(), "elsewhere");
    let needed = format!("a at {}", pool.donors[0].line);
    for flag in ["", "--force"] {
        refuses(&pool, &format!("attach db --nbd db.nbd {flag}"), &[&needed, "--accept-loss"]);
    }

    // A donor that has restarted cannot say whether it had a newer record, so the attach is still
    // refused.
    pool.donors[0].kill();
    pool.add_donor("a", &format!("--lend 16M --listen {}", pool.donors[0].line))?;
    refuses(&pool, "attach db --nbd db.nbd --force", &[&needed]);
    let daemon = pool.attach("db", "--accept-loss")?;
    daemon.wait_for_log(&format!("wrote only to {needed} is lost"))?;
    pool.connect("db")?.verify(0..2048, 1)
}

#[test]
fn a_new_volume_that_lacks_slabs_is_not_served() -> Result<()> {
    let mut pool = pool(&[8; 2])?;
    pool.run("create db --size 16M --copies 1")?;
    pool.donors[0].kill();
    pool.add_donor("a", &format!("--lend 8M --listen {}", pool.donors[0].line))?;
    pool.join = pool.donors[1].line.clone();
    refuses(&pool, "attach db --nbd db.nbd", &["never written", "create it again"]);
    pool.run("delete db").map(drop)
}

#[test]
fn a_donor_that_died_under_an_idle_volume_is_not_needed_after_a_crash() -> Result<()> {
    let (mut pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    pool.donors[1].kill();
    thread::sleep(std::time::Duration::from_secs(3));
    daemon.kill();
    let _daemon = elsewhere(&mut pool, "--force")?;
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn a_borrower_that_is_frozen_taken_over_and_woken_changes_no_byte() -> Result<()> {
    let (mut pool, old) = served_volume(&[16; 2], "", "")?;
    let mut late = pool.connect("db")?;
    old.signal_worker(Signal::STOP)?;
    thread::scope(|scope| {
        let late_write = scope.spawn(move || late.write(PAGES, 2));
        pool.run_dir = "elsewhere";
        refuses(&pool, "attach db --nbd new.nbd", &["attached on", "--force"]);
        let _new = Daemon::start(pool.swapmeet("attach db --nbd new.nbd --force"))?;
        pool.connect("new")?.write(0..2048, 3)?;
        old.signal_worker(Signal::CONT)?;
        assert!(
            late_write.join().unwrap().is_err() && pool.connect("db")?.verify(0..1, 1).is_err()
        );

        pool.run_dir = "run";
        let status = pool.status("db")?;
        assert!(status.state == State::Failed && status.reason.unwrap().contains("taken over by"));
        pool.run("detach db")?;
        pool.run_dir = "elsewhere";
        for _ in 0..2 {
            pool.connect("new")?.verify(0..2048, 3)?;
            pool.connect("new")?.verify(2048..PAGES.end, 1)?;
            pool.donors[0].kill();
        }
        assert_eq!(pool.status("db")?.checksum_errors, 0);
        Ok(())
    })
}

#[test]
fn a_dead_daemons_state_is_not_used_once_another_host_has_had_the_volume() -> Result<()> {
    let (mut pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    daemon.kill();
    let mut daemon = elsewhere(&mut pool, "--force")?;
    pool.connect("db")?.write(PAGES, 2)?;
    pool.run("detach db")?;
    daemon.wait()?;
    pool.run_dir = "run";
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 2)
}

#[test]
fn a_recovered_daemon_serves_no_copy_until_an_acting_donor_confirms_that_it_is_the_writer()
-> Result<()> {
    let (mut pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    pool.donors[1].signal(Signal::STOP)?;
    pool.connect("db")?.write(0..1, 1)?;
    daemon.kill();
    let new = Daemon::start(pool.swapmeet("attach db --nbd new.nbd --run-dir new --force"))?;
    pool.connect("new")?.write(PAGES, 2)?;
    new.signal_worker(Signal::STOP)?;
    pool.donors[0].signal(Signal::STOP)?;
    pool.donors[1].signal(Signal::CONT)?;
    pool.join = pool.donors[1].line.clone();
    // The old daemon's attach is refused outright if `b` has heard of the new claim. Otherwise its
    // reads must fail.
    match pool.attach("db", "--io-timeout 2s") {
        Ok(_old) => assert!(pool.connect("db")?.verify(4000..4001, 1).is_err()),
        Err(error) => assert!(error.to_string().contains("error: db "), "{error}"),
    }
    Ok(())
}

#[test]
fn a_deleted_volume_does_not_come_back_with_a_donor_that_was_away() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[16; 2], "", "")?;
    pool.run("detach db")?;
    pool.donors[1].signal(Signal::STOP)?;
    pool.run("delete db")?;
    pool.donors[1].signal(Signal::CONT)?;
    pool.join = pool.donors[1].line.clone();
    wait_until("both donors answer", || Ok(pool.survey()?.up() == "ab"))?;
    let survey = pool.survey()?;
    assert_eq!((survey.volumes.len(), survey.held_bytes()), (0, 0));
    pool.run("create db --size 16M")?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 0)
}

#[test]
fn a_volume_is_made_if_missing_only_where_it_surely_is() -> Result<()> {
    let pool = pool(&[32, 64])?;
    let create = "create db --size 16M --copies 1 --if-missing";
    let rivals = [(); 4].map(|()| pool.swapmeet(create).stderr(Stdio::null()).spawn());
    for rival in rivals {
        assert!(rival.and_then(Child::wait_with_output)?.status.success());
    }
    assert_eq!(pool.survey()?.held_bytes(), 16 * MIB);
    pool.donors[1].signal(Signal::STOP)?;
    refuses(&pool, create, &["may exist", "b at"]);
    pool.donors[1].signal(Signal::CONT)?;
    pool.run(create)?;
    assert_eq!(pool.survey()?.held_bytes(), 16 * MIB);
    Ok(())
}

/// Attaches `db` with another run directory, as a host would that has no state file for it.
fn elsewhere(pool: &mut LocalPool, options: &str) -> Result<Daemon> {
    pool.run_dir = "elsewhere";
    pool.attach("db", options)
}
