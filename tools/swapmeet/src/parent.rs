//! The parent of a worker: keeps its state file in RAM, and starts another when it dies (G6).
//!
//! A worker is this program again, with the same arguments. By then the kernel may be unable to
//! swap anything in, so the parent hands it the key and the addresses, and it looks up nothing.

use std::io::{self, Read};
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, anyhow};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use swapmeet_host::StopSignals;
use swapmeet_volume::{Access, Seed, StateFile};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::output;

/// Set in a worker's environment.
const WORKER: &str = "SWAPMEET_WORKER";
/// Between workers that die before they are ready.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// What a parent hands its worker.
#[derive(Serialize, Deserialize)]
pub(crate) struct Briefing {
    join: Vec<Seed>,
    key: String,
    local: Option<IpAddr>,
    /// Whether an earlier worker of this parent had the volume.
    pub(crate) is_replacement: bool,
}

/// The status of a worker that has said what went wrong.
#[derive(Debug)]
pub(crate) struct Exit(pub(crate) u8);

struct Parent<'a> {
    state_path: &'a Path,
    /// While this is mapped, the kernel cannot swap it out to the very device that needs it.
    state: Option<StateFile>,
    signals: StopSignals,
    /// The line that has been printed.
    location: Option<String>,
    /// A signal has come that no worker is known to have heard.
    owes_a_stop: bool,
}

impl Briefing {
    /// `None` unless this process is a worker.
    pub(crate) fn receive() -> anyhow::Result<Option<Self>> {
        let briefing = is_worker().then(|| serde_json::from_reader(io::stdin().take(1 << 20)));
        briefing.transpose().with_context(|| format!("unset {WORKER}, because this is no worker"))
    }

    pub(crate) fn access(&self) -> anyhow::Result<Access> {
        Ok(Access::new(self.join.clone(), self.key.parse()?, self.local))
    }
}

pub(crate) fn is_worker() -> bool {
    env::var_os(WORKER).is_some()
}

/// Runs workers until one ends by its own choice.
pub(crate) async fn supervise(
    Access { join, key, local, .. }: Access,
    state_path: &Path,
) -> anyhow::Result<()> {
    let mut briefing = Briefing { join, key: key.to_text(), local, is_replacement: false };
    // This loads the RDMA libraries, so that they are in RAM for every worker.
    let _ = swapmeet_transport::rdma::check_devices();
    let signals = StopSignals::catch()?;
    let mut parent =
        Parent { state_path, state: None, signals, location: None, owes_a_stop: false };
    loop {
        let outcome = parent.run_worker(&serde_json::to_vec(&briefing)?).await;
        parent.hold_state();
        // Whatever stopped it from taking over may pass, and a device is waiting.
        let is_needed = briefing.is_replacement && parent.state.is_some();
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
            Ok((None, _)) if parent.location.is_some() => return Ok(()),
            Ok((None, _)) => return Err(anyhow!("the worker was killed before it had a volume")),
            Err(error) => return Err(anyhow!("cannot start a worker: {error}")),
        }
        briefing.is_replacement = true;
    }
}

impl Parent<'_> {
    /// Returns how the worker ended, and whether it had become ready.
    async fn run_worker(&mut self, briefing: &[u8]) -> io::Result<(ExitStatus, bool)> {
        let (mut command, mut arguments) =
            (std::process::Command::new("/proc/self/exe"), crate::ARGUMENTS.iter());
        command
            .arg0(arguments.next().cloned().unwrap_or_default())
            .args(arguments)
            .env(WORKER, "1");
        let mut worker =
            Command::from(command).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let pipes = worker.stdin.take().zip(worker.stdout.take());
        let (mut stdin, stdout) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        let _if_it_has_died = stdin.write_all(briefing).await;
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
        self.hold_state();
        swapmeet_host::notify_ready();
        if self.location.replace(location.clone()).as_ref() != Some(&location) {
            // Whoever reads this may be slow, or swapped out.
            spawn_blocking(move || output::print(&location));
        }
    }

    fn hold_state(&mut self) {
        if let Ok(state) = StateFile::open(self.state_path) {
            self.state = state;
        }
    }
}

fn stop(worker: &Child) {
    let pid = worker.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
    let _ = pid.map(|pid| kill_process(pid, Signal::TERM));
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the worker ended with status {}", self.0)
    }
}

impl std::error::Error for Exit {}
