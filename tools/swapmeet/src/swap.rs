//! `swapmeet swap`: checks the host, makes a volume, and swaps to it.

use std::io::{self, Write};
use std::net::SocketAddr;

use anyhow::{Context, bail, ensure};
use clap::error::ErrorKind;
use clap::value_parser;
use swapmeet_host::key_file::KeyFile;
use swapmeet_host::{Address, StopSignals, harden, heap, logging, memory, parse_size};
use swapmeet_protocol::limits::MAX_QUEUES;
use swapmeet_protocol::{Bytes, Name};
use swapmeet_transport::rdma;
use swapmeet_ublk_target::{self as ublk, Device, Prepared};
use swapmeet_volume::{Geometry, Spec, Volume};
use tokio::net::UnixListener;
use tokio::task::spawn_blocking;

use crate::daemon::Daemon;
use crate::run_dir::RunDir;
use crate::{socket, swap_area};

/// Each queue costs a thread, its buffers and a connection to every donor.
const DEFAULT_MAX_QUEUES: u16 = 4;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How much swap to add, as in 16G or 25%
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    size: u64,

    /// The donors
    #[arg(long, value_name = "ADDR", env = "SWAPMEET_JOIN", value_delimiter = ',')]
    join: Vec<Address>,

    /// How many donors hold each page, from 1 to 4
    #[arg(long, value_name = "N", default_value_t = 2)]
    copies: u8,

    /// The kernel fills swap of a higher priority first
    #[arg(long, value_name = "P", default_value_t = 50, value_parser = value_parser!(u16).range(..=32767))]
    priority: u16,

    /// What `status` and `detach` call the volume
    #[arg(long, default_value = "swap")]
    name: Name,

    /// Donors in this zone get none of the swap [default: this host's name]
    #[arg(long)]
    zone: Option<Name>,

    /// How to reach the donors' memory
    #[arg(long, value_parser = ["auto", "rdma"], default_value = "auto")]
    transport: String,

    /// How many threads serve the device [default: one for each CPU, up to 4]
    #[arg(long, value_name = "N", hide_short_help = true, value_parser = value_parser!(u16).range(1..=i64::from(MAX_QUEUES)))]
    queues: Option<u16>,

    /// The unit in which memory is lent [default: chosen from --size]
    #[arg(long, value_name = "SIZE", hide_short_help = true, value_parser = parse_size)]
    slab_size: Option<u64>,

    #[command(flatten)]
    key_file: KeyFile,

    #[command(flatten)]
    run_dir: RunDir,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let geometry = Geometry::new(args.size, args.slab_size, args.copies)
        .unwrap_or_else(|error| wrong_usage(&error.to_string()));
    if args.join.is_empty() {
        wrong_usage("no donors are named. Name them with --join or in SWAPMEET_JOIN");
    }
    ublk::check_host()?;
    rdma::check_devices()?;
    let (join, unknown) = resolve(&args.join)?;
    let spec = Spec {
        name: Name::lossy(&format!("{}.{}", swapmeet_host::name(), args.name)),
        geometry,
        queues: args.queues.unwrap_or(DEFAULT_MAX_QUEUES).min(ublk::max_queues()),
        join,
        key: args.key_file.load()?,
        zone: args.zone.clone().unwrap_or_else(swapmeet_host::name),
    };
    let prepared = Prepared::new(spec.local_bytes())?;
    logging::start()?;
    unknown.iter().for_each(|unknown| log::warn!("going on without {unknown}"));
    let runtime = harden::runtime(2)?;
    let served = runtime.block_on(serve(&args, &spec, &prepared));
    runtime.shutdown_background();
    served
}

fn wrong_usage(message: &str) -> ! {
    clap::Error::raw(ErrorKind::ValueValidation, format!("{message}\n")).exit()
}

/// The addresses that were found, and why the others were not.
fn resolve(join: &[Address]) -> anyhow::Result<(Vec<SocketAddr>, Vec<String>)> {
    let (mut found, mut unknown) = (Vec::new(), Vec::new());
    for address in join {
        match address.resolve() {
            Ok(addresses) => found.extend(addresses),
            Err(error) => unknown.push(format!("{address}: {error}")),
        }
    }
    ensure!(!found.is_empty(), "no donor answered ({}). Check --join", unknown.join("; "));
    Ok((found, unknown))
}

async fn serve(args: &Args, spec: &Spec, prepared: &Prepared) -> anyhow::Result<()> {
    let mut signals = StopSignals::catch()?;
    let (claim, listener) = args.run_dir.claim(&args.name)?;
    listener.set_nonblocking(true)?;
    let questions = socket::questions(UnixListener::from_std(listener)?);

    let (volume, queues) = tokio::select! {
        created = Volume::create(spec) => created?,
        () = signals.next() => bail!("interrupted before swap was on"),
    };
    let device = match Device::start(prepared, spec.geometry.bytes(), queues).await {
        Ok(device) => device,
        Err(error) => {
            volume.release().await;
            return Err(error.into());
        }
    };
    let daemon = Daemon { name: args.name.clone(), volume, device, claim };
    if let Err(error) = swap_on(&daemon.device, args.priority, spec).await {
        daemon.dismantle().await;
        return Err(error);
    }
    daemon.run(signals, questions).await
}

async fn swap_on(device: &Device, priority: u16, spec: &Spec) -> anyhow::Result<()> {
    memory::raise_reserve(spec.reserve_bytes())
        .context("make /proc/sys writable, because vm.min_free_kbytes must be raised")?;
    swap_area::turn_on(device.path().to_owned(), priority).await?;
    let (path, size) = (device.path().display(), Bytes(spec.geometry.bytes()));
    log::info!("swapping to {path}: {size}, with {} queues", spec.queues);
    heap::reserve();
    let line = path.to_string();
    // Whoever reads it may be slow, or swapped out.
    spawn_blocking(move || writeln!(io::stdout(), "{line}"));
    Ok(())
}
