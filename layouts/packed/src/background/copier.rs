//! Copies the strips of a slab that is moving to another donor, one at a time and unopened.

use swapmeet_queue::Action;
use swapmeet_transport::{Buffers, Direction, Tag, Transfer};
use swapmeet_volume::Location;

use crate::links::Links;
use crate::log::Log;
use crate::store::Store;

pub(super) struct Copier {
    pub(super) tag: Tag,
    step: Step,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Idle,
    InFlight(Direction),
    Done(Direction),
    Failed,
}

impl Copier {
    pub(super) fn new(tag: Tag) -> Self {
        Self { tag, step: Step::Idle }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.step != Step::Idle
    }

    pub(super) fn transfer_ended(&mut self, has_succeeded: bool) {
        self.step = match self.step {
            Step::InFlight(direction) if has_succeeded => Step::Done(direction),
            _ => Step::Failed,
        };
    }

    /// Starts the next transfer, if the last has ended and a slab is moving.
    pub(super) fn advance(
        &mut self,
        store: &Store,
        links: &mut Links,
        buffers: &mut Buffers,
        act: &mut dyn FnMut(Action),
    ) {
        if matches!(self.step, Step::InFlight(_)) {
            return;
        }
        let next = store.with_log(|log| self.next_transfer(log, links));
        self.step = next.map_or(Step::Idle, |(direction, _)| Step::InFlight(direction));
        if let Some((direction, Location { donor, region: remote })) = next {
            let (tag, local) = (self.tag, buffers.lend(self.tag, 0..store.spec.strip_bytes));
            links.start(donor, Transfer { tag, direction, local, remote }, act);
        }
    }

    fn next_transfer(&self, log: &mut Log, links: &Links) -> Option<(Direction, Location)> {
        match self.step {
            Step::Done(Direction::Read) => {
                if let Some(target) = log.move_target().filter(|it| links.is_up(it.donor)) {
                    return Some((Direction::Write, target));
                }
            }
            Step::Done(Direction::Write) => log.strip_moved(),
            Step::Failed => log.end_move(),
            Step::Idle | Step::InFlight(_) => {}
        }
        Some((Direction::Read, log.move_source(&|donor| links.is_up(donor))?))
    }
}
