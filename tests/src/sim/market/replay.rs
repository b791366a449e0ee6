//! The scenario of `traces.rs`, run on real memservers and on real caches that are read over NBD.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use swapmeet_lab::PAGE;
use swapmeet_lab::local::{LocalPool, Nbd};

use super::Outcome;
use super::caches::Counts;
use super::curves::Trace;
use super::traces::{DONORS, compare_with_splits};

/// How many reads each tenant has under way.
const DEPTH: usize = 4;

/// Replays `traces` on the real programs. To keep the run short, it keeps one page in every
/// `one_in`, and divides `pool_mib` and `reads` by `one_in` to match.
pub fn replay(
    programs: &Path,
    traces: &[Trace],
    pool_mib: u16,
    reads: u32,
    one_in: u16,
) -> Result<Outcome> {
    let traces = Vec::from_iter(traces.iter().map(|trace| sample(trace, one_in.into())));
    ensure!(traces.iter().all(|it| !it.0.is_empty()), "a trace is too short to be sampled");
    let (pool_mib, rounds) = (pool_mib / one_in, (reads / u32::from(one_in)) as usize / DEPTH / 3);
    let pool = LocalPool::start(programs, &[u64::from(pool_mib / DONORS); DONORS as _])?;
    let names = Vec::from_iter((0..traces.len()).map(|tenant| format!("t{tenant}")));
    let (mut daemons, mut tenants) = (Vec::new(), Vec::new());
    for (name, Trace(pages)) in names.iter().zip(&traces) {
        pool.make_origin(name, 1 << 40)?;
        daemons.push(pool.cache(name, "--miss-cost 1ms --max 16G")?);
        tenants.push((pool.connect(name)?, pages.iter().cycle()));
    }

    let mut run = |rounds| -> Result<Counts> {
        for _ in 0..rounds {
            for (export, pages) in &mut tenants {
                let read = |&page| Nbd::header(0, u64::from(page) * PAGE as u64, 4096);
                export.0.write_all(&Vec::from_iter(pages.take(DEPTH).flat_map(read)))?;
            }
            for (export, _) in &mut tenants {
                for _ in 0..DEPTH {
                    export.await_reply()?;
                    export.0.read_exact(&mut [0; PAGE])?;
                }
            }
        }
        names.iter().try_fold(Counts::default(), |sum, name| {
            let status = pool.status(name)?;
            let reads = sum.reads + status.hits + status.misses;
            Ok(Counts { reads, misses: sum.misses + status.misses, ..sum })
        })
    };
    let (warm, start) = (run(2 * rounds)?, Instant::now());
    let all = run(rounds)?;
    let counts = Counts { reads: all.reads - warm.reads, misses: all.misses - warm.misses, ..all };
    let outcome = compare_with_splits(&traces, pool_mib, counts, start.elapsed().as_secs_f64());
    Ok(Outcome { moved: None, ..outcome })
}

/// Keeps the reads of one page in every `one_in`. The kept pages are renumbered in the order of
/// their first use.
fn sample(Trace(pages): &Trace, one_in: u64) -> Trace {
    let is_kept = |page: &&u32| fastrand::Rng::with_seed((**page).into()).u64(..one_in) == 0;
    let (mut numbers, mut unused) = (HashMap::new(), 0..);
    let renumber = |page| *numbers.entry(page).or_insert_with(|| unused.next().unwrap_or(0));
    Trace(pages.iter().filter(is_kept).map(renumber).collect())
}
