//! The two front ends, behind one face.

use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use swapmeet_host::memory;
use swapmeet_nbd_target::{Export, Socket};
use swapmeet_protocol::Name;
use swapmeet_queue::Queue;
use swapmeet_ublk_target::{Device, Prepared};
use swapmeet_volume::Volume;
use tokio::time::{sleep, timeout};

use crate::swap_area;

/// How long a client that has just finished may take to be noticed.
const FAREWELL: Duration = Duration::from_secs(1);
const FAREWELL_POLL: Duration = Duration::from_millis(5);

/// Where a front end will be, made ready before the volume is touched.
pub(crate) enum Site {
    Ublk(Prepared),
    Nbd(Socket),
}

pub(crate) enum Front {
    Ublk(Device),
    Nbd(Export),
}

impl Front {
    pub(crate) async fn start(
        site: Site,
        name: &Name,
        volume: &dyn Volume,
        queues: Vec<Queue>,
    ) -> anyhow::Result<Self> {
        let shape = volume.shape();
        Ok(match site {
            Site::Ublk(prepared) => {
                volume.reserve_bytes().map_or(Ok(()), memory::raise_reserve).context(
                    "make /proc/sys writable, because vm.min_free_kbytes must be raised",
                )?;
                Self::Ublk(Device::start(&prepared, volume.id(), shape, queues).await?)
            }
            Site::Nbd(socket) => Self::Nbd(Export::start(socket, name.clone(), shape, queues)?),
        })
    }

    /// Whether it is the very one that an earlier worker served.
    pub(crate) fn is_recovered(&self) -> bool {
        matches!(self, Self::Ublk(device) if device.is_recovered())
    }

    /// The device's path, or the export's URI.
    pub(crate) fn location(&self) -> String {
        match self {
            Self::Ublk(device) => device.path().display().to_string(),
            Self::Nbd(export) => export.uri().to_owned(),
        }
    }

    /// Turns swap off, and fails if anything else is using the volume.
    pub(crate) fn vacate(&self) -> LocalBoxFuture<'static, anyhow::Result<()>> {
        match self {
            Self::Ublk(device) => swap_area::vacate(device.path().to_owned()).boxed_local(),
            Self::Nbd(export) => until_unused(export.clients()).boxed_local(),
        }
    }

    /// Starts to remove it, which takes until its I/O has ended.
    pub(crate) fn stop(&mut self) {
        match self {
            Self::Ublk(device) => device.stop(),
            Self::Nbd(export) => export.stop(),
        }
    }

    /// Waits until it is gone. It may be cancelled, but returns once.
    pub(crate) async fn removed(&mut self) -> anyhow::Result<()> {
        match self {
            Self::Ublk(device) => Ok(device.removed().await?),
            Self::Nbd(export) => Ok(export.removed().await?),
        }
    }
}

async fn until_unused(clients: impl Fn() -> usize) -> anyhow::Result<()> {
    let left = timeout(FAREWELL, async {
        while clients() > 0 {
            sleep(FAREWELL_POLL).await;
        }
    });
    ensure!(left.await.is_ok(), "NBD clients are connected to it. Stop them first, or use --force");
    Ok(())
}
