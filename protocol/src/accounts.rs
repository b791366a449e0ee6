//! What a donor knows of who uses its memory, and for how much data. Added in version 5.

use serde::{Deserialize, Serialize};

use crate::{Fingerprint, Greeting, Name, VolumeId};

/// A donor's answer to [`Request::Accounts`](crate::Request::Accounts).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Accounts {
    /// One entry for each volume that holds memory on the donor, or may come to.
    pub volumes: Vec<Account>,
    /// Each host that has a connection to the donor, once for each key that it has made one with.
    pub connections: Vec<(Name, Fingerprint)>,
    /// True if the donor cannot read its key file, and goes on with the keys in its memory.
    pub is_key_file_broken: bool,
}

/// One volume's use of one donor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// The volume's id.
    pub volume: VolumeId,
    /// The memory that the volume holds on this donor.
    pub held_bytes: u64,
    /// True if the donor may take that memory back at will, as it may a cache's.
    pub is_revocable: bool,
    /// Whose the volume is, and what it stores.
    pub usage: Usage,
    /// The greeting of the volume's writer, while that is connected and if it has sent one.
    pub writer: Option<Greeting>,
}

/// What a volume's writer reports to its donors, which cannot see that for themselves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The host against whose `--per-host` share the volume counts: its latest borrower, or else
    /// the host that has created it.
    pub owner: Name,
    /// The data in the whole volume, before compression and copies. `None` if that is not known.
    pub stored_bytes: Option<u64>,
}

impl Accounts {
    /// The memory that `host` holds on the donor, and that the donor may not take back at will.
    pub fn firm_bytes_of(&self, host: &Name) -> u64 {
        let own = self.volumes.iter().filter(|it| it.usage.owner == *host && !it.is_revocable);
        own.map(|it| it.held_bytes).fold(0, u64::saturating_add)
    }
}
