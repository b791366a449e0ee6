//! Follows one cgroup that was asked for, through the stops and restarts of its unit.
//!
//! ```text
//! closed ──it exists, and passes the checks──▶ open
//!    ▲───────it is removed, or a check or a read fails──┘
//! ```
//!
//! All that is known of a cgroup is dropped when it closes.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use swapmeet_allocator::{Activity, Offload, Scan, Usage};

use crate::cgroup::{Cgroup, Figures};
use crate::name::{CgroupName, NotRunning};
use crate::report::{CgroupReport, CgroupState};
use crate::swap::RefaultTime;
use crate::{daemons, idle_pages};

const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// A cgroup whose own settings let it swap out less than this is left alone.
const MIN_ALLOWANCE_BYTES: u64 = 1 << 20;
const UNMOVABLE: &str = "the kernel has not swapped its idle pages out, and will be asked again later. \
                         They may be pinned, or vm.swappiness may be 0";

pub(crate) struct Member {
    name: CgroupName,
    budget: f64,
    /// The open cgroup, or why it is closed and when to try again.
    state: Result<Open, (String, Instant)>,
}

struct Open {
    cgroup: Cgroup,
    offload: Offload,
    figures: Figures,
    /// The stall since the cgroup was opened.
    stalled: Duration,
    /// How much more the cgroup's own settings let it swap out, and which of them is the limit.
    allowance: (u64, &'static str),
}

/// What a member needs to know about its host in each round.
#[derive(Clone, Copy)]
pub(crate) struct Conditions {
    /// The whole host's swap-ins in the last few seconds.
    pub(crate) recent_swap_ins: u64,
    pub(crate) refault_time: RefaultTime,
    /// False while there is no swap to offload to. A scan would then slow the cgroup for nothing.
    pub(crate) should_scan: bool,
}

/// Says for each of `names` whether it can be offloaded along with the others, and if so, which of
/// its own settings keeps it from that for now. A stopped unit gives [`NotRunning`].
pub fn check(names: &[CgroupName]) -> Vec<anyhow::Result<Option<String>>> {
    let mut taken = Vec::new();
    let check = |name| {
        let cgroup = open_cgroup(name, &taken)?;
        taken.push(cgroup.dir().into());
        cgroup.allowance().map(explain_limit)
    };
    names.iter().map(check).collect()
}

/// Why a cgroup with this [allowance](Cgroup::allowance) is left alone. `None` if it is not.
fn explain_limit((bytes, setting): (u64, &str)) -> Option<String> {
    (bytes < MIN_ALLOWANCE_BYTES).then(|| format!("its {setting} lets no more be offloaded"))
}

/// Opens the cgroup `name`, unless it overlaps one of the cgroups `taken`.
fn open_cgroup(name: &CgroupName, taken: &[PathBuf]) -> anyhow::Result<Cgroup> {
    let dir = name.resolve()?;
    if let Some(other) = taken.iter().find(|it| it.starts_with(&dir) || dir.starts_with(it)) {
        bail!("it overlaps {other:?}, which is offloaded too. Name only one of them");
    }
    let cgroup = Cgroup::open(dir)?;
    processes_of(&cgroup).and(cgroup.figures())?;
    Ok(cgroup)
}

/// The cgroup's processes. Fails if one is swapmeet's own: pages that swap depends on, or that hold
/// another host's, must never be sent to swap.
fn processes_of(cgroup: &Cgroup) -> anyhow::Result<Vec<u32>> {
    let pids = cgroup.processes()?;
    match daemons::find(&pids) {
        None => Ok(pids),
        Some(pid) => bail!(
            "it holds one of swapmeet's own daemons, process {pid}. Name the units or cgroups \
             inside it instead, or move that daemon out"
        ),
    }
}

impl Member {
    /// Fails unless the cgroup can be offloaded, or is that of a unit which is not running.
    pub(crate) fn new(name: CgroupName, budget: f64, taken: &[PathBuf]) -> anyhow::Result<Self> {
        let mut member = Self { name, budget, state: Err((String::new(), Instant::now())) };
        match member.open(taken) {
            Err(error) if error.is::<NotRunning>() => member.close(&error),
            opened => opened.with_context(|| format!("{} cannot be offloaded", member.name))?,
        }
        Ok(member)
    }

    /// The cgroup's directory, while it is open.
    pub(crate) fn dir(&self) -> Option<&Path> {
        self.state.as_ref().ok().map(|open| open.cgroup.dir())
    }

    /// True if the cgroup is closed, and it is time to try it again.
    pub(crate) fn is_due_to_reopen(&self) -> bool {
        self.state.as_ref().is_err_and(|(_, retry_at)| Instant::now() >= *retry_at)
    }

    /// Tries to open the cgroup. `taken` are the others that are open.
    pub(crate) fn reopen(&mut self, taken: &[PathBuf]) {
        match self.open(taken) {
            Ok(()) => log::info!("{} is offloaded from now on", self.name),
            Err(error) => self.close(&error),
        }
    }

    /// Makes the scan of the cgroup's accessed bits that is due, if any.
    pub(crate) fn scan(&mut self, conditions: Conditions) {
        self.while_open(|open| open.scan(conditions));
    }

