//! `swapmeet pool`: shows every donor and volume, and with `--check` fails unless all are well.

use anyhow::ensure;
use swapmeet_cli::PoolFlags;
use swapmeet_cli::metrics::Page;
use swapmeet_daemon::{RunDir, access, on_control_thread};
use swapmeet_protocol::{Bytes, Fingerprint, Name};
use swapmeet_volume::{DonorState, Pool, PoolDonor, PoolStatus, PoolVolume, Totals};

use crate::health::{self, VolumeProblem};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Print the totals as Prometheus metrics, for node_exporter's textfile collector
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,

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
        Ok(pool.status().await?)
    })?;
    swapmeet_cli::print(&if args.json {
        serde_json::to_string_pretty(&status)?
    } else if args.prometheus {
        metrics(&status).to_text()?.trim_end().to_owned()
    } else {
        format!("{}\n\n{}", tables(&status), summary(&status))
    })?;
    if args.check { check(&status, &args.run_dir) } else { Ok(()) }
}

fn check(status: &PoolStatus, run_dir: &RunDir) -> anyhow::Result<()> {
    let problems = health::served_here(run_dir).into_iter().chain(health::in_pool(status));
    let mut messages = Vec::from_iter(problems.map(|VolumeProblem { text, .. }| text));
    messages.extend(status.partial.iter().map(|reason| {
        format!(
            "{reason}, so a volume that only they hold cannot be checked. Bring them back, or use \
             `swapmeet forget` and take them out of --join"
        )
    }));
    ensure!(messages.is_empty(), messages.join(". Also, "));
    Ok(())
}

pub(crate) fn tables(PoolStatus { donors, volumes, .. }: &PoolStatus) -> String {
    let header =
        ["DONOR", "ADDRESS", "ZONE", "STATE", "LENDS", "HELD", "ASK", "PRICE", "VERSION", "KEYS"];
    let donors = output::table(header, donors.iter().map(donor_row));
    let header = [
        "VOLUME", "KIND", "STATE", "HOST", "SIZE", "COPIES", "DONORS", "LAYOUT", "STORED", "HELD",
        "VERSION", "KEYS",
    ];
    let volumes = match volumes.is_empty() {
        true => "The donors that answer hold no volumes.".to_owned(),
        false => output::table(header, volumes.iter().map(volume_row)),
    };
    format!("{donors}\n\n{volumes}")
}

/// The pool's totals, as sentences.
pub(crate) fn summary(PoolStatus { totals, volumes, partial, .. }: &PoolStatus) -> String {
    let Totals { can_lose, repair_shortfall_bytes, .. } = *totals;
    let [lend, held, free, stored] =
        [totals.lend_bytes, totals.held_bytes, totals.free_bytes, totals.stored_bytes].map(Bytes);
    let mut lines =
        vec![format!("The pool lends {lend}, of which {held} is held and {free} is free.")];
    let unknown = volumes.iter().filter(|it| it.stored_bytes.is_none()).count();
    if unknown > 0 {
        lines.push(format!("It stores {stored}, with no figure for {unknown} of its volumes."));
    } else if stored.0 > 0 {
        let cost = held.0 as f64 / stored.0 as f64;
        lines.push(format!("It stores {stored}, and holds {cost:.2} bytes for each byte of that."));
    }
    lines.push(match can_lose {
        0 if repair_shortfall_bytes > 0 => format!(
            "It can lose no donor with a full repair, which would lack {}.",
            Bytes(repair_shortfall_bytes)
        ),
        0 => "It can lose no donor with a full repair.".to_owned(),
        1 => "It can lose 1 donor with a full repair.".to_owned(),
        _ => format!(
            "It can lose {can_lose} donors, one after another, with a full repair after each."
        ),
    });
    lines.extend(
        partial.iter().map(|it| format!("This answer is partial, and may lack volumes: {it}.")),
    );
    lines.join("\n")
}

fn donor_row(donor: &PoolDonor) -> [String; 10] {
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
        or_dash(donor.version.as_ref()),
        keys(&donor.keys) + if donor.is_key_file_broken { " (file broken)" } else { "" },
    ]
}

fn volume_row(volume: &PoolVolume) -> [String; 12] {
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
        volume.layout.to_owned(),
        or_dash(volume.stored_bytes.map(Bytes)),
        Bytes(volume.held_bytes).to_string(),
        or_dash(volume.version.as_ref()),
        keys(&volume.keys),
    ]
}

fn keys(keys: &[Fingerprint]) -> String {
    or_dash(keys.iter().map(Fingerprint::to_string).reduce(|all, key| format!("{all},{key}")))
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |it| it.to_string())
}

fn metrics(PoolStatus { totals, partial, .. }: &PoolStatus) -> Page {
    let mut page = Page::default();
    for (name, help, value) in [
        ("swapmeet_pool_lend_bytes", "The most that the donors lend.", totals.lend_bytes),
        ("swapmeet_pool_held_bytes", "What the donors have lent.", totals.held_bytes),
        ("swapmeet_pool_free_bytes", "What the donors could still lend.", totals.free_bytes),
        ("swapmeet_pool_stored_bytes", "The data in the volumes.", totals.stored_bytes),
        ("swapmeet_pool_can_lose", "How many donors could die in turn.", totals.can_lose as u64),
        (
            "swapmeet_pool_repair_shortfall_bytes",
            "The room that the repair of one donor's death could lack.",
            totals.repair_shortfall_bytes,
        ),
        ("swapmeet_pool_partial", "1 if volumes may be left out.", partial.is_some().into()),
    ] {
        page.add((name, help), &[], value as f64);
    }
    page
}
