//! `swapmeet pool`.

use anyhow::ensure;
use swapmeet_host::PoolFlags;
use swapmeet_protocol::{Bytes, Name};
use swapmeet_volume::{DonorState, Pool, PoolDonor, PoolStatus, PoolVolume, State};

use crate::{access, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Exit with status 1 unless every volume is healthy
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    pool: PoolFlags,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let status = super::control(async {
        Ok(Pool::find(access::required(&args.pool)?).await?.status().await)
    })?;
    output::print(&if args.json {
        serde_json::to_string_pretty(&status)?
    } else {
        tables(&status)
    })?;
    let unwell = status.volumes.iter().filter(|volume| volume.state != State::Healthy);
    let unwell: Vec<_> = unwell.map(|it| format!("{} is {}", it.name, it.state)).collect();
    ensure!(
        !args.check || unwell.is_empty(),
        "{}. `swapmeet status` on its host says why. One that is detached is repaired when attached",
        unwell.join(", ")
    );
    Ok(())
}

pub(crate) fn tables(PoolStatus { donors, volumes }: &PoolStatus) -> String {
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
        volume.host.as_ref().map_or("-", Name::as_str).to_owned(),
        Bytes(volume.size_bytes).to_string(),
        volume.copies.to_string(),
        Vec::from_iter(volume.donors.iter().map(Name::as_str)).join(", "),
    ]
}
