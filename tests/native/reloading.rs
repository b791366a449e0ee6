//! `swapmeet reload` moves a daemon to the installed program, and its clients notice nothing.

use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result};
use swapmeet_lab::local::{Checked, Content, Daemon, LocalPool, Nbd};
use swapmeet_lab::{Signal, State, wait_until};
use swapmeet_tests::{programs, released_programs};

use crate::operating::scrape;
use crate::{PAGES, pool, refuses};

/// Starts a daemon with `start`, from the link `installed/swapmeet`.
fn from_a_link(
    pool: &mut LocalPool,
    start: impl FnOnce(&LocalPool) -> Result<Daemon>,
) -> Result<Daemon> {
    fs::create_dir_all(pool.path("installed"))?;
    install(pool, &programs().join("swapmeet"))?;
    pool.programs = pool.path("installed");
    let daemon = start(pool);
    pool.programs = programs().into();
    daemon
}

fn install(pool: &LocalPool, program: &Path) -> Result<()> {
    symlink(program, pool.path("installed/new"))?;
    Ok(fs::rename(pool.path("installed/new"), pool.path("installed/swapmeet"))?)
}

fn served_db() -> Result<(LocalPool, Daemon)> {
    let mut pool = pool(&[64; 2])?;
    pool.run("create db --size 16M")?;
    let daemon = from_a_link(&mut pool, |pool| pool.attach("db", "--metrics 127.0.0.1:0"))?;
    Ok((pool, daemon))
}

fn filled(pool: &LocalPool, name: &str) -> Result<Checked> {
    let mut client = Checked::connect(pool.path(format!("{name}.nbd")))?;
    client.write(PAGES, Content::Heap).map(|()| client)
}

fn program_of(pid: u32) -> Result<std::path::PathBuf> {
    Ok(fs::read_link(format!("/proc/{pid}/exe"))?)
}

#[test]
fn every_kind_of_volume_is_reloaded_under_load_with_its_parent_and_no_client_notices() -> Result<()>
{
    let (mut pool, db) = served_db()?;
    pool.make_origin("slow", 16 << 20)?;
    let tmp = from_a_link(&mut pool, |pool| pool.scratch("tmp", "--size 16M"))?;
    let slow = from_a_link(&mut pool, |pool| pool.cache("slow", ""))?;
    pool.script(&format!("cp {:?} copy", programs().join("swapmeet")))?;
    let builds = [pool.path("copy"), programs().join("swapmeet")].map(fs::canonicalize);
    let builds = builds.into_iter().collect::<Result<Vec<_>, _>>()?;
    for (name, mut daemon) in [("db", db), ("tmp", tmp), ("slow", slow)] {
        let descriptors =
            || Ok::<_, anyhow::Error>(fs::read_dir(format!("/proc/{}/fd", daemon.pid()))?.count());
        let (mut idle_client, mut counts) = (pool.connect(name)?, Vec::new());
        filled(&pool, name)?.under_load(|| {
            builds.iter().cycle().take(6).try_for_each(|build| {
                install(&pool, build)?;
                assert!(pool.run(&format!("reload {name}"))?.contains("has moved from"));
                let status = pool.status(name)?;
                assert_eq!(
                    (&program_of(status.worker_pid)?, status.state),
                    (build, State::Healthy)
                );
                assert_eq!(&program_of(daemon.pid())?, build);
                counts.push(descriptors()?);
                Ok(())
            })
        })?;
        assert!(counts[5] <= counts[0] + 2, "the parent leaks descriptors: {counts:?}");
        idle_client.write(PAGES, 7)?;
        assert_eq!(pool.status(name)?.queue_allocations, 0);
        assert!(name != "db" || scrape(&daemon)?.contains("swapmeet_up{volume=\"db\"} 1"));

        // The new parent still has its worker's log, replaces that worker, and passes signals on.
        daemon.kill_worker()?;
        wait_until("an eighth worker serves", || {
            Ok(daemon.log()?.matches("serving ").count() == 8)
        })?;
        pool.connect(name)?.verify(PAGES, 7)?;
        daemon.signal(Signal::TERM)?;
        assert!(daemon.wait()?.success() && !pool.path(format!("{name}.nbd")).exists());
    }
    Ok(())
}

#[test]
fn fio_keeps_its_deep_queues_of_large_requests_through_reloads() -> Result<()> {
    let (pool, daemon) = served_db()?;
    let fio = format!(
        "fio --name=it --ioengine=nbd --uri={} --rw=randwrite --bsrange=4k-512k --iodepth=16 \
         --size=8M --numjobs=2 --offset_increment=8M --verify=crc32c --verify_backlog=8 \
         --verify_state_save=0 --time_based --runtime=4 --output=fio.log",
        daemon.line
    );
    let (mut fio, mut reloads) = (Daemon::spawn(pool.tool(&fio))?, 0);
    while fio.is_running() {
        pool.run("reload")?;
        reloads += 1;
    }
    assert!(fio.wait()?.success() && reloads > 1, "{}", fio.log()?);
    Ok(())
}

