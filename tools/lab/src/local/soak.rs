//! The soak test: kills or freezes one donor after another, under a load that verifies every read.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use super::{LocalPool, Nbd};
use crate::{State, wait_until};

const PAGES: u64 = 8192;
const STRIDE_PAGES: u64 = 16;

/// Statistics from [`LocalPool::under_load`].
pub struct Load {
    /// How many reads and writes were made.
    pub requests: u64,
    /// The longest time that any one request took.
    pub longest: Duration,
}

impl LocalPool {
    /// Runs `work` while another thread rewrites and verifies the first `pages` of the volume
    /// `name`. The pages must be stamped with version 1 beforehand, and have version 1 again
    /// afterwards.
    pub fn under_load(
        &mut self,
        name: &str,
        pages: u64,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Load> {
        let (mut export, is_over) = (self.connect(name)?, AtomicBool::new(false));
        thread::scope(|scope| {
            let load = scope.spawn(|| churn(&mut export, pages, &is_over));
            let worked = work(self);
            is_over.store(true, Relaxed);
            if worked.is_err() {
                // The load may be waiting for donors that will never answer.
                let _ = self.run(&format!("detach {name} --force"));
            }
            worked.and(load.join().ok().context("the load panicked")?)
        })
    }

    /// Waits until the volume `name` is healthy, and has nothing on the donors called `without`.
    pub fn wait_for_repair(&self, name: &str, without: &[&str]) -> Result<()> {
        wait_until(&format!("{name} is whole without {without:?}"), || {
            let status = self.status(name)?;
            let is_evacuated =
                status.donors.iter().all(|it| !without.contains(&&*it.name) || it.held_bytes == 0);
            Ok(status.state == State::Healthy
                && is_evacuated
                && (status.stripe.is_some()
                    || status.held_bytes == status.copies * status.size_bytes))
        })
    }
}

/// Verifies and rewrites the pages until `is_over`. Every third run of pages is never rewritten, so
/// that only repair can have copied it to a new donor.
fn churn(export: &mut Nbd, pages: u64, is_over: &AtomicBool) -> Result<Load> {
    let mut load = Load { requests: 0, longest: Duration::ZERO };
    let mut version = 1;
    loop {
        let next = if is_over.load(Relaxed) { 1 } else { version + 1 };
        for stride in 0..pages / STRIDE_PAGES {
            let (pages, is_cold) =
                (stride * STRIDE_PAGES..(stride + 1) * STRIDE_PAGES, stride % 3 == 0);
            load.time(|| export.verify(pages.clone(), if is_cold { 1 } else { version }))?;
            if !is_cold {
                load.time(|| export.write(pages, next))?;
            }
            // Pause, or else this load would starve the other tests on this host.
            thread::sleep(Duration::from_micros(200));
        }
        if next == 1 {
            return Ok(load);
        }
        version = next;
    }
}

impl Load {
    fn time(&mut self, request: impl FnOnce() -> Result<()>) -> Result<()> {
        let start = Instant::now();
        request()?;
        (self.requests, self.longest) = (self.requests + 1, self.longest.max(start.elapsed()));
        Ok(())
    }
}

/// Kills or freezes `victims` donors of one volume in turn, under load. After each, starts a new
/// donor and waits for the repair.
pub fn soak(programs: &Path, victims: u32) -> Result<Load> {
    let mut pool = LocalPool::start(programs, &[32; 3])?;
    pool.run("create db --size 32M")?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(0..PAGES, 1)?;
    let mut names = Vec::from(["a", "b", "c"].map(String::from));
    let load = pool.under_load("db", PAGES, |pool| {
        for round in 0..victims {
            let holders = pool.status("db")?.donors;
            let victim = names
                .iter()
                .position(|name| holders.iter().any(|it| it.name == *name && it.held_bytes > 0));
            let victim = victim.context("no donor holds anything")?;
            let (name, daemon) = (names.remove(victim), pool.donors.remove(victim));
            daemon.signal(if round % 2 == 0 { Signal::KILL } else { Signal::STOP })?;
            pool.join = pool.donors[0].line.clone();
            names.push(format!("n{round}"));
            pool.add_donor(&format!("n{round}"), "--lend 32M --listen 127.0.0.1:0")?;
            pool.wait_for_repair("db", &[&name])?;
            eprintln!("{}: donor {name} is replaced", round + 1);
        }
        Ok(())
    })?;
    pool.connect("db")?.verify(0..PAGES, 1)?;
    let status = pool.status("db")?;
    ensure!((status.checksum_errors, status.queue_allocations) == (0, 0), "{status:?}");
    wait_until("no slab is leaked", || Ok(pool.survey()?.held_bytes() == status.held_bytes))?;
    Ok(load)
}
