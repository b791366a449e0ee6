//! No start, recovery or exit waits for a log, or for systemd.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::{Child, Command, ExitStatus};

use anyhow::{Result, ensure};
use socket2::SockRef;
use swapmeet_lab::local::Daemon;
use swapmeet_lab::{Signal, wait_until};

use crate::{PAGES, pool, served_volume};

#[test]
fn nothing_waits_for_a_full_pipe() -> Result<()> {
    let (_unread, log) = io::pipe()?;
    nothing_waits_for(&filled(log.into())?)
}

/// A service's log is such a socket while journald is stopped.
#[test]
fn nothing_waits_for_a_socket_that_nobody_reads() -> Result<()> {
    let (_unread, log) = UnixStream::pair()?;
    nothing_waits_for(&filled(log.into())?)
}

fn nothing_waits_for(log: &File) -> Result<()> {
    let pool = pool(&[16; 2])?;
    let spawn = |words: &str| -> Result<Child> {
        Ok(pool.swapmeet(words).stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?)
    };
    pool.run("create db --size 16M")?;
    let mut daemon = spawn("attach db --nbd db.nbd")?;
    wait_until("the volume is served", || Ok(pool.connect("db").is_ok()))?;
    pool.connect("db")?.write(PAGES, 1)?;

    // Workers fail, each with an error to print, until the socket's path is free again.
    let (socket, lock) = (pool.path("db.nbd"), pool.path("run/db.lock"));
    fs::remove_file(&socket)?;
    fs::write(&socket, "in the way")?;
    kill(pool.status("db")?.worker_pid)?;
    for _ in 0..2 {
        let last_start = fs::metadata(&lock)?.modified()?;
        wait_until("another worker starts", || Ok(fs::metadata(&lock)?.modified()? != last_start))?;
    }
    fs::remove_file(&socket)?;
    wait_until("a worker serves", || Ok(pool.connect("db").is_ok()))?;
    pool.connect("db")?.verify(PAGES, 1)?;

    pool.run("detach db")?;
    assert!(end_of(&mut daemon)?.success());
    assert_eq!(end_of(&mut spawn("attach missing --nbd missing.nbd")?)?.code(), Some(1));
    let mut memserver = Command::new(swapmeet_tests::programs().join("memserver"));
    memserver.args(["--config", "/dev/null", "--lend", "16M", "--key-file"]).arg(pool.path("none"));
    assert_eq!(end_of(&mut memserver.stderr(log.try_clone()?).spawn()?)?.code(), Some(1));
    Ok(())
}

#[test]
fn a_worker_is_replaced_while_systemd_reads_nothing() -> Result<()> {
    let pool = pool(&[16; 2])?;
    let systemd = UnixDatagram::bind(pool.path("notify"))?;
    // The receiver's queue is full once even a new sender cannot add to it.
    let add = || {
        let sender = UnixDatagram::unbound()?;
        sender.set_nonblocking(true)?;
        sender.send_to(b"STATUS=", pool.path("notify"))
    };
    while add().is_ok() {}

    pool.run("create db --size 16M")?;
    let mut attach = pool.swapmeet("attach db --nbd db.nbd");
    attach.env("NOTIFY_SOCKET", pool.path("notify"));
    let daemon = Daemon::spawn(attach)?;
    daemon.wait_for_log("serving db")?;
    pool.connect("db")?.write(PAGES, 1)?;
    daemon.kill_worker()?;
    wait_until("another worker serves", || Ok(daemon.log()?.matches("serving db").count() == 2))?;
    pool.connect("db")?.verify(PAGES, 1)?;

    systemd.set_nonblocking(true)?;
    let mut message = [0; 64];
    wait_until("systemd is told", || {
        let mut next = || systemd.recv(&mut message).ok().map(|_| message.starts_with(b"READY=1"));
        Ok(std::iter::from_fn(&mut next).any(|is_ready| is_ready))
    })
}

#[test]
fn a_worker_whose_parent_has_died_still_has_its_log() -> Result<()> {
    let (pool, mut daemon) = served_volume(&[16; 2], "", "")?;
    daemon.signal(Signal::KILL)?;
    daemon.wait()?;
    pool.run("detach db")?;
    daemon.wait_for_log("detaching nbd+unix")
}

/// Writes to `log` until the next write would wait.
fn filled(log: OwnedFd) -> Result<File> {
    let mut log = File::from(log);
    SockRef::from(&log).set_nonblocking(true)?;
    while log.write(b"\n").is_ok() {}
    SockRef::from(&log).set_nonblocking(false)?;
    Ok(log)
}

fn end_of(process: &mut Child) -> Result<ExitStatus> {
    wait_until("the process has ended", || Ok(process.try_wait()?.is_some()))?;
    Ok(process.wait()?)
}

fn kill(pid: u32) -> Result<()> {
    ensure!(Command::new("sh").args(["-c", &format!("kill -9 {pid}")]).status()?.success());
    Ok(())
}
