//! `swapmeet status`: shows the volumes that this host's daemons serve.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Context, bail};
use swapmeet_daemon::RunDir;
use swapmeet_daemon::socket::{self, DaemonState, Report, Unanswered};
use swapmeet_offload::Report as Offloading;
use swapmeet_protocol::{Bytes, Kind, Name, RELEASE};
use swapmeet_volume::{CacheStatus, DonorStatus, PackedStatus, left_behind};

use crate::{output, savings};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Show only this volume
    name: Option<Name>,

    /// Print JSON: an object for NAME, or else an array
    #[arg(long)]
    json: bool,

    /// Show only offloading, and fail if `swapmeet offload` is not running
    #[arg(long, conflicts_with = "name")]
    offload: bool,

    #[command(flatten)]
    run_dir: RunDir,
}

/// One element of the array that `swapmeet status --json` prints.
#[derive(serde::Serialize)]
#[serde(untagged)]
enum Entry<'a> {
    Answered {
        #[serde(flatten)]
        report: &'a Report,
        layout: &'static str,
        cost: Option<f64>,
        /// Only swap has this, and only while `swapmeet offload` runs.
        #[serde(skip_serializing_if = "Option::is_none")]
        offload: Option<&'a Offloading>,
    },
    Unanswered(&'a Unanswered),
}

impl<'a> Entry<'a> {
    fn new(report: &'a Report, offloading: Option<&'a Offloading>) -> Self {
        let offload = offloading.filter(|_| report.kind == Kind::Swap);
        Self::Answered { report, layout: report.layout().as_str(), cost: report.cost(), offload }
    }
}

/// Shows the volumes, and then fails if any daemon is stopped or unresponsive. In the list of all
/// volumes a dead daemon is only a warning, since there is nothing more to learn about it.
pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    if let Some(name) = &args.name {
        return show_one(args, name);
    } else if args.offload {
        return show_offloading(args);
    }
    let (mut unanswered, mut has_warned) = (Vec::new(), false);
    let reports =
        socket::report_all(&args.run_dir, |error| match error.downcast::<Unanswered>() {
            Ok(daemon) => unanswered.push(daemon),
            Err(warning) => {
                has_warned = true;
                let _ = writeln!(io::stderr(), "warning: {warning}");
            }
        })?;
    let (dead, silent): (Vec<_>, Vec<_>) =
        unanswered.iter().partition(|it| matches!(it.state, DaemonState::Dead));
    let offloading = ask_offloading(&args.run_dir);
    if args.json {
        let entries = reports.iter().map(|report| Entry::new(report, offloading.as_ref()));
        let entries = Vec::from_iter(entries.chain(silent.iter().copied().map(Entry::Unanswered)));
        swapmeet_cli::print(&serde_json::to_string_pretty(&entries)?)?;
    } else if !reports.is_empty() || !unanswered.is_empty() {
        swapmeet_cli::print(&table(&reports, &unanswered))?;
    } else if !has_warned {
        swapmeet_cli::print(&none_served(&args.run_dir))?;
    }
    if let Some(offloading) = offloading.filter(|_| !args.json) {
        swapmeet_cli::print(&format!("\n{}", savings::describe(&offloading)))?;
    }
    dead.iter().for_each(|daemon| drop(writeln!(io::stderr(), "warning: {daemon}")));
    if !silent.is_empty() {
        bail!(Vec::from_iter(silent.iter().map(ToString::to_string)).join("; "));
    }
    Ok(())
}

fn show_one(Args { json, run_dir, .. }: &Args, name: &Name) -> anyhow::Result<()> {
    let report = socket::report(run_dir, name, socket::STATUS_DEADLINE)
        .and_then(|report| report.ok_or_else(|| socket::not_served(run_dir, name)));
    match report {
        Ok(report) if *json => {
            let offloading = (report.kind == Kind::Swap).then(|| ask_offloading(run_dir)).flatten();
            let entry = Entry::new(&report, offloading.as_ref());
            swapmeet_cli::print(&serde_json::to_string_pretty(&entry)?)
        }
        Ok(report) => swapmeet_cli::print(&table(&[report], &[])),
        Err(error) => {
            if let Some(unanswered) = error.downcast_ref::<Unanswered>().filter(|_| *json) {
                swapmeet_cli::print(&serde_json::to_string_pretty(unanswered)?)?;
            }
            Err(error)
        }
    }
}

fn show_offloading(Args { json, run_dir, .. }: &Args) -> anyhow::Result<()> {
    let Some(report) = swapmeet_offload::ask(run_dir)? else {
        let advice = run_dir.advice().unwrap_or("Start it with the unit swapmeet-offload");
        bail!("`swapmeet offload` is not running on this host. {advice}");
    };
    let text =
        if *json { serde_json::to_string_pretty(&report)? } else { savings::describe(&report) };
    swapmeet_cli::print(&text)
}

/// The report of `swapmeet offload`, if it runs. No volume depends on that daemon, so its silence
/// is only a warning.
fn ask_offloading(run_dir: &RunDir) -> Option<Offloading> {
    let warn = |error| drop(writeln!(io::stderr(), "warning: {error:#}"));
    swapmeet_offload::ask(run_dir).map_err(warn).ok()?
}

