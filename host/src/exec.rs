//! Replaces a running daemon's program by another, which keeps its process id and its children.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::{logging, signals};

/// Runs `command` in place of this program, with the real log as its standard error. Returns only
/// if that fails, and the process is then as it was, but for its standard input.
///
/// A stop signal that comes meanwhile waits until the new program catches stop signals. Otherwise
/// it would kill the process.
pub fn replace_program(command: &mut Command) -> io::Error {
    let error =
        signals::with_stops_deferred(|| logging::with_real_log(|log| command.stderr(log).exec()));
    // SAFETY: `SIG_IGN` installs no handler. `exec` has reset this signal for the new program.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    error
}
