//! Keeps a volume's copies whole: chooses donors for new ones, and drops those that are not needed.
//!
//! The steward does no I/O and reads no clock. It watches the map, is told what donors answer, and
//! returns [`Task`]s. The copying itself is the repairer's, which it meets only in the map.

mod notes;
mod plan;
mod record;
mod seat;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_protocol::{DonorInfo, Identity, Incarnation, Name, Record, Refusal, Reply, Request};

pub use self::notes::{Ending, Notes};
use self::plan::Market;
use self::record::number;
use self::seat::{Errand, Phase, Seat};
use crate::map::{CopySet, DonorIndex, Location, Map};

const BUSY_TICK: Duration = Duration::from_millis(10);
const IDLE_TICK: Duration = Duration::from_millis(250);

/// A volume's decisions about its donors.
pub struct Steward {
    map: Arc<Map>,
    /// The latest. A record is in the notes before anybody sees it.
    record: Record,
    /// The state of each slab in it, or nothing if it is out of date for another reason.
    recorded: Vec<u64>,
    zone: Name,
    queues: u16,
    ending: Ending,
    /// By [`DonorIndex`].
    seats: Vec<Option<Seat>>,
    market: Market,
    tasks: Vec<Task>,
}

/// What the steward wants done.
#[derive(Debug)]
pub enum Task {
    /// Find out what the pool's donors have, and call [`Steward::surveyed`].
    Survey,
    /// Make a request of the donor in a seat, and call [`Steward::answered`].
    Ask(DonorIndex, Identity, Box<Request>),
    /// Keep every queue connected to it from now on.
    Connect(DonorIndex, Identity),
    /// Stop that, and call [`Steward::disconnected`] when its connections have been halted.
    Disconnect(DonorIndex),
    /// Have every queue take a turn.
    Wake,
}

impl Steward {
    /// Takes charge of a volume whose donors have `record`, and whose map has no copies yet.
    pub fn new(map: Arc<Map>, record: &Record, zone: Name, queues: u16, now: Instant) -> Self {
        for (slab, copies) in map.slabs().zip(&record.slabs) {
            for copy in copies.iter().filter(|copy| copy.is_current) {
                let rebuild = slab
                    .add(Location { donor: DonorIndex(copy.donor.into()), region: copy.region });
                rebuild.into_iter().for_each(|rebuild| slab.complete(rebuild));
            }
        }
        let seats = record.donors.iter().map(|donor| Some((donor.clone(), true))).collect();
        Self::resume(
            map,
            Notes { record: record.clone(), zone, queues, seats, ending: Ending::NotBegun },
            now,
        )
    }

    /// Takes the place of a steward that has died. As a new writer, it fences all that one's writes.
    pub fn succeed(map: Arc<Map>, mut notes: Notes, now: Instant) -> Self {
        // The checksums that a detach has saved belong to its generation.
        notes.record.generation += u64::from(!matches!(notes.ending, Ending::Witnessed(_)));
        let steward = Self::resume(map, notes, now);
        steward.take_notes();
        steward
    }

    fn resume(
        map: Arc<Map>,
        Notes { record, zone, queues, seats, ending }: Notes,
        now: Instant,
    ) -> Self {
        let seat = |(identity, is_listed)| {
            let phase = if is_listed { Phase::Serving } else { Phase::Dismissed };
            Seat::new(identity, phase, record.sequence, now)
        };
        let mut seats: Vec<_> = seats.into_iter().map(|it| it.map(seat)).collect();
        seats.resize_with(map.seats(), || None);
        let (recorded, market, tasks) = Default::default();
        Self { map, record, recorded, zone, queues, ending, seats, market, tasks }
    }

    /// Decides what is to be done now, and says how soon to call again even without news.
    pub fn poll(&mut self, now: Instant) -> (Vec<Task>, Duration) {
        self.observe(now);
        let wishes = self.plan(now);
        self.record_changes();
        for donor in (0..self.seats.len()).map(DonorIndex) {
            self.tend(donor, wishes.iter().find(|wish| wish.0 == donor).map(|wish| wish.1), now);
        }
        let is_busy = !wishes.is_empty() || self.market.rebuilds > 0 || !self.map.is_caught_up();
        (std::mem::take(&mut self.tasks), if is_busy { BUSY_TICK } else { IDLE_TICK })
    }

    /// The outcome of a [`Task::Ask`]. A donor that has restarted does not hold the volume, and one
    /// that did not answer has no refusal.
    pub fn answered(
        &mut self,
        donor: DonorIndex,
        answer: Result<Reply, Option<Refusal>>,
        now: Instant,
    ) {
        let (sequence, slab_bytes) = (self.record.sequence, self.map.geometry.slab_bytes());
        let is_recorded = self.is_recorded();
        let Some(seat) = &mut self.seats[donor.0] else { return };
        let Some(errand) = seat.errand.take() else { return };
        if answer.is_ok() {
            seat.answered()
        } else {
            seat.failed(now)
        }
        match (errand, answer) {
            (_, Err(Some(Refusal::NoSuchVolume))) => self.lose(donor),
            (Errand::Renew, Ok(Reply::Donor(info))) => {
                seat.renewed(&info, slab_bytes, is_recorded && seat.stored == Some(sequence), now);
                self.forget(&info.forgotten);
            }
            (Errand::Store { sequence }, Ok(_)) => self.stored(donor, sequence, now),
            (Errand::Grant { slab }, Ok(Reply::Granted(region)))
                if seat.phase == Phase::Serving =>
            {
                (seat.outdated, seat.last_used) = (sequence, now);
                self.market.take(seat.identity.incarnation, slab_bytes);
                self.map.slab(slab).add(Location { donor, region });
                self.recorded.clear();
            }
            (Errand::Grant { .. }, answer) => {
                self.market.rebuff(seat.identity.incarnation, answer.err().flatten(), now);
                // It may have granted the slab all the same.
                self.recorded.clear();
            }
            (Errand::Store { .. }, Err(refusal)) if seat.phase == Phase::Enlisting => {
                self.market.rebuff(seat.identity.incarnation, refusal, now);
                self.dismiss(donor);
            }
            _ => {}
        }
    }

