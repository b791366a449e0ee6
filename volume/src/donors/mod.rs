//! The table of a volume's donors: each one's phase, outstanding request and connections.
//!
//! ```text
//! Enlisting ──▶ Serving ──▶ Dismissed ──▶ Gone ──▶ (the index is free)
//!     └─────────────────────────▲
//! ```
//!
//! A donor that is known to hold nothing goes to `Gone` from any phase. Invariants:
//!
//! - No two entries have the same incarnation, the id of one run of a donor's daemon.
//! - A donor has at most one request outstanding.
//! - Queues connect to a donor only once it is past `Enlisting`.
//! - An index is reused only when its donor has neither connections nor a request outstanding, so
//!   that no late outcome is taken for the next donor's.

mod entry;

use std::net::SocketAddr;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use swapmeet_protocol::{Identity, Incarnation, Price, Request};
use swapmeet_queue::DonorIndex;

pub use self::entry::{DonorEntry, DonorTimeouts, PendingRpc, Phase};
use crate::driver::Task;
use crate::slab_map::SlabMap;

/// A volume's donors, by [`DonorIndex`].
pub struct DonorTable {
    entries: Vec<Option<DonorEntry>>,
    timeouts: DonorTimeouts,
}

/// One entry of the donor table as the state file keeps it.
#[derive(Serialize, Deserialize)]
pub struct SavedDonor {
    /// The donor's name, zone, address and incarnation.
    pub identity: Identity,
    /// True if the volume's records still list the donor. False if the volume has dropped it.
    pub is_listed: bool,
    /// True if the donor is in the overlap set: the donors of which every new record must name one
    /// (see `records/acting_set.rs`).
    pub is_in_overlap: bool,
}

impl DonorTable {
    /// An empty table with room for `max_donors`.
    pub fn new(max_donors: usize, timeouts: DonorTimeouts) -> Self {
        Self { entries: (0..max_donors).map(|_| None).collect(), timeouts }
    }

    /// The table that an earlier worker has `saved`, or that a volume's first record gives.
    pub fn restore(
        max_donors: usize,
        timeouts: DonorTimeouts,
        saved: &[Option<SavedDonor>],
        now: Instant,
    ) -> Self {
        let mut table = Self::new(max_donors, timeouts);
        for (donor, saved) in table.indices().zip(saved) {
            let Some(SavedDonor { identity, is_listed, .. }) = saved else { continue };
            let phase = if *is_listed { Phase::Serving } else { Phase::Dismissed };
            table.insert(donor, identity.clone(), phase, now);
        }
        table
    }

    /// The table as the state file keeps it.
    pub fn save(&self, is_in_overlap: impl Fn(DonorIndex) -> bool) -> Vec<Option<SavedDonor>> {
        let save = |donor| {
            let (entry, is_in_overlap) = (self.get(donor)?, is_in_overlap(donor));
            Some(SavedDonor {
                identity: entry.identity.clone(),
                is_listed: entry.is_listed(),
                is_in_overlap,
            })
        };
        self.indices().map(save).collect()
    }

    /// The entry at `donor`, unless that index is free.
    pub fn get(&self, donor: DonorIndex) -> Option<&DonorEntry> {
        self.entries[donor.0].as_ref()
    }

    /// The entry at `donor`, unless that index is free.
    pub fn get_mut(&mut self, donor: DonorIndex) -> Option<&mut DonorEntry> {
        self.entries[donor.0].as_mut()
    }

    /// True if there is an entry at `donor`, and it passes `test`.
    pub fn is(&self, donor: DonorIndex, test: impl FnOnce(&DonorEntry) -> bool) -> bool {
        self.get(donor).is_some_and(test)
    }

    /// Every index, free or not.
    pub fn indices(&self) -> impl Iterator<Item = DonorIndex> + use<> {
        (0..self.entries.len()).map(DonorIndex)
    }

