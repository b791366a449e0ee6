//! The control messages: the requests that a donor serves, and its replies.
//!
//! Messages are encoded by `postcard`, which identifies variants and fields by their position. So a
//! released variant never changes. A new one goes last, under a new [`Version`], and is entered in
//! [`Request::version`] or [`Reply::for_version`], so that no older peer is ever sent it.

#[cfg(test)]
pub(crate) mod tests;

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::limits::DEAD_SILENCE;
use crate::{
    Accounts, Advert, Bytes, Demand, Host, Identity, Incarnation, Kind, Name, Price, Record,
    RemoteAddr, Serial, Token, Usage, Version, VolumeId,
};

/// A request to a donor. Each gets one [`Reply`]: the one that its variant names, or
/// [`Reply::Refused`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Asks for the donor's identity, capacity and prices. Reply: [`Reply::Donor`].
    Describe,
    /// Exchanges lists of the pool's members. A sender that is not a donor sends an empty list.
    /// Reply: [`Reply::Members`].
    Meet(Vec<Member>),
    /// Asks which volumes the donor holds. Reply: [`Reply::Volumes`].
    List,
    /// Asks for the donor's newest [`Record`] of a volume. Reply: [`Reply::Record`].
    Fetch(VolumeId),
    /// Reserves a volume name, so that no other channel can reserve it while this channel is open.
    /// Reply: [`Reply::Done`].
    Reserve(Name),
    /// Starts a new volume on the donor. Until [`Request::Commit`], the volume lasts only as long
    /// as this channel, so a borrower that gives up leaves nothing behind. Reply: [`Reply::Done`].
    Open(VolumeId),
    /// Asks for a slab of locked, zeroed memory. If the volume already has the slab on this donor,
    /// the reply repeats its address. Reply: [`Reply::Granted`].
    Grant {
        /// The volume that will hold the slab.
        volume: VolumeId,
        /// The slab's number in the volume.
        slab: u32,
        /// The slab's size, a multiple of the page size.
        bytes: u64,
        /// The sequence number of the volume's latest record. Only a later record can free the
        /// slab, so a delayed older record cannot undo the grant.
        sequence: Serial,
        /// What the slab is worth to a cache, or to swap that is growing. Every other grant bids
        /// [`Price::FIRM`].
        bid: Price,
    },
    /// Replaces the donor's record of a volume with a newer one. The donor fences any writer that
    /// the record supersedes, and frees the slabs that the record does not place on it. If the
    /// record does not list the donor at all, the donor frees the volume. Reply: [`Reply::Done`].
    ///
    /// From version 4, a record can lengthen a slab. The longer one is first granted under the
    /// number after the record's last slab. A record that gives its address to the shorter one has
    /// the donor copy the data into it, and free the shorter one.
    Store(Record),
    /// Makes an opened volume outlast this channel, until it is released, and takes its lock.
    /// Reply: [`Reply::Done`].
    Commit(VolumeId),
    /// Takes a volume's lock, which no other channel can take while this one is open. Reply:
    /// [`Reply::VolumeState`].
    Lock(VolumeId),
    /// Fences a queue's data connection, if it has one, and issues a [`Ticket`] that admits a new
    /// one. Reply: [`Reply::Ticket`].
    Connect {
        /// The volume whose slabs the connection may reach.
        volume: VolumeId,
        /// The number that identifies the sender as the volume's writer ([`Record::generation`]).
        /// The donor fences earlier generations, and refuses the request if it has seen a later
        /// one.
        generation: Serial,
        /// The borrower's queue.
        queue: u16,
    },
    /// Stores a slab's checksums on the donor, for the volume's next writer. Reply:
    /// [`Reply::Done`].
    SaveChecksums {
        /// The volume that holds the slab.
        volume: VolumeId,
        /// The number that identifies the sender as the volume's writer ([`Record::generation`]).
        generation: Serial,
        /// The slab's number in the volume.
        slab: u32,
        /// The encoded checksums. Only borrowers interpret these bytes.
        table: Vec<u8>,
    },
    /// Asks for the checksums that were last saved for a slab. Reply: [`Reply::Checksums`].
    LoadChecksums {
        /// The volume that holds the slab.
        volume: VolumeId,
        /// The slab's number in the volume.
        slab: u32,
    },
    /// Fences all of a volume's connections and frees its slabs. Reply: [`Reply::Done`].
    Release(VolumeId),
    /// Adds the donor to a volume that exists already, with no slabs yet. Reply: [`Reply::Done`].
    Enlist(Record),
    /// The writer's heartbeat: renews the volume's lease, and asks for the donor's state. Reply:
    /// [`Reply::Donor`].
    Renew {
        /// The volume.
        volume: VolumeId,
        /// The number that identifies the sender as the volume's writer ([`Record::generation`]).
        generation: Serial,
        /// Room that swap is waiting to grow into. For the next few seconds, the donor withholds
        /// that room from swap that bids less.
        demand: Option<Demand>,
    },
    /// Releases swap or scratch whose host has rebooted, unless the donor still hears from its
    /// writer. Reply: [`Reply::Done`].
    Reclaim(VolumeId),
    /// Sets the most bytes that the donor lends, and ends any drain. Reply: [`Reply::Done`].
    Lend(u64),
    /// Has the donor grant no new slabs, and ask borrowers to move theirs away. Reply:
    /// [`Reply::Done`].
    Drain,
    /// Reports that another donor is gone for good: it has left the pool, or the user says that it
    /// is dead. Reply: [`Reply::Done`].
    Forget(Incarnation),
    /// Fences all of a volume's writers so far, so that a new one can attach. The sender must hold
    /// the volume's lock. Reply: [`Reply::VolumeState`].
    Fence {
        /// The volume.
        volume: VolumeId,
        /// The new writer's [`Serial::claim`], which must exceed every claim that the donor has
        /// seen for this volume.
        claim: u64,
        /// The new writer's host, which fenced writers are told in [`Refusal::TakenOver`].
        host: Name,
    },
    /// Frees a volume if the donor holds it, and has the donor remember the deletion. Reply:
    /// [`Reply::Done`].
    Delete(VolumeId),
    /// Exchanges lists of deleted volumes. The donor frees any listed volume that it holds. Reply:
    /// [`Reply::Deleted`].
    Deleted(Vec<VolumeId>),
    /// A cache's heartbeat: has the donor hold the cache while this channel is open, and updates
    /// the cache's slabs and prices. Reply: [`Reply::Traded`].
    Trade {
        /// The cache's record, which lists no donors and no slabs.
        cache: Record,
        /// The slabs that the cache believes it has on this donor. The donor frees any others.
        kept: Vec<u32>,
        /// The cache's reserve prices: what it would lose with the first slab taken from it here,
        /// with the second, and so on.
        reserves: Vec<Price>,
    },
    /// Asks whether the writer of each of the donor's volumes is alive, without taking any lock.
    /// Reply: [`Reply::Inspections`]. Added in version 2.
    Inspect,
    /// Asks for the protocol version of the program that stored the donor's record of a volume.
    /// Reply: [`Reply::WriterVersion`]. Added in version 4.
    WriterVersion(VolumeId),
    /// Tells the donor whose a volume is, and how much it stores. Reply: [`Reply::Done`]. Added in
    /// version 5.
    Report {
        /// The volume.
        volume: VolumeId,
        /// The number that identifies the sender as the volume's writer ([`Record::generation`]).
        generation: Serial,
        /// The volume's owner and data.
        usage: Usage,
    },
    /// Asks who uses the donor's memory. Reply: [`Reply::Accounts`]. Added in version 5.
    Accounts,
}

