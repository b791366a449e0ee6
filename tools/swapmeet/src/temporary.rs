//! What `swap` and `scratch` share: the flags and the start of a volume that ends with its host.

use std::sync::Arc;

use swapmeet_cli::{parse_duration, wrong_usage};
use swapmeet_daemon::Job;
use swapmeet_daemon::layouts::{Codec, Dimensions, LayoutName, PackedSpec, Temporary};
use swapmeet_protocol::{Bytes, Kind, Name, VolumeId};
use swapmeet_volume::{NewVolume, Spec};

use crate::flags::{Limit, ShapeFlags};
use crate::output::Granting;

/// The values of `--layout`.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum LayoutFlag {
    /// Whole copies, which take --copies times the volume's size from the pool
    Mirrored,
    /// Compressed and encrypted pages with parity, which take far less
    Packed,
}

/// The values of `--compress`.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum CompressFlag {
    /// The smallest pages
    #[default]
    Zstd,
    /// Less CPU, and larger pages
    Lz4,
    /// For data that does not compress
    None,
}

/// The flags that mean the same to swap and to scratch.
#[derive(clap::Args)]
pub(crate) struct TemporaryFlags {
    /// How a packed volume compresses its pages [default: zstd]
    #[arg(long, value_enum, value_name = "CODEC")]
    compress: Option<CompressFlag>,

    #[command(flatten)]
    shape: ShapeFlags,

    /// After this long without a word from this host, donors that need the RAM may take it back
    #[arg(long, value_name = "DURATION|never", default_value = "1h", value_parser = parse_duration)]
    lease: Limit,
}

/// What `swap` or `scratch` asks for by its own flags.
pub(crate) struct Request {
    pub(crate) layout: LayoutFlag,
    pub(crate) size_bytes: u64,
    pub(crate) max_bytes: Option<u64>,
    pub(crate) zone: Name,
}

impl TemporaryFlags {
    /// Runs the daemon of `job`, which makes a volume unless it can take over a dead worker's.
    /// Exits with a usage error if the flags do not go together.
    pub(crate) fn serve(&self, job: Job<'_>, request: &Request) -> anyhow::Result<()> {
        let size_bytes = request.size_bytes;
        let max_bytes = request.max_bytes.unwrap_or(size_bytes);
        if max_bytes < size_bytes {
            wrong_usage(&format!(
                "--max is less than --size: {} against {}. Raise it, or leave it out",
                Bytes(max_bytes),
                Bytes(size_bytes)
            ));
        }
        let name = name_in_pool(job.name);
        let (layout, (volume, granting)) = match request.layout {
            LayoutFlag::Mirrored => (LayoutName::Mirrored, self.mirrored(name, job.kind, request)),
            LayoutFlag::Packed => (LayoutName::Packed, self.packed(name, job.kind, request)),
        };
        let (copies, is_packed) = (self.shape.copies, layout == LayoutName::Packed);
        let dimensions = Some(Dimensions { size_bytes, max_bytes, copies, is_packed });
        Job { layout, dimensions, ..job }.run(async |inbox, access, options| {
            let granted = granting.show_during(inbox.unless_stopped(volume.grant(access))).await?;
            Ok(granted.start(options).await?)
        })
    }

    fn mirrored(&self, name: Name, kind: Kind, request: &Request) -> (Temporary, Granting) {
        let &Request { size_bytes, max_bytes, ref zone, .. } = request;
        if self.compress.is_some() {
            wrong_usage(
                "a mirrored volume is not compressed. Add --layout packed, or leave --compress out",
            );
        }
        if kind == Kind::Scratch && max_bytes.is_some_and(|max_bytes| max_bytes > size_bytes) {
            wrong_usage(
                "a mirrored scratch volume cannot grow. Use --layout packed, or leave --max out",
            );
        }
        let spec = self.shape.spec(name, zone.clone(), size_bytes, max_bytes);
        let granting = Granting::of(&spec);
        (Temporary::Mirrored(Spec { lease: self.lease, ..spec }, kind), granting)
    }

    fn packed(&self, name: Name, kind: Kind, request: &Request) -> (Temporary, Granting) {
        let &Request { size_bytes, max_bytes, ref zone, .. } = request;
        if self.shape.slab_size.is_some() {
            wrong_usage(
                "a packed volume chooses the size of its slabs. Leave --slab-size out, or use \
                 --layout mirrored",
            );
        }
        let codec = self.compress.unwrap_or_default().into();
        let spec =
            PackedSpec::new(size_bytes, max_bytes.unwrap_or(size_bytes), self.shape.copies, codec)
                .unwrap_or_else(|error| wrong_usage(&error.to_string()));
        let volume = NewVolume {
            volume: VolumeId::random(),
            name,
            kind,
            zone: zone.clone(),
            lease: self.lease,
            granted_bytes: Arc::default(),
        };
        let granting = Granting::of_packed(&volume, &spec);
        (Temporary::Packed(volume, spec), granting)
    }
}

impl From<CompressFlag> for Codec {
    fn from(flag: CompressFlag) -> Self {
        match flag {
            CompressFlag::Zstd => Self::Zstd,
            CompressFlag::Lz4 => Self::Lz4,
            CompressFlag::None => Self::None,
        }
    }
}

/// The name by which the pool knows this host's swap or scratch volume `name`.
pub(crate) fn name_in_pool(name: &Name) -> Name {
    Name::lossy(&format!("{}.{name}", swapmeet_host::name()))
}
