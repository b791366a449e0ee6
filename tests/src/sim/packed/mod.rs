//! The scenario in which one host serves a packed volume, while its worker, its donors and the
//! network fail. The volume is a miniature, so that each run fills and cleans it several times.
//!
//! | File | Job |
//! |---|---|
//! | `setup.rs`, `worker.rs` | Draw the volume and its pool, and serve the volume |
//! | `mod.rs` | Submits commands, takes steps, and checks the reason for each error |
//! | `model.rs` | Checks what reads return |
//! | `losses.rs` | Checks that faults excuse each lost page |
//! | `faults.rs` | Damages strips, and kills the worker |
//! | `progress.rs` | Demands what the volume owes while it is healthy, or once faults have ended |

mod faults;
mod losses;
mod model;
mod progress;
mod setup;
mod worker;

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use swapmeet_protocol::{GroupShape, Layout};
use swapmeet_queue::{Command, IoError, Op};

use self::faults::PLANTED_TAG;
use self::losses::Losses;
use self::model::{Model, Pending, Slot, indices};
use self::worker::Worker;
use super::Bug;
use super::tap::Tap;
use super::worker::Machine;
use super::world::World;

const FAULTY_STEPS: u32 = 120;
/// How many of each queue's tags the scenario uses.
const TAGS: u16 = 6;

/// Something that happens in the packed scenario, and is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    /// A volume was made with this many pages.
    Page,
    /// A fault other than a delay or a torn write.
    Fault,
    /// The worker was replaced.
    WorkerKill,
    /// A donor's memory was damaged.
    Damage,
    /// A page was read, and checked.
    PageRead,
    /// A page was written.
    PageWritten,
    /// The cleaner has moved this many KiB.
    CleanedKib,
    /// A page was read although the donor of its object was dead.
    Rebuild,
    /// An object has failed to open.
    ChecksumError,
    /// A write has failed for lack of room.
    NoSpace,
    /// A page was lost, and faults excused that.
    LostPage,
    /// The volume has got a group.
    NewGroup,
    /// The volume has got a group that is wider than all its others.
    Widening,
    /// The volume has given a group back.
    FreedGroup,
    /// A slab was copied to another donor.
    MovedSlab,
    /// A healthy volume had N−1 of its donors killed.
    HealthyLoss,
}

/// What happened in one run of the packed scenario, or in several.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// How often each event happened.
    pub counts: BTreeMap<Event, u64>,
    /// A hash of the order and the results of all I/O, by which two runs can be compared.
    pub digest: u64,
}

struct Simulation {
    world: World,
    machine: Machine,
    worker: Worker,
    model: Model,
    losses: Losses,
    tap: Tap,
    dimensions: Dimensions,
    bug: Option<Bug>,
    tally: Tally,
    /// The groups in the volume's record at the last step.
    groups: Vec<GroupShape>,
    /// How long a command may take, if there is a limit now.
    max_wait: Option<Duration>,
}

#[derive(Clone, Copy)]
struct Dimensions {
    base_pages: u64,
    /// How many of the volume's first pages the scenario writes to until it heals the faults.
    used_pages: u64,
    copies: usize,
}

pub(super) async fn run(rng: Rng, bug: Option<Bug>) -> Tally {
    let mut simulation = Simulation::new(rng, bug).await;
    let rng = &mut simulation.world.rng;
    let (steps_per_fault, is_destructive) = (rng.u32(3..30), rng.bool());
    simulation.tap.seen().images = is_destructive.then(BTreeMap::new);
    if simulation.world.rng.bool() {
        simulation.fill_without_faults().await;
    }
    simulation.world.draw_control_speed();
    for _ in 0..FAULTY_STEPS {
        if simulation.world.rng.u32(..steps_per_fault) == 0 {
            simulation.inject_a_fault(is_destructive);
        }
        simulation.submit_some();
        simulation.step().await;
        if is_destructive && simulation.world.rng.u8(..60) == 0 {
            simulation.kill_donors_if_healthy().await;
        }
    }
    simulation.heal_and_end().await;
    Tally { digest: simulation.model.digest, ..simulation.tally }
}

impl Tally {
    /// Counts `event` this many `times` more.
    pub fn add(&mut self, event: Event, times: u64) {
        *self.counts.entry(event).or_default() += times;
    }
}

