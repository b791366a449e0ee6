//! A log that never blocks its callers.
//!
//! The log's reader, or the log file itself, may be swapped out to the very device that is being
//! served. So only one thread writes to the log. Text reaches that thread through a bounded channel,
//! and is dropped when the channel is full. Libraries print to standard error directly, so standard
//! error is replaced by a socket, which another thread empties into the same channel.
//!
//! ```text
//! `log` macros, progress bars ──────────┐
//! standard error ─ socket ─ "stderr" ───┴─ channel ─ "log" ─ the original standard error
//! ```
//!
//! A write to a swapped-out tmpfs file cannot be interrupted, and would keep a killed worker from
//! releasing its device. So a worker never writes to the log: its original standard error is its
//! parent's socket. If the parent dies, the worker starts a process that writes in its place.

use std::env;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitCode};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use log::{Level, LevelFilter, Log, Metadata, Record};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::{descriptors, harden};

const BACKLOG_ENTRIES: usize = 256;
const CHUNK_BYTES: usize = 4096;
/// How long a process that is ending gives its log, before it ends without the last lines.
const FLUSH_DEADLINE: Duration = Duration::from_secs(1);
/// Sent through standard error, so that a flush follows all that was printed there.
const FLUSH_MARK: u8 = 0;
/// In a worker's environment: the number of its descriptor of the log.
const LOG_DESCRIPTOR: &str = "SWAPMEET_LOG_FD";

static STREAMS: OnceLock<Streams> = OnceLock::new();
static ENTRIES: LazyLock<(Sender<Entry>, Receiver<Entry>)> =
    LazyLock::new(|| bounded(BACKLOG_ENTRIES));
static FLUSHES: LazyLock<(Sender<()>, Receiver<()>)> = LazyLock::new(|| bounded(1));
static IS_STARTED: AtomicBool = AtomicBool::new(false);
static DROPPED_LINES: AtomicUsize = AtomicUsize::new(0);

struct Streams {
    /// What was standard error when the program, or a worker's parent, started.
    log: File,
    /// The two ends of the socket that is standard error now.
    reader: UnixStream,
    writer: UnixStream,
    parent: Option<Parent>,
}

/// A worker's way to the log.
struct Parent {
    socket: File,
    /// Makes the command that runs [`relay`].
    relay: fn() -> Command,
}

enum Entry {
    Text(Vec<u8>),
    Flush,
}

struct Logger;

/// Keeps what is printed to standard error from now on for [`start`] to pass on. It starts no thread.
pub fn capture() -> io::Result<()> {
    match STREAMS.get() {
        Some(_) => Ok(()),
        None => redirect(duplicate_stderr()?, None),
    }
}

/// As [`capture`], in a process that was started after [`share_with`]. `relay` makes the command
/// that runs [`relay`].
pub fn capture_in_worker(relay: fn() -> Command) -> io::Result<()> {
    let number = env::var(LOG_DESCRIPTOR).ok().and_then(|number| number.parse().ok());
    match number.and_then(descriptors::duplicate_inherited) {
        Some(log) => redirect(log, Some(Parent { socket: duplicate_stderr()?, relay })),
        None => capture(),
    }
}

/// Lets `worker` reach the log after this process has died.
pub fn share_with(worker: &mut Command) -> io::Result<()> {
    if let Some(Streams { log, .. }) = STREAMS.get() {
        fcntl_setfd(log, FdFlags::empty())?;
        worker.env(LOG_DESCRIPTOR, log.as_raw_fd().to_string());
    }
    Ok(())
}

/// Sends the `log` macros, and all that is printed to standard error, to the log.
pub fn start() -> io::Result<()> {
    extern "C" fn flush_at_exit() {
        Logger.flush();
    }

    capture()?;
    let Some(streams) = STREAMS.get().filter(|_| !IS_STARTED.load(Relaxed)) else { return Ok(()) };
    harden::spawn("log", || write_entries(streams))?;
    harden::spawn("stderr", || read_stderr(&streams.reader))?;
    IS_STARTED.store(true, Relaxed);
    // SAFETY: the function lasts as long as the process, and does not unwind.
    unsafe { libc::atexit(flush_at_exit) };
    log::set_max_level(LevelFilter::Info);
    log::set_logger(&Logger).map_err(io::Error::other)
}

/// Ends a program with its error, if it has one. The log is flushed as the process exits.
pub fn exit_code(outcome: Result<(), impl Display>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let line = format!("error: {error:#}\n");
    let _ = match (start(), STREAMS.get()) {
        // There is no thread to be had, so this is the only way to give the cause.
        (Err(_), Some(streams)) => streams.destination().write_all(line.as_bytes()),
        _ => io::stderr().write_all(line.as_bytes()),
    };
    ExitCode::FAILURE
}

/// Copies standard input to the log, for a worker whose parent has died.
pub fn relay() -> io::Result<()> {
    harden::become_ordinary();
    harden::set_reach_into_reserve(false);
    start()?;
    io::copy(&mut io::stdin(), &mut io::stderr()).map(drop)
}

