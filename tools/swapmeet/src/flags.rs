//! The flags that several commands share.

use std::time::Duration;

use clap::value_parser;
use swapmeet_cli::metrics::MetricsFlag;
use swapmeet_cli::{
    PoolFlags, TransportFlag, parse_duration, parse_nonzero_duration, parse_size, wrong_usage,
};
use swapmeet_daemon::layouts::{self, LayoutName};
use swapmeet_daemon::{Job, RunDir};
use swapmeet_host::memory::is_small_host;
use swapmeet_protocol::limits::{MAX_COPIES, MAX_QUEUES};
use swapmeet_protocol::{Kind, Name, VolumeId};
use swapmeet_transport::rdma;
use swapmeet_volume::{Geometry, ServeOptions, Spec};

/// The most queues that a volume gets by default. Each queue costs a thread, its buffers and a
/// connection to every donor, and with fewer queues each gets larger batches.
const DEFAULT_MAX_QUEUES: u16 = 4;

/// A duration, or `None` for `never`. The alias hides the `Option` from clap, which would otherwise
/// treat the flag as optional instead of letting its parser return `None`.
pub(crate) type Limit = Option<Duration>;

/// How to lay a new volume out.
#[derive(clap::Args)]
pub(crate) struct ShapeFlags {
    /// One more than the number of donors that may be lost at once, from 1 to 4
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u8).range(1..=i64::from(MAX_COPIES)))]
    pub(crate) copies: u8,

    /// The unit in which memory is lent to a mirrored volume [default: chosen from --size]
    #[arg(long, value_name = "SIZE", hide_short_help = true, value_parser = parse_size)]
    pub(crate) slab_size: Option<u64>,
}

/// `--zone`.
#[derive(clap::Args)]
pub(crate) struct ZoneFlag {
    /// Donors in this zone get no swap, and other slabs only as a last resort [default: this host's
    /// name]
    #[arg(long)]
    zone: Option<Name>,
}

/// How to serve it.
#[derive(clap::Args)]
pub(crate) struct ServeFlags {
    /// How to reach the donors' memory. Swap over iWARP needs auto
    #[arg(long, value_enum, default_value_t)]
    transport: TransportFlag,

    /// The traffic class of RoCE packets: four times the DSCP, as in 104 for 26 [default: the
    /// NIC's]
    #[arg(long, value_name = "N", hide_short_help = true)]
    traffic_class: Option<u8>,

    /// How many threads serve the volume [default: one for every two CPUs, up to 4. A packed volume
    /// has at least two if there are two CPUs and 512 MiB of RAM]
    #[arg(long, value_name = "N", hide_short_help = true, value_parser = value_parser!(u16).range(1..=i64::from(MAX_QUEUES)))]
    queues: Option<u16>,

    /// Fail I/O that has waited this long for a donor
    #[arg(long, value_name = "DURATION", hide_short_help = true, default_value = "never", value_parser = parse_duration)]
    io_timeout: Limit,

    /// Read and check every copy at least this often [default: 24h]
    #[arg(long, value_name = "DURATION", hide_short_help = true, value_parser = parse_nonzero_duration)]
    scrub_period: Option<Duration>,

    #[command(flatten)]
    pub(crate) zone: ZoneFlag,

    #[command(flatten)]
    pub(crate) run_dir: RunDir,

    #[command(flatten)]
    pub(crate) metrics: MetricsFlag,
}

impl ShapeFlags {
    /// Describes a new mirrored volume of `size_bytes` that may grow to `max_bytes`, which must be
    /// no less. Exits with a usage error if the sizes break a limit.
    pub(crate) fn spec(
        &self,
        name: Name,
        zone: Name,
        size_bytes: u64,
        max_bytes: Option<u64>,
    ) -> Spec {
        let geometry = |bytes| {
            Geometry::new(bytes, self.slab_size, self.copies)
                .unwrap_or_else(|error| wrong_usage(&error.to_string()))
        };
        let base_bytes = geometry(size_bytes).bytes();
        let geometry = geometry(max_bytes.unwrap_or(size_bytes));
        Spec {
            volume: VolumeId::random(),
            name,
            geometry,
            layout: layouts::for_new_volume(geometry),
            base_bytes,
            zone,
            lease: None,
            granted_bytes: Default::default(),
        }
    }
}

impl ZoneFlag {
    pub(crate) fn name(&self) -> Name {
        self.zone.clone().unwrap_or_else(swapmeet_host::name)
    }
}

impl ServeFlags {
    /// The job of serving a volume with these flags.
    pub(crate) fn job<'a>(&'a self, name: &'a Name, kind: Kind, pool: &'a PoolFlags) -> Job<'a> {
        Job {
            name,
            kind,
            layout: if kind == Kind::Cache { LayoutName::Cache } else { LayoutName::Mirrored },
            dimensions: None,
            priority: None,
            nbd_socket: None,
            origin: None,
            pool,
            run_dir: &self.run_dir,
            metrics: &self.metrics,
            arguments: &crate::ARGUMENTS,
            make_options: Box::new(|layout, max_queues| self.options(name, layout, max_queues)),
        }
    }

    /// The options for serving the volume `name` on a front end that can have at most `max_queues`.
    fn options(
        &self,
        name: &Name,
        layout: LayoutName,
        max_queues: u16,
    ) -> anyhow::Result<ServeOptions> {
        if self.transport == TransportFlag::Rdma {
            rdma::check_devices()?;
        }
        Ok(ServeOptions {
            buffer_bytes: swapmeet_queue::BUFFER_BYTES,
            queues: self
                .queues
                .unwrap_or(default_queues(layout, swapmeet_host::cpus(), is_small_host()))
                .min(max_queues),
            transport: self.transport.into(),
            traffic_class: self.traffic_class,
            zone: self.zone.name(),
            io_timeout: self.io_timeout,
            scrub_period: self.scrub_period.unwrap_or(ServeOptions::DEFAULT_SCRUB_PERIOD),
            state_file: Some(self.run_dir.state_file(name)),
            max_donors: None,
            keeps_write_intents: false,
        })
    }
}

/// How many queues a volume gets without `--queues`. A packed volume's queues compress each page,
/// so a single one would limit its writes while the host's other CPU is idle. A small host needs
/// the memory of that second queue more.
fn default_queues(layout: LayoutName, cpus: u16, is_small_host: bool) -> u16 {
    let least = if layout == LayoutName::Packed && !is_small_host { cpus.clamp(1, 2) } else { 1 };
    (cpus / 2).clamp(least, DEFAULT_MAX_QUEUES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_packed_volume_with_few_cpus_and_enough_ram_gets_an_extra_queue() {
        let queues = |layout, is_small_host| {
            [1, 2, 3, 4, 6, 64].map(|cpus| default_queues(layout, cpus, is_small_host))
        };
        assert_eq!(queues(LayoutName::Mirrored, false), [1, 1, 1, 2, 3, 4]);
        assert_eq!(queues(LayoutName::Packed, false), [1, 2, 2, 2, 3, 4]);
        assert_eq!(queues(LayoutName::Packed, true), [1, 1, 1, 2, 3, 4]);
    }
}
