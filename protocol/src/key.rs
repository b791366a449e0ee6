//! One key of a pool, its form as text, and its fingerprint.

use std::fmt;
use std::str::FromStr;

use blake2::Blake2sMac256;
use blake2::digest::{KeyInit, Mac};
use serde::{Deserialize, Serialize};

use crate::ids::random_bytes;

const PREFIX: &str = "swapmeet-key-v1:";

/// The secret that every member of a pool shares.
#[derive(Clone, PartialEq, Eq)]
pub struct Key([u8; 32]);

/// Tells keys apart in reports, and gives nothing of a key away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Fingerprint(pub [u8; 4]);

/// Text that does not hold a key.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a key is `{PREFIX}` and 64 hexadecimal digits")]
pub struct BadKey;

impl Key {
    /// The all-zero key that programs use when they were given none. Everybody knows this key, so
    /// it is for loopback only.
    pub const NONE: Self = Self([0; 32]);

    /// A new secret.
    pub fn random() -> Self {
        Self(random_bytes())
    }

    /// The contents of a key file that has only this key.
    pub fn to_text(&self) -> String {
        format!("{PREFIX}{}\n", hex::encode(self.0))
    }

    /// The short name by which reports show this key.
    pub fn fingerprint(&self) -> Fingerprint {
        let [a, b, c, d, ..] = self.derive("swapmeet fingerprint");
        Fingerprint([a, b, c, d])
    }

    /// A secret for one `purpose`, which says nothing of this key or of those for other purposes.
    pub(crate) fn derive(&self, purpose: &str) -> [u8; 32] {
        Blake2sMac256::new((&self.0).into()).chain_update(purpose).finalize().into_bytes().into()
    }

    pub(crate) fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl FromStr for Key {
    type Err = BadKey;

    fn from_str(text: &str) -> Result<Self, BadKey> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let digits = text.strip_prefix(PREFIX).ok_or(BadKey)?;
        hex::FromHex::from_hex(digits).map(Self).map_err(|_| BadKey)
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_survives_the_editors_that_it_passes_through() {
        let key = Key::random();
        let line = key.to_text().trim().to_owned();
        for text in [line.clone(), format!("{line}\r\n"), format!("\u{feff}{line}\n\n")] {
            assert_eq!(text.parse(), Ok(key.clone()));
        }
    }

    #[test]
    fn version_1_of_the_file_stays_readable() {
        let text = format!("swapmeet-key-v1:{}\n", "0f".repeat(32));
        assert_eq!(text.parse(), Ok(Key([0x0f; 32])));
    }

    #[test]
    fn anything_else_is_refused() {
        let valid = Key::random().to_text();
        for text in ["", "hunter2", &valid[..40], &valid.replace("v1", "v2")] {
            assert_eq!(text.parse::<Key>(), Err(BadKey));
        }
    }
}