/// A donor's answer to a [`Request`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// The donor refused the request, for this reason.
    Refused(Refusal),
    /// The donor carried out the request.
    Done,
    /// The donor's identity, capacity and prices.
    Donor(DonorInfo),
    /// All the pool's members that the donor knows, starting with itself.
    Members(Vec<Member>),
    /// The donor's caches and committed volumes.
    Volumes(Vec<Listing>),
    /// The donor's newest [`Record`] of the volume.
    Record(Record),
    /// The address of the granted slab.
    Granted(RemoteAddr),
    /// The one-time permission for a queue's next data connection. The queue's old connection is
    /// now fenced.
    Ticket(Ticket),
    /// The slab's last saved checksums. Empty if none were saved.
    Checksums(Vec<u8>),
    /// The donor's record of the volume, and what it knows of the writer.
    VolumeState(VolumeState),
    /// The most recent deleted volumes that the donor knows of.
    Deleted(Vec<VolumeId>),
    /// The answer to [`Request::Trade`].
    Traded {
        /// The donor's state. Its `price` is what this particular cache must bid.
        donor: DonorInfo,
        /// The slabs in the request's `kept` that the donor has taken back.
        lost: Vec<u32>,
    },
    /// One entry for each volume that [`Request::List`] would return.
    Inspections(Vec<Inspection>),
    /// The protocol version of the control channel on which the donor's record came.
    WriterVersion(Version),
    /// Who uses the donor's memory, and with which keys.
    Accounts(Accounts),
}

