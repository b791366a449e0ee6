//! The parent process: keeps the state file in RAM, and starts a new worker when one dies (G6).
//!
//! A worker is this program run again with the same arguments. When a worker has died, the kernel
//! may be unable to swap anything in. So the parent hands each worker the key and the donors'
//! addresses on its standard input, and the worker looks up nothing.
//!
//! ```text
//! Starting ──the worker prints its device──▶ Ready
//!   ▲   │ the worker ends                      │ the worker ends
//!   │   ▼                                      │
//! Between workers ◀────────────────────────────┘
//!       │
//!       ▼
//!     Exit
//! ```
//!
//! Between workers, the parent starts another if the volume has not ended, and either a signal
//! killed the last worker, or that was a replacement which failed before it was ready. Otherwise
//! the parent exits, with the worker's status if it gave one. Invariants:
//!
//! - At most one worker runs at a time.
//! - From the time that a worker is first ready until the volume ends, the parent holds the state
//!   file open and mapped. It restores a removed state file only while no worker runs.
//! - A stop signal is passed on to the worker. Once the volume has been served, a worker that is
//!   taking over gets the signal only when it is ready.

use std::ffi::OsString;
use std::io::{self, Read};
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, anyhow};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use swapmeet_host::{StopSignals, logging};
use swapmeet_protocol::Name;
use swapmeet_volume::{Access, Seed};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::sleep;

use crate::held_state::HeldState;
use crate::run_dir::RunDir;

/// The environment variable that tells a process that it is a worker.
const WORKER: &str = "SWAPMEET_WORKER";
/// The pause before another attempt, when a replacement worker fails before it is ready.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// What a parent sends its worker, as JSON on standard input. The field names are part of that
/// format.
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerConfig {
    join: Vec<Seed>,
    key: String,
    local: Option<IpAddr>,
    /// True if this worker replaces an earlier worker of the same parent.
    pub(crate) is_replacement: bool,
    /// A path in `/proc` to the parent's descriptor of the state file. Set only if the file has
    /// been removed from the run directory and cannot be put back.
    #[serde(default)]
    pub(crate) removed_state: Option<PathBuf>,
}

/// The error by which the parent exits with a failed worker's status. The worker has already
/// printed what went wrong, so the parent prints nothing more.
#[derive(Debug)]
pub struct Exit(pub u8);

struct Parent<'a> {
    run_dir: &'a RunDir,
    name: &'a Name,
    arguments: &'a [OsString],
    state: Option<HeldState>,
    signals: StopSignals,
    /// The device path or NBD URI that the parent last printed. `None` until a worker has been
    /// ready.
    location: Option<String>,
    /// True if a stop signal came while no worker was ready. The signal is passed to the next
    /// worker that becomes ready.
    is_stop_pending: bool,
    /// True if the current worker got the state file from this process, not from the run directory.
    has_passed_removed_state: bool,
}

impl WorkerConfig {
    /// Reads the configuration from standard input. Returns `None` if this process is not a worker.
    pub(crate) fn receive() -> anyhow::Result<Option<Self>> {
        let config = is_worker().then(|| serde_json::from_reader(io::stdin().take(1 << 20)));
        config.transpose().with_context(|| format!("unset {WORKER}, because this is no worker"))
    }

    pub(crate) fn access(&self) -> anyhow::Result<Access> {
        Ok(Access::new(self.join.clone(), self.key.parse()?, self.local))
    }
}

/// True if a parent has started this process as its worker.
pub fn is_worker() -> bool {
    env::var_os(WORKER).is_some()
}

/// Redirects standard error, so that nothing that this parent or worker prints can block on the
/// log.
pub(crate) fn capture_stderr() -> io::Result<()> {
    let relay = || {
        let mut command = std::process::Command::new("/proc/self/exe");
        // The relay, which writes the log if the parent dies, gets a process group of its own,
        // because Ctrl-C is meant for the worker alone.
        command.arg0("swapmeet").arg("relay-log").process_group(0).stdout(Stdio::null());
        command
    };
    if is_worker() { logging::capture_in_worker(relay) } else { logging::capture() }
}

