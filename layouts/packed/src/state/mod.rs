//! The part of the state file that is the packed layout's: all that a new worker needs.
//!
//! ```text
//! header   format, base pages, pages, copies, codec, strip size, strips in the smallest slab,
//!          buffers in the stage, cipher, key (4 words), the next strip's serial,
//!          the slab that last replaced another (2 words)
//! stage    the buffers, each as large as a strip
//! groups   for each: a `GroupHead`, and for each column an address, then a key and a donor's index
//! strips   for each: its serial, and its `Place`
//! index    for each page: its `Entry`
//! ```
//!
//! A worker may die between any two stores, so whatever a word refers to is stored before that
//! word, and freed after it. All that can be counted from these words is not stored.

mod words;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use swapmeet_host::MappedAtomics;
use swapmeet_protocol::RemoteAddr;
use swapmeet_protocol::limits::{MAX_COPIES, MAX_GROUP_SLABS, MAX_TRANSFER_BYTES};
use swapmeet_queue::{DonorIndex, to_usize};
use swapmeet_volume::{Location, StateFile};

pub(crate) use self::words::{Entry, GroupHead, Place};
use crate::codec::{Algorithm, Cipher, Codec};
use crate::object::{MAX_OBJECT_BYTES, StripId};
use crate::spec::PackedSpec;

const FORMAT: u64 = 1;
const CIPHER_WORD: usize = 8;
const KEY_WORDS: std::ops::Range<usize> = 9..13;
const NEXT_SERIAL_WORD: usize = 13;
const REPLACEMENT_WORD: usize = 14;
/// A slab's second word while its two words are being replaced. The header then has the new ones.
const BEING_REPLACED: u64 = u64::MAX;
const HEADER_WORDS: usize = 16;
const GROUP_WORDS: usize = 1 + 2 * MAX_GROUP_SLABS;

/// A view of the state. Clones share it.
#[derive(Clone)]
pub(crate) struct State {
    words: Arc<MappedAtomics>,
    pub(crate) spec: PackedSpec,
    pub(crate) stage_strips: usize,
    starts: Starts,
}

/// Where each part starts in the mapping, in words.
#[derive(Clone, Copy)]
struct Starts {
    header: usize,
    stage: usize,
    groups: usize,
    strips: usize,
    index: usize,
    end: usize,
}

impl Starts {
    fn new(header: usize, spec: &PackedSpec, stage_strips: usize) -> Self {
        let stage = header + HEADER_WORDS;
        let groups = stage + stage_strips * spec.strip_bytes / 8;
        let strips = groups + spec.max_groups() * GROUP_WORDS;
        let index = strips + 2 * (to_usize(spec.max_strips()) + 2 * stage_strips);
        Self { header, stage, groups, strips, index, end: index + to_usize(spec.pages) }
    }
}

impl State {
    /// How many words the state of a volume takes, if its front end has `queues` queues.
    pub(crate) fn word_count(spec: &PackedSpec, queues: u16) -> usize {
        Starts::new(0, spec, spec.stage_strips(queues)).end
    }

