//! Which donors a queue can reach, which of them to read from, and which of the others a write
//! should still wait for.
//!
//! A *link* is the queue's connection to one donor. Links start out down.
//!
//! ```text
//! Down ──came_up──▶ Up ──broke──▶ Down
//! ```
//!
//! A write that goes on without a copy makes that copy stale, which costs a repair. Waiting costs a
//! pause. So a link that is down is *awaited*, for [`RECONNECT_GRACE`], only if the fault was
//! probably this host's and a new connection is moments away.
//!
//! Invariant: the map's `Reachability` of a donor counts this queue as down exactly while the link
//! is `Down`, and as having unfenced writes exactly while the link says so.

use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_queue::{DEPTH, DonorIndex, Pace};
use swapmeet_transport::{Fault, Tag};
use swapmeet_volume::SlabMap;

use crate::map::Map;

/// How long writes wait for a donor whose connection is expected back ([`Links::is_awaited`]). This
/// is long enough to reconnect to a donor that is up.
pub(super) const RECONNECT_GRACE: Duration = Duration::from_secs(5);

/// Reads keep to one donor while it has fewer pages than this in flight. With half the depth, one
/// donor never has more than half of a queue's reads that another could serve, which is how many
/// spare buffers it takes to leave a late donor.
pub(crate) const BATCH_PAGES: Tag = DEPTH / 2;

/// Reads do not keep to a donor that usually takes more than this many times as long as another.
const SLOW_FACTOR: u32 = 4;

pub(super) struct Links {
    map: Arc<Map>,
    /// The state of this queue's connection to each donor, by donor index.
    links: Box<[Link]>,
    pace: Pace,
    /// By donor index: how many pages are in flight.
    pages_in_flight: Box<[u64]>,
    /// By the id of a buffer: how many pages each of its latest transfers has.
    transfer_pages: Box<[u64]>,
    /// The donor of the latest read.
    source: DonorIndex,
}

#[derive(Clone, Copy)]
enum Link {
    /// The queue is connected to the donor. `has_worked` is true once a transfer has succeeded on
    /// this connection.
    Up { since: Instant, has_worked: bool },
    /// The queue has no connection to the donor. Writes wait for a new one until `awaited_until`.
    /// `has_unfenced_writes` is true if a write that the queue has given up on may still land on
    /// the donor.
    Down { awaited_until: Option<Instant>, has_unfenced_writes: bool },
}

impl Links {
    pub(super) fn new(map: Arc<Map>, buffers: Tag) -> Self {
        let down = Link::Down { awaited_until: None, has_unfenced_writes: false };
        Self {
            links: vec![down; map.max_donors()].into(),
            pace: Pace::new(map.max_donors()),
            pages_in_flight: vec![0; map.max_donors()].into(),
            transfer_pages: vec![0; buffers.into()].into(),
            map,
            source: DonorIndex(0),
        }
    }

    /// Starts afresh with `map`, which numbers the donors anew. Every link must be down.
    pub(super) fn restart(&mut self, map: Arc<Map>) {
        self.links.fill(Link::Down { awaited_until: None, has_unfenced_writes: false });
        self.map = map;
    }

    pub(super) fn is_up(&self, donor: DonorIndex) -> bool {
        matches!(self.links[donor.0], Link::Up { .. })
    }

    /// True if the link to `donor` is up, and the donor is not late (see [`Pace`]).
    pub(super) fn is_prompt(&self, donor: DonorIndex, now: Instant) -> bool {
        self.is_up(donor) && !self.pace.is_late(donor, now)
    }

