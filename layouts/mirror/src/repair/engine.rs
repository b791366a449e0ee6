//! The engine of the repair queue. It has no front end: the [`Repairer`] submits its commands.

use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_queue::{Action, Command, DonorIndex, Engine};
use swapmeet_transport::{Buffers, Fault, Tag};

use super::Repairer;
use crate::engine::{MirrorEngine, QueueSpec};
use crate::map::Map;

/// A [`Repairer`], and the ordinary engine that carries out its commands.
pub(crate) struct RepairEngine {
    repairer: Repairer,
    engine: MirrorEngine,
}

impl RepairEngine {
    /// An engine that reads and checks every copy once in each `scrub_period`.
    pub(crate) fn new(
        map: Arc<Map>,
        spec: QueueSpec,
        scrub_period: Duration,
        now: Instant,
    ) -> Self {
        let repairer = Repairer::new(map.clone(), spec.tags, scrub_period, now);
        Self { repairer, engine: MirrorEngine::new(map, spec) }
    }

    /// Moves on to the map's successor if it has one, and drops the commands of the old map.
    fn follow_successor(&mut self, now: Instant) {
        while self.repairer.follow_successor(now) {
            self.engine.drop_requests();
        }
    }
}

impl Engine for RepairEngine {
    fn submit(&mut self, _: Tag, _: Command) {
        unreachable!("the repair queue is never given to a front end");
    }

    fn transfer_done(&mut self, tag: Tag, donor: DonorIndex) {
        self.engine.transfer_done(tag, donor);
    }

    fn link_up(&mut self, donor: DonorIndex, now: Instant) {
        self.follow_successor(now);
        self.engine.link_up(donor, now);
    }

    fn link_broke(&mut self, donor: DonorIndex, fault: Fault, now: Instant) {
        self.engine.link_broke(donor, fault, now);
    }

    fn link_halted(&mut self, donor: DonorIndex) {
        self.engine.link_halted(donor);
    }

    fn turn(
        &mut self,
        now: Instant,
        buffers: &mut Buffers,
        act: &mut dyn FnMut(Action),
    ) -> Option<Duration> {
        self.follow_successor(now);
        let Self { repairer, engine } = self;
        let mut pause = repairer.poll(now, |tag, command| engine.begin(tag, command));
        let retry = engine.turn(now, buffers, &mut |action| match action {
            Action::Finish(tag, result) => {
                repairer.handle(tag, result, now);
                pause = Duration::ZERO;
            }
            start @ Action::Start(..) => act(start),
        });
        Some(retry.map_or(pause, |retry| retry.min(pause)))
    }

    fn is_busy(&self) -> bool {
        self.engine.is_busy()
    }

    fn take_news_for_controller(&mut self) -> bool {
        self.engine.take_news_for_controller()
    }
}
