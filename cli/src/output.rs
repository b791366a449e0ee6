//! Prints results and usage errors.

use std::io::{self, Write};

use anyhow::Context;
use clap::error::ErrorKind;

/// Prints a line on standard output.
pub fn print(text: &str) -> anyhow::Result<()> {
    unless_unread(writeln!(io::stdout(), "{text}"))
}

/// Turns the outcome of a write to standard output into an error, unless the reader has just closed
/// the pipe, as `head` does.
pub fn unless_unread(written: io::Result<()>) -> anyhow::Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot print"),
    }
}

/// Reports a mistake in the arguments as clap would, and exits with its status.
pub fn wrong_usage(message: &str) -> ! {
    clap::Error::raw(ErrorKind::ValueValidation, format!("{message}\n")).exit()
}
