//! The state file: the part of the map that outlasts its worker. It never outlasts a boot.
//!
//! ```text
//! 8-byte words  "swapstat", version, size, slab size, copies, seats    only the version changes
//!               notes active (0 for none, 1 or 2), checksum errors, whether the front end opened
//!               notes 1, notes 2          each a length and bytes; one is written while one holds
//!               each slab                 see `slab.rs`
//! 4-byte words  each page's checksum
//! ```

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::FallocateFlags;
use swapmeet_host::MappedAtomics;
use swapmeet_queue::to_usize;

use super::slab::SLAB_WORDS;
use crate::controller::{DetachPhase, RestartState};
use crate::geometry::Geometry;

const MAGIC: u64 = u64::from_le_bytes(*b"swapstat");
const VERSION: u64 = 1;
/// The same layout, while some pages are lost. Their copies hold markers, which a program that knows
/// only version 1 could take for data, so it must not take the volume over.
const VERSION_WITH_LOST_PAGES: u64 = 2;
const VERSION_WORD: usize = 1;

const FIXED_WORDS: usize = 6;
const NOTES_IN_FORCE: usize = 6;
const CHECKSUM_ERRORS: usize = 7;
const HAS_OPENED: usize = 8;
const HEADER_WORDS: usize = 9;

const MAX_SEATS: usize = 1 << 14;

/// A volume's lasting state. Clones share it.
#[derive(Clone)]
pub struct StateFile {
    words: Arc<MappedAtomics>,
    shape: Shape,
}

#[derive(Clone, Copy)]
struct Shape {
    geometry: Geometry,
    seats: usize,
}

impl StateFile {
    /// A volume with no copies and nothing written, at `path` or else only in this process.
    pub fn create(path: Option<&Path>, geometry: Geometry, seats: usize) -> io::Result<Self> {
        let shape = Shape { geometry, seats };
        let words = match path {
            None => MappedAtomics::anonymous(shape.u64_count(), to_usize(geometry.pages()))?,
            Some(path) => {
                // A parent may still have an older file of this name mapped.
                let _ = std::fs::remove_file(path);
                let file = File::options()
                    .read(true)
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(path)?;
                rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, shape.bytes()).or_else(
                    |errno| {
                        if errno == rustix::io::Errno::OPNOTSUPP {
                            file.set_len(shape.bytes())
                        } else {
                            Err(errno.into())
                        }
                    },
                )?;
                MappedAtomics::map(&file, shape.u64_count())?
            }
        };
        let (bytes, slab_bytes) = (geometry.bytes(), geometry.slab_bytes());
        let fixed = [MAGIC, VERSION, bytes, slab_bytes, geometry.copies().into(), seats as u64];
        words.u64s().iter().zip(fixed).for_each(|(word, value)| word.store(value, SeqCst));
        Ok(Self { words: Arc::new(words), shape })
    }

    /// `None` if there is no file at `path`, or its maker died before it had any notes.
    pub fn open(path: &Path) -> io::Result<Option<Self>> {
        match File::options().read(true).write(true).open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => Self::from_file(&file?),
        }
    }

    /// As [`Self::open`], for a file that is open for reading and writing.
    pub fn from_file(file: &File) -> io::Result<Option<Self>> {
        let mut header = [[0; 8]; HEADER_WORDS];
        file.read_at(header.as_flattened_mut(), 0)?;
        let header = header.map(u64::from_ne_bytes);
        let shape = match header[..FIXED_WORDS] {
            [0 | MAGIC, 0 | VERSION, ..] if header[NOTES_IN_FORCE] == 0 => return Ok(None),
            [MAGIC, VERSION | VERSION_WITH_LOST_PAGES, bytes, slab_bytes, copies, seats] => {
                let geometry =
                    Geometry::new(bytes, Some(slab_bytes), copies.try_into().unwrap_or(0));
                geometry.ok().map(|geometry| Shape { geometry, seats: to_usize(seats) })
            }
            [MAGIC, version, ..] => {
                return Err(io::Error::other(format!("it has version {version}, not 1 or 2")));
            }
            _ => None,
        };
        let bytes = file.metadata()?.len();
        let shape = shape.filter(|shape| shape.seats <= MAX_SEATS && shape.bytes() == bytes);
        let shape = shape.ok_or_else(|| io::Error::other("it is damaged, or not a state file"))?;
        Ok(Some(Self { words: Arc::new(MappedAtomics::map(file, shape.u64_count())?), shape }))
    }

    /// Replaces the notes, so that a crash at any point leaves either the old or the new.
    pub(crate) fn write_notes(&self, bytes: &[u8]) {
        let next = if self.word(NOTES_IN_FORCE).load(SeqCst) == 1 { 2 } else { 1 };
        let (length, words) = self.notes_area(next);
        assert!(bytes.len() <= 8 * words.len(), "there is room for the notes of every seat");
        for (word, chunk) in words.iter().zip(bytes.chunks(8)) {
            word.store(chunk.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)), SeqCst);
        }
        length.store(bytes.len() as u64, SeqCst);
        self.word(NOTES_IN_FORCE).store(next as u64, SeqCst);
    }

    pub(crate) fn read_notes(&self) -> Vec<u8> {
        let (length, words) =
            self.notes_area(if self.word(NOTES_IN_FORCE).load(SeqCst) == 1 { 1 } else { 2 });
        let bytes = words.iter().flat_map(|word| word.load(SeqCst).to_le_bytes());
        bytes.take(to_usize(length.load(SeqCst))).collect()
    }

    pub(crate) fn set_has_lost_pages(&self, has_any: bool) {
        self.word(VERSION_WORD)
            .store(if has_any { VERSION_WITH_LOST_PAGES } else { VERSION }, SeqCst);
    }

    pub(crate) fn checksum_errors(&self) -> &AtomicU64 {
        self.word(CHECKSUM_ERRORS)
    }

    pub(crate) fn has_opened(&self) -> &AtomicU64 {
        self.word(HAS_OPENED)
    }

    pub(crate) fn geometry(&self) -> Geometry {
        self.shape.geometry
    }

    pub(super) fn seats(&self) -> usize {
        self.shape.seats
    }

    pub(super) fn slab(&self, number: usize) -> &[AtomicU64] {
        &self.words.u64s()[self.shape.first_slab_word() + number * SLAB_WORDS..][..SLAB_WORDS]
    }

    pub(super) fn words(&self) -> Arc<MappedAtomics> {
        self.words.clone()
    }

    fn word(&self, place: usize) -> &AtomicU64 {
        &self.words.u64s()[place]
    }

    fn notes_area(&self, number: usize) -> (&AtomicU64, &[AtomicU64]) {
        let words = self.shape.notes_words();
        let area = &self.words.u64s()[HEADER_WORDS + (number - 1) * words..][..words];
        (&area[0], &area[1..])
    }
}

impl RestartState {
    /// Whether the volume has begun to end.
    pub fn is_ending(&self) -> bool {
        self.ending != DetachPhase::NotBegun
    }
}

impl Shape {
    fn notes_words(self) -> usize {
        64 + 24 * self.seats
    }

    fn first_slab_word(self) -> usize {
        HEADER_WORDS + 2 * self.notes_words()
    }

    fn u64_count(self) -> usize {
        self.first_slab_word() + self.geometry.slabs() * SLAB_WORDS
    }

    fn bytes(self) -> u64 {
        MappedAtomics::bytes_for(self.u64_count(), to_usize(self.geometry.pages())) as u64
    }
}
