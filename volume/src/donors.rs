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

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use swapmeet_protocol::{Duty, Identity, Incarnation, Record, Request, Serial};
use swapmeet_queue::DonorIndex;

use crate::driver::{RpcResult, Task};
use crate::slab_map::SlabMap;

const RENEW_INTERVAL: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(1);
/// The longest pause between retries for a donor that the volume has dropped
/// ([`Phase::Dismissed`]). Such donors are retried less often: nothing waits for them, and most
/// that fail are dead.
const LAST_DISMISSAL_RETRY: Duration = Duration::from_secs(4);

/// A volume's donors, by [`DonorIndex`].
pub struct DonorTable {
    entries: Vec<Option<DonorEntry>>,
    timeouts: DonorTimeouts,
}

/// How long a layout waits for its donors.
#[derive(Clone, Copy)]
pub struct DonorTimeouts {
    /// How long a donor may be unreachable before the volume goes on without its slabs.
    pub unreachable: Duration,
    /// How long a donor stays in the table without a slab.
    pub idle: Duration,
}

/// What a volume knows about one donor.
pub struct DonorEntry {
    identity: Identity,
    phase: Phase,
    timeouts: DonorTimeouts,
    /// True from a [`Task::Connect`] until the end of the [`Task::Disconnect`] after it.
    is_connected: bool,
    pending: Option<PendingRpc>,
    /// When the latest request was sent.
    asked_at: Instant,
    /// When the latest request that succeeded was sent. The donor was alive after that time.
    heard_as_of: Option<Instant>,
    /// True if the latest request failed. A refused grant is no failure.
    has_failed: bool,
    /// Whether the donor lends, drains or stops, and since when the volume has known that.
    duty: Option<(Duty, Instant)>,
    unreachable_since: Option<Instant>,
    /// When the donor was added, or last had a slab.
    last_used: Instant,
    next_renewal: Instant,
    retry_at: Instant,
    retry_pause: Duration,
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

/// Where a donor stands with a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The donor has yet to hear of the volume.
    Enlisting,
    /// The donor knows the volume, and may hold slabs of it.
    Serving,
    /// None of the donor's slabs counts any more, but it has yet to hear that it may free them.
    Dismissed,
    /// The volume needs nothing more from the donor.
    Gone,
}