impl Simulation {
    /// Submits a few random commands.
    fn submit_some(&mut self) {
        for _ in 0..self.world.rng.u8(..6) {
            let (rng, pages) = (&mut self.world.rng, self.dimensions.used_pages);
            // The first pages are the most used, so stripes die at different rates.
            let start = rng.u64(..pages).min(rng.u64(..2 * pages));
            let (op, most_pages) = match rng.u8(..32) {
                0..8 => (Op::Read, 4),
                8..12 => {
                    let start = rng.u16(..4096);
                    (Op::Patch { start, end: rng.u16(start..=4096) }, 1)
                }
                12 => (Op::Zero, 12),
                13 => (Op::Read, 16),
                14 => (Op::Write, 16),
                _ => (Op::Write, 4),
            };
            let pages = start..pages.min(start + rng.u64(1..=most_pages));
            self.submit(Command { op, pages });
        }
    }

    /// Submits `command` under a random tag, unless that tag or one of the pages is in use.
    fn submit(&mut self, command: Command) {
        let slot = (self.world.rng.u16(..self.world.scale.queues), self.world.rng.u16(..TAGS));
        if self.model.allows(slot, &command) {
            self.submit_in(slot, command);
        }
    }

    fn submit_in(&mut self, slot @ (queue, tag): Slot, command: Command) {
        let (core, world) = (&mut self.worker.front[usize::from(queue)].core, &mut self.world);
        let buffer = core.buffers.get_mut(tag);
        self.model.begin((slot, command.clone()), buffer, &mut world.rng, world.now);
        core.submit(tag, command);
    }

    async fn step(&mut self) {
        let time = Duration::from_millis(self.world.rng.u64(1..240));
        self.step_by(time).await;
    }

    /// Runs the control plane for `time`. The queues then get up to two turns each.
    async fn step_by(&mut self, time: Duration) {
        self.world.run_control(time).await;
        self.world.gossip();
        self.count_new_groups();
        self.look_for_losses();
        for _ in 0..self.world.rng.u8(1..=2) {
            self.world.catch_up();
            for queue in 0..=self.world.scale.queues {
                if self.world.is_prompt() {
                    self.turn(queue);
                }
            }
        }
        let oldest = self.model.pending.values().min_by_key(|it| it.since);
        if let Some((Pending { command, since, .. }, max_wait)) = oldest.zip(self.max_wait) {
            assert!(self.world.now < *since + max_wait, "P2: {command:?} hangs: {}", self.state());
        }
    }

    fn turn(&mut self, queue: u16) {
        let is_background = queue == self.world.scale.queues;
        if is_background {
            self.tap.seen().strip_reads.clear();
        }
        let ended = self.worker.run(queue, &mut self.world);
        let ended = Vec::from_iter(ended.into_iter().filter(|&(tag, _)| tag != PLANTED_TAG));
        // Errors are judged first, since a discard that ends in the same turn may have come later.
        for &(tag, result) in &ended {
            self.judge((queue, tag), result);
        }
        for &(tag, result) in &ended {
            let buffer = self.worker.front[usize::from(queue)].core.buffers.get_mut(tag);
            self.model.end((queue, tag), result, buffer);
        }
        if is_background || !ended.is_empty() {
            self.look_for_losses();
        }
    }

    /// Checks that the command in `slot` had a reason to fail, if it has failed, and counts it.
    fn judge(&mut self, slot: Slot, result: Result<(), IoError>) {
        let Pending { command, since, .. } = &self.model.pending[&slot];
        let (op, mut pages) = (command.op, indices(&command.pages));
        let failed = format_args!("{command:?} failed for no reason: {result:?}");
        match result {
            Ok(()) if op == Op::Read => {
                let is_dead = |page| {
                    let strip = self.losses.object(page)?.own_strip();
                    strip.is_none_or(|it| self.losses.gate(it, &self.world).is_none()).then_some(())
                };
                self.tally.add(Event::PageRead, pages.len() as u64);
                self.tally.add(Event::Rebuild, pages.filter_map(is_dead).count() as u64);
            }
            Ok(()) if op == Op::Write => {
                self.tally.add(Event::PageWritten, pages.len() as u64);
                if self.bug == Some(Bug::CleanerBeatsWrite) {
                    self.plant_a_late_move(slot.0, pages.start);
                }
            }
            Ok(()) => {}
            Err(IoError::Lost | IoError::Corrupt) => {
                let reads = matches!(op, Op::Read | Op::Patch { .. });
                let is_excused = pages.any(|page| self.losses.is_excused(page, &self.world));
                assert!(reads && is_excused, "P1: {failed}");
            }
            Err(IoError::NoSpace) => {
                let writes = matches!(op, Op::Write | Op::Patch { .. });
                let is_beyond_size = self.model.stored_pages() > self.dimensions.base_pages;
                assert!(writes && is_beyond_size, "P2: {failed}: {}", self.state());
                self.tally.add(Event::NoSpace, 1);
            }
            Err(error) => {
                let timeout = self.machine.options.io_timeout;
                let is_overdue = timeout.is_some_and(|it| self.world.now >= *since + it);
                assert!(error == IoError::TimedOut && is_overdue, "G4: {failed}");
            }
        }
    }

