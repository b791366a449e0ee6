//! The parent of a worker: keeps its state file in RAM, and starts another when it dies (G6).
//!
//! A worker is this program again, with the same arguments. By then the kernel may be unable to
//! swap anything in, so the parent hands it the key and the addresses, and it looks up nothing.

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

/// Set in a worker's environment.
const WORKER: &str = "SWAPMEET_WORKER";
/// Between workers that die before they are ready.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// What a parent hands its worker.
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerConfig {
    join: Vec<Seed>,
    key: String,
    local: Option<IpAddr>,
    /// Whether an earlier worker of this parent had the volume.
    pub(crate) is_replacement: bool,
    /// Where the state file is, if it has been removed from the run directory and cannot be put back.
    #[serde(default)]
    pub(crate) removed_state: Option<PathBuf>,
}

/// The status of a worker that has said what went wrong.
#[derive(Debug)]
pub struct Exit(pub u8);

struct Parent<'a> {
    run_dir: &'a RunDir,
    name: &'a Name,
    arguments: &'a [OsString],
    state: Option<HeldState>,
    signals: StopSignals,
    /// The line that has been printed.
    location: Option<String>,
    /// A signal has come that no worker is known to have heard.
    owes_a_stop: bool,
    /// The present worker has the state file from this process, not from the run directory.
    has_passed_removed_state: bool,
}

impl WorkerConfig {
    /// `None` unless this process is a worker.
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

/// Takes over standard error, so that nothing that this parent or worker prints waits for the log.
pub(crate) fn capture_stderr() -> io::Result<()> {
    let relay = || {
        let mut command = std::process::Command::new("/proc/self/exe");
        // Ctrl-C is meant for the worker alone.
        command.arg0("swapmeet").arg("relay-log").process_group(0).stdout(Stdio::null());
        command
    };
    if is_worker() { logging::capture_in_worker(relay) } else { logging::capture() }
}

/// Runs workers until one ends by its own choice.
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
        owes_a_stop: false,
        has_passed_removed_state: false,
    };
    loop {
        let outcome = parent.run_worker(&serde_json::to_vec(&config)?).await;
        let had_state = parent.state.is_some();
        parent.review_state();
        // Whatever stopped it from taking over may pass, and a device is waiting.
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
            // The volume has ended.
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
    /// Returns how the worker ended, and whether it had become ready.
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
                Ok(Some(location)) = lines.next_line(), if !is_ready => {
                    is_ready = true;
                    self.announce(location);
                    if std::mem::take(&mut self.owes_a_stop) {
                        stop(&worker);
                    }
                }
                () = self.signals.next() => {
                    self.owes_a_stop = !is_ready;
                    // One that is taking over must not be disturbed.
                    if is_ready || self.location.is_none() {
                        stop(&worker);
                    }
                }
            }
        }
    }

    fn announce(&mut self, location: String) {
        // A worker that was given a removed file has not looked at the run directory's.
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

    /// Between workers: takes up a state file that the last one has made, and lets go of one whose
    /// volume has ended.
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

    /// Puts a state file that has been removed back. If it cannot, it returns another path to it.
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

/// A worker that is stopped acts on SIGTERM only once it is continued.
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
