//! What each end of a control channel says about itself, with its first message.

use serde::{Deserialize, Serialize};

use crate::{Fingerprint, Keyring, Name};

/// The release of a program that sends no [`Greeting`].
pub const FIRST_RELEASE: &str = "0.1.0";

/// This program's release. A packager can name a build of its own by setting `SWAPMEET_RELEASE`.
pub const RELEASE: &str = match option_env!("SWAPMEET_RELEASE") {
    Some(release) => release,
    None => env!("CARGO_PKG_VERSION"),
};

/// Who is at one end of a control channel. Any holder of the key could lie here, so it serves
/// accounts and logs, and never decides who may write. Added in version 5.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    /// The sender's host name, or a donor's own name.
    pub host: Name,
    /// The sender's [`RELEASE`].
    pub release: Name,
    /// The keys that the sender accepts, the one in use first.
    pub keys: Vec<Fingerprint>,
    /// A donor's `--per-host`, if it has one.
    pub per_host_bytes: Option<u64>,
}

impl Greeting {
    /// The greeting of this program, on `host` and with `keys`.
    pub fn new(host: Name, keys: &Keyring) -> Self {
        let (release, keys) = (Name::lossy(RELEASE), keys.fingerprints());
        Self { host, release, keys, per_host_bytes: None }
    }
}
