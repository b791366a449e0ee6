//! Makes a volume that ends with its host, which is swap or scratch, in either layout.

use swapmeet_mirror::MirrorVolume;
use swapmeet_packed::{PackedSpec, PackedVolume};
use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_protocol::{Bytes, Kind, Layout, Record};
use swapmeet_volume::{Access, Grants, Linux, NewVolume, Pool, ServeOptions, Spec, VolumeError};

use super::{Opened, boxed};

/// The description of a swap or scratch volume that is to be made.
pub enum Temporary {
    /// A mirrored volume of this kind.
    Mirrored(Spec, Kind),
    /// A packed volume.
    Packed(NewVolume, PackedSpec),
}

/// A swap or scratch volume whose first slabs donors have granted. Dropping it frees them.
pub struct Granted {
    grants: Grants,
    /// `None` for a mirrored volume.
    packed: Option<PackedSpec>,
}

impl Temporary {
    /// Gets the volume's first slabs from the donors. This is safe to cancel.
    pub async fn grant(self, access: Access) -> Result<Granted, VolumeError> {
        let pool = Pool::find(access).await?;
        Ok(match self {
            Self::Mirrored(spec, kind) => {
                Granted { grants: pool.grant_swap(&spec, kind).await?, packed: None }
            }
            Self::Packed(volume, spec) => Granted {
                grants: PackedVolume::grant(pool, &volume, &spec).await?,
                packed: Some(spec),
            },
        })
    }
}

impl Granted {
    /// Starts the volume.
    pub async fn start(self, options: ServeOptions) -> Result<Opened, VolumeError> {
        match self.packed {
            None => MirrorVolume::start(self.grants, options, &Linux).await.map(boxed),
            Some(spec) => PackedVolume::start(self.grants, spec, options, &Linux).await.map(boxed),
        }
    }
}

/// What a command line asks of a swap or scratch volume.
#[derive(Clone, Copy)]
pub struct Dimensions {
    /// `--size`.
    pub size_bytes: u64,
    /// `--max`, or `--size` without it.
    pub max_bytes: u64,
    /// `--copies`.
    pub copies: u8,
    /// True for `--layout packed`.
    pub is_packed: bool,
}

impl Dimensions {
    /// The flags in which the volume of `record` differs, with that volume's values, if any. A size
    /// that differs only by rounding counts as the same.
    pub(crate) fn overruled_by(self, record: &Record) -> Option<String> {
        let (unit, layout) = match record.layout {
            Layout::Mirrored { slab_bytes, .. } => (slab_bytes, "mirrored"),
            _ => (PAGE_BYTES as u64, "packed"),
        };
        let size = |flag, asked: u64, kept| {
            (asked.abs_diff(kept) >= unit).then(|| format!("{flag} {}", Bytes(kept)))
        };
        let copies = record.layout.copies();
        let flags = [
            size("--size", self.size_bytes, record.base_bytes),
            size("--max", self.max_bytes, record.size_bytes),
            (self.copies != copies).then(|| format!("--copies {copies}")),
            (self.is_packed != record.layout.is_packed()).then(|| format!("--layout {layout}")),
        ];
        let flags = Vec::from_iter(flags.into_iter().flatten());
        (!flags.is_empty()).then(|| flags.join(", "))
    }
}
