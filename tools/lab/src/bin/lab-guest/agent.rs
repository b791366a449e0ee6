//! The agent: runs the lab's commands and reports on them over a virtio serial port.
//!
//! In a guest without systemd the agent is process 1. The OOM killer spares process 1, so the agent
//! needs no `oom_score_adj` exemption, which its children would inherit.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, Scope};

use anyhow::{Context, Result};
use rustix::mm::{MlockAllFlags, mlockall};
use rustix::process::{Pid, Signal, kill_process};
use swapmeet_lab::wire::{self, Event, Exit, JobId, Request};

/// The stack size of the agent's threads. It is small because stacks are locked in RAM, of which
/// the guests have little.
const STACK_BYTES: usize = 64 << 10;

struct Agent {
    port: Mutex<File>,
    running: Mutex<BTreeMap<JobId, Pid>>,
}

pub(crate) fn serve(port: &Path) -> Result<()> {
    // Lock the agent in RAM, so that it still answers the lab while swap is stalled.
    mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE)?;
    let port = File::options().read(true).write(true).open(port)?;
    let mut requests = BufReader::new(port.try_clone()?);
    let agent = &Agent { port: Mutex::new(port), running: Mutex::default() };
    thread::scope(|scope| {
        loop {
            match or_die(wire::receive(&mut requests).context("the lab is gone")) {
                Request::Start(id, script) => in_thread(scope, move || agent.run(id, &script)),
                Request::Signal(id, number) => or_die(agent.signal(id, number)),
            }
        }
    })
}

impl Agent {
    fn run(&self, id: JobId, script: &str) -> Result<()> {
        let mut child = Command::new("sh")
            .args(["-ec", script])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        lock(&self.running).insert(id, Pid::from_child(&child));
        self.report(id, Event::Started(child.id()))?;

        let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("no pipes")?;
        thread::scope(|scope| {
            in_thread(scope, || self.relay(id, stderr, Event::Stderr));
            self.relay(id, stdout, Event::Stdout)
        })?;

        let status = child.wait()?;
        lock(&self.running).remove(&id);
        let exit = status.code().map(Exit::Code).or(status.signal().map(Exit::Signal));
        self.report(id, Event::Ended(exit.context("the job neither exited nor was killed")?))
    }

    fn signal(&self, id: JobId, number: i32) -> Result<()> {
        let signal = Signal::from_named_raw(number).context("no such signal")?;
        if let Some(&pid) = lock(&self.running).get(&id) {
            let _fails_if_it_just_ended = kill_process(pid, signal);
        }
        Ok(())
    }

    fn relay(&self, id: JobId, mut pipe: impl Read, event: fn(Vec<u8>) -> Event) -> Result<()> {
        let mut buffer = [0; 4000];
        loop {
            match pipe.read(&mut buffer)? {
                0 => return Ok(()),
                length => self.report(id, event(buffer[..length].to_vec()))?,
            }
        }
    }

    fn report(&self, id: JobId, event: Event) -> Result<()> {
        Ok(wire::send(&mut *lock(&self.port), &(id, event))?)
    }
}

fn in_thread<'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> Result<()> + Send + 'scope,
) {
    let thread = thread::Builder::new().stack_size(STACK_BYTES);
    or_die(thread.spawn_scoped(scope, || or_die(work())).context("cannot start a thread"));
}

/// Unwraps `result`, or ends the agent. When process 1 ends the kernel panics, so the lab cannot
/// miss the failure.
fn or_die<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| {
        eprintln!("lab agent: {error:#}");
        std::process::exit(1)
    })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
