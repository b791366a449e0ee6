//! `swapmeet lend`: changes how much a donor lends, and ends its drain.

use swapmeet_cli::{PoolFlags, parse_size, warn_of_a_tiny_limit};
use swapmeet_daemon::{access, on_control_thread};
use swapmeet_volume::Pool;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Its name or address
    donor: String,

    /// The most RAM that it is to lend, until it restarts. Borrowers move away what it holds beyond
    /// that. A percentage is of this host's RAM, not the donor's
    #[arg(value_parser = parse_size)]
    size: u64,

    #[command(flatten)]
    pool: PoolFlags,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    on_control_thread(async {
        warn_of_a_tiny_limit("the size", args.size);
        let mut pool = Pool::find(access::required(&args.pool)?).await?;
        let (donor, _) = pool.donor(&args.donor).await?;
        Ok(pool.lend(&donor, args.size).await?)
    })
}
