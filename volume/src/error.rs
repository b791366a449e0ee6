//! Why something could not be done to a volume, and what to do about it.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use swapmeet_host::harden::HardenError;
use swapmeet_protocol::{Bytes, DonorError, Name, Refusal};
use swapmeet_transport::DialError;

/// Why a volume could not be made, attached, detached or deleted.
#[derive(Debug, thiserror::Error)]
pub enum VolumeError {
    /// Nobody is at any of the addresses.
    #[error("no donor answered ({0}). Start `memserver` there, or name other donors with --join")]
    NoAnswer(String),
    /// There is no key, and the pool is not on this host.
    #[error(
        "without a key, anybody could pose as the donor at {0}. Copy the pool's key to \
         /etc/swapmeet/key, or name it with --key-file"
    )]
    NoKey(SocketAddr),
    /// A donor is of another pool.
    #[error(
        "the donor at {0} has a different key. Give every member of the pool the same file, with \
         --key-file"
    )]
    WrongKey(SocketAddr),
    /// A donor is of another release.
    #[error("the donor at {0} is refused: {1}. To use it, upgrade the older of the two")]
    Version(SocketAddr, DonorError),
    /// Every donor would fail along with the borrower.
    #[error(
        "every donor is in this host's own zone, {0}, and swap never goes there. Add donors on \
         other hosts, or set --zone"
    )]
    OwnZone(Name),
    /// Each copy needs a donor of its own.
    #[error(
        "{copies} copies need {copies} donors, and only {donors} can be used. Add donors, or use \
         --copies {donors}. With --copies 1, a donor's reboot loses its pages and kills the \
         processes that need them"
    )]
    TooFewDonors {
        /// How many were asked for.
        copies: u8,
        /// How many are possible.
        donors: usize,
    },
    /// The donors lack the room.
    #[error(
        "the pool has room for {} with --copies {copies}, and not for {}. Lower --size, or lend \
         more",
        Bytes(*.room_bytes), Bytes(*.size_bytes)
    )]
    PoolTooSmall {
        /// The largest volume that would fit.
        room_bytes: u64,
        /// The one that was asked for.
        size_bytes: u64,
        /// With this many copies.
        copies: u8,
    },
    /// The name is in use.
    #[error("a volume called {0} already exists. Attach it, or choose another name")]
    Exists(Name),
    /// Somebody else is creating, attaching or deleting it.
    #[error("another command is creating, attaching or deleting {0}. Try again when it has ended")]
    Busy(Name),
    /// No donor that answered has it.
    #[error(
        "there is no volume called {0} in the pool. `swapmeet pool` lists those that there are"
    )]
    NotFound(Name),
    /// The same, but others did not answer.
    #[error("no donor that answered has a volume called {0}. It may be on one that did not ({1})")]
    NotInReach(Name, String),
    /// Creators that shared no donor have each made one.
    #[error(
        "more than one volume is called {0}. Find their donors in `swapmeet pool`, and free the \
         wrong one with `swapmeet delete {0} --on DONOR`"
    )]
    Ambiguous(Name),
    /// It is the swap of some host.
    #[error("{0} is swap, and ends with its borrower. Make a named volume with `swapmeet create`")]
    IsSwap(Name),
    /// It has a writer, alive or not.
    #[error("{name} is attached on {host}. Detach it there first, or take it away with --force")]
    Attached {
        /// The volume.
        name: Name,
        /// Its writer.
        host: Name,
    },
    /// It cannot be done safely without some donors.
    #[error(
        "{0} needs donors that do not answer: {1}. Bring them back, or give up their copies with \
         `swapmeet forget`"
    )]
    NeedsDonors(Name, String),
    /// They alone could show that its record is the newest.
    #[error(
        "{0} may have newer data than the donors in reach know of, and only these could tell: {1}. \
         Bring them back. If they have restarted or are dead for good, use --accept-loss"
    )]
    Unproven(Name, String),
    /// The same, for a volume that is to be deleted.
    #[error(
        "the donors that would know whether {0} is in use do not answer. Bring them back, or use \
         --force"
    )]
    MayBeAttached(Name),
    /// It may be on a donor that does not answer.
    #[error(
        "{0} may exist on a donor that does not answer ({1}). Bring that back, or use `swapmeet \
         forget` and take it out of --join"
    )]
    MayExist(Name, String),
    /// The donors in reach have only its record.
    #[error("no donor in reach has any of the data of {0}. Bring its donors back, or delete it")]
    NothingLeft(Name),
    /// Its creator or a donor died before it was first attached.
    #[error("{0} lacks some slabs, and was never written. Delete it, and create it again")]
    Unfinished(Name),
    /// Its record has a later layout, or breaks this release's limits.
    #[error("the record of {0} makes no sense to this release. Use the one that made it")]
    BadRecord(Name),
    /// No donor has that name or address.
    #[error("there is no donor {0:?} in the pool. `swapmeet pool` lists those that there are")]
    NoSuchDonor(String),
    /// Several have.
    #[error("several donors are called {0:?}. Give the address of one, from `swapmeet pool`")]
    AmbiguousDonor(String),
    /// It is known, but does not answer.
    #[error("donor {0} does not answer. If it is dead for good, use `swapmeet forget {0}`")]
    DonorDown(Name),
    /// A daemon has died and left its name on this host taken.
    #[error(
        "what was served here as {0} when its daemon died is not what is asked for now. Clear it \
         away with `swapmeet detach {0} --force`"
    )]
    Uncleared(Name),
    /// The state file could not be made.
    #[error("cannot make the state file {0:?}: {1}. Give --run-dir a tmpfs with more room")]
    NoStateFile(PathBuf, io::Error),
    /// An earlier worker's state file could not be read.
    #[error(
        "cannot read the state file {0:?}: {1}. Use the release that made it, or remove it to give \
         the volume up"
    )]
    BadStateFile(PathBuf, io::Error),
    /// A donor failed in the middle.
    #[error("donor {0} failed: {1}. Try again")]
    Donor(Name, DonorError),
    /// A donor will not take on a new limit.
    #[error("donor {0} cannot lend that much: {1}")]
    CannotLend(Name, Refusal),
    /// A donor answers, but its memory cannot be reached.
    #[error("cannot connect to donor {0}: {1}")]
    Dial(Name, DialError),
    /// This host lacks the RAM for the checksums and buffers.
    #[error("this volume needs {} of this host's own RAM. Free some", Bytes(*.0))]
    NoLocalMemory(u64),
    /// This process may not lock them.
    #[error(transparent)]
    Memlock(#[from] HardenError),
    /// This host failed.
    #[error("cannot set up the volume's queues: {0}. Free some memory, or lower --queues")]
    Host(#[from] io::Error),
}
