//! Real caches and a named volume compete for the memory of one pool.

use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use swapmeet_lab::local::{Daemon, LocalPool, Nbd};
use swapmeet_lab::stamp::Stamp;
use swapmeet_lab::{MIB, PAGE, wait_until};

use crate::{PAGES, pool};

const POOL_MIB: u64 = 16;
/// Memory must move to the cache that values it most within this time.
const DEADLINE: Duration = Duration::from_secs(30);
const PAGES_PER_READ: u64 = 8;

struct Tenant {
    name: &'static str,
    export: Nbd,
    /// How many stamped pages the tenant reads at random. With `None` it scans an origin of zeros,
    /// which no cache can help.
    pages: Option<u64>,
    reads: u64,
    _daemon: Daemon,
}

impl Tenant {
    fn start(pool: &LocalPool, name: &'static str, cost: &str, pages: Option<u64>) -> Result<Self> {
        let (origin, mut bytes) = (pool.make_origin(name, 1 << 40)?, [0; PAGE]);
        for page in 0..pages.unwrap_or(0) {
            Stamp { page, version: 1 }.write(&mut bytes);
            origin.write_all_at(&bytes, page * PAGE as u64)?;
        }
        let daemon = pool.cache(name, &format!("--miss-cost {cost}"))?;
        Ok(Self { name, export: pool.connect(name)?, pages, reads: 0, _daemon: daemon })
    }

    fn read(&mut self) -> Result<()> {
        self.reads += 1;
        let random = |pages| Rng::with_seed(self.reads).u64(..pages / PAGES_PER_READ);
        let first = self.pages.map_or(self.reads, random) * PAGES_PER_READ;
        self.export.verify(first..first + PAGES_PER_READ, self.pages.is_some().into())
    }
}

/// Has all of `tenants` read at one rate, until the first holds most of the pool.
fn the_first_wins(pool: &LocalPool, tenants: &mut [&mut Tenant]) -> Result<()> {
    let (name, start) = (tenants[0].name, Instant::now());
    while pool.status(name)?.held_bytes < POOL_MIB * MIB * 3 / 4 {
        ensure!(start.elapsed() < DEADLINE, "{name} has not won: {:?}", pool.status(name)?);
        read_a_while(tenants)?;
    }
    println!("{name} has won after {:.1?}", start.elapsed());
    Ok(())
}

fn read_a_while(tenants: &mut [&mut Tenant]) -> Result<()> {
    (0..100).try_for_each(|_| {
        thread::sleep(Duration::from_millis(2));
        tenants.iter_mut().try_for_each(|tenant| tenant.read())
    })
}

#[test]
fn a_busy_cache_takes_memory_from_a_useless_one_and_from_an_idle_one() -> Result<()> {
    let pool = pool(&[POOL_MIB / 2; 2])?;
    let useless = &mut Tenant::start(&pool, "useless", "1ms", None)?;
    the_first_wins(&pool, &mut [useless])?;
    let busy = &mut Tenant::start(&pool, "busy", "1ms", Some(PAGES.end))?;
    the_first_wins(&pool, &mut [busy, useless])?;
    (0..20).try_for_each(|_| read_a_while(&mut [busy]))?;
    the_first_wins(&pool, &mut [&mut Tenant::start(&pool, "next", "1ms", Some(PAGES.end))?])
}

#[test]
fn the_higher_miss_cost_wins_a_contested_pool_and_a_firm_volume_displaces_it() -> Result<()> {
    let pool = pool(&[POOL_MIB / 2; 2])?;
    let cheap = &mut Tenant::start(&pool, "cheap", "1ms", Some(PAGES.end))?;
    the_first_wins(&pool, &mut [cheap])?;
    let costly = &mut Tenant::start(&pool, "costly", "5ms", Some(PAGES.end))?;
    the_first_wins(&pool, &mut [costly, cheap])?;
    (0..20).try_for_each(|_| read_a_while(&mut [costly, cheap]))?;
    assert!(pool.status("costly")?.held_bytes >= POOL_MIB * MIB * 3 / 4);

    pool.run("create db --size 16M --copies 1")?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(PAGES, 1)?;
    wait_until("the caches hold nothing", || {
        read_a_while(&mut [costly, cheap])?;
        Ok(pool.status("costly")?.held_bytes + pool.status("cheap")?.held_bytes == 0)
    })?;
    pool.connect("db")?.verify(PAGES, 1)
}
