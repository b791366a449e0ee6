//! The death of a worker, or of its parent too, loses nothing that was acknowledged.

use anyhow::{Result, ensure};
use swapmeet_lab::local::{Daemon, LocalPool};
use swapmeet_lab::{Signal, State, wait_until};

use crate::{PAGES, in_mid_write, refuses, served_volume};

#[test]
fn a_worker_that_is_killed_in_mid_write_is_replaced() -> Result<()> {
    let (pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    for version in 2..7 {
        let (mut export, worker) = (pool.connect("db")?, pool.status("db")?.worker_pid);
        export.write(PAGES, version)?;
        in_mid_write(export, || daemon.kill_worker())?;
        wait_until("a new worker answers", || Ok(pool.status("db")?.worker_pid != worker))?;
        pool.connect("db")?.verify(1024..PAGES.end, version)?;
        assert!(first_pages(&pool)? == first_pages(&pool)?);
    }
    let unacknowledged = first_pages(&pool)?;
    pool.wait_for_repair("db", &[])?;
    pool.donors[0].signal(Signal::KILL)?;
    assert!(first_pages(&pool)? == unacknowledged && pool.status("db")?.checksum_errors == 0);
    daemon.signal(Signal::TERM)?;
    assert!(daemon.wait()?.success() && !pool.path("run/db.state").exists());
    Ok(())
}

#[test]
fn the_same_command_recovers_from_the_death_of_both_and_goes_on_with_a_repair() -> Result<()> {
    let (mut pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    pool.donors[1].kill();
    pool.connect("db")?.write(0..2048, 2)?;
    daemon.kill();
    refuses(&pool, "status db", &["has died", "again", "--force"]);
    refuses(&pool, "detach db", &["has died"]);

    pool.add_donor("c", "--lend 16M --listen 127.0.0.1:0")?;
    let _daemon = pool.attach("db", "")?;
    pool.wait_for_repair("db", &["b"])?;
    pool.donors[0].kill();
    pool.connect("db")?.verify(0..2048, 2)?;
    pool.connect("db")?.verify(2048..PAGES.end, 1)
}

#[test]
fn a_forced_detach_after_both_have_died_leaves_the_volume_intact_for_another_host() -> Result<()> {
    let (mut pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    daemon.kill();
    pool.run("detach db --force")?;
    pool.run_dir = "elsewhere";
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn a_parent_keeps_trying_while_something_stops_its_workers() -> Result<()> {
    let (pool, daemon) = served_volume(&[16; 2], "", "")?;
    std::fs::remove_file(pool.path("db.nbd"))?;
    std::fs::write(pool.path("db.nbd"), "in the way")?;
    daemon.kill_worker()?;
    wait_until("two workers have failed", || Ok(daemon.log()?.matches("error: ").count() >= 2))?;
    std::fs::remove_file(pool.path("db.nbd"))?;
    wait_until("a worker serves", || Ok(pool.connect("db").is_ok()))?;
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn a_dead_daemons_state_is_not_taken_for_a_new_volume_of_its_name() -> Result<()> {
    let (pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    daemon.kill();
    pool.run("delete db --force")?;
    pool.run("create db --size 16M")?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 0)
}

#[test]
fn a_worker_outlives_its_parent() -> Result<()> {
    let (pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    daemon.signal(Signal::KILL)?;
    daemon.wait()?;
    pool.connect("db")?.verify(PAGES, 1)?;
    assert_eq!(pool.status("db")?.state, State::Healthy);
    pool.run("detach db").map(drop)
}

#[test]
fn a_cache_outlasts_the_removal_of_its_state_file_and_its_socket() -> Result<()> {
    let pool = crate::pool(&[16])?;
    pool.make_origin("slow", 16 << 20)?;
    let mut daemon = pool.cache("slow", "")?;
    pool.connect("slow")?.write(0..8, 1)?;
    std::fs::remove_file(pool.path("slow.nbd"))?;
    wait_until("the cache's socket is back", || Ok(pool.connect("slow").is_ok()))?;

    daemon.signal_worker(Signal::STOP)?;
    std::fs::remove_file(pool.path("run/slow.state"))?;
    daemon.kill_worker()?;
    wait_until("another worker serves", || {
        Ok(pool.connect("slow").is_ok() || !daemon.is_running())
    })?;
    pool.connect("slow")?.verify(0..8, 1)?;
    pool.run("detach slow")?;
    assert!(daemon.wait()?.success());
    Ok(())
}

#[test]
fn a_worker_is_replaced_after_the_run_directory_has_been_removed() -> Result<()> {
    let (pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    daemon.signal_worker(Signal::STOP)?;
    std::fs::remove_dir_all(pool.path("run"))?;
    replace_worker(&mut daemon)?;
    pool.connect("db")?.verify(PAGES, 1)?;

    // A running worker recreates its files, and the new state file records later writes too.
    std::fs::rename(pool.path("run"), pool.path("removed"))?;
    wait_until("the volume is listed", || Ok(pool.run("status")?.contains("healthy")))?;
    refuses(&pool, "attach db --nbd other.nbd", &["already served"]);
    pool.connect("db")?.write(PAGES, 2)?;
    replace_worker(&mut daemon)?;
    pool.connect("db")?.verify(PAGES, 2)?;

    // The restored state file serves a new parent as well.
    daemon.kill();
    let daemon = pool.attach("db", "")?;
    daemon.wait_for_log("taking db over")?;
    pool.connect("db")?.verify(PAGES, 2)?;
    assert_eq!(pool.status("db")?.checksum_errors, 0);
    Ok(())
}

#[test]
fn a_worker_is_replaced_though_the_run_directory_cannot_be_made_again() -> Result<()> {
    let (pool, mut volume) = served_volume(&[32; 2], "", "")?;
    pool.make_origin("slow", 16 << 20)?;
    let mut cache = pool.cache("slow", "")?;
    pool.connect("slow")?.write(0..64, 1)?;
    volume.signal_worker(Signal::STOP)?;
    cache.signal_worker(Signal::STOP)?;
    std::fs::remove_dir_all(pool.path("run"))?;
    std::fs::write(pool.path("run"), "in the way")?;
    for _ in 0..2 {
        replace_worker(&mut volume)?;
        replace_worker(&mut cache)?;
    }
    pool.connect("db")?.verify(PAGES, 1)?;
    pool.connect("slow")?.verify(0..64, 1)?;

    std::fs::remove_file(pool.path("run"))?;
    wait_until("both volumes are listed", || {
        Ok(pool.run("status")?.matches("nbd+unix").count() == 2)
    })?;
    for (name, mut daemon) in [("db", volume), ("slow", cache)] {
        pool.run(&format!("detach {name}"))?;
        assert!(daemon.wait()?.success());
    }
    assert!(pool.run("status")?.starts_with("No volumes"));
    Ok(())
}

#[test]
fn a_parent_does_not_restore_a_volume_that_was_detached_without_it() -> Result<()> {
    let (pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    daemon.signal(Signal::STOP)?;
    daemon.kill_worker()?;
    pool.run("detach db --force")?;
    daemon.signal(Signal::CONT)?;
    assert!(daemon.wait()?.success() && !daemon.log()?.contains("restored"));
    Ok(())
}

/// Kills the worker, and waits until another serves.
fn replace_worker(daemon: &mut Daemon) -> Result<()> {
    let starts = |daemon: &Daemon| anyhow::Ok(daemon.log()?.matches("serving ").count());
    wait_until("the first start is logged", || Ok(starts(daemon)? > 0))?;
    let before = starts(daemon)?;
    daemon.kill_worker()?;
    wait_until("another worker serves", || {
        ensure!(daemon.is_running(), "the parent has ended with {}", daemon.wait()?);
        Ok(starts(daemon)? > before)
    })
}

fn first_pages(pool: &LocalPool) -> Result<Vec<u8>> {
    let mut bytes = vec![0; 4 << 20];
    pool.connect("db")?.read_at(0, &mut bytes)?;
    Ok(bytes)
}
