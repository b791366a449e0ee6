//! A log that never blocks its callers.
//!
//! Whoever reads standard error may be swapped out to the very device that is being served. So
//! lines go through a bounded channel to a thread of their own, and are dropped when it is full.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_channel::{Sender, bounded};
use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::harden;

const BACKLOG_LINES: usize = 256;
const FLUSH_DEADLINE: Duration = Duration::from_secs(1);

static DROPPED_LINES: AtomicUsize = AtomicUsize::new(0);

enum Entry {
    Line(String),
    Flush(Sender<()>),
}

struct Logger(Sender<Entry>);

/// Sends the `log` macros to standard error.
pub fn start() -> io::Result<()> {
    let (sender, entries) = bounded(BACKLOG_LINES);
    harden::spawn("log", move || entries.into_iter().for_each(write))?;
    log::set_max_level(LevelFilter::Info);
    log::set_boxed_logger(Box::new(Logger(sender))).map_err(io::Error::other)
}

/// Ends a program: writes out its log and then its error, if it has one.
pub fn exit_code(outcome: Result<(), impl Display>) -> ExitCode {
    log::logger().flush();
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "error: {error:#}");
    ExitCode::FAILURE
}

fn write(entry: Entry) {
    match entry {
        Entry::Line(line) => {
            let _ = io::stderr().write_all(line.as_bytes());
            if let dropped @ 1.. = DROPPED_LINES.swap(0, Relaxed) {
                let _ = writeln!(io::stderr(), "warning: dropped {dropped} log lines");
            }
        }
        Entry::Flush(done) => drop(done),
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
        if self.0.try_send(Entry::Line(format!("{prefix}{text}\n"))).is_err() {
            DROPPED_LINES.fetch_add(1, Relaxed);
        }
    }

    fn flush(&self) {
        let (done, waiting) = bounded(0);
        if self.0.send_timeout(Entry::Flush(done), FLUSH_DEADLINE).is_ok() {
            let _ = waiting.recv_timeout(FLUSH_DEADLINE);
        }
    }
}
