//! Keeps a donor within the number of slabs that its RDMA device can register.
//!
//! Each slab is one memory region, whatever its size. The donor cannot know the size of the slabs
//! that it will be asked for, so it offers only what it could lend in the smallest.

use std::time::Duration;

use swapmeet_protocol::limits::{SLAB_BYTES, offer_limit_bytes, slabs_within};
use swapmeet_protocol::{Bytes, PeerText, Refusal};

use super::holding::Holding;
use super::{DonorHost, Ledger};

/// How long a failed registration caps the donor. The device may have room again later, since other
/// programs share it.
const FAILURE_LIFETIME: Duration = Duration::from_secs(60);

/// What is known of how many slabs the device can register.
#[derive(Default)]
pub(super) struct RegionLimit {
    /// The device's `max_mr`.
    reported: Option<u64>,
    /// How many slabs were held when a registration last failed, and how long ago that was.
    failure: Option<(u64, Duration)>,
}

impl RegionLimit {
    pub(super) fn pass(&mut self, time: Duration) {
        let older = self.failure.map(|(slabs, age)| (slabs, age.saturating_add(time)));
        self.failure = older.filter(|&(_, age)| age < FAILURE_LIFETIME);
    }

    fn max_slabs(&self) -> Option<u64> {
        let found = self.failure.map(|(slabs, _)| slabs);
        self.reported.map(slabs_within).into_iter().chain(found).min()
    }
}

impl<P: DonorHost> Ledger<P> {
    /// Notes that the donor's RDMA device allows `max_regions` memory regions.
    pub fn set_max_regions(&mut self, max_regions: u64) {
        self.region_limit.reported = Some(max_regions);
        self.warn_of_region_limit();
    }

    /// Notes that the device had no room for a slab, after [`Self::finish_grant`] has been told.
    /// For a while, the donor holds no more slabs than it does now.
    pub fn note_failed_registration(&mut self) {
        let registered = self.held_slabs().saturating_sub(self.pending_grants.len() as u64);
        self.region_limit.failure = Some((registered, Duration::ZERO));
    }

    /// Warns if the device's `max_mr` may keep the donor from lending all that it is told to.
    pub(super) fn warn_of_region_limit(&self) {
        let Some(max_regions) = self.region_limit.reported else { return };
        if offer_limit_bytes(max_regions) < self.lend_bytes {
            log::warn!(
                "offering at most {} at a time, and lending no more than that to caches, because \
                 the RDMA device's max_mr is {max_regions}. Raise it in the NIC's firmware, or use \
                 --transport tcp",
                Bytes(offer_limit_bytes(max_regions))
            );
        }
    }

    /// What the donor could still register, in slabs of the smallest size.
    pub(super) fn registrable_bytes(&self) -> i64 {
        let left = self.region_limit.max_slabs().map(|it| it.saturating_sub(self.held_slabs()));
        let bytes = left.map(|slabs| slabs.saturating_mul(*SLAB_BYTES.start()));
        bytes.and_then(|bytes| bytes.try_into().ok()).unwrap_or(i64::MAX)
    }

    /// The refusal of a slab that the donor has the RAM for, but may not be able to register.
    pub(super) fn lack_of_regions(&self) -> Refusal {
        Refusal::Failed(PeerText(format!(
            "its RDMA device has memory regions for only {} slabs. Raise the device's max_mr, or \
             start its memserver with --transport tcp",
            self.region_limit.max_slabs().unwrap_or(0)
        )))
    }

    /// The slabs that the donor has lent, pending grants included.
    fn held_slabs(&self) -> u64 {
        self.volumes.values().map(Holding::slab_count).sum()
    }
}
