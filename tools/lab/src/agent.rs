//! The lab's connection to the agent that runs commands in a guest. It sends requests, and routes
//! each event that comes back to the job (one command) that it belongs to.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Mutex, PoisonError};
use std::thread;

use crate::wire::{self, Event, JobId, Request};

struct Job {
    events: Sender<Event>,
    log: File,
}

pub(crate) struct Agent {
    requests: Mutex<UnixStream>,
    new_jobs: Sender<(JobId, Job)>,
    next_id: AtomicU32,
}

impl Agent {
    pub(crate) fn new(stream: UnixStream) -> io::Result<Self> {
        let (new_jobs, started) = mpsc::channel();
        let events = stream.try_clone()?;
        thread::spawn(move || dispatch_events(events, &started));
        Ok(Self { requests: Mutex::new(stream), new_jobs, next_id: AtomicU32::new(0) })
    }

    /// Starts `command` in the guest. Its output is appended to `log` as it arrives, even if nobody
    /// reads the returned events.
    pub(crate) fn start(&self, command: &str, log: File) -> io::Result<(JobId, Receiver<Event>)> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (events, received) = mpsc::channel();
        self.new_jobs.send((id, Job { events, log })).map_err(|_| io::ErrorKind::BrokenPipe)?;
        self.send(&Request::Start(id, command.to_owned()))?;
        Ok((id, received))
    }

    pub(crate) fn send(&self, request: &Request) -> io::Result<()> {
        wire::send(&mut *self.requests.lock().unwrap_or_else(PoisonError::into_inner), request)
    }
}

/// Passes each event from the guest to its job. Returns when the guest dies, which closes the
/// channel of every unfinished job.
fn dispatch_events(stream: UnixStream, started: &Receiver<(JobId, Job)>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut jobs = HashMap::new();
    loop {
        let (id, event): (JobId, Event) = wire::receive(&mut stream)?;
        jobs.extend(started.try_iter());
        let Some(job) = jobs.get_mut(&id) else { continue };
        if let Event::Stdout(bytes) | Event::Stderr(bytes) = &event {
            job.log.write_all(bytes)?;
        }
        let ended = matches!(event, Event::Ended(_));
        let _ignored_if_nobody_waits = job.events.send(event);
        if ended {
            jobs.remove(&id);
        }
    }
}
