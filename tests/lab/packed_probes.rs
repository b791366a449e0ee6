//! What the scenarios of packed volumes see of a guest's swap, and do to its daemon.

use anyhow::{Context, Result};
use swapmeet_lab::{Guest, PAGE, Served, wait_until};

/// The sums over a guest's `/proc/swaps`.
#[derive(Debug, Default)]
pub(crate) struct SwapAreas {
    pub(crate) count: usize,
    /// The size of the areas, with their headers.
    pub(crate) offered_bytes: u64,
    pub(crate) used_bytes: u64,
}

pub(crate) fn swap_areas(guest: &Guest) -> Result<SwapAreas> {
    let mut sums = SwapAreas::default();
    for line in guest.run("cat /proc/swaps")?.lines().skip(1) {
        let bytes = |column| -> Result<u64> {
            let kib = line.split_whitespace().nth(column).context("a column is missing")?;
            Ok(kib.parse::<u64>()? << 10)
        };
        sums.count += 1;
        sums.offered_bytes += bytes(2)? + PAGE as u64;
        sums.used_bytes += bytes(3)?;
    }
    Ok(sums)
}

/// Kills the volume's worker, and waits until a new one answers.
pub(crate) fn kill_the_worker(volume: &Served) -> Result<()> {
    let worker = volume.status()?.worker_pid;
    volume.borrower.run(&format!("kill -9 {worker}"))?;
    wait_until("there is a new worker", || {
        Ok(volume.status().is_ok_and(|status| status.worker_pid != worker))
    })
}
