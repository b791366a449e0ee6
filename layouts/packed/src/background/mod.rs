//! The background queue, which has no front end: it writes stripes, cleans them, and copies slabs.
//!
//! This is the only queue that writes to donors, and it writes only on a link that is up. A donor
//! fences a queue's old connection before it admits a new one, and all of a dead worker's. So a
//! WRITE that was given up can never land on top of a later one, and its row can be reused at once.

mod cleaner;
mod copier;
mod flusher;
mod lane;

use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_queue::{Action, Command, DonorIndex, Engine};
use swapmeet_transport::{Buffers, Fault, Tag};

use self::cleaner::Cleaner;
use self::copier::Copier;
use self::flusher::Flusher;
use crate::links::Links;
use crate::spec::PackedSpec;
use crate::store::{PAGES_PER_LOCK, Store};

/// How much of the index one turn searches for pages in lost strips, and the pause after it.
const SWEEP_PAGES: u64 = 128 * PAGES_PER_LOCK;
const SWEEP_PAUSE: Duration = Duration::from_millis(1);

/// How long stripes wait in the stage for the first links of a new worker. A stripe that went ahead
/// would lack parity although no donor has been lost (P1).
const LINK_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct BackgroundEngine {
    store: Arc<Store>,
    links: Links,
    flushers: Box<[Flusher]>,
    cleaner: Cleaner,
    copier: Copier,
    /// The next page that the search for pages in lost strips looks at.
    next_to_sweep: u64,
    /// When [`LINK_WAIT`] ends.
    links_due: Instant,
}

impl BackgroundEngine {
    /// How many buffers the queue needs, each as large as a strip.
    pub(crate) fn tags(spec: &PackedSpec) -> Tag {
        first_tag(spec, flusher_lanes(spec) + 1) + 1
    }

    /// The engine of the queue with this `number`.
    pub(crate) fn new(
        store: Arc<Store>,
        number: u16,
        scrub_period: Duration,
        now: Instant,
    ) -> Self {
        let (spec, lanes) = (store.spec, flusher_lanes(&store.spec));
        Self {
            links: Links::new(store.clone(), number, Self::tags(&spec), now),
            flushers: (0..lanes).map(|lane| Flusher::new(first_tag(&spec, lane))).collect(),
            cleaner: Cleaner::new(&spec, first_tag(&spec, lanes), scrub_period, now),
            copier: Copier::new(first_tag(&spec, lanes + 1)),
            next_to_sweep: 0,
            links_due: now + LINK_WAIT,
            store,
        }
    }

    /// Goes on marking the pages in lost strips as lost. Returns true if some are left.
    fn sweep(&mut self) -> bool {
        (0..SWEEP_PAGES / PAGES_PER_LOCK).all(|_| {
            let (start, pages) = (self.next_to_sweep, self.store.spec.pages);
            let end = pages.min(start + PAGES_PER_LOCK);
            self.store.with_log(|log| {
                if log.has_lost_strips() {
                    log.sweep_lost(start..end);
                    self.next_to_sweep = end % pages;
                }
                log.has_lost_strips()
            })
        })
    }
}

impl Engine for BackgroundEngine {
    fn submit(&mut self, _: Tag, _: Command) {
        unreachable!("the background queue has no front end");
    }

    fn transfer_done(&mut self, tag: Tag, donor: DonorIndex) {
        self.links.transfer_done(tag, donor);
        let Self { store, flushers, cleaner, copier, .. } = self;
        transfer_ended(&store.spec, flushers, cleaner, copier, tag, true);
    }

    fn link_up(&mut self, donor: DonorIndex, _: Instant) {
        self.links.set_up(donor, true);
    }

    fn link_broke(&mut self, donor: DonorIndex, _: Fault, _: Instant) {
        self.links.set_up(donor, false);
    }

    fn link_halted(&mut self, donor: DonorIndex) {
        let Self { store, links, flushers, cleaner, copier, .. } = self;
        links.halted(donor, |tag| {
            transfer_ended(&store.spec, flushers, cleaner, copier, tag, false)
        });
    }

    fn turn(
        &mut self,
        now: Instant,
        buffers: &mut Buffers,
        act: &mut dyn FnMut(Action),
    ) -> Option<Duration> {
        self.links.begin_turn(now);
        if self.store.is_abandoned() {
            return None;
        }
        let Self { store, links, flushers, cleaner, copier, .. } = self;
        flushers.iter_mut().for_each(|flusher| flusher.finish(store));
        cleaner.finish(store, buffers);
        copier.advance(store, links, buffers, act);
        if now >= self.links_due || store.with_log(|log| log.reaches_all(&|it| links.is_up(it))) {
            flushers.iter_mut().for_each(|flusher| flusher.start(store, links, buffers, act));
        }
        let until_scrub = cleaner.start(store, links, buffers, act, now);
        if self.sweep() { Some(SWEEP_PAUSE) } else { until_scrub }
    }

