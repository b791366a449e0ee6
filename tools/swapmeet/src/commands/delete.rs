//! `swapmeet delete`: frees a volume on its donors for good.

use swapmeet_cli::PoolFlags;
use swapmeet_daemon::{access, on_control_thread};
use swapmeet_protocol::Name;
use swapmeet_volume::Pool;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The volume, as `swapmeet pool` calls it
    name: Name,

    /// Free it even if somebody may be serving it, whose I/O then fails
    #[arg(long)]
    force: bool,

    /// Of several volumes with the name, the one that this donor has a part of
    #[arg(long, value_name = "DONOR")]
    on: Option<Name>,

    #[command(flatten)]
    pool: PoolFlags,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    on_control_thread(async {
        let mut pool = Pool::find(access::required(&args.pool)?).await?;
        if let Some(donor) = &args.on {
            pool.narrow(&args.name, donor).await?;
        }
        Ok(pool.lock(&args.name).await?.delete(args.force).await?)
    })
}
