//! Firm volumes and caches, behind one face.

use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_protocol::{Kind, VolumeId};
use swapmeet_queue::Shape;
use swapmeet_volume::{Cache, Status, Volume, VolumeError};

pub(crate) enum Served {
    Firm(Volume),
    Cache(Box<Cache>),
}

impl Served {
    pub(crate) fn firm(&self) -> Option<&Volume> {
        match self {
            Self::Firm(volume) => Some(volume),
            Self::Cache(_) => None,
        }
    }

    pub(crate) fn id(&self) -> VolumeId {
        match self {
            Self::Firm(volume) => volume.id(),
            Self::Cache(cache) => cache.id(),
        }
    }

    pub(crate) fn kind(&self) -> Kind {
        self.firm().map_or(Kind::Cache, Volume::kind)
    }

    pub(crate) fn shape(&self) -> Shape {
        let (block_bytes, has_origin) = match self {
            Self::Firm(_) => (PAGE_BYTES.try_into().unwrap_or(u32::MAX), false),
            Self::Cache(cache) => (cache.block_bytes(), true),
        };
        Shape { size_bytes: self.status().max_bytes, block_bytes, has_origin }
    }

    pub(crate) fn status(&self) -> Status {
        match self {
            Self::Firm(volume) => volume.status(),
            Self::Cache(cache) => cache.status(),
        }
    }

    /// Whether a device may be waiting for it.
    pub(crate) fn has_opened(&self) -> bool {
        match self {
            Self::Firm(volume) => volume.has_opened(),
            Self::Cache(cache) => swapmeet_ublk_target::is_waiting(cache.id()),
        }
    }

    pub(crate) fn abandon(&self) {
        match self {
            Self::Firm(volume) => volume.abandon(),
            Self::Cache(cache) => cache.abandon(),
        }
    }

    pub(crate) async fn end(&mut self) -> Result<(), VolumeError> {
        match self {
            Self::Firm(volume) => volume.end().await?,
            Self::Cache(cache) => cache.end().await,
        }
        Ok(())
    }
}
