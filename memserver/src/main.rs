//! The donor daemon: lends this machine's RAM.

#![forbid(unsafe_code)]

mod donor;
mod ledger;
mod listen;
mod server;

use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::Parser;
use swapmeet_host::key_file::KeyFile;
use swapmeet_host::{Address, harden, logging, memory, parse_size};
use swapmeet_protocol::{Bytes, Name};
use swapmeet_transport::rdma;
use tokio::task::LocalSet;

use crate::donor::Donor;

/// Lends this machine's RAM to swapmeet's borrowers.
///
/// It prints its address when it is ready. On SIGTERM or SIGINT it exits once it holds no volume,
/// and on a second signal at once.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// The most RAM to lend, as in 16G or 25%
    #[arg(long, value_name = "SIZE", value_parser = parse_lend)]
    lend: u64,

    /// Where to listen [default: the first address that has an RDMA device, port 7464]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Address>,

    /// What borrowers call this donor [default: this host's name]
    #[arg(long)]
    name: Option<Name>,

    /// Donors in one zone are expected to fail together [default: this host's name]
    #[arg(long)]
    zone: Option<Name>,

    /// How borrowers reach the memory
    #[arg(long, value_parser = ["auto", "rdma"], default_value = "auto")]
    transport: String,

    #[command(flatten)]
    key_file: KeyFile,
}

fn main() -> ExitCode {
    logging::exit_code(run(Args::parse()))
}

fn parse_lend(text: &str) -> anyhow::Result<u64> {
    let (bytes, ram_bytes) = (parse_size(text)?, memory::total_bytes()?);
    ensure!(bytes <= ram_bytes, "this host has only {} of RAM. Lend less", Bytes(ram_bytes));
    Ok(bytes)
}

fn run(args: Args) -> anyhow::Result<()> {
    let key = args.key_file.load()?;
    rdma::check_devices()?;
    harden::check_memlock(args.lend)?;
    let flusher = harden::become_io_flusher();
    harden::lock_in_ram()?;
    harden::abort_on_panic();
    logging::start()?;
    if let Err(error) = flusher {
        log::warn!("two hosts that swap to each other could deadlock: {error}");
    }

    // One helper takes and frees memory, in the order asked.
    let runtime = harden::runtime(1).context("cannot start")?;
    let served = LocalSet::new().block_on(&runtime, async {
        let listener = listen::bind(args.listen.as_ref(), &key)?;
        let [name, zone] = [args.name, args.zone].map(|it| it.unwrap_or_else(swapmeet_host::name));
        server::run(listener, key, Donor::new(name, zone, args.lend)).await
    });
    runtime.shutdown_background();
    served
}
