//! Reads pages: from the stage, with one READ of the object (P3), or by rebuilding the object from
//! the same bytes of the stripe's other strips.
//!
//! A *fetch* is the reading of one object from donors. Its READs land in *slots*, buffers that are
//! the reader's own. So a READ that is late keeps only its slot, and the command can end without
//! it.
//!
//! ```text
//! READ the object ──it opens──────────────────────────────────────────────▶ done
//!       │ late, failed, or it does not open                                   ▲
//!       ▼                                                                     │
//! look the page up again ──the same object──▶ READ the other strips ──some k rebuild it
//!       │ another version                           │ all have come, and none do: corrupt
//!       ▼                                           ▼ too few can be reached: wait
//! start again
//! ```
//!
//! A row can be cleaned and reused while a READ of it is on its way. Those bytes do not open, since
//! they have another nonce, and the second look-up tells that case from corruption.

use std::io;

use swapmeet_protocol::limits::{MAX_GROUP_SLABS, PAGE_BYTES};
use swapmeet_queue::{Action, IoError};
use swapmeet_transport::{Buffers, Direction, Memory, Tag, Transfer};

use crate::codec::{Compressor, parity};
use crate::columns::{Columns, Stripe};
use crate::links::Links;
use crate::log::{Found, Version};
use crate::object::{MAX_OBJECT_BYTES, Object};
use crate::spec::PackedSpec;
use crate::store::Store;

/// The most READs in flight to one donor, which is also the most slots that a silent one can keep.
const SLOTS_PER_DONOR: Tag = 32;
/// The size of a slot: the largest object, rounded up so that 32 slots are whole pages.
pub(super) const SLOT_BYTES: usize = MAX_OBJECT_BYTES.next_multiple_of(128);

pub(super) struct Reader {
    buffers: Buffers,
    /// By slot: the fetch and the column that its READ is for. `None` if no fetch wants it any
    /// more.
    owners: Box<[Option<(usize, usize)>]>,
    free_slots: Vec<Tag>,
    /// The fetches, in no order, and the numbers of the entries that are in use and that are not.
    fetches: Box<[Option<Fetch>]>,
    active: Vec<usize>,
    unused: Vec<usize>,
    /// Where an object is copied from the stage, or rebuilt.
    object: Box<[u8]>,
}

/// The page of a command that is being read.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub(super) tag: Tag,
    /// The page's position in the command.
    pub(super) position: usize,
    pub(super) page: u64,
}

struct Fetch {
    wanted: Wanted,
    object: Object,
    stripe: Stripe,
    /// The column that holds the object itself.
    target: usize,
    /// The slot of each column that is `pending` or has `arrived`.
    slots: [Tag; MAX_GROUP_SLABS],
    pending: Columns,
    arrived: Columns,
    /// The columns that had arrived at the last attempt to open the object.
    tried: Columns,
    /// True if the object itself has arrived and failed to open, although it is still live.
    is_corrupt: bool,
}

/// How the reading of a page has ended.
#[derive(Clone, Copy)]
pub(super) enum Outcome {
    /// The page is in its command's buffer, and this is the version that was read.
    Done(Version),
    Failed(IoError),
    /// The page has changed. Read it again at once.
    Changed,
    /// Too many READs are in flight. Try again when one has ended.
    Busy,
    /// Too few donors can be reached. Try again later (G4).
    Unreachable,
}

/// What the reader works with during one turn.
pub(super) struct Context<'a> {
    pub(super) store: &'a Store,
    pub(super) links: &'a mut Links,
    pub(super) compressor: &'a mut Compressor,
    /// The commands' buffers.
    pub(super) buffers: &'a mut Buffers,
    pub(super) act: &'a mut dyn FnMut(Action),
}

impl Reader {
    /// How many slots a queue has: enough for reads to go on at full depth while as many donors are
    /// silent as the volume can do without.
    pub(super) fn slots(spec: &PackedSpec) -> Tag {
        SLOTS_PER_DONOR * (Tag::from(spec.parity()) + 2)
    }

    pub(super) fn new(spec: &PackedSpec) -> io::Result<Self> {
        let slots = Self::slots(spec);
        Ok(Self {
            buffers: Buffers::new(slots, SLOT_BYTES)?,
            owners: vec![None; slots.into()].into(),
            free_slots: (0..slots).rev().collect(),
            fetches: (0..slots).map(|_| None).collect(),
            active: Vec::with_capacity(slots.into()),
            unused: (0..slots.into()).collect(),
            object: vec![0; MAX_OBJECT_BYTES].into(),
        })
    }

    pub(super) fn memory(&self) -> Memory {
        self.buffers.memory()
    }

