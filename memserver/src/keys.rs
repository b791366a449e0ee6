//! Follows the donor's key file, and cuts off whoever is connected by a key that has been retired.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use swapmeet_cli::key_watch::{HeldKeys, Role};
use swapmeet_protocol::{Fingerprint, Keyring};
use tokio::sync::watch;
use tokio::time::sleep_until;

/// How long the connections that were made with a key outlast its retirement. No new one is made
/// meanwhile. A borrower that has got the same file at the same time moves to the new key in that
/// time, and so loses no copy.
const GRACE: Duration = Duration::from_secs(5);

/// The keys that this donor accepts.
pub(crate) struct Keys {
    held: watch::Receiver<HeldKeys>,
    /// The keys whose connections must end.
    cut_off: watch::Sender<Vec<Fingerprint>>,
}

impl Keys {
    /// Starts with `keys`, which have been read from the file at `path`.
    pub(crate) fn follow(keys: Keyring, path: PathBuf) -> io::Result<Self> {
        let held = HeldKeys::new(keys).follow(path, Role::Donor)?;
        Ok(Self { held, cut_off: watch::Sender::default() })
    }

    pub(crate) fn now(&self) -> Keyring {
        self.held.borrow().keys.clone()
    }

    pub(crate) fn is_file_broken(&self) -> bool {
        self.held.borrow().is_file_broken
    }

    /// Returns when the connections that were made with `key` must end.
    pub(crate) async fn until_cut_off(&self, key: Fingerprint) {
        let _ = self.cut_off.subscribe().wait_for(|keys| keys.contains(&key)).await;
    }

    /// Runs for ever. Calls `changed` with each new set of keys, and `fence` with each key whose
    /// connections must end.
    pub(crate) async fn run(&self, changed: impl Fn(&Keyring), fence: impl Fn(Fingerprint)) {
        let (mut last, mut retired_at) = (self.now(), BTreeMap::new());
        let mut held = self.held.clone();
        loop {
            let cut_off_at = retired_at.values().min().map(|&then: &Instant| then + GRACE);
            tokio::select! {
                Ok(()) = held.changed() => {}
                () = sleep_until(cut_off_at.unwrap_or_else(Instant::now).into()), if cut_off_at.is_some() => {}
                else => return std::future::pending().await,
            }
            let keys = self.now();
            if keys != last {
                changed(&keys);
                let accepted = keys.fingerprints();
                retired_at.extend(last.fingerprints().into_iter().map(|key| (key, Instant::now())));
                retired_at.retain(|key, _| !accepted.contains(key));
                self.cut_off.send_modify(|all| all.retain(|key| !accepted.contains(key)));
                last = keys;
            }
            for (key, _) in retired_at.extract_if(.., |_, then| then.elapsed() >= GRACE) {
                log::info!("closing any connections that were made with the retired key {key}");
                self.cut_off.send_modify(|all| all.push(key));
                fence(key);
            }
        }
    }
}
