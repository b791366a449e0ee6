//! The cleaner: empties one stripe at a time, by appending its live objects again.
//!
//! That one step gains room, empties a retiring group, restores parity and scrubs. Each object is
//! opened and sealed again, so damage is found here and never copied. A move loses to a write of
//! its page that came meanwhile.
//!
//! The objects of a strip are found by their headers, which a donor may have damaged. So if a strip
//! still has live objects after one walk, the cleaner reads the whole stripe, and walks every
//! rebuild of the strip too. Last, it looks for an object at every offset. Only what is live after
//! all that is lost.

use std::time::{Duration, Instant};

use swapmeet_queue::Action;
use swapmeet_transport::{Buffers, Direction, Tag};

use super::lane::Lane;
use crate::appender::Appender;
use crate::codec::parity;
use crate::columns::{Columns, Stripe};
use crate::links::Links;
use crate::log::{Blocked, Purpose, Version, Victim, Writer};
use crate::object::{ALIGNMENT, MAX_OBJECT_BYTES, Object, StripId, object_bytes};
use crate::spec::PackedSpec;
use crate::state::Entry;
use crate::store::Store;

pub(super) struct Cleaner {
    pub(super) lane: Lane,
    /// The stripe that is being read.
    victim: Option<Victim>,
    /// What the last victim was for. Moves and cleaning for room take turns, so that neither a
    /// repair nor the front end's writes can starve the other.
    last_purpose: Purpose,
    scrub_period: Duration,
    /// When the scrub last took a stripe.
    scrubbed_at: Instant,
    /// Where a strip is rebuilt.
    rebuilt: Box<[u8]>,
    mover: Mover,
}

/// Moves the live objects of a strip.
struct Mover {
    appender: Appender,
    /// Where an object is opened.
    object: Box<[u8]>,
}

/// How a walk through a strip gets from one object to the next.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Walk {
    ByHeaders,
    AtEveryOffset,
}

