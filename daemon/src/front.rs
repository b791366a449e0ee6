//! The two front ends, a ublk block device and an NBD export, behind one interface.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use swapmeet_host::memory;
use swapmeet_nbd_target::{Export, Handover, Socket, Terms};
use swapmeet_protocol::Name;
use swapmeet_queue::Queue;
use swapmeet_ublk_target::{Device, Prepared};
use swapmeet_volume::Volume;
use tokio::time::{sleep, timeout};

use crate::swap_area;

/// How long a detach waits for NBD clients to go. The export may not yet have noticed that a client
/// has just disconnected.
const DISCONNECT_GRACE: Duration = Duration::from_secs(1);
const DISCONNECT_POLL: Duration = Duration::from_millis(5);

/// The resources that a front end needs in order to start. They are acquired before the volume is
/// touched, so that a failure to get them changes nothing.
pub(crate) enum FrontSetup {
    /// The proof that this process is hardened, and the size of the queues' buffers.
    Ublk(Prepared, usize),
    /// The listening socket, and the clients that an earlier worker has handed over.
    Nbd(Socket, Vec<(OwnedFd, Terms)>),
}

/// A running front end.
pub(crate) enum Front {
    Ublk(Device),
    Nbd(Export),
}

impl Front {
    pub(crate) async fn start(
        setup: FrontSetup,
        name: &Name,
        volume: &dyn Volume,
        queues: Vec<Queue>,
    ) -> anyhow::Result<Self> {
        let shape = volume.shape();
        Ok(match setup {
            FrontSetup::Ublk(prepared, buffer_bytes) => {
                volume.reserve_bytes().map_or(Ok(()), memory::raise_reserve).context(
                    "make /proc/sys writable, because vm.min_free_kbytes must be raised",
                )?;
                Self::Ublk(
                    Device::start(&prepared, volume.id(), shape, queues, buffer_bytes).await?,
                )
            }
            FrontSetup::Nbd(socket, clients) => {
                Self::Nbd(Export::start(socket, clients, name.clone(), shape, queues)?)
            }
        })
    }

    /// True if this is a block device that an earlier worker served, and that this one has taken
    /// over.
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

    /// Offers a volume that has grown at its new size, as far as the front end can.
    pub(crate) fn grow(&self, size_bytes: u64) {
        match self {
            Self::Ublk(device) => device.grow(size_bytes),
            Self::Nbd(export) => export.grow(size_bytes),
        }
    }

    /// Gets ready for this process to be killed, with no client noticing. Returns what the next
    /// worker needs. A block device needs nothing, since the kernel keeps it and reissues its I/O.
    pub(crate) async fn pause(&self) -> anyhow::Result<Option<Handover>> {
        match self {
            Self::Ublk(_) => Ok(None),
            Self::Nbd(export) => Ok(Some(export.pause().await?)),
        }
    }

    /// Ends any [`Self::pause`].
    pub(crate) fn resume(&self) {
        if let Self::Nbd(export) = self {
            export.resume();
        }
    }

    /// Turns swap off if the device is swap, and fails if anything else is using the volume.
    pub(crate) fn vacate(&self) -> LocalBoxFuture<'static, anyhow::Result<()>> {
        match self {
            Self::Ublk(device) => swap_area::vacate(device.path().to_owned()).boxed_local(),
            Self::Nbd(export) => until_unused(export.clients()).boxed_local(),
        }
    }

    /// Starts to remove the front end. It is gone only once its I/O has ended: see
    /// [`Self::removed`].
    pub(crate) fn stop(&mut self) {
        match self {
            Self::Ublk(device) => device.stop(),
            Self::Nbd(export) => export.stop(),
        }
    }

    /// Waits until the front end is gone. The wait may be cancelled and begun again, but must not
    /// be repeated once it has returned.
    pub(crate) async fn removed(&mut self) -> anyhow::Result<()> {
        match self {
            Self::Ublk(device) => Ok(device.removed().await?),
            Self::Nbd(export) => Ok(export.removed().await?),
        }
    }
}

async fn until_unused(clients: impl Fn() -> usize) -> anyhow::Result<()> {
    let left = timeout(DISCONNECT_GRACE, async {
        while clients() > 0 {
            sleep(DISCONNECT_POLL).await;
        }
    });
    ensure!(left.await.is_ok(), "NBD clients are connected to it. Stop them first, or use --force");
    Ok(())
}
