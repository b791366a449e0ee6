//! The planner: decides which slabs get a new copy and where, and which copies are dropped.
//!
//! Repair, draining and moving for a price are one mechanism. A current copy is *lasting* unless
//! its donor is away or wants it back. A slab with too few lasting copies gets another, and only
//! when that one is current is an old one dropped:
//!
//! ```text
//! enough lasting copies ──a donor goes away, or wants one back──▶ needs a copy
//!       ▲                                                             │ a grant
//!       └──the worst is dropped── one too many ◀──the repairer── rebuilding
//! ```
//!
//! A donor that has fallen silent is first given a few seconds to return, since a copy that it has
//! kept needs only the pages that it has missed.
//!
//! Each poll runs `review.rs`, which drops copies and lists the needs, and then `place.rs`, which
//! finds donors for them. `moves.rs` adds moves for a better price, and `growth.rs` new swap areas.
//!
//! Invariants: a slab has at most one copy being rebuilt, and at most `MAX_MOVES` slabs move for
//! their price at once.

mod growth;
mod moves;
mod place;
mod review;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use swapmeet_allocator::{Offer, is_worth_moving};
use swapmeet_protocol::{Demand, DonorInfo, Identity, Price};
use swapmeet_queue::DonorIndex;
use swapmeet_volume::{DonorTable, PoolView, RecordLog, SlabMap};

use crate::map::{Copies, CopySet, Map};

/// The most slabs that may be moving at once only because another donor is cheaper.
const MAX_MOVES: usize = 16;

/// The state of the planning for one volume.
pub(crate) struct Planner {
    map: Arc<Map>,
    /// How much each donor wants back, by [`DonorIndex`].
    reclaims: Vec<Reclaim>,
    /// For each slab that is moving to a cheaper donor, the donor that it is leaving.
    moves: BTreeMap<usize, DonorIndex>,
    /// What growing swap is bidding for, if it is.
    demand: Option<Demand>,
    /// True if the pool has some room for `demand`, but not enough.
    is_room_too_small: bool,
    /// How many slabs were gaining or losing a copy at the last poll.
    busy_slabs: u64,
    /// How many slabs needed a copy that no donor has room for.
    unplaced_slabs: u64,
    /// The donors that have asked for copies back which no other donor has room for.
    waiting_donors: BTreeSet<DonorIndex>,
    is_at_rest: bool,
}

/// How much one donor wants back, as of its answer to the last heartbeat (`Request::Renew`).
#[derive(Clone, Copy)]
struct Reclaim {
    /// How many slabs the donor must have back, because it holds more than it lends or is short of
    /// RAM.
    excess_slabs: u64,
    /// What the donor's memory is worth to its own host.
    ask: Price,
    /// How many slabs may be moved off the donor because of its price. See `moves.rs`.
    credit: f64,
    /// True if the donor may want more back than `excess_slabs` and `credit` say so far.
    is_provisional: bool,
}

/// The controller's other parts, which the planner works with during one poll.
pub(crate) struct Context<'a> {
    pub(crate) donors: &'a mut DonorTable,
    pub(crate) records: &'a mut RecordLog,
    pub(crate) pool: &'a mut PoolView,
    pub(crate) now: Instant,
}

/// What the planner's review of the slabs hands on to `place`, which chooses donors for new copies.
pub(crate) struct Review {
    /// The slabs that need a copy, the most urgent first.
    needs: Vec<Need>,
    /// True if some donor has enough [`Reclaim::credit`] for a slab to move off it.
    has_credit: bool,
}

/// A slab with too few *lasting* copies: current ones whose donors are not away and do not want
/// them back.
struct Need {
    slab: usize,
    copies: Copies,
    lasting: CopySet,
    /// The copies that their donors have asked for back.
    leaving: CopySet,
    /// The donor that a copy is leaving, if its price is the only reason.
    costly_donor: Option<DonorIndex>,
}

/// A donor that could take a slab.
struct Candidate {
    identity: Identity,
    offer: Offer,
    /// The donor's index, if the volume uses it already.
    index: Option<DonorIndex>,
}

