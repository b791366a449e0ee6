//! A log that never blocks its callers.
//!
//! The log's reader, or the log file itself, may be swapped out to the very device that is being
//! served. So only one thread writes to the log. Text reaches that thread through a bounded
//! channel, and is dropped when the channel is full. Libraries print to standard error directly, so
//! standard error is replaced by a socket, which another thread empties into the channel.
//!
//! ```text
//! `log` macros, progress bars ──────────┐
//! standard error ─ socket ─ "stderr" ───┴─ channel ─ "log" ─ the original standard error
//! ```
//!
//! A worker is the process that serves a volume, under a parent process that restarts it. A write
//! to a swapped-out tmpfs file cannot be interrupted, and would keep a killed worker from releasing
//! its device. So a worker never writes to the log: its original standard error is its parent's
//! socket. If the parent dies, the worker starts a relay process that writes to the log.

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
/// How long a flush waits for the log. After that, an exiting process loses its last lines.
const FLUSH_DEADLINE: Duration = Duration::from_secs(1);
/// The byte that requests a flush. It travels through the standard error socket, so that the flush
/// comes after everything that was printed there before.
const FLUSH_MARKER: u8 = 0;
/// The environment variable that tells a worker which inherited descriptor is the real log.
const LOG_DESCRIPTOR: &str = "SWAPMEET_LOG_FD";

static STREAMS: OnceLock<Streams> = OnceLock::new();
static ENTRIES: LazyLock<(Sender<Entry>, Receiver<Entry>)> =
    LazyLock::new(|| bounded(BACKLOG_ENTRIES));
/// The "log" thread sends on this channel when it reaches an [`Entry::Flush`].
static FLUSH_ACKS: LazyLock<(Sender<()>, Receiver<()>)> = LazyLock::new(|| bounded(1));
static IS_STARTED: AtomicBool = AtomicBool::new(false);
static DROPPED_LINES: AtomicUsize = AtomicUsize::new(0);

struct Streams {
    /// The real log: the standard error with which this program, or a worker's parent, started.
    log: File,
    /// The end of the standard error socket that the "stderr" thread reads.
    reader: UnixStream,
    /// The other end of the socket, which is now this process's standard error.
    writer: UnixStream,
    /// The way to the log through the parent process. Set only in a worker.
    parent: Option<Parent>,
}

/// How a worker's text reaches the log: through its parent, or else through a relay process.
struct Parent {
    /// The worker's original standard error, which its parent reads.
    socket: File,
    /// Makes the command that runs [`relay`].
    relay: fn() -> Command,
}

enum Entry {
    Text(Vec<u8>),
    Flush,
}

struct Logger;

/// Redirects standard error to a socket, where output waits until [`start`] forwards it to the log.
/// Starts no thread.
pub fn capture() -> io::Result<()> {
    match STREAMS.get() {
        Some(_) => Ok(()),
        None => redirect(duplicate_stderr()?, None),
    }
}

/// Redirects standard error as [`capture`] does, in a worker whose parent called [`share_with`].
/// `relay` builds the command that runs [`relay`], for use if the parent dies.
pub fn capture_in_worker(relay: fn() -> Command) -> io::Result<()> {
    let number = env::var(LOG_DESCRIPTOR).ok().and_then(|number| number.parse().ok());
    match number.and_then(descriptors::duplicate_inherited) {
        Some(log) => redirect(log, Some(Parent { socket: duplicate_stderr()?, relay })),
        None => capture(),
    }
}

/// Makes `worker` inherit the log's descriptor, so that it can still log if this process dies.
pub fn share_with(worker: &mut Command) -> io::Result<()> {
    if let Some(Streams { log, .. }) = STREAMS.get() {
        fcntl_setfd(log, FdFlags::empty())?;
        worker.env(LOG_DESCRIPTOR, log.as_raw_fd().to_string());
    }
    Ok(())
}

/// The end of the standard error socket from which this process reads what its workers print. A
/// program that replaces this one passes it to [`forward`].
pub fn reader() -> io::Result<OwnedFd> {
    STREAMS.get().ok_or(io::ErrorKind::NotFound)?.reader.try_clone().map(Into::into)
}

