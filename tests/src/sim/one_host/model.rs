//! A model of what every page should hold, against which each result of the volume is checked.

use std::collections::BTreeMap;

use swapmeet_lab::PAGE;
use swapmeet_mirror::Map;
use swapmeet_queue::{Command, IoError, Op};
use swapmeet_transport::Tag;

use crate::sim::pages::{RUNS, slab_of, stamp};

pub(super) struct Model {
    pub(super) pages: BTreeMap<u64, Page>,
    /// The commands in flight and their versions, by queue and tag.
    pending: BTreeMap<(u16, Tag), (Command, u32)>,
    versions: u32,
    may_time_out: bool,
    /// A hash of every result, so that two runs can be compared.
    pub(super) digest: u64,
    pub(super) reads: u64,
}

pub(super) struct Page {
    /// The bytes that a read must return. `None` after a write that was not acknowledged, until the
    /// next read shows what the page holds.
    pub(super) content: Option<Vec<u8>>,
    /// The version of the last write that was acknowledged.
    acknowledged_version: u32,
    pub(super) is_busy: bool,
    /// True if the scenario has corrupted a copy of the page since the page was last overwritten.
    pub(super) is_corrupted: bool,
    /// True if the page's slab has been without a copy since the page was last overwritten.
    pub(super) may_be_lost: bool,
    /// True if the page's slab has been without a copy since the latest command for the page began.
    is_lost_since_begin: bool,
}

impl Model {
    pub(super) fn new(may_time_out: bool) -> Self {
        let page = |page| {
            (
                page,
                Page {
                    content: Some(stamp(page, 0)),
                    acknowledged_version: 0,
                    is_busy: false,
                    is_corrupted: false,
                    may_be_lost: false,
                    is_lost_since_begin: false,
                },
            )
        };
        let pages = RUNS.into_iter().flatten().map(page).collect();
        Self { pages, pending: BTreeMap::new(), versions: 0, may_time_out, digest: 0, reads: 0 }
    }

    /// True if `slot` is free and `command` overlaps no command in flight. The engine's own tests
    /// cover commands that overlap.
    pub(super) fn allows(&self, slot: (u16, Tag), command: &Command) -> bool {
        !self.pending.contains_key(&slot)
            && self.pages.range(command.pages.clone()).all(|(_, it)| !it.is_busy)
    }

    pub(super) fn begin(&mut self, slot: (u16, Tag), command: Command, buffer: &mut [u8]) {
        self.versions += 1;
        for ((&number, page), bytes) in
            self.pages.range_mut(command.pages.clone()).zip(buffer.chunks_mut(PAGE))
        {
            (page.is_busy, page.is_lost_since_begin) = (true, false);
            bytes.copy_from_slice(&stamp(number, self.versions));
        }
        self.pending.insert(slot, (command, self.versions));
    }

    pub(super) fn end(
        &mut self,
        slot: (u16, Tag),
        result: Result<(), IoError>,
        buffer: &[u8],
        map: &Map,
    ) {
        let (Command { op, pages }, version) =
            self.pending.remove(&slot).expect("the command was submitted");
        self.digest =
            self.digest.rotate_left(7) ^ u64::from(version) << 1 ^ u64::from(result.is_ok());
        let is_lost = |page: u64| {
            map.slab(slab_of(page)).copies().current.is_empty()
                || op == Op::Read && self.pages[&page].may_be_lost
        };
        let is_justified = match result {
            Ok(()) => true,
            Err(IoError::Lost) => pages.clone().any(is_lost),
            Err(IoError::Corrupt) => self.pages.range(pages.clone()).any(|(_, it)| it.is_corrupted),
            Err(error) => error == IoError::TimedOut && self.may_time_out,
        };
        assert!(is_justified, "G4: {op:?} of {pages:?} failed for no reason: {result:?}");
        let last_slab = slab_of(pages.end - 1);
        for ((&number, page), bytes) in self.pages.range_mut(pages).zip(buffer.chunks(PAGE)) {
            page.is_busy = false;
            match (op, result) {
                (Op::Read, Ok(())) => page.check(number, bytes),
                (Op::Read, Err(_)) => {}
                (_, Ok(())) => {
                    let content = Some(stamp(number, if op == Op::Zero { 0 } else { version }));
                    // The engine skips the zeroing of an unwritten page, so a corrupt copy of one
                    // stays corrupt.
                    let is_corrupted = page.is_corrupted && op == Op::Zero;
                    // A write goes to its slabs in turn. A slab that it has finished with can lose
                    // every copy while the write waits for the next slab.
                    let may_be_lost = page.is_lost_since_begin && slab_of(number) != last_slab;
                    *page = Page {
                        content,
                        acknowledged_version: version,
                        is_corrupted,
                        may_be_lost,
                        ..*page
                    };
                }
                (_, Err(_)) => page.content = None,
            }
        }
        self.reads += u64::from(op == Op::Read && result.is_ok());
    }

    /// Records that `slab` has no copy left, so that its pages may be lost.
    pub(super) fn lose(&mut self, slab: usize) {
        let pages = self.pages.iter_mut().filter(|(number, _)| slab_of(**number) == slab);
        pages.for_each(|(_, page)| (page.may_be_lost, page.is_lost_since_begin) = (true, true));
    }

    pub(super) fn latest_version(&self) -> u32 {
        self.versions
    }

    /// Whether a write to `page` that began after that of `version` has been acknowledged.
    pub(super) fn is_newer_than(&self, page: u64, version: u32) -> bool {
        self.pages[&page].acknowledged_version > version
    }

    /// Forgets the commands in flight, as the worker's death does. Pages that were being written
    /// have unknown contents afterwards.
    pub(super) fn abandon_all(&mut self) {
        for (Command { op, pages }, _) in std::mem::take(&mut self.pending).into_values() {
            for (_, page) in self.pages.range_mut(pages) {
                page.is_busy = false;
                page.content.take_if(|_| op != Op::Read);
            }
        }
    }

    pub(super) fn is_reading_a_corrupted_page(&self) -> bool {
        let reads =
            self.pending.values().map(|(command, _)| command).filter(|it| it.op == Op::Read);
        reads.flat_map(|it| self.pages.range(it.pages.clone())).any(|(_, page)| page.is_corrupted)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    /// Whether the engine could have a reason to write to the slab's current copies.
    pub(super) fn may_write_to(&self, slab: usize) -> bool {
        let is_there = |page: &u64| slab_of(*page) == slab;
        self.pending
            .values()
            .any(|(it, _)| it.op != Op::Read && it.pages.clone().any(|it| is_there(&it)))
            || self
                .pages
                .iter()
                .any(|(number, it)| is_there(number) && (it.is_corrupted || it.content.is_none()))
    }
}

impl Page {
    fn check(&mut self, number: u64, found: &[u8]) {
        let is_old_or_new = |word: &[u8; 8]| match u64::from_le_bytes(*word) {
            0 => true,
            word => {
                word >> 32 == number
                    && word & u64::from(u32::MAX) >= self.acknowledged_version.into()
            }
        };
        let is_right = match &self.content {
            Some(content) => content == found,
            None => self.is_corrupted || found.as_chunks().0.iter().all(is_old_or_new),
        };
        assert!(is_right, "G1: page {number} was read wrong");
        self.content.get_or_insert_with(|| found.to_vec());
    }
}
