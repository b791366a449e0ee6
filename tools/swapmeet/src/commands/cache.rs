//! `swapmeet cache`: serves a slow file or device through pool RAM.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::builder::{PathBufValueParser, TypedValueParser};
use swapmeet_cli::{PoolFlags, parse_size};
use swapmeet_protocol::limits::CACHE_SLAB_BYTES;
use swapmeet_protocol::{Bytes, Kind, Name};
use swapmeet_volume::{Cache, CacheOptions, Origin, VolumeError, left_behind};
use tokio::time::{Instant, sleep};

use crate::flags::{self, ServeFlags};
use crate::served::Served;
use crate::worker::Job;
use swapmeet_ublk_target as ublk;

/// How long its first slabs may take before it is served without them.
const WARM_UP: Duration = Duration::from_secs(1);
const WARM_UP_POLL: Duration = Duration::from_millis(5);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to call it
    name: Name,

    /// The file or block device to serve. Nothing else may use it meanwhile
    #[arg(long, value_name = "PATH", value_parser = PathBufValueParser::new().try_map(check_origin))]
    origin: PathBuf,

    /// The most pool RAM to hold [default: the origin's size]
    #[arg(long, value_name = "SIZE", value_parser = parse_max)]
    max: Option<u64>,

    /// The stall that a missed page causes, which scales its bids [default: measured]
    #[arg(long, value_name = "DURATION", value_parser = flags::parse_nonzero_duration)]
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
    Args { name, origin: path, max, miss_cost, nbd, pool, serve }: &Args,
) -> anyhow::Result<()> {
    let job =
        Job { name, kind: Kind::Cache, priority: None, nbd_socket: nbd.as_deref(), pool, serve };
    job.run(async |_, mut access, mut options| {
        let origin = Origin::open(path)?;
        let size_bytes = origin.size_bytes;
        ensure!(
            nbd.is_some() || size_bytes.is_multiple_of(origin.block_bytes.into()),
            "{path:?} ends in the middle of a sector, so it cannot be a block device. Use --nbd"
        );
        let left = options.state_file.as_deref().map(left_behind).transpose()?.flatten();
        // A file that only the parent has cannot be made anew, and need not be.
        options.state_file.take_if(|path| *path != serve.run_dir.state_file(name));
        let id = match left {
            Some(left) if left.kind == Kind::Cache && origin.is_behind(left.volume) => left.volume,
            Some(left) if left.kind != Kind::Cache || ublk::is_waiting(left.volume) => {
                return Err(VolumeError::Uncleared(name.clone()).into());
            }
            _ => origin.new_id(),
        };
        let has_pool = access.addresses().next().is_some();
        let deadline = Instant::now() + if has_pool { WARM_UP } else { Duration::ZERO };
        access.keep_looking_up()?;
        let (record, cache_options) = (
            Cache::record(id, name.clone(), size_bytes),
            CacheOptions { max_bytes: *max, miss_cost: *miss_cost },
        );
        let (cache, mut queues) =
            Cache::start(access, record, Some(origin), cache_options, options)?;
        while !cache.has_enough_slabs() && Instant::now() < deadline {
            sleep(WARM_UP_POLL).await;
            queues[0].turn(true, |_, _| {});
        }
        Ok((Served::Cache(cache.into()), queues))
    })
}

/// The cache has its origin's content, so udev may point a link that goes by that at either.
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
