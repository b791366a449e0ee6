//! Demands what a packed volume owes while it is healthy, and once the faults have ended: that I/O
//! goes on, that a page takes one READ, and that it comes to rest holding no more than it needs.

use std::time::Duration;

use swapmeet_lab::PAGE;
use swapmeet_protocol::{Duty, Identity};
use swapmeet_queue::{Command, Op};
use swapmeet_volume::{State, Volume};

use super::model::Page;
use super::setup::PLENTY_BYTES;
use super::{Event, Simulation};
use crate::sim::HEALING_STEPS;
use crate::sim::donor::Path;
use crate::sim::tap::STRIP_BYTES;

/// The length of a step while the scenario waits for I/O, and while it waits for the controller.
const SHORT_STEP: Duration = Duration::from_millis(30);
const LONG_STEP: Duration = Duration::from_millis(300);
/// P2 has a write fail "within seconds" if the pool is full.
const MAX_WAIT: Duration = Duration::from_secs(15);
/// A volume is at rest once it has made no record for this long. That is longer than it stays busy
/// after a write.
const REST: Duration = Duration::from_secs(6);

impl Simulation {
    /// Writes to every page while nothing fails. No command may wait long, however full the pool.
    pub(super) async fn fill_without_faults(&mut self) {
        let promptness = std::mem::replace(&mut self.world.promptness, 1.0);
        self.max_wait = Some(MAX_WAIT);
        self.write_every_page(self.dimensions.used_pages).await;
        (self.max_wait, self.world.promptness) = (None, promptness);
        assert!(
            self.world.scale.lend_bytes < PLENTY_BYTES
                || self.model.pages.iter().all(|it| it.refused == 0),
            "P2: a write has failed although the pool has room: {}",
            self.state()
        );
    }

    /// If the volume says that it is healthy, kills N−1 donors of a random group, and checks that
    /// every page can still be read and written (G3 and P1). No donor is started meanwhile.
    pub(super) async fn kill_donors_if_healthy(&mut self) {
        if self.dimensions.copies == 1 || !self.is_healthy() || !self.has_no_other_fault() {
            return;
        }
        let record = self.worker.controller().record().clone();
        let groups = Vec::from_iter(record.slabs.iter().filter(|it| !it.is_empty()));
        let Some(mut victims) = self.world.rng.choice(groups).cloned() else { return };
        self.world.rng.shuffle(&mut victims);
        for (_, victim) in (1..self.dimensions.copies).zip(victims) {
            let victim = &record.donors[usize::from(victim.donor)];
            self.world.donor(victim).crash();
            self.losses.killed.insert(victim.incarnation);
        }
        self.tally.add(Event::HealthyLoss, 1);
        let promptness = std::mem::replace(&mut self.world.promptness, 1.0);
        self.losses.is_excusing = false;
        self.read_every_page().await;
        self.write_every_page(self.dimensions.used_pages).await;
        (self.losses.is_excusing, self.world.promptness) = (true, promptness);
    }

    /// Ends the faults, demands that the volume recovers in full, and ends the volume.
    pub(super) async fn heal_and_end(&mut self) {
        if self.world.rng.u8(..4) == 0 {
            // The volume must also come to rest in a pool that is too small to repair it.
            self.world.restore_network();
            self.world.promptness = 1.0;
            self.come_to_rest(false, |_| true).await;
        }
        self.world.scale.lend_bytes = PLENTY_BYTES;
        self.run_until("G3: I/O waits after healing", LONG_STEP, |it| {
            it.world.heal();
            it.model.pending.is_empty() && it.worker.volume.status().state != State::Waiting
        })
        .await;
        self.read_every_page().await;

        // Even the pages that were lost can be written again, and the pool now has room for all.
        let (pages, version) = (self.model.pages.len() as u64, self.model.version);
        self.dimensions.used_pages = pages;
        self.run_until("G3: writes do not go on after healing", SHORT_STEP, |it| {
            it.world.heal();
            it.submit_where(Op::Write, pages, |page| page.written <= version)
        })
        .await;
        if self.world.rng.bool() {
            let pages = self.world.rng.u64(..pages / 2)..pages;
            self.submit_in((0, 0), Command { op: Op::Zero, pages });
        }
        self.come_to_rest(true, |it| it.is_healthy() && it.donors_hold_only_the_groups()).await;
        self.check_held_memory();
        self.check_one_read_for_each_page();
        if self.world.rng.u8(..4) == 0 {
            self.interrupt_a_donor().await;
            self.kill_donors_if_healthy().await;
            if self.world.donors.iter().flat_map(|it| &it.ledger).count() >= self.dimensions.copies
            {
                // Repair must not need the dead donors to start again, or to be forgotten.
                self.come_to_rest(false, Self::is_healthy).await;
            }
        }
        self.end().await;
    }

