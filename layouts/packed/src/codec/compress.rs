//! Compresses and expands one page at a time.
//!
//! A compressed page is a bare LZ4 or Zstandard block, with no header or checksum. Its length says
//! whether it is compressed at all, and the seal around it detects damage.

use lz4_flex::block::{self as lz4, CompressTable};
use swapmeet_protocol::limits::PAGE_BYTES;
use zstd_safe::{CCtx, DCtx};

/// The longest compressed page that is kept. A smaller saving is not worth expanding at each read.
const MAX_COMPRESSED_BYTES: usize = PAGE_BYTES - PAGE_BYTES / 32;

/// Room for what either codec makes of any page. LZ4's worst case is the larger one.
const SCRATCH_BYTES: usize = lz4::get_maximum_output_size(PAGE_BYTES);

const ZSTD_LEVEL: i32 = 1;

/// The length of [`zstd_header`].
const ZSTD_HEADER_BYTES: usize = 10;

/// A method of compression. The state file stores these numbers, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// Every page is stored as it is.
    None = 0,
    /// LZ4, which is the faster.
    Lz4 = 1,
    /// Zstandard at level 1, which saves more.
    Zstd = 2,
}

impl Codec {
    /// The inverse of `codec as u64`.
    pub fn from_number(number: u64) -> Option<Self> {
        [Self::None, Self::Lz4, Self::Zstd].into_iter().find(|&codec| codec as u64 == number)
    }
}

/// One thread's working memory for a [`Codec`]. Only [`Compressor::new`] allocates.
pub struct Compressor {
    contexts: Contexts,
    scratch: Box<[u8; SCRATCH_BYTES]>,
}

enum Contexts {
    None,
    Lz4(CompressTable),
    Zstd(CCtx<'static>, DCtx<'static>),
}

impl Compressor {
    /// Allocates all the memory that `codec` will need.
    pub fn new(codec: Codec) -> Self {
        let contexts = match codec {
            Codec::None => Contexts::None,
            Codec::Lz4 => Contexts::Lz4(CompressTable::small()),
            Codec::Zstd => Contexts::Zstd(CCtx::create(), DCtx::create()),
        };
        let mut compressor = Self { contexts, scratch: Box::new([0; SCRATCH_BYTES]) };
        // Zstandard allocates its tables at first use, and keeps them for inputs of the same size.
        compressor.compress_to_scratch(&[0; PAGE_BYTES]);
        compressor
    }

    /// Compresses `page` into `out`, and returns the length used. Both are [`PAGE_BYTES`] long.
    ///
    /// A page that shrinks by less than 1/32 is copied as it is, and only then is the length
    /// [`PAGE_BYTES`].
    pub fn compress(&mut self, page: &[u8], out: &mut [u8]) -> usize {
        let block = self.compress_to_scratch(page);
        let packed = block.filter(|block| block.len() <= MAX_COMPRESSED_BYTES).unwrap_or(page);
        out[..packed.len()].copy_from_slice(packed);
        packed.len()
    }

    /// Restores `page` from exactly the bytes that [`Compressor::compress`] made of it. Returns
    /// `None`, and may have overwritten `page`, unless `packed` expands to exactly one page.
    pub fn expand(&mut self, packed: &[u8], page: &mut [u8]) -> Option<()> {
        if page.len() != PAGE_BYTES || packed.len() > PAGE_BYTES {
            return None;
        }
        if packed.len() == PAGE_BYTES {
            page.copy_from_slice(packed);
            return Some(());
        }
        let expanded_bytes = match &mut self.contexts {
            Contexts::None => return None,
            Contexts::Lz4(_) => lz4::decompress_into(packed, page).ok()?,
            Contexts::Zstd(_, context) => {
                let frame = &mut self.scratch[..ZSTD_HEADER_BYTES + packed.len()];
                let (header, block) = frame.split_at_mut(ZSTD_HEADER_BYTES);
                header.copy_from_slice(&zstd_header(packed.len()));
                block.copy_from_slice(packed);
                context.decompress(page, frame).ok()?
            }
        };
        (expanded_bytes == PAGE_BYTES).then_some(())
    }

    /// Returns the compressed block, or `None` if the codec made none.
    fn compress_to_scratch(&mut self, page: &[u8]) -> Option<&[u8]> {
        let scratch = &mut self.scratch[..];
        match &mut self.contexts {
            Contexts::None => None,
            Contexts::Lz4(table) => {
                let block_bytes = lz4::compress_into_with_table(page, scratch, table).ok()?;
                scratch.get(..block_bytes)
            }
            Contexts::Zstd(context, _) => {
                let frame_bytes = context.compress(scratch, page, ZSTD_LEVEL).ok()?;
                let block_bytes = frame_bytes.checked_sub(ZSTD_HEADER_BYTES)?;
                // A page that does not compress gets a raw block, which has another header.
                scratch.get(..frame_bytes)?.strip_prefix(&zstd_header(block_bytes))
            }
        }
    }
}

