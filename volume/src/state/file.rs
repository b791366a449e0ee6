//! The state file: a memory-mapped file from which a new worker takes over after a crash. Its
//! content outlasts a worker, but is of no use after a reboot.
//!
//! Every change is a store of one word, so the file is valid at whatever moment the worker dies.
//!
//! ```text
//! 8-byte words  "swapstat", version, size, slab size, copies, most donors
//!                   (of these six, only the version ever changes)
//!               which restart area is current: 1, 2, or 0 for neither
//!               the count of checksum errors
//!               whether the front end has come into use, and if so whether the volume is new
//!               restart areas 1 and 2, each a length and then an encoded `RestartState`
//!                   (a new state goes to the area that is not current)
//!               SLAB_WORDS words for each slab, whose meaning is up to the layout
//! 4-byte words  one for each page, whose meaning is up to the layout
//! ```
//!
//! That is the file of a mirrored volume. In version 3, for the packed layout, the restart areas
//! are followed only by 8-byte words that are the layout's. Their number takes the place of the
//! size, and the slab size and the copies are 0.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::FallocateFlags;
use swapmeet_host::MappedAtomics;
use swapmeet_queue::to_usize;

use crate::geometry::Geometry;

/// How many 8-byte words the file has for each slab.
pub const SLAB_WORDS: usize = 11;

const MAGIC: u64 = u64::from_le_bytes(*b"swapstat");
const VERSION: u64 = 1;
/// The version that the file has while some pages are lost. The format is that of version 1, but
/// the copies of lost pages hold markers. A program that knows only version 1 could take those for
/// data, so it must refuse to take the volume over.
const VERSION_WITH_LOST_PAGES: u64 = 2;
/// The version of a file whose layout arranges its words itself.
const VERSION_WITH_LAYOUT_WORDS: u64 = 3;
const VERSION_WORD: usize = 1;

const FIXED_WORDS: usize = 6;
const CURRENT_AREA: usize = 6;
const CHECKSUM_ERRORS: usize = 7;
const FLAGS: usize = 8;
const HEADER_WORDS: usize = 9;

const MAX_DONORS: usize = 1 << 14;

/// A handle to a volume's mapped state file. Clones share the mapping.
#[derive(Clone)]
pub struct StateFile {
    words: Arc<MappedAtomics>,
    dimensions: Dimensions,
}

/// The parameters that determine the file's size and where its parts lie.
#[derive(Clone, Copy)]
struct Dimensions {
    body: Body,
    max_donors: usize,
}

/// What follows the restart areas.
#[derive(Clone, Copy)]
enum Body {
    /// Words for each slab and each page of a volume with this geometry.
    Slabs(Geometry),
    /// This many words, which the layout arranges.
    Words(usize),
}

/// A fact about a volume, as its bit in the state file. The first release takes any for `Opened`.
#[derive(Clone, Copy)]
pub enum Flag {
    /// The volume's front end has come into use.
    Opened = 1,
    /// The named volume had never been attached before.
    New = 2,
    /// A worker has begun to take the named volume back, and may have made a claim that this file
    /// does not show.
    Displaced = 4,
}

impl StateFile {
    /// Creates the state of a volume that has no copies and no written pages. It goes in a new file
    /// at `path`, or in anonymous memory if `path` is `None`.
    pub fn create(path: Option<&Path>, geometry: Geometry, max_donors: usize) -> io::Result<Self> {
        Self::create_as(path, Dimensions { body: Body::Slabs(geometry), max_donors })
    }

    /// Like [`Self::create`], for a layout that arranges this many `words` itself. They are zeros.
    pub fn create_with_words(
        path: Option<&Path>,
        words: usize,
        max_donors: usize,
    ) -> io::Result<Self> {
        Self::create_as(path, Dimensions { body: Body::Words(words), max_donors })
    }

