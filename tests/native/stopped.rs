//! A worker that does not answer is reported, and can be removed.

use anyhow::Result;
use serde_json::Value;
use swapmeet_lab::local::{Daemon, LocalPool};
use swapmeet_lab::{Signal, State};

use crate::{PAGES, pool, refuses, served_volume};

#[test]
fn a_stopped_worker_is_reported_and_removed() -> Result<()> {
    let (pool, daemon) = served_volume(&[16; 2], "", "")?;
    is_reported_and_removed(pool, daemon)
}

#[test]
fn a_stopped_worker_of_the_release_is_reported_and_removed() -> Result<()> {
    let pool = pool(&[16; 2])?;
    pool.run("create db --size 16M")?;
    let mut attach = pool.tool("");
    attach.arg(swapmeet_tests::released_programs().join("swapmeet"));
    attach
        .args("attach db --nbd db.nbd --config /dev/null --key-file key --run-dir run".split(' '));
    attach.args(["--join", &pool.join]);
    let daemon = Daemon::start(attach)?;
    pool.connect("db")?.write(PAGES, 1)?;
    is_reported_and_removed(pool, daemon)
}

fn is_reported_and_removed(mut pool: LocalPool, mut daemon: Daemon) -> Result<()> {
    daemon.signal_worker(Signal::STOP)?;
    let table = failing_output(&pool, "status")?;
    assert!(table.lines().any(|row| row.starts_with("db") && row.contains("stopped")), "{table}");
    let all: Value = serde_json::from_str(&failing_output(&pool, "status --json")?)?;
    let one: Value = serde_json::from_str(&failing_output(&pool, "status db --json")?)?;
    assert!(all[0] == one && one["name"] == "db" && one["state"] == "stopped", "{all}");
    assert_eq!(one["worker_pid"].as_u64(), daemon.worker()?.map(u64::from));

    // A detach that was refused must not happen later.
    refuses(&pool, "detach db", &["stopped", "kill -CONT", "--force"]);
    daemon.signal_worker(Signal::CONT)?;
    pool.connect("db")?.verify(PAGES, 1)?;
    assert_eq!(pool.status("db")?.state, State::Healthy);

    daemon.signal_worker(Signal::STOP)?;
    assert!(Daemon::spawn(pool.swapmeet("detach db --force"))?.wait()?.success());
    assert!(daemon.wait()?.success() && pool.run("status")?.starts_with("No volumes"));
    pool.run_dir = "elsewhere";
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn a_forced_detach_ends_though_parent_and_worker_are_both_stopped() -> Result<()> {
    let (pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    daemon.signal(Signal::STOP)?;
    daemon.signal_worker(Signal::STOP)?;
    assert!(Daemon::spawn(pool.swapmeet("detach db --force"))?.wait()?.success());
    daemon.signal(Signal::CONT)?;
    assert!(daemon.wait()?.success() && !pool.path("run/db.state").exists());
    Ok(())
}

#[test]
fn a_dead_daemon_is_in_the_table_and_scripts_see_what_they_always_have() -> Result<()> {
    let (pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    daemon.kill();
    assert!(pool.run("status")?.contains("dead"));
    assert_eq!(pool.run("status --json")?.trim(), "[]");
    Ok(())
}

/// The standard output of a command that must end with status 1.
fn failing_output(pool: &LocalPool, command: &str) -> Result<String> {
    let output = pool.swapmeet(command).output()?;
    assert_eq!(output.status.code(), Some(1), "{command}: {output:?}");
    Ok(String::from_utf8(output.stdout)?)
}
