//! The options with which any volume is served.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use swapmeet_host::{harden, memory};
use swapmeet_protocol::{Name, Record};
use swapmeet_transport::Transport;

use crate::error::VolumeError;
use crate::state::StateFile;

/// A volume's donor table has room for twice its first donors, and this many more.
const SPARE_DONORS: usize = 48;

/// How to serve a volume.
#[derive(Clone, Debug)]
pub struct ServeOptions {
    /// How many queues the front end has. Each is served by its own thread.
    pub queues: u16,
    /// The transport by which the queues reach the donors.
    pub transport: Transport,
    /// The traffic class of RDMA packets. `None` leaves the RDMA device's default.
    pub traffic_class: Option<u8>,
    /// This host's zone.
    pub zone: Name,
    /// How long I/O may wait for donors before it fails. `None` means for ever.
    pub io_timeout: Option<Duration>,
    /// The time within which the scrub should read and check every copy once.
    pub scrub_period: Duration,
    /// The path of the state file, from which a later worker can take over. With `None`, the state
    /// is kept only in this process.
    pub state_file: Option<PathBuf>,
    /// The size of the donor table, unless the layout is to choose it. The simulator sets a small
    /// one, so that indices get reused.
    pub max_donors: Option<usize>,
}

impl ServeOptions {
    /// The default of `--scrub-period`.
    pub const DEFAULT_SCRUB_PERIOD: Duration = Duration::from_secs(24 * 60 * 60);

    /// The options for a volume that has no front end, because it is opened only to be moved by
    /// `drain` or ended by `detach --force`.
    pub fn unattended() -> Self {
        Self {
            queues: 0,
            transport: Transport::Auto,
            traffic_class: None,
            zone: swapmeet_host::name(),
            io_timeout: None,
            scrub_period: Self::DEFAULT_SCRUB_PERIOD,
            state_file: None,
            max_donors: None,
        }
    }

    /// Makes the state file for the volume of `record` with `create`, which gets the path and the
    /// size of the donor table. First checks that this host has the RAM for the volume's state and
    /// for its buffers.
    pub fn create_state_file(
        &self,
        record: &Record,
        [state_bytes, buffer_bytes]: [u64; 2],
        create: impl FnOnce(Option<&Path>, usize) -> io::Result<StateFile>,
    ) -> Result<StateFile, VolumeError> {
        harden::check_growth(state_bytes)?;
        let needed_bytes = state_bytes + buffer_bytes;
        if memory::available_bytes().is_ok_and(|available| available < needed_bytes) {
            return Err(VolumeError::NoLocalMemory(needed_bytes));
        }
        let path = self.state_file.as_deref();
        let max_donors = self.max_donors.unwrap_or(2 * record.donors.len() + SPARE_DONORS);
        create(path, max_donors).map_err(|error| {
            self.remove_state();
            VolumeError::NoStateFile(path.unwrap_or(Path::new("")).into(), error)
        })
    }

    /// Removes the state file, if there is one.
    pub fn remove_state(&self) {
        let _ = self.state_file.as_ref().map(fs::remove_file);
    }
}
