//! Opens a cache's origin, the slow file or device behind it, and starts the cache on that origin.

use std::path::Path;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use swapmeet_cache::{CacheOptions, CacheVolume, Origin};
use swapmeet_protocol::{Kind, Name, VolumeId};
use swapmeet_ublk_target as ublk;
use swapmeet_volume::{Access, ServeOptions, VolumeError};
use tokio::time::{Instant, sleep};

use super::{Opened, boxed, record_left};
use crate::run_dir::RunDir;

/// How long a cache waits for its first slabs before it is served without them.
const WARM_UP: Duration = Duration::from_secs(1);
const WARM_UP_POLL: Duration = Duration::from_millis(5);

/// Where a cache is served.
pub struct CacheJob<'a> {
    /// The cache's name on this host.
    pub name: &'a Name,
    /// True for an NBD export, and false for a block device.
    pub is_nbd: bool,
    /// True if the origin is only read, and the device refuses writes.
    pub is_read_only: bool,
    /// Where the daemon keeps its state file.
    pub run_dir: &'a RunDir,
}

/// Starts the cache that `job` names, for the origin (the file or device to cache) at `path`. If an
/// earlier worker has left a device for the same origin, the cache keeps that worker's id, and so
/// takes the device over.
pub async fn start_cache(
    job: CacheJob<'_>,
    path: &Path,
    cache_options: CacheOptions,
    mut access: Access,
    mut options: ServeOptions,
) -> anyhow::Result<Opened> {
    let (name, origin) = (job.name, Origin::open(path, job.is_read_only)?);
    let size_bytes = origin.size_bytes;
    ensure!(
        job.is_nbd || size_bytes.is_multiple_of(origin.block_bytes.into()),
        "{path:?} ends in the middle of a sector, so it cannot be a block device. Use --nbd"
    );
    let left = record_left(&options)?;
    // If the state file is not the run directory's, it was removed and only the parent holds it. It
    // cannot be created again at that path, and need not be.
    options.state_file.take_if(|path| *path != job.run_dir.state_file(name));
    let id = match left {
        Some(left) if left.kind == Kind::Cache && origin.is_behind(left.volume) => left.volume,
        Some(left) if left.kind != Kind::Cache || ublk::has_device(left.volume) => {
            return Err(VolumeError::Uncleared(name.clone()).into());
        }
        _ => origin.new_id(),
    };
    let has_pool = access.addresses().next().is_some();
    let deadline = Instant::now() + if has_pool { WARM_UP } else { Duration::ZERO };
    access.keep_looking_up()?;
    let record = CacheVolume::record(id, name.clone(), size_bytes);
    let (cache, mut queues) =
        CacheVolume::start(access, record, Some(origin), cache_options, options)?;
    while !cache.has_enough_slabs() && Instant::now() < deadline {
        sleep(WARM_UP_POLL).await;
        queues[0].turn(true, |_, _| {});
    }
    Ok(boxed((cache, queues)))
}

/// Fails unless a new worker would find the running `cache`'s origin at `path`.
pub(crate) fn check_origin(path: &Path, is_read_only: bool, cache: VolumeId) -> anyhow::Result<()> {
    let advice = "Put it back, or detach the cache and start it again";
    let is_same = Origin::is_at(path, is_read_only, cache)
        .map_err(|error| anyhow!("cannot open the origin {path:?}: {error}. {advice}"))?;
    ensure!(is_same, "the origin {path:?} has been replaced or resized. {advice}");
    Ok(())
}
