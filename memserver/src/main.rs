//! The donor daemon: lends this machine's RAM.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! This file parses the flags, hardens the process and starts the tasks, which share one thread.
//! The decisions are made by the `Ledger` in this package's library. Read on in this order:
//!
//! 1. `listen` and `server`: choose the address, and accept connections on it.
//! 2. `donor`: runs each request through the ledger, and allocates and frees memory.
//! 3. `gossip`: keeps the donor in the pool. `keys` follows the key file.
//! 4. `tenders`: has `swapmeet` look after the volumes that nobody serves.
//! 5. `stop` and `metrics`: a shutdown that loses no page, and the Prometheus page.

#![forbid(unsafe_code)]

mod donor;
mod gossip;
mod keys;
mod listen;
mod metrics;
mod server;
mod stop;
mod tenders;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use swapmeet_cli::metrics::MetricsFlag;
use swapmeet_cli::{
    PoolFlags, TransportFlag, config, manual, parse_nonzero_duration, parse_size,
    warn_of_a_tiny_limit,
};
use swapmeet_host::{Address, Resolver, StopSignals, harden, logging, memory, notify_ready, numa};
use swapmeet_protocol::{Bytes, Identity, Incarnation, Keyring, Name, RELEASE};
use swapmeet_transport::{Transport, rdma};
use tokio::task::{LocalSet, spawn_blocking, spawn_local};
use tokio::time::timeout;

use crate::donor::Donor;
use crate::gossip::Gossip;
use crate::keys::Keys;
use crate::stop::Stopped;
use crate::tenders::Tenders;

/// How long joining the members in `--join` may delay the start. Any that have not answered by then
/// are retried in the background.
const JOIN_DEADLINE: Duration = Duration::from_secs(1);

/// Lends this machine's RAM to swapmeet's borrowers.
///
/// It prints its address when it is ready. On SIGTERM or SIGINT it has its slabs moved, and exits
/// once it holds the last copy of none. A second signal ends it at once. If it had been drained, it
/// also leaves the pool.
#[derive(Parser)]
#[command(version = RELEASE)]
struct Args {
    /// The most RAM to lend, as in 16G or 25%
    #[arg(long, value_name = "SIZE", value_parser = parse_lend)]
    lend: u64,

    /// The most that one borrower's host may hold here [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    per_host: Option<u64>,

    /// Below this much available RAM, take lent memory back [default: 10% of the host or cgroup]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    keep_free: Option<u64>,

    /// Where to listen. Port 0 picks a free one [default: see --network; port 7464]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Address>,

    /// What borrowers call this donor [default: this host's name]
    #[arg(long)]
    name: Option<Name>,

    /// Donors in one zone are expected to fail together [default: this host's name]
    #[arg(long)]
    zone: Option<Name>,

    /// How borrowers may reach the memory
    #[arg(long, value_enum, default_value_t)]
    transport: TransportFlag,

    /// Read and check every copy of a detached volume at least this often
    #[arg(long, value_name = "DURATION", hide_short_help = true, default_value = "24h", value_parser = parse_nonzero_duration)]
    scrub_period: Duration,

    #[command(flatten)]
    pool: PoolFlags,

    #[command(flatten)]
    metrics: MetricsFlag,

    /// Only write the man page and the completions, for a package
    #[arg(long, hide = true)]
    manual: Option<PathBuf>,
}

fn main() -> ExitCode {
    let args: Args = config::parse(&config::arguments::<Args>());
    logging::exit_code(match &args.manual {
        Some(share) => manual::write(&config::command::<Args>(), share).map_err(Into::into),
        None => run(&args),
    })
}

fn parse_lend(text: &str) -> anyhow::Result<u64> {
    let (bytes, ram_bytes) = (parse_size(text)?, memory::total_bytes()?);
    ensure!(bytes <= ram_bytes, "this host has only {} of RAM. Lend less", Bytes(ram_bytes));
    Ok(bytes)
}

