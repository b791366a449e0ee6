//! `swapmeet create`.

use swapmeet_host::PoolFlags;
use swapmeet_protocol::Name;
use swapmeet_volume::Pool;

use crate::flags::{self, ShapeFlags, ZoneFlag};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to call it
    name: Name,

    #[command(flatten)]
    shape: ShapeFlags,

    /// Succeed if it exists, and make it only if every donor answers that it does not
    #[arg(long)]
    if_missing: bool,

    #[command(flatten)]
    zone: ZoneFlag,

    #[command(flatten)]
    pool: PoolFlags,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let spec = args.shape.spec(args.name.clone(), args.zone.name(), None);
    super::control(async {
        let pool = Pool::find(flags::access(&args.pool)?).await?;
        Ok(if args.if_missing {
            pool.create_if_missing(&spec).await
        } else {
            pool.create(&spec).await
        }?)
    })
}
