//! `swapmeet create`: makes a named volume on the donors, without attaching it.

use std::sync::atomic::Ordering::Relaxed;

use swapmeet_cli::{PoolFlags, parse_size};
use swapmeet_daemon::{access, on_control_thread};
use swapmeet_protocol::Name;
use swapmeet_volume::Pool;

use crate::flags::{ShapeFlags, ZoneFlag};
use crate::health::warn_of_no_room_to_repair;
use crate::output::Granting;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to call it
    name: Name,

    /// The volume's size, as in 16G or 25%
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    size: u64,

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
    let spec = args.shape.spec(args.name.clone(), args.zone.name(), args.size, None);
    on_control_thread(async {
        let access = access::required(&args.pool)?;
        let pool = Pool::find(access.clone()).await?;
        if args.if_missing {
            Granting::of(&spec).show_during(pool.create_if_missing(&spec)).await?;
        } else {
            Granting::of(&spec).show_during(pool.create(&spec)).await?;
        }
        if spec.granted_bytes.load(Relaxed) > 0 {
            warn_of_no_room_to_repair(access).await;
        }
        Ok(())
    })
}
