//! `swapmeet status`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::Context;
use swapmeet_protocol::{Bytes, Name};
use swapmeet_volume::{CacheStatus, DonorStatus};

use crate::output;
use crate::run_dir::RunDir;
use crate::socket::{self, Report};

/// A host that is swapping hard is slow to run anything.
const DEADLINE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Show only this volume
    name: Option<Name>,

    /// Print JSON: an object for NAME, or else an array
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    run_dir: RunDir,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let reports = match &args.name {
        Some(name) => {
            vec![
                socket::report(&args.run_dir, name, DEADLINE)?
                    .ok_or_else(|| socket::not_served(&args.run_dir, name))?,
            ]
        }
        None => {
            ask_all(&args.run_dir, |warning| drop(writeln!(io::stderr(), "warning: {warning}")))?
        }
    };
    let text = match (args.json, &args.name) {
        (true, Some(_)) => serde_json::to_string_pretty(&reports[0])?,
        (true, None) => serde_json::to_string_pretty(&reports)?,
        (false, _) if reports.is_empty() => none_served(&args.run_dir),
        (false, _) => table(&reports),
    };
    output::print(&text)
}

/// Prints the name of the volume that `device` is.
pub(crate) fn name_of(device: &str, run_dir: &RunDir) -> anyhow::Result<()> {
    let report = ask_all(run_dir, drop)?.into_iter().find(|report| report.device == device);
    output::print(report.with_context(|| format!("{device:?} is no volume"))?.name.as_str())
}

/// `warn` is told of the daemons that do not answer.
pub(crate) fn ask_all(
    run_dir: &RunDir,
    mut warn: impl FnMut(anyhow::Error),
) -> anyhow::Result<Vec<Report>> {
    let unreadable = || format!("use sudo, because {:?} cannot be read", run_dir.path());
    let names = run_dir.names().with_context(unreadable)?;
    let report = |name| match socket::report(run_dir, name, DEADLINE) {
        Ok(None) if run_dir.state_file(name).exists() => Err(socket::not_served(run_dir, name)),
        outcome => outcome,
    };
    Ok(names.iter().filter_map(|name| report(name).map_err(&mut warn).ok()?).collect())
}

pub(crate) fn none_served(run_dir: &RunDir) -> String {
    let advice = run_dir.advice().map(|advice| format!(" {advice}."));
    format!("No volumes are served on this host.{}", advice.unwrap_or_default())
}

/// A line that says why the volume is not healthy.
pub(crate) fn health(Report { name, status, .. }: &Report) -> Option<String> {
    status.reason.as_ref().map(|reason| format!("\n{name} is {}: {reason}.", status.state))
}

fn table(reports: &[Report]) -> String {
    let header = ["NAME", "KIND", "STATE", "DEVICE", "SIZE", "WRITTEN", "COPIES", "DONORS"];
    let row = |Report { name, kind, device, status, .. }: &Report| {
        [
            name.to_string(),
            kind.to_string(),
            status.state.to_string(),
            device.clone(),
            Bytes(status.size_bytes).to_string(),
            Bytes(status.written_bytes).to_string(),
            status.copies.to_string(),
            status.donors.iter().map(describe).collect::<Vec<_>>().join(", "),
        ]
    };
    output::table(header, reports.iter().map(row)) + &String::from_iter(reports.iter().map(notes))
}

/// Why the volume is not healthy, and why it does not use RDMA.
fn notes(report @ Report { name, status, .. }: &Report) -> String {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for donor in status.donors.iter().filter(|donor| donor.reachable) {
        if let Some(reason) = &donor.why_not_rdma {
            by_reason.entry(reason).or_default().push(donor.name.as_str());
        }
    }
    let transports = (by_reason.iter()).map(|(reason, donors)| {
        format!("\n{name} reaches {} by TCP: {reason}.", donors.join(", "))
    });
    let cache = status.cache.iter().map(|CacheStatus { hits, misses, bid, .. }| {
        let bid = output::price(*bid);
        format!("\n{name} has had {hits} hits and {misses} misses, and bids {bid}.")
    });
    health(report).into_iter().chain(cache).chain(transports).collect()
}

fn describe(donor: &DonorStatus) -> String {
    let way = if donor.reachable { &donor.transport } else { "unreachable" };
    format!("{} ({way})", donor.name)
}
