//! Receives a daemon's stop signals, and tells systemd when the daemon is ready.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::{io, ptr};

use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::harden;

/// The terminal signals that a daemon ignores. Closing the terminal must not lose pages, and after
/// Ctrl-Z the shell that could resume the daemon may itself be swapped out.
const IGNORED: [i32; 4] = [libc::SIGHUP, libc::SIGQUIT, libc::SIGTSTP, libc::SIGTTOU];

/// True from a stop signal until [`StopSignals::next`] has reported it.
static IS_UNREPORTED: AtomicBool = AtomicBool::new(false);
/// The id of the thread that is in [`with_stops_deferred`], or 0.
static DEFERRING_THREAD: AtomicI32 = AtomicI32::new(0);

/// A listener for SIGTERM and SIGINT, the signals that ask a daemon to stop.
pub struct StopSignals([Signal; 2]);

impl StopSignals {
    /// Starts catching SIGTERM and SIGINT, and ignoring SIGHUP, SIGQUIT, SIGTSTP and SIGTTOU.
    pub fn catch() -> io::Result<Self> {
        for ignored in IGNORED {
            // SAFETY: `SIG_IGN` installs no handler, so no code runs in a signal context.
            unsafe { libc::signal(ignored, libc::SIG_IGN) };
        }
        for stop in [libc::SIGTERM, libc::SIGINT] {
            // SAFETY: the handler uses only atomics and system calls, and cannot panic.
            unsafe { signal_hook_registry::register(stop, note_stop) }?;
        }
        let signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        set_stops_blocked(false);
        Ok(Self(signals))
    }

    /// Waits for the next SIGTERM or SIGINT.
    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        IS_UNREPORTED.store(false, SeqCst);
    }
}

/// Runs `exec`. A stop signal that is unreported, or that any thread takes meanwhile, is left
/// pending on this thread, and so reaches the program that replaces this one.
pub(crate) fn with_stops_deferred<T>(exec: impl FnOnce() -> T) -> T {
    set_stops_blocked(true);
    DEFERRING_THREAD.store(rustix::thread::gettid().as_raw_pid(), SeqCst);
    if IS_UNREPORTED.load(SeqCst) {
        note_stop();
    }
    let outcome = exec();
    DEFERRING_THREAD.store(0, SeqCst);
    set_stops_blocked(false);
    outcome
}

fn note_stop() {
    IS_UNREPORTED.store(true, SeqCst);
    if let thread @ 1.. = DEFERRING_THREAD.load(SeqCst) {
        // SAFETY: these calls touch no memory.
        unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGTERM) };
    }
}

/// Blocks or unblocks SIGTERM and SIGINT for this thread, and for any program that replaces it.
fn set_stops_blocked(is_blocked: bool) {
    let how = if is_blocked { libc::SIG_BLOCK } else { libc::SIG_UNBLOCK };
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set, which outlives the other calls.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGTERM);
        libc::sigaddset(set.as_mut_ptr(), libc::SIGINT);
        libc::pthread_sigmask(how, set.as_ptr(), ptr::null_mut());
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