    /// Writes the state of an empty volume to a new `file` of [`Self::word_count`] layout words.
    pub(crate) fn create(file: &StateFile, spec: PackedSpec, queues: u16, key: [u8; 32]) -> Self {
        let stage_strips = spec.stage_strips(queues);
        let starts = Starts::new(file.layout_words().start, &spec, stage_strips);
        let state = Self { words: file.words(), spec, stage_strips, starts };
        let dimensions = [
            FORMAT,
            spec.base_pages,
            spec.pages,
            spec.copies.into(),
            spec.codec as u64,
            spec.strip_bytes as u64,
            spec.min_slab_strips,
            stage_strips as u64,
            Algorithm::fastest_here() as u64,
        ];
        let key = key.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes));
        for (word, value) in state.header().iter().zip(dimensions.into_iter().chain(key)) {
            word.store(value, Release);
        }
        state
    }

    /// The state that an earlier worker has left in `file`. `None` if it has another format, or if
    /// its header is damaged.
    pub(crate) fn open(file: &StateFile) -> Option<Self> {
        let (words, range) = (file.words(), file.layout_words());
        let header = words.u64s()[range.clone()].first_chunk::<8>()?;
        let [FORMAT, base_pages, pages, copies, codec, strip_bytes, min_slab_strips, stage_strips] =
            header.each_ref().map(|word| word.load(Acquire))
        else {
            return None;
        };
        let spec = PackedSpec {
            base_pages,
            pages,
            copies: copies.try_into().ok().filter(|it| (1..=MAX_COPIES).contains(it))?,
            codec: Codec::from_number(codec)?,
            strip_bytes: to_usize(strip_bytes),
            min_slab_strips,
        };
        let is_sane = base_pages <= pages
            && pages.max(stage_strips) < range.len() as u64
            && (2 * MAX_OBJECT_BYTES..=MAX_TRANSFER_BYTES).contains(&spec.strip_bytes)
            && min_slab_strips.is_power_of_two();
        let stage_strips = to_usize(stage_strips);
        let starts = is_sane.then(|| Starts::new(range.start, &spec, stage_strips))?;
        (starts.end == range.end).then_some(Self { words, spec, stage_strips, starts })
    }

    /// The cipher with the volume's key. `None` if the header names one that is not known.
    pub(crate) fn cipher(&self) -> Option<Cipher> {
        let mut key = [0; 32];
        copy_out(&self.header()[KEY_WORDS], &mut key);
        Some(Cipher::new(Algorithm::from_number(self.header()[CIPHER_WORD].load(Acquire))?, &key))
    }

    pub(crate) fn entry(&self, page: u64) -> Entry {
        Entry::decode(self.index()[to_usize(page)].load(Acquire))
    }

    pub(crate) fn set_entry(&self, page: u64, entry: Entry) {
        self.index()[to_usize(page)].store(entry.encode(), Release);
    }

    /// How many numbers there are for strips.
    pub(crate) fn strip_count(&self) -> usize {
        self.strips().len()
    }

    /// The strip that has this `number` now, or had it last.
    pub(crate) fn strip(&self, number: usize) -> StripId {
        StripId { number, serial: self.strips()[number][0].load(Acquire) }
    }

    /// Gives the free strip `number` a serial that no strip has had. The counter is stored before
    /// the serial can be used, so no nonce repeats, even in a later worker.
    pub(crate) fn renew_strip(&self, number: usize) -> StripId {
        let serial = self.header()[NEXT_SERIAL_WORD].fetch_add(1, AcqRel) + 1;
        self.strips()[number][0].store(serial, Release);
        StripId { number, serial }
    }

    pub(crate) fn place(&self, strip: usize) -> Place {
        Place::decode(self.strips()[strip][1].load(Acquire))
    }

    pub(crate) fn set_place(&self, strip: usize, place: Place) {
        self.strips()[strip][1].store(place.encode(), Release);
    }

    pub(crate) fn group_count(&self) -> usize {
        self.groups().len()
    }

    pub(crate) fn head(&self, group: usize) -> GroupHead {
        GroupHead::decode(self.groups()[group][0].load(Acquire))
    }

    pub(crate) fn set_head(&self, group: usize, head: GroupHead) {
        self.groups()[group][0].store(head.encode(), Release);
    }

    /// The slab of each column of `group`. Only those of its members mean anything.
    pub(crate) fn slabs(&self, group: usize) -> [Location; MAX_GROUP_SLABS] {
        let words = self.groups()[group][1..].as_chunks::<2>().0;
        std::array::from_fn(|column| {
            let is_replaced = words[column][1].load(Acquire) == BEING_REPLACED;
            let words = if is_replaced { self.replacement() } else { &words[column] };
            let [address, rest] = words.each_ref().map(|word| word.load(Acquire));
            let region = RemoteAddr { address, key: (rest >> 32) as u32 };
            Location { donor: DonorIndex(to_usize(rest & u64::from(u32::MAX))), region }
        })
    }

    /// Stores the slabs of `group`. Those of its members must stay as they are.
    pub(crate) fn set_slabs(&self, group: usize, slabs: &[Location]) {
        let words = self.groups()[group][1..].as_chunks::<2>().0;
        words.iter().zip(slabs).for_each(|(words, &slab)| store_slab(words, slab));
    }

    /// Replaces the slab of a member of `group`, so that a new worker finds either the old slab or
    /// the new one, and never a word of each.
    pub(crate) fn replace_slab(&self, group: usize, column: usize, slab: Location) {
        let words = &self.groups()[group][1..].as_chunks::<2>().0[column];
        store_slab(self.replacement(), slab);
        words[1].store(BEING_REPLACED, Release);
        store_slab(words, slab);
    }

    /// Fills `out` from `offset` in a `buffer` of the stage. Both are multiples of 8 bytes.
    pub(crate) fn read_stage(&self, buffer: usize, offset: usize, out: &mut [u8]) {
        copy_out(&self.buffer(buffer)[offset / 8..], out);
    }

    /// Stores `bytes` at `offset` in a `buffer` of the stage. Both are multiples of 8 bytes. Only
    /// sealed bytes may go here, since a whole buffer is sent to a donor, whatever it holds.
    pub(crate) fn write_stage(&self, buffer: usize, offset: usize, bytes: &[u8]) {
        for (word, &bytes) in self.buffer(buffer)[offset / 8..].iter().zip(bytes.as_chunks().0) {
            word.store(u64::from_le_bytes(bytes), Relaxed);
        }
    }

    fn header(&self) -> &[AtomicU64] {
        &self.words.u64s()[self.starts.header..self.starts.stage]
    }

    fn replacement(&self) -> &[AtomicU64; 2] {
        &self.header()[REPLACEMENT_WORD..].as_chunks().0[0]
    }

    fn buffer(&self, number: usize) -> &[AtomicU64] {
        let words = self.spec.strip_bytes / 8;
        &self.words.u64s()[self.starts.stage..self.starts.groups][number * words..][..words]
    }

    fn groups(&self) -> &[[AtomicU64; GROUP_WORDS]] {
        self.words.u64s()[self.starts.groups..self.starts.strips].as_chunks().0
    }

    fn strips(&self) -> &[[AtomicU64; 2]] {
        self.words.u64s()[self.starts.strips..self.starts.index].as_chunks().0
    }

    fn index(&self) -> &[AtomicU64] {
        &self.words.u64s()[self.starts.index..self.starts.end]
    }
}

