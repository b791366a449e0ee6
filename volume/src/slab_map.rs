//! The view of a layout's map that the record log and the detach have. They never change the map.

use swapmeet_protocol::limits::MAX_GROUP_SLABS;
use swapmeet_protocol::{Layout, RemoteAddr};
use swapmeet_queue::DonorIndex;

/// Where one copy of a slab is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Location {
    /// The donor that holds the copy.
    pub donor: DonorIndex,
    /// The copy's address on that donor.
    pub region: RemoteAddr,
}

/// One copy in a [`SlabSnapshot`].
#[derive(Clone, Copy)]
pub struct CopySnapshot {
    /// Where the copy is.
    pub location: Location,
    /// True if the copy holds every acknowledged write, and false if it is stale or being rebuilt.
    pub is_current: bool,
}

/// One slab at one moment.
#[derive(Clone, Copy)]
pub struct SlabSnapshot {
    /// What [`SlabMap::version`] returned at that moment.
    pub version: u64,
    /// False for a slab of swap that the kernel may not write to now.
    pub is_offered: bool,
    /// The slab's copies, in the order in which a record lists them.
    pub copies: [Option<CopySnapshot>; MAX_GROUP_SLABS],
}

/// A layout's map of slabs. Other threads may change it between any two calls.
pub trait SlabMap {
    /// How many slabs the volume has.
    fn slab_count(&self) -> usize;

    /// The most donors that the volume can use at once.
    fn max_donors(&self) -> usize;

    /// A number that changes whenever the copies of `slab` do. It is never `u64::MAX`.
    fn version(&self, slab: usize) -> u64;

    /// The copies of `slab` now.
    fn snapshot(&self, slab: usize) -> SlabSnapshot;

    /// The layout to put in the next record, if it changes with the slabs. Only the control thread
    /// may change such a map.
    fn layout(&self) -> Option<Layout> {
        None
    }

    /// True if every queue is connected to `donor`.
    fn is_reachable(&self, donor: DonorIndex) -> bool;

    /// True if some pages are lost. `is_recorded` says whether the newest record thinks so, which
    /// counts until the layout has checked for itself.
    fn has_lost_pages(&self, is_recorded: bool) -> bool;

    /// Advances the map's *epoch*, a counter that divides older transfers from newer ones, and
    /// returns the new value. Each queue catches up with that epoch by finishing the transfers that
    /// it began earlier.
    fn next_epoch(&self) -> u64;

    /// True if no queue has a transfer in flight that began before [`Self::next_epoch`] returned
    /// `epoch`.
    fn has_caught_up_with(&self, epoch: u64) -> bool;

    /// How many copies each donor holds, by [`DonorIndex`].
    fn copies_held(&self) -> Vec<u64> {
        let mut held = vec![0; self.max_donors()];
        for slab in 0..self.slab_count() {
            self.snapshot(slab).donors().for_each(|donor| held[donor.0] += 1);
        }
        held
    }
}

impl SlabSnapshot {
    /// The donors of the slab's copies, including one that is stale or being rebuilt.
    pub fn donors(&self) -> impl Iterator<Item = DonorIndex> {
        self.copies.iter().flatten().map(|copy| copy.location.donor)
    }

    /// True if any copy holds every acknowledged write.
    pub fn has_current_copy(&self) -> bool {
        self.copies.iter().flatten().any(|copy| copy.is_current)
    }
}
