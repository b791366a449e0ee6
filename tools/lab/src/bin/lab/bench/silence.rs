//! Measures the longest read of a volume in each layout while a donor is frozen, natively.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use swapmeet_lab::local::{LocalPool, Nbd};
use swapmeet_lab::stamp::HEAP_LIKE;
use swapmeet_lab::{MIB, PAGE, Signal};

use super::Options;
use super::report::Table;

const DONORS: usize = 6;
const VOLUME_MIB: u64 = 64;
const PAGES: u64 = VOLUME_MIB * MIB / PAGE as u64;
const VERSION: u64 = HEAP_LIKE + 1;
const BOUND_MS: f64 = 100.0;

pub(super) fn run(options: &Options, programs: &Path) -> Result<Table> {
    let Options { rounds, seconds, compress, .. } = options;
    let method = format!(
        "Natively by NBD, on {DONORS} donors: verified random reads, one at a time, for \
         {seconds} s after a donor gets SIGSTOP. The longest of {rounds} rounds, on new pools."
    );
    let mut table = Table::new("Silence", method);
    let layouts = [
        ("Mirrored", format!("--layout mirrored --size {VOLUME_MIB}M")),
        ("Packed", format!("--size 16M --max {VOLUME_MIB}M --compress {compress}")),
    ];
    for (layout, flags) in layouts {
        let [before, after] = measure(options, programs, &flags)?.map(|it| 1e3 * it.as_secs_f64());
        table.add(format!("{layout}, the longest read in the second before"), before, "ms");
        table.at_most(
            format!("{layout}, the longest read with a donor frozen"),
            after,
            BOUND_MS,
            "ms",
        );
    }
    Ok(table)
}

/// The longest read of a scratch volume with `flags` before a donor is frozen, and after.
fn measure(options: &Options, programs: &Path, flags: &str) -> Result<[Duration; 2]> {
    let Options { rounds, seconds, .. } = options;
    let (mut before, mut after) = (Duration::ZERO, Duration::ZERO);
    for round in 0..*rounds as usize {
        let pool = LocalPool::start(programs, &[VOLUME_MIB; DONORS])?;
        pool.wait_for_donors()?;
        let _daemon = pool.scratch("db", flags)?;
        let mut export = pool.connect("db")?;
        export.write(0..PAGES, VERSION)?;
        before = before.max(longest_read(&mut export, Duration::from_secs(1))?);

        // Take the donors in turn, since one that holds mostly parity is seldom read.
        let holders = pool.status("db")?.donors;
        let holders = holders.iter().filter(|it| it.held_bytes > 0);
        let name = &holders.cycle().nth(round).context("no donor holds anything")?.name;
        let survey = pool.survey()?;
        let address = survey.donors.iter().find(|it| it.name == *name).map(|it| &it.address);
        let victim = pool.donors.iter().find(|it| Some(&it.line) == address);
        victim.with_context(|| format!("donor {name} is not in the pool"))?.signal(Signal::STOP)?;
        let longest = longest_read(&mut export, Duration::from_secs((*seconds).into()))?;
        eprintln!("With donor {name} frozen, the longest read took {longest:.1?}.");
        after = after.max(longest);
    }
    Ok([before, after])
}

fn longest_read(export: &mut Nbd, time: Duration) -> Result<Duration> {
    let (end, mut longest) = (Instant::now() + time, Duration::ZERO);
    while let start = Instant::now()
        && start < end
    {
        let page = fastrand::u64(..PAGES);
        export.verify(page..page + 1, VERSION)?;
        longest = longest.max(start.elapsed());
    }
    Ok(longest)
}
