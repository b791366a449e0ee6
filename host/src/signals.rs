//! What passes between a daemon and whoever has started it: signals, and word that it is ready.

use std::io;

use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::harden;

/// What a terminal sends. Closing it must lose no page, and after Ctrl-Z the shell that could
/// resume the daemon may itself be swapped out.
const IGNORED: [i32; 4] = [libc::SIGHUP, libc::SIGQUIT, libc::SIGTSTP, libc::SIGTTOU];

/// SIGTERM and SIGINT.
pub struct StopSignals([Signal; 2]);

impl StopSignals {
    /// Starts catching them, and ignoring a terminal's other signals.
    pub fn catch() -> io::Result<Self> {
        for ignored in IGNORED {
            // SAFETY: no handler is installed.
            unsafe { libc::signal(ignored, libc::SIG_IGN) };
        }
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    /// Waits for the next one.
    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Tells systemd, if that has started this process, that it serves. It does not wait, since
/// systemd may be swapped out, with its socket full.
pub fn notify_ready() {
    let complain = |error| log::warn!("cannot tell systemd that this is ready: {error}");
    let notify = move || sd_notify::notify(false, &[NotifyState::Ready]).unwrap_or_else(complain);
    if std::env::var_os("NOTIFY_SOCKET").is_some() {
        harden::spawn("notify", notify).map_or_else(complain, drop);
    }
}
