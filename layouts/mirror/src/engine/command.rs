//! What the mirror's engine can be asked to do: a front end's operations, and those of repair.

use std::ops::Range;

use swapmeet_queue::{Command, Op};

use crate::map::CopySet;

/// An operation on a range of pages.
#[derive(Clone, Debug)]
pub(crate) struct MirrorCommand {
    pub(crate) op: MirrorOp,
    pub(crate) pages: Range<u64>,
}

/// The operations of a front end, under their names in [`Op`], and four that only repair uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MirrorOp {
    Read,
    Write,
    Patch {
        start: u16,
        end: u16,
    },
    /// Always refused, since a mirrored volume's block is a whole page.
    WriteSectors,
    Zero,
    FindHoles,
    Flush,
    /// Copy the written pages to the copy that is being rebuilt.
    Rebuild,
    /// Copy the pages, written or not, to the copy that is catching up. That copy may have old data
    /// where a page has since been discarded.
    CatchUp,
    /// Make all copies agree on the pages that have a write intent, which is left by a write that
    /// was begun and never acknowledged.
    Resync,
    /// Read the pages from this copy, and correct those that fail their checksums.
    Scrub {
        copy: CopySet,
    },
}

impl MirrorOp {
    pub(super) fn is_repair(self) -> bool {
        matches!(self, Self::Rebuild | Self::CatchUp | Self::Resync | Self::Scrub { .. })
    }
}

impl From<Command> for MirrorCommand {
    fn from(Command { op, pages }: Command) -> Self {
        let op = match op {
            Op::Read => MirrorOp::Read,
            Op::Write => MirrorOp::Write,
            Op::Patch { start, end } => MirrorOp::Patch { start, end },
            Op::WriteSectors { .. } => MirrorOp::WriteSectors,
            Op::Zero | Op::ZeroInPlace => MirrorOp::Zero,
            Op::FindHoles => MirrorOp::FindHoles,
            Op::Flush => MirrorOp::Flush,
        };
        Self { op, pages }
    }
}
