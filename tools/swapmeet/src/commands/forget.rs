//! `swapmeet forget`.

use std::slice;

use anyhow::{bail, ensure};
use swapmeet_host::PoolFlags;
use swapmeet_protocol::Bytes;
use swapmeet_volume::{Blocker, Pool, Stake};

use crate::{access, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Its name or address
    donor: String,

    /// Do it. Without this, only list what would be lost
    #[arg(long)]
    yes: bool,

    #[command(flatten)]
    pool: PoolFlags,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    super::control(async {
        let mut pool = Pool::find(access::required(&args.pool)?).await?;
        pool.find_all().await?;
        let (donor, answers) = pool.donor(&args.donor).await?;
        let name = &donor.name;
        ensure!(!answers, "donor {name} answers, so it is not dead. Use `swapmeet drain {name}`");
        let volumes = pool.without(slice::from_ref(&donor)).await.volumes;
        volumes.iter().try_for_each(|volume| output::print(&describe(volume)))?;
        output::print(
            "Any volume that only donors which are down know of loses its copies there too.",
        )?;
        if !args.yes {
            bail!("nothing has changed. Add --yes if {name} is dead for good");
        }
        Ok(pool.forget(&donor).await?)
    })
}

fn describe(Stake { name, at_risk_bytes, blocker, .. }: &Stake) -> String {
    match at_risk_bytes {
        0 if matches!(blocker, Some(Blocker::SilentBorrower(_))) => format!(
            "{name} loses nothing, but its borrower is not heard from. If that is dead, the next \
             `swapmeet attach` needs --accept-loss."
        ),
        0 => format!("{name} loses nothing: other donors have all of it."),
        bytes => format!("{name} loses {}, which no donor that answers has.", Bytes(*bytes)),
    }
}
