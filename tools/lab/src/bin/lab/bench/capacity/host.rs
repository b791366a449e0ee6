//! The applications on one guest: Redis with skewed keys, and a Python service with a cold heap.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use swapmeet_lab::{Guest, Process, wait_until};

/// The cgroups of the two applications, below the root.
pub(super) const CGROUPS: [&str; 2] = ["redis", "python"];
/// A guest is thrashing if it has waited for memory for more than this much of the last minute.
const THRASHING_PERCENT: f64 = 50.0;

pub(super) struct Host<'lab> {
    pub(super) guest: &'lab Guest,
    /// Redis, and its client once that has been started.
    redis: Vec<Process<'lab>>,
    python: Option<Process<'lab>>,
}

/// A guest's counters at one moment.
pub(super) struct Reading {
    time: Instant,
    /// The reads of all swap devices, and their milliseconds.
    swap_reads: [f64; 2],
    cgroups: Vec<CgroupReading>,
}

struct CgroupReading {
    /// What is in RAM and what is in swap, without page cache.
    bytes: f64,
    major_faults: f64,
    stalled_micros: f64,
}

impl<'lab> Host<'lab> {
    /// Makes the cgroups, and starts an empty Redis.
    pub(super) fn new(guest: &'lab Guest) -> Result<Self> {
        guest.run(&format!(
            "echo 0 >/proc/sys/vm/page-cluster
             cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; mkdir {}",
            CGROUPS.join(" ")
        ))?;
        let server =
            "redis-server --port 0 --unixsocket /run/redis --save \"\" --logfile /dev/null";
        let redis = vec![spawn_in(guest, "redis", server)?];
        wait_until("Redis listens", || Ok(guest.run("ls /run")?.contains("redis")))?;
        Ok(Self { guest, redis, python: None })
    }

    /// Starts the client that stores `mib` in Redis, with values cut from `pages`, and reads them.
    pub(super) fn start_client(&mut self, pages: &Path, mib: u64, options: &str) -> Result<()> {
        let command = format!("lab-guest redis /run/redis {} {mib} {options}", pages.display());
        self.redis.push(self.guest.spawn(&command)?);
        Ok(())
    }

    pub(super) fn client(&mut self) -> Result<&mut Process<'lab>> {
        self.redis.get_mut(1).context("there is no client")
    }

    /// Tells the Python service, which is `script`, to grow to `mib`.
    pub(super) fn start_growing(&mut self, script: &Path, mib: u64) -> Result<()> {
        self.guest.run(&format!("echo {mib} >/run/goal.new; mv /run/goal.new /run/goal"))?;
        if self.python.is_none() {
            let command = format!("python3 -I {} /run/goal", script.display());
            self.python = Some(spawn_in(self.guest, "python", &command)?);
        }
        Ok(())
    }

    pub(super) fn finish_growing(&mut self, mib: u64) -> Result<()> {
        let python = self.python.as_mut().context("the service has not been started")?;
        python.line_with(&format!("has {mib} MiB")).map(drop)
    }

    /// Fails if an application has ended.
    pub(super) fn ensure_alive(&mut self) -> Result<()> {
        for process in self.redis.iter_mut().chain(&mut self.python) {
            ensure!(process.is_running(), "{process} has ended");
        }
        Ok(())
    }

    /// True if the kernel has killed a process for lack of memory, or if the guest is thrashing. A
    /// guest without swap may reread its programs for minutes before it kills one.
    pub(super) fn is_out_of_memory(&self) -> Result<bool> {
        let text = self.guest.run("cat /proc/vmstat /proc/pressure/memory")?;
        Ok(figure(&text, "oom_kill ")? > 0.0 || figure(&text, "avg60=")? > THRASHING_PERCENT)
    }

    pub(super) fn read(&self) -> Result<Reading> {
        let text = self.guest.run(&format!(
            "cat /dev/null $(ls /sys/block/zram0/stat /sys/block/ublkb0/stat 2>/dev/null); echo 0 0 0 0
             for it in {}; do
                 cd /sys/fs/cgroup/$it; echo =; cat memory.swap.current memory.stat memory.pressure
             done",
            CGROUPS.join(" ")
        ))?;
        let mut parts = text.split("=\n");
        let device = parts.next().unwrap_or_default().split_whitespace().map(str::parse);
        let device = device.collect::<Result<Vec<f64>, _>>()?;
        let cgroup = |text: &str| {
            let resident = figure(text, "\nanon ")? - figure(text, "\nswapcached ")?;
            Ok(CgroupReading {
                bytes: resident + figure(text, "")?,
                major_faults: figure(text, "\npgmajfault ")?,
                stalled_micros: figure(text, "total=")?,
            })
        };
        let cgroups = parts.map(cgroup).collect::<Result<_>>()?;
        Ok(Reading { time: Instant::now(), swap_reads: [device[0], device[3]], cgroups })
    }
}

impl Reading {
    pub(super) fn application_bytes(&self) -> f64 {
        self.cgroups.iter().map(|it| it.bytes).sum()
    }

    /// The worse application's share of time stalled since `earlier`: by PSI, or by its major
    /// faults at the swap device's mean latency, whichever is more. PSI misses most swap-ins.
    pub(super) fn stall_since(&self, earlier: &Self) -> f64 {
        let [reads, milliseconds] = [0, 1].map(|it| self.swap_reads[it] - earlier.swap_reads[it]);
        let seconds = |(now, then): (&CgroupReading, &CgroupReading)| {
            let swap_ins = (now.major_faults - then.major_faults).min(reads);
            let waited = swap_ins * milliseconds / reads.max(1.0) / 1e3;
            waited.max((now.stalled_micros - then.stalled_micros) / 1e6)
        };
        let worst = self.cgroups.iter().zip(&earlier.cgroups).map(seconds).fold(0.0, f64::max);
        worst / (self.time - earlier.time).as_secs_f64()
    }
}

fn spawn_in<'lab>(guest: &'lab Guest, cgroup: &str, command: &str) -> Result<Process<'lab>> {
    guest.spawn(&format!("sh -ec 'echo 0 >/sys/fs/cgroup/{cgroup}/cgroup.procs; exec {command}'"))
}

/// The number after the first `prefix` in `text`.
fn figure(text: &str, prefix: &str) -> Result<f64> {
    let word = text.split_once(prefix).and_then(|it| it.1.split_whitespace().next());
    Ok(word.with_context(|| format!("there is no {prefix:?} in {text}"))?.parse()?)
}
