//! The borrower's command line.

#![forbid(unsafe_code)]

mod daemon;
mod detach;
mod run_dir;
mod socket;
mod status;
mod swap;
mod swap_area;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use swapmeet_host::heap::CountingAllocator;
use swapmeet_host::{key_file, logging};

/// Lets `status` show that the queue threads never allocate.
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Swap to other machines' RAM.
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
    /// Show the volumes served on this host
    Status(status::Args),
    /// Stop serving a volume on this host
    Detach(detach::Args),
    /// Make a key for a new pool
    Keygen {
        /// Where to write it. Copy the file to every donor and borrower
        file: PathBuf,
    },
    #[command(hide = true)]
    SwapArea(swap_area::Args),
}

fn main() -> ExitCode {
    logging::exit_code(match Cli::parse().command {
        Command::Swap(args) => swap::run(args),
        Command::Status(args) => status::run(&args),
        Command::Detach(args) => detach::run(&args),
        Command::Keygen { file } => key_file::create(&file).map_err(Into::into),
        Command::SwapArea(args) => swap_area::run(&args),
    })
}
