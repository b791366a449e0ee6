//! Watches a packed volume's transfers as an eavesdropper would, and checks P4: that no page can be
//! read on the network, and that no nonce is used twice.
//!
//! Every page that needs an object starts with [`MARKER`]. So two objects that were sealed with one
//! nonce start with the same ciphertext, unless compression has changed how they start.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use swapmeet_lab::PAGE;
use swapmeet_protocol::RemoteAddr;
use swapmeet_transport::Direction;

/// Bytes that do not compress, and that only plaintext holds.
pub(super) const MARKER: &[u8; 24] = b"Plaintext: 0123456789ABC";
/// The size of a miniature volume's strips.
pub(super) const STRIP_BYTES: usize = 4 * PAGE;
const HEADER_BYTES: usize = 8;
const TAG_BYTES: usize = 16;

/// A handle to the [`Seen`] transfers, for the connections to one donor.
#[derive(Clone, Default)]
pub(super) struct Tap {
    seen: Arc<Mutex<Seen>>,
    donor: usize,
}

/// Where a strip starts: its donor's number, its slab's key, and its address.
pub(super) type StripAddress = (usize, u32, u64);

#[derive(Default)]
pub(super) struct Seen {
    /// How many READs were of less than a strip.
    pub(super) object_reads: u64,
    /// The READs of whole strips, which only the background queue makes, since this was last
    /// cleared.
    pub(super) strip_reads: Vec<StripAddress>,
    /// What was written to each place before the latest write there, and by that write. `None` if
    /// the scenario has no use for it.
    pub(super) images: Option<BTreeMap<StripAddress, [Vec<u8>; 2]>>,
    /// The strips that the scenario has damaged. A slab's move writes them as they are, and their
    /// altered tags must not be taken for a nonce's second use.
    pub(super) damaged: BTreeSet<Vec<u8>>,
    /// The tag of each object, by the start of its ciphertext.
    tags: BTreeMap<u128, u128>,
}

impl Tap {
    pub(super) fn to_donor(&self, donor: usize) -> Self {
        Self { seen: self.seen.clone(), donor }
    }

    pub(super) fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock()
    }

    /// Takes note of a transfer as it is sent.
    pub(super) fn see(&self, direction: Direction, remote: RemoteAddr, bytes: &[u8]) {
        let (mut seen, place) = (self.seen(), (self.donor, remote.key, remote.address));
        match direction {
            Direction::Read if bytes.len() < STRIP_BYTES => seen.object_reads += 1,
            Direction::Read => seen.strip_reads.push(place),
            Direction::Write => {
                if !seen.damaged.contains(bytes) {
                    seen.check_strip(bytes);
                }
                if let Some(images) = &mut seen.images {
                    let images = images.entry(place).or_default();
                    images.swap(0, 1);
                    bytes.clone_into(&mut images[1]);
                }
            }
        }
    }
}

impl Seen {
    fn check_strip(&mut self, mut strip: &[u8]) {
        let words = strip.as_chunks::<8>().0;
        assert!(!words.contains(&MARKER.as_chunks().0[0]), "P4: a page is on the network");
        while let Some((body, tag)) = next_object(&mut strip) {
            // Compression moves the marker by a few bytes, off the words' boundaries.
            let is_plain = body.windows(8).take(32).any(|it| *it == MARKER[..8]);
            assert!(!is_plain, "P4: a compressed page is on the network");
            if let Some(&start) = body.first_chunk() {
                let earlier = self.tags.insert(u128::from_le_bytes(start), tag);
                assert!(earlier.is_none_or(|it| it == tag), "P4: a nonce has been used twice");
            }
        }
    }
}

/// Takes the next object off `strip`, and returns its body and its tag. The format is that of
/// `object.rs` in the packed layout.
fn next_object<'a>(strip: &mut &'a [u8]) -> Option<(&'a [u8], u128)> {
    let header = u64::from_le_bytes(*strip.first_chunk()?);
    let body_bytes = Some((header >> 32) as usize).filter(|it| (1..=PAGE).contains(it))?;
    let (object, rest) =
        strip.split_at_checked((HEADER_BYTES + body_bytes + TAG_BYTES).next_multiple_of(8))?;
    let (body, tag) = object[HEADER_BYTES..].split_at(body_bytes);
    *strip = rest;
    Some((body, u128::from_le_bytes(*tag.first_chunk()?)))
}
