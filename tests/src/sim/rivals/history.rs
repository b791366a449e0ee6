//! All that any host has done to one volume, and whether a single disk could have done the same.
//!
//! Writers take their turns in the order of their claims. An old one may still be acknowledged for
//! what it had begun before a new one came, so pages are judged only when the run is over.

use std::collections::BTreeMap;

use swapmeet_lab::PAGE;
use swapmeet_queue::{Command, Op};

use crate::sim::pages::{RUNS, stamp};

#[derive(Default)]
pub(super) struct History {
    /// The highest that has been granted.
    pub(super) claim: u64,
    /// Whether any command has set out to delete it, and whether one has said that it did.
    pub(super) is_doomed: bool,
    pub(super) is_deleted: bool,
    events: BTreeMap<Ticket, Event>,
}

/// A claim, and a version that is higher for each command.
pub(super) type Ticket = (u64, u32);

struct Event {
    command: Command,
    /// Whether a higher claim had been granted when it began.
    is_usurped: bool,
    /// If it has succeeded, its buffer.
    outcome: Option<Vec<u8>>,
}

impl History {
    pub(super) fn begin(&mut self, claim: u64, command: Command, buffer: &mut [u8]) -> Ticket {
        let version = u32::try_from(self.events.len() + 1).expect("a run is short");
        for (page, bytes) in command.pages.clone().zip(buffer.chunks_mut(PAGE)) {
            bytes.copy_from_slice(&stamp(page, if command.op == Op::Zero { 0 } else { version }));
        }
        let event = Event { command, is_usurped: claim < self.claim, outcome: None };
        self.events.insert((claim, version), event);
        (claim, version)
    }

    pub(super) fn succeed(&mut self, ticket: Ticket, buffer: &[u8]) {
        let event = self.events.get_mut(&ticket).expect("it was begun");
        assert!(
            event.command.op == Op::Read || !event.is_usurped,
            "G7: two writers, and {ticket:?} is the old one's"
        );
        event.outcome = Some(buffer[..event.command.pages.clone().count() * PAGE].to_vec());
    }

    /// Returns how many pages were read.
    pub(super) fn judge(&self) -> u64 {
        RUNS.into_iter().flatten().map(|page| self.judge_page(page)).sum()
    }

    fn judge_page(&self, page: u64) -> u64 {
        // What it holds if that is known, and else the versions that it may be a mixture of.
        let (mut content, mut versions, mut reads) = (Some(stamp(page, 0)), vec![0], 0);
        for (&ticket, Event { command, outcome, .. }) in &self.events {
            let Some(place) = command.pages.clone().position(|it| it == page) else { continue };
            let bytes = outcome.as_ref().map(|buffer| buffer[place * PAGE..][..PAGE].to_vec());
            let version = if command.op == Op::Zero { 0 } else { ticket.1 };
            match (command.op, bytes) {
                (Op::Read, None) => {}
                (Op::Read, Some(found)) => {
                    let stamps = Vec::from_iter(versions.iter().map(|&it| stamp(page, it)));
                    let is_known = |word: &[u8]| stamps.iter().any(|it| it[..8] == *word);
                    let is_right =
                        content.map_or_else(|| found.chunks(8).all(is_known), |it| it == found);
                    assert!(
                        is_right,
                        "G10: {ticket:?} read page {page} as {:?}, and not as {versions:?}",
                        &found[..4]
                    );
                    (content, reads) = (Some(found), reads + 1);
                }
                (_, None) => {
                    content = None;
                    versions.push(version);
                }
                (_, Some(_)) => (content, versions) = (Some(stamp(page, version)), vec![version]),
            }
        }
        reads
    }
}
