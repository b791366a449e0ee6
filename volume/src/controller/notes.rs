//! What the controller keeps in the state file, so that the next worker can take its place.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use swapmeet_protocol::limits::VOLUME_BYTES;
use swapmeet_protocol::{Host, Identity, Record};

use super::MirrorController;
use super::ending::DetachPhase;
use super::seat::DonorEntry;
use crate::error::VolumeError;
use crate::geometry::Geometry;
use crate::map::StateFile;

/// Encoded by `postcard`, under the state file's version.
#[derive(Serialize, Deserialize)]
pub struct RestartState {
    /// The latest record, with this host and without its donors and slabs.
    pub record: Record,
    /// How many queues the front end has.
    pub(crate) queues: u16,
    pub(super) seats: Vec<Option<SeatNote>>,
    /// How far the volume has come in ending.
    pub(crate) ending: DetachPhase,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SeatNote {
    pub(super) identity: Identity,
    pub(super) is_listed: bool,
    pub(super) is_in_overlap: bool,
}

/// The record that a worker has left in `state_file` in this boot, of any kind of volume.
pub fn left_behind(state_file: &Path) -> Result<Option<Record>, VolumeError> {
    Ok(RestartState::of_boot(state_file, &swapmeet_host::identity())?
        .map(|(_, notes)| notes.record))
}

impl RestartState {
    /// `None` if they are damaged.
    pub fn read(file: &StateFile) -> Option<Self> {
        postcard::from_bytes(&file.read_notes()).ok()
    }

    /// On a disk, a state file outlasts the boot, but not all that was written to it does.
    pub(crate) fn of_boot(
        path: &Path,
        host: &Host,
    ) -> Result<Option<(StateFile, Self)>, VolumeError> {
        let unreadable = |error| VolumeError::BadStateFile(path.into(), error);
        let Some(file) = StateFile::open(path).map_err(unreadable)? else { return Ok(None) };
        let notes =
            Self::read(&file).ok_or_else(|| unreadable(io::Error::other("it is damaged")))?;
        let boot_id = notes.record.host.as_ref().map(|host| host.boot_id);
        Ok((boot_id == Some(host.boot_id)).then_some((file, notes)))
    }

    /// Makes the state file of a cache, whose next worker needs only to know which device is its own.
    pub(crate) fn leave(path: &Path, record: Record) -> io::Result<()> {
        let least = Geometry::new(*VOLUME_BYTES.start(), None, 1).map_err(io::Error::other)?;
        Self { record, queues: 1, seats: Vec::new(), ending: DetachPhase::NotBegun }
            .write(&StateFile::create(Some(path), least, 0)?);
        Ok(())
    }

    /// Notes in a cache's state file, if there is one, that the cache is ending. Its parent then
    /// does not take the file's removal for an accident.
    pub(crate) fn end_cache(path: &Path) {
        if let Ok(Some((file, notes))) = Self::of_boot(path, &swapmeet_host::identity()) {
            Self { ending: DetachPhase::Begun, ..notes }.write(&file);
        }
    }

    fn write(&self, file: &StateFile) {
        file.write_notes(&postcard::to_stdvec(self).expect("notes are plain data"));
    }
}

impl MirrorController {
    /// Writes down all that the next controller needs.
    pub fn save_restart_state(&self) {
        let note = |seat: &DonorEntry| SeatNote {
            identity: seat.identity.clone(),
            is_listed: seat.is_listed(),
            is_in_overlap: seat.is_in_overlap,
        };
        let notes = RestartState {
            record: outline(&self.record, self.host.clone()),
            queues: self.queues,
            seats: self.seats.iter().map(|seat| seat.as_ref().map(note)).collect(),
            ending: self.ending,
        };
        notes.write(&self.map.file);
        self.map.file.set_has_lost_pages(self.has_lost_pages());
    }
}

pub(super) fn outline(record: &Record, host: Option<Host>) -> Record {
    let (acting_set, donors, slabs) = Default::default();
    let (name, zone, layout) = (record.name.clone(), record.zone.clone(), record.layout.clone());
    let vacant = Record::vacant_list([], record.has_lost_pages());
    Record { name, host, zone, layout, acting_set, donors, slabs, vacant, ..*record }
}
