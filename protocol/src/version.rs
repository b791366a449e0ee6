//! Versions of the wire protocol, and how two peers agree on one.
//!
//! Every release speaks every version up to its own. Two peers use the lower of their newest
//! versions, so a pool can be upgraded and rolled back one host at a time.
//!
//! | Version | Adds |
//! |---|---|
//! | 1 | Everything else |
//! | 2 | Peers announce their versions. `Request::Inspect`. `Layout::Extended` |
//! | 3 | `Layout::Packed`. `Kind::Scratch`. A read of any range of bytes over TCP |
//! | 4 | `Request::WriterVersion`. A record can lengthen a slab. A borrower resumes after a tender |
//! | 5 | Peers send a `Greeting`. `Request::Report` and `Request::Accounts` |
//!
//! Version 1 has no place for an announcement, so each format puts it where a program of version 1
//! does not look: see `channel` and `datagram`. A peer that announces nothing speaks version 1.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One version of the control messages, the gossip and the TCP data connection together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u16);

impl Version {
    /// The first version, which every release speaks.
    pub const FIRST: Self = Self(1);
    /// The newest version that this build speaks.
    pub const NEWEST: Self = Self(5);

    /// The version to use with a peer that has announced this one as its newest.
    pub fn agreed(self) -> Self {
        self.clamp(Self::FIRST, Self::NEWEST)
    }

    /// Whether this build speaks this version.
    pub fn is_known(self) -> bool {
        self == self.agreed()
    }
}

impl Default for Version {
    fn default() -> Self {
        Self::FIRST
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