    fn look_for_losses(&mut self) {
        let losses = self.losses.look(&self.worker.controller(), &self.world);
        self.tally.add(Event::LostPage, losses);
    }

    fn count_new_groups(&mut self) {
        let controller = self.worker.controller();
        let Layout::Packed { groups, .. } = &controller.record().layout else { return };
        let widest = self.groups.iter().map(|it| it.data).max();
        for (old, new) in self.groups.iter().zip(groups).filter(|(old, new)| old != new) {
            self.tally.add(Event::FreedGroup, (old.data > 0).into());
            self.tally.add(Event::NewGroup, (new.data > 0).into());
            self.tally.add(Event::Widening, (Some(new.data) > widest).into());
        }
        self.groups.clone_from(groups);
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;
    use crate::sim::run_packed;

    const SEEDS: u64 = 100;

    #[test]
    fn the_guarantees_hold_under_random_faults() {
        let mut sum = Tally::default();
        for seed in 0..SEEDS {
            let Ok(run) = catch_unwind(|| run_packed(seed, None)) else {
                panic!("packed seed {seed} fails")
            };
            run.counts.into_iter().for_each(|(event, times)| sum.add(event, times));
        }
        let pages = sum.counts[&Event::Page];
        for (event, least) in [
            (Event::PageWritten, 3 * pages),
            (Event::CleanedKib, 4 * pages),
            (Event::Rebuild, SEEDS),
            (Event::NoSpace, SEEDS),
            (Event::NewGroup, SEEDS),
            (Event::FreedGroup, SEEDS),
            (Event::LostPage, SEEDS / 4),
            (Event::WorkerKill, SEEDS / 4),
            (Event::ChecksumError, SEEDS / 4),
            (Event::Widening, SEEDS / 5),
            (Event::HealthyLoss, SEEDS / 5),
            (Event::MovedSlab, SEEDS / 20),
        ] {
            assert!(sum.counts.get(&event) > Some(&least), "{event:?} is too rare: {sum:?}");
        }
    }

    #[test]
    fn a_dropped_donor_is_told_before_it_loses_its_place_in_a_full_table() {
        [51_297, 68_447, 88_411].into_iter().for_each(|seed| drop(run_packed(seed, None)));
    }

    #[test]
    fn a_seed_replays_exactly() {
        (0..8).for_each(|seed| assert_eq!(run_packed(seed, None), run_packed(seed, None)));
        assert_ne!(run_packed(0, None).digest, run_packed(1, None).digest);
    }

    #[test]
    fn each_planted_bug_is_caught() {
        for (bug, guarantee) in [
            (Bug::EarlyStageRelease, "P1"),
            (Bug::CleanerBeatsWrite, "G1"),
            (Bug::ReuseBeforeFence, "P1"),
            (Bug::RepeatedNonce, "P4: a nonce"),
        ] {
            let mut seeds = 0..5 * SEEDS;
            let failure = seeds.find_map(|seed| catch_unwind(|| run_packed(seed, Some(bug))).err());
            let message = failure.and_then(|it| match it.downcast::<String>() {
                Ok(message) => Some(*message),
                Err(other) => other.downcast_ref::<&str>().map(|&it| it.to_owned()),
            });
            assert!(
                message.as_ref().is_some_and(|it| it.starts_with(guarantee)),
                "{bug:?}: {message:?}"
            );
        }
    }
}
