//! Test pages whose contents follow from their page number and version, so that a stale, misplaced
//! or damaged page cannot pass for the right one.

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Result, bail};

use crate::PAGE;
use crate::memory::{SLAB_FLAG, writable_mappings};

const MAGIC: u64 = u64::from_le_bytes(*b"lab page");
const HEADER_BYTES: usize = 24;

/// The difference between consecutive words of a page's body. It is odd, so no word repeats.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// Add this to a version to get pages that compress about as well as a real heap's, except for one
/// in [`PAGES_PER_RANDOM_PAGE`]. The pages of any other version but 0 do not compress.
pub const HEAP_LIKE: u64 = 1 << 62;
/// One heap-like page in this many does not compress.
pub const PAGES_PER_RANDOM_PAGE: u64 = 10;

/// A page number and version, which determine every byte of a test page. Version 0 is all zeros,
/// like a page that was never written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The page's number.
    pub page: u64,
    /// Distinguishes successive writes of the same page.
    pub version: u64,
}

impl Stamp {
    /// The stamp in the header of `bytes`, if there is one. The rest of the page is not checked.
    pub fn claimed_by(bytes: &[u8]) -> Option<Self> {
        let &[magic, page, version, ..] = bytes.as_chunks().0 else { return None };
        let [magic, page, version] = [magic, page, version].map(u64::from_le_bytes);
        (magic == MAGIC).then_some(Self { page, version })
    }

    /// Fills `bytes`, which is one page, with this stamp's contents.
    pub fn write(self, bytes: &mut [u8]) {
        if self.version == 0 {
            return bytes.fill(0);
        }
        let (header, body) = bytes.split_at_mut(HEADER_BYTES);
        let fields = [MAGIC, self.page, self.version].map(u64::to_le_bytes);
        header.copy_from_slice(fields.as_flattened());
        let mut word = (self.page ^ self.version.rotate_left(40)) << 9;
        word = word.wrapping_mul(STEP);
        if self.version & HEAP_LIKE != 0 && !self.page.is_multiple_of(PAGES_PER_RANDOM_PAGE) {
            return write_objects(body, word);
        }
        for slot in body.as_chunks_mut().0 {
            word = word.wrapping_add(STEP);
            *slot = word.to_le_bytes();
        }
    }

    /// True if `bytes` is exactly the page that this stamp describes.
    pub fn matches(self, bytes: &[u8]) -> bool {
        let mut expected = [0; PAGE];
        self.write(&mut expected);
        bytes == expected
    }

    /// Checks `bytes` as [`Self::matches`] does, and on a mismatch says what was found instead.
    pub fn verify(self, bytes: &[u8]) -> Result<()> {
        if self.matches(bytes) {
            return Ok(());
        }
        let found = match Self::claimed_by(bytes) {
            Some(claimed) if claimed == self => "a damaged copy of it".to_owned(),
            Some(claimed) => claimed.to_string(),
            None if bytes.iter().all(|&byte| byte == 0) => "zeros".to_owned(),
            None => "bytes with no stamp".to_owned(),
        };
        bail!("wrong page: wanted {self}, found {found}")
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.version & HEAP_LIKE == 0 { "" } else { "heap-like " };
        write!(f, "{kind}version {} of page {}", self.version & !HEAP_LIKE, self.page)
    }
}

/// Fills `body` with what a heap mostly holds: small objects that each have a reference count, a
/// type, a pointer to an object nearby, a hash and a name.
fn write_objects(body: &mut [u8], seed: u64) {
    const NAMES: [[u8; 8]; 4] = [*b"customer", *b"order_id", *b"session\0", *b"price\0\0\0"];
    let mut random = fastrand::Rng::with_seed(seed);
    let neighbourhood = 0x7f00_0000_0000 | u64::from(random.u32(..)) << 8;
    for object in body.chunks_mut(5 * size_of::<u64>()) {
        let [a, b, c, d, e, f, g, _] = random.u64(..).to_le_bytes();
        let fields = [
            [1 + a % 2, 0, 0, 0, 0, 0, 0, 0],
            (0x55d0_4c2a_1000 + u64::from(b % 4) * 0x1a0).to_le_bytes(),
            (neighbourhood + u64::from(c) * 16).to_le_bytes(),
            [d, e, f, g, 0, 0, 0, 0],
            NAMES[usize::from(b % 4)],
        ];
        object.copy_from_slice(&fields.as_flattened()[..object.len()]);
    }
}

/// Splits `buffer` into pages, and pairs each with its stamp: the next of `pages`, at `version`.
pub fn stamped(
    buffer: &mut [u8],
    pages: Range<u64>,
    version: u64,
) -> impl Iterator<Item = (Stamp, &mut [u8])> {
    pages.map(move |page| Stamp { page, version }).zip(buffer.chunks_exact_mut(PAGE))
}

/// The address and stamp of each intact test page in the private memory of process `pid`.
pub fn anywhere_in(pid: u32) -> Result<Vec<(u64, Stamp)>> {
    search(pid, "")
}

/// The address and stamp of each intact test page in the slabs of the memserver `pid`.
pub fn held_by(pid: u32) -> Result<Vec<(u64, Stamp)>> {
    search(pid, SLAB_FLAG)
}

/// Finds the intact test pages in the private, writable mappings whose `VmFlags` contain `flag`.
fn search(pid: u32, flag: &str) -> Result<Vec<(u64, Stamp)>> {
    let (memory, mut found, mut bytes) =
        (File::open(format!("/proc/{pid}/mem"))?, Vec::new(), [0; PAGE]);
    for address in writable_mappings(pid, flag)?.into_iter().flat_map(|it| it.step_by(PAGE)) {
        memory.read_exact_at(&mut bytes, address)?;
        let stamp = Stamp::claimed_by(&bytes).filter(|stamp| stamp.matches(&bytes));
        found.extend(stamp.map(|stamp| (address, stamp)));
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_very_page_verifies() {
        for kind in [0, HEAP_LIKE] {
            let stamp = Stamp { page: 7, version: kind + 2 };
            let mut bytes = [0; PAGE];
            assert!(stamp.verify(&bytes).is_err());
            stamp.write(&mut bytes);
            stamp.verify(&bytes).unwrap();
            for (page, version) in [(8, kind + 2), (7, kind + 1), (7, 0), (7, HEAP_LIKE - kind + 2)]
            {
                assert!(Stamp { page, version }.verify(&bytes).is_err());
            }
            for byte in 0..PAGE {
                let mut damaged = bytes;
                damaged[byte] ^= 1;
                assert!(!stamp.matches(&damaged));
            }
        }
    }
}
