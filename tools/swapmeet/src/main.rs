//! `swapmeet`, the command that borrows memory and manages a pool. Donors run `memserver` instead.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! This crate only parses flags and prints results. `swap`, `scratch`, `attach` and `cache` hand a
//! `Job` to the `daemon` crate, and keep running. `status` and `detach` talk to such a daemon over
//! its socket. Commands such as `create`, `pool` and `drain` talk to donors through the `volume`
//! crate's `Pool`.
//!
//! | Read in this order | For |
//! |---|---|
//! | `main.rs` | The list of subcommands |
//! | `flags.rs` | The flags that several subcommands share |
//! | `commands/` | One module for each main subcommand. Start with `create.rs` and `swap.rs` |
//! | `temporary.rs` | What `swap` and `scratch` share, such as the choice of a layout |
//! | `image.rs` | What `export` and `import` share |
//! | `turn.rs` | A tender's turn, which `tend`, `drain` and `set` share |
//! | `health.rs` | Which volumes are not healthy, for `pool --check` and `doctor` |
//! | `savings.rs` | What offloading saves, for `status` and `top` |
//! | `output.rs`, `screen.rs` | Tables, progress bars, and the full-screen display of `top` |
//!
//! Doc comments on clap's items are the text of `--help` and of the man pages.

#![forbid(unsafe_code)]

mod commands;
mod flags;
mod health;
mod image;
mod output;
mod savings;
mod screen;
mod temporary;
mod turn;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::LazyLock;

use clap::{Parser, Subcommand};
use swapmeet_cli::{config, manual};
use swapmeet_daemon::swap_area;
use swapmeet_host::allocations::CountingAllocator;
use swapmeet_host::logging;

use crate::commands::{
    attach, cache, create, delete, detach, doctor, drain, export, forget, import, keygen, lend,
    offload, pool, reload, scratch, set, status, swap, tend, top,
};

/// Counts allocations, so that `status` can show that the queue threads never allocate.
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Swap to other machines' RAM, or keep a volume in it.
#[derive(Parser)]
#[command(version = swapmeet_protocol::RELEASE)]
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
    /// Move the cold memory of some cgroups to swapmeet's swap, before this host runs short
    ///
    /// It prints one line when it is ready, and stays in the foreground. It sets no limit, so
    /// stopping it leaves the cgroups as they are.
    Offload(offload::Args),
    /// Make a volume for temporary data, and serve it as a block device or an NBD export
    ///
    /// It prints the device or the URI when it is ready, and stays in the foreground. On SIGTERM or
    /// SIGINT it frees the volume, with all its data, and exits. While the device is mounted, it
    /// keeps serving.
    Scratch(scratch::Args),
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
    /// Grow or rename a named volume, or change its number of copies
    ///
    /// It works from any host, whether or not the volume is attached, and waits until the volume
    /// has all its copies.
    Set(set::Args),
    /// Write a detached volume to a sparse raw image, and check every page
    Export(export::Args),
    /// Make a named volume from a raw image
    Import(import::Args),
    /// Stop serving a volume on this host
    Detach(detach::Args),
    /// Free a volume that nobody serves
    Delete(delete::Args),
    /// Show the volumes served on this host
    Status(status::Args),
    /// Show every donor and volume in the pool
    Pool(pool::Args),
    /// Show this host's volumes and the pool live, with prices, IOPS, latency and repairs
    Top(top::Args),
    /// Check this host and its donors, and say how to fix any problem
    Doctor(doctor::Args),
    /// Change how much a donor lends, and end its drain
    Lend(lend::Args),
    /// Move everything off some donors, and wait until that is done
    Drain(drain::Args),
    /// Give up a donor that is dead for good, and the copies that it had
    Forget(forget::Args),
    /// Move this host's daemons to the installed program, while their devices stay in use
    Reload(reload::Args),
    /// Make a key for a new pool, or take a step in changing a running pool's key
    ///
    /// To change the key, run --add, --promote and --retire in turn on one host, and copy the file
    /// to every donor and borrower after each. `swapmeet doctor` says when the next step is safe.
    Keygen(keygen::Args),
    /// Print the script that completes this command line in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages and the completions, for a package
    #[command(hide = true)]
    Manual { share: PathBuf },
    /// Print the name of the volume that a block device is, for udev
    #[command(hide = true)]
    NameOf {
        device: String,
        #[command(flatten)]
        run_dir: swapmeet_daemon::RunDir,
    },
    /// Look after a volume that nobody serves, for a memserver
    #[command(hide = true)]
    Tend(tend::Args),
    #[command(hide = true)]
    SwapArea(swap_area::Args),
    /// Copy standard input to the log, for a worker whose parent has died
    #[command(hide = true)]
    RelayLog,
}

/// The command line, with the flags from the configuration file added. A worker does not read that
/// file, and gets the full command line from its parent instead: the file may have changed, or be
/// unreadable while swap waits for the worker. A parent keeps its command line through a reload.
static ARGUMENTS: LazyLock<Vec<OsString>> = LazyLock::new(|| {
    if swapmeet_daemon::has_full_arguments() {
        std::env::args_os().collect()
    } else {
        config::arguments::<Cli>()
    }
});

fn main() -> ExitCode {
    let outcome = match config::parse::<Cli>(&ARGUMENTS).command {
        Command::Swap(args) => swap::run(&args),
        Command::Offload(args) => offload::run(&args),
        Command::Scratch(args) => scratch::run(&args),
        Command::Create(args) => create::run(&args),
        Command::Attach(args) => attach::run(&args),
        Command::Cache(args) => cache::run(&args),
        Command::Set(args) => set::run(&args),
        Command::Tend(args) => tend::run(&args),
        Command::Export(args) => export::run(&args),
        Command::Import(args) => import::run(&args),
        Command::Detach(args) => detach::run(&args),
        Command::Delete(args) => delete::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Pool(args) => pool::run(&args),
        Command::Lend(args) => lend::run(&args),
        Command::Drain(args) => drain::run(&args),
        Command::Forget(args) => forget::run(&args),
        Command::Keygen(args) => keygen::run(&args),
        Command::Reload(args) => reload::run(&args),
        Command::Top(args) => top::run(args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions { shell } => {
            swapmeet_cli::print(&manual::completions(&config::command::<Cli>(), shell))
        }
        Command::Manual { share } => {
            manual::write(&config::command::<Cli>(), &share).map_err(Into::into)
        }
        Command::NameOf { device, run_dir } => status::name_of(&device, &run_dir),
        Command::SwapArea(args) => swap_area::run(&args),
        Command::RelayLog => logging::relay().map_err(Into::into),
    };
    match outcome.as_ref().err().and_then(anyhow::Error::downcast_ref) {
        Some(swapmeet_daemon::Exit(code)) => ExitCode::from(*code),
        None => logging::exit_code(outcome),
    }
}

#[cfg(test)]
#[test]
fn every_key_of_the_configuration_is_a_flag() {
    let program = config::command::<Cli>();
    for name in ["swap", "scratch", "attach", "cache", "offload"] {
        let flags = program.find_subcommand(name).unwrap().get_arguments();
        let (flags, keys) =
            (Vec::from_iter(flags.filter_map(clap::Arg::get_long)), config::keys_of(name));
        assert!(!keys.is_empty() && keys.iter().all(|key| flags.contains(key)), "{name}");
    }
}
