//! Starts services in cgroups, and reads what the kernel and `swapmeet offload` say about them.

use anyhow::{Context, Result};
use swapmeet_lab::{Guest, Offloading, Process, wait_until};

/// `lab-guest service` in a cgroup of the same name, below the root.
pub(crate) struct Service<'lab> {
    guest: &'lab Guest,
    name: &'static str,
    pub(crate) process: Process<'lab>,
}

impl<'lab> Service<'lab> {
    /// Starts the service, and waits until it has filled its memory.
    pub(crate) fn start(guest: &'lab Guest, name: &'static str, options: &str) -> Result<Self> {
        let mut process = guest.spawn(&format!(
            "sh -ec 'cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control
                     mkdir -p {name} /run/{name}; rm -f /run/{name}/*; echo 0 >{name}/cgroup.procs
                     exec lab-guest service /run/{name} {options}'"
        ))?;
        process.line_with("ready")?;
        Ok(Self { guest, name, process })
    }

    /// What the cgroup has in swap and not in RAM, according to the kernel.
    pub(crate) fn offloaded_bytes(&self) -> Result<u64> {
        let swapped: u64 = self.read("memory.swap.current")?.trim().parse()?;
        Ok(swapped.saturating_sub(self.figure("swapcached")?))
    }

    /// A figure of the cgroup's `memory.stat`.
    pub(crate) fn figure(&self, name: &str) -> Result<u64> {
        let stat = self.read("memory.stat")?;
        let value = stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        Ok(value.with_context(|| format!("there is no {name}"))?.parse()?)
    }

    /// The cgroup's total stall according to PSI, in microseconds.
    pub(crate) fn stalled_micros(&self) -> Result<u64> {
        let text = self.read("memory.pressure")?;
        let total = text.split_whitespace().find_map(|it| it.strip_prefix("total="));
        Ok(total.context("PSI has no total")?.parse()?)
    }

    pub(crate) fn double_the_hot_pages(&self) -> Result<()> {
        self.guest.run(&format!("touch /run/{}/double", self.name)).map(drop)
    }

    /// Has the service check all its pages, and end.
    pub(crate) fn verify(mut self) -> Result<()> {
        self.guest.run(&format!("touch /run/{}/stop", self.name))?;
        self.process.succeed().map(drop)
    }

    fn read(&self, file: &str) -> Result<String> {
        self.guest.run(&format!("cat /sys/fs/cgroup/{}/{file}", self.name))
    }
}

/// Runs `swapmeet offload WORDS`, and waits until it is ready.
pub(crate) fn start_offloading<'lab>(guest: &'lab Guest, words: &str) -> Result<Process<'lab>> {
    let mut daemon = guest.spawn(&format!("swapmeet offload {words}"))?;
    daemon.line_with("offloading")?;
    Ok(daemon)
}

pub(crate) fn offloading(guest: &Guest) -> Result<Offloading> {
    Ok(serde_json::from_str(&guest.run("swapmeet status --offload --json")?)?)
}

pub(crate) fn wait_for_pause(guest: &Guest, words: &str) -> Result<()> {
    wait_until(&format!("offloading is paused because of {words:?}"), || {
        Ok(offloading(guest)?.paused.is_some_and(|reason| reason.contains(words)))
    })
}

/// Waits until the first cgroup is in `state`.
pub(crate) fn wait_for_state(guest: &Guest, state: &str) -> Result<()> {
    wait_until(&format!("the cgroup is {state}"), || {
        Ok(offloading(guest)?.cgroups[0].state == state)
    })
}

/// The swap that is in use on the whole guest.
pub(crate) fn swapped_bytes(guest: &Guest) -> Result<u64> {
    let figure = |name| guest.memory_figure("/proc/meminfo", name);
    Ok(figure("SwapTotal")? - figure("SwapFree")?)
}