/// Runs one worker after another, until the volume has ended or a worker has failed for good.
pub(crate) async fn supervise(
    Access { join, key, local, .. }: Access,
    run_dir: &RunDir,
    name: &Name,
    arguments: &[OsString],
) -> anyhow::Result<()> {
    let mut config = WorkerConfig {
        join,
        key: key.to_text(),
        local,
        is_replacement: false,
        removed_state: None,
    };
    // This loads the RDMA libraries, so that they are in RAM for every worker.
    let _ = swapmeet_transport::rdma::check_devices();
    let signals = StopSignals::catch()?;
    let mut parent = Parent {
        run_dir,
        name,
        arguments,
        state: None,
        signals,
        location: None,
        is_stop_pending: false,
        has_passed_removed_state: false,
    };
    loop {
        let outcome = parent.run_worker(&serde_json::to_vec(&config)?).await;
        let had_state = parent.state.is_some();
        parent.review_state();
        // Keep retrying a replacement that fails to take over: the cause may pass, and a device is
        // waiting for a worker.
        let is_needed = config.is_replacement && parent.state.is_some();
        match outcome.map(|(status, was_ready)| (status.code(), was_ready)) {
            Ok((Some(0), _)) => return Ok(()),
            Ok((_, false)) if is_needed => sleep(RETRY_INTERVAL).await,
            Err(error) if is_needed => {
                log::warn!("cannot start a worker yet: {error}");
                sleep(RETRY_INTERVAL).await;
            }
            Ok((Some(code), _)) => return Err(Exit(code.try_into().unwrap_or(1)).into()),
            Ok((None, _)) if parent.state.is_some() => {
                log::warn!("the worker has died. Starting another")
            }
            // The worker was killed, but only after it had ended the volume.
            Ok((None, _)) if had_state => return Ok(()),
            Ok((None, _)) if parent.location.is_some() => {
                return Err(anyhow!("the worker has died, and its state file is gone"));
            }
            Ok((None, _)) => return Err(anyhow!("the worker was killed before it had a volume")),
            Err(error) => return Err(anyhow!("cannot start a worker: {error}")),
        }
        config.is_replacement = true;
        // `detach --force` may have ended the volume during the pause.
        parent.review_state();
        if parent.state.is_none() {
            return Ok(());
        }
        config.removed_state = parent.restore_state();
    }
}

impl Parent<'_> {
    /// Runs one worker to its end. Returns its exit status, and whether it had become ready.
    async fn run_worker(&mut self, config: &[u8]) -> io::Result<(ExitStatus, bool)> {
        let (mut command, mut arguments) =
            (std::process::Command::new("/proc/self/exe"), self.arguments.iter());
        command
            .arg0(arguments.next().cloned().unwrap_or_default())
            .args(arguments)
            .env(WORKER, "1");
        logging::share_with(&mut command)?;
        let mut worker =
            Command::from(command).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let pipes = worker.stdin.take().zip(worker.stdout.take());
        let (mut stdin, stdout) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        let _if_it_has_died = stdin.write_all(config).await;
        drop(stdin);

        let (mut lines, mut is_ready) = (BufReader::new(stdout).lines(), false);
        loop {
            tokio::select! {
                status = worker.wait() => return Ok((status?, is_ready)),
                Ok(Some(location)) = lines.next_line() => {
                    is_ready = true;
                    self.announce(location);
                    if std::mem::take(&mut self.is_stop_pending) {
                        stop(&worker);
                    }
                }
                () = self.signals.next() => {
                    self.is_stop_pending = !is_ready;
                    // Do not interrupt a worker that is taking over. It gets the signal once it is
                    // ready.
                    if is_ready || self.location.is_none() {
                        stop(&worker);
                    }
                }
            }
        }
    }

    /// Handles a worker's being ready, with a new state file: holds its state file, tells the
    /// service manager the first time, and prints the device or URI if that has changed.
    fn announce(&mut self, location: String) {
        // If the worker was given a removed state file, any file in the run directory is not the
        // one that it uses.
        let path = self.run_dir.state_file(self.name);
        if !self.has_passed_removed_state && !self.state.as_ref().is_some_and(|it| it.is_at(&path))
        {
            self.state = HeldState::open(&path).or(self.state.take());
        }
        if self.location.is_none() {
            swapmeet_host::notify_ready();
        }
        if self.location.as_ref() != Some(&location) {
            logging::announce(&location);
            self.location = Some(location);
        }
    }

    /// Updates the held state file between workers: opens a file that the last worker has made, and
    /// drops one whose volume has ended.
    fn review_state(&mut self) {
        let path = self.run_dir.state_file(self.name);
        if self.state.as_ref().is_some_and(|held| held.is_at(&path)) {
            return;
        }
        self.state = match (self.state.take(), HeldState::open(&path)) {
            (None, found) => found,
            (Some(held), Some(found)) if held.is_same_volume(&found) => Some(found),
            (Some(held), _) => Some(held).filter(|it| !it.has_ended(self.run_dir, self.name)),
        };
    }

    /// Puts the state file back in the run directory if it has been removed. If that fails, this
    /// returns a path in `/proc` by which the next worker can open the held file.
    fn restore_state(&mut self) -> Option<PathBuf> {
        self.has_passed_removed_state = false;
        let path = self.run_dir.state_file(self.name);
        let held = self.state.as_mut().filter(|held| !held.is_at(&path))?;
        let Err(error) = held.restore(self.run_dir, self.name) else {
            log::warn!("{path:?} had been removed, and has been restored");
            return None;
        };
        log::warn!("{path:?} has been removed, so only this process has it now: {error:#}");
        self.has_passed_removed_state = true;
        Some(held.path_in_proc())
    }
}

/// Asks `worker` to stop, with SIGTERM and then SIGCONT, since a worker that has had SIGSTOP acts
/// on SIGTERM only once it is continued.
fn stop(worker: &Child) {
    let pid = worker.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
    let _ = pid.map(|pid| kill_process(pid, Signal::TERM).and(kill_process(pid, Signal::CONT)));
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the worker ended with status {}", self.0)
    }
}

impl std::error::Error for Exit {}
