//! Starts, signals and inspects a daemon that runs as a child process on this host.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::wait_until;

/// A running daemon, such as `memserver` or `swapmeet attach`. Dropping this kills it. A `swapmeet`
/// daemon has a child process, its *worker*, which serves the volume.
pub struct Daemon {
    /// The line that the daemon printed when it was ready, such as its address or URI.
    pub line: String,
    child: Child,
    log: NamedTempFile,
}

impl Daemon {
    /// Starts a daemon, and waits for its first line of output, which means that it is ready. If
    /// the daemon ends instead, the error includes its log.
    pub fn start(command: Command) -> Result<Self> {
        let mut daemon = Self::spawn(command)?;
        let stdout = daemon.child.stdout.take().context("there is no pipe")?;
        match BufReader::new(stdout).lines().next() {
            Some(line) => daemon.line = line?,
            None => bail!("it ended with {}: {}", daemon.wait()?, daemon.log()?),
        }
        Ok(daemon)
    }

    /// Starts a daemon without waiting, for a program that prints no line when it is ready.
    pub fn spawn(mut command: Command) -> Result<Self> {
        let log = NamedTempFile::new()?;
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.reopen()?);
        Ok(Self { line: String::new(), child: command.spawn()?, log })
    }

    /// The daemon's process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends the daemon a signal. For `STOP`, waits until all its threads have stopped.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        send(self.pid(), signal)
    }

    /// Sends the daemon's worker process a signal.
    pub fn signal_worker(&self, signal: Signal) -> Result<()> {
        send(self.worker()?.context("it has no worker")?, signal)
    }

    /// Kills the daemon and its worker, as a crash of their host would.
    pub fn kill(&mut self) {
        // These calls fail only if the process is already gone.
        if self.is_running() {
            let _ = self.signal(Signal::STOP).and_then(|()| self.kill_worker());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Kills only the daemon's worker, if it has one, and waits until the worker has closed its
    /// files.
    pub fn kill_worker(&self) -> Result<()> {
        let Some(worker) = self.worker()? else { return Ok(()) };
        self.signal_worker(Signal::KILL)?;
        let has_threads = |it: fs::ReadDir| it.count() > 1;
        wait_until("the worker has ended", || {
            Ok(!fs::read_dir(format!("/proc/{worker}/task")).is_ok_and(has_threads))
        })
    }

    /// The process id of the daemon's worker, which is its child process, if it has one.
    pub fn worker(&self) -> Result<Option<u32>> {
        let is_child = |pid: &u32| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
            status.contains(&format!("\nPPid:\t{}\n", self.pid()))
        };
        let processes =
            fs::read_dir("/proc")?.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
        Ok({ processes }.find(is_child))
    }

    /// True if the daemon has not yet ended.
    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits for the daemon to end.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_until("the daemon has ended", || Ok(!self.is_running()))?;
        Ok(self.child.wait()?)
    }

    /// The daemon's standard error so far.
    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(&self.log)?)
    }

    /// Waits until the log has `words`. A thread of its own writes the log, so a line may come
    /// after what the daemon does next.
    pub fn wait_for_log(&self, words: &str) -> Result<()> {
        wait_until(&format!("the log has {words:?}"), || Ok(self.log()?.contains(words)))
    }

    /// A memory figure such as `VmRSS`, in bytes, of the daemon's worker, or of the daemon itself
    /// if it has no worker.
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

/// Sends `signal` to `pid`. For `STOP`, also waits until every thread has stopped, because a
/// process keeps running until one of its threads is scheduled to take the signal.
fn send(pid: u32, signal: Signal) -> Result<()> {
    kill_process(Pid::from_raw(pid.cast_signed()).context("there is no process 0")?, signal)?;
    let can_run = |thread: fs::DirEntry| {
        let status = fs::read_to_string(thread.path().join("status")).unwrap_or_default();
        ["R", "S", "D"].iter().any(|state| status.contains(&format!("\nState:\t{state}")))
    };
    let threads = || fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    wait_until("the process has stopped", || Ok(signal != Signal::STOP || !threads().any(can_run)))
}