#[test]
fn a_broken_program_changes_nothing() -> Result<()> {
    let (pool, daemon) = served_db()?;
    let (worker, program) = (pool.status("db")?.worker_pid, program_of(daemon.pid())?);
    pool.script(&format!("head -c 500000 {program:?} >cut; echo text >text; chmod +x cut text"))?;
    let own = ["cut", "text", "missing", "run"].map(|it| pool.path(it));
    let others = ["/bin/true".into(), "/bin/false".into(), released_programs().join("swapmeet")];
    filled(&pool, "db")?.under_load(|| {
        for broken in own.iter().chain(&others) {
            install(&pool, broken)?;
            refuses(&pool, "reload", &["db is still being served", "is unfit"]);
        }
        Ok(())
    })?;
    assert_eq!((pool.status("db")?.worker_pid, program_of(daemon.pid())?), (worker, program));
    Ok(())
}

#[test]
fn the_old_program_goes_on_with_the_clients_if_the_new_worker_dies_before_it_serves() -> Result<()>
{
    let (pool, daemon) = served_db()?;
    let (mut client, worker) = (filled(&pool, "db")?, pool.status("db")?.worker_pid);
    // Half a request holds the old worker's pause up, while the new one is killed.
    let (mut slow_client, request) = (pool.connect("db")?, Nbd::header(3, 0, 0));
    slow_client.0.write_all(&request[..9])?;
    let mut reload = Daemon::spawn(pool.swapmeet("reload db"))?;
    daemon.wait_for_log("is ready to take over")?;
    let children = pool.script(&format!("pgrep -P {}", daemon.pid()))?;
    let standby =
        children.lines().find(|it| *it != worker.to_string()).context("there is no standby")?;
    pool.script(&format!("kill -9 {standby}"))?;
    slow_client.exchange(&request[9..])?;
    assert!(!reload.wait()?.success());
    assert!(reload.log()?.contains("has failed to take over"), "{}", reload.log()?);
    slow_client.exchange(&request)?;
    client.under_load(|| pool.run("reload db").map(drop))
}

#[test]
fn a_client_that_stalls_in_mid_request_stops_the_reload_and_loses_nothing() -> Result<()> {
    let (pool, _daemon) = served_db()?;
    let (mut stalled, request) = (pool.connect("db")?, Nbd::header(3, 0, 0));
    stalled.0.write_all(&request[..9])?;
    filled(&pool, "db")?.under_load(|| {
        refuses(&pool, "reload db", &["NBD client has stalled"]);
        Ok(())
    })?;
    stalled.exchange(&request[9..])?;
    pool.run("reload db")?;
    stalled.exchange(&request)
}

#[test]
fn a_daemon_that_cannot_reload_says_why_and_goes_on() -> Result<()> {
    let (mut pool, daemon) = served_db()?;
    refuses(&pool, "reload other", &["no volume called other"]);
    daemon.signal(Signal::KILL)?;
    wait_until("the worker has no parent", || {
        Ok(crate::log_of(&pool, "reload")
            .is_err_and(|it| it.to_string().contains("its parent has died")))
    })?;
    pool.run("detach db")?;

    pool.programs = released_programs().into();
    let _released = pool.attach("db", "")?;
    pool.programs = programs().into();
    refuses(&pool, "reload db", &["release 0.1.0", "Restart its unit"]);
    assert_eq!(pool.status("db")?.state, State::Healthy);
    Ok(())
}

#[test]
fn a_cache_whose_origin_is_not_what_it_was_is_not_reloaded() -> Result<()> {
    let pool = pool(&[16])?;
    pool.make_origin("slow", 16 << 20)?;
    let _daemon = pool.cache("slow", "")?;
    let mut client = filled(&pool, "slow")?;
    for (change, words) in [
        ("mv slow.origin old", "cannot open the origin"),
        ("truncate --size 16M slow.origin", "replaced or resized"),
        ("mv old slow.origin; truncate --size 32M slow.origin", "replaced or resized"),
    ] {
        pool.script(change)?;
        refuses(&pool, "reload", &["slow is still being served", words]);
        client.verify()?;
    }
    pool.script("truncate --size 16M slow.origin; swapmeet reload")?;
    client.verify()
}

#[test]
fn an_export_whose_working_directory_is_gone_is_not_reloaded() -> Result<()> {
    let pool = pool(&[64; 2])?;
    fs::create_dir(pool.path("home"))?;
    let mut scratch = pool.swapmeet("scratch tmp --size 16M --nbd ../tmp.nbd --run-dir");
    scratch.arg(pool.path("run")).current_dir(pool.path("home"));
    let _daemon = Daemon::start(scratch)?;
    let mut client = filled(&pool, "tmp")?;
    fs::remove_dir(pool.path("home"))?;
    refuses(&pool, "reload", &["a directory that is gone"]);
    client.verify()
}

#[test]
fn a_stop_signal_at_any_point_of_a_reload_stops_the_daemon() -> Result<()> {
    let pool = pool(&[64; 2])?;
    pool.run("create db --size 16M")?;
    let mut daemon = pool.attach("db", "")?;
    let started = Instant::now();
    pool.run("reload")?;
    let whole_reload = started.elapsed();
    for step in 0..=20 {
        let mut reload = Daemon::spawn(pool.swapmeet("reload"))?;
        thread::sleep(whole_reload * step / 20);
        daemon.signal(Signal::TERM)?;
        assert!(daemon.wait()?.success(), "{}", daemon.log()?);
        reload.wait()?;
        daemon = pool.attach("db", "")?;
    }
    Ok(())
}
