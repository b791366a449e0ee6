//! Why a volume could not be made, and what to do about it.

use std::io;
use std::net::SocketAddr;

use swapmeet_protocol::{Bytes, Name};

use super::session::DonorError;

/// Why a volume could not be made. No donor is left holding any of it.
#[derive(Debug, thiserror::Error)]
pub enum CreateError {
    /// Nobody is at any of the addresses.
    #[error("no donor answered ({0}). Start `memserver` there, or name other donors with --join")]
    NoAnswer(String),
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
         other hosts to --join, or set --zone"
    )]
    OwnZone(Name),
    /// Each copy needs a donor of its own.
    #[error(
        "{copies} copies need {copies} donors, and only {donors} can be used. Add donors to \
         --join, or use --copies {donors}. With --copies 1, a donor's reboot loses its pages and \
         kills the processes that need them"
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
    /// A donor failed while the volume was being made.
    #[error("donor {0} failed: {1}. Try again, or leave it out of --join")]
    Donor(Name, DonorError),
    /// This host lacks the RAM for the checksums and buffers.
    #[error("this volume needs {} of this host's own RAM. Free some, or lower --size", Bytes(*.0))]
    NoLocalMemory(u64),
    /// This host failed.
    #[error("cannot set up the volume's queues: {0}. Free some memory, or lower --queues")]
    Host(#[from] io::Error),
}
