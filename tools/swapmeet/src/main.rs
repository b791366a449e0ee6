//! The borrower's command line.

#![forbid(unsafe_code)]

mod commands;
mod daemon;
mod flags;
mod front;
mod growth;
mod output;
mod parent;
mod run_dir;
mod served;
mod socket;
mod swap_area;
mod worker;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use swapmeet_host::heap::CountingAllocator;
use swapmeet_host::{key_file, logging};

use crate::commands::{
    attach, cache, create, delete, detach, drain, forget, lend, pool, status, swap,
};

/// Lets `status` show that the queue threads never allocate.
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Swap to other machines' RAM, or keep a volume in it.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make a volume in the donors' RAM and swap to it
    ///
    /// It prints the device when swap is on, and stays in the foreground. On SIGTERM or SIGINT it
    /// turns swap off and exits. If swap cannot be turned off, it keeps serving.
    Swap(swap::Args),
    /// Make a named volume, which lasts until it is deleted
    Create(create::Args),
    /// Serve a named volume on this host, as a block device or an NBD export
    ///
    /// It prints the device or the URI when it is ready, and stays in the foreground. On SIGTERM or
    /// SIGINT it detaches the volume and exits. While the device is mounted, it keeps serving.
    Attach(attach::Args),
    /// Serve a slow file or device through pool RAM, as a block device or an NBD export
    ///
    /// Writes go through to the origin, so losing donors loses nothing. It prints the device or the
    /// URI when it is ready, and stays in the foreground.
    Cache(cache::Args),
    /// Stop serving a volume on this host
    Detach(detach::Args),
    /// Free a volume that nobody serves
    Delete(delete::Args),
    /// Show the volumes served on this host
    Status(status::Args),
    /// Show every donor and volume in the pool
    Pool(pool::Args),
    /// Change how much a donor lends, and end its drain
    Lend(lend::Args),
    /// Move everything off some donors, and wait until that is done
    Drain(drain::Args),
    /// Give up a donor that is dead for good, and the copies that it had
    Forget(forget::Args),
    /// Make a key for a new pool
    Keygen {
        /// Where to write it. Copy the file to every donor and borrower
        file: PathBuf,
    },
    #[command(hide = true)]
    SwapArea(swap_area::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Swap(args) => swap::run(&args),
        Command::Create(args) => create::run(&args),
        Command::Attach(args) => attach::run(&args),
        Command::Cache(args) => cache::run(&args),
        Command::Detach(args) => detach::run(&args),
        Command::Delete(args) => delete::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Pool(args) => pool::run(&args),
        Command::Lend(args) => lend::run(&args),
        Command::Drain(args) => drain::run(&args),
        Command::Forget(args) => forget::run(&args),
        Command::Keygen { file } => key_file::create(&file).map_err(Into::into),
        Command::SwapArea(args) => swap_area::run(&args),
    };
    match outcome.as_ref().err().and_then(anyhow::Error::downcast_ref) {
        Some(parent::Exit(code)) => {
            log::logger().flush();
            ExitCode::from(*code)
        }
        None => logging::exit_code(outcome),
    }
}
