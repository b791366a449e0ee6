//! The signals that ask a daemon to stop.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// SIGTERM, SIGINT and SIGHUP. While this exists, none of them ends the process by itself: closing
/// a terminal must not lose anybody's pages.
pub struct StopSignals([Signal; 3]);

impl StopSignals {
    /// Starts catching them.
    pub fn catch() -> io::Result<Self> {
        let hangup = signal(SignalKind::hangup())?;
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, hangup]))
    }

    /// Waits for the next SIGTERM or SIGINT.
    pub async fn next(&mut self) {
        let [terminate, interrupt, _hangup] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
