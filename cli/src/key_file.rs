//! Reads and writes the file that holds the pool's keys.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use swapmeet_protocol::{BadKeyring, Key, Keyring};
use tempfile::NamedTempFile;

const DEFAULT_PATH: &str = "/etc/swapmeet/key";
const MAX_FILE_BYTES: u64 = 4096;

/// The `--key-file` flag.
#[derive(Clone, Debug, clap::Args)]
pub struct KeyFile {
    /// The pool's key, from `swapmeet keygen` [default: /etc/swapmeet/key if it exists]
    #[arg(long, value_name = "FILE", env = "SWAPMEET_KEY_FILE")]
    key_file: Option<PathBuf>,
}

/// Why a key file could not be read or made.
#[derive(Debug, thiserror::Error)]
pub enum KeyFileError {
    /// This user may not read the file.
    #[error("cannot read the key file {0:?}: permission is denied. Use sudo, and keep it root's")]
    Private(PathBuf),
    /// Reading failed for another reason, most likely because the file does not exist.
    #[error(
        "cannot read the key file {0:?}: {1}. Copy it from a member of the pool, or start a pool \
         with `swapmeet keygen`"
    )]
    Read(PathBuf, io::Error),
    /// The file's contents are not a key.
    #[error(
        "{0:?} is not a key file: {1}. Copy it from a member of the pool, or for a new pool make \
         one with `swapmeet keygen`"
    )]
    NotAKey(PathBuf, BadKeyring),
    /// A new key was not written, because the file already exists.
    #[error(
        "{0:?} already exists, and a pool may depend on it. Use --add to change a running pool's key, \
         or remove the file first to replace it"
    )]
    Exists(PathBuf),
    /// The file has as many keys as it can have.
    #[error("{0:?} has too many keys already. Use --retire first")]
    Full(PathBuf),
    /// Creating or writing the file failed.
    #[error("cannot write {0:?}: {1}. Choose another path, or use sudo")]
    Write(PathBuf, io::Error),
}

impl KeyFile {
    /// The path from `--key-file` or its environment variable, if one was given.
    pub fn path(&self) -> Option<&Path> {
        self.key_file.as_deref()
    }

    /// The path that was given, or else the default path, whether or not that file exists.
    pub fn path_or_default(&self) -> &Path {
        self.path().unwrap_or(Path::new(DEFAULT_PATH))
    }

    /// The keys, or [`Keyring::none`] if no file was named and the default one does not exist.
    pub fn load(&self) -> Result<Keyring, KeyFileError> {
        match &self.key_file {
            Some(path) => read(path),
            None if matches!(fs::exists(DEFAULT_PATH), Ok(false)) => Ok(Keyring::none()),
            None => read(Path::new(DEFAULT_PATH)),
        }
    }
}

pub(crate) fn read(path: &Path) -> Result<Keyring, KeyFileError> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)).map_err(
        |error| match error.kind() {
            io::ErrorKind::PermissionDenied => KeyFileError::Private(path.into()),
            _ => KeyFileError::Read(path.into(), error),
        },
    )?;
    String::from_utf8_lossy(&bytes).parse().map_err(|bad| KeyFileError::NotAKey(path.into(), bad))
}

/// Writes a new key to a new file that only its owner can read.
pub fn create(path: &Path) -> Result<(), KeyFileError> {
    let failed = |error| KeyFileError::Write(path.into(), error);
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
    let mut file = match OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            return Err(KeyFileError::Exists(path.into()));
        }
        opened => opened.map_err(failed)?,
    };
    let written = file.write_all(Key::random().to_text().as_bytes()).and_then(|()| file.sync_all());
    written.map_err(|error| {
        let _ = fs::remove_file(path);
        failed(error)
    })
}

/// Replaces the keys in the file at `path` by what `change` makes of them, and returns the keys
/// before and after. The file changes in one step, and keeps its owner and its mode.
pub fn update(
    path: &Path,
    change: impl FnOnce(Keyring) -> Option<Keyring>,
) -> Result<[Keyring; 2], KeyFileError> {
    let failed = |error| KeyFileError::Write(path.into(), error);
    read(path)?;
    let real_path = fs::canonicalize(path).map_err(failed)?;
    let directory = real_path.parent().unwrap_or(Path::new("/"));
    // The lock is on the directory, because the file is about to be replaced.
    let lock = File::open(directory).and_then(|it| it.lock().map(|()| it)).map_err(failed)?;
    let old = read(path)?;
    let new = change(old.clone()).ok_or(KeyFileError::Full(path.into()))?;
    let replace = || {
        let (mut file, like) = (NamedTempFile::new_in(directory)?, fs::metadata(&real_path)?);
        fchown(&file, Some(like.uid()), Some(like.gid()))?;
        file.as_file().set_permissions(like.permissions())?;
        file.write_all(new.to_text().as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(&real_path)?;
        lock.sync_all()
    };
    if new != old {
        replace().map_err(failed)?;
    }
    Ok([old, new])
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_new_key_is_private_and_never_replaces_one() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("new/key");
        create(&path).unwrap();
        let key = read(&path).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(matches!(create(&path), Err(KeyFileError::Exists(_))));
        assert_eq!(read(&path).unwrap(), key);
    }

    #[test]
    fn an_update_follows_a_link_and_keeps_the_mode() {
        let dir = tempfile::tempdir().unwrap();
        let [path, link] = ["key", "link"].map(|it| dir.path().join(it));
        create(&path).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
        std::os::unix::fs::symlink(&path, &link).unwrap();
        let [old, new] = update(&link, |keys| keys.with_added(Key::random())).unwrap();
        assert!(old != new && read(&path).unwrap() == new && link.is_symlink());
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);
    }

    #[test]
    fn an_endless_file_is_not_read_to_its_end() {
        assert!(matches!(read(Path::new("/dev/zero")), Err(KeyFileError::NotAKey(..))));
    }
}
