//! The errors of operations on a volume or a pool. Each message also tells the user what to do.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use swapmeet_host::harden::HardenError;
use swapmeet_protocol::limits::VOLUME_BYTES;
use swapmeet_protocol::{Bytes, DonorError, Kind, Name, Refusal};
use swapmeet_transport::DialError;

/// What to do about a pool that has room for a volume of only `room_bytes`.
fn remedy_for_room(room_bytes: u64) -> String {
    match *VOLUME_BYTES.start() {
        least if room_bytes < least => {
            format!("The smallest volume is {}, so lend more", Bytes(least))
        }
        _ => "Lower --size, or lend more".to_owned(),
    }
}

/// Why a volume could not be made, attached, detached or deleted.
#[derive(Debug, thiserror::Error)]
pub enum VolumeError {
    /// No donor answered at any address of `--join`. Holds the cause for each address, as text.
    #[error("no donor answered ({0}). Start `memserver` there, or name other donors with --join")]
    NoAnswer(String),
    /// This host has no key, and the donor at this address is not on loopback.
    #[error(
        "without a key, anybody could pose as the donor at {0}. Copy the pool's key to \
         /etc/swapmeet/key, or name it with --key-file"
    )]
    NoKey(SocketAddr),
    /// The donor at this address has a different key, and so belongs to another pool.
    #[error(
        "the donor at {0} has a different key. Give every member of the pool the same file, with \
         --key-file"
    )]
    WrongKey(SocketAddr),
    /// The donor at this address has no protocol version in common with this program.
    #[error("the donor at {0} is refused: {1}. To use it, upgrade the older of the two")]
    Version(SocketAddr, DonorError),
    /// Swap cannot be placed, because every donor is in the borrower's own zone, named here, and so
    /// could fail along with the borrower.
    #[error(
        "every donor is in this host's own zone, {0}, and swap never goes there. Add donors on \
         other hosts, or set --zone"
    )]
    OwnZone(Name),
    /// Fewer donors can be used than the volume has copies. Each copy needs a donor of its own.
    #[error(
        "{copies} copies need {copies} donors, and only {donors} can be used. Add donors, or use \
         --copies {donors}. With --copies 1, a donor's reboot loses its pages and kills the \
         processes that need them"
    )]
    TooFewDonors {
        /// The number of copies that was asked for.
        copies: u8,
        /// The number of donors that can be used.
        donors: usize,
    },
    /// The new volume does not fit, with the second text as the reason, and the donors named in the
    /// first were passed over because their programs are too old for it.
    #[error("the memserver of {0} is too old for this volume, so upgrade it. Without it, {1}")]
    OldDonors(String, String),
    /// The donors have too little free memory for the new volume.
    #[error(
        "the pool has room for {} with --copies {copies}, and not for {}. {}",
        Bytes(*.room_bytes), Bytes(*.size_bytes), remedy_for_room(*.room_bytes)
    )]
    PoolTooSmall {
        /// The size of the largest volume that would fit.
        room_bytes: u64,
        /// The size that was asked for.
        size_bytes: u64,
        /// The number of copies that both sizes assume.
        copies: u8,
    },
    /// The donors' `--per-host` leaves a host too little of their free memory.
    #[error(
        "{host} may hold only {shares}, by those donors' --per-host. Raise that, or free some of \
         that host's volumes. Within those limits, {cause}"
    )]
    OverShare {
        /// The host that the memory would count against.
        host: Name,
        /// A list of the limits, each with its donor and what is left of it.
        shares: String,
        /// Why the rest of the room is not enough.
        cause: String,
    },
    /// The pool already has a named volume with this name.
    #[error("a volume called {0} already exists. Attach it, or choose another name")]
    Exists(Name),
    /// Another command has the lock or the reservation of this name.
    #[error(
        "another command is creating, importing, attaching, changing, exporting or deleting {0}, \
         perhaps on another host. Try again when it has ended"
    )]
    Busy(Name),
    /// The pool has no volume with this name, as far as its donors know.
    #[error(
        "there is no volume called {0} in the pool. `swapmeet pool` lists those that there are, \
         with swap and scratch as HOST.NAME"
    )]
    NotFound(Name),
    /// No donor that answered has a volume with this name, but some donors did not answer. The
    /// string lists those donors.
    #[error("no donor that answered has a volume called {0}. It may be on one that did not ({1})")]
    NotInReach(Name, String),
    /// Several volumes have this name. That can happen if their creators reached no donor in
    /// common.
    #[error(
        "more than one volume is called {0}. Find their donors in `swapmeet pool`, and free the \
         wrong one with `swapmeet delete {0} --on DONOR`"
    )]
    Ambiguous(Name),
    /// The volume is some host's swap or scratch, which cannot be attached.
    #[error("{0} is {1}, and ends with its borrower. Make a named volume with `swapmeet create`")]
    EndsWithHost(Name, Kind),
    /// The volume's record names a writer, which may be alive or dead.
    #[error("{name} is attached on {host}. Detach it there first, or take it away with --force")]
    Attached {
        /// The volume's name.
        name: Name,
        /// The host of the volume's writer.
        host: Name,
    },
    /// A tender is at work on the volume.
    #[error("{name} is being repaired or moved by {host}. Try again when that is done")]
    Tended {
        /// The volume's name.
        name: Name,
        /// The tender's host.
        host: Name,
    },
    /// The volume cannot be changed, because its borrower is dead, frozen or cut off.
    #[error(
        "{name} is attached on {host}, which is not heard from. Bring that back, or attach {name} \
         on another host, and try again"
    )]
    SilentBorrower {
        /// The volume's name.
        name: Name,
        /// The host of the volume's writer.
        host: Name,
    },
    /// The volume cannot be changed, because its borrower is not known to be able to resume.
    #[error(
        "{name} is attached on {host}, and that daemon or the volume's donors are too old to change \
         it meanwhile. Detach it first, or upgrade them"
    )]
    OldBorrower {
        /// The volume's name.
        name: Name,
        /// The host of the volume's writer.
        host: Name,
    },
    /// The volume was asked to become smaller than this size.
    #[error(
        "{0} has {size}, and a volume cannot shrink. Give a larger --size, or copy its files to a \
         new volume", size = Bytes(*.1)
    )]
    Shrinking(Name, u64),
    /// The volume was asked to become larger than this size, which its slab size allows.
    #[error(
        "{0} can grow to {size} at most. For more, export it, and import it with a larger --size",
        size = Bytes(*.1)
    )]
    TooLarge(Name, u64),
    /// The donors have too little free memory for the volume's new slabs and copies.
    #[error(
        "the pool has no room for that, so {0} stays as it is. Each copy needs room on a donor of \
         its own. Ask for less, add a donor, or use `swapmeet lend`"
    )]
    NoRoomToChange(Name),
    /// The volume has or would get more donors than the daemon that serves it has room for.
    #[error("{0} needs more new donors than its daemon has room for. Detach it, and try again")]
    TooManyDonors(Name),
    /// The volume is no longer this borrower's, for this reason.
    #[error("{0}")]
    Superseded(Refusal),
    /// The volume cannot be exported, because its record names a writer, alive or dead.
    #[error(
        "{name} is attached on {host}. Detach it there first. If that daemon is dead, wait 20 s \
         for the pool to detach it, or attach {name} on any host and detach it again"
    )]
    NotDetached {
        /// The volume's name.
        name: Name,
        /// The host of the volume's writer.
        host: Name,
    },
    /// The volume cannot be attached or detached safely without the donors named in the string,
    /// which do not answer.
    #[error(
        "{0} needs donors that do not answer: {1}. Bring them back, or give up their copies with \
         `swapmeet forget`"
    )]
    NeedsDonors(Name, String),
    /// `attach` cannot prove that it has found the volume's newest record, because the acting
    /// donors named in the string do not answer or have lost the volume.
    #[error(
        "{0} may have newer data than the donors in reach know of, and only these could tell: {1}. \
         Bring them back. If they have restarted or are dead for good, use --accept-loss"
    )]
    Unproven(Name, String),
    /// `delete` cannot prove that the volume is detached, because none of its acting donors
    /// answers.
    #[error(
        "the donors that would know whether {0} is in use do not answer. Bring them back, or use \
         --force"
    )]
    MayBeAttached(Name),
    /// A volume with this name may exist on one of the donors named in the string, which do not
    /// answer. So it is not safe to create one.
    #[error(
        "{0} may exist on a donor that does not answer ({1}). Bring that back, or use `swapmeet \
         forget` and take it out of --join"
    )]
    MayExist(Name, String),
    /// The donors that answer have the volume's record, but none of its data.
    #[error("no donor in reach has any of the data of {0}. Bring its donors back, or delete it")]
    NothingLeft(Name),
    /// The volume lacks slabs, because its creator or a donor died before it was first attached.
    #[error("{0} lacks some slabs, and was never written. Delete it, and create it again")]
    Unfinished(Name),
    /// The volume lacks slabs, because its import or a donor died before it was first attached.
    #[error(
        "{0} lacks some of the slabs that were imported. Delete it, and import it again. To get at \
         what is left, use --accept-loss"
    )]
    PartlyImported(Name),
    /// The volume's record names a layout of a later release, or breaks this release's limits.
    #[error("the record of {0} makes no sense to this release. Use the one that made it")]
    BadRecord(Name),
    /// The volume is scratch or packed swap, which only the daemon that made it can serve.
    #[error(
        "{0} is a {1} volume, which ends with its daemon and cannot be attached. Use `swapmeet \
         create` for a volume that can be"
    )]
    NotAttachable(Name, Kind),
    /// No donor has this name or address.
    #[error("there is no donor {0:?} in the pool. `swapmeet pool` lists those that there are")]
    NoSuchDonor(String),
    /// Several donors have this name.
    #[error("several donors are called {0:?}. Give the address of one, from `swapmeet pool`")]
    AmbiguousDonor(String),
    /// The donor is a known member of the pool, but does not answer.
    #[error("donor {0} does not answer. If it is dead for good, use `swapmeet forget {0}`")]
    DonorDown(Name),
    /// A dead daemon has left a different volume under this name on this host. The name cannot be
    /// used again until `detach --force` has ended that volume.
    #[error(
        "what was served here as {0} when its daemon died is not what is asked for now. Clear it \
         away with `swapmeet detach {0} --force`"
    )]
    Uncleared(Name),
    /// The state file could not be made.
    #[error(
        "cannot make the state file {0:?}: {1}. Give --run-dir a tmpfs with more room, or lower \
         the volume's --size or --max"
    )]
    NoStateFile(PathBuf, io::Error),
    /// An earlier worker's state file could not be read.
    #[error(
        "cannot read the state file {0:?}: {1}. Use the release that made it, or remove it to give \
         the volume up"
    )]
    BadStateFile(PathBuf, io::Error),
    /// A request to this donor failed partway through an operation.
    #[error("donor {0} failed: {1}. Try again")]
    Donor(Name, DonorError),
    /// A donor has refused the new limit that `swapmeet lend` gave it.
    #[error("donor {0} cannot lend that much: {1}")]
    CannotLend(Name, Refusal),
    /// A donor answers on its control channel, but no data connection to it can be made.
    #[error("cannot connect to donor {0}: {1}")]
    Dial(Name, DialError),
    /// This host lacks the RAM for the volume's state and buffers, which need this many bytes.
    #[error(
        "this volume needs {} of this host's own RAM. Free some, or lower its --size or --max",
        Bytes(*.0)
    )]
    NoLocalMemory(u64),
    /// This process may not lock the volume's checksums and buffers in RAM.
    #[error(transparent)]
    Memlock(#[from] HardenError),
    /// A system call failed on this host while the volume's queues were being set up.
    #[error("cannot set up the volume's queues: {0}. Free some memory, or lower --queues")]
    Host(#[from] io::Error),
}