fn run(args: &Args) -> anyhow::Result<()> {
    let keys = args.pool.key_file.load()?;
    let (seeds, unknown) = args.pool.resolve();
    let flusher = harden::become_io_flusher();
    // The extra 1/512 is for the checksums that detached volumes save on this donor.
    let locked = match harden::lock_in_ram(args.lend + args.lend / 512) {
        Err(error) if args.transport == TransportFlag::Rdma => return Err(error.into()),
        locked => locked,
    };
    harden::abort_on_panic();
    logging::start()?;
    unknown.iter().for_each(|unknown| log::warn!("cannot look up {unknown}. Trying again"));
    warn_of_a_tiny_limit("--lend", args.lend);
    args.per_host.into_iter().for_each(|bytes| warn_of_a_tiny_limit("--per-host", bytes));
    match flusher {
        Ok(()) => harden::reach_into_reserve(),
        Err(error) => log::warn!("two hosts that swap to each other could deadlock: {error}"),
    }
    let transport = match locked {
        Ok(()) => Ok(args.transport.into()),
        Err(error) => {
            log::warn!("serving only TCP, from memory that this host could swap out: {error}");
            Err("the memlock limit is too low".to_owned())
        }
    };

    // The runtime has one blocking thread, so slabs are allocated and freed in the order asked.
    let runtime = harden::runtime().context("cannot start")?;
    let served = LocalSet::new().block_on(&runtime, serve(args, keys, &seeds, transport));
    runtime.shutdown_background();
    served
}

async fn serve(
    args: &Args,
    keys: Keyring,
    seeds: &[SocketAddr],
    transport: Result<Transport, String>,
) -> anyhow::Result<()> {
    let address = listen::choose(args.listen.as_ref(), args.pool.network.as_ref(), seeds, &keys)?;
    match (args.transport.into(), rdma::check_address(address)) {
        (Transport::Rdma, Err(error)) => return Err(error.into()),
        (Transport::Auto, Err(error)) => log::info!("serving TCP, because {}", error.cause()),
        _ => {}
    }
    let (listener, socket) = listen::bind(address)?;
    let address = listener.local_addr()?;
    let [name, zone] =
        [&args.name, &args.zone].map(|it| it.clone().unwrap_or_else(swapmeet_host::name));
    let identity = Identity { name, zone, address, incarnation: Incarnation::random() };
    let gossip = Rc::new(Gossip::new(identity, socket, keys.clone()));
    let keys = Keys::follow(keys, args.pool.key_file.path_or_default().into())?;
    let offers_rdma = transport.as_ref().is_ok_and(|it| *it != Transport::Tcp);
    let donor = Rc::new(Donor::new(gossip.clone(), keys, transport, args.lend, args.keep_free)?);
    donor.ledger().per_host_bytes = args.per_host;
    if offers_rdma && let Ok(max_regions) = rdma::max_regions(address) {
        donor.ledger().set_max_regions(max_regions);
    }
    // The policy belongs to one thread, and the one blocking thread allocates every slab.
    spawn_blocking(move || numa::prefer_nic_node(address.ip())).await?;
    let tenders = Tenders::new(gossip.identity(), args.scrub_period);
    let signals = StopSignals::catch()?;
    let scraped = donor.clone();
    args.metrics.serve(async move || metrics::page(&scraped))?;
    spawn_local(server::accept(listener, donor.clone()));

    let resolver = Resolver::start(args.pool.join.clone(), seeds.to_vec())?;
    let join_pool = async {
        // Join before announcing the address, so that a script which waits for the address finds
        // this donor in the pool.
        let _ = timeout(JOIN_DEADLINE, gossip.join(seeds, &*donor)).await;
        logging::announce(&address.to_string());
        notify_ready();
        gossip.rejoin(&resolver, &*donor).await;
    };
    let background = async {
        tokio::join!(
            gossip.run(),
            gossip.spread_tombstones(&*donor),
            donor.run_ticks(),
            donor.follow_keys(),
            tenders.run(&donor, &gossip),
            join_pool
        )
    };
    tokio::select! {
        _ = background => {}
        stopped = stop::until_stopped(&donor, signals, &tenders) => {
            if stopped == Stopped::ForGood {
                gossip.depart().await;
            }
            gossip.leave();
        }
    }
    Ok(())
}

#[cfg(test)]
#[test]
fn every_key_of_the_configuration_is_a_flag() {
    let command = config::command::<Args>();
    let flags = Vec::from_iter(command.get_arguments().filter_map(clap::Arg::get_long));
    assert!(config::keys_of("memserver").iter().all(|key| flags.contains(key)));
}
