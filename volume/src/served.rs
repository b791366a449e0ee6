//! What the daemon needs of a volume that it serves, whatever its layout.

use std::ops::Range;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, pending};
use swapmeet_allocator::Areas;
use swapmeet_protocol::{Kind, Price, VolumeId};
use swapmeet_queue::Shape;

use crate::error::VolumeError;
use crate::status::Status;

/// A volume that this process serves. A layout makes one together with its queues, and from then on
/// the daemon uses only this trait. The default methods suit a volume that can lose no data, such
/// as a cache.
pub trait Volume {
    /// The volume's id.
    fn id(&self) -> VolumeId;

    /// What the volume is for.
    fn kind(&self) -> Kind;

    /// What a front end tells its users about the volume.
    fn shape(&self) -> Shape;

    /// The volume's health and figures, for `status` and the metrics.
    fn status(&self) -> Status;

    /// Makes all I/O fail from now on, including the I/O that is waiting.
    fn abandon(&self);

    /// Gives the volume up once its front end has dropped the queues, and removes its state file.
    /// After an error, this may be called again.
    fn end(&mut self) -> LocalBoxFuture<'_, Result<(), VolumeError>>;

    /// True if all I/O fails, because of [`Self::abandon`] or because another host has taken over.
    fn is_abandoned(&self) -> bool;

    /// True if this worker or an earlier one has called [`Self::end`]. Such a volume must not be
    /// served again, only ended.
    fn is_ending(&self) -> bool {
        false
    }

    /// True if some of the volume's I/O waits for donors, even if other parts have failed.
    fn is_waiting(&self) -> bool {
        false
    }

    /// True if the volume has rebuilt and moved all the copies that it can for now.
    fn is_at_rest(&self) -> bool {
        true
    }

    /// Resolves when the volume next has a new state file, and perhaps a larger [`Self::shape`].
    fn next_change(&self) -> LocalBoxFuture<'static, ()> {
        pending().boxed_local()
    }

    /// Records in the state file that the front end has come into use.
    fn note_opened(&self) {}

    /// Whether this worker or an earlier one has called [`Self::note_opened`]. `None` if the layout
    /// does not keep that.
    fn has_opened(&self) -> Option<bool> {
        None
    }

    /// The RAM that the kernel must keep free if it is to swap to this volume. `None` if the volume
    /// is never swap.
    fn reserve_bytes(&self) -> Option<u64> {
        None
    }

    /// The areas of swap that grows by bidding, and the way to get their slabs. `None` if the
    /// volume is one area of a fixed size, which packed swap never is.
    fn growth(&self) -> Option<(Areas, Box<dyn SwapSlabs>)> {
        None
    }
}

/// Gets and gives up the slabs of a swap volume's areas.
pub trait SwapSlabs {
    /// Says that areas may be on for which [`Self::occupy`] is yet to be called, so that the volume
    /// does not give their room back meanwhile.
    fn expect_areas(&self) {}

    /// Bids for the slabs in `bytes`. Returns true once donors hold them all, so that the kernel
    /// may write there. Call it again until then.
    ///
    /// A packed volume budgets the range as wholly written, and returns true once the pool holds
    /// that room: at once while the occupied ranges add up to no more than `--size`. The state file
    /// does not keep that budget, so a new worker calls this again for every area that is on.
    fn occupy(&self, bytes: Range<u64>, bid: Price) -> bool;

    /// Gives up the slabs in `bytes`, and whatever they hold.
    fn vacate(&self, bytes: Range<u64>);

    /// The bytes of the pages that the volume stores in `bytes`, before compression. `None` if the
    /// layout holds its slabs whether or not they are written. This scans 8 bytes for each page, so
    /// call it at most about once a second for each area.
    fn stored_bytes(&self, _bytes: Range<u64>) -> Option<u64> {
        None
    }

    /// How many writes have failed with `ENOSPC` so far.
    fn refused_writes(&self) -> u64 {
        0
    }
}
