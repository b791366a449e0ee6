//! Makes a volume that ends with its host, which is swap or scratch, in either layout.

use swapmeet_mirror::MirrorVolume;
use swapmeet_packed::{PackedSpec, PackedVolume};
use swapmeet_protocol::Kind;
use swapmeet_volume::{Access, Linux, NewVolume, Pool, ServeOptions, Spec};

use super::{Opened, boxed};
use crate::inbox::Inbox;

/// The description of a swap or scratch volume that is to be made.
pub enum Temporary {
    /// A mirrored volume of this kind.
    Mirrored(Spec, Kind),
    /// A packed volume.
    Packed(NewVolume, PackedSpec),
}

impl Temporary {
    /// Gets the volume's first slabs from the donors, and starts it. A stop signal ends the wait
    /// for the donors.
    pub async fn start(
        self,
        inbox: &mut Inbox,
        access: Access,
        options: ServeOptions,
    ) -> anyhow::Result<Opened> {
        let pool = inbox.unless_stopped(Pool::find(access)).await?;
        Ok(match self {
            Self::Mirrored(spec, kind) => {
                let grants = inbox.unless_stopped(pool.grant_swap(&spec, kind)).await?;
                boxed(MirrorVolume::start(grants, options, &Linux).await?)
            }
            Self::Packed(volume, spec) => {
                let grants =
                    inbox.unless_stopped(PackedVolume::grant(pool, &volume, &spec)).await?;
                boxed(PackedVolume::start(grants, spec, options, &Linux).await?)
            }
        })
    }
}
