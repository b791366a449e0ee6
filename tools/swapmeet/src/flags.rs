//! The flags that several commands share.

use anyhow::ensure;
use clap::error::ErrorKind;
use clap::value_parser;
use swapmeet_host::{PoolFlags, Transport, parse_size};
use swapmeet_protocol::Name;
use swapmeet_protocol::limits::MAX_QUEUES;
use swapmeet_transport::rdma;
use swapmeet_volume::{Access, Geometry, Serving, Spec};

use crate::run_dir::RunDir;

/// Each queue costs a thread, its buffers and a connection to every donor.
const DEFAULT_MAX_QUEUES: u16 = 4;

/// What to make.
#[derive(clap::Args)]
pub(crate) struct ShapeFlags {
    /// The volume's size, as in 16G or 25%
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    size: u64,

    /// How many donors hold each page, from 1 to 4
    #[arg(long, value_name = "N", default_value_t = 2)]
    copies: u8,

    /// Donors in this zone get no swap, and other slabs only as a last resort [default: this host's name]
    #[arg(long)]
    zone: Option<Name>,

    /// The unit in which memory is lent [default: chosen from --size]
    #[arg(long, value_name = "SIZE", hide_short_help = true, value_parser = parse_size)]
    slab_size: Option<u64>,
}

/// How to serve it.
#[derive(clap::Args)]
pub(crate) struct ServeFlags {
    /// How to reach the donors' memory
    #[arg(long, value_enum, default_value_t)]
    transport: Transport,

    /// How many threads serve the volume [default: one for each CPU, up to 4]
    #[arg(long, value_name = "N", hide_short_help = true, value_parser = value_parser!(u16).range(1..=i64::from(MAX_QUEUES)))]
    queues: Option<u16>,

    #[command(flatten)]
    pub(crate) run_dir: RunDir,
}

impl ShapeFlags {
    pub(crate) fn spec(&self, name: Name) -> Spec {
        let geometry = Geometry::new(self.size, self.slab_size, self.copies)
            .unwrap_or_else(|error| wrong_usage(&error.to_string()));
        Spec { name, geometry, zone: self.zone.clone().unwrap_or_else(swapmeet_host::name) }
    }
}

impl ServeFlags {
    /// For a front end that can have at most `max_queues`.
    pub(crate) fn serving(&self, max_queues: u16) -> anyhow::Result<Serving> {
        if self.transport == Transport::Rdma {
            rdma::check_devices()?;
        }
        let default = DEFAULT_MAX_QUEUES.min(swapmeet_host::cpus());
        Ok(Serving {
            queues: self.queues.unwrap_or(default).min(max_queues),
            transport: self.transport,
        })
    }
}

/// Looks up the members and reads the key. This blocks.
pub(crate) fn access(flags: &PoolFlags) -> anyhow::Result<Access> {
    if flags.join.is_empty() {
        wrong_usage("no donors are named. Name one with --join or in SWAPMEET_JOIN");
    }
    let (join, unknown) = flags.resolve();
    ensure!(!join.is_empty(), "no donor answered ({}). Check --join", unknown.join("; "));
    unknown.iter().for_each(|unknown| log::warn!("going on without {unknown}"));
    let local = flags.network.as_ref().map(|network| network.own_address(&join)).transpose()?;
    Ok(Access { join, key: flags.key()?, local })
}

fn wrong_usage(message: &str) -> ! {
    clap::Error::raw(ErrorKind::ValueValidation, format!("{message}\n")).exit()
}
