//! `swapmeet scratch`: makes a volume that ends with its daemon, and serves it.

use std::path::PathBuf;

use swapmeet_cli::{PoolFlags, parse_size};
use swapmeet_daemon::Job;
use swapmeet_protocol::{Kind, Name};

use crate::flags::ServeFlags;
use crate::temporary::{LayoutFlag, Request, TemporaryFlags};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What `status` and `detach` call the volume. In the pool it is HOST.NAME
    name: Name,

    /// How much it can always store, as in 16G or 25%
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    size: u64,

    /// The size of the device. Storing more than --size fails if the pool is full [default: --size]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max: Option<u64>,

    /// How the pages are kept on the donors
    #[arg(long, value_enum, default_value = "packed")]
    layout: LayoutFlag,

    #[command(flatten)]
    volume: TemporaryFlags,

    /// Serve it as an NBD export on this Unix socket, which needs neither root nor ublk
    #[arg(long, value_name = "SOCKET")]
    nbd: Option<PathBuf>,

    #[command(flatten)]
    pool: PoolFlags,

    #[command(flatten)]
    serve: ServeFlags,
}

pub(crate) fn run(
    Args { name, size, max, layout, volume, nbd, pool, serve }: &Args,
) -> anyhow::Result<()> {
    let job = Job { nbd_socket: nbd.as_deref(), ..serve.job(name, Kind::Scratch, pool) };
    let zone = serve.zone.name();
    volume.serve(job, &Request { layout: *layout, size_bytes: *size, max_bytes: *max, zone })
}
