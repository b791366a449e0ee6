//! What a borrower asks of a donor, and what it is told.
//!
//! Messages are encoded by `postcard`, which numbers variants and fields by their place. So a
//! released variant never changes. A new one goes last, under a new [`Version`], and is entered in
//! [`Request::version`] or [`Reply::for_version`], so that no older peer is ever sent it.

#[cfg(test)]
mod tests;

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::limits::DEAD_SILENCE;
use crate::{
    Advert, Bytes, Demand, Host, Incarnation, Kind, Name, Price, Record, Serial, Token, Version,
    VolumeId,
};

/// Each request gets one [`Reply`]: the one named here, or [`Reply::Refused`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Who are you? [`Reply::Donor`].
    Describe,
    /// Here are the members that I know, if I am one. Which do you? [`Reply::Members`].
    Meet(Vec<Member>),
    /// Which volumes do you hold? [`Reply::Volumes`].
    List,
    /// [`Reply::Record`].
    Fetch(VolumeId),
    /// Let nobody else create a volume of this name while this channel lasts. [`Reply::Done`].
    Reserve(Name),
    /// Start a volume. Until it is committed, it lasts only as long as this channel, so a borrower
    /// that gives up leaves nothing behind. [`Reply::Done`].
    Open(VolumeId),
    /// Lend a slab of locked, zeroed memory, or say where it is already. [`Reply::Granted`].
    Grant {
        /// Its holder.
        volume: VolumeId,
        /// Its number in the volume.
        slab: u32,
        /// Its size, in whole pages.
        bytes: u64,
        /// That of the holder's latest record. Only a later one can take the slab away again.
        sequence: Serial,
        /// What it is worth to a cache, or to swap that is growing. Any other need is firm.
        bid: Price,
    },
    /// Replace an older record, fence any writer that this one ends, and free the slabs that it
    /// does not have here. If it does not list this donor, free the volume. [`Reply::Done`].
    Store(Record),
    /// Keep the volume until it is released, and lock it. [`Reply::Done`].
    Commit(VolumeId),
    /// Let nobody else lock the volume while this channel lasts. [`Reply::Account`].
    Lock(VolumeId),
    /// Fence a queue's data connection, if it has one, and admit a new one. [`Reply::Ticket`].
    Connect {
        /// The volume whose slabs the connection may reach.
        volume: VolumeId,
        /// The writer's. Earlier writers are fenced, and a later one refuses this.
        generation: Serial,
        /// The borrower's queue.
        queue: u16,
    },
    /// Keep a slab's checksums for the volume's next writer. [`Reply::Done`].
    SaveChecksums {
        /// The slab's holder.
        volume: VolumeId,
        /// The writer's.
        generation: Serial,
        /// Its number in the volume.
        slab: u32,
        /// In a form that only borrowers read.
        table: Vec<u8>,
    },
    /// [`Reply::Checksums`].
    LoadChecksums {
        /// The slab's holder.
        volume: VolumeId,
        /// Its number in the volume.
        slab: u32,
    },
    /// Fence all the volume's connections and free its slabs. [`Reply::Done`].
    Release(VolumeId),
    /// Become a donor of a volume that exists already, with no slabs yet. [`Reply::Done`].
    Enlist(Record),
    /// The volume's writer is alive, and wants to know how this donor is. [`Reply::Donor`].
    Renew {
        /// The volume.
        volume: VolumeId,
        /// The writer's.
        generation: Serial,
        /// Keep this room from those who bid less, for the next few seconds.
        demand: Option<Demand>,
    },
    /// Release swap whose host has rebooted, unless its writer is still heard. [`Reply::Done`].
    Reclaim(VolumeId),
    /// Lend this many bytes from now on, and stop draining. [`Reply::Done`].
    Lend(u64),
    /// Take no new slabs, and have borrowers move theirs away. [`Reply::Done`].
    Drain,
    /// This other donor is gone for good: it has left, or the user says that it is dead. [`Reply::Done`].
    Forget(Incarnation),
    /// Cut off every writer so far, for the holder of the lock. [`Reply::Account`].
    Fence {
        /// The volume.
        volume: VolumeId,
        /// It must be higher than any that this donor has seen.
        claim: u64,
        /// What to tell those writers.
        host: Name,
    },
    /// Free the volume if it is here, and remember that it is no more. [`Reply::Done`].
    Delete(VolumeId),
    /// Here are volumes that I know to be deleted. Which do you? [`Reply::Deleted`].
    Deleted(Vec<VolumeId>),
    /// Hold a cache for as long as this channel lasts, on these terms. [`Reply::Traded`].
    Trade {
        /// It lists no donors and no slabs.
        cache: Record,
        /// The slabs that it believes it has here. Free any others.
        kept: Vec<u32>,
        /// What it would lose with the first of them to be taken, the second, and so on.
        reserves: Vec<Price>,
    },
    /// Are the writers of your volumes alive? It takes no lock. [`Reply::Inspections`]. Version 2.
    Inspect,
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
    /// All the members that it knows, itself first.
    Members(Vec<Member>),
    /// Its caches and its committed volumes.
    Volumes(Vec<Listing>),
    /// The newest record that it has been given.
    Record(Record),
    /// Where the slab is.
    Granted(RemoteAddr),
    /// The old connection is fenced, and this admits the next.
    Ticket(Ticket),
    /// The table that was saved last, or nothing.
    Checksums(Vec<u8>),
    /// How the volume stands here.
    Account(Account),
    /// The latest volumes that it knows to be deleted.
    Deleted(Vec<VolumeId>),
    /// How things stand for a cache.
    Traded {
        /// Its price is that for this cache.
        donor: DonorInfo,
        /// Those of its slabs that have been taken.
        lost: Vec<u32>,
    },
    /// One for each volume that it lists.
    Inspections(Vec<Inspection>),
}

