//! `swapmeet attach`: serves a named volume.

use std::path::PathBuf;

use swapmeet_cli::{PoolFlags, parse_size};
use swapmeet_daemon::Job;
use swapmeet_daemon::layouts;
use swapmeet_protocol::{Kind, Name};
use swapmeet_volume::{ClaimOptions, Pool, Takeover};

use crate::flags::{ServeFlags, ShapeFlags};
use crate::output::Granting;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The volume
    name: Name,

    /// Serve it as an NBD export on this Unix socket, which needs neither root nor ublk
    #[arg(long, value_name = "SOCKET")]
    nbd: Option<PathBuf>,

    /// Take it from a borrower that is still alive, whose I/O then fails. Nothing is lost
    #[arg(long)]
    force: bool,

    /// Go on without donors that may have newer data. It says what may be lost
    #[arg(long)]
    accept_loss: bool,

    /// Make it with this size first, if it is missing
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    size: Option<u64>,

    #[command(flatten)]
    shape: ShapeFlags,

    #[command(flatten)]
    pool: PoolFlags,

    #[command(flatten)]
    serve: ServeFlags,
}

pub(crate) fn run(
    Args { name, nbd, force, accept_loss, size, shape, pool, serve }: &Args,
) -> anyhow::Result<()> {
    let takeover = if *force { Takeover::Anybody } else { Takeover::TheDead };
    let claim = ClaimOptions { takeover, accepts_loss: *accept_loss, is_tender: false };
    let spec = size.map(|size| shape.spec(name.clone(), serve.zone.name(), size, None));
    let job = Job { nbd_socket: nbd.as_deref(), ..serve.job(name, Kind::Named, pool) };
    job.run(async |inbox, access, options| {
        if let Some(spec) = &spec {
            let made = async { Pool::find(access.clone()).await?.create_if_missing(spec).await };
            Granting::of(spec).show_during(inbox.unless_stopped(made)).await?;
        }
        let locked = inbox.unless_stopped(async { Pool::find(access).await?.lock(name).await });
        Ok(layouts::attach(locked.await?, claim, options).await?)
    })
}
