//! What a volume knows about one donor: its phase, its outstanding request and its back-off.

use std::time::{Duration, Instant};

use swapmeet_protocol::{DonorInfo, Duty, Identity, Price, Record, Request, Serial};

use crate::driver::RpcResult;

const RENEW_INTERVAL: Duration = Duration::from_secs(1);
/// A volume with many donors renews this seldom with those that want no memory back, in order to
/// keep its idle cost down. With the controller's tick that is under 2 s, after which `attach`
/// starts to suspect that the writer is dead.
const SLOW_RENEW_INTERVAL: Duration = Duration::from_millis(1700);
/// A request that fails sooner than this has been turned away, and has not merely gone unanswered.
const AT_ONCE: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(1);
/// The longest pause between retries for a donor that the volume has dropped
/// ([`Phase::Dismissed`]). Such donors are retried less often: nothing waits for them, and most
/// that fail are dead.
const LAST_DISMISSAL_RETRY: Duration = Duration::from_secs(4);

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
    pub(super) identity: Identity,
    pub(super) phase: Phase,
    timeouts: DonorTimeouts,
    /// True from a `Task::Connect` until the end of the `Task::Disconnect` after it.
    pub(super) is_connected: bool,
    pub(super) pending: Option<PendingRpc>,
    /// When the latest request was sent.
    pub(super) asked_at: Instant,
    /// When the latest request that succeeded was sent. The donor was alive after that time.
    heard_as_of: Option<Instant>,
    /// True if the latest request failed. A refused grant is no failure.
    has_failed: bool,
    /// True if the latest request failed at once, as it does when the donor's process is gone.
    has_failed_at_once: bool,
    /// Whether the donor lends, drains or stops, and since when the volume has known that.
    duty: Option<(Duty, Instant)>,
    /// What a GiB on the donor is worth to others, by its last heartbeat.
    pub(super) price: Option<Price>,
    unreachable_since: Option<Instant>,
    /// When the donor was added, or last had a slab.
    pub(super) last_used: Instant,
    next_renewal: Instant,
    retry_at: Instant,
    retry_pause: Duration,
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

impl DonorEntry {
    pub(super) fn new(
        identity: Identity,
        phase: Phase,
        timeouts: DonorTimeouts,
        now: Instant,
    ) -> Self {
        Self {
            identity,
            phase,
            timeouts,
            is_connected: false,
            pending: None,
            asked_at: now,
            heard_as_of: None,
            has_failed: false,
            has_failed_at_once: false,
            duty: None,
            price: None,
            unreachable_since: Some(now),
            last_used: now,
            next_renewal: now,
            retry_at: now,
            retry_pause: Duration::ZERO,
        }
    }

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

    /// True if the donor has been unreachable for less than `grace`, and is only silent, as a
    /// frozen one is. A donor whose host turns requests away has most likely lost its memory.
    pub fn may_return_within(&self, grace: Duration, now: Instant) -> bool {
        !self.has_failed_at_once && self.unreachable_since.is_none_or(|since| now < since + grace)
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
    /// that it has to become reachable starts. A dismissed donor is gone once a record that
    /// `is_news` has told it so.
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

    /// Stores the duty and the price that the donor has reported in answer to a heartbeat
    /// ([`PendingRpc::Renew`]), and schedules the next heartbeat. With `may_wait`, that comes later
    /// if the donor wants no memory back.
    pub fn renewed(&mut self, info: &DonorInfo, may_wait: bool, now: Instant) {
        let DonorInfo { duty, ask, price, excess_bytes, wish_bytes, .. } = *info;
        // A slab there would displace the donor's own work, or else a cache if one can be outbid.
        self.price = Some(if price == Price::FIRM { ask } else { price.without_margin() });
        let is_content = duty == Duty::Lending && excess_bytes == 0 && wish_bytes == 0;
        let is_slow = is_content && may_wait;
        self.next_renewal = now + if is_slow { SLOW_RENEW_INTERVAL } else { RENEW_INTERVAL };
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
        self.has_failed_at_once = self.has_failed && now < self.asked_at + AT_ONCE;
        if answer.is_ok() {
            (self.heard_as_of, self.retry_pause) = (Some(self.asked_at), Duration::ZERO);
        } else {
            let longest = if self.is_listed() { LAST_RETRY } else { LAST_DISMISSAL_RETRY };
            self.retry_pause = (2 * self.retry_pause).clamp(FIRST_RETRY, longest);
            self.retry_at = now + self.retry_pause;
        }
        Some(rpc)
    }

    /// True if the donor still answers, and has had a slab so lately that it may not have freed it.
    pub(super) fn may_soon_be_told(&self, now: Instant) -> bool {
        !self.has_failed && !self.is_idle(now)
    }

    pub(super) fn is_quiescent(&self) -> bool {
        !self.is_connected && self.pending.is_none()
    }
}
