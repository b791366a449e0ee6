//! `swapmeet forget`: lists what would be lost with a dead donor, and with `--yes` gives it up.

use std::slice;

use anyhow::{bail, ensure};
use swapmeet_cli::PoolFlags;
use swapmeet_daemon::{RunDir, access, layouts, on_control_thread, socket};
use swapmeet_protocol::{Bytes, Kind, Name};
use swapmeet_volume::{Blocker, Pool, VolumeImpact};

use crate::temporary::name_in_pool;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Its name or address
    donor: String,

    /// Do it. Without this, only list what would be lost
    #[arg(long)]
    yes: bool,

    #[command(flatten)]
    pool: PoolFlags,
    #[command(flatten)]
    run_dir: RunDir,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    on_control_thread(async {
        let mut pool = Pool::find(access::required(&args.pool)?).await?;
        pool.find_all().await?;
        let (donor, answers) = pool.donor(&args.donor).await?;
        let name = &donor.name;
        ensure!(!answers, "donor {name} answers, so it is not dead. Use `swapmeet drain {name}`");
        let volumes = pool.without(slice::from_ref(&donor), layouts::can_attach).await.volumes;
        volumes.iter().try_for_each(|volume| swapmeet_cli::print(&describe(volume)))?;
        for volume in served_here_from(name, &args.run_dir, &volumes) {
            swapmeet_cli::print(&format!(
                "{volume}, which is served here, loses its slabs there."
            ))?;
        }
        swapmeet_cli::print(
            "A volume is not listed here if all its donors are down. It loses its slabs too.",
        )?;
        if !args.yes {
            bail!("nothing has changed. Add --yes if {name} is dead for good");
        }
        pool.forget(&donor).await?;
        log::info!("{name} is forgotten");
        Ok(())
    })
}

/// The volumes of this host that have slabs on `donor`, and are not among those `listed`.
fn served_here_from(donor: &Name, run_dir: &RunDir, listed: &[VolumeImpact]) -> Vec<Name> {
    let reports = socket::report_all(run_dir, drop).unwrap_or_default().into_iter();
    let users = reports
        .filter(|it| it.status.donors.iter().any(|it| it.name == *donor && it.held_bytes > 0));
    let is_listed = |socket::Report { name, kind, .. }: &socket::Report| {
        let name =
            if matches!(kind, Kind::Swap | Kind::Scratch) { &name_in_pool(name) } else { name };
        listed.iter().any(|it| it.name == *name)
    };
    users.filter(|it| !is_listed(it)).map(|it| it.name).collect()
}

fn describe(VolumeImpact { name, at_risk_bytes, is_packed, blocker, .. }: &VolumeImpact) -> String {
    match at_risk_bytes {
        0 if *is_packed => {
            format!("{name} loses nothing: its slabs can be rebuilt from other donors.")
        }
        bytes if *is_packed => format!(
            "{name} loses up to {}, which the donors that answer cannot rebuild.",
            Bytes(*bytes)
        ),
        0 if matches!(blocker, Some(Blocker::SilentBorrower(_))) => format!(
            "{name} loses nothing, but its borrower is not heard from. If that is dead, the next \
             `swapmeet attach` needs --accept-loss."
        ),
        0 => format!("{name} loses nothing: other donors have all of it."),
        bytes => format!("{name} loses {}, which no donor that answers has.", Bytes(*bytes)),
    }
}