    /// Every entry, in order.
    pub fn iter(&self) -> impl Iterator<Item = (DonorIndex, &DonorEntry)> + Clone {
        let entries = self.entries.iter().enumerate();
        entries.filter_map(|(donor, entry)| Some((DonorIndex(donor), entry.as_ref()?)))
    }

    /// The *listed* donors: those in [`Phase::Enlisting`] or [`Phase::Serving`], which the volume's
    /// next record will name.
    pub fn listed(&self) -> impl Iterator<Item = (DonorIndex, &DonorEntry)> {
        self.iter().filter(|(_, entry)| entry.is_listed())
    }

    /// True if the volume has so many donors that their heartbeats are most of its idle cost.
    pub fn is_large(&self) -> bool {
        self.listed().nth(8).is_some()
    }

    /// What a GiB of the pool is worth: the median over the listed donors, since slabs move away
    /// from the few that are dear. `None` until a donor has answered a heartbeat.
    pub fn pool_price(&self) -> Option<Price> {
        let mut prices = Vec::from_iter(self.listed().filter_map(|(_, entry)| entry.price));
        prices.sort();
        prices.get(prices.len() / 2).copied()
    }

    /// The indices of the entries that pass `test`.
    pub fn select(&self, test: impl Fn(DonorIndex, &DonorEntry) -> bool) -> Vec<DonorIndex> {
        self.iter().filter(|&(donor, entry)| test(donor, entry)).map(|(donor, _)| donor).collect()
    }

    /// The entry for the donor with this incarnation, if there is one.
    pub fn find(&self, donor: Incarnation) -> Option<(DonorIndex, &DonorEntry)> {
        self.iter().find(|(_, entry)| entry.identity.incarnation == donor)
    }

    /// The lowest index that has no entry.
    pub fn free_index(&self) -> Option<DonorIndex> {
        self.indices().find(|&donor| self.get(donor).is_none())
    }

    /// A free index, or else that of a dropped ([`Phase::Dismissed`]) donor: one that is not about
    /// to be told so if there is any, and among those the one that has been unused for longest.
    fn reusable_index(&self, now: Instant) -> Option<DonorIndex> {
        let dismissed = self.iter().filter(|(_, it)| !it.is_listed() && it.is_quiescent());
        let oldest = dismissed.min_by_key(|(_, it)| (it.may_soon_be_told(now), it.last_used));
        self.free_index().or(oldest.map(|it| it.0))
    }

    /// How many more donors [`Self::enlist`] could add now, and still let the dropped donors that
    /// answer hear that they may free their slabs.
    pub fn vacancies(&self, now: Instant) -> usize {
        let is_needed =
            |it: &DonorEntry| it.is_listed() || !it.is_quiescent() || it.may_soon_be_told(now);
        self.entries.len() - self.iter().filter(|(_, it)| is_needed(it)).count()
    }

    /// Puts a new entry at `donor`.
    pub fn insert(&mut self, donor: DonorIndex, identity: Identity, phase: Phase, now: Instant) {
        self.entries[donor.0] = Some(DonorEntry::new(identity, phase, self.timeouts, now));
    }

    /// Adds a donor that has yet to hear of the volume. `None` if the table is full.
    pub fn enlist(&mut self, identity: &Identity, now: Instant) -> Option<DonorIndex> {
        let donor = self.reusable_index(now)?;
        log::info!("taking on donor {}", identity.name);
        self.insert(donor, identity.clone(), Phase::Enlisting, now);
        Some(donor)
    }

    /// Learns from `map` which donors the queues can reach, and frees the indices of those that are
    /// [`Phase::Gone`].
    pub fn update_reachability(&mut self, map: &dyn SlabMap, now: Instant) {
        for (donor, entry) in self.entries.iter_mut().enumerate() {
            entry
                .iter_mut()
                .for_each(|it| it.set_reachable(map.is_reachable(DonorIndex(donor)), now));
        }
        self.remove(|entry| entry.phase == Phase::Gone);
    }

