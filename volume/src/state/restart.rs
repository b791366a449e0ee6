//! What a controller saves in the state file, so that the next worker's can take its place.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use swapmeet_protocol::{Host, Identity, Name, Record};

use super::file::StateFile;
use crate::detach::DetachPhase;
use crate::donors::SavedDonor;
use crate::error::VolumeError;
use crate::records::RecordLog;

/// The part of the state file that every layout has. It is encoded by `postcard` under the state
/// file's version, so the order of the fields is fixed.
#[derive(Serialize, Deserialize)]
pub struct RestartState {
    /// The volume's newest [`Record`], with this host, and without its donors and slabs.
    pub record: Record,
    /// How many queues the front end has.
    pub queues: u16,
    /// The donor table, by `DonorIndex`.
    pub donors: Vec<Option<SavedDonor>>,
    /// How far the volume has come in being detached.
    pub phase: DetachPhase,
}

/// The record that a worker has left in `state_file` in this boot, of any kind of volume.
pub fn left_behind(state_file: &Path) -> Result<Option<Record>, VolumeError> {
    Ok(RestartState::of_boot(state_file, &swapmeet_host::identity())?
        .map(|(_, state)| state.record))
}

impl RestartState {
    /// The state of a writer in `zone` that has just got a volume whose donors have `record`.
    pub fn first(record: &Record, zone: Name, queues: u16) -> Self {
        let donor = |(place, identity): (u16, &Identity)| {
            let is_in_overlap = record.acting_set.contains(&place);
            Some(SavedDonor { identity: identity.clone(), is_listed: true, is_in_overlap })
        };
        let donors = (0..).zip(&record.donors).map(donor).collect();
        let record = Record { zone, ..RecordLog::outline_of(record, record.host.clone()) };
        Self { record, queues, donors, phase: DetachPhase::NotBegun }
    }

    /// The state that `file` holds. `None` if it is damaged.
    pub fn read(file: &StateFile) -> Option<Self> {
        postcard::from_bytes(&file.read_restart_state()).ok()
    }

    /// Replaces the state that `file` holds.
    pub fn write(&self, file: &StateFile) {
        file.write_restart_state(&postcard::to_stdvec(self).expect("the state is plain data"));
    }

    /// The state file at `path` and its state, if this boot of `host` wrote it. A file on a disk
    /// outlasts a boot, but not all that was written to it does, so an older one is ignored.
    pub fn of_boot(path: &Path, host: &Host) -> Result<Option<(StateFile, Self)>, VolumeError> {
        let unreadable = |error| VolumeError::BadStateFile(path.into(), error);
        let Some(file) = StateFile::open(path).map_err(unreadable)? else { return Ok(None) };
        let state =
            Self::read(&file).ok_or_else(|| unreadable(io::Error::other("it is damaged")))?;
        let boot_id = state.record.host.as_ref().map(|host| host.boot_id);
        Ok((boot_id == Some(host.boot_id)).then_some((file, state)))
    }

    /// Makes a state file that holds only `record`. That suits a layout whose next worker starts
    /// empty, and needs only to know which device is its own.
    pub fn save_record_only(path: &Path, record: Record) -> io::Result<()> {
        Self { record, queues: 1, donors: Vec::new(), phase: DetachPhase::NotBegun }
            .write(&StateFile::create_without_map(path)?);
        Ok(())
    }

    /// Records in the state file at `path`, if there is one, that its volume is ending. The
    /// worker's parent then does not take the file's removal for an accident.
    pub fn mark_ending(path: &Path) {
        if let Ok(Some((file, state))) = Self::of_boot(path, &swapmeet_host::identity()) {
            Self { phase: DetachPhase::Begun, ..state }.write(&file);
        }
    }

    /// True if the volume has begun to end.
    pub fn is_ending(&self) -> bool {
        self.phase != DetachPhase::NotBegun
    }
}
