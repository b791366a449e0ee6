//! The startup that `swap`, `scratch`, `attach` and `cache` share. It hardens the process, and then
//! runs either as the parent, or as a worker that starts a volume or takes over a dead worker's.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::path::{self, Path};

use anyhow::ensure;
use swapmeet_cli::PoolFlags;
use swapmeet_cli::key_watch::HeldKeys;
use swapmeet_cli::metrics::MetricsFlag;
use swapmeet_host::{harden, numa, route_to};
use swapmeet_nbd_target as nbd;
use swapmeet_protocol::limits::MAX_QUEUES;
use swapmeet_protocol::{Kind, Name, Record, VolumeId};
use swapmeet_transport::{Transport, rdma};
use swapmeet_ublk_target::{self as ublk, Prepared};
use swapmeet_volume::{Access, Pool, ServeOptions, VolumeError};

use crate::access;
use crate::front::FrontSetup;
use crate::inbox::Inbox;
use crate::layouts::{self, Dimensions, LayoutName, Opened};
use crate::link::{PoolConfig, WorkerConfig};
use crate::metrics::Scraper;
use crate::parent_link::{ParentLink, Started};
use crate::run_dir::RunDir;
use crate::runtime::on_control_thread;
use crate::serve::Daemon;
use crate::supervisor::{self, Inherited, Origin, Setup};

const TMPFS_MAGIC: u32 = 0x0102_1994;
const RAMFS_MAGIC: u32 = 0x8584_58f6;

/// What a daemon is to serve, and how.
pub struct Job<'a> {
    /// The volume's name on this host.
    pub name: &'a Name,
    /// What the volume is for.
    pub kind: Kind,
    /// The layout that the volume gets if it has to be made.
    pub layout: LayoutName,
    /// The dimensions that the command line gives to a swap or scratch volume.
    pub dimensions: Option<Dimensions>,
    /// The swap priority, if the daemon is to turn swap on.
    pub priority: Option<u16>,
    /// The socket of an NBD export. Without one, the volume is a block device.
    pub nbd_socket: Option<&'a Path>,
    /// A cache's origin, and whether that is only read.
    pub origin: Option<(&'a Path, bool)>,
    /// How to reach the pool.
    pub pool: &'a PoolFlags,
    /// Where the daemon keeps its lock, socket and state file.
    pub run_dir: &'a RunDir,
    /// Where the parent serves metrics, if anywhere.
    pub metrics: &'a MetricsFlag,
    /// The command line with which the parent starts its workers.
    pub arguments: &'a [OsString],
    /// Makes the volume's options, given its layout and the most queues that its front end can
    /// have.
    pub make_options: Box<dyn Fn(LayoutName, u16) -> anyhow::Result<ServeOptions> + 'a>,
}

/// The result of hardening the process against deadlock on swap. A block device is not served
/// unless every protection is in place. An NBD export is served regardless, with a warning.
enum Hardened<'a> {
    ForUblk(Prepared),
    ForNbd(&'a Path, Result<(), harden::HardenError>),
}

