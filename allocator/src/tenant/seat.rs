//! What a cache knows of one donor.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use swapmeet_protocol::{Advert, Identity, Price};

const TRADE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a donor may take over its first answer before another is tried too.
const PATIENCE: Duration = Duration::from_millis(500);
/// How long it may be without a data connection before its slabs are given up.
const GRACE: Duration = Duration::from_secs(6);
/// How long it keeps its seat without a slab.
const IDLE_GRACE: Duration = Duration::from_secs(3);

pub(super) struct Seat {
    pub(super) identity: Identity,
    pub(super) slabs: BTreeSet<u32>,
    /// The least bid that wins a slab, as far as is known.
    pub(super) price: Price,
    /// A donor is asked one thing at a time.
    pub(super) errand: Option<Errand>,
    /// Whether a data connection is being kept to it.
    pub(super) is_connected: bool,
    pub(super) is_closing: bool,
    opened: Instant,
    unlinked_since: Option<Instant>,
    next_trade: Instant,
}

pub(super) enum Errand {
    Trade,
    Bid(u32),
}

impl Seat {
    pub(super) fn new(lead: Advert, now: Instant) -> Self {
        Self {
            identity: lead.donor,
            slabs: BTreeSet::new(),
            price: lead.price,
            errand: None,
            is_connected: false,
            is_closing: false,
            opened: now,
            unlinked_since: Some(now),
            next_trade: now,
        }
    }

    /// Returns whether it was for the first time.
    pub(super) fn traded(&mut self, price: Price, now: Instant) -> bool {
        (self.price, self.next_trade) = (price, now + TRADE_INTERVAL);
        !std::mem::replace(&mut self.is_connected, true)
    }

    pub(super) fn linked(&mut self, is_up: bool, now: Instant) {
        if !is_up && self.is_linked() {
            self.next_trade = now;
        }
        self.unlinked_since = (!is_up).then(|| self.unlinked_since.unwrap_or(now));
    }

    pub(super) fn is_linked(&self) -> bool {
        self.unlinked_since.is_none()
    }

    pub(super) fn is_due_to_trade(&self, now: Instant) -> bool {
        now >= self.next_trade
    }

    pub(super) fn is_new(&self, now: Instant) -> bool {
        now < self.opened + PATIENCE
    }

    pub(super) fn is_away(&self, now: Instant) -> bool {
        self.unlinked_since.is_some_and(|since| now >= since + GRACE)
    }

    pub(super) fn is_needless(&self, now: Instant) -> bool {
        self.slabs.is_empty()
            && self.errand.is_none()
            && self.is_linked()
            && now >= self.opened + IDLE_GRACE
    }
}