    /// The outcome of a [`Task::Survey`].
    pub fn surveyed(&mut self, donors: Vec<DonorInfo>, now: Instant) {
        donors.iter().for_each(|donor| self.forget(&donor.forgotten));
        self.market.surveyed(donors, now);
    }

    /// The outcome of a [`Task::Disconnect`].
    pub fn disconnected(&mut self, donor: DonorIndex) {
        self.seats[donor.0].iter_mut().for_each(|seat| seat.is_connected = false);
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
    pub fn shortfall_bytes(&self) -> u64 {
        self.market.homeless * self.map.geometry.slab_bytes()
    }

    /// Whether it has heard from every donor in reach, and has done all that it can for now.
    pub fn is_at_rest(&self, now: Instant) -> bool {
        let is_done =
            |seat: &Seat| seat.duty.is_some() && seat.stored == Some(self.record.sequence);
        self.market.is_at_rest
            && self.is_recorded()
            && self
                .seated()
                .all(|(_, it)| it.is_away(now) || it.phase == Phase::Serving && is_done(it))
    }

    /// The donor is known to hold nothing of the volume.
    pub fn lose(&mut self, donor: DonorIndex) {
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

    fn seated(&self) -> impl Iterator<Item = (DonorIndex, &Seat)> {
        self.seats
            .iter()
            .enumerate()
            .filter_map(|(donor, seat)| Some((DonorIndex(donor), seat.as_ref()?)))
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
            let is_in_reach = self.map.reach(DonorIndex(donor)).is_whole();
            seat.out_of_reach_since =
                (!is_in_reach).then(|| seat.out_of_reach_since.unwrap_or(now));
            place.take_if(|seat| {
                seat.phase == Phase::Gone && !seat.is_connected && seat.errand.is_none()
            });
        }
    }

    /// Asks the next thing of one donor. It would `wish` for a copy of this slab.
    fn tend(&mut self, donor: DonorIndex, wish: Option<usize>, now: Instant) {
        let Self { map, record, seats, tasks, .. } = self;
        let Some(seat) = &mut seats[donor.0] else { return };
        if seat.phase == Phase::Serving && !seat.is_connected {
            seat.is_connected = true;
            tasks.push(Task::Connect(donor, seat.identity.clone()));
        }
        let &mut Record { volume, generation, sequence, .. } = record;
        let wants_record =
            sequence > seat.outdated && seat.stored != Some(sequence) && map.is_caught_up();
        let (errand, request) = match wish {
            _ if !seat.can_be_asked(now) => return,
            _ if seat.is_due_for_renewal(now) => {
                (Errand::Renew, Request::Renew { volume, generation })
            }
            _ if wants_record && seat.phase == Phase::Enlisting => {
                (Errand::Store { sequence }, Request::Enlist(record.clone()))
            }
            _ if wants_record => (Errand::Store { sequence }, Request::Store(record.clone())),
            // With every link up, no lost write is left to land in memory that is lent anew.
            Some(slab) if seat.phase == Phase::Serving && map.reach(donor).is_whole() => {
                let (bytes, number) = (map.geometry.bytes_of(slab), number(slab).into());
                (Errand::Grant { slab }, Request::Grant { volume, slab: number, bytes, sequence })
            }
            _ => return,
        };
        seat.errand = Some(errand);
        tasks.push(Task::Ask(donor, seat.identity.clone(), request.into()));
    }

    fn stored(&mut self, donor: DonorIndex, sequence: u64, now: Instant) {
        let Some(seat) = &mut self.seats[donor.0] else { return };
        seat.stored = Some(sequence);
        match seat.phase {
            Phase::Enlisting => (seat.phase, seat.out_of_reach_since) = (Phase::Serving, Some(now)),
            Phase::Dismissed if sequence > seat.outdated => seat.phase = Phase::Gone,
            _ => {}
        }
    }

    fn forget(&mut self, dead: &[Incarnation]) {
        self.market.forget(dead);
        let is_dead =
            |(_, seat): &(_, &Seat)| seat.is_listed() && dead.contains(&seat.identity.incarnation);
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
        (seat.phase, seat.outdated) = (Phase::Dismissed, self.record.sequence);
        self.tasks.extend(seat.is_connected.then_some(Task::Disconnect(donor)));
        self.recorded.clear();
        self.take_notes();
    }
}
