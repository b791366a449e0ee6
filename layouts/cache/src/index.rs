//! Which page is in which frame of a cache's slabs, and which was used least recently.
//!
//! It takes 24 bytes a frame. Each slab arrives with its own share of that, so the index grows and
//! shrinks with the cache, and its thread never allocates or frees. The hash table changes its size
//! by linear hashing.

const NONE: u32 = u32::MAX;
/// No page has this checksum.
const EMPTY: u32 = 0;

/// The pages of a cache. Each slab has a `T` that says where it is.
pub struct Index<T> {
    slab_pages: u32,
    tables: Tables<T>,
    newest: u32,
    /// Frames that are empty are the oldest.
    oldest: u32,
    pages: u64,
}

/// Makes, on another thread, the memory that an [`Index`] needs.
pub struct SlabAllocator {
    slab_pages: u32,
    capacity: usize,
}

/// What one more slab takes.
pub struct Parts<T> {
    number: u32,
    slab: Box<Slab<T>>,
    buckets: Box<[u32]>,
    larger_tables: Option<Tables<T>>,
}

/// Memory that an [`Index`] has given up, for another thread to free.
pub struct Unused<T> {
    _slab: Option<Box<Slab<T>>>,
    _buckets: Option<Box<[u32]>>,
    _tables: Option<Tables<T>>,
}

/// A page that is in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    frame: u32,
    /// That of its content.
    pub checksum: u32,
}

struct Tables<T> {
    /// By number.
    slabs: Vec<Option<Box<Slab<T>>>>,
    /// One segment for each slab that there is.
    buckets: Vec<Box<[u32]>>,
}

struct Slab<T> {
    place: T,
    frames: Box<[Frame]>,
}

#[derive(Clone, Copy)]
struct Frame {
    page: u32,
    checksum: u32,
    newer: u32,
    older: u32,
    /// In its bucket.
    next: u32,
}

impl SlabAllocator {
    /// The parts for slab `number`, which is at `place`.
    pub fn parts<T>(&mut self, number: u32, place: T) -> Parts<T> {
        let frame = Frame { page: 0, checksum: EMPTY, newer: NONE, older: NONE, next: NONE };
        let pages = self.slab_pages as usize;
        let larger_tables = (number as usize >= self.capacity).then(|| {
            self.capacity = (number as usize + 1).next_power_of_two();
            Tables {
                slabs: Vec::with_capacity(self.capacity),
                buckets: Vec::with_capacity(self.capacity),
            }
        });
        let slab = Box::new(Slab { place, frames: vec![frame; pages].into() });
        Parts { number, slab, buckets: vec![NONE; pages].into(), larger_tables }
    }
}

impl<T: Copy> Index<T> {
    /// It has no slabs. `slab_pages` is a power of two.
    pub fn new(slab_pages: u32) -> (Self, SlabAllocator) {
        let tables = Tables { slabs: Vec::new(), buckets: Vec::new() };
        let index = Self { slab_pages, tables, newest: NONE, oldest: NONE, pages: 0 };
        (index, SlabAllocator { slab_pages, capacity: 0 })
    }

    /// How many pages it has.
    pub fn pages(&self) -> u64 {
        self.pages
    }

    /// Adds a slab of empty frames.
    pub fn gain(&mut self, Parts { number, slab, buckets, larger_tables }: Parts<T>) -> Unused<T> {
        let smaller_tables = larger_tables.map(|mut larger| {
            larger.slabs.append(&mut self.tables.slabs);
            larger.buckets.append(&mut self.tables.buckets);
            std::mem::replace(&mut self.tables, larger)
        });
        let (slabs, first_new) = (&mut self.tables.slabs, self.tables.buckets.len());
        slabs.resize_with(slabs.len().max(number as usize + 1), || None);
        slabs[number as usize] = Some(slab);
        self.tables.buckets.push(buckets);
        if let Some(bit) = first_new.checked_ilog2() {
            for bucket in 0..self.slab_pages as usize {
                let chain = &mut self.tables.buckets[first_new - (1 << bit)][bucket];
                let chain = std::mem::replace(chain, NONE);
                self.rehash(chain);
            }
        }
        self.frames_of(number).for_each(|frame| self.link(frame, self.oldest, NONE));
        Unused { _slab: None, _buckets: None, _tables: smaller_tables }
    }

    /// Takes a slab away, and the pages that are in it.
    pub fn lose(&mut self, number: u32) {
        self.take_out(number);
    }

    /// As [`Self::lose`], for a thread that may not free the slab's memory.
    pub(crate) fn take_out(&mut self, number: u32) -> Unused<T> {
        for frame in self.frames_of(number) {
            self.clear(frame);
            self.unlink(frame);
        }
        let (slab, buckets) =
            (self.tables.slabs[number as usize].take(), self.tables.buckets.pop());
        buckets.iter().flatten().for_each(|&chain| self.rehash(chain));
        Unused { _slab: slab, _buckets: buckets, _tables: None }
    }

    /// Looks `page` up, and does not count that as a use.
    pub fn get(&mut self, page: u32) -> Option<Entry> {
        let mut frame = *self.bucket(page)?;
        while frame != NONE {
            let found = *self.frame(frame);
            if found.page == page {
                return Some(Entry { frame, checksum: found.checksum });
            }
            frame = found.next;
        }
        None
    }

