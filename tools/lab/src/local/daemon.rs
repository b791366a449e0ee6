//! A program that stays in the foreground, on this host.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::wait_until;

/// It is killed when this is dropped.
pub struct Daemon {
    /// What it printed when it was ready.
    pub line: String,
    child: Child,
    log: NamedTempFile,
}

impl Daemon {
    /// Starts it, and waits until it is ready. If it ends instead, the error has its log.
    pub fn start(command: Command) -> Result<Self> {
        let mut daemon = Self::spawn(command)?;
        let stdout = daemon.child.stdout.take().context("there is no pipe")?;
        match BufReader::new(stdout).lines().next() {
            Some(line) => daemon.line = line?,
            None => bail!("it ended with {}: {}", daemon.wait()?, daemon.log()?),
        }
        Ok(daemon)
    }

    /// Starts one that prints no line.
    pub fn spawn(mut command: Command) -> Result<Self> {
        let log = NamedTempFile::new()?;
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.reopen()?);
        Ok(Self { line: String::new(), child: command.spawn()?, log })
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends it a signal. After `STOP` it is sure to do nothing more.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        send(self.pid(), signal)
    }

    /// Sends its worker a signal.
    pub fn signal_worker(&self, signal: Signal) -> Result<()> {
        send(self.worker()?.context("it has no worker")?, signal)
    }

    /// Ends it and its worker, as a crash of their host would.
    pub fn kill(&mut self) {
        // Each fails only where the process is gone already.
        if self.is_running() {
            let _ = self.signal(Signal::STOP).and_then(|()| self.kill_worker());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Ends its worker alone, if it has one, and waits until that has let go of its files.
    pub fn kill_worker(&self) -> Result<()> {
        let Some(worker) = self.worker()? else { return Ok(()) };
        self.signal_worker(Signal::KILL)?;
        let has_threads = |it: fs::ReadDir| it.count() > 1;
        wait_until("the worker has ended", || {
            Ok(!fs::read_dir(format!("/proc/{worker}/task")).is_ok_and(has_threads))
        })
    }

    /// The process id of its worker.
    pub fn worker(&self) -> Result<Option<u32>> {
        let is_child = |pid: &u32| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
            status.contains(&format!("\nPPid:\t{}\n", self.pid()))
        };
        let processes =
            fs::read_dir("/proc")?.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
        Ok({ processes }.find(is_child))
    }

    /// Whether it has yet to end.
    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits for its end.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_until("the daemon has ended", || Ok(!self.is_running()))?;
        Ok(self.child.wait()?)
    }

    /// Its standard error so far.
    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(&self.log)?)
    }

    /// A figure from the `status` file in `/proc` of its worker or else of itself, in bytes.
    pub fn memory(&self, field: &str) -> Result<u64> {
        let pid = self.worker()?.unwrap_or(self.pid());
        crate::memory_figure(&fs::read_to_string(format!("/proc/{pid}/status"))?, field)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            eprintln!("==> {} <==\n{}", self.line, self.log().unwrap_or_default());
        }
    }
}

/// A process runs on after `STOP` until one of its threads is scheduled, so this waits for them all.
fn send(pid: u32, signal: Signal) -> Result<()> {
    kill_process(Pid::from_raw(pid.cast_signed()).context("there is no process 0")?, signal)?;
    let can_run = |thread: fs::DirEntry| {
        let status = fs::read_to_string(thread.path().join("status")).unwrap_or_default();
        ["R", "S", "D"].iter().any(|state| status.contains(&format!("\nState:\t{state}")))
    };
    let threads = || fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    wait_until("the process has stopped", || Ok(signal != Signal::STOP || !threads().any(can_run)))
}
