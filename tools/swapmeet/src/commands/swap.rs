//! `swapmeet swap`: makes a volume, and swaps to it.

use clap::value_parser;
use swapmeet_cli::{PoolFlags, parse_size};
use swapmeet_daemon::Job;
use swapmeet_protocol::{Kind, Name};

use crate::flags::ServeFlags;
use crate::temporary::{LayoutFlag, Request, TemporaryFlags};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How much swap there always is, as in 16G or 25%
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    size: u64,

    /// Grow up to this size as swap fills, by bidding, and shrink again as it empties
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max: Option<u64>,

    /// How the pages are kept on the donors
    #[arg(long, value_enum, default_value = "mirrored")]
    layout: LayoutFlag,

    #[command(flatten)]
    volume: TemporaryFlags,

    /// The kernel fills swap of a higher priority first
    #[arg(long, value_name = "P", default_value_t = 50, value_parser = value_parser!(u16).range(..=32767))]
    priority: u16,

    /// What `status` and `detach` call the volume. In the pool it is HOST.NAME
    #[arg(long, default_value = "swap")]
    name: Name,

    #[command(flatten)]
    pool: PoolFlags,

    #[command(flatten)]
    serve: ServeFlags,
}

pub(crate) fn run(
    Args { size, max, layout, volume, priority, name, pool, serve }: &Args,
) -> anyhow::Result<()> {
    let job = Job { priority: Some(*priority), ..serve.job(name, Kind::Swap, pool) };
    let zone = serve.zone.name();
    volume.serve(job, &Request { layout: *layout, size_bytes: *size, max_bytes: *max, zone })
}
