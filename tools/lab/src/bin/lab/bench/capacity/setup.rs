//! The kinds of swap that are compared, and how each is set up on all the guests.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use swapmeet_lab::{Guest, Lab, Offloading, Pool, wait_until};

use super::host::CGROUPS;

/// A little more than a watch for idle pages takes, after the one that was under way.
const WATCH: Duration = Duration::from_secs(50);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(in crate::bench) enum Setup {
    /// No swap
    None,
    /// zram with zstd
    Zram,
    /// Mirrored swap, with every guest lending
    Mirrored,
    /// Packed swap and `swapmeet offload`, with every guest lending
    Packed,
}

impl Setup {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::None => "No swap",
            Self::Zram => "zram",
            Self::Mirrored => "Mirrored swap",
            Self::Packed => "Packed swap, offloading",
        }
    }

    /// Gives each of `guests`, which have `mib` of RAM, this swap. It may grow to four times that.
    pub(super) fn start(self, lab: &Lab, guests: &[&Guest], mib: u64, stall: f64) -> Result<()> {
        let layout = match self {
            Self::None => return Ok(()),
            Self::Zram => {
                let script = format!(
                    "modprobe zram; cd /sys/block/zram0; echo zstd >comp_algorithm
                     echo {}M >disksize; mkswap --quiet /dev/zram0; swapon --discard /dev/zram0",
                    4 * mib
                );
                return guests.iter().try_for_each(|guest| guest.run(&script).map(drop));
            }
            Self::Mirrored => "--layout mirrored --size 16M",
            Self::Packed => "--layout packed --size 16M",
        };
        let pool = Pool::start_on(lab, guests, mib * 3 / 4, |guest| guest.ipv4().into())?;
        for guest in guests {
            pool.swap_on(guest, &format!("{layout} --max {}M", 4 * mib))?;
            if self == Self::Packed {
                let command = format!("swapmeet offload {} --stall {stall}", CGROUPS.join(" "));
                guest.spawn(&command)?.line_with("offloading")?;
            }
        }
        Ok(())
    }

    /// Waits until the swap has done what it does about memory that has just been added.
    pub(super) fn settle(self, guests: &[&Guest]) -> Result<()> {
        if self != Self::Packed {
            return Ok(());
        }
        thread::sleep(WATCH);
        for guest in guests {
            wait_until("offloading has come to rest", || {
                thread::sleep(Duration::from_secs(2));
                let json = guest.run("swapmeet status --offload --json")?;
                let Offloading { cgroups, .. } = serde_json::from_str(&json)?;
                Ok(cgroups.iter().all(|it| it.state != "offloading"))
            })?;
        }
        eprint!("{}", guests[0].run("swapmeet status --offload")?);
        Ok(())
    }
}