    /// Looks `page` up, and makes it the most recently used.
    pub fn touch(&mut self, page: u32) -> Option<Entry> {
        self.get(page).inspect(|entry| {
            self.unlink(entry.frame);
            self.link(entry.frame, NONE, self.newest);
        })
    }

    /// Gives `page` a frame, if there are any. `checksum` is not 0.
    pub fn insert(&mut self, page: u32, checksum: u32) -> Option<Entry> {
        self.remove(page);
        let frame = Some(self.oldest).filter(|&it| it != NONE)?;
        self.clear(frame);
        self.unlink(frame);
        *self.frame(frame) = Frame { page, checksum, newer: NONE, older: NONE, next: NONE };
        self.link(frame, NONE, self.newest);
        self.rehash(frame);
        self.pages += 1;
        Some(Entry { frame, checksum })
    }

    /// Empties the frame of `page`, if it has one.
    pub fn remove(&mut self, page: u32) {
        if let Some(Entry { frame, .. }) = self.get(page) {
            self.clear(frame);
            self.unlink(frame);
            self.link(frame, self.oldest, NONE);
        }
    }

    /// The place of an entry's slab, and how many pages into that it is.
    pub fn locate(&mut self, entry: Entry) -> (T, u32) {
        (self.slab(entry.frame).place, entry.frame & (self.slab_pages - 1))
    }

    fn frames_of(&self, slab: u32) -> std::ops::Range<u32> {
        slab * self.slab_pages..(slab + 1) * self.slab_pages
    }

    fn slab(&mut self, frame: u32) -> &mut Slab<T> {
        let number = (frame >> self.slab_pages.trailing_zeros()) as usize;
        self.tables.slabs[number].as_mut().expect("a frame in use has a slab")
    }

    fn frame(&mut self, frame: u32) -> &mut Frame {
        let place = frame & (self.slab_pages - 1);
        &mut self.slab(frame).frames[place as usize]
    }

    fn bucket(&mut self, page: u32) -> Option<&mut u32> {
        let hash = (u64::from(page).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
        let (segments, shift) = (self.tables.buckets.len(), self.slab_pages.trailing_zeros());
        let whole = segments.next_power_of_two();
        let segment = hash >> shift & (whole - 1);
        let segment = if segment < segments { segment } else { segment - whole / 2 };
        Some(&mut self.tables.buckets.get_mut(segment)?[hash & ((1 << shift) - 1)])
    }

    /// Puts each frame of a chain into its bucket.
    fn rehash(&mut self, mut frame: u32) {
        while frame != NONE {
            let Frame { page, next, .. } = *self.frame(frame);
            let head = self.bucket(page).map_or(NONE, |head| std::mem::replace(head, frame));
            self.frame(frame).next = head;
            frame = next;
        }
    }

    /// Takes a frame's page out of its bucket.
    fn clear(&mut self, frame: u32) {
        let Frame { page, next, checksum, .. } = *self.frame(frame);
        let Some(head) = self.bucket(page).filter(|_| checksum != EMPTY) else { return };
        let mut before = *head;
        if before == frame {
            *head = next;
        } else {
            while self.frame(before).next != frame {
                before = self.frame(before).next;
            }
            self.frame(before).next = next;
        }
        self.frame(frame).checksum = EMPTY;
        self.pages -= 1;
    }

    fn unlink(&mut self, frame: u32) {
        let Frame { newer, older, .. } = *self.frame(frame);
        self.join(newer, older);
    }

    fn link(&mut self, frame: u32, newer: u32, older: u32) {
        self.join(newer, frame);
        self.join(frame, older);
    }

    fn join(&mut self, newer: u32, older: u32) {
        *if newer == NONE { &mut self.newest } else { &mut self.frame(newer).older } = older;
        *if older == NONE { &mut self.oldest } else { &mut self.frame(older).newer } = newer;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use fastrand::Rng;

    use super::*;

    #[test]
    fn it_is_an_exact_lru_that_loses_only_the_pages_of_a_slab_that_goes() {
        let ((mut index, mut slab_allocator), mut rng) = (Index::new(4), Rng::with_seed(3));
        // The most recent last, each with its slab.
        let (mut model, mut slabs) = (Vec::<(u32, u32)>::new(), BTreeSet::new());
        for _ in 0..50_000 {
            let (page, slab, dice) = (rng.u32(..80), rng.u32(..12), rng.u8(..40));
            let known = model.iter().position(|it| it.0 == page);
            if dice == 0 && slabs.insert(slab) {
                index.gain(slab_allocator.parts(slab, slab));
            } else if dice == 1 && slabs.remove(&slab) {
                index.lose(slab);
                model.retain(|it| it.1 != slab);
            } else if dice == 2 {
                index.remove(page);
                model.retain(|it| it.0 != page);
            } else {
                let found = index.touch(page).map(|it| (it.checksum - 1, index.locate(it).0));
                assert_eq!(found, known.map(|place| model.remove(place)));
                model.extend(
                    found.or_else(|| {
                        index.insert(page, page + 1).map(|it| (page, index.locate(it).0))
                    }),
                );
                model.drain(..model.len().saturating_sub(4 * slabs.len()));
            }
            assert_eq!(index.pages(), model.len() as u64);
        }
    }

    #[test]
    fn it_takes_well_under_a_hundredth_of_what_it_indexes() {
        let slab_bytes = size_of::<Slab<[u64; 3]>>() + 512 * (size_of::<Frame>() + 4);
        assert!(slab_bytes + 2 * (8 + 16) < (2 << 20) * 6 / 1000);
    }
}
