//! A group that is being put together, or one slab that is being got for a group in service.
//!
//! ```text
//! enlisting ──every donor is connected, and has the newest record──▶ granting ──all grant──▶ done
//!     └────────────── a donor refuses, is dropped or takes too long: given up ──────┘
//! ```
//!
//! A slab for a column that still has one is done only once the old slab has been copied to it.
//! That time counts as granting too.
//!
//! No record lists the slabs of such a group, so the next record frees them. That is how a group is
//! given up, even by a worker's death. It is also why no record is made while donors are granting.

use std::time::{Duration, Instant};

use swapmeet_protocol::{GroupShape, Price, RemoteAddr};
use swapmeet_queue::DonorIndex;
use swapmeet_volume::{DonorEntry, DonorTable, Location, PendingRpc, Phase, RecordLog};

const ENLISTING_TIMEOUT: Duration = Duration::from_secs(10);
/// Donors have this long to grant, and a second more for each `SLOWEST_GRANT_BYTES` of a slab.
const GRANTING_TIMEOUT: Duration = Duration::from_secs(3);
const SLOWEST_GRANT_BYTES: u64 = 16 << 20;
/// The copying of a slab may take a second for each of these.
const SLOWEST_COPY_BYTES: u64 = 1 << 20;

pub(super) struct Forming {
    /// The group's number, which is vacant if the group is new.
    pub(super) number: usize,
    /// The column that the one slab is for, if the group is in service already.
    pub(super) column: Option<usize>,
    pub(super) shape: GroupShape,
    pub(super) bid: Price,
    /// The donor of each column, and its slab once it has granted one.
    members: Vec<(DonorIndex, Option<RemoteAddr>)>,
    pub(super) is_granting: bool,
    /// The donor whose slab is being copied to the new one.
    pub(super) source: Option<DonorIndex>,
    deadline: Instant,
}

impl Forming {
    pub(super) fn new(
        number: usize,
        shape: GroupShape,
        donors: Vec<DonorIndex>,
        bid: Price,
        now: Instant,
    ) -> Self {
        let members = donors.into_iter().map(|donor| (donor, None)).collect();
        Self {
            number,
            column: None,
            shape,
            bid,
            members,
            is_granting: false,
            source: None,
            deadline: now + ENLISTING_TIMEOUT,
        }
    }

    pub(super) fn one_slab(
        number: usize,
        shape: GroupShape,
        column: usize,
        donor: DonorIndex,
        now: Instant,
    ) -> Self {
        Self { column: Some(column), ..Self::new(number, shape, vec![donor], Price::FIRM, now) }
    }

    pub(super) fn has(&self, donor: DonorIndex) -> bool {
        self.members.iter().any(|&(member, _)| member == donor)
    }

    /// True if `donor` is to be asked for its slab now.
    pub(super) fn awaits_grant(&self, donor: DonorIndex) -> bool {
        self.is_granting && self.members.contains(&(donor, None))
    }

    /// True if the group should be given up.
    pub(super) fn has_failed(&self, donors: &DonorTable, now: Instant) -> bool {
        let is_fit = |it: &DonorEntry| {
            let is_slow = if self.is_granting { it.is_away(now) } else { it.is_unresponsive(now) };
            it.is_listed() && !it.is_leaving() && !is_slow
        };
        now >= self.deadline || !self.members.iter().all(|&(donor, _)| donors.is(donor, is_fit))
    }

    /// Starts to ask for the slabs, if a grant now would give memory that no old WRITE can land in.
    /// For that each donor must have freed any earlier slab of this number, and have fenced every
    /// queue's earlier connections.
    pub(super) fn start_granting(
        &mut self,
        donors: &DonorTable,
        records: &RecordLog,
        now: Instant,
    ) {
        let is_ready = |it: &DonorEntry| {
            it.phase() == Phase::Serving
                && it.is_reachable()
                && !matches!(it.pending(), Some(PendingRpc::Grant(_)))
        };
        if !self.is_granting
            && self.members.iter().all(|&(it, _)| donors.is(it, is_ready) && records.has_newest(it))
            && records.is_up_to_date()
        {
            let extra = Duration::from_secs(self.shape.slab_bytes / SLOWEST_GRANT_BYTES);
            (self.is_granting, self.deadline) = (true, now + GRANTING_TIMEOUT + extra);
        }
    }

    /// Goes on until the slab on `source` has been copied to the one that has been granted.
    pub(super) fn start_copying(&mut self, source: DonorIndex, now: Instant) {
        let extra = Duration::from_secs(self.shape.slab_bytes / SLOWEST_COPY_BYTES);
        (self.source, self.deadline) = (Some(source), now + ENLISTING_TIMEOUT + extra);
    }

    /// Takes the slab that `donor` has granted. Returns every column's slab if that was the last.
    pub(super) fn granted(
        &mut self,
        donor: DonorIndex,
        region: RemoteAddr,
    ) -> Option<Vec<Location>> {
        self.members.iter_mut().find(|(member, _)| *member == donor)?.1 = Some(region);
        self.members
            .iter()
            .map(|&(donor, region)| Some(Location { donor, region: region? }))
            .collect()
    }
}
