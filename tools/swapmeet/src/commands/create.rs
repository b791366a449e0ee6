//! `swapmeet create`.

use swapmeet_host::PoolFlags;
use swapmeet_protocol::Name;
use swapmeet_volume::Pool;

use crate::flags::{self, ShapeFlags};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to call it
    name: Name,

    #[command(flatten)]
    shape: ShapeFlags,

    #[command(flatten)]
    pool: PoolFlags,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let spec = args.shape.spec(args.name.clone());
    super::control(async { Ok(Pool::find(flags::access(&args.pool)?).await?.create(&spec).await?) })
}
