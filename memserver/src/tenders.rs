//! Runs `swapmeet` for the volumes that nobody serves, since only that program knows layouts.

use std::cell::RefCell;
use std::env;
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use memserver::{Job, Schedule};
use swapmeet_host::harden;
use swapmeet_protocol::{Duty, Identity, Keyring, VolumeId};
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::donor::Donor;
use crate::gossip::Gossip;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Starts this donor's tenders.
pub(crate) struct Tenders {
    donor: Identity,
    schedule: RefCell<Schedule>,
}

impl Tenders {
    pub(crate) fn new(donor: Identity, scrub_period: Duration) -> Self {
        Self { donor, schedule: Schedule::new(scrub_period).into() }
    }

    /// Runs for ever: starts the tenders that are due, until the donor is stopping.
    pub(crate) async fn run(&self, donor: &Donor, gossip: &Gossip) {
        let mut running = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some(()) = running.next() => {}
                () = sleep(POLL_INTERVAL) => {}
            }
            let ledger = donor.ledger();
            if ledger.named_volumes().next().is_none() || ledger.describe().duty == Duty::Stopping {
                continue;
            }
            let (volumes, members) = (ledger.named_volumes(), gossip.members());
            let due = self.schedule.borrow_mut().poll(
                volumes,
                &ledger.describe(),
                &members,
                Instant::now(),
            );
            running.extend(
                due.into_iter().map(|(volume, job)| self.tend(volume, job, donor.keys.now())),
            );
        }
    }

    /// True while a tender runs that should not be killed with this donor.
    pub(crate) fn is_busy(&self) -> bool {
        self.schedule.borrow().is_busy()
    }

    /// Runs `swapmeet drain` to move detached volumes off this donor.
    pub(crate) async fn drain(&self, keys: Keyring) -> io::Result<bool> {
        self.swapmeet(&["drain", &self.donor.address.to_string(), "--only-detached"], keys).await
    }

    async fn tend(&self, volume: VolumeId, job: Job, keys: Keyring) {
        let id = u128::from_be_bytes(volume.0).to_string();
        let zone = format!("--zone={}", self.donor.zone);
        let mut words = vec!["tend", &id, &zone];
        words.extend((job == Job::Scrub).then_some("--scrub"));
        let has_succeeded = self.swapmeet(&words, keys).await.unwrap_or_else(|error| {
            log::warn!(
                "cannot look after a volume that nobody serves: {error}. Install `swapmeet` beside \
                 `memserver`"
            );
            false
        });
        self.schedule.borrow_mut().ended(volume, has_succeeded, Instant::now());
    }

    /// Runs `swapmeet WORDS` on this donor's pool, and returns whether it succeeded. If the future
    /// is dropped, the command still runs to its end, and leaves its volume detached again.
    async fn swapmeet(&self, words: &[&str], keys: Keyring) -> io::Result<bool> {
        let mut command = Command::new(env::current_exe()?.with_file_name("swapmeet"));
        command.args(words).args(["--join", &self.donor.address.to_string()]);
        command.args(["--config", "/dev/null"]).stdout(Stdio::null());
        // The command gets the keys that this donor has in memory, since the file may be broken.
        let (reader, mut writer) = io::pipe()?;
        writer.write_all(keys.to_text().as_bytes())?;
        drop(writer);
        command.env("SWAPMEET_KEY_FILE", "/proc/self/fd/0").stdin(reader);
        // Starting a program can wait for the disk or for swap, which the main thread must not.
        let (sender, status) = oneshot::channel();
        harden::spawn("tender", move || {
            harden::set_reach_into_reserve(false);
            let _ = sender.send(command.status());
        })?;
        Ok(status.await.map_err(io::Error::other)??.success())
    }
}
