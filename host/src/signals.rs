//! Receives a daemon's stop signals, and tells systemd when the daemon is ready.

use std::io;

use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::harden;

/// The terminal signals that a daemon ignores. Closing the terminal must not lose pages, and after
/// Ctrl-Z the shell that could resume the daemon may itself be swapped out.
const IGNORED: [i32; 4] = [libc::SIGHUP, libc::SIGQUIT, libc::SIGTSTP, libc::SIGTTOU];

/// A listener for SIGTERM and SIGINT, the signals that ask a daemon to stop.
pub struct StopSignals([Signal; 2]);

impl StopSignals {
    /// Starts catching SIGTERM and SIGINT, and ignoring SIGHUP, SIGQUIT, SIGTSTP and SIGTTOU.
    pub fn catch() -> io::Result<Self> {
        for ignored in IGNORED {
            // SAFETY: `SIG_IGN` installs no handler, so no code runs in a signal context.
            unsafe { libc::signal(ignored, libc::SIG_IGN) };
        }
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    /// Waits for the next SIGTERM or SIGINT.
    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Tells systemd that this daemon is ready, if systemd started it. A new thread sends the message,
/// because the send can block: systemd may be swapped out, with its socket full.
pub fn notify_ready() {
    let warn = |error| log::warn!("cannot tell systemd that this is ready: {error}");
    let notify = move || sd_notify::notify(false, &[NotifyState::Ready]).unwrap_or_else(warn);
    if std::env::var_os("NOTIFY_SOCKET").is_some() {
        harden::spawn("notify", notify).map_or_else(warn, drop);
    }
}