    /// A stripe goes to about five donors at once.
    fn write_window_pages(&self) -> Option<usize> {
        Some(3)
    }

    fn is_busy(&self) -> bool {
        self.cleaner.is_busy()
            || self.copier.is_busy()
            || self.flushers.iter().any(Flusher::is_busy)
    }

    fn take_news_for_controller(&mut self) -> bool {
        self.store.take_news_for_controller()
    }
}

/// How many stripes are written at once. Narrow stripes need more to keep the network busy.
fn flusher_lanes(spec: &PackedSpec) -> usize {
    (8 / spec.max_width()).max(2)
}

/// The tag of the first buffer of the lane with this number. The cleaner's lane comes last, and
/// the copier's one buffer after it.
fn first_tag(spec: &PackedSpec, lane: usize) -> Tag {
    (lane * spec.max_width()).try_into().unwrap_or(Tag::MAX)
}

fn transfer_ended(
    spec: &PackedSpec,
    flushers: &mut [Flusher],
    cleaner: &mut Cleaner,
    copier: &mut Copier,
    tag: Tag,
    has_succeeded: bool,
) {
    let (lane, column) = (usize::from(tag) / spec.max_width(), usize::from(tag) % spec.max_width());
    match flushers.get_mut(lane) {
        Some(flusher) => flusher.lane.transfer_ended(column, has_succeeded),
        None if tag == copier.tag => copier.transfer_ended(has_succeeded),
        None => cleaner.lane.transfer_ended(column, has_succeeded),
    }
}

#[cfg(test)]
mod tests {
    use swapmeet_protocol::GroupShape;
    use swapmeet_protocol::limits::PAGE_BYTES;
    use swapmeet_volume::{Location, StateFile};

    use super::*;
    use crate::appender::Appender;
    use crate::codec::Codec;
    use crate::log::{Group, Writer};
    use crate::state::State;

    /// How many strips a new queue sends `later`, after `events`. It has one stripe to write, at
    /// 1+1, and a link to donor 0.
    fn strips_sent(later: Duration, events: impl Fn(&mut BackgroundEngine, Instant)) -> usize {
        let (spec, start) = (PackedSpec::miniature(8, 8, 2, Codec::None), Instant::now());
        let file = StateFile::create_with_words(None, State::word_count(&spec, 1), 2).unwrap();
        State::create(&file, spec, 1, [7; 32]);
        let store = Arc::new(Store::new(file, 1).unwrap());
        let shape = GroupShape { data: 1, parity: 1, slab_bytes: spec.min_slab_bytes() };
        let slabs = [0, 1].map(|it| Location { donor: DonorIndex(it), ..Location::default() });
        let group = Group::new(shape, &slabs, spec.strip_bytes);
        store.with_log(|log| log.add_group(0, group));
        let mut appender = Appender::new(Writer::Front);
        for page in 0..4 {
            assert_eq!(appender.append(&store, page, &[1; PAGE_BYTES], None), Ok(true));
        }

        let mut buffers = Buffers::new(BackgroundEngine::tags(&spec), spec.strip_bytes).unwrap();
        let (mut engine, mut sent) = (BackgroundEngine::new(store, 1, Duration::MAX, start), 0);
        engine.link_up(DonorIndex(0), start);
        events(&mut engine, start + later);
        engine.turn(start + later, &mut buffers, &mut |_| sent += 1);
        sent
    }

    #[test]
    fn a_stripe_waits_briefly_for_a_link_whose_donor_is_not_at_fault() {
        let other = DonorIndex(1);
        assert_eq!(strips_sent(Duration::ZERO, |_, _| {}), 0);
        assert_eq!(strips_sent(Duration::ZERO, |engine, now| engine.link_up(other, now)), 2);
        assert_eq!(strips_sent(LINK_WAIT, |_, _| {}), 1);
        let breaks = |engine: &mut BackgroundEngine, now| {
            engine.link_up(other, now);
            engine.link_broke(other, Fault::HungUp, now);
        };
        assert_eq!(strips_sent(LINK_WAIT, breaks), 1);
    }
}
