//! What a borrower asks of a donor, and what it is told.
//!
//! Messages are encoded by `postcard`, which numbers variants and fields by their place. Any change
//! other than a new last variant needs a new [`PROTOCOL_VERSION`](crate::limits::PROTOCOL_VERSION).

use serde::{Deserialize, Serialize};

use crate::{Bytes, Incarnation, Name, Token, VolumeId};

/// Each request gets one [`Reply`]: the one named here, or [`Reply::Refused`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Who are you? [`Reply::Donor`].
    Describe,
    /// Start a volume. Until it is committed, it lasts only as long as this control channel, so a
    /// borrower that gives up leaves nothing behind. [`Reply::Done`].
    Open {
        /// The new volume.
        volume: VolumeId,
        /// What the pool calls it.
        name: Name,
    },
    /// Lend a slab of locked, zeroed memory. [`Reply::Granted`].
    Grant {
        /// Its holder.
        volume: VolumeId,
        /// Its number in the volume.
        slab: u32,
        /// Its size, in whole pages.
        bytes: u64,
    },
    /// Keep the volume until it is released. [`Reply::Done`].
    Commit(VolumeId),
    /// Fence a queue's data connection, if it has one, and admit a new one. [`Reply::Ticket`].
    Connect {
        /// The volume whose slabs the connection may reach.
        volume: VolumeId,
        /// The borrower's queue.
        queue: u16,
    },
    /// Fence all the volume's connections and free its slabs. [`Reply::Done`].
    Release(VolumeId),
}

/// A donor's answer to a [`Request`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// It will not, and why.
    Refused(Refusal),
    /// It has.
    Done,
    /// Who it is.
    Donor(DonorInfo),
    /// Where the slab is.
    Granted(Region),
    /// The old connection is fenced, and this admits the next.
    Ticket(Ticket),
}

/// A donor's account of itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DonorInfo {
    /// What people call it.
    pub name: Name,
    /// Donors in one zone are expected to fail together.
    pub zone: Name,
    /// This run of its memserver.
    pub incarnation: Incarnation,
    /// The most that it lends.
    pub lend_bytes: u64,
    /// What it has lent.
    pub held_bytes: u64,
    /// What it would lend now, which is less than the difference if its host is short.
    pub free_bytes: u64,
}

/// Memory on a donor, as a data connection names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    /// Its first byte.
    pub address: u64,
    /// Opens it, on the connections of the volume that holds it and on no others.
    pub key: u32,
}

/// What a borrower needs to make one data connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    /// Shown on connecting.
    pub token: Token,
    /// The RDMA connection manager's port, at the control channel's address.
    pub port: u16,
    /// How many READs the donor's device serves at once.
    pub read_depth: u8,
    /// A page of no meaning, for probes.
    pub scratch: Region,
}

/// Why a donor will not do as asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// It has never held the volume, or has freed it.
    #[error("it does not hold this volume")]
    NoSuchVolume,
    /// The slab would take it past its limit.
    #[error("it has only {} left to lend", Bytes(*.free_bytes))]
    Full {
        /// What it has left.
        free_bytes: u64,
    },
    /// It has been told to stop.
    #[error("it is stopping, and takes no new slabs")]
    Stopping,
    /// The request breaks a limit, or repeats one that it has carried out.
    #[error("the request is outside the protocol's limits")]
    Invalid,
    /// Its host or its device failed it.
    #[error("{}", printable(.0))]
    Failed(String),
}

/// Text from another machine must not be able to drive a terminal or forge a log line.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

impl Region {
    /// The same memory, from `bytes` further in.
    pub fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}
