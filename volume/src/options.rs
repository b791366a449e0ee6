//! The options with which any volume is served.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use swapmeet_protocol::Name;
use swapmeet_transport::Transport;

/// How to serve a volume.
#[derive(Clone, Debug)]
pub struct ServeOptions {
    /// How many threads will.
    pub queues: u16,
    /// How they reach the donors.
    pub transport: Transport,
    /// That of RDMA packets, unless it is the device's own.
    pub traffic_class: Option<u8>,
    /// This host's zone.
    pub zone: Name,
    /// How long I/O may wait for donors, if not for ever.
    pub io_timeout: Option<Duration>,
    /// How long it may take to read and check every copy once.
    pub scrub_period: Duration,
    /// Where to keep what a later worker needs in order to take over.
    pub state_file: Option<PathBuf>,
}

impl ServeOptions {
    /// The default of `--scrub-period`.
    pub const DEFAULT_SCRUB_PERIOD: Duration = Duration::from_secs(24 * 60 * 60);

    /// The options for a volume that has no front end, and is held only to be moved or ended.
    pub fn unattended() -> Self {
        Self {
            queues: 0,
            transport: Transport::Auto,
            traffic_class: None,
            zone: swapmeet_host::name(),
            io_timeout: None,
            scrub_period: Self::DEFAULT_SCRUB_PERIOD,
            state_file: None,
        }
    }

    /// Removes the state file, if there is one.
    pub fn remove_state(&self) {
        let _ = self.state_file.as_ref().map(fs::remove_file);
    }
}
