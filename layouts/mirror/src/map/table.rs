//! The format in which a slab's checksums are saved on its donors while the volume is detached.
//!
//! A *table* is a format number, the checksums up to the last written page, and a digest, all
//! little-endian. A wrong checksum could pass a written page off as zeros, so the digest also
//! covers which slab of which volume the table is for, and which writer saved it.

use std::hash::Hasher;

use swapmeet_volume::{ChecksumRestore, ChecksumTableId};
use twox_hash::XxHash64;

use super::Map;
use super::checksums::WRITE_INTENT;

const FORMAT: u8 = 1;

impl Map {
    pub(crate) fn save_checksums(&self, table_id: ChecksumTableId) -> Vec<u8> {
        let pages = self.geometry.pages_of(table_id.slab as usize);
        let end = self.checksums.written_span(pages.clone()).map_or(pages.start, |span| span.end);
        encode(table_id, (pages.start..end).map(|page| self.checksums.get(page)))
    }

    fn restore(&self, slab: usize, checksums: impl Iterator<Item = u32>) {
        let pages = self.geometry.pages_of(slab).zip(checksums);
        self.slab(slab)
            .add_written_pages(pages.map(|(page, it)| self.checksums.set(page, it)).sum());
    }
}

impl ChecksumRestore for Map {
    fn load_checksums(&self, table_id: ChecksumTableId, table: &[u8]) -> bool {
        match table.split_last_chunk() {
            Some((body @ [FORMAT, checksums @ ..], digest))
                if *digest == digest_of(table_id, body) =>
            {
                let checksums = checksums.as_chunks().0.iter().copied().map(u32::from_le_bytes);
                self.restore(table_id.slab as usize, checksums);
                true
            }
            _ => false,
        }
    }

    fn lose_checksums(&self, slab: usize) {
        self.restore(slab, std::iter::repeat(WRITE_INTENT));
    }
}

/// The table of a slab that has no written page.
pub fn empty_table(id: ChecksumTableId) -> Vec<u8> {
    encode(id, std::iter::empty())
}

fn encode(id: ChecksumTableId, checksums: impl Iterator<Item = u32>) -> Vec<u8> {
    let mut table = vec![FORMAT];
    table.extend(checksums.flat_map(u32::to_le_bytes));
    table.extend(digest_of(id, &table));
    table
}

fn digest_of(id: ChecksumTableId, body: &[u8]) -> [u8; 8] {
    let mut digest = XxHash64::with_seed(id.generation.claim);
    let (step, slab) = (id.generation.step.to_le_bytes(), id.slab.to_le_bytes());
    [&id.volume.0[..], &step, &slab, body].iter().for_each(|it| digest.write(it));
    digest.finish().to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;
    use swapmeet_protocol::{Serial, VolumeId};
    use swapmeet_volume::{Geometry, StateFile};

    const SAVED: ChecksumTableId = ChecksumTableId {
        volume: VolumeId([7; 16]),
        generation: Serial { claim: 3, step: 1 },
        slab: 1,
    };
    /// The table of slab 1 when only page 513 is written, and is filled with the byte 7.
    const VERSION_1: [u8; 17] =
        [1, 0, 0, 0, 0, 135, 191, 166, 99, 56, 245, 229, 119, 235, 89, 11, 185];

    fn empty_map() -> Map {
        Map::new(
            StateFile::create(None, Geometry::new(16 << 20, None, 1).unwrap(), 1).unwrap(),
            swapmeet_protocol::Kind::Named,
            1,
        )
    }

    #[test]
    fn version_1_of_a_table_stays_readable() {
        let (old, new) = (empty_map(), empty_map());
        old.checksums.record(513, &[7; 4096]);
        assert_eq!(old.save_checksums(SAVED), VERSION_1);
        assert!(new.load_checksums(SAVED, &VERSION_1));
        assert_eq!(new.checksums.written_span(0..4096), Some(513..514));
        assert!(new.checksums.verify(513, &mut [7; 4096]) && new.slab(1).written_pages() == 1);
    }

    #[test]
    fn a_table_that_is_damaged_old_or_another_slabs_is_refused() {
        let map = empty_map();
        for byte in 0..VERSION_1.len() {
            let mut damaged = VERSION_1;
            damaged[byte] ^= 1;
            assert!(!map.load_checksums(SAVED, &damaged));
            assert!(!map.load_checksums(SAVED, &VERSION_1[..byte]));
        }
        for other in [
            ChecksumTableId { generation: SAVED.generation.next(), ..SAVED },
            ChecksumTableId { generation: Serial { claim: 4, step: 1 }, ..SAVED },
            ChecksumTableId { slab: 2, ..SAVED },
            ChecksumTableId { volume: VolumeId([8; 16]), ..SAVED },
        ] {
            assert!(!map.load_checksums(other, &VERSION_1));
        }
        assert_eq!(map.checksums.written_span(0..4096), None);
    }
}
