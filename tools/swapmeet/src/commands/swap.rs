//! `swapmeet swap`: makes a volume, and swaps to it.

use clap::value_parser;
use swapmeet_host::{PoolFlags, parse_duration};
use swapmeet_protocol::{Name, VolumeId};
use swapmeet_volume::{Pool, Spec, Volume};

use crate::flags::{Limit, ServeFlags, ShapeFlags};
use crate::worker::Job;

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

    /// After this long without a word from this host, donors that need the RAM may take it back
    #[arg(long, value_name = "DURATION|never", default_value = "1h", value_parser = parse_duration)]
    lease: Limit,

    #[command(flatten)]
    pool: PoolFlags,

    #[command(flatten)]
    serve: ServeFlags,
}

pub(crate) fn run(Args { shape, priority, name, lease, pool, serve }: &Args) -> anyhow::Result<()> {
    let pool_name = Name::lossy(&format!("{}.{name}", swapmeet_host::name()));
    let spec = Spec {
        volume: VolumeId::random(),
        name: pool_name,
        geometry: shape.geometry(),
        zone: serve.zone.name(),
        lease: *lease,
    };
    let job = Job { name, priority: Some(*priority), nbd_socket: None, pool, serve };
    job.run(async |ears, access, serving| {
        let grants =
            ears.unless_stopped(async { Pool::find(access).await?.grant_swap(&spec).await });
        Ok(Volume::start(grants.await?, serving).await?)
    })
}