    /// The volume's state and groups, and what the donors hold, for a message.
    pub(super) fn state(&self) -> String {
        let (status, controller) = (self.worker.volume.status(), self.worker.controller());
        let record = controller.record();
        let groups = self.groups.iter().zip(&record.slabs).filter(|(shape, _)| shape.data > 0);
        let groups = Vec::from_iter(groups.map(|(shape, slabs)| {
            let names = slabs.iter().map(|it| record.donors[usize::from(it.donor)].name.as_str());
            let (names, kib) = (Vec::from_iter(names).join(","), shape.slab_bytes >> 10);
            format!("{}+{} of {kib} KiB on {names}", shape.data, shape.parity)
        }));
        let donors = self.world.donors.iter().flat_map(|it| &it.ledger).map(|it| it.describe());
        let donors = Vec::from_iter(donors.map(|it| {
            let [held, lent] = [it.held_bytes >> 10, it.lend_bytes >> 10];
            format!("{} {:?} {held}/{lent} KiB", it.identity.name, it.duty)
        }));
        let (state, reason, figures) = (status.state, status.reason, status.packed);
        format!("{state} ({reason:?}), {figures:?}, groups {groups:?}, donors {donors:?}")
    }

    /// Takes steps of `time` until `is_done`, and fails with `complaint` if that takes too many.
    async fn run_until(
        &mut self,
        complaint: &str,
        time: Duration,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) {
        for _ in 0..HEALING_STEPS {
            if is_done(self) {
                return;
            }
            self.step_by(time).await;
        }
        let waiting = Vec::from_iter(self.model.pending.values().map(|it| &it.command).take(3));
        panic!("{complaint}: {waiting:?} in flight, {}", self.state());
    }

    /// Returns once each page has been read, or has failed with an excuse.
    async fn read_every_page(&mut self) {
        let (pages, version) = (self.dimensions.used_pages, self.model.version);
        self.run_until("G3: reads do not go on", SHORT_STEP, |it| {
            it.submit_where(Op::Read, pages, |page| page.read <= version)
        })
        .await;
    }

    /// Returns once each of the first `pages` has been written, or refused for lack of room.
    async fn write_every_page(&mut self, pages: u64) {
        let version = self.model.version;
        self.run_until("G3: writes do not go on", SHORT_STEP, |it| {
            it.submit_where(Op::Write, pages, |page| page.written.max(page.refused) <= version)
        })
        .await;
    }

    /// Tries to submit `op` for each of the first `pages` that `is_due`. Returns true if none is.
    fn submit_where(&mut self, op: Op, pages: u64, is_due: impl Fn(&Page) -> bool) -> bool {
        let due = (0..pages).zip(&self.model.pages).filter(|(_, page)| is_due(page));
        let mut due = Vec::from_iter(due.map(|(number, page)| (number, page.is_busy)));
        let is_done = due.is_empty();
        due.retain(|(_, is_busy)| !is_busy);
        let slots = (0..self.world.scale.queues).flat_map(|it| (0..16).map(move |tag| (it, tag)));
        for slot in slots {
            if !self.model.pending.contains_key(&slot) && !due.is_empty() {
                let (page, _) = due.swap_remove(self.world.rng.usize(..due.len()));
                self.submit_in(slot, Command { op, pages: page..page + 1 });
            }
        }
        is_done
    }

    /// Returns once the volume has made no record for a while, and `is_done`.
    async fn come_to_rest(&mut self, heals: bool, is_done: fn(&Self) -> bool) {
        let mut last = (self.worker.controller().record().sequence, self.world.now);
        self.run_until("G3: the volume does not come to rest", LONG_STEP, |it| {
            if heals {
                it.world.heal();
            }
            let sequence = it.worker.controller().record().sequence;
            if sequence != last.0 {
                last = (sequence, it.world.now);
            }
            it.world.now >= last.1 + REST && is_done(it)
        })
        .await;
    }

    /// True if the volume is at rest, and each donor holds just the slabs that its record lists.
    fn donors_hold_only_the_groups(&self) -> bool {
        let controller = self.worker.controller();
        let record = controller.record();
        let mut listed = vec![0; self.world.donors.len()];
        for (shape, slabs) in self.groups.iter().zip(&record.slabs) {
            for donor in slabs.iter().map(|it| &record.donors[usize::from(it.donor)]) {
                listed[usize::from(donor.address.port())] += shape.slab_bytes;
            }
        }
        let held = self.world.donors.iter().map(|it| it.ledger.as_ref().map(|it| it.held_bytes()));
        held.eq(listed.into_iter().map(Some)) && self.worker.volume.is_at_rest()
    }

