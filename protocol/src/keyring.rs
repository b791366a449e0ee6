//! The keys that a host accepts while its pool changes keys, and their form in a file.
//!
//! A file with one key is that key's line alone, which is version 1. A file with more is version 2,
//! and lists them from the oldest to the newest:
//!
//! ```text
//! swapmeet-keys-v2 2
//! use swapmeet-key-v1:…
//! accept swapmeet-key-v1:…
//! ```
//!
//! The number is that of the keys. Without it, a file that was still being copied could pass for
//! one from which a key has been retired.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::key::{BadKey, Fingerprint, Key};
use crate::limits::MAX_KEYS;

const HEADING: &str = "swapmeet-keys-v2";
const IN_USE: &str = "use";
const ACCEPTED: &str = "accept";

/// One or more keys. A host accepts them all, and tries the one *in use* first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Keyring {
    /// The keys, from the oldest to the newest.
    keys: Vec<Key>,
    in_use: usize,
}

/// Text that does not hold a [`Keyring`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadKeyring {
    /// One of the keys is malformed.
    #[error(transparent)]
    Key(#[from] BadKey),
    /// The text has the heading of a list of keys, but the list is not whole.
    #[error(
        "after `{HEADING}` and a number come that many keys, one after `{IN_USE}` and the others \
         after `{ACCEPTED}`"
    )]
    List,
}

impl Keyring {
    /// The keyring of a program that was given no key. See [`Key::NONE`].
    pub fn none() -> Self {
        Key::NONE.into()
    }

    /// True if the key that everybody knows is accepted, which is safe only on loopback.
    pub fn is_public(&self) -> bool {
        self.keys.contains(&Key::NONE)
    }

    /// The key that this host tries first.
    pub fn in_use(&self) -> &Key {
        &self.keys[self.in_use]
    }

    /// The key that was added last.
    pub fn newest(&self) -> &Key {
        &self.keys[self.keys.len() - 1]
    }

    /// Every key: the one in use, and then the others from the newest to the oldest.
    pub fn iter(&self) -> impl Iterator<Item = &Key> {
        let others = self.keys.iter().rev().filter(|&key| key != self.in_use());
        [self.in_use()].into_iter().chain(others)
    }

    /// The fingerprint of each key, in the order of [`Self::iter`].
    pub fn fingerprints(&self) -> Vec<Fingerprint> {
        self.iter().map(Key::fingerprint).collect()
    }

    /// True if a host with these keys and one with the `other` keys can talk to each other.
    pub fn meets(&self, other: &Self) -> bool {
        self.keys.iter().any(|key| other.keys.contains(key))
    }

    /// These keys and `key`, which becomes the newest. `None` if that would be too many.
    pub fn with_added(mut self, key: Key) -> Option<Self> {
        self.keys.push(key);
        (self.keys.len() <= MAX_KEYS).then_some(self)
    }

    /// These keys, with the newest in use.
    pub fn promoted(self) -> Self {
        Self { in_use: self.keys.len() - 1, ..self }
    }

    /// Only the key in use.
    pub fn retired(self) -> Self {
        self.in_use().clone().into()
    }

    /// The contents of a key file.
    pub fn to_text(&self) -> String {
        if let [only] = &self.keys[..] {
            return only.to_text();
        }
        let line = |(place, key): (usize, &Key)| {
            format!("{} {}", if place == self.in_use { IN_USE } else { ACCEPTED }, key.to_text())
        };
        let lines = String::from_iter(self.keys.iter().enumerate().map(line));
        format!("{HEADING} {}\n{lines}", self.keys.len())
    }
}

impl From<Key> for Keyring {
    fn from(key: Key) -> Self {
        Self { keys: vec![key], in_use: 0 }
    }
}

impl From<Keyring> for String {
    fn from(keys: Keyring) -> Self {
        keys.to_text()
    }
}

impl TryFrom<String> for Keyring {
    type Error = BadKeyring;

    fn try_from(text: String) -> Result<Self, BadKeyring> {
        text.parse()
    }
}

impl FromStr for Keyring {
    type Err = BadKeyring;

    fn from_str(text: &str) -> Result<Self, BadKeyring> {
        let words = Vec::from_iter(text.trim_start_matches('\u{feff}').split_whitespace());
        let [HEADING, count, list @ ..] = &words[..] else {
            return Ok(text.parse::<Key>()?.into());
        };
        let (mut keys, mut in_use) = (Vec::new(), Vec::new());
        for entry in list.chunks(2) {
            let [role @ (IN_USE | ACCEPTED), key] = *entry else { return Err(BadKeyring::List) };
            in_use.extend((role == IN_USE).then_some(keys.len()));
            keys.push(key.parse()?);
        }
        match in_use[..] {
            [in_use] if count.parse() == Ok(keys.len()) && keys.len() <= MAX_KEYS => {
                Ok(Self { keys, in_use })
            }
            _ => Err(BadKeyring::List),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_2: &str = include_str!("keys-version-2.txt");

    fn key(digits: &str) -> Key {
        format!("swapmeet-key-v1:{}", digits.repeat(32)).parse().unwrap()
    }

    #[test]
    fn a_rotation_goes_from_a_file_of_version_1_to_another() {
        let [old, new] = ["0f", "a5"].map(key);
        let added = old.to_text().parse::<Keyring>().unwrap().with_added(new.clone()).unwrap();
        assert_eq!(added.to_text(), VERSION_2);
        assert_eq!(added.fingerprints(), [&old, &new].map(Key::fingerprint));
        assert_eq!(added.clone().retired().to_text(), old.to_text());
        let promoted: Keyring = added.promoted().to_text().parse().unwrap();
        assert_eq!(promoted.fingerprints(), [&new, &old].map(Key::fingerprint));
        assert_eq!(promoted.retired().to_text(), new.to_text());
    }

    #[test]
    fn a_file_survives_the_editors_that_it_passes_through() {
        let edited = format!("\u{feff}{}\r\n", VERSION_2.replace('\n', " \r\n\t"));
        for text in [&edited, VERSION_2.trim()] {
            assert_eq!(text.parse::<Keyring>().unwrap().to_text(), VERSION_2);
        }
    }

    #[test]
    fn no_part_of_a_file_passes_for_a_file() {
        for end in 0..VERSION_2.trim().len() {
            assert!(VERSION_2[..end].parse::<Keyring>().is_err(), "{}", &VERSION_2[..end]);
        }
        for text in [VERSION_2.replace("accept", "use"), VERSION_2.replace("use", "accept")] {
            assert_eq!(text.parse::<Keyring>(), Err(BadKeyring::List));
        }
    }
}