    /// Starts to read a page. Returns `None` if the outcome will come from [`Self::advance`].
    pub(super) fn read(&mut self, wanted: Wanted, cx: &mut Context<'_>) -> Option<Outcome> {
        match cx.store.with_log(|log| log.find(wanted.page, &mut self.object)) {
            Found::Filled(bytes) => {
                wanted.buffer(cx.buffers).as_chunks_mut().0.fill(bytes.to_le_bytes());
                Some(Outcome::Done(Version::Filled(bytes)))
            }
            Found::Lost => Some(Outcome::Failed(IoError::Lost)),
            Found::Staged(object) => Some(match deliver(&object, &mut self.object, wanted, cx) {
                Some(()) => Outcome::Done(Version::Object(object)),
                None => Outcome::Failed(IoError::Corrupt),
            }),
            Found::Stored(object, stripe, target) => {
                let Some(&number) = self.unused.last() else { return Some(Outcome::Busy) };
                let (slots, pending, arrived, tried, is_corrupt) = Default::default();
                let mut fetch = Fetch {
                    wanted,
                    object,
                    stripe,
                    target,
                    slots,
                    pending,
                    arrived,
                    tried,
                    is_corrupt,
                };
                let outcome = self.ask(number, &mut fetch, cx);
                if outcome.is_none() {
                    self.fetches[number] = Some(fetch);
                    self.active.extend(self.unused.pop());
                }
                outcome
            }
        }
    }

    /// Takes every fetch as far as it can go, and reports those that end to `ended`.
    pub(super) fn advance(&mut self, cx: &mut Context<'_>, mut ended: impl FnMut(Wanted, Outcome)) {
        for place in (0..self.active.len()).rev() {
            let number = self.active[place];
            let needs_step = |it: &mut Fetch| it.arrived != it.tried || !it.is_on_time(cx.links);
            let Some(mut fetch) = self.fetches[number].take_if(needs_step) else { continue };
            match self.step(number, &mut fetch, cx) {
                None => self.fetches[number] = Some(fetch),
                Some(outcome) => {
                    self.end(place, &fetch);
                    ended(fetch.wanted, outcome);
                }
            }
        }
    }

    /// Drops the fetches of the command with this `tag`, so that they never touch its buffer.
    pub(super) fn cancel(&mut self, tag: Tag) {
        for place in (0..self.active.len()).rev() {
            if let Some(fetch) = self.fetches[self.active[place]].take_if(|it| it.wanted.tag == tag)
            {
                self.end(place, &fetch);
            }
        }
    }

    /// Records that the READ into `slot` has ended.
    pub(super) fn transfer_ended(&mut self, slot: Tag, has_succeeded: bool) {
        let owner = self.owners[usize::from(slot)].take();
        if let Some((number, column)) = owner
            && let Some(fetch) = &mut self.fetches[number]
        {
            fetch.pending = fetch.pending - Columns::one(column);
            if has_succeeded {
                fetch.arrived = fetch.arrived | Columns::one(column);
                return;
            }
        }
        self.free_slots.push(slot);
    }

    fn step(&mut self, number: usize, fetch: &mut Fetch, cx: &mut Context<'_>) -> Option<Outcome> {
        let outcome = if self.open(fetch, cx).is_some() {
            Outcome::Done(Version::Object(fetch.object))
        } else if fetch.is_on_time(cx.links) {
            return None;
        } else {
            match cx.store.with_log(|log| log.find(fetch.wanted.page, &mut self.object)) {
                Found::Stored(object, stripe, _) if fetch.still_fits(object, &stripe) => {
                    fetch.stripe = stripe;
                }
                _ => return Some(Outcome::Changed),
            }
            if fetch.arrived.has(fetch.target) {
                fetch.is_corrupt = true;
                cx.store.with_log(|log| log.suspect(fetch.object.strip));
            }
            self.ask(number, fetch, cx)?
        };
        if fetch.is_corrupt && matches!(outcome, Outcome::Done(_) | Outcome::Failed(_)) {
            cx.store.count_checksum_error();
        }
        Some(outcome)
    }

    /// Tries to deliver the page from the strips that have arrived since the last attempt.
    fn open(&mut self, fetch: &mut Fetch, cx: &mut Context<'_>) -> Option<()> {
        let fresh = fetch.arrived - std::mem::replace(&mut fetch.tried, fetch.arrived);
        let Fetch { wanted, object, target, slots, .. } = *fetch;
        if fresh.has(target)
            && deliver(&object, self.buffers.get_mut(slots[target]), wanted, cx).is_some()
        {
            return Some(());
        }
        let (data, rebuilt) = (fetch.stripe.data, &mut self.object[..object.bytes()]);
        let others = fetch.arrived - Columns::one(target);
        others.subsets(data).filter(|&sources| !(sources & fresh).is_empty()).find_map(|sources| {
            let factors = parity::decoding_factors(data, sources.0, target);
            rebuilt.fill(0);
            for column in sources.iter() {
                let source = &self.buffers.get_mut(slots[column])[..rebuilt.len()];
                parity::add_scaled(factors[column], source, rebuilt);
            }
            deliver(&object, rebuilt, wanted, cx)
        })
    }

