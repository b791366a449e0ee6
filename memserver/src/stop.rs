//! Stops the donor without losing a page.
//!
//! The donor asks for its memory back, and borrowers move their copies, or drop those that they can
//! do without. The donor itself counts no copies: it stays until it holds nothing. A detached
//! volume has no borrower to move it, so the donor runs `swapmeet drain` for it.

use std::time::Duration;

use swapmeet_host::StopSignals;
use swapmeet_protocol::limits::DEAD_SILENCE;
use swapmeet_protocol::{Duty, Host};
use tokio::time::{Instant, sleep};

use crate::donor::Donor;
use crate::tenders::Tenders;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const MAX_RETRY: Duration = Duration::from_secs(30);

/// How a donor has stopped.
#[derive(PartialEq, Eq)]
pub(crate) enum Stopped {
    /// The donor was drained before the signal and holds nothing, so it leaves the pool.
    ForGood,
    /// The donor is expected back, as after a reboot, and counts as down until then.
    ForNow,
}

/// Returns once a stop signal has come and the donor holds nothing, or at a second signal.
pub(crate) async fn until_stopped(
    donor: &Donor,
    mut signals: StopSignals,
    tenders: &Tenders,
) -> Stopped {
    signals.next().await;
    let was_drained = donor.ledger().describe().duty == Duty::Draining;
    donor.ledger().stop();
    tokio::select! {
        () = until_empty(donor, tenders) => {
            if was_drained { Stopped::ForGood } else { Stopped::ForNow }
        }
        () = signals.next() => Stopped::ForNow,
    }
}

async fn until_empty(donor: &Donor, tenders: &Tenders) {
    let (is_empty, mut pause) = (|| donor.ledger().held_bytes() == 0, FIRST_RETRY);
    while !is_empty() {
        let volumes = donor.ledger().listings();
        let names = Vec::from_iter(volumes.iter().map(|volume| volume.name.as_str())).join(", ");
        log::warn!(
            "stopping now could lose pages of {}. Staying until they have been moved; a \
             second signal stops at once",
            if names.is_empty() { "volumes that are being made" } else { &names }
        );
        let inspections = donor.ledger().inspections();
        let silent = volumes.iter().zip(inspections).filter(|(_, it)| it.silence >= DEAD_SILENCE);
        for (name, host) in silent.filter_map(|(it, _)| Some((&it.name, &it.host.as_ref()?.name))) {
            log::warn!(
                "{name} is attached on {host}, which is not heard from. Bring that back, attach \
                 {name} elsewhere, or delete it"
            );
        }
        if volumes.iter().any(|volume| volume.host.as_ref().is_none_or(Host::is_tender))
            && let Err(error) = tenders.drain(donor.keys.now()).await
        {
            log::warn!(
                "cannot run `swapmeet drain` for the detached ones: {error}. Run it elsewhere"
            );
        }
        let retry = Instant::now() + pause;
        while !is_empty() && Instant::now() < retry {
            sleep(POLL_INTERVAL).await;
        }
        pause = MAX_RETRY.min(2 * pause);
    }
    // The service manager kills what this process leaves running.
    while tenders.is_busy() {
        sleep(POLL_INTERVAL).await;
    }
}
