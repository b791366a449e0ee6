//! `swapmeet attach`: serves a named volume.

use std::path::PathBuf;

use swapmeet_host::{PoolFlags, harden};
use swapmeet_nbd_target as nbd;
use swapmeet_protocol::Name;
use swapmeet_protocol::limits::MAX_QUEUES;
use swapmeet_ublk_target::{self as ublk, Prepared};
use swapmeet_volume::{Pool, Serving, Volume};

use crate::daemon::{Daemon, Ears};
use crate::flags::{self, ServeFlags};
use crate::front::Site;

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

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let Some(path) = &args.nbd else {
        ublk::check_host()?;
        let serving = args.serve.serving(ublk::max_queues())?;
        let prepared = Prepared::new(serving.buffer_bytes())?;
        return super::control(serve(args, serving, || Ok(Site::Ublk(prepared))));
    };
    let serving = args.serve.serving(MAX_QUEUES)?;
    let locked = harden::lock_in_ram(serving.buffer_bytes() + nbd::MAX_MEMORY_BYTES);
    let hardened = locked.and(harden::become_io_flusher());
    harden::abort_on_panic();
    super::control(serve(args, serving, || {
        match hardened {
            Ok(()) => harden::reach_into_reserve(),
            Err(error) => log::warn!("do not swap to this export: {error}"),
        }
        Ok(Site::Nbd(nbd::Socket::bind(path)?))
    }))
}

async fn serve(
    args: &Args,
    serving: Serving,
    site: impl FnOnce() -> anyhow::Result<Site>,
) -> anyhow::Result<()> {
    let access = flags::access(&args.pool)?;
    let mut ears = Ears::open(&args.serve.run_dir, &args.name)?;
    let site = site()?;
    let locked =
        ears.unless_stopped(async { Pool::find(access).await?.lock(&args.name).await }).await?;
    Daemon::run(ears, Volume::attach(locked, serving).await?, site, None).await
}
