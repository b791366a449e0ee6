//! Tells the simulator where each page is, so that it can judge whether faults excuse a lost page.

use swapmeet_protocol::limits::MAX_GROUP_SLABS;
use swapmeet_volume::Location;

use crate::controller::PackedController;
use crate::log::Found;
use crate::state::{Entry, Place};

/// Where a page is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whereabouts {
    /// In the index or the stage, so that reading it needs no donor.
    Local,
    /// On donors, in the strip with this serial and at this offset.
    Stored(u64, usize),
    /// Nowhere. Reading it fails.
    Lost,
}

/// An object on donors, and the bytes of the other strips from which it can be rebuilt.
#[derive(Clone, Copy, Debug)]
pub struct StoredObject {
    /// How many of the other columns a rebuild needs.
    pub data: usize,
    /// The column that holds the object itself.
    pub column: usize,
    /// How far into its strip the object starts.
    pub offset: usize,
    /// The object's size.
    pub bytes: usize,
    /// The start of each strip that the stripe has, by column.
    pub strips: [Option<Location>; MAX_GROUP_SLABS],
}

impl PackedController {
    /// Where each page is, in order. This takes no lock, so no queue may run meanwhile.
    pub fn whereabouts(&self) -> impl Iterator<Item = Whereabouts> {
        let state = &self.store().state;
        (0..state.spec.pages).map(|page| match state.entry(page) {
            Entry::Unwritten | Entry::Filled(_) => Whereabouts::Local,
            Entry::Lost => Whereabouts::Lost,
            Entry::Object { strip, offset, .. } => match state.place(strip) {
                Place::Staged(_) => Whereabouts::Local,
                Place::Stored { .. } => Whereabouts::Stored(state.strip(strip).serial, offset),
                Place::Lost | Place::Free => Whereabouts::Lost,
            },
        })
    }

    /// How many slabs this worker has copied to other donors.
    pub fn moved_slabs(&self) -> u64 {
        self.store().with_log(|log| log.totals.moved_slabs)
    }

    /// The object of `page`, if it is on donors.
    pub fn stored_object(&self, page: u64) -> Option<StoredObject> {
        let mut staged = [0; crate::object::MAX_OBJECT_BYTES];
        let found = self.store().with_log(|log| log.find(page, &mut staged));
        let Found::Stored(object, stripe, column) = found else { return None };
        let strips = std::array::from_fn(|column| {
            let (donor, region) = (stripe.donor(column), stripe.address(column, 0));
            stripe.present.has(column).then_some(Location { donor, region })
        });
        let (offset, bytes) = (object.offset, object.bytes());
        Some(StoredObject { data: stripe.data, column, offset, bytes, strips })
    }
}
