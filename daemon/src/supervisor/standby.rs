//! Starts a worker of the installed program beside the running one, and has it check itself.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use swapmeet_host::harden;
use swapmeet_protocol::Name;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::child::{self, Child};
use crate::link::{ToParent, ToWorker};

/// How long the new program has to start and check itself, on a host that may be swapping hard.
const DEADLINE: Duration = Duration::from_secs(60);

/// A program that is held open, so that the worker and the parent run the same one even if it is
/// replaced in between.
pub(super) struct Program(File);

/// A worker that is locked in RAM, and waits to be told to start.
pub(super) struct Standby {
    pub(super) program: Program,
    pub(super) release: Name,
    pub(super) worker: KillOnDrop,
}

/// A worker that serves nothing yet.
pub(super) struct KillOnDrop(pub(super) Option<Child>);

impl Program {
    pub(super) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

impl Standby {
    /// Runs the program at `path` with `arguments`, and sends it `check`.
    pub(super) async fn start(
        path: PathBuf,
        arguments: Vec<OsString>,
        check: ToWorker,
    ) -> anyhow::Result<Self> {
        let start = async {
            let path = path.clone();
            let program = Program(off_thread(move || File::open(path)).await?);
            let (command, link) = child::command(&program.path(), &arguments)?;
            link.send(&check, &[])?;
            let pid = off_thread(move || child::spawn(command)).await?;
            let worker = KillOnDrop(Some(Child { pid, link, is_ready: false }));
            let link = &worker.0.as_ref().context("there is no worker")?.link;
            match link.receive().await {
                Ok((ToParent::Fit(release), _)) => Ok(Ok(Self { program, release, worker })),
                Ok((ToParent::Unfit(reason), _)) => Ok(Err(reason)),
                _ => {
                    bail!(
                        "it has ended at once. It is broken, a script, or of a release that cannot reload"
                    )
                }
            }
        };
        let late = |_| Err(anyhow!("it has not started in time"));
        match timeout(DEADLINE, start).await.unwrap_or_else(late) {
            Ok(Ok(standby)) => Ok(standby),
            Ok(Err(reason)) => bail!("{path:?} could not take over: {reason}"),
            Err(error) => bail!("{path:?} is unfit: {error:#}. Install another"),
        }
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let Some(worker) = self.0.take() {
            worker.kill();
            spawn_local(child::wait(worker.pid));
        }
    }
}

/// Runs `work` on a new thread without real-time scheduling.
///
/// Reading a program can wait for swap, and the parent must stay free to replace a dead worker. The
/// standby inherits the scheduling, and so cannot take the kernel's reserve from the running
/// worker.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let (sender, outcome) = oneshot::channel();
    harden::spawn("reload", move || {
        harden::set_reach_into_reserve(false);
        let _ = sender.send(work());
    })?;
    outcome.await?.context("it cannot be run")
}