fn store_slab([address, rest]: &[AtomicU64; 2], Location { donor, region }: Location) {
    address.store(region.address, Release);
    rest.store(u64::from(region.key) << 32 | donor.0 as u64, Release);
}

fn copy_out(words: &[AtomicU64], out: &mut [u8]) {
    for (word, bytes) in words.iter().zip(out.as_chunks_mut().0) {
        *bytes = word.load(Relaxed).to_le_bytes();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::Log;

    #[test]
    fn a_new_worker_completes_the_replacement_of_a_slab() {
        let spec = PackedSpec::miniature(8, 8, 1, Codec::None);
        let file = StateFile::create_with_words(None, State::word_count(&spec, 1), 4).unwrap();
        let state = State::create(&file, spec, 1, [7; 32]);
        let slab = |it: u8| Location {
            donor: DonorIndex(it.into()),
            region: RemoteAddr { address: it.into(), key: it.into() },
        };
        let shape =
            swapmeet_protocol::GroupShape { data: 1, parity: 0, slab_bytes: spec.min_slab_bytes() };
        let members = crate::columns::Columns::one(0);
        for group in 0..2 {
            state.set_slabs(group, &[slab(1)]);
            state.set_head(group, GroupHead { shape, members, ..GroupHead::default() });
        }
        // The worker dies before its last store.
        state.replace_slab(0, 0, slab(2));
        state.groups()[0][2].store(BEING_REPLACED, Release);

        Log::new(state.clone(), 4).unwrap();
        state.replace_slab(1, 0, slab(3));
        let words = |it: Location| (it.donor.0, it.region.address, it.region.key);
        assert_eq!([0, 1].map(|group| words(state.slabs(group)[0])), [(2, 2, 2), (3, 3, 3)]);
    }
}
