//! Reads and checks every copy of a detached volume once, and corrects the pages that fail.
//!
//! A scrub makes no claim, and holds the volume's locks only while it connects. So it delays
//! nobody, and leaves nothing to clear up if its host dies. Whoever opens the volume next fences
//! its connections, and that ends it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use swapmeet_queue::{BUFFER_BYTES, DonorIndex, QueueCore};
use swapmeet_volume::{Driver, Linux, Locked, Platform, ServeOptions, SlabMap, VolumeError, now};
use tokio::time::sleep;

use crate::engine::QueueSpec;
use crate::image::FixedDonors;
use crate::map::Map;
use crate::repair::RepairEngine;
use crate::volume::{REPAIR_TAGS, new_state_file};

/// The most that a scrub reads each second.
const BYTES_PER_SECOND: f64 = (100 << 20) as f64;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// How a scrub has ended.
pub enum Scrubbed {
    /// Every copy in reach has been read, and this many copies of pages failed their checksums.
    Wholly(u64),
    /// A connection broke, most likely because somebody else has opened the volume.
    Partly,
    /// Nothing was read, because some pages have no checksums. A tender must resync those.
    LacksChecksums,
}

/// Scrubs a detached volume. Use it within a Tokio `LocalSet`.
pub async fn scrub(mut locked: Locked, options: &ServeOptions) -> Result<Scrubbed, VolumeError> {
    let map = Arc::new(Map::fixed(new_state_file(locked.record(), options)?));
    locked.open_for_reading(false, &*map).await?;
    if (0..map.geometry.pages()).any(|page| map.checksums.has_write_intent(page)) {
        return Ok(Scrubbed::LacksChecksums);
    }
    map.add_copies(locked.record());
    let bytes = map.geometry.bytes() * u64::from(map.geometry.copies());
    let period = Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND);
    let spec = QueueSpec {
        number: 0,
        tags: REPAIR_TAGS,
        spares: 0,
        buffer_bytes: BUFFER_BYTES,
        timeout: None,
    };
    let engine = Box::new(RepairEngine::new(map.clone(), spec, period, now()));
    let core = QueueCore::new(engine, map.max_donors(), (REPAIR_TAGS, BUFFER_BYTES), now())?;
    let (mut queues, ends) = Linux.make_queues(locked.record().volume, vec![core], options)?;
    // The driver is never started, so a connection that breaks is not made again.
    let mut driver = Driver::new(locked.access(), FixedDonors(Vec::new()), locked.record(), ends);
    driver.connect(locked.sessions(), &mut queues, &Linux).await?;
    drop(locked);

    let reachable = || (0..map.max_donors()).filter(|&it| map.is_reachable(DonorIndex(it))).count();
    let (donors, rounds) = (reachable(), map.scrub_rounds.load(Relaxed));
    driver.run_in_background("scrub", queues.remove(0), &Linux)?;
    while map.scrub_rounds.load(Relaxed) == rounds && reachable() == donors {
        sleep(POLL_INTERVAL).await;
    }
    let is_whole = reachable() == donors;
    driver.stop_background().await;
    Ok(if is_whole { Scrubbed::Wholly(map.checksum_errors()) } else { Scrubbed::Partly })
}
