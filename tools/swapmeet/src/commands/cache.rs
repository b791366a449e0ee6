//! `swapmeet cache`: serves a slow file or device through pool RAM.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::builder::{PathBufValueParser, TypedValueParser};
use swapmeet_cli::{PoolFlags, parse_size};
use swapmeet_daemon::Job;
use swapmeet_daemon::layouts;
use swapmeet_daemon::layouts::{CacheJob, CacheOptions};
use swapmeet_protocol::limits::CACHE_SLAB_BYTES;
use swapmeet_protocol::{Bytes, Kind, Name};

use crate::flags::ServeFlags;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to call it
    name: Name,

    /// The file or block device to serve. Nothing else may write to it meanwhile
    #[arg(long, value_name = "PATH", value_parser = PathBufValueParser::new().try_map(check_origin))]
    origin: PathBuf,

    /// Only read the origin, and refuse writes
    #[arg(long)]
    read_only: bool,

    /// The most pool RAM to hold [default: the origin's size]
    #[arg(long, value_name = "SIZE", value_parser = parse_max)]
    max: Option<u64>,

    /// The stall that a missed page causes, which scales its bids [default: measured]
    #[arg(long, value_name = "DURATION", value_parser = swapmeet_cli::parse_nonzero_duration)]
    miss_cost: Option<Duration>,

    /// Serve it as an NBD export on this Unix socket, which needs neither root nor ublk
    #[arg(long, value_name = "SOCKET")]
    nbd: Option<PathBuf>,

    #[command(flatten)]
    pool: PoolFlags,

    #[command(flatten)]
    serve: ServeFlags,
}

pub(crate) fn run(
    Args { name, origin: path, read_only, max, miss_cost, nbd, pool, serve }: &Args,
) -> anyhow::Result<()> {
    let origin = Some((path.as_path(), *read_only));
    let job = Job { nbd_socket: nbd.as_deref(), origin, ..serve.job(name, Kind::Cache, pool) };
    let cache_options = CacheOptions { max_bytes: *max, miss_cost: *miss_cost };
    job.run(async |_, access, options| {
        let job = CacheJob {
            name,
            is_nbd: nbd.is_some(),
            is_read_only: *read_only,
            run_dir: job.run_dir,
        };
        layouts::start_cache(job, path, cache_options, access, options).await
    })
}

/// Refuses an origin (the file or device to cache) that is named by its label or UUID. The cache's
/// device has the same content as the origin, so udev may point such a link at either of them.
fn check_origin(path: PathBuf) -> anyhow::Result<PathBuf> {
    ensure!(
        !["/dev/disk/by-label", "/dev/disk/by-uuid"].iter().any(|dir| path.starts_with(dir)),
        "the cache would have the same label and UUID. Use a link in /dev/disk/by-id or by-path"
    );
    Ok(path)
}

fn parse_max(text: &str) -> anyhow::Result<u64> {
    let bytes = parse_size(text)?;
    ensure!(bytes >= CACHE_SLAB_BYTES, "a cache holds at least {}", Bytes(CACHE_SLAB_BYTES));
    Ok(bytes)
}

#[cfg(test)]
#[test]
fn an_origin_is_not_named_by_its_content() {
    assert!(check_origin("/dev/disk/by-label/slow".into()).is_err());
    assert!(check_origin("/dev/disk/by-id/slow".into()).is_ok());
}
