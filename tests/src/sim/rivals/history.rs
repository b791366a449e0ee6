//! The history of every host's I/O on one volume, and the check that a single disk could have given
//! the same results.
//!
//! Commands are ordered by their writers' claims. An old writer may still get an acknowledgement
//! for a command that it began before the next claim, so pages are checked only when the run is
//! over.

use std::collections::BTreeMap;

use swapmeet_lab::PAGE;
use swapmeet_queue::{Command, Op};

use super::RUNS;
use crate::sim::pages::stamp;

#[derive(Default)]
pub(super) struct History {
    /// The highest claim that has been granted.
    pub(super) claim: u64,
    /// True if any command has started to delete the volume.
    pub(super) is_delete_started: bool,
    /// True if a delete command has reported success.
    pub(super) is_deleted: bool,
    /// The largest size that `set` has reported success for.
    pub(super) size_bytes: u64,
    events: BTreeMap<CommandId, Event>,
}

/// Identifies and orders a command: the claim with which its writer attached, and a version that is
/// higher for each command.
pub(super) type CommandId = (u64, u32);

struct Event {
    command: Command,
    /// True if a higher claim than its writer's had been granted when the command began.
    is_superseded: bool,
    /// The contents of the command's buffer, if the command has succeeded.
    outcome: Option<Vec<u8>>,
}

impl History {
    pub(super) fn begin(&mut self, claim: u64, command: Command, buffer: &mut [u8]) -> CommandId {
        let version = u32::try_from(self.events.len() + 1).expect("a run is short");
        for (page, bytes) in command.pages.clone().zip(buffer.chunks_mut(PAGE)) {
            bytes.copy_from_slice(&stamp(page, if command.op == Op::Zero { 0 } else { version }));
        }
        let event = Event { command, is_superseded: claim < self.claim, outcome: None };
        self.events.insert((claim, version), event);
        (claim, version)
    }

    pub(super) fn succeed(&mut self, id: CommandId, buffer: &[u8]) {
        let event = self.events.get_mut(&id).expect("the command was submitted");
        assert!(
            event.command.op == Op::Read || !event.is_superseded,
            "G7: two writers, and {id:?} is the old one's"
        );
        event.outcome = Some(buffer[..event.command.pages.clone().count() * PAGE].to_vec());
    }

    /// Checks every read of the history, and returns how many pages were read.
    pub(super) fn check(&self) -> u64 {
        RUNS.into_iter().flatten().map(|page| self.check_page(page)).sum()
    }

    fn check_page(&self, page: u64) -> u64 {
        // `content` is what the page holds, if that is known. Otherwise the page may be any mixture
        // of `versions`.
        let (mut content, mut versions, mut reads) = (Some(stamp(page, 0)), vec![0], 0);
        for (&id, Event { command, outcome, .. }) in &self.events {
            let Some(place) = command.pages.clone().position(|it| it == page) else { continue };
            let bytes = outcome.as_ref().map(|buffer| buffer[place * PAGE..][..PAGE].to_vec());
            let version = if command.op == Op::Zero { 0 } else { id.1 };
            match (command.op, bytes) {
                (Op::Read, None) => {}
                (Op::Read, Some(found)) => {
                    let stamps = Vec::from_iter(versions.iter().map(|&it| stamp(page, it)));
                    let is_known = |word: &[u8]| stamps.iter().any(|it| it[..8] == *word);
                    let is_right =
                        content.map_or_else(|| found.chunks(8).all(is_known), |it| it == found);
                    assert!(
                        is_right,
                        "G10: {id:?} read page {page} as {:?}, and not as {versions:?}",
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
