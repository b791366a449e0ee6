//! Asks the daemons that serve this host's swap whether it can take more pages, and at what cost.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use anyhow::{Context, ensure};
use swapmeet_allocator::REFAULT_TIME;
use swapmeet_daemon::{RunDir, socket};
use swapmeet_protocol::{Kind, Name, Price};
use swapmeet_volume::{State, Status};

use crate::swap_list::SwapList;

const DAEMON_DEADLINE: Duration = Duration::from_secs(5);
/// The swap device's latency is averaged over about this many reads.
const LATENCY_READS: f64 = 256.0;
/// While a packed volume stores less than this, or less than one in `SAMPLE_DIVISOR` bytes of the
/// host's RAM, what its pages compress to says too little about the rest.
const MIN_SAMPLE_BYTES: u64 = 8 << 20;
const SAMPLE_DIVISOR: u64 = 256;

/// Follows the volumes that this host swaps to. A cache does not count, since it writes to a disk.
pub(crate) struct SwapMonitor {
    run_dir: RunDir,
    sample_bytes: u64,
    /// The volumes by their device's name, as in `ublkb0`.
    volumes: BTreeMap<String, Volume>,
}

struct Volume {
    name: Name,
    latency: Latency,
    /// The last status that its daemon has given.
    status: Status,
}

/// A block device's mean time for a read, with the recent reads weighing most.
#[derive(Default)]
struct Latency {
    /// The device's counters when they were last read: its reads, and their milliseconds.
    last: [u64; 2],
    /// The sums of both, with older ones faded.
    recent: [f64; 2],
}

/// The state of this host's swap to the pool.
pub(crate) struct Swap {
    /// How much can be reclaimed now, or why nothing can.
    pub(crate) room_bytes: anyhow::Result<u64>,
    pub(crate) used_bytes: u64,
    /// What the volumes hold of the pool.
    pub(crate) held_bytes: u64,
    /// The bytes of the pool that each further byte of swap takes.
    pub(crate) cost: f64,
    pub(crate) pool_price: Price,
    pub(crate) refault_time: RefaultTime,
}

/// How long a task waits for a page that is swapped in. It is at least what a donor charges for any
/// refault.
#[derive(Clone, Copy)]
pub(crate) struct RefaultTime {
    /// By the latest reads, which is what recent swap-ins have cost.
    pub(crate) recent: Duration,
    /// The same, but at most the mean of all reads, since the latest may have met an outage.
    pub(crate) usual: Duration,
}

impl SwapMonitor {
    pub(crate) fn new(run_dir: RunDir, ram_bytes: u64) -> Self {
        Self {
            run_dir,
            sample_bytes: MIN_SAMPLE_BYTES.max(ram_bytes / SAMPLE_DIVISOR),
            volumes: BTreeMap::new(),
        }
    }

    pub(crate) fn read(&mut self) -> Swap {
        let mut swap = Swap {
            room_bytes: Ok(0),
            used_bytes: 0,
            held_bytes: 0,
            cost: 0.0,
            pool_price: Price::ZERO,
            refault_time: RefaultTime { recent: REFAULT_TIME, usual: REFAULT_TIME },
        };
        swap.room_bytes = self.fill_in(&mut swap);
        swap
    }

    /// Fills in all of `swap` but its room, which it returns.
    fn fill_in(&mut self, swap: &mut Swap) -> anyhow::Result<u64> {
        let is_identified = self.identify(&SwapList::read()?);
        let mut problems = Vec::new();
        self.volumes.retain(|device, volume| {
            let is_served = volume.ask(device, &self.run_dir);
            let is_gone = matches!(is_served, Ok(false));
            problems.extend(is_served.err());
            !is_gone
        });
        for (device, volume) in &mut self.volumes {
            problems.extend(volume.add_to(swap, device, self.sample_bytes).err());
        }
        // The list is read again, since a daemon may have taken seconds to answer.
        let (list, is_ours) = (SwapList::read()?, |it: &str| self.volumes.contains_key(it));
        swap.used_bytes = list.used_bytes(is_ours);
        let room_bytes = list.room_bytes(is_ours).or_else(|error| is_identified.and(Err(error)));
        problems.into_iter().next().map_or(room_bytes, Err)
    }

