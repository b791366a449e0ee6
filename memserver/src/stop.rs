//! Stops the donor without losing a page.
//!
//! The donor asks for its memory back, and borrowers move their copies, or drop those that they can
//! do without. The donor itself counts no copies: it stays until it holds nothing. A detached
//! volume has no borrower to move it, so the donor runs `swapmeet drain` for it.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use std::{env, io};

use swapmeet_host::StopSignals;
use swapmeet_protocol::Duty;
use swapmeet_protocol::limits::DEAD_SILENCE;
use tokio::process::Command;
use tokio::time::{Instant, sleep};

use crate::donor::Donor;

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
    key_file: Option<&Path>,
) -> Stopped {
    signals.next().await;
    let was_drained = donor.ledger().describe().duty == Duty::Draining;
    donor.ledger().stop();
    tokio::select! {
        () = until_empty(donor, key_file) => {
            if was_drained { Stopped::ForGood } else { Stopped::ForNow }
        }
        () = signals.next() => Stopped::ForNow,
    }
}

async fn until_empty(donor: &Donor, key_file: Option<&Path>) {
    let (is_empty, mut pause) = (|| donor.ledger().held_bytes() == 0, FIRST_RETRY);
    while !is_empty() {
        let volumes = donor.ledger().listings();
        let names = Vec::from_iter(volumes.iter().map(|volume| volume.name.as_str())).join(", ");
        log::warn!(
            "stopping now could lose pages of {}. Staying until their borrowers have let go; a \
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
        if volumes.iter().any(|volume| volume.host.is_none())
            && let Err(error) = drain(donor, key_file).await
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
}

/// Runs `swapmeet drain` to move detached volumes off this donor. If the future is dropped, the
/// command still runs to its end, and leaves each volume detached again.
async fn drain(donor: &Donor, key_file: Option<&Path>) -> io::Result<()> {
    let address = donor.ledger().describe().identity.address.to_string();
    let mut command = Command::new(env::current_exe()?.with_file_name("swapmeet"));
    command.args(["drain", &address, "--only-detached", "--join", &address]);
    command.args(["--config", "/dev/null"]);
    command.envs(key_file.map(|path| ("SWAPMEET_KEY_FILE", path)));
    command.stdin(Stdio::null()).stdout(Stdio::null()).status().await.map(drop)
}