    /// Chooses which of `donors` to read from. A late donor is the last choice. The first is the
    /// donor of the latest read, so that reads travel in batches, unless it has [`BATCH_PAGES`] in
    /// flight or is much slower than another. Then it is the donor with the fewest transfers, so
    /// that a load uses every NIC, and of those the quickest.
    pub(super) fn choose_source(
        &mut self,
        donors: impl Iterator<Item = DonorIndex> + Clone,
        now: Instant,
    ) -> Option<DonorIndex> {
        let Self { pace, source: latest, .. } = self;
        let quickest = donors.clone().map(|it| pace.usual_wait(it)).min()?;
        let keeps_reads = self.pages_in_flight[latest.0] < BATCH_PAGES.into()
            && pace.usual_wait(*latest) <= SLOW_FACTOR * quickest;
        let source = donors.min_by_key(|&it| {
            let is_first_choice = keeps_reads && it == *latest;
            (pace.is_late(it, now), !is_first_choice, pace.in_flight(it), pace.usual_wait(it))
        })?;
        self.source = source;
        Some(source)
    }

    /// True if this queue is connected to `donor`, and no queue has given up on a write to that
    /// donor which could land on top of a new one.
    pub(super) fn takes_writes(&self, donor: DonorIndex) -> bool {
        self.is_up(donor) && !self.map.reachability(donor).has_unfenced_writes()
    }

    /// True if this queue has no connection to `donor`, and writes should wait for a new one rather
    /// than drop the donor's copies.
    pub(super) fn is_awaited(&self, donor: DonorIndex, now: Instant) -> bool {
        matches!(self.links[donor.0], Link::Down { awaited_until: Some(until), .. } if now < until)
    }

    pub(super) fn came_up(&mut self, donor: DonorIndex, now: Instant) {
        // If no donor could be reached, this host was cut off, and the other donors will be back
        // too.
        if self.links.iter().all(|link| matches!(link, Link::Down { .. })) {
            for link in &mut self.links {
                if let Link::Down { awaited_until, .. } = link {
                    *awaited_until = Some(now + RECONNECT_GRACE);
                }
            }
        }
        if let Link::Down { has_unfenced_writes, .. } = self.links[donor.0] {
            self.links[donor.0] = Link::Up { since: now, has_worked: false };
            self.map.reachability(donor).came_up(has_unfenced_writes);
        }
    }

    pub(super) fn begin_turn(&mut self, now: Instant) {
        self.pace.begin_turn(now);
    }

    /// Counts a transfer of `pages` between the buffer with this `id` and `donor`.
    pub(super) fn started(&mut self, id: Tag, donor: DonorIndex, pages: u64, now: Instant) {
        self.pace.started(donor, now);
        self.transfer_pages[usize::from(id)] = pages;
        self.pages_in_flight[donor.0] += pages;
    }

    pub(super) fn halted(&mut self, donor: DonorIndex) {
        self.pace.halted(donor);
        self.pages_in_flight[donor.0] = 0;
    }

    pub(super) fn finished(&mut self, id: Tag, donor: DonorIndex) {
        self.pace.finished(donor);
        self.pages_in_flight[donor.0] -= self.transfer_pages[usize::from(id)];
        if let Link::Up { has_worked, .. } = &mut self.links[donor.0] {
            *has_worked = true;
        }
    }

    pub(super) fn broke(&mut self, donor: DonorIndex, fault: Fault, now: Instant) {
        let Link::Up { since, has_worked } = self.links[donor.0] else { return };
        // A link (the queue's connection to a donor) that comes up and then fails every transfer
        // must not hold up writes for ever.
        let was_working = has_worked || now >= since + RECONNECT_GRACE;
        let is_worth_waiting = was_working && matches!(fault, Fault::Local(_));
        let awaited_until = is_worth_waiting.then(|| now + RECONNECT_GRACE);
        self.links[donor.0] = Link::Down { awaited_until, has_unfenced_writes: false };
        self.map.reachability(donor).broke();
    }

    /// Notes that a write which may still land on `donor` is being given up, although the copy
    /// there has not been dropped. No queue then writes to `donor` until this queue has
    /// reconnected, which fences the old write. Does nothing if the link is up.
    pub(super) fn note_unfenced_writes(&mut self, donor: DonorIndex) {
        if let Link::Down { has_unfenced_writes: has_unfenced_writes @ false, .. } =
            &mut self.links[donor.0]
        {
            *has_unfenced_writes = true;
            self.map.reachability(donor).add_unfenced_writes();
        }
    }
}
