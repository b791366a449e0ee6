//! The parent's open handle to its worker's state file. It keeps the file's content available to
//! the next worker even if the run directory is removed.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use swapmeet_host::memory;
use swapmeet_protocol::Name;
use swapmeet_volume::{RestartState, StateFile};

use crate::run_dir::RunDir;

/// A state file that is open and mapped.
pub(crate) struct HeldState {
    file: File,
    /// The mapping of the state file, which keeps that file in RAM. Otherwise, with no worker
    /// alive, the kernel could swap the file out to the very device that needs it in order to
    /// recover.
    state: StateFile,
}

impl HeldState {
    /// Opens and maps the state file at `path`. `None` if there is no valid one.
    pub(crate) fn open(path: &Path) -> Option<Self> {
        Self::of(File::options().read(true).write(true).open(path).ok()?)
    }

    /// Maps a state file that is open already.
    pub(crate) fn of(file: File) -> Option<Self> {
        let state = StateFile::from_file(&file).ok()??;
        Some(Self { file, state })
    }

    /// True if `path` still leads to the held file.
    pub(crate) fn is_at(&self, path: &Path) -> bool {
        let id = |it: fs::Metadata| (it.dev(), it.ino());
        fs::metadata(path).is_ok_and(|it| self.file.metadata().map(id).ok() == Some(id(it)))
    }

    /// True if both state files belong to the same volume.
    pub(crate) fn is_same_volume(&self, other: &Self) -> bool {
        let volume = |it: &Self| RestartState::read(&it.state).map(|state| state.record.volume);
        volume(self) == volume(other)
    }

    /// True if the state file was removed because its volume has ended, and not by accident. A
    /// volume that ends records that in its state file, and leaves the lock file and no placeholder
    /// behind.
    pub(crate) fn has_ended(&self, run_dir: &RunDir, name: &Name) -> bool {
        !self.is_at(&run_dir.state_file(name))
            && !run_dir.has_placeholder(name)
            && run_dir.lock_file(name).exists()
            && RestartState::read(&self.state).is_none_or(|state| state.is_ending())
    }

    /// Copies the held file, which has been removed, back into the run directory, and holds the
    /// copy instead. No worker may be running, since its changes would not reach the copy.
    pub(crate) fn restore(&mut self, run_dir: &RunDir, name: &Name) -> anyhow::Result<()> {
        // With no worker, nothing can be swapped out, so the copy must fit in the RAM that is free.
        let bytes = self.file.metadata()?.len();
        ensure!(2 * bytes <= memory::available_bytes()?, "there is no memory for a copy");
        let _lock = run_dir.lock(name)?;
        let path = run_dir.state_file(name);
        ensure!(!path.exists() || run_dir.has_placeholder(name), "{path:?} is another daemon's");
        let draft = path.with_extension("draft");
        let copy = || {
            let _ = fs::remove_file(&draft);
            let mut copy = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
            io::copy(&mut File::open(self.path_in_proc())?, &mut copy)?;
            let restored = Self::open(&draft).ok_or(io::ErrorKind::InvalidData)?;
            fs::rename(&draft, &path).map(|()| restored)
        };
        let copied = copy().inspect_err(|_| drop(fs::remove_file(&draft)));
        *self = copied.with_context(|| format!("cannot write {path:?}"))?;
        Ok(())
    }

    /// A path that leads to the file for as long as this process holds it.
    pub(crate) fn path_in_proc(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd()).into()
    }
}

impl AsFd for HeldState {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
