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
    pub fn start(mut command: Command) -> Result<Self> {
        let log = NamedTempFile::new()?;
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.reopen()?);
        let mut daemon = Self { line: String::new(), child: command.spawn()?, log };
        let stdout = daemon.child.stdout.take().context("there is no pipe")?;
        match BufReader::new(stdout).lines().next() {
            Some(line) => daemon.line = line?,
            None => bail!("it ended with {}: {}", daemon.wait()?, daemon.log()?),
        }
        Ok(daemon)
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Ends it as a crash would.
    pub fn kill(&mut self) {
        // Either fails only where the process is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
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

    /// A figure from its `status` file in `/proc`, in bytes.
    pub fn memory(&self, field: &str) -> Result<u64> {
        crate::memory_figure(&fs::read_to_string(format!("/proc/{}/status", self.pid()))?, field)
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
