//! A process in a guest, seen from the lab. Every wait has a deadline.

use std::fs::File;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;

use crate::agent::Agent;
use crate::wire::{Event, Exit, JobId, Request};

/// The deadline for any one step of a test. It exists to end a hang, and is no limit on speed.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// Polls until `holds` returns true, for at most [`PATIENCE`]. `what` completes the error message
/// "gave up waiting until ...".
pub fn wait_until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(5);
    while !holds()? {
        ensure!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(pause);
        pause = Duration::from_millis(300).min(2 * pause);
    }
    Ok(())
}

/// The exit status and output of a finished process.
#[derive(Debug)]
pub struct Output {
    /// How the process ended.
    pub exit: Exit,
    /// The process's standard output.
    pub stdout: String,
    /// The process's standard error.
    pub stderr: String,
}

/// A command that was started in a guest. Dropping this leaves it running.
pub struct Process<'lab> {
    agent: &'lab Agent,
    guest_name: &'lab str,
    command: String,
    id: JobId,
    events: Receiver<Event>,
    pid: u32,
    stdout: Vec<u8>,
    /// How much of `stdout` has been handed out as lines.
    stdout_read: usize,
    stderr: Vec<u8>,
    exit: Option<Exit>,
}

impl<'lab> Process<'lab> {
    pub(crate) fn start(
        agent: &'lab Agent,
        guest_name: &'lab str,
        command: &str,
        log: File,
    ) -> Result<Self> {
        let (id, events) = agent
            .start(command, log)
            .with_context(|| format!("cannot run `{command}`: {guest_name} is dead"))?;
        let mut process = Self {
            agent,
            guest_name,
            command: command.to_owned(),
            id,
            events,
            pid: 0,
            stdout: Vec::new(),
            stdout_read: 0,
            stderr: Vec::new(),
            exit: None,
        };
        process.wait_for("start", PATIENCE, |process| process.pid != 0)?;
        Ok(process)
    }

    /// The process id in the guest.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Sends the process a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        let request = Request::Signal(self.id, signal.as_raw());
        self.agent.send(&request).with_context(|| format!("cannot signal {self}"))
    }

    /// True if the guest has not yet reported the end of the process.
    pub fn is_running(&mut self) -> bool {
        while let Ok(event) = self.events.try_recv() {
            self.record_event(event);
        }
        self.exit.is_none()
    }

    /// Waits for the process's next line of standard output. Returns `None` if it ends without one.
    pub fn next_line(&mut self) -> Result<Option<String>> {
        let length = |process: &Self| {
            process.stdout[process.stdout_read..].iter().position(|&byte| byte == b'\n')
        };
        self.wait_for("print a line", PATIENCE, |process| {
            process.exit.is_some() || length(process).is_some()
        })?;
        let Some(length) = length(self) else { return Ok(None) };
        let line = text(&self.stdout[self.stdout_read..][..length]);
        self.stdout_read += length + 1;
        Ok(Some(line))
    }

    /// Waits for the next line of standard output that contains `words`, skipping any before it.
    pub fn line_with(&mut self, words: &str) -> Result<String> {
        while let Some(line) = self.next_line()? {
            if line.contains(words) {
                return Ok(line);
            }
        }
        bail!("{self} ended without printing {words:?}: {}", text(&self.stderr))
    }

    /// Waits until the process's standard error contains `words`.
    pub fn wait_for_log(&mut self, words: &str) -> Result<()> {
        self.wait_for_logs(words, 1)
    }

    /// Waits until the process's standard error contains `words` at least `times` times.
    pub fn wait_for_logs(&mut self, words: &str, times: usize) -> Result<()> {
        self.wait_for(&format!("log {words:?}"), PATIENCE, |process| {
            text(&process.stderr).matches(words).count() >= times
        })
    }

    /// Waits up to `patience` for the process to end. A non-zero exit status is not an error.
    pub fn wait(&mut self, patience: Duration) -> Result<Output> {
        self.wait_for("end", patience, |process| process.exit.is_some())?;
        let exit = self.exit.context("the process has not ended")?;
        Ok(Output { exit, stdout: text(&self.stdout), stderr: text(&self.stderr) })
    }

    /// Waits for the process to exit with status 0, and returns its standard output. Each line of
    /// output restarts the deadline.
    pub fn succeed(&mut self) -> Result<String> {
        while self.next_line()?.is_some() {}
        let Output { exit, stdout, stderr } = self.wait(Duration::ZERO)?;
        ensure!(exit == Exit::Code(0), "{self} ended with {exit:?}: {stderr}");
        Ok(stdout)
    }

    fn wait_for(
        &mut self,
        what: &str,
        patience: Duration,
        done: impl Fn(&Self) -> bool,
    ) -> Result<()> {
        let deadline = Instant::now() + patience;
        while !done(self) {
            match self.events.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(event) => self.record_event(event),
                Err(RecvTimeoutError::Timeout) => bail!("{self} did not {what} in {patience:?}"),
                Err(RecvTimeoutError::Disconnected) => match self.exit {
                    Some(exit) => bail!("{self} ended with {exit:?} and did not {what}"),
                    None => bail!("{self} did not {what}: the guest is dead"),
                },
            }
        }
        Ok(())
    }

    fn record_event(&mut self, event: Event) {
        match event {
            Event::Started(pid) => self.pid = pid,
            Event::Stdout(bytes) => self.stdout.extend(bytes),
            Event::Stderr(bytes) => self.stderr.extend(bytes),
            Event::Ended(exit) => self.exit = Some(exit),
        }
    }
}

impl fmt::Display for Process<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "`{}` on {}", self.command, self.guest_name)
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