    /// Starts the READs that `fetch` needs next. Returns an outcome if none is in flight after
    /// that.
    fn ask(&mut self, number: usize, fetch: &mut Fetch, cx: &mut Context<'_>) -> Option<Outcome> {
        let (stripe, object, target) = (fetch.stripe, fetch.object, Columns::one(fetch.target));
        let asked = fetch.pending | fetch.arrived;
        let unasked = stripe.present - asked;
        let is_enough = |columns: Columns| (columns - target).len() >= stripe.data;
        let prompt = |columns: Columns| columns.filter(|it| cx.links.is_prompt(stripe.donor(it)));
        let has_room = |it| cx.links.in_flight(stripe.donor(it)) < SLOTS_PER_DONOR.into();

        let wanted = if !prompt(unasked & target).is_empty() {
            target
        } else if !prompt(unasked).is_empty()
            && is_enough(prompt(unasked | fetch.pending) | fetch.arrived)
        {
            prompt(unasked)
        } else {
            // Only the late donors are left to ask.
            let up = unasked.filter(|column| cx.links.is_up(stripe.donor(column)));
            if is_enough(up | asked) { up } else { up & target }
        };
        let ready = wanted.filter(has_room);
        let is_of_use = ready.has(fetch.target) || is_enough(ready | asked);
        if is_of_use && ready.len() <= self.free_slots.len() {
            let slots = self.free_slots.drain(self.free_slots.len() - ready.len()..);
            for (column, tag) in ready.iter().zip(slots) {
                (fetch.slots[column], self.owners[usize::from(tag)]) =
                    (tag, Some((number, column)));
                let (local, remote) = (
                    self.buffers.lend(tag, 0..object.bytes()),
                    stripe.address(column, object.offset),
                );
                let transfer = Transfer { tag, direction: Direction::Read, local, remote };
                cx.links.start(stripe.donor(column), transfer, cx.act);
            }
            fetch.pending = fetch.pending | ready;
        }

        let is_hopeless =
            unasked.is_empty() || fetch.is_corrupt && !is_enough(stripe.present | asked);
        fetch.pending.is_empty().then_some(if is_hopeless {
            Outcome::Failed(IoError::Corrupt)
        } else if wanted.is_empty() {
            Outcome::Unreachable
        } else {
            Outcome::Busy
        })
    }

    /// Frees what the fetch at `place` in `active` holds. Its READs in flight keep their slots.
    fn end(&mut self, place: usize, fetch: &Fetch) {
        self.unused.push(self.active.swap_remove(place));
        self.free_slots.extend(fetch.arrived.iter().map(|column| fetch.slots[column]));
        fetch
            .pending
            .iter()
            .for_each(|column| self.owners[usize::from(fetch.slots[column])] = None);
    }
}

impl Fetch {
    /// True if this is a fetch of `object`, and its READs in flight are to the donors of `stripe`.
    /// One to a donor whose slab has moved would never be seen to be late.
    fn still_fits(&self, object: Object, stripe: &Stripe) -> bool {
        object == self.object
            && self.pending.iter().all(|column| stripe.donor(column) == self.stripe.donor(column))
    }

    /// True if the READs that are in flight and not late could still deliver the page.
    fn is_on_time(&self, links: &Links) -> bool {
        let coming = self.pending.filter(|column| links.is_prompt(self.stripe.donor(column)));
        let sources = (coming | self.arrived) - Columns::one(self.target);
        coming.has(self.target) || !coming.is_empty() && sources.len() >= self.stripe.data
    }
}

impl Wanted {
    fn buffer(self, buffers: &mut Buffers) -> &mut [u8] {
        &mut buffers.get_mut(self.tag)[self.position * PAGE_BYTES..][..PAGE_BYTES]
    }
}

/// Opens `object`, which is at the start of `bytes`, and expands it into its command's buffer.
fn deliver(object: &Object, bytes: &mut [u8], wanted: Wanted, cx: &mut Context<'_>) -> Option<()> {
    cx.compressor.expand(object.open(&cx.store.cipher, bytes)?, wanted.buffer(cx.buffers))
}
