//! Keeps a volume's copies whole: chooses donors for new ones, and drops those that are not needed.
//!
//! The controller does no I/O and reads no clock. It watches the map, is told what donors answer, and
//! returns [`Task`]s. The copying itself is the repairer's, which it meets only in the map.

mod acting_set;
mod ending;
mod errands;
mod growth;
mod market;
mod moves;
mod notes;
mod orphaned;
mod plan;
mod record;
mod seat;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_protocol::{
    Demand, DonorInfo, Host, Identity, Incarnation, Name, Record, Refusal, Reply,
};
use swapmeet_queue::DonorIndex;

pub use self::acting_set::RecordBlocker;
pub use self::ending::DetachPhase;
use self::market::PoolView;
pub use self::notes::{RestartState, left_behind};
use self::notes::{SeatNote, outline};
use self::record::Entry;
use self::seat::{DonorEntry, Phase};
use crate::driver::{Controller, Task};
use crate::map::{CopySet, Location, Map, Provisioning};

const BUSY_TICK: Duration = Duration::from_millis(10);
const IDLE_TICK: Duration = Duration::from_millis(250);

/// A volume's decisions about its donors.
pub struct MirrorController {
    pub(crate) map: Arc<Map>,
    /// The latest. A record is in the notes before anybody sees it.
    record: Record,
    /// By slab.
    entries: Vec<Entry>,
    /// Whether it is out of date in a way that the slabs do not show.
    is_outdated: bool,
    /// Whether it has yet to come into force.
    is_pending: bool,
    active: Option<Record>,
    /// Since when some of the core has been unfit to be a witness.
    doubt_since: Option<Instant>,
    superseded: Option<Refusal>,
    /// Whether a [`Task::ReserveName`] is under way.
    is_reserving: bool,
    host: Option<Host>,
    queues: u16,
    ending: DetachPhase,
    /// By [`DonorIndex`].
    seats: Vec<Option<DonorEntry>>,
    market: PoolView,
    /// For each slab that is being moved for its price, the donor that it is leaving.
    moves: BTreeMap<usize, DonorIndex>,
    demand: Option<Demand>,
    tasks: Vec<Task>,
}

impl Controller for MirrorController {
    fn poll(&mut self, now: Instant) -> (Vec<Task>, Duration) {
        if self.superseded.is_some() {
            return (std::mem::take(&mut self.tasks), IDLE_TICK);
        }
        self.observe(now);
        let mut wishes = Vec::new();
        match self.ending {
            DetachPhase::NotBegun => wishes = self.plan(now),
            DetachPhase::Begun | DetachPhase::Sealed => self.wind_up(now),
        }
        if !self.is_gathering(&wishes, now) {
            self.record_changes(now);
        }
        for donor in (0..self.seats.len()).map(DonorIndex) {
            self.tend(donor, wishes.iter().find(|wish| wish.0 == donor).map(|wish| wish.1), now);
        }
        let is_moving = !wishes.is_empty() || self.market.busy_slabs > 0;
        let is_recording = self.is_pending || !self.map.has_caught_up_with(self.map.epoch());
        let is_busy = self.ending == DetachPhase::NotBegun
            && (is_moving || is_recording)
            && self.record_blocker(now).is_none();
        (std::mem::take(&mut self.tasks), if is_busy { BUSY_TICK } else { IDLE_TICK })
    }

    fn surveyed(&mut self, donors: Vec<DonorInfo>, now: Instant) {
        donors.iter().for_each(|donor| self.forget(&donor.forgotten));
        self.market.surveyed(donors, self.map.geometry.slab_bytes(), now);
        self.seek_to_start_again(now);
    }

    fn name_reserved(&mut self, is_reserved: bool, now: Instant) {
        self.start_again(is_reserved, now);
    }

    fn disconnected(&mut self, donor: DonorIndex) {
        self.seats[donor.0].iter_mut().for_each(|seat| seat.is_connected = false);
    }

    fn answered(
        &mut self,
        donor: DonorIndex,
        answer: Result<Reply, Option<Refusal>>,
        now: Instant,
    ) {
        self.end_errand(donor, answer, now);
    }

