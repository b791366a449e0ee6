//! `swapmeet detach`.

use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::Signal;
use swapmeet_cli::key_file::KeyFile;
use swapmeet_protocol::{Kind, Name};
use swapmeet_ublk_target::{self as ublk, Prepared};
use swapmeet_volume::{Access, Cache, CacheOptions, Linux, ServeOptions, Volume, left_behind};

use crate::daemon::Daemon;
use crate::front::Site;
use crate::holder::Holder;
use crate::inbox::Inbox;
use crate::run_dir::RunDir;
use crate::served::Served;
use crate::socket::{self, Question, Unanswered};

/// How long a worker may leave a question unanswered before `--force` kills it.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The volume. Swap is called `swap` unless it was given a --name
    name: Name,

    /// Fail the I/O that is waiting and cut off any users, even if the daemon is dead or stopped. Processes
    /// lose any pages that are still swapped out
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    key_file: KeyFile,

    #[command(flatten)]
    run_dir: RunDir,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let Args { name, force, run_dir, .. } = args;
    if !force {
        // A stopped worker would act on the request once resumed, long after this had failed.
        socket::ensure_not_stopped(run_dir, name)?;
    }
    // No deadline: swapoff takes as long as there are pages to bring back.
    let on_silence = || if *force { resume_or_kill(run_dir, name) } else { Ok(()) };
    match socket::ask(run_dir, name, Question::Detach { force: *force }, on_silence)? {
        Some(_) => Ok(()),
        None if args.force => super::control(end_by_force(args)),
        None => Err(socket::not_served(&args.run_dir, &args.name)),
    }
}

/// Resumes a worker that is stopped, and kills one that answers nothing. The next worker, or else
/// this command, then ends the volume.
fn resume_or_kill(run_dir: &RunDir, name: &Name) -> anyhow::Result<()> {
    let worker = Holder::of(&run_dir.lock_file(name));
    let signal = |worker: &Holder, signal| {
        let context = || format!("use sudo, because process {} cannot be signalled", worker.pid);
        worker.signal(signal).with_context(context)
    };
    if let Some(worker) = worker.as_ref().filter(|worker| worker.is_stopped()) {
        return signal(worker, Signal::CONT);
    }
    let Err(error) = socket::report(run_dir, name, PATIENCE) else { return Ok(()) };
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

/// Takes the place of a daemon that is dead, only to end its volume.
async fn end_by_force(Args { name, key_file, run_dir, .. }: &Args) -> anyhow::Result<()> {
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
        ServeOptions { state_file: Some(run_dir.state_file(name)), ..crate::flags::unattended() };
    let (volume, queues) = match left_behind(&run_dir.state_file(name))? {
        Some(record) if record.kind == Kind::Cache => {
            let cache_options = CacheOptions { max_bytes: Some(0), miss_cost: None };
            let (cache, queues) = Cache::start(access, record, None, cache_options, options)?;
            (Served::Cache(cache.into()), queues)
        }
        _ => match Volume::recover(access, options, &Linux)? {
            Some((volume, queues)) => (Served::Firm(volume), queues),
            None => bail!(
                "{name} has not been served since this host booted, so there is nothing to detach"
            ),
        },
    };
    let site =
        ublk::is_waiting(volume.id()).then(|| Prepared::new(0).map(Site::Ublk)).transpose()?;
    Daemon::end_by_force(inbox, (volume, queues), site).await
}
