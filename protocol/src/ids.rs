//! Random identifiers.

use serde::{Deserialize, Serialize};

/// Identifies one volume across the pool. An id is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VolumeId(pub [u8; 16]);

/// Identifies one run of a daemon, from its start to its exit. A restarted donor has lost its
/// slabs, and gets a new incarnation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Incarnation(pub [u8; 16]);

/// A random secret that admits one data connection to a donor, once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Token(pub [u8; 16]);

impl VolumeId {
    /// An id that nobody has used.
    pub fn random() -> Self {
        Self(random_bytes())
    }
}

impl Incarnation {
    /// An id that nobody has used.
    pub fn random() -> Self {
        Self(random_bytes())
    }
}

impl Token {
    /// A token that nobody can guess.
    pub fn random() -> Self {
        Self(random_bytes())
    }
}

pub(crate) fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("getrandom(2) does not fail once the kernel has booted");
    bytes
}