/// Prints the name of the volume behind the block device `device`, for udev. The device's label and
/// the state files give the name without a worker. The workers are asked only if that fails, as it
/// does when a state file has been removed.
pub(crate) fn name_of(device: &str, run_dir: &RunDir) -> anyhow::Result<()> {
    let is_behind = |name: &Name| {
        let record = left_behind(&run_dir.state_file(name)).ok().flatten();
        let path = record.and_then(|record| swapmeet_ublk_target::path_of(record.volume));
        path.is_some_and(|path| path == device)
    };
    let name = match run_dir.names().unwrap_or_default().into_iter().find(is_behind) {
        Some(name) => Some(name),
        None => socket::report_all(run_dir, drop)?
            .into_iter()
            .find(|it| it.device == device)
            .map(|it| it.name),
    };
    swapmeet_cli::print(name.with_context(|| format!("{device:?} is no volume"))?.as_str())
}

pub(crate) fn none_served(run_dir: &RunDir) -> String {
    let advice = run_dir.advice().map(|advice| format!(" {advice}."));
    format!("No volumes are served on this host.{}", advice.unwrap_or_default())
}

/// A line that says why the volume is not healthy. `None` if it is healthy.
pub(crate) fn health(Report { name, status, .. }: &Report) -> Option<String> {
    status.reason.as_ref().map(|reason| format!("\n{name} is {}: {reason}.", status.state))
}

fn table(reports: &[Report], unanswered: &[Unanswered]) -> String {
    let header = ["NAME", "KIND", "STATE", "DEVICE", "SIZE", "WRITTEN", "COPIES", "COST", "DONORS"];
    let row = |report @ Report { name, kind, device, status, .. }: &Report| {
        [
            name.to_string(),
            kind.to_string(),
            status.state.to_string(),
            device.clone(),
            Bytes(status.size_bytes).to_string(),
            Bytes(status.written_bytes).to_string(),
            status.copies.to_string(),
            output::cost(report.cost()),
            status.donors.iter().map(describe).collect::<Vec<_>>().join(", "),
        ]
    };
    let unanswered = unanswered.iter().map(|Unanswered { name, state, .. }| {
        [name.as_str(), "-", &state.to_string(), "-", "-", "-", "-", "-", "-"].map(str::to_owned)
    });
    output::table(header, reports.iter().map(row).chain(unanswered))
        + &String::from_iter(reports.iter().map(footnotes))
}

/// The lines below the table for one volume: why it is not healthy, whether it is new or being
/// resynced, what a packed volume's pages compress to, a cache's hits and bid, and why any donor is
/// reached by TCP.
fn footnotes(report @ Report { name, status, .. }: &Report) -> String {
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
    let new = status.is_new.then(|| {
        format!("\n{name} is NEW: it was empty when it was attached, and has nothing of any earlier {name}.")
    });
    let resync = (status.resync_bytes > 0).then(|| {
        let left = Bytes(status.resync_bytes);
        format!("\n{name} is comparing its copies, with {left} to go. That counts as written until then.")
    });
    let key_file = report.is_key_file_broken.then(|| {
        format!("\n{name} cannot read its key file, and goes on with the keys in its memory.")
    });
    let release = (report.version.as_str() != RELEASE).then(|| {
        format!("\n{name} is served by release {}, and this command is {RELEASE}.", report.version)
    });
    let notes = [health(report), new, resync, packing(report), key_file, release];
    notes.into_iter().flatten().chain(cache).chain(transports).collect()
}

/// The lines that say how a packed volume stores its pages, and whether it has refused any.
fn packing(Report { name, status, .. }: &Report) -> Option<String> {
    let PackedStatus { compressed_bytes, stripe, refused_writes, pool_is_full, .. } =
        status.packed.as_ref()?;
    // A lost page counts as written but takes no room, so it would pass for compression.
    let stored_bytes = status.written_bytes.saturating_sub(status.lost_bytes);
    let [stored, compressed, held, max] =
        [stored_bytes, *compressed_bytes, status.held_bytes, status.max_bytes].map(Bytes);
    let mut lines = format!(
        "\n{name} stores {stored}, compressed to {compressed}. It holds {held} of the pool, in \
         {stripe} stripes. Its --max is {max}."
    );
    if *refused_writes > 0 {
        lines += &format!("\n{name} has refused {refused_writes} writes so far, for lack of room.");
        if !pool_is_full {
            lines += " It has room now.";
        }
    }
    if *pool_is_full {
        let donors = if status.copies > 1 {
            format!(" on {} donors or more", status.copies)
        } else {
            String::new()
        };
        lines += &format!("\nThe pool has no room for {name} to grow now. Lend more{donors}.");
    }
    Some(lines)
}

fn describe(donor: &DonorStatus) -> String {
    let transport = if donor.reachable { &donor.transport } else { "unreachable" };
    format!("{} ({transport})", donor.name)
}
