//! `swapmeet create`.

use swapmeet_host::PoolFlags;
use swapmeet_protocol::Name;
use swapmeet_volume::{Pool, Spec};

use crate::flags::{self, ShapeFlags, ZoneFlag};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to call it
    name: Name,

    #[command(flatten)]
    shape: ShapeFlags,

    #[command(flatten)]
    zone: ZoneFlag,

    #[command(flatten)]
    pool: PoolFlags,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let (name, geometry, zone) = (args.name.clone(), args.shape.geometry(), args.zone.name());
    let spec = Spec { name, geometry, zone, lease: None };
    super::control(async { Ok(Pool::find(flags::access(&args.pool)?).await?.create(&spec).await?) })
}
