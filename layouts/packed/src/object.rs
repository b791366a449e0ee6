//! The format of an object: one page, compressed and sealed.
//!
//! ```text
//! header    the page's number (4 bytes) and the body's length (4), little-endian
//! body      the compressed page, encrypted. A length of 4096 means that it did not compress
//! tag       16 bytes that authenticate the header and the body
//! padding   zeros, up to a multiple of 8 bytes
//! ```
//!
//! The nonce is the serial of the object's strip and the object's offset there. Both come from this
//! host's state file and never from a donor, so an object opens only in the place, and the use of
//! that place, for which it was sealed (P4). The header lets the cleaner walk through a strip.

use swapmeet_protocol::limits::PAGE_BYTES;

use crate::codec::Cipher;

pub(crate) const HEADER_BYTES: usize = 8;
/// Every object starts at a multiple of this, since the stage is copied in whole words.
pub(crate) const ALIGNMENT: usize = 8;
/// The size of the object of a page that does not compress.
pub(crate) const MAX_OBJECT_BYTES: usize = object_bytes(PAGE_BYTES);

/// The size of an object whose compressed page has `body_bytes`.
pub(crate) const fn object_bytes(body_bytes: usize) -> usize {
    (HEADER_BYTES + body_bytes + Cipher::TAG_BYTES).next_multiple_of(ALIGNMENT)
}

/// One version of a page, and all that is needed to open it. No two versions are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Object {
    pub(crate) page: u64,
    pub(crate) strip: StripId,
    /// How far into its strip the object starts.
    pub(crate) offset: usize,
    pub(crate) body_bytes: usize,
}

/// One strip of data. Its number is reused once the strip is dead, and its serial never is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StripId {
    pub(crate) number: usize,
    pub(crate) serial: u64,
}

impl Object {
    pub(crate) fn bytes(&self) -> usize {
        object_bytes(self.body_bytes)
    }

    /// Makes the object from the compressed page `body`, at the start of `out`, and returns it.
    pub(crate) fn seal<'a>(&self, cipher: &Cipher, body: &[u8], out: &'a mut [u8]) -> &'a [u8] {
        let out = &mut out[..self.bytes()];
        let (header, rest) = out.split_at_mut(HEADER_BYTES);
        let (sealed, padding) = rest.split_at_mut(self.body_bytes + Cipher::TAG_BYTES);
        header.copy_from_slice(&self.header());
        sealed[..self.body_bytes].copy_from_slice(body);
        padding.fill(0);
        cipher.seal(self.nonce(), header, sealed);
        out
    }

    /// Decrypts the object at the start of `bytes` in place, and returns the compressed page.
    /// Returns `None` unless the bytes are exactly this version of this page.
    pub(crate) fn open<'a>(&self, cipher: &Cipher, bytes: &'a mut [u8]) -> Option<&'a [u8]> {
        let (header, rest) = bytes.split_at_mut(HEADER_BYTES);
        let sealed = &mut rest[..self.body_bytes + Cipher::TAG_BYTES];
        (*header == self.header()).then_some(())?;
        cipher.open(self.nonce(), header, sealed)?;
        Some(&sealed[..self.body_bytes])
    }

    /// The page's number and the body's length, as the header at the start of `bytes` claims them.
    /// The claim is unchecked, since it comes from a donor.
    pub(crate) fn read_header(bytes: &[u8]) -> Option<(u64, usize)> {
        let header = u64::from_le_bytes(*bytes.first_chunk()?);
        Some((header & u64::from(u32::MAX), (header >> 32) as usize))
    }

    fn header(&self) -> [u8; HEADER_BYTES] {
        (self.page | (self.body_bytes as u64) << 32).to_le_bytes()
    }

    fn nonce(&self) -> [u8; 12] {
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&self.strip.serial.to_le_bytes());
        nonce[8..].copy_from_slice(&self.offset.to_le_bytes()[..4]);
        nonce
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::Algorithm;

    #[test]
    fn an_object_opens_only_unchanged_and_as_what_it_was_sealed_for() {
        let cipher = Cipher::new(Algorithm::fastest_here(), &[7; 32]);
        let strip = StripId { number: 3, serial: 9 };
        let object = Object { page: 5, strip, offset: 64, body_bytes: 16 };
        let sealed = object.seal(&cipher, b"sixteen bytes ..", &mut [0; 64]).to_vec();
        assert!(!sealed.windows(7).any(|it| it == b"sixteen"));
        assert_eq!(object.open(&cipher, &mut sealed.clone()), Some(&b"sixteen bytes .."[..]));

        let later = StripId { serial: 10, ..strip };
        for other in [
            Object { page: 6, ..object },
            Object { offset: 72, ..object },
            Object { strip: later, ..object },
        ] {
            assert_eq!(other.open(&cipher, &mut sealed.clone()), None);
        }
        for byte in 0..sealed.len() {
            let mut altered = sealed.clone();
            altered[byte] ^= 1;
            assert_eq!(object.open(&cipher, &mut altered), None);
        }
    }
}