/// A donor that should be asked for a new copy of a slab.
pub(crate) struct WantedGrant {
    pub(crate) donor: DonorIndex,
    pub(crate) slab: usize,
}

impl Planner {
    pub(crate) fn new(map: Arc<Map>) -> Self {
        Self {
            reclaims: vec![Reclaim::NONE; map.max_donors()],
            map,
            moves: BTreeMap::new(),
            demand: None,
            is_room_too_small: false,
            busy_slabs: 0,
            unplaced_slabs: 0,
            waiting_donors: BTreeSet::new(),
            is_at_rest: false,
        }
    }

    /// True if some slab is gaining or losing a copy.
    pub(crate) fn is_busy(&self) -> bool {
        self.busy_slabs > 0
    }

    /// True if, by a fresh survey of the pool's free room, no copy can be added or dropped.
    pub(crate) fn is_at_rest(&self) -> bool {
        self.is_at_rest
    }

    /// The size of the copies that are needed and that no donor has room for.
    pub(crate) fn shortfall_bytes(&self) -> u64 {
        self.unplaced_slabs * self.map.geometry.slab_bytes()
    }

    /// The donors that have asked for copies back which no other donor has room for.
    pub(crate) fn waiting_donors(&self) -> &BTreeSet<DonorIndex> {
        &self.waiting_donors
    }

    /// Stores how much `donor` wants back, from its answer to a heartbeat (`Request::Renew`).
    pub(crate) fn renewed(&mut self, donor: DonorIndex, info: &DonorInfo, records: &RecordLog) {
        let (reclaim, slab_bytes) = (&mut self.reclaims[donor.0], self.map.geometry.slab_bytes());
        let mut others = info.adverts.iter().filter(|other| other.free_bytes >= slab_bytes);
        let may_move =
            info.wish_bytes > 0 && others.any(|other| is_worth_moving(info.ask, other.ask));
        let share = info.wish_bytes as f64 * records.lent_slabs(donor) as f64
            / info.held_bytes.max(1) as f64;
        reclaim.ask = info.ask;
        reclaim.credit = if may_move { reclaim.credit.min(1.0) + share } else { 0.0 };
        // A donor that lacks the newest record still counts copies that have been dropped already.
        let has_freed_all = records.is_up_to_date() && records.has_newest(donor);
        let excess_slabs = info.excess_bytes.div_ceil(slab_bytes);
        reclaim.excess_slabs =
            if has_freed_all { excess_slabs } else { excess_slabs.min(reclaim.excess_slabs) };
        reclaim.is_provisional =
            !has_freed_all && excess_slabs > 0 || may_move && share > 0.0 && reclaim.credit < 1.0;
    }

    /// The index of a donor, which is added to the table if it is new. `None` if the table is full.
    pub(crate) fn enlist(
        &mut self,
        identity: &Identity,
        cx: &mut Context<'_>,
    ) -> Option<DonorIndex> {
        if let Some((donor, _)) = cx.donors.find(identity.incarnation) {
            return Some(donor);
        }
        let donor = cx.donors.enlist(identity, cx.now)?;
        cx.records.donor_added(donor);
        self.reclaims[donor.0] = Reclaim::NONE;
        Some(donor)
    }

    /// # Panics
    /// If an invariant of this module does not hold.
    pub(crate) fn check_invariants(&self) {
        assert!(self.moves.len() <= MAX_MOVES, "too many slabs are moving");
        assert!(
            self.map.slabs().all(|slab| slab.copies().rebuilding.len() <= 1),
            "a slab has two rebuilds"
        );
    }

    fn wanted_copies(&self) -> u64 {
        self.map.geometry.copies().into()
    }
}

impl Reclaim {
    const NONE: Self =
        Self { excess_slabs: 0, ask: Price::ZERO, credit: 0.0, is_provisional: false };
}

impl Candidate {
    /// True if this donor has none of `copies`, not even a stale one.
    fn lacks(&self, copies: &Copies) -> bool {
        copies.each_held().all(|(_, copy)| Some(copy.donor) != self.index)
    }
}