impl Cleaner {
    pub(super) fn new(
        spec: &PackedSpec,
        first_tag: Tag,
        scrub_period: Duration,
        now: Instant,
    ) -> Self {
        let (appender, object) = (Appender::new(Writer::Cleaner), vec![0; MAX_OBJECT_BYTES].into());
        Self {
            lane: Lane::new(first_tag),
            victim: None,
            last_purpose: Purpose::Room,
            scrub_period,
            scrubbed_at: now,
            rebuilt: vec![0; spec.strip_bytes].into(),
            mover: Mover { appender, object },
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.victim.is_some()
    }

    /// Starts to read the next victim, if the cleaner is free and there is one. Returns how soon
    /// the scrub is due, if the cleaner has nothing to do until then.
    pub(super) fn start(
        &mut self,
        store: &Store,
        links: &mut Links,
        buffers: &mut Buffers,
        act: &mut dyn FnMut(Action),
        now: Instant,
    ) -> Option<Duration> {
        if self.is_busy() {
            return None;
        }
        let up = |donor| links.is_up(donor);
        let (chosen, until_scrub) = store.with_log(|log| {
            let stripes = u32::try_from(log.stripe_count()).unwrap_or(u32::MAX).max(1);
            let until_scrub = (self.scrub_period / stripes).saturating_sub(now - self.scrubbed_at);
            let purposes = match self.last_purpose {
                Purpose::Room => [Purpose::Move, Purpose::Scrub, Purpose::Room],
                Purpose::Move | Purpose::Scrub => [Purpose::Room, Purpose::Move, Purpose::Scrub],
            };
            let mut due =
                purposes.into_iter().filter(|&it| it != Purpose::Scrub || until_scrub.is_zero());
            (due.find_map(|purpose| Some((purpose, log.victim(purpose, &up)?))), until_scrub)
        });
        let Some((purpose, victim)) = chosen else {
            return Some(until_scrub).filter(|it| !it.is_zero());
        };
        self.last_purpose = purpose;
        if purpose == Purpose::Scrub {
            self.scrubbed_at = now;
        }

        let stripe = victim.stripe;
        let live = Columns::first(stripe.data).filter(|column| victim.strips[column].is_some());
        let reachable = stripe.present.filter(|column| up(stripe.donor(column)));
        let present =
            if victim.is_suspect || !(live - reachable).is_empty() { reachable } else { live };
        self.lane.start(Direction::Read, &Stripe { present, ..stripe }, links, buffers, act);
        self.victim = Some(victim);
        None
    }

    /// Moves the victim's live objects, once all its READs have ended.
    pub(super) fn finish(&mut self, store: &Store, buffers: &mut Buffers) {
        let Some(victim) = self.victim.take_if(|_| self.lane.is_idle()) else { return };
        for (column, strip) in victim.strips.into_iter().enumerate() {
            let Some(strip) = strip else { continue };
            // The log chose the victim only when the stage had buffers for all of it. If it has
            // not after all, the rest of the stripe simply stays where it is.
            if self.empty_strip(&victim.stripe, column, strip, store, buffers).is_err() {
                return;
            }
        }
    }

    fn empty_strip(
        &mut self,
        stripe: &Stripe,
        column: usize,
        strip: StripId,
        store: &Store,
        buffers: &mut Buffers,
    ) -> Result<(), Blocked> {
        let (arrived, is_left) = (self.lane.arrived, || store.with_log(|log| log.is_stored(strip)));
        let others = arrived - Columns::one(column);
        let mut is_damaged = false;
        for walk in [Walk::ByHeaders, Walk::AtEveryOffset] {
            if arrived.has(column) && is_left() {
                self.mover.walk(walk, strip, buffers.get_mut(self.lane.tag(column)), store)?;
                is_damaged |= is_left();
            }
            for sources in others.subsets(stripe.data).take_while(|_| is_left()) {
                let factors = parity::decoding_factors(stripe.data, sources.0, column);
                self.rebuilt.fill(0);
                for source in sources.iter() {
                    let bytes = buffers.get_mut(self.lane.tag(source));
                    parity::add_scaled(factors[source], bytes, &mut self.rebuilt);
                }
                self.mover.walk(walk, strip, &self.rebuilt, store)?;
                is_damaged |= is_left();
            }
        }
        if is_damaged && arrived != stripe.present && is_left() {
            store.with_log(|log| log.suspect(strip));
        } else if is_damaged {
            store.count_checksum_error();
            store.with_log(|log| log.lose_strip(strip));
        }
        Ok(())
    }
}

impl Mover {
    /// Appends again each live object of `strip` that can be found in `bytes`, and that opens.
    fn walk(
        &mut self,
        walk: Walk,
        strip: StripId,
        bytes: &[u8],
        store: &Store,
    ) -> Result<(), Blocked> {
        let mut offset = 0;
        while let Some((page, body_bytes)) = bytes.get(offset..).and_then(Object::read_header) {
            let object = Object { page, strip, offset, body_bytes };
            let entry = Entry::Object { strip: strip.number, offset, body_bytes };
            if page < store.spec.pages && store.state.entry(page) == entry {
                self.move_object(object, &bytes[offset..], store)?;
            }
            offset += match walk {
                Walk::ByHeaders if body_bytes == 0 => break,
                Walk::ByHeaders => object_bytes(body_bytes),
                Walk::AtEveryOffset => ALIGNMENT,
            };
        }
        Ok(())
    }

    /// Appends `object` again from the start of `bytes`, if it opens and is still its page's
    /// version by then. Returns whether it did.
    fn move_object(
        &mut self,
        object: Object,
        bytes: &[u8],
        store: &Store,
    ) -> Result<bool, Blocked> {
        let copy = &mut self.object[..object.bytes()];
        copy.copy_from_slice(&bytes[..object.bytes()]);
        let Some(body) = object.open(&store.cipher, copy) else { return Ok(false) };
        self.appender.append(store, object.page, body, Some(Version::Object(object)))
    }
}

#[cfg(test)]
mod tests;
