//! The faults that are the packed scenario's own: damage to strips, and the death of the worker.
//! Two of the planted bugs are here too.

use std::sync::atomic::Ordering::SeqCst;

use swapmeet_lab::PAGE;
use swapmeet_packed::StoredObject;
use swapmeet_queue::{Command, DEPTH, Op};
use swapmeet_volume::{StateFile, Volume};

use super::worker::Worker;
use super::{Event, Simulation};
use crate::sim::Bug;
use crate::sim::tap::STRIP_BYTES;

/// The tag with which [`Bug::CleanerBeatsWrite`] writes. The scenario itself never uses it.
pub(super) const PLANTED_TAG: u16 = DEPTH - 1;
/// Which of the layout's words in the state file counts the strips' serials.
const SERIAL_WORD: usize = 13;

impl Simulation {
    pub(super) fn inject_a_fault(&mut self, is_destructive: bool) {
        self.tally.add(Event::Fault, 1);
        match self.world.rng.u8(..10) {
            0 => self.replace_the_worker(),
            1 | 2 if is_destructive => _ = self.damage_a_strip(),
            _ => {
                let running = self.world.donors.iter().filter(|it| it.ledger.is_some());
                let before = Vec::from_iter(running.map(|it| it.identity.clone()));
                self.world.inject_a_fault(is_destructive);
                let killed = before.iter().filter(|it| !self.world.donor(it).is(it));
                self.losses.killed.extend(killed.map(|it| it.incarnation));
            }
        }
    }

    fn replace_the_worker(&mut self) {
        self.before_the_worker_ends();
        self.tally.add(Event::WorkerKill, 1);
        self.model.abandon_all();
        self.worker.drop_queues();
        if self.bug == Some(Bug::RepeatedNonce) {
            let path = self.machine.options.state_file.as_ref().expect("there is a state file");
            let file = StateFile::open(path).ok().flatten().expect("it is readable");
            file.words().u64s()[file.layout_words().start + SERIAL_WORD].fetch_sub(1, SeqCst);
        }
        self.worker = Worker::recover(&self.machine);
    }

    /// Checks the worker's invariants, and adds the figures that end with it to the tally.
    pub(super) fn before_the_worker_ends(&mut self) {
        self.worker.controller().check_invariants();
        let figures = self.worker.volume.status().packed.expect("the volume is packed");
        self.tally.add(Event::MovedSlab, self.worker.controller().moved_slabs());
        self.tally.add(Event::CleanedKib, figures.cleaned_bytes >> 10);
    }

    /// Damages a strip that a random page depends on. Returns `None` if the draw finds none.
    fn damage_a_strip(&mut self) -> Option<()> {
        let (mut rng, losses) = (self.world.rng.fork(), &self.losses);
        let objects = Vec::from_iter(losses.objects());
        let [object, other] = [*rng.choice(&objects)?, *rng.choice(&objects)?];
        let strip = if rng.bool() { object.own_strip()? } else { rng.choice(&object.strips)? };
        let (gate, StoredObject { offset, bytes, .. }) =
            (losses.gate(strip, &self.world)?, object.stored);
        let place = strip.start.offset(offset as u64);
        match rng.u8(..4) {
            // One bit changes, in the object's header or anywhere in the object.
            kind @ 0..2 => {
                let place = place.offset(rng.u64(..if kind == 0 { 8 } else { bytes as u64 }));
                gate.damage(place, &mut [gate.peek(place, 1)[0] ^ 1 << rng.u8(..8)]);
            }
            // The object changes places with another.
            2 => {
                let other_strip = other.own_strip()?;
                let other_gate = losses.gate(other_strip, &self.world)?;
                let other_place = other_strip.start.offset(other.stored.offset as u64);
                let bytes = other.stored.bytes.min(STRIP_BYTES - offset);
                let mut theirs = other_gate.peek(other_place, bytes);
                other_gate.damage(other_place, &mut gate.peek(place, bytes));
                gate.damage(place, &mut theirs);
            }
            // The strip goes back to what its place held before.
            _ => {
                let mut image = self.tap.seen().images.as_ref()?.get(&strip.address())?[0].clone();
                image.resize(STRIP_BYTES, 0);
                gate.damage(strip.start, &mut image);
            }
        }
        self.tap.seen().damaged.extend(self.losses.note_damage(&self.world));
        self.tally.add(Event::Damage, 1);
        Some(())
    }

    /// Does what a cleaner would that ignored a write of `page`, if the cleaner is reading that
    /// page's strip just now: appends the page's old content again. Call it as the write ends.
    pub(super) fn plant_a_late_move(&mut self, queue: u16, page: usize) {
        let strip = self.losses.object(page).and_then(|it| it.own_strip());
        if strip.is_some_and(|it| self.tap.seen().strip_reads.contains(&it.address())) {
            let core = &mut self.worker.front[usize::from(queue)].core;
            core.buffers.get_mut(PLANTED_TAG)[..PAGE]
                .copy_from_slice(&self.model.pages[page].contents[0]);
            let page = page as u64;
            core.submit(PLANTED_TAG, Command { op: Op::Write, pages: page..page + 1 });
            self.bug = None;
        }
    }
}