    fn create_as(path: Option<&Path>, dimensions: Dimensions) -> io::Result<Self> {
        let words = match path {
            None => MappedAtomics::anonymous(dimensions.u64_count(), dimensions.u32_count())?,
            Some(path) => {
                // Unlink an older file instead of truncating it, since a parent may have it mapped.
                let _ = std::fs::remove_file(path);
                let file = File::options()
                    .read(true)
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(path)?;
                rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, dimensions.bytes())
                    .or_else(|errno| {
                        if errno == rustix::io::Errno::OPNOTSUPP {
                            file.set_len(dimensions.bytes())
                        } else {
                            Err(errno.into())
                        }
                    })?;
                MappedAtomics::map(&file, dimensions.u64_count())?
            }
        };
        let max_donors = dimensions.max_donors as u64;
        let fixed = match dimensions.body {
            Body::Slabs(it) => {
                [MAGIC, VERSION, it.bytes(), it.slab_bytes(), it.copies().into(), max_donors]
            }
            Body::Words(words) => {
                [MAGIC, VERSION_WITH_LAYOUT_WORDS, words as u64, 0, 0, max_donors]
            }
        };
        words.u64s().iter().zip(fixed).for_each(|(word, value)| word.store(value, SeqCst));
        Ok(Self { words: Arc::new(words), dimensions })
    }

    /// Makes a file for a layout that saves no map. The format has no way to say that, so the
    /// header gives the smallest dimensions that are valid.
    pub(super) fn create_without_map(path: &Path) -> io::Result<Self> {
        let smallest = Geometry::new(*swapmeet_protocol::limits::VOLUME_BYTES.start(), None, 1)
            .map_err(io::Error::other)?;
        Self::create(Some(path), smallest, 0)
    }

    /// Maps an existing state file. Returns `None` if there is no file at `path`, or if the worker
    /// that made it died before it had saved a restart state.
    pub fn open(path: &Path) -> io::Result<Option<Self>> {
        match File::options().read(true).write(true).open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => Self::from_file(&file?),
        }
    }

    /// Maps a state file that is already open for reading and writing. Returns `None` if no restart
    /// state has been saved in it.
    pub fn from_file(file: &File) -> io::Result<Option<Self>> {
        let mut header = [[0; 8]; HEADER_WORDS];
        file.read_at(header.as_flattened_mut(), 0)?;
        let header = header.map(u64::from_ne_bytes);
        let dimensions = match header[..FIXED_WORDS] {
            [0 | MAGIC, 0 | VERSION | VERSION_WITH_LAYOUT_WORDS, ..]
                if header[CURRENT_AREA] == 0 =>
            {
                return Ok(None);
            }
            [MAGIC, VERSION | VERSION_WITH_LOST_PAGES, bytes, slab_bytes, copies, max_donors] => {
                let geometry =
                    Geometry::new(bytes, Some(slab_bytes), copies.try_into().unwrap_or(0));
                geometry.ok().map(|geometry| Dimensions {
                    body: Body::Slabs(geometry),
                    max_donors: to_usize(max_donors),
                })
            }
            [MAGIC, VERSION_WITH_LAYOUT_WORDS, words, 0, 0, max_donors] => {
                (words < 1 << 40).then(|| Dimensions {
                    body: Body::Words(to_usize(words)),
                    max_donors: to_usize(max_donors),
                })
            }
            [MAGIC, VERSION_WITH_LAYOUT_WORDS, ..] => None,
            [MAGIC, version, ..] => {
                return Err(io::Error::other(format!("it has version {version}, not 1, 2 or 3")));
            }
            _ => None,
        };
        let bytes = file.metadata()?.len();
        let dimensions = dimensions.filter(|dimensions| {
            dimensions.max_donors <= MAX_DONORS && dimensions.bytes() == bytes
        });
        let dimensions =
            dimensions.ok_or_else(|| io::Error::other("it is damaged, or not a state file"))?;
        Ok(Some(Self {
            words: Arc::new(MappedAtomics::map(file, dimensions.u64_count())?),
            dimensions,
        }))
    }

    /// Replaces the restart state, so that a crash at any point leaves either the old or the new.
    pub(super) fn write_restart_state(&self, bytes: &[u8]) {
        let next = if self.word(CURRENT_AREA).load(SeqCst) == 1 { 2 } else { 1 };
        let (length, words) = self.restart_area(next);
        assert!(bytes.len() <= 8 * words.len(), "there is room for a full donor table");
        for (word, chunk) in words.iter().zip(bytes.chunks(8)) {
            word.store(chunk.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)), SeqCst);
        }
        length.store(bytes.len() as u64, SeqCst);
        self.word(CURRENT_AREA).store(next as u64, SeqCst);
    }

    pub(super) fn read_restart_state(&self) -> Vec<u8> {
        let (length, words) =
            self.restart_area(if self.word(CURRENT_AREA).load(SeqCst) == 1 { 1 } else { 2 });
        let bytes = words.iter().flat_map(|word| word.load(SeqCst).to_le_bytes());
        bytes.take(to_usize(length.load(SeqCst))).collect()
    }

    /// Sets the file's version to 2 while the volume has lost pages, and back to 1 when it has
    /// none. Releases that know nothing of lost pages refuse version 2.
    pub fn set_has_lost_pages(&self, has_any: bool) {
        self.word(VERSION_WORD)
            .store(if has_any { VERSION_WITH_LOST_PAGES } else { VERSION }, SeqCst);
    }

    /// Counts the copies of pages that have failed their checksums.
    pub fn checksum_errors(&self) -> &AtomicU64 {
        self.word(CHECKSUM_ERRORS)
    }

    /// Sets `flag`, for this worker and all later ones.
    pub fn set(&self, flag: Flag) {
        self.word(FLAGS).fetch_or(flag as u64, SeqCst);
    }

    /// True if this worker or an earlier one has set `flag`.
    pub fn has(&self, flag: Flag) -> bool {
        self.word(FLAGS).load(SeqCst) & flag as u64 != 0
    }

    /// The geometry of the volume. `None` if the layout arranges its words itself.
    pub fn geometry(&self) -> Option<Geometry> {
        match self.dimensions.body {
            Body::Slabs(geometry) => Some(geometry),
            Body::Words(_) => None,
        }
    }

    /// Which of the 8-byte words of [`Self::words`] are the layout's.
    pub fn layout_words(&self) -> Range<usize> {
        self.dimensions.first_slab_word()..self.dimensions.u64_count()
    }

    /// The most donors that the volume can use at once.
    pub fn max_donors(&self) -> usize {
        self.dimensions.max_donors
    }

    /// The [`SLAB_WORDS`] words in which the layout keeps the state of the slab with this `number`.
    #[inline]
    pub fn slab(&self, number: usize) -> &[AtomicU64] {
        &self.words.u64s()[self.dimensions.first_slab_word() + number * SLAB_WORDS..][..SLAB_WORDS]
    }

    /// The whole mapping. Its 4-byte words are the layout's, one for each page of the volume.
    pub fn words(&self) -> Arc<MappedAtomics> {
        self.words.clone()
    }

    fn word(&self, place: usize) -> &AtomicU64 {
        &self.words.u64s()[place]
    }

    /// The length word and the data words of restart area 1 or 2.
    fn restart_area(&self, number: usize) -> (&AtomicU64, &[AtomicU64]) {
        let words = self.dimensions.restart_words();
        let area = &self.words.u64s()[HEADER_WORDS + (number - 1) * words..][..words];
        (&area[0], &area[1..])
    }
}

impl Dimensions {
    fn restart_words(self) -> usize {
        64 + 24 * self.max_donors
    }

    fn first_slab_word(self) -> usize {
        HEADER_WORDS + 2 * self.restart_words()
    }

    fn u64_count(self) -> usize {
        self.first_slab_word()
            + match self.body {
                Body::Slabs(geometry) => geometry.slabs() * SLAB_WORDS,
                Body::Words(words) => words,
            }
    }

    fn u32_count(self) -> usize {
        match self.body {
            Body::Slabs(geometry) => to_usize(geometry.pages()),
            Body::Words(_) => 0,
        }
    }

    fn bytes(self) -> u64 {
        MappedAtomics::bytes_for(self.u64_count(), self.u32_count()) as u64
    }
}
