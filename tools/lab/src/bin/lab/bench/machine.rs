//! A machine that block devices are compared on: a guest of the lab, or a real one.
//!
//! Each step that changes the machine first appends its undo command to a script on that machine.
//! So if a run is cut short, the next run cleans up after it.

use std::fs::File;
use std::io::{Seek, Write};
use std::net::IpAddr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use swapmeet_lab::{Guest, text_of, wait_until};

/// The working directory of every script, which also holds the undo script.
const DIRECTORY: &str = "/run/swapmeet-bench";
/// Where the programs are copied to. They cannot go in `/run`, which may be mounted `noexec`.
const PROGRAMS: &str = "/usr/local/lib/swapmeet-bench";
const TICKS_PER_SECOND: f64 = 100.0;
/// The command that prints the line for [`busy_seconds`].
pub(super) const CPU_LINE: &str = "head -n 1 /proc/stat";

pub(super) struct Machine<'lab> {
    access: Access<'lab>,
    /// The machine's address on the network under test. The borrower's is not used.
    pub(super) address: IpAddr,
}

/// How the borrower reaches the donors' memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Network {
    Rdma,
    Tcp,
}

impl Network {
    /// The transport's name, which is the same to swapmeet and to NVMe-oF.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
        }
    }
}

/// How commands reach a machine.
enum Access<'lab> {
    Guest(&'lab Guest),
    Local,
    Ssh,
}

impl<'lab> Machine<'lab> {
    pub(super) fn guest(guest: &'lab Guest) -> Self {
        Self { access: Access::Guest(guest), address: guest.ipv4().into() }
    }

    /// Prepares a real machine, and copies `programs` to it: the donor at `address`, over ssh, or
    /// this host if `address` is `None`.
    pub(super) fn real(address: Option<IpAddr>, programs: &Path) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "--donors needs root. Use sudo");
        let access = if address.is_some() { Access::Ssh } else { Access::Local };
        let machine = Self { access, address: address.unwrap_or([127, 0, 0, 1].into()) };
        eprintln!("Copying the programs to {}.", machine.address);
        machine.clean_up()?;
        machine.change(&format!("mkdir -p {PROGRAMS}"), &format!("rm -r {PROGRAMS}"))?;
        for name in ["memserver", "swapmeet", "lab-guest"] {
            let mut copy =
                machine.shell(&format!("cd {PROGRAMS} && cat >{name} && chmod +x {name}"));
            text_of(copy.stdin(File::open(programs.join(name))?))?;
        }
        Ok(machine)
    }

    /// Runs a shell script, and returns its standard output. Fails at the first command that fails.
    pub(super) fn run(&self, script: &str) -> Result<String> {
        let script = format!(
            "umask 077; mkdir -p {DIRECTORY}; cd {DIRECTORY}; PATH={PROGRAMS}:$PATH
             export SWAPMEET_CONFIG=/dev/null\n{script}"
        );
        if let Access::Guest(guest) = self.access {
            return guest.run(&script);
        }
        // Pass the script on standard input. It may hold the pool's key, which must not show in the
        // process list.
        let mut file = tempfile::tempfile()?;
        write!(file, "{{ {script}\n}} </dev/null").and_then(|()| file.rewind())?;
        text_of(self.shell("sh -es").stdin(file)).with_context(|| format!("on {}", self.address))
    }

    /// Runs a shell script that prints JSON, and parses that.
    pub(super) fn json<T: DeserializeOwned>(&self, script: &str) -> Result<T> {
        let output = self.run(script)?;
        serde_json::from_str(&output).with_context(|| format!("`{script}` printed {output}"))
    }

    /// Has the kernel's setting in `file` put back to its present value when the benchmark is over.
    pub(super) fn restore_later(&self, file: &str) -> Result<()> {
        self.run(&format!("echo \"echo $(cat {file}) >{file}\" >>undo")).map(drop)
    }

    /// Runs `script` now, and records `undo` to be run when the benchmark is over.
    pub(super) fn change(&self, script: &str, undo: &str) -> Result<String> {
        self.run(&format!("cat >>undo <<'END'\n{undo}\nEND\n{script}"))
    }

    /// Starts a daemon, and returns its process id and its first line that has `words`.
    pub(super) fn start(&self, name: &str, command: &str, words: &str) -> Result<(u32, String)> {
        // Identify the daemon by its output file too, since its pid may have been reused by the
        // time that it is to be stopped.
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

    fn clean_up(&self) -> Result<String> {
        self.run(&format!("touch undo; tac undo >steps; sh steps || :; rm -r {DIRECTORY}"))
    }

    fn shell(&self, command: &str) -> Command {
        let mut shell = Command::new(if matches!(self.access, Access::Ssh) { "ssh" } else { "sh" });
        match self.access {
            Access::Ssh => shell.args(["-o", "BatchMode=yes", &format!("root@{}", self.address)]),
            Access::Local | Access::Guest(_) => shell.arg("-c"),
        };
        shell.arg(command);
        shell
    }
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        if !matches!(self.access, Access::Guest(_))
            && let Err(error) = self.clean_up()
        {
            eprintln!("warning: {error:#}. The steps that are left are in {DIRECTORY}/undo");
        }
    }
}

/// The total busy time of all CPUs in seconds, from the first line of `/proc/stat`.
pub(super) fn busy_seconds(line: &str) -> f64 {
    const IDLE_AND_IOWAIT: [usize; 2] = [3, 4];
    let ticks = line.split_whitespace().skip(1).take(7).enumerate();
    let busy = ticks.filter(|(field, _)| !IDLE_AND_IOWAIT.contains(field));
    busy.filter_map(|(_, ticks)| ticks.parse::<f64>().ok()).sum::<f64>() / TICKS_PER_SECOND
}

/// A process's CPU time in seconds, from the text of its `/proc/PID/stat`.
pub(super) fn process_seconds(stat: &str) -> f64 {
    let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
    fields.skip(11).take(2).filter_map(|it| it.parse::<f64>().ok()).sum::<f64>() / TICKS_PER_SECOND
}
