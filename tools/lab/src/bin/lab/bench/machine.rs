//! A machine that the RDMA benchmark runs on: a guest of the lab, or a real one.
//!
//! Each step that changes it first notes how to undo that, in a script on the machine itself. So a
//! run that is cut short is cleared up by the next.

use std::fs::File;
use std::io::{Seek, Write};
use std::net::IpAddr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use swapmeet_lab::{Guest, text_of, wait_until};

/// Scripts start here.
const DIRECTORY: &str = "/run/swapmeet-bench";
/// `/run` may forbid programs.
const PROGRAMS: &str = "/usr/local/lib/swapmeet-bench";
const TICKS_PER_SECOND: f64 = 100.0;

pub(super) struct Machine<'lab> {
    way: Way<'lab>,
    /// On the RDMA network. The borrower needs none.
    pub(super) address: IpAddr,
}

enum Way<'lab> {
    Guest(&'lab Guest),
    Here,
    Ssh,
}

impl<'lab> Machine<'lab> {
    pub(super) fn guest(guest: &'lab Guest) -> Self {
        Self { way: Way::Guest(guest), address: guest.ipv4().into() }
    }

    /// The donor at `address`, or else this host. It gets copies of `programs`.
    pub(super) fn real(address: Option<IpAddr>, programs: &Path) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "--donors needs root. Use sudo");
        let way = if address.is_some() { Way::Ssh } else { Way::Here };
        let machine = Self { way, address: address.unwrap_or([127, 0, 0, 1].into()) };
        eprintln!("Copying the programs to {}.", machine.address);
        machine.clear_up()?;
        machine.change(&format!("mkdir -p {PROGRAMS}"), &format!("rm -r {PROGRAMS}"))?;
        for name in ["memserver", "swapmeet", "lab-guest"] {
            let mut copy =
                machine.shell(&format!("cd {PROGRAMS} && cat >{name} && chmod +x {name}"));
            text_of(copy.stdin(File::open(programs.join(name))?))?;
        }
        Ok(machine)
    }

    /// Runs a script that must succeed, line by line, and returns its standard output.
    pub(super) fn run(&self, script: &str) -> Result<String> {
        let script = format!(
            "umask 077; mkdir -p {DIRECTORY}; cd {DIRECTORY}; PATH={PROGRAMS}:$PATH
             export SWAPMEET_CONFIG=/dev/null\n{script}"
        );
        if let Way::Guest(guest) = self.way {
            return guest.run(&script);
        }
        // It may hold the key, which must stay out of the list of processes.
        let mut file = tempfile::tempfile()?;
        write!(file, "{{ {script}\n}} </dev/null").and_then(|()| file.rewind())?;
        text_of(self.shell("sh -es").stdin(file)).with_context(|| format!("on {}", self.address))
    }

    /// Runs `script`, and `undo` when the benchmark is over.
    pub(super) fn change(&self, script: &str, undo: &str) -> Result<String> {
        self.run(&format!("cat >>undo <<'END'\n{undo}\nEND\n{script}"))
    }

    /// Starts a daemon, and returns its process id and its first line that has `words`.
    pub(super) fn start(&self, name: &str, command: &str, words: &str) -> Result<(u32, String)> {
        // By the time that it is to be stopped, its number may be another's.
        let is_alive = format!("[ /proc/$(cat {name}.pid)/fd/1 -ef {name}.out ]");
        let pid = self.change(
            &format!("{{ setsid {command} & }} >{name}.out 2>{name}.log; echo $! | tee {name}.pid"),
            &format!("{is_alive} && kill $(cat {name}.pid); while {is_alive}; do sleep 0.2; done"),
        )?;
        let mut line = None;
        wait_until(&format!("{name} is ready"), || {
            let output = self
                .run(&format!("{is_alive} || {{ cat {name}.log >&2; exit 1; }}; cat {name}.out"))?;
            line = output.lines().find(|line| line.contains(words)).map(str::to_owned);
            Ok(line.is_some())
        })?;
        Ok((pid.trim().parse()?, line.unwrap_or_default()))
    }

    fn clear_up(&self) -> Result<String> {
        self.run(&format!("touch undo; tac undo >steps; sh steps || :; rm -r {DIRECTORY}"))
    }

    fn shell(&self, command: &str) -> Command {
        let mut shell = Command::new(if matches!(self.way, Way::Ssh) { "ssh" } else { "sh" });
        match self.way {
            Way::Ssh => shell.args(["-o", "BatchMode=yes", &format!("root@{}", self.address)]),
            Way::Here | Way::Guest(_) => shell.arg("-c"),
        };
        shell.arg(command);
        shell
    }
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        if !matches!(self.way, Way::Guest(_))
            && let Err(error) = self.clear_up()
        {
            eprintln!("warning: {error:#}. The steps that are left are in {DIRECTORY}/undo");
        }
    }
}

/// For how many seconds all CPUs have been busy, by the first line of `/proc/stat`.
pub(super) fn busy_seconds(line: &str) -> f64 {
    const IDLE_AND_IOWAIT: [usize; 2] = [3, 4];
    let ticks = line.split_whitespace().skip(1).take(7).enumerate();
    let busy = ticks.filter(|(field, _)| !IDLE_AND_IOWAIT.contains(field));
    busy.filter_map(|(_, ticks)| ticks.parse::<f64>().ok()).sum::<f64>() / TICKS_PER_SECOND
}

/// The CPU time of a process, by its `/proc/PID/stat`.
pub(super) fn process_seconds(stat: &str) -> f64 {
    let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
    fields.skip(11).take(2).filter_map(|it| it.parse::<f64>().ok()).sum::<f64>() / TICKS_PER_SECOND
}
