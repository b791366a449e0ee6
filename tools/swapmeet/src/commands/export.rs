//! `swapmeet export`: writes a detached volume to a raw image.
//!
//! A file gets its name only once it is complete and on its disk.

use std::fs::{self, File};
use std::io::{self, ErrorKind, IsTerminal, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rustix::fs::OFlags;
use swapmeet_cli::{PoolFlags, TransportFlag};
use swapmeet_daemon::layouts::Exporting;
use swapmeet_daemon::{access, on_control_thread};
use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_protocol::{Bytes, Name};
use swapmeet_queue::{MAX_HOLE_PAGES, to_bytes, to_usize};
use swapmeet_volume::{Access, Locked, Pool, VolumeError};
use tempfile::NamedTempFile;
use tokio::time::sleep;

use crate::image::{self, STANDARD_STREAM};
use crate::turn::{take_turn, tender_options};

const TENDER_POLL_INTERVAL: Duration = Duration::from_millis(500);
const CANNOT_WRITE: &str = "the image cannot be written";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The volume
    name: Name,

    /// Where to write the image, or - for standard output
    file: PathBuf,

    /// Replace the file if it exists, once the new one is complete
    #[arg(long)]
    force: bool,

    /// Go on without donors that may have newer data. It says what may be missing
    #[arg(long)]
    accept_loss: bool,

    /// How to reach the donors' memory
    #[arg(long, value_enum, default_value_t)]
    transport: TransportFlag,

    #[command(flatten)]
    pool: PoolFlags,
}

/// An image that is being written from start to end.
struct Output {
    file: File,
    /// True if the file reads as zeros wherever nothing is written to it.
    is_sparse: bool,
    position: u64,
}

pub(crate) fn run(args @ Args { name, file, .. }: &Args) -> anyhow::Result<()> {
    on_control_thread(async {
        let exported = match file == Path::new(STANDARD_STREAM) {
            true => image::unless_interrupted(export_to_stdout(args)).await,
            false => image::unless_interrupted(export_to_file(args)).await,
        };
        let size = exported.with_context(|| format!("{name} is not exported"))?;
        log::info!("exported {size} of {name}");
        Ok(())
    })
}

async fn export_to_stdout(args: &Args) -> anyhow::Result<Bytes> {
    ensure!(
        !io::stdout().is_terminal(),
        "standard output is a terminal. Redirect it, or name a file"
    );
    export(args, io::stdout().as_fd().try_clone_to_owned()?.into()).await
}

async fn export_to_file(args @ Args { name, file, force, .. }: &Args) -> anyhow::Result<Bytes> {
    let target = choose_target(file, *force)?;
    let directory = target.parent().unwrap_or(Path::new("/"));
    let unfinished = NamedTempFile::with_prefix_in(format!("{name}.incomplete-"), directory)
        .with_context(|| {
            format!("choose another place, because no file can be made in {directory:?}")
        })?;
    let size = export(args, unfinished.as_file().try_clone()?).await?;
    let named =
        if *force { unfinished.persist(&target) } else { unfinished.persist_noclobber(&target) };
    named
        .map_err(|it| it.error)
        .with_context(|| format!("cannot give the image the name {file:?}"))?;
    File::open(directory).and_then(|it| it.sync_all()).context(CANNOT_WRITE)?;
    Ok(size)
}

/// The absolute path that the finished image is to have. Fails if something is there that must not
/// be replaced.
fn choose_target(file: &Path, may_replace: bool) -> anyhow::Result<PathBuf> {
    ensure!(
        !file.as_os_str().as_encoded_bytes().ends_with(b"/"),
        "{file:?} is a directory. Name a file in it"
    );
    match fs::symlink_metadata(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(std::path::absolute(file)?),
        Err(error) => bail!("cannot use {file:?}: {error}. Choose another name"),
        Ok(_) if !file.is_file() => bail!(
            "{file:?} exists, and is not a regular file. Choose another name, or give - and \
             redirect standard output"
        ),
        Ok(_) if !may_replace => {
            bail!("{file:?} exists. Choose another name, or replace it with --force")
        }
        Ok(_) => Ok(fs::canonicalize(file)?),
    }
}

/// Locks the volume `name` once no tender is at work on it. A tender that has died is replaced.
async fn lock_after_any_tender(access: Access, name: &Name) -> Result<Locked, VolumeError> {
    let mut has_explained = false;
    loop {
        let mut locked = Pool::find(access.clone()).await?.lock(name).await?;
        let Some(tender) = locked.record().tender() else { return Ok(locked) };
        if !std::mem::replace(&mut has_explained, true) {
            log::info!("waiting until {} has repaired or moved {name}", tender.name);
        }
        if locked.check_is_unserved().await.is_ok() {
            take_turn(locked, tender_options(swapmeet_host::name()), async |_| false).await?;
        } else {
            drop(locked);
            sleep(TENDER_POLL_INTERVAL).await;
        }
    }
}

/// Writes the whole volume to `file`, and returns its size.
async fn export(
    Args { name, accept_loss, transport, pool, .. }: &Args,
    file: File,
) -> anyhow::Result<Bytes> {
    let mut output = Output::new(file)?;
    let locked = lock_after_any_tender(access::required(pool)?, name).await?;
    let (volume, queue) =
        Exporting::open(locked, *accept_loss, &image::options(*transport)).await?;
    let size_bytes = volume.size_bytes();
    let copied = image::run_copy(queue, ("exporting", size_bytes), move |source, progress| {
        let pages = size_bytes / PAGE_BYTES as u64;
        for start in (0..pages).step_by(to_usize(MAX_HOLE_PAGES)) {
            let runs = source.find_data(start..pages.min(start + MAX_HOLE_PAGES))?;
            progress.set_position(to_bytes(start));
            source.read(&runs, |offset, bytes| {
                progress.set_position(offset);
                output.write(offset, bytes).context(CANNOT_WRITE)
            })?;
        }
        output.finish(size_bytes).context(CANNOT_WRITE)
    });
    copied.await.map(|()| Bytes(size_bytes))
}

impl Output {
    fn new(mut file: File) -> io::Result<Self> {
        let (node, flags) = (file.metadata()?, rustix::fs::fcntl_getfl(&file)?);
        let is_empty = node.is_file() && node.len() == 0 && file.stream_position()? == 0;
        Ok(Self { is_sparse: is_empty && !flags.contains(OFlags::APPEND), file, position: 0 })
    }

    /// Writes whole pages at `offset`, and leaves out those that are zeros if the file is sparse.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let are_data = bytes.chunks(PAGE_BYTES).map(|page| !swapmeet_queue::is_zeros(page));
        for run in image::data_runs(0, are_data) {
            let [start, end] = [run.start, run.end].map(to_bytes);
            self.skip_to(offset + start)?;
            self.file.write_all(&bytes[to_usize(start)..to_usize(end)])?;
            self.position = offset + end;
        }
        Ok(())
    }

    /// Gives the image its full size. That comes last, so that an unfinished image is too short.
    fn finish(mut self, size_bytes: u64) -> io::Result<()> {
        self.skip_to(size_bytes)?;
        if self.is_sparse {
            self.file.set_len(size_bytes)?;
        }
        match self.file.sync_all() {
            // A pipe cannot be synced.
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
            synced => synced,
        }
    }

    fn skip_to(&mut self, offset: u64) -> io::Result<()> {
        let bytes = offset - std::mem::replace(&mut self.position, offset);
        match self.is_sparse {
            true => self.file.seek(SeekFrom::Start(offset)).map(drop),
            false => io::copy(&mut io::repeat(0).take(bytes), &mut self.file).map(drop),
        }
    }
}
