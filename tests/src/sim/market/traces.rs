//! The market scenario in which a few caches share one pool, and each loops over a trace of reads.

use super::caches::{Counts, Market, Workload};
use super::curves::Trace;
use super::{MIB, Outcome, SLAB_PAGES, best_split};

pub(super) const DONORS: u16 = 4;
const READS_PER_SECOND: u32 = 100_000;

/// Runs one cache for each trace. Each makes `reads` reads, of which only the last third are
/// measured.
pub fn tenants_on_traces(traces: &[Trace], pool_mib: u16, reads: u32) -> Outcome {
    let (lend_bytes, slab_pages) =
        (u64::from(pool_mib / DONORS) * MIB, SLAB_PAGES.try_into().unwrap_or(1));
    let mut market = Market::new(DONORS, lend_bytes, traces.len(), slab_pages);
    let mut workloads = Vec::from_iter(traces.iter().map(|Trace(pages)| {
        let mut pages = pages.iter().copied().cycle();
        Workload {
            reads_per_second: READS_PER_SECOND,
            pages: Box::new(move || pages.next().unwrap_or(0)),
        }
    }));
    let seconds = reads / READS_PER_SECOND / 3;
    market.run(2 * seconds, &mut workloads);
    let counts = market.run(seconds, &mut workloads);
    compare_with_splits(traces, pool_mib, counts, seconds.into())
}

/// Compares a market's `counts`, taken over `seconds`, with the even and the best split of its
/// pool.
pub(super) fn compare_with_splits(
    traces: &[Trace],
    pool_mib: u16,
    counts: Counts,
    seconds: f64,
) -> Outcome {
    let (curves, slabs) =
        (Vec::from_iter(traces.iter().map(|it| it.exact_curve(2))), usize::from(pool_mib / 2));
    let even = curves.iter().map(|curve| curve.get(slabs / traces.len()).unwrap_or(&0.0));
    Outcome {
        even: even.sum::<f64>() / traces.len() as f64,
        market: counts.misses as f64 / counts.reads as f64,
        best: best_split(&curves, slabs) / traces.len() as f64,
        moved: Some(counts.slabs_won as f64 / slabs as f64 * 60.0 / seconds),
    }
}
