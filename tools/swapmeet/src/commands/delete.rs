//! `swapmeet delete`.

use swapmeet_host::PoolFlags;
use swapmeet_protocol::Name;
use swapmeet_volume::Pool;

use crate::flags;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The volume, as `swapmeet pool` calls it
    name: Name,

    /// Free it even if it is attached or some of its donors are away. Its writer's I/O then fails
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    pool: PoolFlags,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    super::control(async {
        let pool = Pool::find(flags::access(&args.pool)?).await?;
        Ok(pool.lock(&args.name).await?.delete(args.force).await?)
    })
}
