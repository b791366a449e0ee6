//! The interface between front ends and layouts. Neither imports the other.

use std::ops::Range;
use std::time::{Duration, Instant};

use swapmeet_transport::{Buffers, Fault, Memory, Tag, Transfer};

/// How many commands a front end's queue takes at once. Its tags are the numbers below this.
pub const DEPTH: Tag = 32;
/// The most bytes that one command may read or write. A small host's block device takes fewer.
pub const BUFFER_BYTES: usize = 64 << 10;
/// The most pages that one [`Op::FindHoles`] may cover. This bounds how long it holds up its queue.
pub const MAX_HOLE_PAGES: u64 = 8192;

/// What a front end tells its users about a volume.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The size of the device.
    pub size_bytes: u64,
    /// The smallest unit that can be written on its own.
    pub block_bytes: u32,
    /// True for a cache. Flushing and zeroing then go to its origin (the backing file or device),
    /// and take time.
    pub has_origin: bool,
    /// True if the front end must refuse all writes.
    pub is_read_only: bool,
}

impl Shape {
    /// The size of each tag's buffer in a queue that accepts [`Op::WriteSectors`]. Such a request
    /// may start within a page, and then covers one page more than its length.
    pub const UNALIGNED_BUFFER_BYTES: usize = BUFFER_BYTES + swapmeet_protocol::limits::PAGE_BYTES;
}

/// What a front end asks for.
#[derive(Clone, Debug)]
pub struct Command {
    /// What to do.
    pub op: Op,
    /// The numbers of the volume's pages that the command applies to.
    pub pages: Range<u64>,
}

/// The kinds of [`Command`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Fill the start of the tag's buffer with the pages.
    Read,
    /// Store the pages from the start of the tag's buffer.
    Write,
    /// Change part of one page, with no other write in between. The new bytes are at the same
    /// offsets in the second page of the tag's buffer.
    Patch {
        /// The offset in the page of the first byte to change.
        start: u16,
        /// The offset in the page after the last byte to change.
        end: u16,
    },
    /// Store bytes from the start of the tag's buffer that are whole blocks of a cache's origin
    /// (its backing file or device), but not whole pages.
    WriteSectors {
        /// The offset in the first page at which the bytes go.
        skip: u16,
        /// How many bytes to store.
        bytes: u32,
    },
    /// Make the pages read as zeros: both discard and write-zeroes.
    Zero,
    /// Make the pages read as zeros, and keep the room for them. This differs from [`Self::Zero`]
    /// only for a cache, which would otherwise punch a hole in its origin.
    ZeroInPlace,
    /// Set one byte at the start of the tag's buffer for each page: 1 if the page is a *hole*,
    /// which holds no data and reads as zeros, and 0 if it may hold data.
    FindHoles,
    /// Make the earlier writes durable. Only a cache has anything to do: it flushes its origin, the
    /// backing file or device.
    Flush,
}

impl Op {
    /// True if the operation changes what its pages read as.
    pub fn is_change(self) -> bool {
        !matches!(self, Self::Read | Self::FindHoles | Self::Flush)
    }
}

/// Why a command failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IoError {
    /// The command reaches past the end of the volume or of its buffer.
    #[error("the request is out of range")]
    OutOfRange,
    /// The data is lost, because its slab lost every current copy.
    #[error("every copy is lost")]
    Lost,
    /// Every current copy of a page fails its checksum.
    #[error("every copy is corrupt")]
    Corrupt,
    /// The user said to stop waiting, or gave the volume to another writer.
    #[error("the volume is no longer served here")]
    Abandoned,
    /// The command has waited for donors for longer than the I/O timeout.
    #[error("no copy could be reached in time")]
    TimedOut,
    /// The volume stores all that its `--size` guarantees, and the pool has no more to give.
    #[error("the pool has no room for more")]
    NoSpace,
    /// A cache's origin (its backing file or device) failed the command with this error.
    #[error("the origin failed: {0}")]
    Origin(rustix::io::Errno),
}

/// A donor's number within one volume. A number is reused only after its last donor's connections
/// have all been halted: stopped, so that they no longer touch any buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct DonorIndex(pub usize);

/// What an engine tells its queue to do.
pub enum Action {
    /// Start a transfer with a donor to which the queue is connected. Until the transfer ends,
    /// nothing else may touch its bytes, which may be in a tag's buffer or one of the engine's own.
    Start(DonorIndex, Transfer),
    /// Report the result of a command to the front end, which gets the tag's buffer back.
    Finish(Tag, Result<(), IoError>),
}

/// A layout's decisions for one queue: which transfers serve each command.
///
/// An engine does no I/O, reads no clock, and allocates only when it is made. Every method but
/// [`turn`](Self::turn) only records an event.
///
/// The queue's connection to a donor is its *link*, which goes through these states:
///
/// ```text
/// down ──link_up──▶ up ──link_broke──▶ halting ──link_halted──▶ down
/// ```
pub trait Engine: Send {
    /// Records `command` under `tag`, to be started by a later [`turn`](Self::turn). The tag and
    /// its buffer are in use from now until a turn reports [`Action::Finish`] for that tag.
    ///
    /// # Panics
    /// If the tag is in use.
    fn submit(&mut self, tag: Tag, command: Command);

    /// Tells the engine that the transfer with this tag and donor has succeeded, and no longer uses
    /// its buffer.
    fn transfer_done(&mut self, tag: Tag, donor: DonorIndex);

    /// Tells the engine that it may start transfers with `donor`: the queue has a new connection to
    /// that donor, which has fenced the queue's earlier connections.
    fn link_up(&mut self, donor: DonorIndex, now: Instant);

    /// Tells the engine to start no more transfers with `donor`, whose connection has failed. The
    /// transfers in flight may still use their buffers until [`link_halted`](Self::link_halted).
    fn link_broke(&mut self, donor: DonorIndex, fault: Fault, now: Instant);

    /// Tells the engine that the transfers on the broken connection to `donor` have failed, and no
    /// longer use their buffers. Their writes may still land on the donor until the next
    /// [`link_up`](Self::link_up).
    fn link_halted(&mut self, donor: DonorIndex);

    /// Takes every command as far as it can go, and passes the resulting actions to `act`. Returns
    /// how soon to call again even if no event comes.
    fn turn(
        &mut self,
        now: Instant,
        buffers: &mut Buffers,
        act: &mut dyn FnMut(Action),
    ) -> Option<Duration>;

    /// True while any command is unfinished. The queue then checks its deadlines more often.
    fn is_busy(&self) -> bool;

    /// True if something has happened since the last call that the controller should see at once.
    fn take_news_for_controller(&mut self) -> bool;

    /// Tells the engine whether page faults are expected, so that its turns should be short.
    fn expect_faults(&mut self, _are_expected: bool) {}

    /// How many pages of writes each connection may always have in flight, even during page faults
    /// (see `write_window.rs`). `None` if connections must keep the order of the engine's
    /// transfers.
    ///
    /// On emulated RDMA, 16 pages on all connections together shorten faults as much as fewer do.
    /// The default is for writes that go to two donors.
    fn write_window_pages(&self) -> Option<usize> {
        Some(8)
    }

    /// The memory that the engine's transfers borrow from, which connections must be able to reach.
    fn memory(&self, buffers: &Buffers) -> Memory {
        buffers.memory()
    }
}
