//! Tests that run the real programs on this host, over TCP on loopback and without privilege.

mod audit;
mod caching;
mod catching_up;
mod changing;
mod crashes;
mod disconnects;
mod donors;
mod draining;
mod errors;
mod export;
mod health;
mod holes;
mod hostile;
mod images;
mod logs;
mod lost_pages;
mod market;
mod membership;
mod operating;
mod packages;
mod packed;
mod packed_failures;
mod packed_moves;
mod packed_room;
mod packed_sealing;
mod reloading;
mod repair;
mod rotation;
mod scratch;
mod shares;
mod stopped;
mod takeover;
mod tending;
mod totals;
mod transports;
mod upgrades;
mod volumes;

use std::os::unix::fs::FileExt;
use std::sync::mpsc;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use swapmeet_lab::local::{Daemon, LocalPool, Nbd};
use swapmeet_lab::stamp::held_by;
use swapmeet_volume::{Access, Seed};

/// The pages of a volume of 16 MiB.
const PAGES: std::ops::Range<u64> = 0..4096;

/// Starts a pool with one donor for each entry of `lend_mib`, which lends that many MiB. The donors
/// are named `a`, `b` and so on.
fn pool(lend_mib: &[u64]) -> Result<LocalPool> {
    LocalPool::start(swapmeet_tests::programs(), lend_mib)
}

/// Starts a pool as [`pool`] does, and attaches a new volume `db` of 16 MiB with version 1 on every
/// page. `create` and `attach` are further options for those commands.
fn served_volume(lend_mib: &[u64], create: &str, attach: &str) -> Result<(LocalPool, Daemon)> {
    let pool = pool(lend_mib)?;
    pool.run(&format!("create db --size 16M {create}"))?;
    let daemon = pool.attach("db", attach)?;
    pool.connect("db")?.write(PAGES, 1)?;
    Ok((pool, daemon))
}

/// A pool with the detached volume `db`, which has version 1 on every page.
fn detached_volume(lend_mib: &[u64]) -> Result<LocalPool> {
    let (pool, mut daemon) = served_volume(lend_mib, "", "")?;
    pool.run("detach db")?;
    daemon.wait()?;
    Ok(pool)
}

/// Writes over some bytes of `page` in the memory of `donor`.
fn corrupt(donor: &Daemon, page: u64) -> Result<()> {
    let held = held_by(donor.pid())?.into_iter().find(|it| it.1.page == page);
    let (address, _) = held.context("the donor does not hold the page")?;
    let memory = fs::File::options().write(true).open(format!("/proc/{}/mem", donor.pid()))?;
    Ok(memory.write_all_at(b"wrong", address + 100)?)
}

/// Access to `pool` through one `--join` name, which resolves to the addresses of `donors`.
fn access(pool: &LocalPool, donors: &[usize]) -> Result<Access> {
    let addresses = donors.iter().map(|&it| pool.donors[it].line.parse());
    let seed = Seed { name: "node".into(), addresses: addresses.collect::<Result<_, _>>()? };
    Ok(Access::new(vec![seed], fs::read_to_string(pool.path("key"))?.parse()?, None))
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    swapmeet_host::harden::runtime().expect("a runtime starts").block_on(work)
}

/// Calls `crash` while another thread writes the first 1,024 pages over and over.
fn in_mid_write<T>(mut export: Nbd, crash: impl FnOnce() -> T) -> T {
    let (wrote, passes) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            (100..)
                .try_for_each(|version| export.write(0..1024, version).map(|()| _ = wrote.send(())))
        });
        passes.recv().expect("the first pass succeeds");
        crash()
    })
}

/// Checks that `swapmeet COMMAND` fails, and that its error has all of `words`.
#[track_caller]
fn refuses(pool: &LocalPool, command: &str, words: &[&str]) {
    let output = pool.swapmeet(command).output().expect("swapmeet starts");
    let log = String::from_utf8_lossy(&output.stderr);
    let error = log.lines().last().unwrap_or_default();
    assert!(
        output.status.code() == Some(1) && error.starts_with("error: "),
        "{command}: {output:?}"
    );
    assert!(words.iter().all(|words| error.contains(words)), "{command}: {error}");
}

/// Runs `swapmeet COMMAND`, which must succeed, and returns its standard error.
fn log_of(pool: &LocalPool, command: &str) -> Result<String> {
    let output = pool.swapmeet(command).output()?;
    ensure!(output.status.success(), "{command}: {output:?}");
    Ok(String::from_utf8(output.stderr)?)
}

#[test]
fn the_transport_contract_holds_over_tcp() {
    swapmeet_tests::conformance::run([127, 0, 0, 1].into(), swapmeet_transport::Transport::Tcp);
}

#[test]
fn the_transport_contract_holds_in_the_simulator() {
    swapmeet_tests::conformance::run_simulated();
}

#[test]
fn the_local_demo_runs_to_its_end() -> Result<()> {
    let mut demo = std::process::Command::new(swapmeet_tests::programs().join("lab"));
    let output = demo.args(["demo", "--local"]).output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("pages are right"), "{output:?}");
    assert!(text.contains("a cost of 0."), "{text}");
    Ok(())
}
