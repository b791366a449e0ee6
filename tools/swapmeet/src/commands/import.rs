//! `swapmeet import`: makes a named volume from a raw image.
//!
//! The volume exists only once all of the image is on its donors.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use indicatif::ProgressBar;
use swapmeet_cli::{PoolFlags, TransportFlag, parse_size, wrong_usage};
use swapmeet_daemon::layouts::Importing;
use swapmeet_daemon::{access, on_control_thread};
use swapmeet_host::next_data;
use swapmeet_protocol::limits::{PAGE_BYTES, VOLUME_BYTES};
use swapmeet_protocol::{Bytes, Name};
use swapmeet_queue::{BUFFER_BYTES, DEPTH, is_zeros, to_usize};
use swapmeet_volume::Pool;

use crate::flags::{ShapeFlags, ZoneFlag};
use crate::health::warn_of_no_room_to_repair;
use crate::image::{self, Pages, STANDARD_STREAM};
use crate::output::Granting;

const PAGE: u64 = PAGE_BYTES as u64;
/// How much of the image is read at a time: enough for all of a queue's commands.
const CHUNK_BYTES: u64 = DEPTH as u64 * BUFFER_BYTES as u64;
/// The first bytes of files that are easily taken for a raw image. They are not refused, since a
/// volume may well hold such a file.
const OTHER_FORMATS: [(&str, &[u8]); 4] = [
    ("gzip", b"\x1f\x8b\x08"),
    ("qcow2", b"QFI\xfb"),
    ("xz", b"\xfd7zXZ\0"),
    ("zstd", b"\x28\xb5\x2f\xfd"),
];
const CANNOT_READ: &str = "the image cannot be read";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to call the new volume
    name: Name,

    /// The raw image, or - for standard input
    file: PathBuf,

    /// The volume's size. A pipe needs it, and must have just that much [default: the image's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    size: Option<u64>,

    #[command(flatten)]
    shape: ShapeFlags,

    /// How to reach the donors' memory
    #[arg(long, value_enum, default_value_t)]
    transport: TransportFlag,

    #[command(flatten)]
    zone: ZoneFlag,

    #[command(flatten)]
    pool: PoolFlags,
}

struct Input {
    file: File,
    /// Where the image is in the file. `None` for a stream, such as a pipe, whose end is not known.
    bytes: Option<Range<u64>>,
}

pub(crate) fn run(args @ Args { name, .. }: &Args) -> anyhow::Result<()> {
    let input = Input::open(&args.file)?;
    let image_bytes = match (&input.bytes, args.size) {
        (Some(bytes), _) => bytes.end - bytes.start,
        (None, Some(bytes)) => bytes,
        (None, None) => {
            wrong_usage("a pipe does not say how long the image is. Give that with --size")
        }
    };
    let size_bytes = volume_bytes(image_bytes, args.size)?;
    let spec = args.shape.spec(name.clone(), args.zone.name(), size_bytes, None);
    let write = async |access| {
        let mut pool = Pool::find(access).await?;
        let grants = Granting::of(&spec).show_during(pool.grant_named(&spec)).await?;
        let (volume, queue) = Importing::open(grants, &image::options(args.transport)).await?;
        let copy = move |target: &mut Pages, progress: &ProgressBar| match &input.bytes {
            Some(bytes) => input.copy_file(bytes, target, progress),
            None => input.copy_stream(image_bytes, target, progress),
        };
        image::run_copy(queue, ("importing", image_bytes), copy).await.map(|()| (pool, volume))
    };
    on_control_thread(async {
        let failed = || format!("{name} is not imported");
        let access = access::required(&args.pool).with_context(failed)?;
        let (_reserves_the_name, volume) =
            image::unless_interrupted(write(access.clone())).await.with_context(failed)?;
        volume.commit().await.with_context(failed)?;
        let [image, size] = [image_bytes, spec.base_bytes].map(Bytes);
        match image_bytes.next_multiple_of(PAGE) < spec.base_bytes {
            true => log::warn!(
                "imported {name}, but the image has only {image}. The rest of its {size} is zeros"
            ),
            false => log::info!("imported {size} as {name}"),
        }
        warn_of_no_room_to_repair(access).await;
        Ok(())
    })
}

