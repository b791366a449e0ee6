//! The kinds of swap that are compared, and how each is set up on all the guests.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use swapmeet_lab::{Guest, Lab, MIB, Offloading, Pool};

use super::host::CGROUPS;

/// How long offloading is given for memory that has just been added.
const SETTLING_TIME: Duration = Duration::from_secs(240);
const POLL_INTERVAL: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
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

    /// Waits until each of `guests` has offloaded the Python service's new pages, or has paused.
    pub(super) fn settle(self, guests: &[&Guest]) -> Result<()> {
        let mut waiting = Vec::from_iter(guests.iter().map(|it| (it, false)));
        let deadline = Instant::now() + SETTLING_TIME;
        while self == Self::Packed && !waiting.is_empty() && Instant::now() < deadline {
            thread::sleep(POLL_INTERVAL);
            for (guest, has_begun) in std::mem::take(&mut waiting) {
                let json = guest.run("swapmeet status --offload --json")?;
                let Offloading { paused, freed_bytes, held_bytes, cgroups, .. } =
                    serde_json::from_str(&json)?;
                let is_offloading = cgroups.last().is_some_and(|it| it.state == "offloading");
                if paused.is_some_and(|it| it.contains("no room")) || has_begun && !is_offloading {
                    let [freed, held] = [freed_bytes, held_bytes].map(|it| it / MIB);
                    eprintln!(
                        "{} has freed {freed} MiB, and holds {held} MiB of the pool.",
                        guest.name()
                    );
                } else {
                    waiting.push((guest, has_begun || is_offloading));
                }
            }
        }
        Ok(())
    }
}