/// How a volume stands on one donor, without its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inspection {
    /// Its id.
    pub volume: VolumeId,
    /// That of the newest record that the donor has.
    pub sequence: Serial,
    /// How long it is since the writer was heard.
    pub silence: Duration,
    /// Whether the writer's control channel is still open.
    pub is_connected: bool,
}

/// What a donor knows of a volume and its writer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// The newest that it has been given.
    pub record: Record,
    /// The highest that it has seen.
    pub claim: u64,
    /// How long it is since the writer was heard.
    pub silence: Duration,
    /// Whether the writer's control channel is still open.
    pub is_connected: bool,
}

/// One run of a memserver, and where to find it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// What people call it.
    pub name: Name,
    /// Donors in one zone are expected to fail together.
    pub zone: Name,
    /// For control channels, TCP data and gossip.
    pub address: SocketAddr,
    /// Tells this run from others.
    pub incarnation: Incarnation,
}

/// A donor, as gossip knows it. That is advice, and changes nothing about its copies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Which donor.
    pub identity: Identity,
    /// Of two members with one address, the one with the higher epoch counts.
    pub epoch: u64,
    /// Whether it answers gossip.
    pub is_up: bool,
}

/// Enough of a [`Record`] to find the newest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// Its id.
    pub volume: VolumeId,
    /// Its name in the pool.
    pub name: Name,
    /// What it is for.
    pub kind: Kind,
    /// The record's.
    pub sequence: Serial,
    /// Where the record says that it is attached.
    pub host: Option<Host>,
}

/// A donor's account of itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DonorInfo {
    /// Who it is.
    pub identity: Identity,
    /// Whether it wants its memory back.
    pub duty: Duty,
    /// The most that it lends.
    pub lend_bytes: u64,
    /// What it has lent.
    pub held_bytes: u64,
    /// What it would lend a firm volume now, counting what it would take from caches.
    pub free_bytes: u64,
    /// What it must have back, to keep to its limit and its host's floor.
    pub excess_bytes: u64,
    /// What it would like back each second, where others have it cheaper.
    pub wish_bytes: u64,
    /// What a GiB is worth to its own host.
    pub ask: Price,
    /// What a cache must bid for its next slab.
    pub price: Price,
    /// The cheapest other donors that it has heard of.
    pub leads: Vec<Advert>,
    /// The latest donors that it has been told are dead for good.
    pub forgotten: Vec<Incarnation>,
}

