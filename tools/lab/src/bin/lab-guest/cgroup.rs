//! Forces a cgroup's memory out to swap.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::{fs, process};

use anyhow::{Context, Result};
use swapmeet_lab::{PAGE, wait_until};

/// A cgroup that has the memory controller.
#[derive(Clone)]
pub(crate) struct Cgroup(PathBuf);

impl From<&str> for Cgroup {
    fn from(directory: &str) -> Self {
        Self(directory.into())
    }
}

impl Cgroup {
    /// Moves this process into the cgroup. Only memory that it allocates from then on counts there.
    pub(crate) fn join(&self) -> Result<()> {
        self.set("cgroup.procs", process::id().into())
    }

    /// Swaps half of the cgroup's memory out, and keeps the cgroup to the other half.
    pub(crate) fn halve(&self) -> Result<()> {
        let half = self.resident_bytes()? / 2;
        self.reclaim_to(half)?;
        self.limit(half)
    }

    /// Makes the cgroup swap to stay within `bytes`. The limit is `memory.high`, because at
    /// `memory.max` the kernel may kill a process whose swap is slow.
    pub(crate) fn limit(&self, bytes: u64) -> Result<()> {
        self.set("memory.high", bytes)
    }

    /// Swaps the cgroup's memory out until at most `bytes` are left in RAM. That takes several
    /// passes, since a pass cannot free the pages that are still being written.
    pub(crate) fn reclaim_to(&self, bytes: u64) -> Result<()> {
        wait_until("the cgroup's memory is swapped out", || {
            let excess = bytes_to_reclaim(self.resident_bytes()?, bytes);
            match fs::write(self.0.join("memory.reclaim"), excess.to_string()) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error.into()),
                _ => Ok(self.resident_bytes()? <= bytes),
            }
        })
    }

    fn resident_bytes(&self) -> Result<u64> {
        Ok(fs::read_to_string(self.0.join("memory.current"))?.trim().parse()?)
    }

    fn set(&self, file: &str, value: u64) -> Result<()> {
        let path = self.0.join(file);
        fs::write(&path, value.to_string())
            .with_context(|| format!("cannot write to {}", path.display()))
    }
}

/// What to ask of `memory.reclaim`. The kernel rounds a request down to whole pages, so a request
/// for the last part of a page would never reach the target.
fn bytes_to_reclaim(resident_bytes: u64, target_bytes: u64) -> u64 {
    resident_bytes.saturating_sub(target_bytes).next_multiple_of(PAGE as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_page_too_many_asks_for_a_whole_page() {
        let half = 2113 * 4096 / 2;
        assert_eq!([1056, 1057].map(|pages| bytes_to_reclaim(pages * 4096, half)), [0, 4096]);
    }
}
