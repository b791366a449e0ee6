//! The options with which any volume is served.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use swapmeet_protocol::Name;
use swapmeet_queue::BUFFER_BYTES;
use swapmeet_transport::Transport;

/// A volume's donor table has room for twice its first donors, and this many more.
pub(crate) const SPARE_DONORS: usize = 48;

/// How to serve a volume.
#[derive(Clone, Debug)]
pub struct ServeOptions {
    /// How many queues the front end has. Each is served by its own thread.
    pub queues: u16,
    /// The size of the buffer that each of those queues has for each command.
    pub buffer_bytes: usize,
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
    /// True to leave the copies of pages without a checksum as they are, and not resync them. A
    /// tender does so, because a borrower that resumes may know which copy is right.
    pub keeps_write_intents: bool,
}

impl ServeOptions {
    /// The default of `--scrub-period`.
    pub const DEFAULT_SCRUB_PERIOD: Duration = Duration::from_secs(24 * 60 * 60);

    /// The options for a volume that has no front end, because it is opened only for the length of
    /// one command, such as `drain`.
    pub fn unattended() -> Self {
        Self {
            queues: 0,
            buffer_bytes: BUFFER_BYTES,
            transport: Transport::Auto,
            traffic_class: None,
            zone: swapmeet_host::name(),
            io_timeout: None,
            scrub_period: Self::DEFAULT_SCRUB_PERIOD,
            state_file: None,
            max_donors: None,
            keeps_write_intents: false,
        }
    }

    /// Removes the state file, if there is one.
    pub fn remove_state(&self) {
        let _ = self.state_file.as_ref().map(fs::remove_file);
    }
}