    /// Reads the cgroup's figures.
    pub(crate) fn observe(&mut self, conditions: Conditions) {
        self.while_open(|open| open.observe(conditions));
    }

    /// The cgroup's decisions, if it can be reclaimed from now.
    pub(crate) fn offload(&mut self) -> Option<&mut Offload> {
        self.state.as_mut().ok().filter(|open| !open.is_limited()).map(|open| &mut open.offload)
    }

    pub(crate) fn reclaim(&mut self, bytes: u64) {
        self.while_open(|open| open.cgroup.reclaim(bytes.min(open.allowance.0)));
    }

    /// Takes back a step of `bytes` that has been planned but is not carried out.
    pub(crate) fn skip(&mut self, bytes: u64) {
        self.offload().into_iter().for_each(|offload| offload.skip(bytes));
    }

    pub(crate) fn report(&self) -> CgroupReport {
        let report = CgroupReport { name: self.name.to_string(), ..CgroupReport::default() };
        let open = match &self.state {
            Ok(open) => open,
            Err((reason, _)) => return CgroupReport { reason: Some(reason.clone()), ..report },
        };
        let is_unmovable = open.offload.activity() == Activity::Unmovable;
        CgroupReport {
            state: match open.offload.activity() {
                _ if open.is_limited() => CgroupState::Waiting,
                Activity::Watching => CgroupState::Watching,
                Activity::Reclaiming => CgroupState::Offloading,
                Activity::AtBudget => CgroupState::AtBudget,
                Activity::AtPrice => CgroupState::AtPrice,
                Activity::Unmovable => CgroupState::Waiting,
            },
            reason: explain_limit(open.allowance).or(is_unmovable.then(|| UNMOVABLE.to_owned())),
            resident_bytes: open.figures.resident_bytes,
            offloaded_bytes: open.figures.offloaded_bytes,
            stall: open.offload.stall(),
            stalled_seconds: open.stalled.as_secs_f64(),
            price: open.offload.price().map(|price| price.seconds()),
            ..report
        }
    }

    fn open(&mut self, taken: &[PathBuf]) -> anyhow::Result<()> {
        let cgroup = open_cgroup(&self.name, taken)?;
        let (figures, allowance) = (cgroup.figures()?, cgroup.allowance()?);
        let (offload, stalled) = (Offload::new(self.budget), Duration::ZERO);
        self.state = Ok(Open { cgroup, offload, figures, stalled, allowance });
        Ok(())
    }

    fn while_open(&mut self, work: impl FnOnce(&mut Open) -> anyhow::Result<()>) {
        if let Ok(Err(error)) = self.state.as_mut().map(work) {
            self.close(&error);
        }
    }

    fn close(&mut self, error: &anyhow::Error) {
        let reason = format!("{error:#}");
        if !self.state.as_ref().is_err_and(|(old, _)| *old == reason) {
            let level = if error.is::<NotRunning>() { log::Level::Info } else { log::Level::Warn };
            log::log!(level, "waiting for {}: {reason}", self.name);
        }
        self.state = Err((reason, Instant::now() + RETRY_INTERVAL));
    }
}

impl Open {
    fn is_limited(&self) -> bool {
        self.allowance.0 < MIN_ALLOWANCE_BYTES
    }

    fn observe(&mut self, conditions: Conditions) -> anyhow::Result<()> {
        let allowance = self.cgroup.allowance();
        let earlier = std::mem::replace(&mut self.figures, self.cgroup.figures()?);
        self.allowance = allowance?;
        let Figures { anonymous_bytes, shared_bytes, swapped_bytes, major_faults, stalled, .. } =
            self.figures;
        // PSI misses most swap-ins: it counts a wait only for a page that the kernel had lately
        // seen in use. The cgroup's major faults include first reads of files, so they count only
        // as far as the host has swapped pages in.
        let swap_ins =
            major_faults.saturating_sub(earlier.major_faults).min(conditions.recent_swap_ins);
        let waited =
            conditions.refault_time.recent.saturating_mul(swap_ins.try_into().unwrap_or(u32::MAX));
        self.stalled += waited.max(stalled.saturating_sub(earlier.stalled));
        let resident_bytes = anonymous_bytes + shared_bytes;
        let usage = Usage { resident_bytes, swapped_bytes, stalled: self.stalled };
        self.offload.observe(usage, Instant::now());
        Ok(())
    }

    fn scan(&mut self, conditions: Conditions) -> anyhow::Result<()> {
        let start = Instant::now();
        match self.offload.next_scan(start).filter(|_| conditions.should_scan && !self.is_limited())
        {
            Some(Scan::Clear) => {
                idle_pages::clear_accessed_bits(&processes_of(&self.cgroup)?)?;
                self.offload.cleared(start, Instant::now());
            }
            Some(Scan::Count) => {
                let pids = processes_of(&self.cgroup)?;
                let idle_bytes = idle_pages::count_idle_bytes(&pids, self.figures.shared_bytes)?;
                self.offload.counted(
                    idle_bytes,
                    conditions.refault_time.usual,
                    start,
                    Instant::now(),
                );
            }
            None => {}
        }
        Ok(())
    }
}