impl Job<'_> {
    /// Runs the daemon until its volume has ended, as the parent or as a worker. A worker calls
    /// `start` to make the volume if there is none to take over. For a cache it always calls
    /// `start`.
    pub fn run(
        &self,
        start: impl AsyncFnOnce(&mut Inbox, Access, ServeOptions) -> anyhow::Result<Opened>,
    ) -> anyhow::Result<()> {
        supervisor::capture_stderr()?;
        let max_queues = if self.nbd_socket.is_some() { MAX_QUEUES } else { ublk::max_queues() };
        let mut options = (self.make_options)(
            self.layout,
            if self.kind == Kind::Cache { 1 } else { max_queues },
        )?;
        let hardened = self.harden(&options)?;
        on_control_thread(async {
            // The kernel has named this process after the path in `/proc` by which it was run.
            if supervisor::has_full_arguments() {
                let _ = rustix::thread::set_name(c"swapmeet");
            }
            if !supervisor::is_worker() {
                return self.supervise(&hardened).await;
            }
            let Started { parent, config, access, handover } =
                ParentLink::start(self.pool.key_file.path_or_default(), |it| self.check_paths(it))
                    .await?;
            let mut inbox = match &config.removed_state {
                None => Inbox::open(self.run_dir, self.name)?,
                Some(path) => {
                    options.state_file = Some(path.clone());
                    Inbox::unclaimed(self.run_dir, self.name)?
                }
            };
            if !config.is_replacement {
                self.warn_if_iwarp_has_no_fallback(&access, &options);
            }
            let left = layouts::record_left(&options).ok().flatten();
            if self.nbd_socket.is_none() && self.kind != Kind::Cache {
                options.buffer_bytes = ublk::buffer_bytes(left.as_ref().map(|it| it.volume));
            }
            let mut setup = match hardened {
                Hardened::ForUblk(prepared) => FrontSetup::Ublk(prepared, options.buffer_bytes),
                Hardened::ForNbd(path, _) => match handover {
                    Some(it) => {
                        FrontSetup::Nbd(nbd::Socket::inherit(it.listener, path)?, it.clients)
                    }
                    None => FrontSetup::Nbd(nbd::Socket::bind(path)?, Vec::new()),
                },
            };
            self.ensure_no_waiting_device(left.as_ref())?;
            let recovered = match self.kind {
                Kind::Swap | Kind::Scratch | Kind::Named => {
                    self.recover(&config, &access, &options, left.as_ref()).await?
                }
                Kind::Cache => None,
            };
            let volume = match recovered {
                Some(recovered) => recovered,
                None => start(&mut inbox, access, options).await?,
            };
            // The last worker's clients must not go on with other data, such as another origin's.
            if let FrontSetup::Nbd(_, clients) = &mut setup
                && left.is_none_or(|it| it.volume != volume.0.id())
            {
                clients.clear();
            }
            if let Some(socket) = self.nbd_socket.filter(|_| config.removed_state.is_none()) {
                self.run_dir.link_export(self.name, socket);
            }
            Daemon::run(inbox, parent, volume, setup, self.priority).await
        })
    }

    /// Fails if a path on the command line no longer leads where it did for the running `volume`.
    fn check_paths(&self, volume: VolumeId) -> anyhow::Result<()> {
        ensure!(
            self.nbd_socket.is_none_or(|socket| path::absolute(socket).is_ok()),
            "--nbd is relative to a directory that is gone. Detach the volume, and start it again"
        );
        let Some((path, is_read_only)) = self.origin else { return Ok(()) };
        layouts::check_origin(path, is_read_only, volume)
    }

    fn harden(&self, options: &ServeOptions) -> anyhow::Result<Hardened<'_>> {
        let bytes = layouts::buffer_bytes(self.layout, options);
        let Some(path) = self.nbd_socket else {
            ublk::check_host()?;
            return Ok(Hardened::ForUblk(Prepared::new(bytes)?));
        };
        harden::abort_on_panic();
        let locked = harden::lock_in_ram(bytes + nbd::MAX_MEMORY_BYTES);
        Ok(Hardened::ForNbd(path, locked.and(harden::become_io_flusher())))
    }

    /// Runs as the parent: looks up the pool, serves the metrics, and runs workers.
    async fn supervise(&self, hardened: &Hardened<'_>) -> anyhow::Result<()> {
        match hardened {
            Hardened::ForNbd(_, Err(error)) => log::warn!("do not swap to this export: {error}"),
            // Workers inherit the right to use the kernel's memory reserve, and need it from the
            // moment they start.
            _ => harden::reach_into_reserve(),
        }
        let (origin, metrics) = match Inherited::receive()? {
            Some(mut inherited) => {
                let metrics = inherited.metrics.take();
                (Origin::Reloaded(inherited.into()), metrics)
            }
            None => (Origin::Started(self.look_up_pool()?), None),
        };
        let scraper = Scraper::new(self.run_dir.clone(), self.name.clone());
        let metrics = self.metrics.serve_on(metrics, async move || scraper.page().await)?;
        let (&Self { run_dir, name, arguments, .. }, key_file) =
            (self, self.pool.key_file.path_or_default());
        supervisor::supervise(Setup { run_dir, name, arguments, key_file, metrics }, origin).await
    }

    /// Reads the key file and looks the donors up, once for all the daemon's workers.
    fn look_up_pool(&self) -> anyhow::Result<PoolConfig> {
        let access = match self.kind {
            Kind::Swap | Kind::Scratch | Kind::Named => access::required(self.pool)?,
            Kind::Cache => access::optional(self.pool)?,
        };
        // Bind to the NUMA node of the NIC that leads to the donors. Workers inherit the binding.
        local_address(&access).into_iter().for_each(numa::bind_to_nic_node);
        let keys = HeldKeys::new(access.keys.borrow().clone());
        Ok(PoolConfig { join: access.join, keys, local: access.local })
    }

    /// Fails if this job is an NBD export, and a dead daemon has left a block device under the same
    /// name. The export would take over that device's state, and leave the device's I/O waiting.
    fn ensure_no_waiting_device(&self, left: Option<&Record>) -> anyhow::Result<()> {
        let is_waiting =
            self.nbd_socket.and(left).is_some_and(|record| ublk::has_device(record.volume));
        ensure!(!is_waiting, VolumeError::Uncleared(self.name.clone()));
        Ok(())
    }

    /// Takes over the volume that a dead worker has left under this name. Returns `None` if a
    /// volume must be started afresh. A parent's first worker must also check that what was left is
    /// what this job asks for, since it comes from an earlier command.
    async fn recover(
        &self,
        config: &WorkerConfig,
        access: &Access,
        options: &ServeOptions,
        left: Option<&Record>,
    ) -> anyhow::Result<Option<Opened>> {
        let Some((mut volume, queues)) = layouts::recover(access.clone(), options.clone())? else {
            self.warn_if_run_dir_is_on_disk();
            return Ok(None);
        };
        let (name, kind) = (self.name, volume.kind());
        if !config.is_replacement {
            if volume.is_ending() {
                volume.end().await?;
                return Ok(None);
            }
            if let Some(asked) = self.dimensions.filter(|_| kind == self.kind)
                && let Some(flags) = left.and_then(|record| asked.overruled_by(record))
            {
                log::warn!(
                    "{name} is taken over from a daemon that died, and keeps {flags}. To change \
                     that, use `swapmeet detach {name}` and start it again"
                );
            }
            let is_another = match (kind, self.kind) {
                (Kind::Swap, Kind::Swap) | (Kind::Scratch, Kind::Scratch) => false,
                (Kind::Named, Kind::Named) => {
                    let is_superseded = match (Pool::find(access.clone()).await, left) {
                        (Ok(mut pool), Some(own)) => pool.has_superseded(own).await,
                        _ => false,
                    };
                    if is_superseded && !ublk::has_device(volume.id()) {
                        log::info!("{name} has moved on since its daemon died here");
                        return Ok(None);
                    }
                    is_superseded
                }
                _ => true,
            };
            ensure!(!is_another, VolumeError::Uncleared(name.clone()));
        }
        log::info!("taking {name} over from a worker that has ended");
        Ok(Some((volume, queues)))
    }

    /// Warns of swap that could not reconnect once memory has run out.
    fn warn_if_iwarp_has_no_fallback(&self, access: &Access, options: &ServeOptions) {
        let is_iwarp = |local| rdma::is_iwarp_at(SocketAddr::new(local, 0)).unwrap_or(false);
        if self.kind == Kind::Swap
            && options.transport == Transport::Rdma
            && local_address(access).is_some_and(is_iwarp)
        {
            log::warn!(
                "swap over iWARP can stall if a connection breaks when memory has run out, unless \
                 it may reconnect by TCP. Use --transport auto"
            );
        }
    }

    /// Warns if a block device's run directory is not in RAM.
    fn warn_if_run_dir_is_on_disk(&self) {
        let dir = self.run_dir.path();
        let kind =
            rustix::fs::statfs(&dir).ok().and_then(|system| u32::try_from(system.f_type).ok());
        if self.nbd_socket.is_none() && !matches!(kind, Some(TMPFS_MAGIC | RAMFS_MAGIC)) {
            log::warn!(
                "{dir:?} is not in RAM, so swap could deadlock on it. Give --run-dir a tmpfs"
            );
        }
    }
}

/// The address from which this host reaches the donors.
fn local_address(access: &Access) -> Option<IpAddr> {
    access.local.or_else(|| access.addresses().find_map(|it| route_to(it).ok()))
}
