//! What `detach --force` does when a daemon is stopped, silent or dead.

use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::Signal;
use swapmeet_cli::key_file::KeyFile;
use swapmeet_protocol::Name;
use swapmeet_ublk_target::{self as ublk, Prepared};
use swapmeet_volume::{Access, ServeOptions};

use crate::front::FrontSetup;
use crate::holder::LockHolder;
use crate::inbox::Inbox;
use crate::layouts;
use crate::run_dir::RunDir;
use crate::serve::Daemon;
use crate::socket::{self, Unanswered};

/// How long a worker may leave a status request unanswered before `detach --force` kills it.
const KILL_AFTER: Duration = Duration::from_secs(10);

/// Resumes the worker that serves `name` if a signal has stopped it, or kills it if it does not
/// answer in time. After a kill, the parent's next worker ends the volume, or else [`end_by_force`]
/// does.
pub fn resume_or_kill(run_dir: &RunDir, name: &Name) -> anyhow::Result<()> {
    let worker = LockHolder::of(&run_dir.lock_file(name));
    let signal = |worker: &LockHolder, signal| {
        let context = || format!("use sudo, because process {} cannot be signalled", worker.pid);
        worker.signal(signal).with_context(context)
    };
    if let Some(worker) = worker.as_ref().filter(|worker| worker.is_stopped()) {
        return signal(worker, Signal::CONT);
    }
    let Err(error) = socket::report(run_dir, name, KILL_AFTER) else { return Ok(()) };
    match (error.downcast_ref::<Unanswered>(), worker) {
        (None, _) => Ok(()),
        (Some(Unanswered { worker_pid: None, .. }), _) => bail!(
            "the daemon that serves {name} does not answer, and its process cannot be seen from \
             here. Kill its worker, and run this again"
        ),
        (Some(Unanswered { worker_pid, .. }), Some(worker)) if *worker_pid == Some(worker.pid) => {
            signal(&worker, Signal::KILL)
        }
        _ => Ok(()),
    }
}

/// Takes over the state file of a dead daemon, only in order to remove its device and end its
/// volume.
pub async fn end_by_force(name: &Name, run_dir: &RunDir, key_file: &KeyFile) -> anyhow::Result<()> {
    if !run_dir.state_file(name).exists() {
        return Err(socket::not_served(run_dir, name));
    }
    let inbox = Inbox::open(run_dir, name)?;
    if run_dir.has_placeholder(name) {
        inbox.close();
        bail!("the state of {name} was removed from the run directory, so it cannot be detached");
    }
    let access = Access::new(Vec::new(), key_file.load()?, None);
    let options =
        ServeOptions { state_file: Some(run_dir.state_file(name)), ..ServeOptions::unattended() };
    let buffer_bytes = options.buffer_bytes;
    let Some((volume, queues)) = layouts::recover_to_end(access, options)? else {
        bail!("{name} has not been served since this host booted, so there is nothing to detach");
    };
    let setup = ublk::has_device(volume.id())
        .then(|| Prepared::new(0).map(|it| FrontSetup::Ublk(it, buffer_bytes)))
        .transpose()?;
    Daemon::end_by_force(inbox, (volume, queues), setup).await
}
