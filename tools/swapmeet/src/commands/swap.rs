//! `swapmeet swap`: checks the host, makes a volume, and swaps to it.

use clap::value_parser;
use swapmeet_host::PoolFlags;
use swapmeet_protocol::Name;
use swapmeet_ublk_target::{self as ublk, Prepared};
use swapmeet_volume::{Pool, Volume};

use crate::daemon::{Daemon, Ears};
use crate::flags::{self, ServeFlags, ShapeFlags};
use crate::front::Site;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    shape: ShapeFlags,

    /// The kernel fills swap of a higher priority first
    #[arg(long, value_name = "P", default_value_t = 50, value_parser = value_parser!(u16).range(..=32767))]
    priority: u16,

    /// What `status` and `detach` call the volume. In the pool it is HOST.NAME
    #[arg(long, default_value = "swap")]
    name: Name,

    #[command(flatten)]
    pool: PoolFlags,

    #[command(flatten)]
    serve: ServeFlags,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let spec = args.shape.spec(Name::lossy(&format!("{}.{}", swapmeet_host::name(), args.name)));
    ublk::check_host()?;
    let serving = args.serve.serving(ublk::max_queues())?;
    let site = Site::Ublk(Prepared::new(serving.buffer_bytes())?);
    super::control(async {
        let access = flags::access(&args.pool)?;
        let mut ears = Ears::open(&args.serve.run_dir, &args.name)?;
        let grants = async { Pool::find(access).await?.grant_swap(&spec).await };
        let volume = Volume::start(ears.unless_stopped(grants).await?, serving).await?;
        Daemon::run(ears, volume, site, Some(args.priority)).await
    })
}