/// The request that a donor has yet to answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PendingRpc {
    /// Store the record with this sequence number.
    Store(Serial),
    /// Keep the checksums of the slab with this number.
    SaveChecksums(usize),
    /// Lend memory for the slab with this number.
    Grant(usize),
    /// Renew the lease, and describe yourself. A cache's trade counts as this.
    Renew,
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

    /// A free index, or else that of the dropped ([`Phase::Dismissed`]) donor which has been unused
    /// for longest.
    pub fn reusable_index(&self) -> Option<DonorIndex> {
        let dismissed = || self.iter().filter(|(_, it)| !it.is_listed() && it.is_quiescent());
        self.free_index().or_else(|| Some(dismissed().min_by_key(|(_, it)| it.last_used)?.0))
    }

    /// How many more donors [`Self::enlist`] could add now.
    pub fn vacancies(&self) -> usize {
        self.entries.len()
            - self.iter().filter(|(_, it)| it.is_listed() || !it.is_quiescent()).count()
    }

    /// Puts a new entry at `donor`.
    pub fn insert(&mut self, donor: DonorIndex, identity: Identity, phase: Phase, now: Instant) {
        self.entries[donor.0] = Some(DonorEntry {
            identity,
            phase,
            timeouts: self.timeouts,
            is_connected: false,
            pending: None,
            asked_at: now,
            heard_as_of: None,
            has_failed: false,
            duty: None,
            unreachable_since: Some(now),
            last_used: now,
            next_renewal: now,
            retry_at: now,
            retry_pause: Duration::ZERO,
        });
    }

    /// Adds a donor that has yet to hear of the volume. `None` if the table is full.
    pub fn enlist(&mut self, identity: &Identity, now: Instant) -> Option<DonorIndex> {
        let donor = self.reusable_index()?;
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

impl DonorEntry {
    /// The donor's name, zone, address and incarnation.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Where the donor stands with the volume.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// The request that the donor has yet to answer.
    pub fn pending(&self) -> Option<PendingRpc> {
        self.pending
    }

    /// Whether the donor lends, drains or stops, and since when that is known. `None` until it
    /// says.
    pub fn duty(&self) -> Option<(Duty, Instant)> {
        self.duty
    }

    /// A time after which the donor is known to have been alive.
    pub fn heard_as_of(&self) -> Option<Instant> {
        self.heard_as_of
    }

    /// How long it is since the donor was added, or last had a slab.
    pub fn unused_for(&self, now: Instant) -> Duration {
        now - self.last_used
    }

    /// True if the donor is enlisting or serving, so that the volume's next record will list it.
    pub fn is_listed(&self) -> bool {
        matches!(self.phase, Phase::Enlisting | Phase::Serving)
    }

    /// True if the driver is trying to keep the queues connected to the donor.
    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    /// True if every queue had a connection to the donor at the last [`Self::set_reachable`].
    pub fn is_reachable(&self) -> bool {
        self.unreachable_since.is_none()
    }

    /// True if the donor has been unreachable for longer than [`DonorTimeouts::unreachable`], so
    /// that the volume goes on without its slabs.
    pub fn is_away(&self, now: Instant) -> bool {
        self.unreachable_since.is_some_and(|since| now >= since + self.timeouts.unreachable)
    }

    /// True if no new slab should be expected from the donor: it is away, or sits on a request.
    /// Over RDMA a frozen memserver's memory stays reachable, and a grant takes a minute to time
    /// out.
    pub fn is_unresponsive(&self, now: Instant) -> bool {
        self.is_away(now)
            || self.pending.is_some() && now >= self.asked_at + self.timeouts.unreachable
    }

    /// True if the donor's last request succeeded, and any request that it has yet to answer was
    /// sent less than `timeout` ago.
    pub fn answers_within(&self, timeout: Duration, now: Instant) -> bool {
        !self.has_failed && (self.pending.is_none() || now < self.asked_at + timeout)
    }

    /// True if the donor is draining or stopping, and so wants all its memory back.
    pub fn is_leaving(&self) -> bool {
        self.duty.is_some_and(|(duty, _)| duty != Duty::Lending)
    }

    /// True if the donor has held no slab of the volume for longer than [`DonorTimeouts::idle`].
    pub fn is_idle(&self, now: Instant) -> bool {
        self.unused_for(now) >= self.timeouts.idle
    }

    /// True if the donor has no request outstanding, and its back-off is over.
    pub fn can_be_asked(&self, now: Instant) -> bool {
        self.pending.is_none() && now >= self.retry_at && self.phase != Phase::Gone
    }

    /// True if it is time for the next [`PendingRpc::Renew`].
    pub fn is_due_for_renewal(&self, now: Instant) -> bool {
        now >= self.next_renewal
    }

    /// Moves the donor on to a later phase.
    pub fn set_phase(&mut self, phase: Phase) {
        self.phase = phase;
    }

    /// Records whether every queue has a connection to the donor.
    pub fn set_reachable(&mut self, is_reachable: bool, now: Instant) {
        self.unreachable_since = (!is_reachable).then(|| self.unreachable_since.unwrap_or(now));
    }

    /// The request that gives the donor `record`.
    pub fn store_request(&self, record: &Record) -> (PendingRpc, Request) {
        let request = if self.phase == Phase::Enlisting { Request::Enlist } else { Request::Store };
        (PendingRpc::Store(record.sequence), request(record.clone()))
    }

    /// Moves the donor on after it has stored a record. With its first it is serving, and the time
    /// that it has to become reachable starts. A dismissed donor is gone once a record that `is_news`
    /// has told it so.
    pub fn stored(&mut self, is_news: bool, now: Instant) {
        match self.phase {
            Phase::Enlisting => (self.phase, self.unreachable_since) = (Phase::Serving, Some(now)),
            Phase::Dismissed if is_news => self.phase = Phase::Gone,
            _ => {}
        }
    }

    /// Records that the donor has a slab, or is about to.
    pub fn mark_used(&mut self, now: Instant) {
        self.last_used = now;
    }

    /// Stores the `duty` that the donor has reported in answer to a heartbeat
    /// ([`PendingRpc::Renew`]), and schedules the next heartbeat.
    pub fn renewed(&mut self, duty: Duty, now: Instant) {
        self.next_renewal = now + RENEW_INTERVAL;
        if self.duty.is_none_or(|(known, _)| known != duty) {
            self.duty = Some((duty, now));
        }
    }

    /// Makes the next heartbeat to the donor ([`PendingRpc::Renew`]) due at once.
    pub fn renew_now(&mut self, now: Instant) {
        self.next_renewal = now;
    }

    /// Ends the outstanding request, and returns which request that was. A failed `answer`
    /// lengthens the donor's back-off, and a successful one resets it.
    pub fn end_rpc(&mut self, answer: &RpcResult, now: Instant) -> Option<PendingRpc> {
        let rpc = self.pending.take()?;
        let is_refused_grant = matches!((rpc, answer), (PendingRpc::Grant(_), Err(Some(_))));
        self.has_failed = answer.is_err() && !is_refused_grant;
        if answer.is_ok() {
            (self.heard_as_of, self.retry_pause) = (Some(self.asked_at), Duration::ZERO);
        } else {
            let longest = if self.is_listed() { LAST_RETRY } else { LAST_DISMISSAL_RETRY };
            self.retry_pause = (2 * self.retry_pause).clamp(FIRST_RETRY, longest);
            self.retry_at = now + self.retry_pause;
        }
        Some(rpc)
    }

    fn is_quiescent(&self) -> bool {
        !self.is_connected && self.pending.is_none()
    }
}