impl Input {
    fn open(path: &Path) -> anyhow::Result<Self> {
        let mut file = match path == Path::new(STANDARD_STREAM) {
            true => io::stdin().as_fd().try_clone_to_owned()?.into(),
            false => File::open(path).with_context(|| format!("cannot open the image {path:?}"))?,
        };
        let kind = file.metadata()?.file_type();
        ensure!(
            !file.is_terminal(),
            "the image would come from a terminal. Redirect it, or name a file"
        );
        ensure!(!kind.is_dir(), "{path:?} is a directory. Name a raw image");
        let bytes = match kind.is_file() || kind.is_block_device() {
            true => Some(file.stream_position()?..file.seek(SeekFrom::End(0))?),
            false => None,
        };
        ensure!(!bytes.as_ref().is_some_and(Range::is_empty), "the image is empty. Check {path:?}");
        Ok(Self { file, bytes })
    }

    /// Copies the image at `bytes` of the file, and does not read its holes.
    fn copy_file(
        &self,
        bytes: &Range<u64>,
        target: &mut Pages,
        progress: &ProgressBar,
    ) -> anyhow::Result<()> {
        let (mut chunk, mut done) = (Vec::new(), 0);
        while let Some(data) = next_data(&self.file, bytes.start + done..bytes.end) {
            let start = (data.start - bytes.start) / PAGE * PAGE;
            done = (data.end - bytes.start).next_multiple_of(PAGE).min(start + CHUNK_BYTES);
            done = done.min(bytes.end - bytes.start);
            chunk.resize(to_usize(done - start), 0);
            self.file.read_exact_at(&mut chunk, bytes.start + start).context(CANNOT_READ)?;
            store(&mut chunk, start, target)?;
            progress.set_position(done);
        }
        ensure!(
            (&self.file).seek(SeekFrom::End(0))? == bytes.end,
            "the image has changed its size meanwhile. Wait until it is complete"
        );
        Ok(())
    }

    /// Copies a stream of `size_bytes`. A stream that ends early is refused, because
    /// that is the only sign that the program which wrote it has failed.
    fn copy_stream(
        &self,
        size_bytes: u64,
        target: &mut Pages,
        progress: &ProgressBar,
    ) -> anyhow::Result<()> {
        let (mut chunk, mut done) = (Vec::new(), 0);
        while let more @ 1.. =
            (&self.file).take(CHUNK_BYTES).read_to_end(&mut chunk).context(CANNOT_READ)?
        {
            ensure!(
                done + more as u64 <= size_bytes,
                "the image has more than {}. Give its size with --size",
                Bytes(size_bytes)
            );
            store(&mut chunk, done, target)?;
            done += more as u64;
            progress.set_position(done);
            chunk.clear();
        }
        ensure!(
            done == size_bytes,
            "the image has ended after {done} bytes of {size_bytes}, and may have been cut off. If it \
             is whole, give its own size with --size, or import it from a file"
        );
        Ok(())
    }
}

/// The size of the volume for an image of `bytes`, given `--size`.
fn volume_bytes(bytes: u64, wanted: Option<u64>) -> anyhow::Result<u64> {
    let wanted = wanted.unwrap_or(bytes);
    ensure!(
        wanted >= bytes,
        "the image has {} ({bytes} bytes), which is more than the size of {}. Raise --size, or leave \
         it out",
        Bytes(bytes),
        Bytes(wanted)
    );
    Ok(wanted.checked_next_multiple_of(PAGE).unwrap_or(wanted).max(*VOLUME_BYTES.start()))
}

/// Writes `chunk` at `offset`, which starts a page. Pages of zeros stay holes.
fn store(chunk: &mut Vec<u8>, offset: u64, target: &mut Pages) -> anyhow::Result<()> {
    if let Some((format, _)) =
        OTHER_FORMATS.iter().find(|it| offset == 0 && chunk.starts_with(it.1))
    {
        log::warn!(
            "the image looks like a {format} file, and is stored as it is. Unpack it to raw first"
        );
    }
    chunk.resize(chunk.len().next_multiple_of(PAGE_BYTES), 0);
    let runs = image::data_runs(offset / PAGE, chunk.chunks(PAGE_BYTES).map(|it| !is_zeros(it)));
    target.write(&runs, offset / PAGE, chunk)
}
