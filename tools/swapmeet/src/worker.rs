//! What `swap` and `attach` have in common: a parent, and a worker that starts a volume or takes over.

use std::path::Path;

use anyhow::ensure;
use swapmeet_host::{PoolFlags, harden};
use swapmeet_nbd_target as nbd;
use swapmeet_protocol::limits::MAX_QUEUES;
use swapmeet_protocol::{Kind, Name};
use swapmeet_ublk_target::{self as ublk, Prepared};
use swapmeet_volume::{Access, Queue, Serving, Volume};

use crate::commands::control;
use crate::daemon::{Daemon, Ears};
use crate::flags::{self, ServeFlags};
use crate::front::Site;
use crate::parent;

const TMPFS_MAGIC: u32 = 0x0102_1994;
const RAMFS_MAGIC: u32 = 0x8584_58f6;

/// What to serve, and how.
pub(crate) struct Job<'a> {
    pub(crate) name: &'a Name,
    /// It is swap if it has one.
    pub(crate) priority: Option<u16>,
    /// It is a block device unless it has one.
    pub(crate) nbd_socket: Option<&'a Path>,
    pub(crate) pool: &'a PoolFlags,
    pub(crate) serve: &'a ServeFlags,
}

impl Job<'_> {
    /// `start` makes the volume, where there is none to take over.
    pub(crate) fn run(
        &self,
        start: impl AsyncFnOnce(&mut Ears, Access, Serving) -> anyhow::Result<(Volume, Vec<Queue>)>,
    ) -> anyhow::Result<()> {
        let (access, is_nbd) = (parent::briefing()?, self.nbd_socket.is_some());
        let serving =
            self.serve.serving(self.name, if is_nbd { MAX_QUEUES } else { ublk::max_queues() })?;
        let prepared = match self.nbd_socket {
            None => Ok(ublk::check_host().and_then(|()| Prepared::new(serving.buffer_bytes()))?),
            Some(path) => {
                Err((path, harden_if_allowed(serving.buffer_bytes() + nbd::MAX_MEMORY_BYTES)))
            }
        };
        control(async {
            let Some(access) = access else {
                // Workers inherit this, and need it from their first moment.
                match &prepared {
                    Err((_, Err(error))) => log::warn!("do not swap to this export: {error}"),
                    _ => harden::reach_into_reserve(),
                }
                return parent::supervise(
                    flags::access(self.pool)?,
                    &self.serve.run_dir.state_file(self.name),
                )
                .await;
            };
            let mut ears = Ears::open(&self.serve.run_dir, self.name)?;
            let site = match prepared {
                Ok(prepared) => Site::Ublk(prepared),
                Err((path, _)) => Site::Nbd(nbd::Socket::bind(path)?),
            };
            let volume = match self.recover(&access, &serving).await? {
                Some(volume) => volume,
                None => start(&mut ears, access, serving).await?,
            };
            Daemon::run(ears, volume, site, self.priority).await
        })
    }

    async fn recover(
        &self,
        access: &Access,
        serving: &Serving,
    ) -> anyhow::Result<Option<(Volume, Vec<Queue>)>> {
        let recovered = Volume::recover(access.clone(), serving.clone()).await;
        let Some((volume, queues)) =
            recovered.map_err(|error| anyhow::Error::new(error).context(TryAgain))?
        else {
            self.warn_of_a_disk();
            return Ok(None);
        };
        let (name, kind) = (self.name, volume.kind());
        ensure!(
            (kind == Kind::Swap) == self.priority.is_some(),
            "{name} is a {kind} volume whose daemon has died. Run that command again, or use `swapmeet detach {name} --force`"
        );
        log::info!("taking {name} over from a worker that has died");
        Ok(Some((volume, queues)))
    }

    fn warn_of_a_disk(&self) {
        let dir = self.serve.run_dir.path();
        let kind =
            rustix::fs::statfs(&dir).ok().and_then(|system| u32::try_from(system.f_type).ok());
        if self.nbd_socket.is_none() && !matches!(kind, Some(TMPFS_MAGIC | RAMFS_MAGIC)) {
            log::warn!(
                "{dir:?} is not in RAM, so swap could deadlock on it. Give --run-dir a tmpfs"
            );
        }
    }
}

/// Marks an error that has left the volume and its device as a dead worker had left them.
#[derive(Debug)]
pub(crate) struct TryAgain;

impl std::fmt::Display for TryAgain {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("cannot take over from the last worker")
    }
}

fn harden_if_allowed(bytes: u64) -> Result<(), harden::HardenError> {
    harden::abort_on_panic();
    harden::lock_in_ram(bytes).and(harden::become_io_flusher())
}
