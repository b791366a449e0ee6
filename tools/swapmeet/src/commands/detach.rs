//! `swapmeet detach`.

use swapmeet_protocol::Name;

use crate::run_dir::RunDir;
use crate::socket::{self, Question};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The volume. Swap is called `swap` unless it was given a --name
    name: Name,

    /// Fail the I/O that is waiting, and cut off any users. Processes lose any pages that are still swapped out
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    run_dir: RunDir,
}

pub(crate) fn run(Args { name, force, run_dir }: &Args) -> anyhow::Result<()> {
    // No deadline: swapoff takes as long as there are pages to bring back.
    let answer = socket::ask(run_dir, name, Question::Detach { force: *force }, None)?;
    answer.map(drop).ok_or_else(|| socket::not_served(name))
}
