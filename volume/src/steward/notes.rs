//! What the steward keeps in the state file, so that the next worker can take its place.

use serde::{Deserialize, Serialize};
use swapmeet_protocol::{Identity, Name, Record};

use super::seat::Seat;
use super::{Ending, Steward};
use crate::map::StateFile;

/// Encoded by `postcard`, under the state file's version.
#[derive(Serialize, Deserialize)]
pub struct Notes {
    /// The latest record, with this host and without its donors and slabs.
    pub record: Record,
    /// The borrower's zone.
    pub zone: Name,
    /// How many queues the front end has.
    pub queues: u16,
    pub(super) seats: Vec<Option<SeatNote>>,
    /// How far the volume has come in ending.
    pub ending: Ending,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SeatNote {
    pub(super) identity: Identity,
    pub(super) is_listed: bool,
    pub(super) is_core: bool,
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
        let note = |seat: &Seat| SeatNote {
            identity: seat.identity.clone(),
            is_listed: seat.is_listed(),
            is_core: seat.is_core,
        };
        let notes = Notes {
            record: outline(&self.record, self.host.clone()),
            zone: self.zone.clone(),
            queues: self.queues,
            seats: self.seats.iter().map(|seat| seat.as_ref().map(note)).collect(),
            ending: self.ending,
        };
        self.map.file.write_notes(&postcard::to_stdvec(&notes).expect("notes are plain data"));
    }
}

pub(super) fn outline(record: &Record, host: Option<swapmeet_protocol::Host>) -> Record {
    let (witnesses, donors, slabs) = Default::default();
    Record { name: record.name.clone(), host, witnesses, donors, slabs, ..*record }
}
