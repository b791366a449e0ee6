//! How a [`Record`], which a volume's donors store, describes a mirrored volume.

use swapmeet_protocol::{Layout, Record};
use swapmeet_volume::Geometry;

/// The layout to put in the record of a new mirrored volume.
pub fn record_layout(geometry: Geometry) -> Layout {
    Layout::Mirrored { slab_bytes: geometry.slab_bytes(), copies: geometry.copies() }
}

/// True if a record with this `layout` is of a mirrored volume.
pub fn is_mirrored(layout: &Layout) -> bool {
    matches!(layout, Layout::Mirrored { .. })
}

/// The geometry of the volume that `record` describes. `None` if the record has another layout,
/// breaks a limit, or has the wrong number of slabs.
pub(crate) fn geometry_of(record: &Record) -> Option<Geometry> {
    let Layout::Mirrored { slab_bytes, copies } = record.layout else { return None };
    let geometry = Geometry::new(record.size_bytes, Some(slab_bytes), copies).ok()?;
    let slabs = record.slabs.len();
    (slabs == geometry.slabs() && record.vacant_slabs().all(|it| usize::from(it) < slabs))
        .then_some(geometry)
}
