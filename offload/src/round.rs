//! One round of offloading: reads the host, its swap and the cgroups, and reclaims as planned.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::bail;
use swapmeet_allocator::{Ask, HostMemory, Shortage, Terms, plan_reclaim};
use swapmeet_daemon::RunDir;
use swapmeet_host::memory;
use swapmeet_host::pressure::MemoryMonitor;
use swapmeet_protocol::Price;

use crate::daemons;
use crate::member::{Conditions, Member};
use crate::name::CgroupName;
use crate::report::Report;
use crate::swap::{Swap, SwapMonitor};

/// How often the host is searched for a memserver.
const DONOR_CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// The host's swap-ins count as recent for this many rounds. A cgroup's own counters may be two
/// seconds behind the host's.
const RECENT_ROUNDS: usize = 5;
/// A host with less than one in this many bytes available values RAM above any price. That is a
/// little sooner than a donor, by default, begins to take back what it has lent.
const SHORT_DIVISOR: u64 = 8;
/// How long the reclaim of one round may take before the figures that it is based on are too old.
const RECLAIM_DEADLINE: Duration = Duration::from_secs(2);
/// A round begins no further scan once its scans have taken this long.
const SCAN_TIME: Duration = Duration::from_millis(500);

/// All that the daemon knows from one round to the next.
pub(crate) struct Rounds {
    budget: f64,
    members: Vec<Member>,
    /// The index of the member whose turn it is to be scanned.
    next_to_scan: usize,
    swap: SwapMonitor,
    memory: MemoryMonitor,
    shortage: Shortage,
    ask: Ask,
    /// Whether a memserver runs here, and when that was found out.
    is_donor: (bool, Instant),
    /// The host's total of swap-ins in each of the recent rounds, the oldest first.
    swap_ins: VecDeque<u64>,
}

impl Rounds {
    /// Fails if any of `names` is wrong, or cannot be offloaded.
    pub(crate) fn new(names: &[CgroupName], budget: f64, run_dir: RunDir) -> anyhow::Result<Self> {
        let mut rounds = Self {
            budget,
            members: Vec::new(),
            next_to_scan: 0,
            swap: SwapMonitor::new(run_dir, memory::total_bytes()?),
            memory: MemoryMonitor::of_host()?,
            shortage: Shortage::default(),
            ask: Ask::default(),
            is_donor: (daemons::is_donor(), Instant::now()),
            swap_ins: VecDeque::new(),
        };
        for (index, name) in names.iter().enumerate() {
            if !names[..index].contains(name) {
                rounds.members.push(Member::new(name.clone(), budget, &rounds.open_dirs())?);
            }
        }
        Ok(rounds)
    }

    /// Runs one round, which blocks for as long as the kernel takes to reclaim.
    pub(crate) fn run(&mut self) -> anyhow::Result<Report> {
        for index in 0..self.members.len() {
            if self.members[index].is_due_to_reopen() {
                let taken = self.open_dirs();
                self.members[index].reopen(&taken);
            }
        }
        let swap = self.swap.read();
        let memory = self.memory.read()?;
        let terms = self.terms(memory, &swap);
        let conditions = Conditions {
            recent_swap_ins: self.count_swap_ins(memory.swap_ins),
            refault_time: swap.refault_time,
            should_scan: swap.room_bytes.is_ok() && terms.highest_price().is_some(),
        };
        let start = Instant::now();
        self.members.iter_mut().for_each(|member| member.observe(conditions));
        let Swap { room_bytes, used_bytes, held_bytes, .. } = swap;
        let reclaimed = room_bytes.and_then(|bytes| self.reclaim(&terms, bytes, start));
        scan_in_turn(&mut self.next_to_scan, &mut self.members, |member| {
            let start = Instant::now();
            member.scan(conditions);
            start.elapsed()
        });

        let cgroups = Vec::from_iter(self.members.iter().map(Member::report));
        // A cgroup's swap may also be on a disk, where the kernel has put it for other reasons.
        let freed_bytes = cgroups.iter().map(|it| it.offloaded_bytes).sum::<u64>().min(used_bytes);
        Ok(Report {
            paused: reclaimed.err().map(|error| format!("{error:#}")),
            stall_budget: self.budget,
            freed_bytes,
            held_bytes,
            saved_bytes: freed_bytes.cast_signed().saturating_sub_unsigned(held_bytes),
            highest_price: terms.highest_price().map(Price::seconds),
            cgroups,
        })
    }