/// What one donor knows of a volume's writer. Unlike a [`VolumeState`], this omits the record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inspection {
    /// The volume's id.
    pub volume: VolumeId,
    /// The sequence number of the donor's newest record of the volume.
    pub sequence: Serial,
    /// The time since the donor last heard from the writer.
    pub silence: Duration,
    /// Whether the writer's control channel is still open.
    pub is_connected: bool,
}

/// What a donor knows of a volume and its writer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeState {
    /// The donor's newest [`Record`] of the volume.
    pub record: Record,
    /// The highest [`Serial::claim`] that the donor has seen for the volume. Each attach takes a
    /// higher one.
    pub claim: u64,
    /// The time since the donor last heard from the writer.
    pub silence: Duration,
    /// Whether the writer's control channel is still open.
    pub is_connected: bool,
}

/// A donor as gossip sees it. Membership is only advice: a member that is marked down does not lose
/// its copies for that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Which donor.
    pub identity: Identity,
    /// A counter that is raised when the donor rejoins. Of two members with one address, the higher
    /// epoch wins.
    pub epoch: u64,
    /// Whether the donor answers gossip.
    pub is_up: bool,
}

/// A summary of a [`Record`]: enough to identify the volume and find its newest record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// The volume's id.
    pub volume: VolumeId,
    /// The volume's name in the pool.
    pub name: Name,
    /// What the volume is for.
    pub kind: Kind,
    /// The record's sequence number.
    pub sequence: Serial,
    /// The host on which the record says that the volume is attached, if any.
    pub host: Option<Host>,
}

/// A donor's report of its own state, capacity and prices.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DonorInfo {
    /// The donor's name, zone, address and incarnation.
    pub identity: Identity,
    /// Whether the donor is lending, draining or stopping.
    pub duty: Duty,
    /// The most that the donor will lend.
    pub lend_bytes: u64,
    /// The memory that the donor has lent.
    pub held_bytes: u64,
    /// What the donor could lend to swap or a named volume now, counting what it would take from
    /// caches.
    pub free_bytes: u64,
    /// What borrowers must move away for the donor to keep within `lend_bytes` and to keep its
    /// host's `--keep-free` RAM available.
    pub excess_bytes: u64,
    /// What the donor would like back each second because its host is stalling, if other donors can
    /// hold it more cheaply.
    pub wish_bytes: u64,
    /// What a GiB is worth to the donor's own host.
    pub ask: Price,
    /// What a cache must bid for its next slab.
    pub price: Price,
    /// The adverts of the cheapest other donors that this donor has heard of.
    pub adverts: Vec<Advert>,
    /// The most recent donors that this donor has been told are gone for good.
    pub forgotten: Vec<Incarnation>,
}