    fn is_seated(&self, donor: DonorIndex) -> bool {
        self.donors().any(|it| it.0 == donor)
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        self.donors().filter(|&(_, _, is_listed)| is_listed).map(|it| it.1.address).collect()
    }
}

impl MirrorController {
    /// Takes charge of a volume whose donors have `record`, and whose map has no copies yet.
    pub fn new(map: Arc<Map>, record: &Record, zone: Name, queues: u16, now: Instant) -> Self {
        for (slab, copies) in map.slabs().zip(&record.slabs) {
            for copy in copies.iter().filter(|copy| copy.is_current) {
                let rebuild = slab
                    .add(Location { donor: DonorIndex(copy.donor.into()), region: copy.region });
                rebuild.into_iter().for_each(|rebuild| slab.complete(rebuild));
            }
        }
        record
            .vacant_slabs()
            .for_each(|slab| map.slab(slab.into()).set_provisioning(Provisioning::Vacant));
        let seat = |(place, identity): (u16, &Identity)| {
            let is_in_overlap = record.acting_set.contains(&place);
            Some(SeatNote { identity: identity.clone(), is_listed: true, is_in_overlap })
        };
        let seats = (0..).zip(&record.donors).map(seat).collect();
        let record = Record { zone, ..outline(record, record.host.clone()) };
        Self::resume(
            map,
            RestartState { record, queues, seats, ending: DetachPhase::NotBegun },
            now,
        )
    }

    /// Takes the place of a controller that has died. As a new writer, it fences all that one's writes.
    pub fn succeed(map: Arc<Map>, mut notes: RestartState, now: Instant) -> Self {
        // The checksums that a detach has saved belong to its generation.
        if notes.ending != DetachPhase::Sealed {
            notes.record.generation = notes.record.generation.next();
        }
        let controller = Self::resume(map, notes, now);
        controller.save_restart_state();
        controller
    }

    fn resume(
        map: Arc<Map>,
        RestartState { record, queues, seats, ending }: RestartState,
        now: Instant,
    ) -> Self {
        let seat = |SeatNote { identity, is_listed, is_in_overlap }| {
            let phase = if is_listed { Phase::Serving } else { Phase::Dismissed };
            let mut seat = DonorEntry::new(identity, phase, record.sequence, now);
            seat.is_in_overlap = is_in_overlap;
            seat
        };
        let mut seats: Vec<_> = seats.into_iter().map(|it| it.map(seat)).collect();
        seats.resize_with(map.seats(), || None);
        for (_, copy) in map.slabs().flat_map(|slab| slab.copies().each(CopySet::ALL)) {
            seats[copy.donor.0].iter_mut().for_each(|seat| seat.lent_slabs += 1);
        }
        Self {
            map,
            host: record.host.clone(),
            record,
            entries: Vec::new(),
            is_outdated: true,
            is_pending: false,
            active: None,
            doubt_since: None,
            superseded: None,
            is_reserving: false,
            queues,
            ending,
            seats,
            market: PoolView::default(),
            moves: BTreeMap::new(),
            demand: None,
            tasks: Vec::new(),
        }
    }

    /// The map that this controller looks after.
    pub fn map(&self) -> &Arc<Map> {
        &self.map
    }

    /// The donor that has this index, unless it is known to hold nothing.
    pub fn donor(&self, index: DonorIndex) -> Option<&Identity> {
        self.donors().find(|it| it.0 == index).map(|it| it.1)
    }

    /// The latest record.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// The donors that may hold anything of the volume, and whether each is one of its own.
    pub fn donors(&self) -> impl Iterator<Item = (DonorIndex, &Identity, bool)> {
        let seated = self.seated().filter(|(_, seat)| seat.phase != Phase::Gone);
        seated.map(|(donor, seat)| (donor, &seat.identity, seat.is_listed()))
    }

    /// What has nowhere to go, of the copies that are missing or that their donors want back.
    pub(crate) fn shortfall_bytes(&self) -> u64 {
        self.market.homeless * self.map.geometry.slab_bytes()
    }

