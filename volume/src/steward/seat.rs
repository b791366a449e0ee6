//! What the steward knows of one donor, and what it should ask of it next.

use std::time::{Duration, Instant};

use swapmeet_protocol::{DonorInfo, Duty, Identity};

/// How long a donor may be out of reach before its copies are rebuilt elsewhere.
const GRACE: Duration = Duration::from_secs(3);
/// How long a donor keeps its seat without a copy, in case one is on its way.
const IDLE_GRACE: Duration = Duration::from_secs(10);
const RENEW_INTERVAL: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(1);
/// Nothing waits for a dismissed donor, and most of those that do not answer are dead.
const LAST_DISMISSAL_RETRY: Duration = Duration::from_secs(4);

pub(super) struct Seat {
    pub(super) identity: Identity,
    pub(super) phase: Phase,
    /// Whether the queues are being kept connected to it.
    pub(super) is_connected: bool,
    /// A donor is asked one thing at a time.
    pub(super) errand: Option<Errand>,
    /// The sequence number of the last record that it took.
    pub(super) stored: Option<u64>,
    /// Records up to this one must not go to it, since they do not know all that it has done.
    pub(super) outdated: u64,
    /// `None` until it has said.
    pub(super) duty: Option<(Duty, Instant)>,
    /// How many slabs it wants back because it holds more than it lends.
    pub(super) excess_slabs: u64,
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
pub(super) enum Errand {
    Store { sequence: u64 },
    Grant { slab: usize },
    Renew,
}

impl Seat {
    pub(super) fn new(identity: Identity, phase: Phase, sequence: u64, now: Instant) -> Self {
        Self {
            identity,
            phase,
            is_connected: false,
            errand: None,
            stored: None,
            outdated: sequence,
            duty: None,
            excess_slabs: 0,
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

    /// Whether it wants all its memory back.
    pub(super) fn is_leaving(&self) -> bool {
        self.duty.is_some_and(|(duty, _)| duty != Duty::Lending)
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
        let excess_slabs = info.held_bytes.saturating_sub(info.lend_bytes).div_ceil(slab_bytes);
        self.excess_slabs =
            if is_up_to_date { excess_slabs } else { excess_slabs.min(self.excess_slabs) };
    }

    pub(super) fn answered(&mut self) {
        self.retry.1 = Duration::ZERO;
    }

    pub(super) fn failed(&mut self, now: Instant) {
        let longest = if self.is_listed() { LAST_RETRY } else { LAST_DISMISSAL_RETRY };
        let pause = (2 * self.retry.1).clamp(FIRST_RETRY, longest);
        self.retry = (now + pause, pause);
    }
}