    /// Finds the volume behind each ublk device in `list`. Fails if a device is left unknown that
    /// may belong to a daemon which does not answer.
    fn identify(&mut self, list: &SwapList) -> anyhow::Result<()> {
        let devices = list.devices();
        self.volumes.retain(|device, _| devices.contains(device.as_str()));
        if self.volumes.len() == devices.len() {
            return Ok(());
        }
        let mut silence = None;
        for report in socket::report_all(&self.run_dir, |error| silence = Some(error))? {
            let device = report.device.trim_start_matches("/dev/");
            if report.kind != Kind::Cache && devices.contains(device) {
                let volume = Volume {
                    name: report.name,
                    latency: Latency::default(),
                    status: report.status,
                };
                self.volumes.entry(device.to_owned()).or_insert(volume);
            }
        }
        silence.filter(|_| self.volumes.len() < devices.len()).map_or(Ok(()), Err)
    }
}

impl Volume {
    /// Updates the volume's status. Returns false if no daemon serves it as `device` any more.
    fn ask(&mut self, device: &str, run_dir: &RunDir) -> anyhow::Result<bool> {
        let report = socket::report(run_dir, &self.name, DAEMON_DEADLINE)?;
        let report =
            report.filter(|it| it.device == format!("/dev/{device}") && it.kind != Kind::Cache);
        Ok(report.map(|report| self.status = report.status).is_some())
    }

    /// Adds the volume's figures to `swap`. Fails if the volume should get no more pages now.
    fn add_to(&mut self, swap: &mut Swap, device: &str, sample_bytes: u64) -> anyhow::Result<()> {
        let (latency, RefaultTime { recent, usual }) =
            (self.latency.update(device)?, swap.refault_time);
        let usual = usual.max(latency.min(self.latency.overall()));
        swap.refault_time = RefaultTime { recent: recent.max(latency), usual };
        let Self { name, status, .. } = self;
        swap.held_bytes += status.held_bytes;
        swap.cost = swap.cost.max(marginal_cost(status, sample_bytes));
        // A daemon of the first release does not give the price.
        swap.pool_price = swap.pool_price.max(Price::new(status.pool_price.unwrap_or(0.0)));
        let reason = status.reason.as_deref().unwrap_or_default();
        ensure!(status.state == State::Healthy, "{name} is {}: {reason}", status.state);
        ensure!(
            !status.packed.as_ref().is_some_and(|it| it.pool_is_full),
            "the pool has no room for {name} to grow. Lend more"
        );
        Ok(())
    }
}

/// The bytes of the pool that each further byte in a volume takes. It is 0 until a packed volume
/// stores `sample_bytes`, so that offloading provides that sample.
fn marginal_cost(status: &Status, sample_bytes: u64) -> f64 {
    match &status.packed {
        None => status.copies.into(),
        Some(_) if status.written_bytes < sample_bytes => 0.0,
        Some(packed) => packed.marginal_cost,
    }
}

impl Latency {
    fn update(&mut self, device: &str) -> anyhow::Result<Duration> {
        let path = format!("/sys/block/{device}/stat");
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        let figures = Vec::from_iter(text.split_whitespace().map_while(|it| it.parse().ok()));
        let [reads, _, _, milliseconds, ..] = figures[..] else {
            anyhow::bail!("cannot understand {path}");
        };
        Ok(self.add([reads, milliseconds]))
    }

    fn overall(&self) -> Duration {
        mean(self.last.map(|it| it as f64))
    }

    fn add(&mut self, counters: [u64; 2]) -> Duration {
        let new = [0, 1].map(|it| counters[it].saturating_sub(self.last[it]) as f64);
        let weight = (-new[0] / LATENCY_READS).exp();
        (self.last, self.recent) = (counters, [0, 1].map(|it| self.recent[it] * weight + new[it]));
        mean(self.recent)
    }
}

fn mean([reads, milliseconds]: [f64; 2]) -> Duration {
    Duration::try_from_secs_f64(milliseconds / reads / 1000.0).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latency_follows_the_recent_reads_and_stays_while_there_are_none() {
        let mut latency = Latency::default();
        let micros = [[0, 0], [1000, 200], [1000, 200], [5000, 20_200]]
            .map(|counters| latency.add(counters).as_micros().next_multiple_of(10));
        assert_eq!(micros, [0, 200, 200, 5000]);
    }
}
