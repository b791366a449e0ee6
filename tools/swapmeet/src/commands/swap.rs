//! `swapmeet swap`: makes a volume, and swaps to it.

use clap::value_parser;
use swapmeet_cli::{PoolFlags, parse_duration, parse_size};
use swapmeet_daemon::Job;
use swapmeet_daemon::layouts;
use swapmeet_protocol::{Kind, Name};
use swapmeet_volume::{Pool, Spec};

use crate::flags::{Limit, ServeFlags, ShapeFlags};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The volume's size, as in 16G or 25%
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    size: u64,

    #[command(flatten)]
    shape: ShapeFlags,

    /// Grow up to this size as swap fills, by bidding, and shrink again as it empties
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max: Option<u64>,

    /// The kernel fills swap of a higher priority first
    #[arg(long, value_name = "P", default_value_t = 50, value_parser = value_parser!(u16).range(..=32767))]
    priority: u16,

    /// What `status` and `detach` call the volume. In the pool it is HOST.NAME
    #[arg(long, default_value = "swap")]
    name: Name,

    /// After this long without a word from this host, donors that need the RAM may take it back
    #[arg(long, value_name = "DURATION|never", default_value = "1h", value_parser = parse_duration)]
    lease: Limit,

    #[command(flatten)]
    pool: PoolFlags,

    #[command(flatten)]
    serve: ServeFlags,
}

pub(crate) fn run(
    Args { size, shape, max, priority, name, lease, pool, serve }: &Args,
) -> anyhow::Result<()> {
    let pool_name = Name::lossy(&format!("{}.{name}", swapmeet_host::name()));
    let spec = Spec { lease: *lease, ..shape.spec(pool_name, serve.zone.name(), *size, *max) };
    let job = Job { priority: Some(*priority), ..serve.job(name, Kind::Swap, pool) };
    job.run(async |inbox, access, options| {
        let grants = inbox.unless_stopped(async {
            Pool::find(access).await?.grant_swap(&spec, Kind::Swap).await
        });
        Ok(layouts::start_swap(output::while_granting(&spec, grants).await?, options).await?)
    })
}
