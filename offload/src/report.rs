//! What the daemon says about itself, and how a command asks for that.
//!
//! The daemon listens on a socket in the run directory's subdirectory `offload`, and sends one line
//! of JSON to whoever connects.

use std::fmt;
use std::io::{ErrorKind, Read};
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use swapmeet_daemon::RunDir;
use swapmeet_protocol::Name;

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_LINE_BYTES: u64 = 16 << 20;

/// A report with its version, since the daemon may be older than the command that asks it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Versioned {
    V1(Report),
}

/// What offloading does and saves on this host. The field names are part of `swapmeet status
/// --json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Why nothing is offloaded now. `None` unless offloading is paused.
    pub paused: Option<String>,
    /// The share of time for which each cgroup may wait for memory.
    pub stall_budget: f64,
    /// The RAM that the cgroups have in the pool instead of on this host.
    pub freed_bytes: u64,
    /// What this host's swap holds of the pool.
    pub held_bytes: u64,
    /// `freed_bytes` less `held_bytes`: what the cluster gains, or loses if it is negative.
    pub saved_bytes: i64,
    /// The highest marginal utility at which pages are offloaded. `None` if none are.
    pub highest_price: Option<f64>,
    /// The cgroups, in the order in which they were named.
    pub cgroups: Vec<CgroupReport>,
}

/// One cgroup's part of a [`Report`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CgroupReport {
    /// The unit or path, as it was given.
    pub name: String,
    /// What is being done to the cgroup.
    pub state: CgroupState,
    /// What the cgroup is waiting for. `None` in any other state.
    pub reason: Option<String>,
    /// The cgroup's RAM, page cache included.
    pub resident_bytes: u64,
    /// What the cgroup has in swap and not in RAM.
    pub offloaded_bytes: u64,
    /// The share of the last minute for which the cgroup has waited for memory.
    pub stall: f64,
    /// How long the cgroup has waited for memory since it or the daemon started.
    pub stalled_seconds: f64,
    /// The stall that taking its idle pages would cause, in seconds per second for a GiB. `None`
    /// while no pages are known to be idle.
    pub price: Option<f64>,
}

/// What is being done to a cgroup, or why nothing is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CgroupState {
    /// The cgroup does not exist now, or cannot be reclaimed from.
    #[default]
    Waiting,
    /// It is not yet known which pages are idle, or none are.
    Watching,
    /// Idle pages are being reclaimed.
    Offloading,
    /// The cgroup stalls too much already, or would without its idle pages.
    AtBudget,
    /// The idle pages are worth more to the cgroup than their RAM is worth elsewhere.
    AtPrice,
}

/// The directory and the name of the daemon's lock and socket.
pub(crate) fn address(run_dir: &RunDir) -> anyhow::Result<(RunDir, Name)> {
    Ok((run_dir.subdirectory("offload"), "offload".parse()?))
}

/// Asks this host's daemon for its report. Returns `None` if no daemon runs.
pub fn ask(run_dir: &RunDir) -> anyhow::Result<Option<Report>> {
    let (dir, name) = address(run_dir)?;
    let mut line = Vec::new();
    let stream = dir.connect(&name, DEADLINE);
    match stream
        .and_then(|it| it.take(MAX_LINE_BYTES).read_to_end(&mut line))
        .map_err(|it| it.kind())
    {
        Ok(0)
        | Err(ErrorKind::NotFound | ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset) => {
            Ok(None)
        }
        Ok(_) => Report::from_line(&line).map(Some),
        Err(ErrorKind::WouldBlock) => {
            anyhow::bail!("`swapmeet offload` does not answer. Restart it, which loses nothing")
        }
        Err(kind) => anyhow::bail!("`swapmeet offload` cannot be asked: {kind}. Use sudo"),
    }
}

impl Report {
    pub(crate) fn to_line(&self) -> String {
        serde_json::to_string(&Versioned::V1(self.clone())).unwrap_or_default() + "\n"
    }

    fn from_line(line: &[u8]) -> anyhow::Result<Self> {
        let parsed = serde_json::from_slice(line);
        let Versioned::V1(report) = parsed.context("`swapmeet offload` is of another release")?;
        Ok(report)
    }
}

impl CgroupState {
    pub(crate) const ALL: [Self; 5] =
        [Self::Waiting, Self::Watching, Self::Offloading, Self::AtBudget, Self::AtPrice];
}

impl fmt::Display for CgroupState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_of_version_1_is_read_whole() {
        let line = include_str!("report-version-1.json");
        let report = Report::from_line(line.as_bytes()).unwrap();
        assert_eq!(report.to_line(), line);
        assert_eq!(
            (report.saved_bytes, report.cgroups[0].state.to_string()),
            (-2, "at-price".into())
        );
    }
}