/// Whether a donor wants its memory back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Duty {
    /// Only what it holds beyond its limit.
    Lending,
    /// All of it, by moving.
    Draining,
    /// All of it. A copy that cannot move may be dropped, if it is not the last.
    Stopping,
}

/// Memory on a donor, as a data connection names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteAddr {
    /// Its first byte.
    pub address: u64,
    /// Opens it, on the connections of the volume that holds it and on no others.
    pub key: u32,
}

/// What a borrower needs to make one data connection, by either transport.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    /// Shown on connecting.
    pub token: Token,
    /// The way in by RDMA, or why there is none.
    pub rdma: Result<RdmaPort, PeerText>,
    /// Whether there is one by TCP, at the control channel's own port.
    pub has_tcp: bool,
}

/// Where a volume's RDMA connections go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RdmaPort {
    /// The RDMA connection manager's port, at the control channel's address.
    pub port: u16,
    /// How many READs the donor's device serves at once.
    pub read_depth: u8,
    /// A page of no meaning, for probes.
    pub scratch: RemoteAddr,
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
    /// It has been told to drain or to stop.
    #[error("it is draining or stopping")]
    Stopping,
    /// The request breaks a limit, or repeats one that it has carried out.
    #[error("the request is outside the protocol's limits")]
    Invalid,
    /// Another control channel has the lock or the name.
    #[error("another command is at work on the volume")]
    Busy,
    /// It holds a named volume of that name.
    #[error("it holds a volume of this name")]
    NameTaken,
    /// It has seen a later record, or a later worker of the same host.
    #[error("the request has been overtaken by a later one")]
    Outdated,
    /// Its host or its device failed it.
    #[error("{0}")]
    Failed(PeerText),
    /// It has seen a later claim, by this host.
    #[error("the volume has been taken over by {0}")]
    TakenOver(Name),
    /// It remembers the volume's end.
    #[error("the volume has been deleted")]
    Deleted,
    /// It takes a bid of this much.
    #[error("others value its memory more")]
    Outbid(Price),
}

/// Words from another machine, which must not be able to drive a terminal or forge a log line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerText(pub String);

impl Inspection {
    /// Whether the volume's writer is alive and running, as far as this donor can tell.
    pub fn is_served(&self) -> bool {
        self.is_connected && self.silence < DEAD_SILENCE
    }
}

impl Request {
    /// The oldest version in which a donor can understand it.
    pub fn version(&self) -> Version {
        match self {
            Self::Inspect => Version(2),
            Self::Store(record) | Self::Enlist(record) | Self::Trade { cache: record, .. } => {
                record.version()
            }
            _ => Version::FIRST,
        }
    }
}

impl Reply {
    /// The form of it that a peer which speaks `version` can decode.
    pub fn for_version(mut self, version: Version) -> Self {
        if let Self::Record(record) | Self::Account(Account { record, .. }) = &mut self
            && record.version() > version
        {
            record.layout = record.layout.stand_in();
        }
        self
    }
}

impl fmt::Display for PeerText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.replace(char::is_control, " "))
    }
}

impl DonorInfo {
    /// What gossip says of it.
    pub fn advert(&self) -> Advert {
        let &Self { ask, price, free_bytes, .. } = self;
        Advert { donor: self.identity.clone(), ask, price, free_bytes, age: Duration::ZERO }
    }
}

impl Identity {
    /// Whether this is what `old` became by restarting. If so, all that `old` held is gone.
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

impl RemoteAddr {
    /// The same memory, from `bytes` further in.
    pub fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}
