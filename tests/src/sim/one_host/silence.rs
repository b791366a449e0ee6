//! Shows that a donor which falls silent delays no read for long, even with every tag in use.

use std::time::Duration;

use fastrand::Rng;
use swapmeet_queue::{BUSY_TICK, Command, DEPTH, Op};

use super::Simulation;
use crate::sim::donor::Path;
use crate::sim::pages::{RUNS, stamp};
use crate::sim::runtime::in_virtual_time;

const STEP: Duration = Duration::from_millis(1);

impl Simulation {
    /// Starts a read on every tag of the first queue, and returns how long the last one takes.
    /// Every read must bring the `contents` of its page.
    async fn read_on_every_tag(&mut self, contents: &[(u64, Vec<u8>)]) -> Duration {
        let wanted = Vec::from_iter((0..DEPTH).map(|_| self.world.rng.choice(contents).unwrap()));
        for (tag, &&(page, _)) in (0..).zip(&wanted) {
            self.worker.queues.core(0).submit(tag, Command { op: Op::Read, pages: page..page + 1 });
        }
        let (start, mut unfinished) = (self.world.now, DEPTH);
        while unfinished > 0 {
            self.world.run_control(STEP).await;
            self.world.catch_up();
            for (tag, result) in self.worker.queues.run(0, &mut self.world) {
                let (page, content) = wanted[usize::from(tag)];
                let buffer = self.worker.queues.core(0).buffers.get_mut(tag);
                assert!(result.is_ok() && buffer.starts_with(content), "G1: page {page} is wrong");
                unfinished -= 1;
            }
        }
        self.world.now - start
    }
}

/// The longest read of one seed's volume after a donor falls silent. `None` if it has one copy.
async fn longest_read(seed: u64) -> Option<Duration> {
    let mut simulation = Simulation::new(Rng::with_seed(seed), None).await;
    if simulation.copies == 1 {
        return None;
    }
    simulation.heal_until(Simulation::is_fully_replicated).await;
    simulation.write_every_page().await;
    simulation.heal_until(Simulation::is_idle).await;
    let content = |page| (page, simulation.model.pages[&page].content.clone().unwrap());
    let contents = Vec::from_iter(RUNS.into_iter().flatten().map(content));
    assert!(contents.iter().all(|(page, content)| *content != stamp(*page, 0)));
    // These reads show the queue that its donors are quick.
    for _ in 0..60 {
        simulation.read_on_every_tag(&contents).await;
    }

    let silent = simulation.world.rng.choice(&simulation.holders[0]).unwrap().clone();
    let path =
        [Path::CUT, Path { from_donor: false, ..Path::OPEN }][usize::from(seed.is_multiple_of(2))];
    simulation.world.donor(&silent).paths.fill(path);
    let mut longest = Duration::ZERO;
    for round in 0..40 {
        // The abandoned READs are answered while other reads have their tags.
        if round == 20 {
            simulation.world.restore_network();
        }
        longest = longest.max(simulation.read_on_every_tag(&contents).await);
    }
    Some(longest)
}

#[test]
fn a_silent_donor_delays_no_read_for_100_ms() {
    let longest = Vec::from_iter((0..40).filter_map(|seed| in_virtual_time(longest_read(seed))));
    // A real queue may sleep for a tick before it looks, where the simulator turns it at each step.
    assert!(longest.iter().all(|&it| it + BUSY_TICK < Duration::from_millis(100)), "{longest:?}");
    let delayed = longest.iter().filter(|&&it| it >= Duration::from_millis(20));
    assert!(delayed.count() > 20, "too few reads met the silent donor: {longest:?}");
}
