//! What each donor wants back, and which donors have room, by the answers to the volume's renewals.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use swapmeet_allocator::is_worth_moving;
use swapmeet_protocol::limits::MAX_MEMBERS;
use swapmeet_protocol::{DonorInfo, Incarnation, Price};
use swapmeet_queue::DonorIndex;

/// How long an advert of room counts.
const ADVERT_LIFETIME: Duration = Duration::from_secs(3);

pub(super) struct Reclaims {
    /// By donor index.
    donors: Vec<Reclaim>,
    /// When each donor was last said to have room for a slab.
    with_room: BTreeMap<Incarnation, Instant>,
}

#[derive(Clone, Copy)]
struct Reclaim {
    /// What the donor must have back, because it holds more than it lends or is short of RAM.
    excess_bytes: u64,
    /// What the donor's memory is worth to its own host.
    ask: Price,
    /// How much may be moved off the donor because of its price. The donor sets the pace, since its
    /// ask shows the effect of a move only seconds later: with each renewal it says how much it
    /// would like back, and the volume earns its share of that.
    credit_bytes: u64,
}

/// What the volume itself knows about a donor that has answered a renewal.
pub(super) struct Holding {
    pub(super) bytes: u64,
    /// True if the donor has freed every slab that the volume has given up.
    pub(super) is_up_to_date: bool,
}

impl Reclaims {
    pub(super) fn new(max_donors: usize) -> Self {
        Self { donors: vec![Reclaim::NONE; max_donors], with_room: BTreeMap::new() }
    }

    /// Forgets the donor that had this index.
    pub(super) fn reset(&mut self, donor: DonorIndex) {
        self.donors[donor.0] = Reclaim::NONE;
    }

    /// Takes a donor's answer to a renewal, for a volume whose smallest slabs have `slab_bytes`.
    pub(super) fn renewed(
        &mut self,
        donor: DonorIndex,
        info: &DonorInfo,
        holding: Holding,
        slab_bytes: u64,
        now: Instant,
    ) {
        let own = info.advert();
        let with_room =
            || info.adverts.iter().chain([&own]).filter(|it| it.free_bytes >= slab_bytes);
        self.with_room.retain(|_, then| now < *then + ADVERT_LIFETIME);
        let room = MAX_MEMBERS.saturating_sub(self.with_room.len());
        self.with_room.extend(with_room().take(room).map(|it| (it.donor.incarnation, now)));

        let reclaim = &mut self.donors[donor.0];
        let may_move =
            info.wish_bytes > 0 && with_room().any(|it| is_worth_moving(info.ask, it.ask));
        let share = u128::from(info.wish_bytes) * u128::from(holding.bytes)
            / u128::from(info.held_bytes.max(1));
        let credit = reclaim.credit_bytes.saturating_add(share.try_into().unwrap_or(u64::MAX));
        reclaim.credit_bytes = if may_move { credit.min(holding.bytes) } else { 0 };
        reclaim.ask = info.ask;
        // A donor that lacks the newest record still counts slabs that have been given up already.
        reclaim.excess_bytes = match holding.is_up_to_date {
            true => info.excess_bytes,
            false => info.excess_bytes.min(reclaim.excess_bytes),
        };
    }

    /// Counts `bytes` that the volume has given back to `donor`.
    pub(super) fn gave_back(&mut self, donor: DonorIndex, bytes: u64) {
        let reclaim = &mut self.donors[donor.0];
        reclaim.excess_bytes = reclaim.excess_bytes.saturating_sub(bytes);
    }

    /// Spends the credit for moving `bytes` off `donor`.
    pub(super) fn spend(&mut self, donor: DonorIndex, bytes: u64) {
        let reclaim = &mut self.donors[donor.0];
        reclaim.credit_bytes = reclaim.credit_bytes.saturating_sub(bytes);
    }

    pub(super) fn has_credit(&self, donor: DonorIndex, bytes: u64) -> bool {
        self.donors[donor.0].credit_bytes >= bytes
    }

    pub(super) fn excess_bytes(&self, donor: DonorIndex) -> u64 {
        self.donors[donor.0].excess_bytes
    }

    pub(super) fn ask(&self, donor: DonorIndex) -> Price {
        self.donors[donor.0].ask
    }

    /// The donors of the pool that have lately been said to have room.
    pub(super) fn donors_with_room(&self, now: Instant) -> impl Iterator<Item = Incarnation> {
        let recent = self.with_room.iter().filter(move |(_, then)| now < **then + ADVERT_LIFETIME);
        recent.map(|(&donor, _)| donor)
    }
}

impl Reclaim {
    const NONE: Self = Self { excess_bytes: 0, ask: Price::ZERO, credit_bytes: 0 };
}
