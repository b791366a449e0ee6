//! A worker process, as its parent sees it.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use swapmeet_host::logging;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use crate::link::Link;

/// The environment variable that tells a process that it is a worker.
pub(super) const WORKER: &str = "SWAPMEET_WORKER";
/// The environment variable that tells a process that it has replaced a parent.
pub(super) const RELOADED: &str = "SWAPMEET_RELOADED";
/// How often a parent asks whether its worker has ended, even without a SIGCHLD. A parent that was
/// stopped meanwhile can miss that signal, and swap would then wait for a new worker for ever.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A worker that has not been waited for. It is known only by its id, because a parent that has
/// reloaded did not start it. Dropping this leaves the worker running.
pub(super) struct Child {
    pub(super) pid: Pid,
    pub(super) link: Link,
    /// True once the worker has said that it serves the volume.
    pub(super) is_ready: bool,
}

/// The command that runs `program` with the daemon's own `arguments`, and the link that it gets as
/// its standard input.
pub(super) fn command(program: &Path, arguments: &[OsString]) -> io::Result<(Command, Link)> {
    let ((link, theirs), mut command) = (Link::pair()?, Command::new(program));
    command.arg0(arguments.first().cloned().unwrap_or_default()).args(arguments.iter().skip(1));
    command.stdin(theirs);
    Ok((command, link))
}

/// Runs a [`command`] as a worker. This waits until the program has been read.
pub(super) fn spawn(mut command: Command) -> io::Result<Pid> {
    command.env(WORKER, "1").env_remove(RELOADED).stdout(Stdio::null());
    logging::share_with(&mut command)?;
    Ok(Pid::from_child(&command.spawn()?))
}

/// Waits for the child process `pid` to end. This is safe to cancel, and must not be called again
/// once it has returned.
pub(super) async fn wait(pid: Pid) -> io::Result<ExitStatus> {
    let mut ends = signal(SignalKind::child())?;
    loop {
        if let Some((_, status)) = waitpid(Some(pid), WaitOptions::NOHANG)? {
            return Ok(ExitStatus::from_raw(status.as_raw()));
        }
        let _ = timeout(RECHECK_INTERVAL, ends.recv()).await;
    }
}

impl Child {
    /// Asks the worker to stop, with SIGTERM and then SIGCONT, since a worker that has had SIGSTOP
    /// acts on SIGTERM only once it is continued.
    pub(super) fn stop(&self) {
        let _ = kill_process(self.pid, Signal::TERM).and(kill_process(self.pid, Signal::CONT));
    }

    pub(super) fn kill(&self) {
        let _ = kill_process(self.pid, Signal::KILL);
    }
}
