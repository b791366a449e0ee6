//! Makes a new volume's state file, if this host has the memory for the volume.

use std::io;
use std::path::Path;

use swapmeet_host::{harden, memory};
use swapmeet_protocol::Record;

use super::file::StateFile;
use crate::error::VolumeError;
use crate::options::{SPARE_DONORS, ServeOptions};

/// Makes the state file for the volume of `record` with `create`, which gets the path and the
/// size of the donor table. First checks that this host has the RAM for the volume's state and
/// for its buffers.
pub fn create_state_file(
    options: &ServeOptions,
    record: &Record,
    [state_bytes, buffer_bytes]: [u64; 2],
    create: impl FnOnce(Option<&Path>, usize) -> io::Result<StateFile>,
) -> Result<StateFile, VolumeError> {
    harden::check_growth(state_bytes)?;
    let needed_bytes = state_bytes + buffer_bytes;
    if memory::available_bytes().is_ok_and(|available| available < needed_bytes) {
        return Err(VolumeError::NoLocalMemory(needed_bytes));
    }
    let path = options.state_file.as_deref();
    let max_donors = options.max_donors.unwrap_or(2 * record.donors.len() + SPARE_DONORS);
    create(path, max_donors).map_err(|error| {
        options.remove_state();
        VolumeError::NoStateFile(path.unwrap_or(Path::new("")).into(), error)
    })
}