/// Sends to the log whatever is read from `reader`, until its writers have ended.
pub fn forward(reader: OwnedFd) -> io::Result<()> {
    harden::spawn("stderr", || read_stderr(&reader.into())).map(drop)
}

/// Flushes the log and passes it to `exec`, which returns only if it has failed.
pub(crate) fn with_real_log(exec: impl FnOnce(File) -> io::Error) -> io::Error {
    let Some(Streams { log, writer, .. }) = STREAMS.get() else {
        return io::ErrorKind::NotFound.into();
    };
    Logger.flush();
    let _ = fcntl_setfd(log, FdFlags::CLOEXEC);
    let error = log.try_clone().map_or_else(|error| error, exec);
    let _ = descriptors::replace_stderr(writer.as_fd());
    error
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
    // SAFETY: `flush_at_exit` is valid for the life of the process, and does not unwind.
    unsafe { libc::atexit(flush_at_exit) };
    log::set_max_level(LevelFilter::Info);
    log::set_logger(&Logger).map_err(io::Error::other)
}

/// Logs a program's final error, if any, and returns the exit code for `main`. The log is flushed
/// as the process exits.
pub fn exit_code(outcome: Result<(), impl Display>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let line = format!("error: {error:#}\n");
    let _ = match (start(), STREAMS.get()) {
        // The log's threads cannot be started, so a direct write is the only way to report.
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

/// Queues `text` for the log, unchanged. If the queue is full, drops it and counts its lines.
pub fn write(text: Vec<u8>) {
    let lines = text.iter().filter(|&&byte| byte == b'\n').count();
    if ENTRIES.0.try_send(Entry::Text(text)).is_err() {
        DROPPED_LINES.fetch_add(lines, Relaxed);
    }
}

/// Prints a daemon's ready line, such as its address or device, on standard output. A new thread
/// does the write, because standard output can block just as the log can.
pub fn announce(line: &str) {
    let line = format!("{line}\n");
    let started = harden::spawn("stdout", move || {
        let stdout = io::stdout();
        // SAFETY: this thread uses no descriptor but standard output, in the write below.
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

/// Replaces standard error with a socket. The socket is blocking, because `eprintln!` panics if a
/// write fails. Writers are not held up for long, since the socket's reader blocks on nothing else.
fn redirect(log: File, parent: Option<Parent>) -> io::Result<()> {
    let (reader, writer) = UnixStream::pair()?;
    descriptors::replace_stderr(writer.as_fd())?;
    let _ = STREAMS.set(Streams { log, reader, writer, parent });
    Ok(())
}

/// The "stderr" thread: moves text from the standard error socket into the log's channel.
fn read_stderr(mut socket: &UnixStream) {
    let mut chunk = [0; CHUNK_BYTES];
    loop {
        let length = match socket.read(&mut chunk) {
            Ok(length @ 1..) => length,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            _ => return,
        };
        for part in chunk[..length].split_inclusive(|&byte| byte == FLUSH_MARKER) {
            let text = part.strip_suffix(&[FLUSH_MARKER]);
            write(text.unwrap_or(part).to_vec());
            if text.is_some() {
                let _ = ENTRIES.0.try_send(Entry::Flush);
            }
        }
    }
}

/// The "log" thread: writes out the channel's entries, and reports how many lines were dropped.
fn write_entries(streams: &Streams) {
    if streams.parent.is_none() {
        // SAFETY: outside a worker, this thread uses no descriptor but the log's.
        unsafe { descriptors::keep_only(streams.log.as_fd()) };
    }
    let mut relay = None;
    for entry in &ENTRIES.1 {
        match entry {
            Entry::Text(text) => streams.write(&text, &mut relay),
            Entry::Flush => drop(FLUSH_ACKS.0.try_send(())),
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

    /// Writes `text` towards the log. If that fails in a worker, starts a relay process and writes
    /// to it instead. `relay` holds that process and its standard input between calls.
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
        let _stale_acknowledgement = FLUSH_ACKS.1.try_recv();
        if (&streams.writer).write_all(&[FLUSH_MARKER]).is_ok() {
            let _ = FLUSH_ACKS.1.recv_deadline(deadline);
        }
    }
}
