//! Shows where a machine's CPU time goes during a load, with `perf`.

use anyhow::{Context, Result, ensure};

use super::report::{Grid, Table};

/// What the time is divided into. Each of swapmeet's threads counts under one of the first two.
const SHARES: [&str; 5] =
    ["swapmeet's own code", "The kernel, in its threads", "The load", "Other threads", "Idle"];
/// Fewer samples than this say nothing about a share of a few percent.
const MIN_SAMPLES: f64 = 500.0;

/// A script that runs `load` under `perf`, in the working directory, and prints what [`add`] reads.
pub(super) fn script(load: &str) -> String {
    format!(
        "perf record --quiet --all-cpus --event cpu-clock --freq 300 --delay 500 \
             --no-buildid --output profile -- {load} >/dev/null
         perf report --input profile --quiet --stdio --fields sample,comm,dso,sym \
             --field-separator '|' 2>/dev/null
         rm profile"
    )
}

/// Adds the profile that [`script`] has printed to `table`, as a row of percentages.
pub(super) fn add(table: &mut Table, name: String, report: &str) -> Result<()> {
    let mut samples = [0.0; SHARES.len()];
    for line in report.lines().filter(|it| !it.is_empty()) {
        let [count, thread, object, symbol, ..] =
            Vec::from_iter(line.split('|').map(str::trim))[..]
        else {
            anyhow::bail!("perf printed {line:?}")
        };
        samples[share_of(thread, object, symbol)] += count.parse::<f64>().context("no count")?;
    }
    let all: f64 = samples.iter().sum();
    ensure!(all >= MIN_SAMPLES, "perf took only {all} samples. Raise --seconds");
    ensure!(samples[0] + samples[1] > 0.0, "perf has seen none of swapmeet's threads");
    let columns = ["Share of the CPUs, %"].into_iter().chain(SHARES).map(str::to_owned);
    let grid = table.grid.get_or_insert_with(|| Grid::new(columns));
    grid.add(name, samples.map(|it| 100.0 * it / all));
    Ok(())
}

/// The index in [`SHARES`] of a sample of `thread`, in `symbol` of the program or library `object`.
fn share_of(thread: &str, object: &str, symbol: &str) -> usize {
    let is_ours = thread.starts_with("queue-")
        || ["swapmeet", "memserver", "tcp", "repair", "stripes"].contains(&thread);
    match thread {
        _ if is_ours => usize::from(object.starts_with("[kernel")),
        "fio" | "lab-guest" => 2,
        "swapper" if symbol.contains("halt") || symbol.contains("idle") => 4,
        _ => 3,
    }
}
