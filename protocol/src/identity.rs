//! How a donor is identified in records, messages and gossip.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{Incarnation, Name};

/// One memserver process, from its start to its exit, and where to find it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The name by which users know the donor.
    pub name: Name,
    /// Donors in one zone are expected to fail together.
    pub zone: Name,
    /// Where the donor listens for control channels, TCP data connections and gossip.
    pub address: SocketAddr,
    /// Distinguishes this run of the memserver from earlier and later ones.
    pub incarnation: Incarnation,
}

impl Identity {
    /// Whether this donor is `old` after a restart. If so, every slab that `old` held is gone.
    pub fn succeeds(&self, old: &Self) -> bool {
        (&self.name, self.address) == (&old.name, old.address)
            && self.incarnation != old.incarnation
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.name, self.address)
    }
}
