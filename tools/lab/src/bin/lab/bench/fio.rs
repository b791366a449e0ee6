//! fio's arguments for a load, and the parsing of fio's reports.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::loads::{Load, Run, VOLUME_MIB};

/// The job that fills each device before it is measured. Without it reads would be too fast, since
/// swapmeet answers for an unwritten page without asking a donor.
pub(super) const FILL: &str = "--rw=write --bs=128k --iodepth=4";

/// The job that runs `load` for `seconds`.
pub(super) fn job(load: &Load, seconds: u32) -> String {
    let direction = if load.is_read { "read" } else { "write" };
    let (kib, depth) = (4 * load.request_pages, load.depth);
    format!("--rw=rand{direction} --bs={kib}k --iodepth={depth} --time_based --runtime={seconds}")
}

/// fio's full arguments. `job` holds the ones that select the load.
pub(super) fn arguments(job: &str) -> String {
    format!(
        "--name=bench --size={VOLUME_MIB}m --thread --norandommap --output-format=json \
         --clat_percentiles=0 --disable_bw=1 --lat_percentiles=1 {job}"
    )
}

pub(super) fn parse(output: &str) -> Result<Run> {
    // fio may print other text before and after the JSON.
    let json = &output[output.find('{').context("fio printed no report")?..];
    let report = serde_json::Deserializer::from_str(json).into_iter::<Value>().next();
    let job = &report.context("fio printed no report")??["jobs"][0];
    ensure!(job["error"] == 0, "fio failed with error {}", job["error"]);
    let side = if job["read"]["total_ios"] == 0 { &job["write"] } else { &job["read"] };
    let figure = |path| side.pointer(path).and_then(Value::as_f64).context(path);
    Ok(Run {
        requests: figure("/total_ios")?,
        iops: figure("/iops")?,
        median_us: figure("/lat_ns/percentile/50.000000")? / 1e3,
        p99_us: figure("/lat_ns/percentile/99.000000")? / 1e3,
    })
}
