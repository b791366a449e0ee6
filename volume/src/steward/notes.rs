//! What the steward keeps in the state file, so that the next worker can take its place.

use serde::{Deserialize, Serialize};
use swapmeet_protocol::{Identity, Name, Record};

use super::Steward;
use super::seat::Seat;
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
}

impl Steward {
    /// Writes down all that the next steward needs.
    pub fn take_notes(&self) {
        let note = |seat: &Seat| (seat.identity.clone(), seat.is_listed());
        let Record { name, custody, .. } = &self.record;
        let (name, custody) = (name.clone(), custody.clone());
        let notes = Notes {
            record: Record { name, custody, donors: Vec::new(), slabs: Vec::new(), ..self.record },
            zone: self.zone.clone(),
            queues: self.queues,
            seats: self.seats.iter().map(|seat| seat.as_ref().map(note)).collect(),
            ending: self.ending.clone(),
        };
        self.map.file.write_notes(&postcard::to_stdvec(&notes).expect("notes are plain data"));
    }
}
