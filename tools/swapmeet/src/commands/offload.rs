//! `swapmeet offload`: moves the cold memory of cgroups to the pool.

use swapmeet_cli::metrics::MetricsFlag;
use swapmeet_cli::wrong_usage;
use swapmeet_daemon::RunDir;
use swapmeet_offload::CgroupName;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A systemd unit, as in redis.service, or a path below /sys/fs/cgroup
    #[arg(value_name = "CGROUP", value_delimiter = ',')]
    named: Vec<CgroupName>,

    /// The cgroups as one list, which is how the configuration file gives them
    #[arg(long, value_name = "CGROUP,…", value_delimiter = ',', conflicts_with = "named")]
    #[arg(hide_short_help = true)]
    cgroups: Vec<CgroupName>,

    /// The percentage of time for which each cgroup may wait for memory
    #[arg(long, value_name = "PERCENT", default_value = "0.1%", value_parser = parse_percent)]
    stall: f64,

    #[command(flatten)]
    run_dir: RunDir,

    #[command(flatten)]
    metrics: MetricsFlag,
}

pub(crate) fn run(Args { named, cgroups, stall, run_dir, metrics }: &Args) -> anyhow::Result<()> {
    let names = [named.as_slice(), cgroups].concat();
    if names.is_empty() {
        wrong_usage(
            "name a unit or cgroup, as in `swapmeet offload redis.service`, or list them as cgroups \
             under [offload] in the configuration",
        );
    }
    swapmeet_offload::run(&names, *stall, run_dir, metrics)
}

/// Parses `0.1%` or `0.1` as the share 0.001.
pub(super) fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let text = text.trim();
    let percent = text.strip_suffix('%').unwrap_or(text).trim_end().parse::<f64>().ok();
    let share = percent.filter(|it| (0.001..=100.0).contains(it)).map(|it| it / 100.0);
    share.ok_or("write a percentage from 0.001 to 100, as in 0.1%")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_is_a_percentage_with_or_without_its_sign() {
        for text in ["0.5", "0.5%", " .5 % "] {
            assert_eq!(parse_percent(text), Ok(0.005), "{text:?}");
        }
        for text in ["", "%", "0", "-1%", "101", "0,5", "NaN", "inf", "1%%", "1s"] {
            assert!(parse_percent(text).is_err(), "{text:?}");
        }
    }
}
