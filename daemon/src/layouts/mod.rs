//! Chooses a layout, and opens a volume of it. All other code sees only the [`Volume`] trait.

mod cache;

use swapmeet_cache::CacheVolume;
use swapmeet_mirror::MirrorVolume;
use swapmeet_protocol::{Kind, Layout};
use swapmeet_queue::Queue;
use swapmeet_volume::{
    Access, ClaimOptions, Geometry, Grants, Linux, Locked, ServeOptions, Volume, VolumeError,
    left_behind,
};

pub use self::cache::start_cache;
pub use swapmeet_cache::CacheOptions;

/// A volume that is ready to be served, and the queues for its front end.
pub type Opened = (Box<dyn Volume>, Vec<Queue>);

/// How a volume keeps its pages on donors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LayoutName {
    /// Whole copies of every slab.
    Mirrored,
    /// Compressed and sealed pages, in stripes with parity.
    Packed,
    /// One copy of some pages of an origin, which has them all.
    Cache,
}

impl LayoutName {
    /// The name in `status --json` and in the metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Mirrored => "mirrored",
            Self::Packed => "packed",
            Self::Cache => "cache",
        }
    }
}

/// The layout of a new swap or named volume.
pub fn for_new_volume(geometry: Geometry) -> Layout {
    swapmeet_mirror::record_layout(geometry)
}

/// True if this program can attach a named volume that has `layout`.
pub fn can_attach(layout: &Layout) -> bool {
    swapmeet_mirror::is_mirrored(layout)
}

/// Starts a swap volume on the slabs that donors have granted.
pub async fn start_swap(grants: Grants, options: ServeOptions) -> Result<Opened, VolumeError> {
    MirrorVolume::start(grants, options, &Linux).await.map(boxed)
}

/// Becomes the writer of a named volume.
pub async fn attach(
    locked: Locked,
    claim: ClaimOptions,
    options: ServeOptions,
) -> Result<Opened, VolumeError> {
    MirrorVolume::attach(locked, claim, options, &Linux).await.map(boxed)
}

/// Takes over the swap or named volume of a worker that has died in this boot, if there is one.
pub(crate) fn recover(
    access: Access,
    options: ServeOptions,
) -> Result<Option<Opened>, VolumeError> {
    Ok(MirrorVolume::recover(access, options, &Linux)?.map(boxed))
}

/// Takes over a dead worker's volume of any kind, only in order to end it.
pub(crate) fn recover_to_end(
    access: Access,
    options: ServeOptions,
) -> Result<Option<Opened>, VolumeError> {
    match options.state_file.as_deref().map(left_behind).transpose()?.flatten() {
        Some(record) if record.kind == Kind::Cache => {
            let nothing = CacheOptions { max_bytes: Some(0), miss_cost: None };
            Ok(Some(boxed(CacheVolume::start(access, record, None, nothing, options)?)))
        }
        _ => recover(access, options),
    }
}

/// The RAM to set aside for the buffers of a volume of this `kind` that has `queues` queues.
pub(crate) fn buffer_bytes(kind: Kind, queues: u16) -> u64 {
    if kind == Kind::Cache {
        CacheVolume::BUFFER_BYTES
    } else {
        swapmeet_mirror::buffer_bytes(queues)
    }
}

fn boxed((volume, queues): (impl Volume + 'static, Vec<Queue>)) -> Opened {
    (Box::new(volume), queues)
}
