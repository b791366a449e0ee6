//! `swapmeet detach`: asks the daemon on this host to stop serving a volume.

use swapmeet_cli::key_file::KeyFile;
use swapmeet_daemon::socket::{self, Question};
use swapmeet_daemon::{RunDir, end_by_force, on_control_thread, resume_or_kill};
use swapmeet_protocol::Name;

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
        // Send nothing to a stopped worker. It would act on the request when it was resumed,
        // perhaps long after this command had been given up.
        socket::ensure_not_stopped(run_dir, name)?;
    }
    // No deadline: swapoff takes as long as there are pages to bring back.
    let on_silence = || if *force { resume_or_kill(run_dir, name) } else { Ok(()) };
    match socket::ask(run_dir, name, Question::Detach { force: *force }, on_silence)? {
        Some(_) => Ok(()),
        None if args.force => on_control_thread(end_by_force(name, run_dir, &args.key_file)),
        None => Err(socket::not_served(&args.run_dir, &args.name)),
    }
}
