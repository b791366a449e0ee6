//! A model of what every page of a packed volume may hold, against which each read is checked (G1).

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;
use std::time::Instant;

use fastrand::Rng;
use swapmeet_lab::PAGE;
use swapmeet_queue::{Command, IoError, Op, to_usize};
use swapmeet_transport::Tag;

use crate::sim::tap::MARKER;

/// A queue's number, and one of its tags.
pub(super) type Slot = (u16, Tag);

/// Bytes that do not compress.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; 16 * PAGE];
    Rng::with_seed(0).fill(&mut noise);
    noise
});
static ZEROS: [u8; PAGE] = [0; PAGE];

pub(super) struct Model {
    pub(super) pages: Vec<Page>,
    pub(super) pending: BTreeMap<Slot, Pending>,
    /// The number of the latest command.
    pub(super) version: u32,
    /// Of eight pages that are written, how many do not compress.
    noisy_eighths: u8,
    /// A hash of every result, so that two runs can be compared.
    pub(super) digest: u64,
}

pub(super) struct Page {
    /// What a read may return, oldest first. There is more than one from the start of a write until
    /// it is acknowledged, or until a read shows how it has ended.
    pub(super) contents: Vec<Vec<u8>>,
    pub(super) is_busy: bool,
    /// True if the page may count toward `--size`: it may have been written and not discarded.
    is_stored: bool,
    /// The numbers of the last write that was acknowledged, of the last that found no room, and of
    /// the last read that has found the page or its loss.
    pub(super) written: u32,
    pub(super) refused: u32,
    pub(super) read: u32,
}

pub(super) struct Pending {
    pub(super) command: Command,
    pub(super) since: Instant,
    version: u32,
}

impl Model {
    pub(super) fn new(pages: u64, noisy_eighths: u8) -> Self {
        let contents = || vec![ZEROS.to_vec()];
        let page = |_| Page {
            contents: contents(),
            is_busy: false,
            is_stored: false,
            written: 0,
            refused: 0,
            read: 0,
        };
        let pages = (0..pages).map(page).collect();
        Self { pages, pending: BTreeMap::new(), version: 0, noisy_eighths, digest: 0 }
    }

    /// True if `slot` is free and `command` overlaps no command in flight.
    pub(super) fn allows(&self, slot: Slot, command: &Command) -> bool {
        !self.pending.contains_key(&slot)
            && self.pages[indices(&command.pages)].iter().all(|it| !it.is_busy)
    }

    /// Records the start of `command`, and puts what it writes in its `buffer`.
    pub(super) fn begin(
        &mut self,
        (slot, command): (Slot, Command),
        buffer: &mut [u8],
        rng: &mut Rng,
        now: Instant,
    ) {
        self.version += 1;
        for (position, number) in indices(&command.pages).enumerate() {
            let page = &mut self.pages[number];
            page.is_busy = true;
            page.is_stored |= matches!(command.op, Op::Write | Op::Patch { .. });
            match command.op {
                Op::Write => {
                    let content = draw_page(number, self.version, self.noisy_eighths, rng);
                    buffer[position * PAGE..][..PAGE].copy_from_slice(&content);
                    page.contents.push(content);
                }
                Op::Patch { start, end } => {
                    let range = usize::from(start)..usize::from(end);
                    let patch = noise(range.len(), rng);
                    buffer[PAGE..][range.clone()].copy_from_slice(patch);
                    let mut patched = page.contents.clone();
                    patched.iter_mut().for_each(|it| it[range.clone()].copy_from_slice(patch));
                    page.contents.extend(patched);
                }
                Op::Zero => page.contents.push(ZEROS.to_vec()),
                // A read that leaves the buffer as it was must not pass.
                _ => buffer[position * PAGE..][..8].copy_from_slice(b"not read"),
            }
        }
        self.pending.insert(slot, Pending { command, since: now, version: self.version });
    }

    /// Records the end of the command in `slot`, and checks what it has read.
    pub(super) fn end(&mut self, slot: Slot, result: Result<(), IoError>, buffer: &[u8]) {
        let Pending { command: Command { op, pages }, version, .. } =
            self.pending.remove(&slot).expect("the command was submitted");
        self.digest =
            self.digest.rotate_left(7) ^ u64::from(version) << 1 ^ u64::from(result.is_ok());
        for (position, number) in indices(&pages).enumerate() {
            let page = &mut self.pages[number];
            page.is_busy = false;
            match (op, result) {
                (Op::Read, Ok(())) => {
                    page.contents.retain(|it| it[..] == buffer[position * PAGE..][..PAGE]);
                    assert!(!page.contents.is_empty(), "G1: page {number} was read wrong");
                    page.contents.truncate(1);
                    page.read = version;
                }
                (Op::Read, Err(IoError::Lost | IoError::Corrupt))
                    if pages.end == pages.start + 1 =>
                {
                    page.read = version;
                }
                (_, Err(IoError::NoSpace)) => page.refused = version,
                (_, Err(_)) => {}
                (Op::Patch { .. }, Ok(())) => drop(page.contents.drain(..page.contents.len() / 2)),
                (_, Ok(())) => {
                    page.contents.drain(..page.contents.len() - 1);
                    (page.written, page.is_stored) = (version, op == Op::Write);
                }
            }
        }
    }

    /// Forgets the commands in flight, as the worker's death does.
    pub(super) fn abandon_all(&mut self) {
        self.pending.clear();
        self.pages.iter_mut().for_each(|page| page.is_busy = false);
    }

    /// The most pages that the volume can be storing, if the writes in flight are carried out.
    pub(super) fn stored_pages(&self) -> u64 {
        self.pages.iter().filter(|page| page.is_stored).count() as u64
    }
}

pub(super) fn indices(pages: &Range<u64>) -> Range<usize> {
    to_usize(pages.start)..to_usize(pages.end)
}

/// A page that is one word repeated, or else this: the marker, a run of zeros, a stamp of the
/// page's `number` and `version`, some noise, and zeros.
fn draw_page(number: usize, version: u32, noisy_eighths: u8, rng: &mut Rng) -> Vec<u8> {
    const STAMP: Range<usize> = 48..56;
    let stamp = (number as u64) << 32 | u64::from(version);
    match rng.u8(..32) {
        0 => return ZEROS.to_vec(),
        1 => return (version << 12 ^ rng.u32(..4096)).to_le_bytes().repeat(PAGE / 4),
        _ => {}
    }
    let mut page = ZEROS.to_vec();
    page[..MARKER.len()].copy_from_slice(MARKER);
    page[STAMP].copy_from_slice(&stamp.to_le_bytes());
    let most = PAGE - STAMP.end;
    let bytes = if rng.u8(..8) < noisy_eighths { most } else { rng.usize(..most) };
    page[STAMP.end..][..bytes].copy_from_slice(noise(bytes, rng));
    page
}

fn noise(bytes: usize, rng: &mut Rng) -> &'static [u8] {
    &NOISE[rng.usize(..NOISE.len() - bytes)..][..bytes]
}
