//! Follows a daemon's key file, so that a pool can change its key while it runs.

use std::io;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use swapmeet_host::harden;
use swapmeet_protocol::{Fingerprint, Keyring};
use tokio::sync::watch;

use crate::key_file;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The keys that a daemon has, and what it knows of its key file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldKeys {
    /// The keys that the daemon uses.
    pub keys: Keyring,
    /// What the file had when it could last be read.
    in_file: Keyring,
    /// True while the file cannot be read, or has no keys.
    pub is_file_broken: bool,
}

/// Which kind of daemon follows a key file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A donor accepts just the keys in its file.
    Donor,
    /// A borrower whose file suddenly has none of its keys also goes on trying those keys. The
    /// file may be a mistake, and a host that lost its swap would freeze.
    Borrower,
}

impl HeldKeys {
    /// The state of a daemon that has just read `keys` from its file.
    pub fn new(keys: Keyring) -> Self {
        Self { in_file: keys.clone(), keys, is_file_broken: false }
    }

    /// Follows the file at `path` until the returned receiver is dropped. A thread of its own reads
    /// the file, because that can wait for a disk or for swap. A daemon that has started without a
    /// key stays so.
    pub fn follow(self, path: PathBuf, role: Role) -> io::Result<watch::Receiver<Self>> {
        let (sender, receiver) = watch::channel(self.clone());
        if self.keys.is_public() {
            return Ok(receiver);
        }
        harden::spawn("keys", move || {
            harden::set_reach_into_reserve(false);
            let (mut held, mut has_failed) = (self, false);
            while !sender.is_closed() {
                thread::sleep(POLL_INTERVAL);
                let outcome = match key_file::read(&path) {
                    Ok(keys) if keys.is_public() => Err(format!("{path:?} has a key of zeros")),
                    outcome => outcome.map_err(|error| error.to_string()),
                };
                // One failure is not reported, since the file may just be being copied.
                let had_failed = std::mem::replace(&mut has_failed, outcome.is_err());
                match outcome {
                    Ok(keys) => held.adopt(keys, role),
                    Err(error) if had_failed && !held.is_file_broken => {
                        log::warn!("the keys in memory stay in use, because {error}");
                        held.is_file_broken = true;
                    }
                    Err(_) => {}
                }
                if *sender.borrow() != held {
                    sender.send_replace(held.clone());
                }
            }
        })?;
        Ok(receiver)
    }

    fn adopt(&mut self, in_file: Keyring, role: Role) {
        if std::mem::take(&mut self.is_file_broken) {
            log::info!("the key file can be read again");
        }
        if in_file == self.in_file {
            return;
        }
        let mut keys = in_file.clone();
        if !in_file.meets(&self.keys) {
            log::warn!(
                "the key file has none of the keys that it had, so hosts with those may be cut off. \
                 If that is a mistake, copy the file from another host"
            );
            if role == Role::Borrower {
                // Any of them may be the one that works. If there are too many, the first ones go:
                // after an earlier wrong file, those are that file's.
                for key in Vec::from_iter(self.keys.iter()).into_iter().rev() {
                    keys = keys.clone().with_added(key.clone()).unwrap_or(keys);
                }
            }
        }
        log::info!("the key file has changed: {}", describe(&keys.fingerprints()));
        (self.keys, self.in_file) = (keys, in_file);
    }
}

/// Says which of `keys` is in use, which is the first, and which others are accepted.
pub fn describe(keys: &[Fingerprint]) -> String {
    match &Vec::from_iter(keys.iter().map(Fingerprint::to_string))[..] {
        [] => "there is no key".to_owned(),
        [only] => format!("key {only} is the only one"),
        [first, rest @ ..] => {
            format!("key {first} is in use, and {} accepted too", rest.join(", "))
        }
    }
}

#[cfg(test)]
mod tests {
    use swapmeet_protocol::Key;

    use super::*;

    #[test]
    fn only_a_borrower_keeps_its_keys_beside_a_file_that_has_none_in_common() {
        let [old, new] = [(); 2].map(|()| Keyring::from(Key::random()));
        let old = old.with_added(Key::random()).unwrap();
        for role in [Role::Donor, Role::Borrower] {
            let mut held = HeldKeys::new(old.clone());
            (0..2).for_each(|_| held.adopt(new.clone(), role));
            assert_eq!(held.keys.in_use(), new.in_use());
            for key in old.iter() {
                assert_eq!(held.keys.meets(&key.clone().into()), role == Role::Borrower);
            }
            held.adopt(old.clone(), role);
            assert_eq!(held.keys, old);
        }
    }
}
