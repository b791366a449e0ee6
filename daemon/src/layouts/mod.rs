//! Chooses a layout, and opens a volume of it. All other code sees only the [`Volume`] trait.

mod cache;
mod temporary;

use swapmeet_cache::CacheVolume;
use swapmeet_mirror::MirrorVolume;
use swapmeet_packed::PackedVolume;
use swapmeet_protocol::{Kind, Layout, Record};
use swapmeet_queue::Queue;
use swapmeet_volume::{
    Access, ClaimOptions, Geometry, Linux, Locked, ServeOptions, Volume, VolumeError, left_behind,
};

pub(crate) use self::cache::check_origin;
pub use self::cache::{CacheJob, start_cache};
pub use self::temporary::{Dimensions, Granted, Temporary};
pub use swapmeet_cache::CacheOptions;
pub use swapmeet_mirror::{Exporting, Importing, Scrubbed, empty_table, scrub};
pub use swapmeet_packed::{Codec, PackedSpec};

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

/// The layout that the record of a new mirrored volume names.
pub fn for_new_volume(geometry: Geometry) -> Layout {
    swapmeet_mirror::record_layout(geometry)
}

/// True if this program can attach a named volume that has `layout`.
pub fn can_attach(layout: &Layout) -> bool {
    swapmeet_mirror::is_mirrored(layout)
}

/// Becomes the writer or the tender of a named volume.
pub async fn attach(
    locked: Locked,
    claim: ClaimOptions,
    options: ServeOptions,
) -> Result<Opened, VolumeError> {
    let record = locked.record();
    if record.kind == Kind::Scratch || record.kind == Kind::Swap && record.layout.is_packed() {
        return Err(VolumeError::NotAttachable(record.name.clone(), record.kind));
    }
    MirrorVolume::attach(locked, claim, options, &Linux).await.map(boxed)
}

/// Takes over the volume of a worker that has died in this boot, if there is one. Fails if that is
/// a cache, which has nothing to take over.
pub(crate) fn recover(
    access: Access,
    options: ServeOptions,
) -> Result<Option<Opened>, VolumeError> {
    let Some(record) = record_left(&options)? else { return Ok(None) };
    take_over(&record, access, options)
}

/// Takes over a dead worker's volume of any kind, only in order to end it.
pub(crate) fn recover_to_end(
    access: Access,
    options: ServeOptions,
) -> Result<Option<Opened>, VolumeError> {
    let Some(record) = record_left(&options)? else { return Ok(None) };
    if record.kind != Kind::Cache {
        return take_over(&record, access, options);
    }
    let nothing = CacheOptions { max_bytes: Some(0), miss_cost: None };
    Ok(Some(boxed(CacheVolume::start(access, record, None, nothing, options)?)))
}

/// The RAM to set aside for the buffers of a volume of this `layout` that is served with `options`.
pub(crate) fn buffer_bytes(layout: LayoutName, options: &ServeOptions) -> u64 {
    match layout {
        LayoutName::Mirrored => swapmeet_mirror::buffer_bytes(options),
        LayoutName::Packed => swapmeet_packed::buffer_bytes(options),
        LayoutName::Cache => CacheVolume::BUFFER_BYTES,
    }
}

/// The record that a worker has left in this boot, in the state file of `options`.
pub(crate) fn record_left(options: &ServeOptions) -> Result<Option<Record>, VolumeError> {
    options.state_file.as_deref().map_or(Ok(None), left_behind)
}

/// Has the layout that `record` names take the state file over. The command line has no say in
/// that, because a device may be waiting for the volume as it was made.
fn take_over(
    record: &Record,
    access: Access,
    options: ServeOptions,
) -> Result<Option<Opened>, VolumeError> {
    Ok(match record.layout {
        Layout::Packed { .. } => PackedVolume::recover(access, options, &Linux)?.map(boxed),
        _ => MirrorVolume::recover(access, options, &Linux)?.map(boxed),
    })
}

fn boxed((volume, queues): (impl Volume + 'static, Vec<Queue>)) -> Opened {
    (Box::new(volume), queues)
}