/// Adds `text` to the log as it is.
pub fn write(text: Vec<u8>) {
    let lines = text.iter().filter(|&&byte| byte == b'\n').count();
    if ENTRIES.0.try_send(Entry::Text(text)).is_err() {
        DROPPED_LINES.fetch_add(lines, Relaxed);
    }
}

/// Prints a daemon's line on standard output, which may be as slow as the log, and does not wait.
pub fn announce(line: &str) {
    let line = format!("{line}\n");
    let started = harden::spawn("stdout", move || {
        let stdout = io::stdout();
        // SAFETY: this thread does nothing but the write below.
        unsafe { descriptors::keep_only(stdout.as_fd()) };
        let _ = stdout.lock().write_all(line.as_bytes());
    });
    if let Err(error) = started {
        log::warn!("cannot print that this is ready: {error}");
    }
}

/// How many columns the log has, if it is a terminal.
pub fn terminal_columns() -> Option<u16> {
    let log = &STREAMS.get().filter(|streams| streams.log.is_terminal())?.log;
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the call writes one `winsize`, or nothing.
    unsafe { libc::ioctl(log.as_raw_fd(), libc::TIOCGWINSZ, &raw mut size) };
    Some(if size.ws_col == 0 { 80 } else { size.ws_col })
}

fn duplicate_stderr() -> io::Result<File> {
    io::stderr().as_fd().try_clone_to_owned().map(File::from)
}

/// The socket blocks, because `eprintln!` panics if a write fails. Its reader waits for nothing else.
fn redirect(log: File, parent: Option<Parent>) -> io::Result<()> {
    let (reader, writer) = UnixStream::pair()?;
    descriptors::replace_stderr(writer.as_fd())?;
    let _ = STREAMS.set(Streams { log, reader, writer, parent });
    Ok(())
}

fn read_stderr(mut socket: &UnixStream) {
    let mut chunk = [0; CHUNK_BYTES];
    loop {
        let length = match socket.read(&mut chunk) {
            Ok(length @ 1..) => length,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            _ => return,
        };
        for part in chunk[..length].split_inclusive(|&byte| byte == FLUSH_MARK) {
            let text = part.strip_suffix(&[FLUSH_MARK]);
            write(text.unwrap_or(part).to_vec());
            if text.is_some() {
                let _ = ENTRIES.0.try_send(Entry::Flush);
            }
        }
    }
}

fn write_entries(streams: &Streams) {
    if streams.parent.is_none() {
        // SAFETY: without a parent, this thread does nothing but write to the log.
        unsafe { descriptors::keep_only(streams.log.as_fd()) };
    }
    let mut relay = None;
    for entry in &ENTRIES.1 {
        match entry {
            Entry::Text(text) => streams.write(&text, &mut relay),
            Entry::Flush => drop(FLUSHES.0.try_send(())),
        }
        if ENTRIES.1.is_empty()
            && let dropped @ 1.. = DROPPED_LINES.swap(0, Relaxed)
        {
            streams.write(format!("warning: dropped {dropped} log lines\n").as_bytes(), &mut relay);
        }
    }
}

impl Streams {
    fn destination(&self) -> &File {
        self.parent.as_ref().map_or(&self.log, |parent| &parent.socket)
    }

    /// `relay` is the process that writes in place of a dead parent, and its standard input.
    fn write(&self, text: &[u8], relay: &mut Option<(Child, File)>) {
        let mut destination = relay.as_ref().map_or(self.destination(), |(_, input)| input);
        if let (Err(_), Some(parent)) = (destination.write_all(text), &self.parent) {
            if let Some((mut dead, _)) = relay.take() {
                let _ = dead.try_wait();
            }
            *relay = self.start_relay(parent).ok();
            let _ = relay.as_mut().map(|(_, input)| input.write_all(text));
        }
    }

    fn start_relay(&self, parent: &Parent) -> io::Result<(Child, File)> {
        let (ours, theirs) = UnixStream::pair()?;
        let child =
            (parent.relay)().stdin(OwnedFd::from(theirs)).stderr(self.log.try_clone()?).spawn()?;
        Ok((child, OwnedFd::from(ours).into()))
    }
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        ["swapmeet", "memserver"].iter().any(|ours| metadata.target().starts_with(ours))
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let prefix = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        let text = record.args().to_string().replace(char::is_control, " ");
        write(format!("{prefix}{text}\n").into_bytes());
    }

    fn flush(&self) {
        let Some(streams) = STREAMS.get() else { return };
        let deadline = Instant::now() + FLUSH_DEADLINE;
        let _of_a_flush_that_timed_out = FLUSHES.1.try_recv();
        if (&streams.writer).write_all(&[FLUSH_MARK]).is_ok() {
            let _ = FLUSHES.1.recv_deadline(deadline);
        }
    }
}