/// How much of its lent memory a donor wants back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Duty {
    /// The donor lends normally, and wants back only what exceeds its limits.
    Lending,
    /// The donor wants all its memory back. Borrowers move their copies to other donors.
    Draining,
    /// The donor wants all its memory back in order to exit. A copy that cannot move may be
    /// dropped, unless it is the slab's last, or its packed group could not be read without it.
    Stopping,
}

/// What a borrower needs to make one data connection, by either transport.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    /// The one-time secret that the borrower presents when it connects.
    pub token: Token,
    /// Where to connect by RDMA, or why the donor offers no RDMA.
    pub rdma: Result<RdmaPort, PeerText>,
    /// Whether the donor accepts TCP data connections, which go to the control channel's port.
    pub has_tcp: bool,
}

/// Where a volume's RDMA connections go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RdmaPort {
    /// The RDMA connection manager's port, at the control channel's address.
    pub port: u16,
    /// How many READs the donor's device serves at once.
    pub read_depth: u8,
    /// A page on the donor that holds no data, for probes to read and write.
    pub scratch: RemoteAddr,
}

/// Why a donor refused a request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// The donor has never held the volume, or has freed it.
    #[error("it does not hold this volume")]
    NoSuchVolume,
    /// The donor has no room for the slab.
    #[error("it has only {} left to lend", Bytes(*.free_bytes))]
    Full {
        /// The memory that the donor could still lend.
        free_bytes: u64,
    },
    /// The donor has been told to drain or to stop.
    #[error("it is draining or stopping")]
    Stopping,
    /// The request breaks a limit, or repeats one that cannot be carried out twice.
    #[error("the request is outside the protocol's limits")]
    Invalid,
    /// Another control channel has the lock or the name, or the volume or slab is otherwise still
    /// in use. The request may succeed later.
    #[error("another command is at work on the volume")]
    Busy,
    /// The donor already holds a named volume of that name.
    #[error("it holds a volume of this name")]
    NameTaken,
    /// The donor has seen a later record, or a later worker of the same host.
    #[error("the request has been overtaken by a later one")]
    Outdated,
    /// The donor's host or RDMA device failed, with this message.
    #[error("{0}")]
    Failed(PeerText),
    /// The donor has seen a later claim on the volume: an attach by the named host.
    #[error("the volume has been taken over by {0}")]
    TakenOver(Name),
    /// The donor remembers that the volume was deleted.
    #[error("the volume has been deleted")]
    Deleted,
    /// The bid was too low. The value is the price that the bid must reach.
    #[error("others value its memory more")]
    Outbid(Price),
}

/// Text from another machine. `Display` replaces control characters, so that the text cannot drive
/// a terminal or forge a log line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerText(pub String);

impl Inspection {
    /// Whether the volume's writer is alive and running, as far as this donor can tell.
    pub fn is_served(&self) -> bool {
        self.is_connected && self.silence < DEAD_SILENCE
    }
}

impl Request {
    /// The oldest protocol version in which a donor can decode this request.
    pub fn version(&self) -> Version {
        match self {
            Self::Inspect => Version(2),
            Self::WriterVersion(_) => Version(4),
            Self::Report { .. } | Self::Accounts => Version(5),
            Self::Store(record) | Self::Enlist(record) | Self::Trade { cache: record, .. } => {
                record.version()
            }
            _ => Version::FIRST,
        }
    }
}

impl Reply {
    /// Converts this reply to a form that a peer which speaks `version` can decode.
    pub fn for_version(mut self, version: Version) -> Self {
        match &mut self {
            Self::Record(record) | Self::VolumeState(VolumeState { record, .. }) => {
                record.downgrade(version)
            }
            Self::Volumes(listings) => {
                listings.iter_mut().for_each(|it| it.kind = it.kind.for_version(version))
            }
            _ => {}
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
    /// The advert that gossip carries for this donor.
    pub fn advert(&self) -> Advert {
        let &Self { ask, price, free_bytes, .. } = self;
        Advert { donor: self.identity.clone(), ask, price, free_bytes, age: Duration::ZERO }
    }
}
