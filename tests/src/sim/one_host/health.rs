//! Checks of G3: whenever a volume says that it is healthy, all but one of a slab's donors can die,
//! and I/O goes on with no wait for them.
//!
//! Every step checks the records that the donors hold. Some steps also kill donors, and check that
//! writes go on.

use std::time::Duration;

use swapmeet_mirror::Health;
use swapmeet_protocol::{Duty, Identity, Kind, Record, Reply, Request};
use swapmeet_queue::{Command, Op};
use swapmeet_volume::State;

use super::{SLABS, Simulation};
use crate::sim::donor::Path;
use crate::sim::{Bug, HEALING_STEPS, pages};

impl Simulation {
    /// Checks that every slab of a healthy named volume has all its copies on acting donors,
    /// because the volume can go on with one donor alone only if that donor is in the acting set.
    /// Both the donor's own record and the newest record on any donor must list it.
    pub(super) fn check_that_every_holder_is_acting(&mut self) {
        let Record { volume, kind, .. } = *self.worker.controller().record();
        if kind != Kind::Named || self.copies == 1 || !self.says_healthy() {
            return;
        }
        let fetch =
            |donor: &mut crate::sim::donor::Donor| match donor.answer(Request::Fetch(volume)) {
                Ok(Reply::Record(record)) => Some((donor.identity.clone(), record)),
                _ => None,
            };
        let records = Vec::from_iter(self.world.donors.iter_mut().filter_map(fetch));
        let newest = records.iter().map(|(_, record)| record).max_by_key(|it| it.sequence);
        let may_count = |holder: &&Identity| {
            // A holder with no record has died. It still counts, because the volume cannot know of
            // a death at once.
            let own = records.iter().find(|(donor, _)| donor == *holder).map(|(_, record)| record);
            own.is_none_or(|own| {
                [own].into_iter().chain(newest).all(|it| it.acting_set().any(|it| it == *holder))
            })
        };
        for (slab, holders) in self.holders.iter().enumerate() {
            assert!(
                holders.iter().filter(may_count).count() as u64 >= self.copies,
                "G3: the volume is healthy, but a donor of slab {slab} is not acting"
            );
        }
    }

    /// Cuts one donor off while nothing is written, so that its copies stay current, and then
    /// restores the network. Returns at the very step in which the volume is healthy again.
    pub(super) async fn interrupt_a_donor(&mut self) {
        let donor = self.world.rng.usize(..self.world.donors.len());
        self.world.donors[donor].paths.fill(Path::CUT);
        for _ in 0..self.world.rng.u32(..80) {
            self.step().await;
        }
        self.world.restore_network();
        for _ in 0..HEALING_STEPS {
            self.step().await;
            if self.says_healthy() && self.has_no_other_fault() {
                return;
            }
        }
    }

    /// If the volume says that it is healthy, kills all but one of a random slab's donors, and
    /// checks that every page can still be written.
    pub(super) async fn kill_donors_if_healthy(&mut self) {
        if self.copies == 1 || !self.says_healthy() || !self.has_no_other_fault() {
            return;
        }
        let mut victims = self.holders[self.world.rng.usize(..SLABS)].clone();
        self.world.rng.shuffle(&mut victims);
        for (_, victim) in (1..self.copies).zip(&victims) {
            self.world.donor(victim).crash();
            self.world.deaths += 1;
        }
        self.stats.healthy_losses += 1;
        let promptness = std::mem::replace(&mut self.world.promptness, 1.0);
        self.write_every_page().await;
        self.world.promptness = promptness;
        assert!(
            self.holders.iter().all(|holders| !holders.is_empty()),
            "G3: the volume was healthy, and a slab has lost every copy"
        );
    }

    /// Returns once each page has had a write acknowledged. No donor is started meanwhile.
    pub(super) async fn write_every_page(&mut self) {
        let version = self.model.latest_version();
        for _ in 0..HEALING_STEPS {
            let unwritten = |page: &u64| !self.model.is_newer_than(*page, version);
            let pages = Vec::from_iter(pages::RUNS.into_iter().flatten().filter(unwritten));
            if pages.is_empty() {
                return;
            }
            for page in pages {
                self.submit(Command { op: Op::Write, pages: page..page + 1 });
            }
            self.step_by(Duration::from_millis(50)).await;
        }
        let record_blocker = self.worker.controller().record_blocker(self.world.now);
        panic!("G3: writes do not go on: {record_blocker:?}");
    }

    fn says_healthy(&self) -> bool {
        if self.world.bug == Some(Bug::HealthyWithoutActingSet) {
            let is_linked =
                |slab| self.worker.queues.map.usable(&self.copies_of(slab)).len() >= self.copies;
            return (0..SLABS).all(is_linked);
        }
        Health::of(&self.worker.controller(), self.world.now).state == State::Healthy
    }

    /// True if the network works, and no holder of a copy is dead or stopping. A fault that the
    /// volume has had no time to notice would be one loss more than G3 allows. So would a corrupt
    /// copy of a page that is being read: if only that copy survives, the read must wait (G4).
    fn has_no_other_fault(&self) -> bool {
        let is_staying = |it: &Identity| self.duty_of(it).is_some_and(|it| it != Duty::Stopping);
        self.world.is_network_healthy()
            && self.holders.iter().flatten().all(is_staying)
            && !self.model.is_reading_a_corrupted_page()
    }
}
