//! `swapmeet attach`: serves a named volume.

use std::path::PathBuf;

use swapmeet_host::PoolFlags;
use swapmeet_protocol::Name;
use swapmeet_volume::{Pool, Volume};

use crate::flags::ServeFlags;
use crate::worker::Job;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The volume
    name: Name,

    /// Serve it as an NBD export on this Unix socket, which needs neither root nor ublk
    #[arg(long, value_name = "SOCKET")]
    nbd: Option<PathBuf>,

    #[command(flatten)]
    pool: PoolFlags,

    #[command(flatten)]
    serve: ServeFlags,
}

pub(crate) fn run(Args { name, nbd, pool, serve }: &Args) -> anyhow::Result<()> {
    let job = Job { name, priority: None, nbd_socket: nbd.as_deref(), pool, serve };
    job.run(async |ears, access, serving| {
        let locked = ears.unless_stopped(async { Pool::find(access).await?.lock(name).await });
        Ok(Volume::attach(locked.await?, serving).await?)
    })
}
