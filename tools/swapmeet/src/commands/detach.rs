//! `swapmeet detach`.

use anyhow::bail;
use swapmeet_host::key_file::KeyFile;
use swapmeet_protocol::{Kind, Name};
use swapmeet_ublk_target::{self as ublk, Prepared};
use swapmeet_volume::{Access, Appetite, Cache, Serving, Volume, left_behind};

use crate::daemon::{Daemon, Inbox};
use crate::front::Site;
use crate::run_dir::RunDir;
use crate::served::Served;
use crate::socket::{self, Question};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The volume. Swap is called `swap` unless it was given a --name
    name: Name,

    /// Fail the I/O that is waiting and cut off any users, even if the daemon is dead. Processes
    /// lose any pages that are still swapped out
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    key_file: KeyFile,

    #[command(flatten)]
    run_dir: RunDir,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    // No deadline: swapoff takes as long as there are pages to bring back.
    match socket::ask(&args.run_dir, &args.name, Question::Detach { force: args.force }, None)? {
        Some(_) => Ok(()),
        None if args.force => super::control(end_by_force(args)),
        None => Err(socket::not_served(&args.run_dir, &args.name)),
    }
}

/// Takes the place of a daemon that is dead, only to end its volume.
async fn end_by_force(Args { name, key_file, run_dir, .. }: &Args) -> anyhow::Result<()> {
    if !run_dir.state_file(name).exists() {
        return Err(socket::not_served(run_dir, name));
    }
    let inbox = Inbox::open(run_dir, name)?;
    let access = Access::new(Vec::new(), key_file.load()?, None);
    let serving =
        Serving { state_file: Some(run_dir.state_file(name)), ..crate::flags::unattended() };
    let (volume, queues) = match left_behind(&run_dir.state_file(name))? {
        Some(record) if record.kind == Kind::Cache => {
            let appetite = Appetite { max_bytes: Some(0), miss_cost: None };
            let (cache, queues) = Cache::start(access, record, None, appetite, serving)?;
            (Served::Cache(cache.into()), queues)
        }
        _ => match Volume::recover(access, serving).await? {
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
