//! The benchmark's fio jobs, and the parsing of fio's reports.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::report::{Comparison, PEER_SIDES, Speed};
use super::{Options, median_ratio};

pub(super) const VOLUME_MIB: u64 = 64;
/// The job that fills each device before it is measured. Without it reads would be too fast, since
/// swapmeet answers for an unwritten page without asking a donor.
pub(super) const FILL: &str = "--rw=write --bs=128k --iodepth=4";

pub(super) struct Row {
    pub(super) name: &'static str,
    load: &'static str,
}

pub(super) static ROWS: [Row; 5] = [
    Row { name: "4 KiB read, depth 1", load: "--rw=randread --bs=4k --iodepth=1" },
    Row { name: "4 KiB write, depth 1", load: "--rw=randwrite --bs=4k --iodepth=1" },
    Row { name: "4 KiB read, depth 32", load: "--rw=randread --bs=4k --iodepth=32" },
    Row { name: "4 KiB write, depth 32", load: "--rw=randwrite --bs=4k --iodepth=32" },
    Row { name: "128 KiB write, depth 4", load: "--rw=randwrite --bs=128k --iodepth=4" },
];

/// The results of one run of fio, or of `lab-guest load`.
#[derive(Deserialize)]
pub(super) struct Run {
    pub(super) requests: f64,
    pub(super) iops: f64,
    pub(super) median_us: f64,
    p99_us: f64,
}

/// fio's full arguments. `job` holds the ones that select the load.
pub(super) fn arguments(job: &str) -> String {
    format!(
        "--name=bench --size={VOLUME_MIB}m --thread --norandommap --output-format=json \
         --clat_percentiles=0 --disable_bw=1 --lat_percentiles=1 {job}"
    )
}

impl Row {
    pub(super) fn job(&self, options: &Options) -> String {
        format!("{} --time_based --runtime={}", self.load, options.seconds)
    }
}

impl Run {
    pub(super) fn parse(output: &str) -> Result<Self> {
        // fio may print other text before and after the JSON.
        let json = &output[output.find('{').context("fio printed no report")?..];
        let report = serde_json::Deserializer::from_str(json).into_iter::<Value>().next();
        let job = &report.context("fio printed no report")??["jobs"][0];
        ensure!(job["error"] == 0, "fio failed with error {}", job["error"]);
        let side = if job["read"]["total_ios"] == 0 { &job["write"] } else { &job["read"] };
        let figure = |path| side.pointer(path).and_then(Value::as_f64).context(path);
        Ok(Self {
            requests: figure("/total_ios")?,
            iops: figure("/iops")?,
            median_us: figure("/lat_ns/percentile/50.000000")? / 1e3,
            p99_us: figure("/lat_ns/percentile/99.000000")? / 1e3,
        })
    }
}

/// Measures each selected row on swapmeet and on its peer. `run` runs a fio job on swapmeet (side
/// 0) or the peer (side 1), and also returns the CPU seconds that the borrower and the donors used.
pub(super) fn compare(
    options: &Options,
    mut run: impl FnMut(usize, &str) -> Result<(Run, [f64; 2])>,
) -> Result<Vec<Comparison>> {
    eprintln!("Filling both.");
    (0..2).try_for_each(|side| run(side, FILL).map(drop))?;
    let compare =
        |row: &Row| compare_row(options, row.name, PEER_SIDES, |side| run(side, &row.job(options)));
    options.rows().map(compare).collect()
}

/// Measures one load on two `sides` in turn. `run` runs the load on side 0 or 1, and also returns
/// the CPU seconds that the borrower and the donors used.
pub(super) fn compare_row(
    options: &Options,
    name: &'static str,
    sides: [&str; 2],
    mut run: impl FnMut(usize) -> Result<(Run, [f64; 2])>,
) -> Result<Comparison> {
    let mut rounds = [Vec::new(), Vec::new()];
    let medians = options.take_turns(2, |side| {
        let (Run { requests, iops, median_us, p99_us }, cpu) = run(side)?;
        eprintln!("{name:<23} {:<8} {iops:>7.0}", sides[side]);
        rounds[side].push(iops);
        Ok([iops, median_us, p99_us, 1e6 * cpu[0] / requests, 1e6 * cpu[1] / requests])
    })?;
    let [swapmeet, peer] = [medians[0], medians[1]].map(Speed::new);
    Ok(Comparison { name, ratio: median_ratio(&rounds[0], &rounds[1]), swapmeet, peer })
}
