//! A cache's index: which page is in which frame, and which page was used least recently.
//!
//! A *frame* is the room for one page in one of the cache's slabs. Every frame is in one LRU list,
//! and a frame that holds a page is also in a chained hash table.
//!
//! The index takes 24 bytes a frame. Each slab arrives with its own share of that memory, so the
//! index grows and shrinks with the cache, and the queue's thread never allocates or frees. The
//! hash table changes its size by linear hashing, one segment of buckets for each slab.

/// In place of a frame's number: the end of a list or of a hash chain.
const NONE: u32 = u32::MAX;
/// The checksum of a frame (one page's room in a slab) that holds no page. No real page has this
/// checksum.
const EMPTY: u32 = 0;

/// The index of a cache's pages. For each slab it keeps a `T` that says where the slab is.
pub struct Index<T> {
    slab_pages: u32,
    tables: Tables<T>,
    /// The most recently used frame (one page's room in a slab).
    newest: u32,
    /// The frame (one page's room in a slab) to reuse next. Empty frames are kept at this end of
    /// the LRU list.
    oldest: u32,
    pages: u64,
}

/// Allocates the memory that an [`Index`] needs for each slab, on a thread that may allocate.
pub struct SlabAllocator {
    slab_pages: u32,
    capacity: usize,
}

/// The memory that an [`Index`] needs for one more slab.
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
    /// The checksum of the page's content.
    pub checksum: u32,
}

struct Tables<T> {
    /// Each slab's frames and place, by slab number. `None` for a slab that the cache does not
    /// have.
    slabs: Vec<Option<Box<Slab<T>>>>,
    /// The hash table: one segment of buckets for each slab that the cache has. A bucket holds the
    /// first frame of its chain.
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
    /// The next frame in the same hash chain.
    next: u32,
}

impl SlabAllocator {
    /// Allocates what [`Index::gain`] needs for slab `number`, which is at `place`.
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
    /// An index with no slabs, and its allocator. `slab_pages` must be a power of two.
    pub fn new(slab_pages: u32) -> (Self, SlabAllocator) {
        let tables = Tables { slabs: Vec::new(), buckets: Vec::new() };
        let index = Self { slab_pages, tables, newest: NONE, oldest: NONE, pages: 0 };
        (index, SlabAllocator { slab_pages, capacity: 0 })
    }

    /// How many pages are cached.
    pub fn pages(&self) -> u64 {
        self.pages
    }

    /// Adds a slab, with an empty frame for each page that the slab has room for.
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

    /// Removes a slab and the pages that are in it, and frees the slab's part of the index.
    pub fn lose(&mut self, number: u32) {
        self.take_out(number);
    }

    /// Removes a slab and the pages that are in it. Returns the memory for another thread to free.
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

    /// Gives `page` an empty frame (one page's room in a slab), or else the frame of the least
    /// recently used page, which is evicted. Returns `None` if the cache has no slabs. `checksum`
    /// must not be 0.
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

    /// Removes `page` from the cache if it is there, which leaves its frame empty.
    pub fn remove(&mut self, page: u32) {
        if let Some(Entry { frame, .. }) = self.get(page) {
            self.clear(frame);
            self.unlink(frame);
            self.link(frame, self.oldest, NONE);
        }
    }

    /// Where an entry's slab is, and the offset of its frame within that slab, in pages.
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
        let rounded_up = segments.next_power_of_two();
        let segment = hash >> shift & (rounded_up - 1);
        let segment = if segment < segments { segment } else { segment - rounded_up / 2 };
        Some(&mut self.tables.buckets.get_mut(segment)?[hash & ((1 << shift) - 1)])
    }

    /// Puts each frame of the hash chain that starts at `frame` into the bucket of that frame's
    /// page.
    fn rehash(&mut self, mut frame: u32) {
        while frame != NONE {
            let Frame { page, next, .. } = *self.frame(frame);
            let head = self.bucket(page).map_or(NONE, |head| std::mem::replace(head, frame));
            self.frame(frame).next = head;
            frame = next;
        }
    }

    /// Empties `frame` and takes it out of its hash chain. The frame keeps its place in the LRU
    /// list.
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
    fn the_index_is_an_exact_lru_that_loses_only_the_pages_of_a_removed_slab() {
        let ((mut index, mut slab_allocator), mut rng) = (Index::new(4), Rng::with_seed(3));
        // The model lists each cached page with its slab, the most recently used last.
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
    fn the_index_takes_well_under_a_hundredth_of_what_it_indexes() {
        let slab_bytes = size_of::<Slab<[u64; 3]>>() + 512 * (size_of::<Frame>() + 4);
        assert!(slab_bytes + 2 * (8 + 16) < (2 << 20) * 6 / 1000);
    }
}
