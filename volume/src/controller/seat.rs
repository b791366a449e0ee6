//! What the controller knows of one donor, and what it should ask of it next.

use std::time::{Duration, Instant};

use swapmeet_allocator::is_worth_moving;
use swapmeet_protocol::{DonorInfo, Duty, Identity, Price, Refusal, Serial};

/// How long a donor may be out of reach before its copies are rebuilt elsewhere.
const GRACE: Duration = Duration::from_secs(3);
/// How long a donor keeps its seat without a copy, in case one is on its way.
const IDLE_GRACE: Duration = Duration::from_secs(10);
const RENEW_INTERVAL: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(1);
/// Nothing waits for a dismissed donor, and most of those that do not answer are dead.
const LAST_DISMISSAL_RETRY: Duration = Duration::from_secs(4);

pub(super) struct DonorEntry {
    pub(super) identity: Identity,
    pub(super) phase: Phase,
    /// Whether the queues are being kept connected to it.
    pub(super) is_connected: bool,
    /// A donor is asked one thing at a time.
    pub(super) errand: Option<PendingRpc>,
    /// When the last one began.
    asked_at: Instant,
    /// When the last one began that it has answered.
    pub(super) heard_as_of: Option<Instant>,
    has_failed: bool,
    /// Whether every record since the last one active has named it as a witness.
    pub(super) is_in_overlap: bool,
    /// The sequence number of the last record that it took.
    pub(super) stored: Option<Serial>,
    /// Records up to this one must not go to it, since they do not know all that it has done.
    pub(super) outdated: Serial,
    /// How many slabs it has in the latest record, and has granted since.
    pub(super) lent_slabs: u64,
    /// That of the latest record to free any of them.
    pub(super) frees_in_epoch: u64,
    /// It has been given the checksums of its slabs before this one.
    pub(super) saved_slabs: usize,
    /// `None` until it has said.
    pub(super) duty: Option<(Duty, Instant)>,
    /// How many slabs it wants back because it holds more than it lends, or is below its floor.
    pub(super) excess_slabs: u64,
    pub(super) ask: Price,
    /// How many slabs may be moved off it for their price.
    pub(super) credit: f64,
    pub(super) out_of_reach_since: Option<Instant>,
    /// When it last had a copy, or was about to.
    pub(super) last_used: Instant,
    next_renewal: Instant,
    retry: (Instant, Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// It has yet to hear of the volume.
    Enlisting,
    Serving,
    /// It has no copy that counts, and has yet to hear that it may free the rest.
    Dismissed,
    /// It holds nothing. The seat is free once its connections are gone.
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PendingRpc {
    Store { sequence: Serial },
    Save { slab: usize },
    Grant { slab: usize },
    Renew,
}

impl DonorEntry {
    /// How long a donor may take to answer before the volume goes on without it.
    pub(super) const PATIENCE: Duration = Duration::from_secs(2);

    pub(super) fn new(identity: Identity, phase: Phase, sequence: Serial, now: Instant) -> Self {
        Self {
            identity,
            phase,
            is_connected: false,
            errand: None,
            asked_at: now,
            heard_as_of: None,
            has_failed: false,
            is_in_overlap: false,
            stored: None,
            outdated: sequence,
            lent_slabs: 0,
            frees_in_epoch: 0,
            saved_slabs: 0,
            duty: None,
            excess_slabs: 0,
            ask: Price::ZERO,
            credit: 0.0,
            out_of_reach_since: Some(now),
            last_used: now,
            next_renewal: now,
            retry: (now, Duration::ZERO),
        }
    }

    /// Whether the record lists it.
    pub(super) fn is_listed(&self) -> bool {
        matches!(self.phase, Phase::Enlisting | Phase::Serving)
    }

    pub(super) fn is_away(&self, now: Instant) -> bool {
        self.out_of_reach_since.is_some_and(|since| now >= since + GRACE)
    }

    /// Whether no new copy should be expected of it. Over RDMA a memserver can be frozen while its
    /// memory stays in reach, and a grant's own deadline is a minute.
    pub(super) fn is_unresponsive(&self, now: Instant) -> bool {
        self.is_away(now) || self.errand.is_some() && now >= self.asked_at + GRACE
    }

    /// Whether it wants all its memory back.
    pub(super) fn is_leaving(&self) -> bool {
        self.duty.is_some_and(|(duty, _)| duty != Duty::Lending)
    }

    pub(super) fn is_granting(&self, slab: usize) -> bool {
        self.errand == Some(PendingRpc::Grant { slab })
    }

    /// For a seat that has no copy.
    pub(super) fn is_needless(&self, now: Instant) -> bool {
        self.is_leaving() || now >= self.last_used + IDLE_GRACE
    }

    pub(super) fn can_be_asked(&self, now: Instant) -> bool {
        self.errand.is_none() && now >= self.retry.0 && self.phase != Phase::Gone
    }

    pub(super) fn is_due_for_renewal(&self, now: Instant) -> bool {
        self.phase == Phase::Serving && now >= self.next_renewal
    }

    /// `is_up_to_date` says whether it has freed all that it is going to.
    pub(super) fn renewed(
        &mut self,
        info: &DonorInfo,
        slab_bytes: u64,
        is_up_to_date: bool,
        now: Instant,
    ) {
        self.next_renewal = now + RENEW_INTERVAL;
        if self.duty.is_none_or(|(duty, _)| duty != info.duty) {
            self.duty = Some((info.duty, now));
        }
        let mut leads = info.leads.iter().filter(|lead| lead.free_bytes >= slab_bytes);
        let may_shed = info.wish_bytes > 0 && leads.any(|lead| is_worth_moving(info.ask, lead.ask));
        let share = info.wish_bytes as f64 * self.lent_slabs as f64 / info.held_bytes.max(1) as f64;
        self.ask = info.ask;
        self.credit = if may_shed { self.credit.min(1.0) + share } else { 0.0 };
        let excess_slabs = info.excess_bytes.div_ceil(slab_bytes);
        self.excess_slabs =
            if is_up_to_date { excess_slabs } else { excess_slabs.min(self.excess_slabs) };
    }

    pub(super) fn is_prompt(&self, patience: Duration, now: Instant) -> bool {
        !self.has_failed && (self.errand.is_none() || now < self.asked_at + patience)
    }

    pub(super) fn begin_errand(&mut self, errand: PendingRpc, now: Instant) {
        (self.errand, self.asked_at) = (Some(errand), now);
    }

    pub(super) fn end_errand(
        &mut self,
        outcome: Result<(), &Option<Refusal>>,
        now: Instant,
    ) -> Option<PendingRpc> {
        let errand = self.errand.take()?;
        let is_mere_refusal = matches!((errand, outcome), (PendingRpc::Grant { .. }, Err(Some(_))));
        self.has_failed = outcome.is_err() && !is_mere_refusal;
        if outcome.is_ok() {
            (self.heard_as_of, self.retry.1) = (Some(self.asked_at), Duration::ZERO);
        } else {
            let longest = if self.is_listed() { LAST_RETRY } else { LAST_DISMISSAL_RETRY };
            let pause = (2 * self.retry.1).clamp(FIRST_RETRY, longest);
            self.retry = (now + pause, pause);
        }
        Some(errand)
    }
}
