//! The parent of a worker: keeps its state file in RAM, and starts another when it dies (G6).
//!
//! A worker is this program again, with the same arguments. By then the kernel may be unable to
//! swap anything in, so the parent hands it the key and the addresses, and it looks up nothing.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, anyhow};
use rustix::process::{Pid, Signal, kill_process};
use swapmeet_host::StopSignals;
use swapmeet_volume::{Access, StateFile};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::output;

/// Set in a worker's environment.
const WORKER: &str = "SWAPMEET_WORKER";
/// A worker that could not take over, and has changed nothing, exits with this.
pub(crate) const TRY_AGAIN: u8 = 75;
/// Between workers that die before they are ready.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

type Briefing = (Vec<SocketAddr>, String, Option<IpAddr>);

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

/// What the parent has handed over, if this process is a worker.
pub(crate) fn briefing() -> anyhow::Result<Option<Access>> {
    if env::var_os(WORKER).is_none() {
        return Ok(None);
    }
    let (join, key, local): Briefing = serde_json::from_reader(io::stdin().take(1 << 20))
        .with_context(|| format!("unset {WORKER}, because this is no worker"))?;
    Ok(Some(Access { join, key: key.parse()?, local }))
}

/// Runs workers until one ends by its own choice.
pub(crate) async fn supervise(access: Access, state_path: &Path) -> anyhow::Result<()> {
    let briefing =
        serde_json::to_vec::<Briefing>(&(access.join, access.key.to_text(), access.local))?;
    // This loads the RDMA libraries, so that they are in RAM for every worker.
    let _ = swapmeet_transport::rdma::check_devices();
    let signals = StopSignals::catch()?;
    let mut parent =
        Parent { state_path, state: None, signals, location: None, owes_a_stop: false };
    loop {
        let (status, was_ready) = match parent.run_worker(&briefing).await {
            Err(error) if parent.location.is_none() => {
                return Err(anyhow!("cannot start a worker: {error}"));
            }
            outcome => outcome.unwrap_or((ExitStatus::from_raw(i32::from(TRY_AGAIN) << 8), false)),
        };
        parent.hold_state();
        match status.code().map(|code| u8::try_from(code).unwrap_or(1)) {
            Some(0) => return Ok(()),
            Some(TRY_AGAIN) if parent.location.is_some() => {}
            Some(code) => return Err(Exit(if code == TRY_AGAIN { 1 } else { code }).into()),
            None if parent.state.is_some() => {
                log::warn!("the worker ended with {status}. Starting another")
            }
            None if parent.location.is_some() => return Ok(()),
            None => return Err(anyhow!("the worker ended with {status} before it had a volume")),
        }
        if !was_ready {
            sleep(RETRY_INTERVAL).await;
        }
    }
}

impl Parent<'_> {
    /// Returns how the worker ended, and whether it had become ready.
    async fn run_worker(&mut self, briefing: &[u8]) -> io::Result<(ExitStatus, bool)> {
        let (mut command, mut arguments) =
            (std::process::Command::new("/proc/self/exe"), env::args_os());
        command.arg0(arguments.next().unwrap_or_default()).args(arguments).env(WORKER, "1");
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
