//! How much of the pool's free memory a volume may take by bidding.
//!
//! The loss of a donor can be repaired only if the others have room for what it holds. That is so
//! for every donor while the pool's free memory is at least the largest donor's *capacity*: what
//! that donor holds and what it has free. Growth takes only the free memory beyond that *reserve*.

use std::cmp::Reverse;

use swapmeet_protocol::limits::MAX_COPIES;
use swapmeet_protocol::{DonorInfo, Duty};

/// The free memory of a pool, and the part of it that repair does not need.
#[derive(Clone, Copy, Debug, Default)]
pub struct GrowthRoom {
    free_bytes: u64,
    capacity_bytes: u64,
    /// The largest capacities, in descending order.
    largest_bytes: [u64; MAX_COPIES as usize],
}

impl GrowthRoom {
    /// The room in a pool of `donors`.
    pub fn of<'a>(donors: impl IntoIterator<Item = &'a DonorInfo>) -> Self {
        let mut room = Self::default();
        for donor in donors.into_iter().filter(|it| it.duty == Duty::Lending) {
            // Caches count as both held and free, so the sum can exceed the limit.
            let capacity = donor.held_bytes.saturating_add(donor.free_bytes).min(donor.lend_bytes);
            room.add(donor.free_bytes, capacity);
        }
        room
    }

    /// The most that a volume with this many `copies` may take, counting every copy.
    ///
    /// A repair needs a donor beside those that have the copies. So the reserve is no more than the
    /// capacity beyond the `copies` largest donors, and a pool without such donors has none. A
    /// volume of one copy leaves the reserve of two, for the sake of other volumes.
    pub fn bytes_for(self, copies: u8) -> u64 {
        let holders = self.largest_bytes.iter().take(copies.max(2).into());
        let beyond = holders.fold(self.capacity_bytes, |rest, &it| rest.saturating_sub(it));
        match self.largest_bytes[0].min(beyond) {
            0 => u64::MAX,
            reserve => self.free_bytes.saturating_sub(reserve),
        }
    }

    /// Counts `bytes` that a donor has just lent.
    pub(crate) fn deduct(&mut self, bytes: u64) {
        self.free_bytes = self.free_bytes.saturating_sub(bytes);
    }

    fn add(&mut self, free_bytes: u64, capacity_bytes: u64) {
        self.free_bytes = self.free_bytes.saturating_add(free_bytes);
        self.capacity_bytes = self.capacity_bytes.saturating_add(capacity_bytes);
        let [.., least] = &mut self.largest_bytes;
        *least = capacity_bytes.max(*least);
        self.largest_bytes.sort_by_key(|&it| Reverse(it));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_is_no_more_than_a_repair_could_use() {
        for (capacities, copies, expected) in [
            (&[128, 128, 128][..], 2, 256),
            (&[8, 128, 128], 2, 256),
            (&[10, 20, 30, 40, 50], 2, 100),
            (&[10, 20, 30, 40, 50], 3, 120),
            (&[128, 128], 1, u64::MAX),
            (&[128, 128, 128], 3, u64::MAX),
        ] {
            let mut room = GrowthRoom::default();
            capacities.iter().for_each(|&it| room.add(it, it));
            assert_eq!(room.bytes_for(copies), expected, "{capacities:?}");
        }
    }
}
