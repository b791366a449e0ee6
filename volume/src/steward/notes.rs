//! What the steward keeps in the state file, so that the next worker can take its place.

use serde::{Deserialize, Serialize};
use swapmeet_protocol::{Identity, Name, Record};

use crate::map::StateFile;

/// Encoded by `postcard`, under the state file's version.
#[derive(Serialize, Deserialize)]
pub struct Notes {
    /// The latest record, without its donors and slabs.
    pub record: Record,
    /// The borrower's zone.
    pub zone: Name,
    /// How many queues the front end has.
    pub queues: u16,
    /// Each seat's donor, and whether it is still one of the volume's.
    pub seats: Vec<Option<(Identity, bool)>>,
    /// How far the volume has come in ending.
    pub ending: Ending,
}

/// How far a volume has come in ending. Once it has begun, it is never served again.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// It is being served.
    NotBegun,
    /// Its front end is gone.
    Begun,
    /// The donors in these seats have its checksums, and may have been told that it is detached.
    Witnessed(Vec<u16>),
}

impl Notes {
    /// `None` if they are damaged.
    pub fn read(file: &StateFile) -> Option<Self> {
        postcard::from_bytes(&file.read_notes()).ok()
    }

    pub(super) fn write(&self, file: &StateFile) {
        file.write_notes(&postcard::to_stdvec(self).expect("notes are plain data"));
    }
}