    /// The listed donors that the user has declared `dead`. This logs each, so the caller must drop
    /// them.
    pub fn forgotten(&self, dead: &[Incarnation]) -> Vec<DonorIndex> {
        let forgotten =
            self.select(|_, it| it.is_listed() && dead.contains(&it.identity.incarnation));
        for &donor in &forgotten {
            log::warn!("donor {} has been forgotten, and its copies with it", self.names([donor]));
        }
        forgotten
    }

    /// The names of `donors`, as a list for a message.
    pub fn names(&self, donors: impl IntoIterator<Item = DonorIndex>) -> String {
        let entries = donors.into_iter().filter_map(|donor| self.get(donor));
        Vec::from_iter(entries.map(|entry| entry.identity.name.as_str())).join(", ")
    }

    /// Each donor that may still hold something of the volume, and whether it is listed.
    pub fn holders(&self) -> Vec<(Identity, bool)> {
        let holders = self.iter().filter(|(_, entry)| entry.phase != Phase::Gone);
        holders.map(|(_, entry)| (entry.identity.clone(), entry.is_listed())).collect()
    }

    /// Frees the index of each donor that the volume has dropped (see [`DonorEntry::is_listed`]),
    /// passes `test`, and has neither connections nor a request outstanding.
    pub fn remove(&mut self, test: impl Fn(&DonorEntry) -> bool) {
        for entry in &mut self.entries {
            entry.take_if(|it| !it.is_listed() && it.is_quiescent() && test(it));
        }
    }

    /// Records that `request` is being sent to `donor`, and returns the task that sends it.
    pub fn ask(
        &mut self,
        donor: DonorIndex,
        (rpc, request): (PendingRpc, Request),
        now: Instant,
    ) -> Option<Task> {
        let entry = self.get_mut(donor).filter(|entry| entry.pending.is_none())?;
        (entry.pending, entry.asked_at) = (Some(rpc), now);
        Some(Task::Ask(donor, entry.identity.clone(), request.into()))
    }

    /// The task that connects the queues to a serving donor, unless that task has been given
    /// already.
    pub fn connect(&mut self, donor: DonorIndex) -> Option<Task> {
        let entry =
            self.get_mut(donor).filter(|it| it.phase == Phase::Serving && !it.is_connected)?;
        entry.is_connected = true;
        Some(Task::Connect(donor, entry.identity.clone()))
    }

    /// The task that disconnects the queues from `donor`, if they are being kept connected.
    pub fn disconnect(&self, donor: DonorIndex) -> Option<Task> {
        self.is(donor, |entry| entry.is_connected).then_some(Task::Disconnect(donor))
    }

    /// The tasks that disconnect the queues from every donor.
    pub fn disconnect_all(&self) -> impl Iterator<Item = Task> {
        self.indices().filter_map(|donor| self.disconnect(donor))
    }

    /// Records that a [`Task::Disconnect`] has ended, so that no queue is connected to `donor`.
    pub fn disconnected(&mut self, donor: DonorIndex) {
        if let Some(entry) = self.get_mut(donor) {
            entry.is_connected = false;
        }
    }

    /// True if `donor` may still be sent requests.
    pub fn keeps_session(&self, donor: DonorIndex) -> bool {
        self.is(donor, |entry| entry.phase != Phase::Gone)
    }

    /// The addresses of the donors that the volume uses ([`Self::listed`]).
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.listed().map(|(_, entry)| entry.identity.address).collect()
    }

    /// # Panics
    /// If an invariant of this module does not hold.
    pub fn check_invariants(&self) {
        for (donor, entry) in self.iter() {
            let first = self.find(entry.identity.incarnation).map(|(first, _)| first);
            assert_eq!(first, Some(donor), "a donor has two entries");
            assert!(
                entry.phase != Phase::Enlisting || !entry.is_connected,
                "{donor:?} was connected early"
            );
        }
    }
}
