//! The soak test: kills or freezes one donor after another, under a load that verifies every read.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use super::{LocalPool, Nbd};
use crate::stamp::HEAP_LIKE;
use crate::{State, wait_until};

const PAGES: u64 = 8192;
const STRIDE_PAGES: u64 = 16;
/// The length of each run of pages that the load on a packed volume rewrites. Short runs at
/// random places leave every stripe partly live, so the cleaner has to move pages.
const SCATTERED_PAGES: u64 = 4;
/// How many pages of a packed volume are rewritten for each donor, at the least.
const REWRITES_PER_VICTIM: u64 = PAGES / 2;

/// The layout of the soak's volume.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Layout {
    /// A named volume with two copies, on three donors
    Mirrored,
    /// A packed scratch volume on six donors, under a load that keeps its cleaner busy
    Packed,
}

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
        self.alongside(name, |export, is_over| churn(export, pages, is_over), work)
    }

    /// Runs `work` while another thread runs `load` on the volume `name`. The flag that `load` is
    /// given is set once `work` has ended.
    fn alongside(
        &mut self,
        name: &str,
        load: impl FnOnce(&mut Nbd, &AtomicBool) -> Result<Load> + Send,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Load> {
        let (mut export, is_over) = (self.connect(name)?, AtomicBool::new(false));
        thread::scope(|scope| {
            let load = scope.spawn(|| load(&mut export, &is_over));
            let worked = work(self);
            is_over.store(true, Relaxed);
            if worked.is_err() {
                // The load may be waiting for donors that will never answer.
                let _ = self.run(&format!("detach {name} --force"));
            }
            match (worked, load.join().ok().context("the load panicked")?) {
                (Err(error), Err(of_load)) => Err(error.context(format!("the load: {of_load:#}"))),
                (worked, load) => worked.and(load),
            }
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

/// Verifies and rewrites short runs of heap-like pages at random until `is_over`, and then verifies
/// them all. Every third run is never rewritten, so that only the cleaner can have moved it. Adds
/// the pages that it rewrites to `rewrites`.
fn scatter(export: &mut Nbd, is_over: &AtomicBool, rewrites: &AtomicU64) -> Result<Load> {
    let mut load = Load { requests: 0, longest: Duration::ZERO };
    let mut versions = vec![HEAP_LIKE + 1; usize::try_from(PAGES / SCATTERED_PAGES)?];
    let pages_of = |run: usize| run as u64 * SCATTERED_PAGES..(run as u64 + 1) * SCATTERED_PAGES;
    while !is_over.load(Relaxed) {
        let run = fastrand::usize(..versions.len());
        load.time(|| export.verify(pages_of(run), versions[run]))?;
        if run % 3 != 0 {
            versions[run] += 1;
            load.time(|| export.write(pages_of(run), versions[run]))?;
            rewrites.fetch_add(SCATTERED_PAGES, Relaxed);
        }
        // Pause, or else this load would starve the other tests on this host.
        thread::sleep(Duration::from_micros(100));
    }
    for (run, &version) in versions.iter().enumerate() {
        load.time(|| export.verify(pages_of(run), version))?;
    }
    Ok(load)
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
pub fn soak(programs: &Path, layout: Layout, victims: u32) -> Result<Load> {
    let mut pool =
        LocalPool::start(programs, &vec![32; if layout == Layout::Packed { 6 } else { 3 }])?;
    let (_daemon, load);
    if layout == Layout::Packed {
        pool.wait_for_donors()?;
        // The volume stores more than its `--size`, so it has no more room than it needs.
        _daemon = pool.scratch("db", "--size 16M --max 32M")?;
        pool.connect("db")?.write(0..PAGES, HEAP_LIKE + 1)?;
        let rewrites = AtomicU64::new(0);
        let scatter = |export: &mut Nbd, is_over: &AtomicBool| scatter(export, is_over, &rewrites);
        load = pool.alongside("db", scatter, |pool| {
            wait_until("the load starts the cleaner", || Ok(pool.status("db")?.cleaned_bytes > 0))?;
            replace_donors(pool, victims, |round| {
                let due = (u64::from(round) + 1) * REWRITES_PER_VICTIM;
                wait_until("the load goes on", || Ok(rewrites.load(Relaxed) >= due))
            })
        })?;
    } else {
        pool.run("create db --size 32M")?;
        _daemon = pool.attach("db", "")?;
        pool.connect("db")?.write(0..PAGES, 1)?;
        load = pool.under_load("db", PAGES, |pool| replace_donors(pool, victims, |_| Ok(())))?;
        pool.connect("db")?.verify(0..PAGES, 1)?;
    }
    let status = pool.status("db")?;
    ensure!((status.checksum_errors, status.queue_allocations) == (0, 0), "{status:?}");
    wait_until("no slab is leaked", || {
        Ok(pool.survey()?.held_bytes() == pool.status("db")?.held_bytes)
    })?;
    Ok(load)
}

/// Replaces `victims` donors of the volume `db`, oldest first. Calls `after` with the number of
/// each round once its repair has ended.
fn replace_donors(
    pool: &mut LocalPool,
    victims: u32,
    after: impl Fn(u32) -> Result<()>,
) -> Result<()> {
    let mut names = Vec::from_iter(('a'..).take(pool.donors.len()).map(String::from));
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
        after(round)?;
        eprintln!("{}: donor {name} is replaced", round + 1);
    }
    Ok(())
}
