//! `swapmeet pool`: shows every donor and volume, and with `--check` fails unless all are well.

use anyhow::ensure;
use swapmeet_cli::PoolFlags;
use swapmeet_daemon::{RunDir, access, on_control_thread};
use swapmeet_protocol::{Bytes, Name};
use swapmeet_volume::{DonorState, Pool, PoolDonor, PoolStatus, PoolVolume};

use crate::health::{self, VolumeProblem};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Exit with status 1 unless every donor answers and every volume is healthy
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    pool: PoolFlags,
    #[command(flatten)]
    run_dir: RunDir,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let status = on_control_thread(async {
        let mut pool = Pool::find(access::required(&args.pool)?).await?;
        if args.check {
            // A donor that is only slow must not fail the check.
            pool.find_all().await?;
        }
        Ok(pool.status().await)
    })?;
    swapmeet_cli::print(&if args.json {
        serde_json::to_string_pretty(&status)?
    } else {
        tables(&status)
    })?;
    if args.check { check(&status, &args.run_dir) } else { Ok(()) }
}

fn check(status: &PoolStatus, run_dir: &RunDir) -> anyhow::Result<()> {
    let problems = health::served_here(run_dir).into_iter().chain(health::in_pool(status));
    let mut messages = Vec::from_iter(problems.map(|VolumeProblem { text, .. }| text));
    messages.extend(status.absences.iter().map(|absences| format!(
"some donors do not answer ({absences}), so a volume that only they hold cannot be checked. \
             Bring them back, or use `swapmeet forget` and take them out of --join")));
    ensure!(messages.is_empty(), messages.join(". Also, "));
    Ok(())
}

pub(crate) fn tables(PoolStatus { donors, volumes, .. }: &PoolStatus) -> String {
    let header = ["DONOR", "ADDRESS", "ZONE", "STATE", "LENDS", "HELD", "ASK", "PRICE"];
    let donors = output::table(header, donors.iter().map(donor_row));
    if volumes.is_empty() {
        return format!("{donors}\n\nThe donors that answer hold no volumes.");
    }
    let header = ["VOLUME", "KIND", "STATE", "HOST", "SIZE", "COPIES", "DONORS"];
    format!("{donors}\n\n{}", output::table(header, volumes.iter().map(volume_row)))
}

fn donor_row(donor: &PoolDonor) -> [String; 8] {
    let size =
        |bytes| if donor.state == DonorState::Down { "-".into() } else { Bytes(bytes).to_string() };
    [
        donor.name.to_string(),
        donor.address.to_string(),
        donor.zone.to_string(),
        donor.state.to_string(),
        size(donor.lend_bytes),
        size(donor.held_bytes),
        output::price(donor.ask),
        donor.price.map_or("-".to_owned(), output::price),
    ]
}

fn volume_row(volume: &PoolVolume) -> [String; 7] {
    [
        volume.name.to_string(),
        volume.kind.to_string(),
        volume.state.to_string(),
        match &volume.host {
            None => {
                volume.tender.as_ref().map_or("-".to_owned(), |it| format!("- (tended by {it})"))
            }
            Some(host) if volume.served => host.to_string(),
            Some(host) => format!("{host} (silent)"),
        },
        Bytes(volume.size_bytes).to_string(),
        volume.copies.to_string(),
        Vec::from_iter(volume.donors.iter().map(Name::as_str)).join(", "),
    ]
}
