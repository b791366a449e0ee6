//! An LRU stack of fixed size that reports each key's reuse depth. It allocates only in `new`.
//!
//! Each use of a key is appended to a log, and a Fenwick tree counts the entries that are still
//! their key's latest use. When the log is full, the most recently used keys move to its start.

/// How many keys the stack remembers.
pub(super) const DEPTH: usize = 12_288;

const LOG: usize = 1 << 14;
const SLOTS: usize = 2 * LOG;
const EMPTY: u16 = u16::MAX;
const SUPERSEDED: u32 = u32::MAX;

pub(super) struct Stack {
    log: Vec<u32>,
    /// A hash table with open addressing, from a key to the index of its latest entry in `log`.
    slots: Box<[u16]>,
    /// The Fenwick tree over `log`, which counts the entries that are not superseded.
    tree: Box<[u16]>,
    keys: usize,
}

impl Stack {
    #[cfg(test)]
    pub(super) const BYTES: usize = 4 * LOG + 2 * SLOTS + 2 * LOG;

    pub(super) fn new() -> Self {
        let (slots, tree) = (vec![EMPTY; SLOTS].into(), vec![0; LOG].into());
        Self { log: Vec::with_capacity(LOG), slots, tree, keys: 0 }
    }

    /// Moves `key` to the top. Returns how many other keys were used since its last use, or `None`
    /// if the key is new or that number is `DEPTH` or more.
    pub(super) fn touch(&mut self, key: u32) -> Option<usize> {
        let key = key.min(SUPERSEDED - 1);
        if self.log.len() == LOG {
            self.compact();
        }
        let slot = self.slot_of(key);
        let last = Some(self.slots[slot]).filter(|&it| it != EMPTY).map(usize::from);
        let depth = last.map(|index| {
            self.log[index] = SUPERSEDED;
            self.count(index, -1);
            self.keys -= 1;
            self.keys - self.keys_before(index)
        });
        self.slots[slot] = self.log.len().try_into().unwrap_or(EMPTY);
        self.count(self.log.len(), 1);
        self.log.push(key);
        self.keys += 1;
        depth.filter(|&depth| depth < DEPTH)
    }

    fn slot_of(&self, key: u32) -> usize {
        let mut slot = (key.wrapping_mul(0x9e37_79b9) >> (32 - SLOTS.ilog2())) as usize;
        while self.slots[slot] != EMPTY && self.log[usize::from(self.slots[slot])] != key {
            slot = (slot + 1) % SLOTS;
        }
        slot
    }

    fn count(&mut self, mut index: usize, change: i16) {
        while let Some(node) = self.tree.get_mut(index) {
            *node = node.wrapping_add_signed(change);
            index |= index + 1;
        }
    }

    fn keys_before(&self, mut end: usize) -> usize {
        let mut keys = 0;
        while end > 0 {
            keys += usize::from(self.tree[end - 1]);
            end &= end - 1;
        }
        keys
    }

    fn compact(&mut self) {
        self.log.retain(|&key| key != SUPERSEDED);
        self.log.drain(..self.keys.saturating_sub(DEPTH));
        self.keys = self.log.len();
        self.slots.fill(EMPTY);
        for (number, index) in (0..).zip(0..self.keys) {
            self.slots[self.slot_of(self.log[index])] = number;
        }
        for (index, node) in self.tree.iter_mut().enumerate() {
            let keys = self.keys.min(index + 1).saturating_sub(index & (index + 1));
            *node = keys.try_into().unwrap_or(u16::MAX);
        }
    }
}
