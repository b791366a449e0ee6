//! One turn of a tender, which `tend`, `drain` and `set` share.

use std::time::Duration;

use swapmeet_daemon::layouts;
use swapmeet_protocol::Name;
use swapmeet_volume::{ClaimOptions, Locked, ServeOptions, Volume, VolumeError};
use tokio::time::sleep;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How often a detach is tried while donors are silent. After that, the next tender finishes it.
const DETACH_ATTEMPTS: u32 = 5;

/// The options of a tender in `zone`.
pub(crate) fn tender_options(zone: Name) -> ServeOptions {
    ServeOptions { zone, keeps_write_intents: true, ..ServeOptions::unattended() }
}

/// Claims the `locked` volume for a tender, keeps it for as long as `has_work` says, and
/// detaches it again. The turn also ends if somebody takes the volume.
pub(crate) async fn take_turn(
    mut locked: Locked,
    options: ServeOptions,
    mut has_work: impl AsyncFnMut(&dyn Volume) -> bool,
) -> Result<(), VolumeError> {
    locked.act_for_owner().await;
    let (mut volume, _) = layouts::attach(locked, ClaimOptions::TENDER, options).await?;
    while !volume.is_abandoned() && has_work(&*volume).await {
        sleep(POLL_INTERVAL).await;
    }
    for _ in 1..DETACH_ATTEMPTS {
        if volume.end().await.is_ok() {
            return Ok(());
        }
    }
    volume.end().await
}