/// The start of a Zstandard frame (RFC 8878, section 3.1.1) that holds one page in one compressed
/// block. It depends only on the block's length, so it is not stored.
fn zstd_header(block_bytes: usize) -> [u8; ZSTD_HEADER_BYTES] {
    const SINGLE_SEGMENT_WITH_TWO_BYTE_SIZE: u8 = 0x60;
    const LAST_AND_COMPRESSED: usize = 0b101;
    let mut header = [0; ZSTD_HEADER_BYTES];
    header[..4].copy_from_slice(&zstd_safe::MAGICNUMBER.to_le_bytes());
    header[4] = SINGLE_SEGMENT_WITH_TWO_BYTE_SIZE;
    header[5..7].copy_from_slice(&(PAGE_BYTES - 256).to_le_bytes()[..2]);
    header[7..].copy_from_slice(&(block_bytes << 3 | LAST_AND_COMPRESSED).to_le_bytes()[..3]);
    header
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    const CODECS: [Codec; 3] = [Codec::None, Codec::Lz4, Codec::Zstd];

    /// A page of `random_bytes` random bytes followed by zeros.
    fn partly_random(rng: &mut Rng, random_bytes: usize) -> [u8; PAGE_BYTES] {
        let mut page = [0; PAGE_BYTES];
        rng.fill(&mut page[..random_bytes]);
        page
    }

    fn round_trip(compressor: &mut Compressor, page: &[u8]) -> Vec<u8> {
        let (mut packed, mut expanded) = ([0xaa; PAGE_BYTES], [0x55; PAGE_BYTES]);
        let length = compressor.compress(page, &mut packed);
        assert_eq!(compressor.expand(&packed[..length], &mut expanded), Some(()));
        assert_eq!(page, expanded);
        packed[..length].to_vec()
    }

    #[test]
    fn codecs_keep_their_numbers() {
        assert_eq!([0, 1, 2].map(Codec::from_number), CODECS.map(Some));
        assert_eq!(Codec::from_number(3), None);
    }

    #[test]
    fn a_page_is_compressed_only_if_that_saves_enough() {
        let mut rng = Rng::with_seed(1);
        for codec in CODECS {
            let mut compressor = Compressor::new(codec);
            for random_bytes in (0..=PAGE_BYTES).step_by(8) {
                let page = partly_random(&mut rng, random_bytes);
                let packed = round_trip(&mut compressor, &page);
                assert!(packed.len() <= MAX_COMPRESSED_BYTES || packed == page);
                if codec == Codec::None || random_bytes > MAX_COMPRESSED_BYTES {
                    assert_eq!(packed, page);
                } else if random_bytes < 3500 {
                    assert!(packed.len() < random_bytes + 300, "{codec:?}, {random_bytes}");
                }
            }
        }
    }

    #[test]
    fn one_compressor_expands_what_another_made() {
        let text = &include_bytes!("compress.rs")[..PAGE_BYTES];
        for codec in [Codec::Lz4, Codec::Zstd] {
            let mut writer = Compressor::new(codec);
            // The second result must not refer to tables that came with the first.
            let packed = [(); 2].map(|()| round_trip(&mut writer, text));
            assert!(packed[1].len() < PAGE_BYTES * 3 / 4);
            let mut page = [0; PAGE_BYTES];
            assert_eq!(Compressor::new(codec).expand(&packed[1], &mut page), Some(()));
            assert_eq!(page, text);
        }
    }

    #[test]
    fn a_block_that_is_not_exactly_one_page_is_refused() {
        let mut page = [0; PAGE_BYTES];
        for length in [PAGE_BYTES - 1, PAGE_BYTES + 1] {
            let block = lz4::compress(&vec![7; length]);
            assert_eq!(Compressor::new(Codec::Lz4).expand(&block, &mut page), None);
            let mut frame = [0; 100];
            let end = zstd_safe::compress(&mut frame[..], &vec![7; length], ZSTD_LEVEL).unwrap();
            let block = &frame[ZSTD_HEADER_BYTES..end];
            assert_eq!(Compressor::new(Codec::Zstd).expand(block, &mut page), None);
        }
        for codec in CODECS {
            let mut compressor = Compressor::new(codec);
            let packed = round_trip(&mut compressor, &partly_random(&mut Rng::with_seed(2), 300));
            for length in 0..packed.len() {
                assert_eq!(compressor.expand(&packed[..length], &mut page), None);
            }
            assert_eq!(compressor.expand(&[0; 2 * PAGE_BYTES], &mut page), None);
            assert_eq!(compressor.expand(&packed, &mut page[1..]), None);
        }
    }

    #[test]
    fn garbage_leaves_a_compressor_working() {
        let mut rng = Rng::with_seed(3);
        let text = &include_bytes!("compress.rs")[..PAGE_BYTES];
        for codec in [Codec::Lz4, Codec::Zstd] {
            let (mut compressor, mut page) = (Compressor::new(codec), [0; PAGE_BYTES]);
            let packed = round_trip(&mut compressor, text);
            for _ in 0..1000 {
                let garbage = partly_random(&mut rng, PAGE_BYTES);
                assert_eq!(compressor.expand(&garbage[..rng.usize(..PAGE_BYTES)], &mut page), None);
                // A changed literal still expands, so only the seal can detect every change.
                let mut damaged = packed.clone();
                damaged[rng.usize(..packed.len())] ^= rng.u8(1..);
                let _ = compressor.expand(&damaged, &mut page);
                assert_eq!(round_trip(&mut compressor, text), packed);
            }
        }
    }
}