    /// Checks that a quiet volume holds room for `--size`, and less than one group more than it
    /// needs for that, or for what it stores and some headroom (P2).
    fn check_held_memory(&self) {
        const OBJECT_BYTES: u64 = PAGE as u64 + 24;
        const HEADROOM_STRIPS: u64 = 16;
        // The end of a strip may be too short for an object, and a tenth of the rest may be dead.
        let strips_for =
            |bytes: u64| (10 * bytes).div_ceil(9 * (STRIP_BYTES as u64 - OBJECT_BYTES));
        let stored_bytes = self.worker.volume.status().packed.map_or(0, |it| it.compressed_bytes);
        let base = strips_for(self.dimensions.base_pages * OBJECT_BYTES);
        let needed = base.max(strips_for(stored_bytes) + HEADROOM_STRIPS);
        let groups = self.groups.iter().filter(|it| it.data > 0);
        let strips = groups.map(|it| u64::from(it.data) * it.slab_bytes / STRIP_BYTES as u64);
        let (held, smallest) = (strips.clone().sum::<u64>(), strips.min().unwrap_or(0));
        assert!(
            (base..needed + smallest).contains(&held),
            "P2: the volume holds {held} strips, and needs {needed}: {}",
            self.state()
        );
    }

    /// Reads every page from donors that answer at once, and counts the READs (P3).
    fn check_one_read_for_each_page(&mut self) {
        if self.losses.has_damage(&self.world) {
            return;
        }
        self.world.deliver_all_data();
        self.turn(0);
        let (before, pages) = (self.tap.seen().object_reads, self.dimensions.used_pages);
        for start in (0..pages).step_by(16) {
            self.submit_in((0, 0), Command { op: Op::Read, pages: start..pages.min(start + 16) });
            self.turn(0);
            self.world.deliver_all_data();
            self.turn(0);
            // A request to connect that was given up before the healing can still arrive, and fence
            // the connection in use. That donor then fails to answer, so P3 allows more READs.
            if self
                .worker
                .volume
                .status()
                .donors
                .iter()
                .any(|it| it.held_bytes > 0 && !it.reachable)
            {
                return;
            }
            assert!(self.model.pending.is_empty(), "P3: a read takes more than one round trip");
        }
        let (reads, stored) =
            (self.tap.seen().object_reads - before, self.losses.objects().count());
        assert_eq!(reads, stored as u64, "P3: the READs are not one for each page on donors");
    }

    /// Cuts one donor off while writes go on, and then restores the network. Returns at the very
    /// step in which the volume is healthy again.
    async fn interrupt_a_donor(&mut self) {
        let record = self.worker.controller().record().clone();
        let donor = self.world.rng.choice(&record.donors).expect("the volume has donors");
        self.world.donor(donor).paths.fill(Path::CUT);
        for _ in 0..self.world.rng.u32(..40) {
            self.submit_some();
            self.step().await;
        }
        self.world.restore_network();
        let mut busy_steps = 0..self.world.rng.u32(..60);
        self.run_until("G3: the volume is not healthy again", SHORT_STEP, |it| {
            busy_steps.next().inspect(|_| it.submit_some());
            it.is_healthy()
        })
        .await;
    }

    /// Ends the volume, and checks that nothing of it is left.
    async fn end(&mut self) {
        self.before_the_worker_ends();
        self.tally.add(Event::ChecksumError, self.worker.volume.status().checksum_errors);
        self.worker.drop_queues();
        self.world.complete(self.worker.volume.end()).await.expect("G5: the volume ends");
        let mut ledgers = self.world.donors.iter().flat_map(|it| &it.ledger);
        let holder = ledgers.find(|it| it.held_bytes() > 0).map(|it| it.describe().identity);
        assert!(holder.is_none(), "G5: {holder:?} has slabs of a volume that has ended");
        let state_file = self.machine.options.state_file.as_ref();
        assert!(state_file.is_some_and(|it| !it.exists()), "P4: the key is left in the state file");
    }

    fn is_healthy(&self) -> bool {
        self.worker.volume.status().state == State::Healthy
    }

    /// True if the network works, no donor of the volume is dead or stopping, and no page depends
    /// on damaged bytes. A fault that the volume cannot know of yet is one more than P1 allows.
    fn has_no_other_fault(&self) -> bool {
        let is_staying = |identity: &Identity| {
            let donor = self.world.donors.iter().find(|it| it.is(identity));
            let ledger = donor.and_then(|it| it.ledger.as_ref());
            ledger.is_some_and(|it| it.describe().duty != Duty::Stopping)
        };
        self.world.is_network_healthy()
            && self.worker.controller().donors().listed().all(|(_, it)| is_staying(it.identity()))
            && !self.losses.has_damage(&self.world)
    }
}