    /// The donors that have asked for copies back which no other donor has room for.
    pub(crate) fn waiting_donors(&self) -> impl Iterator<Item = &Name> {
        let seats = self.seated().filter(|(donor, _)| self.market.waiting_donors.contains(donor));
        seats.map(|(_, seat)| &seat.identity.name)
    }

    /// Whether it has heard from every donor in reach, and has done all that it can for now.
    pub fn is_at_rest(&self, now: Instant) -> bool {
        let is_done =
            |seat: &DonorEntry| seat.duty.is_some() && seat.stored == Some(self.record.sequence);
        self.market.is_at_rest
            && self.is_recorded()
            && self
                .seated()
                .all(|(_, it)| it.is_away(now) || it.phase == Phase::Serving && is_done(it))
    }

    /// The donor is known to hold nothing of the volume.
    fn lose(&mut self, donor: DonorIndex) {
        let Some(seat) = self.seats[donor.0].as_mut().filter(|it| it.phase != Phase::Gone) else {
            return;
        };
        if seat.phase == Phase::Serving {
            log::warn!(
                "donor {} has restarted or freed the volume: its copies are gone",
                seat.identity.name
            );
        }
        self.dismiss(donor);
        self.seats[donor.0].iter_mut().for_each(|seat| seat.phase = Phase::Gone);
    }

    fn seated(&self) -> impl Iterator<Item = (DonorIndex, &DonorEntry)> {
        self.seats
            .iter()
            .enumerate()
            .filter_map(|(donor, seat)| Some((DonorIndex(donor), seat.as_ref()?)))
    }

    fn seats_where(&self, is_wanted: impl Fn(DonorIndex, &DonorEntry) -> bool) -> Vec<DonorIndex> {
        self.seated().filter(|&(donor, seat)| is_wanted(donor, seat)).map(|it| it.0).collect()
    }

    /// By seat.
    fn copies_held(&self) -> Vec<u64> {
        let mut held = vec![0; self.seats.len()];
        let copies = self.map.slabs().flat_map(|slab| slab.copies().each(CopySet::ALL));
        copies.for_each(|(_, copy)| held[copy.donor.0] += 1);
        held
    }

    fn observe(&mut self, now: Instant) {
        for (donor, place) in self.seats.iter_mut().enumerate() {
            let Some(seat) = place else { continue };
            let is_in_reach = self.map.reachability(DonorIndex(donor)).is_whole();
            seat.out_of_reach_since =
                (!is_in_reach).then(|| seat.out_of_reach_since.unwrap_or(now));
            place.take_if(|seat| {
                seat.phase == Phase::Gone && !seat.is_connected && seat.errand.is_none()
            });
        }
    }

    fn disconnect_all(&mut self) {
        let connected = self.seats_where(|_, seat| seat.is_connected);
        self.tasks.extend(connected.into_iter().map(Task::Disconnect));
    }

    fn forget(&mut self, dead: &[Incarnation]) {
        self.market.forget(dead);
        let is_dead = |(_, seat): &(_, &DonorEntry)| {
            seat.is_listed() && dead.contains(&seat.identity.incarnation)
        };
        for (donor, name) in Vec::from_iter(
            self.seated().filter(is_dead).map(|(it, seat)| (it, seat.identity.name.clone())),
        ) {
            log::warn!("donor {name} has been forgotten, and its copies with it");
            self.dismiss(donor);
        }
    }

    /// Drops the donor's copies, and takes it off the record.
    fn dismiss(&mut self, donor: DonorIndex) {
        let Some(seat) = self.seats[donor.0].as_mut().filter(|seat| seat.is_listed()) else {
            return;
        };
        self.map.lose_donor(donor);
        (seat.phase, seat.outdated, seat.is_in_overlap) =
            (Phase::Dismissed, self.record.sequence, false);
        self.tasks.extend(seat.is_connected.then_some(Task::Disconnect(donor)));
        self.is_outdated = true;
        self.save_restart_state();
    }
}