    /// Reclaims up to `room_bytes`, going by figures that were read at `start`. Fails if no pages
    /// are worth offloading on these `terms`.
    fn reclaim(&mut self, terms: &Terms, room_bytes: u64, start: Instant) -> anyhow::Result<()> {
        if terms.highest_price().is_none() {
            bail!(
                "each byte of swap takes a byte of the pool or more, so the cluster would gain no \
                 memory. Use --layout packed, on more donors, for pages that compress"
            );
        } else if start.elapsed() > RECLAIM_DEADLINE {
            return Ok(());
        }
        let members = self.members.iter_mut().enumerate();
        let (indices, mut offloads): (Vec<_>, Vec<_>) =
            members.filter_map(|(index, member)| Some((index, member.offload()?))).unzip();
        for (chosen, bytes) in plan_reclaim(&mut offloads, terms, room_bytes, Instant::now()) {
            if start.elapsed() <= RECLAIM_DEADLINE {
                self.members[indices[chosen]].reclaim(bytes);
            } else {
                self.members[indices[chosen]].skip(bytes);
            }
        }
        Ok(())
    }

    /// Values the host's RAM as a donor does, whether or not it is one.
    fn terms(&mut self, memory: HostMemory, swap: &Swap) -> Terms {
        let now = Instant::now();
        if let Some(pressure) = self.shortage.observe(memory, now) {
            self.ask.observe(pressure);
        }
        if now >= self.is_donor.1 + DONOR_CHECK_INTERVAL {
            self.is_donor = (daemons::is_donor(), now);
        }
        let is_short = memory.available_bytes < memory.total_bytes / SHORT_DIVISOR;
        let ask = if is_short { Price::FIRM } else { self.ask.price() };
        Terms { ask, pool_price: swap.pool_price, cost: swap.cost, is_donor: self.is_donor.0 }
    }

    /// The pages that the host has swapped in lately, given its `total` now.
    fn count_swap_ins(&mut self, total: u64) -> u64 {
        self.swap_ins.push_back(total);
        let oldest = self.swap_ins[0];
        if self.swap_ins.len() > RECENT_ROUNDS {
            self.swap_ins.pop_front();
        }
        total.saturating_sub(oldest)
    }

    fn open_dirs(&self) -> Vec<PathBuf> {
        self.members.iter().filter_map(Member::dir).map(PathBuf::from).collect()
    }
}

/// Calls `scan` for the `members` from `next` on, until the times that it returns add up to
/// `SCAN_TIME`. A scan of a large cgroup takes seconds. If one round made all that are due, the
/// first counts would be out of date before any reclaim could use them.
fn scan_in_turn<M>(next: &mut usize, members: &mut [M], mut scan: impl FnMut(&mut M) -> Duration) {
    let mut time = Duration::ZERO;
    for _ in 0..members.len() {
        time += scan(&mut members[*next]);
        *next = (*next + 1) % members.len();
        if time >= SCAN_TIME {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_scan_is_the_last_of_its_round_and_every_member_gets_its_turn() {
        let (mut next, mut members) = (0, [("a", 0), ("b", 3), ("c", 3), ("d", 0)]);
        let rounds = [(); 4].map(|()| {
            let mut scanned = String::new();
            scan_in_turn(&mut next, &mut members, |&mut (name, seconds)| {
                scanned += name;
                Duration::from_secs(seconds)
            });
            scanned
        });
        assert_eq!(rounds, ["ab", "c", "dab", "c"]);
    }
}
