//! The run directory, where each daemon on this host has a lock, a socket and a state file.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{self, Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, bail};
use socket2::{Domain, SockAddr, Socket, Type};
use swapmeet_protocol::Name;

const SYSTEM_DIR: &str = "/run/swapmeet";

/// The `--run-dir` flag.
#[derive(Clone, clap::Args)]
pub struct RunDir {
    /// Where daemons keep their sockets and state [default: /run/swapmeet, or under
    /// XDG_RUNTIME_DIR]
    #[arg(long, value_name = "DIR", env = "SWAPMEET_RUN_DIR")]
    run_dir: Option<PathBuf>,
}

/// The lock that lets one process serve a volume name on this host. Dropping it removes the name's
/// socket and releases the lock.
pub struct Claim {
    socket: PathBuf,
    lock_file: PathBuf,
    lock: File,
}

impl RunDir {
    /// The directory that the flag names, or else the default for this user.
    pub fn path(&self) -> PathBuf {
        let user = rustix::process::geteuid();
        let default = match env::var_os("XDG_RUNTIME_DIR") {
            Some(dir) if !user.is_root() => Path::new(&dir).join("swapmeet"),
            _ => SYSTEM_DIR.into(),
        };
        self.run_dir.clone().unwrap_or(default)
    }

    /// A run directory inside this one, for a daemon whose name must not clash with a volume's.
    pub fn subdirectory(&self, name: &str) -> Self {
        Self { run_dir: Some(self.path().join(name)) }
    }

    /// A hint for a user who has found no volume in their own default run directory, if root's
    /// exists.
    pub fn advice(&self) -> Option<&'static str> {
        let is_hidden = self.run_dir.is_none() && self.path() != Path::new(SYSTEM_DIR);
        (is_hidden && Path::new(SYSTEM_DIR).exists()).then_some("Use sudo to see root's")
    }

    /// The path of the state file of the volume called `name`.
    pub fn state_file(&self, name: &Name) -> PathBuf {
        self.path().join(format!("{name}.state"))
    }

    pub(crate) fn lock_file(&self, name: &Name) -> PathBuf {
        self.path().join(format!("{name}.lock"))
    }

    /// Locks `name`, so that no other process can serve it until the returned file is closed.
    pub(crate) fn lock(&self, name: &Name) -> anyhow::Result<File> {
        let unusable = || self.unusable();
        DirBuilder::new().recursive(true).mode(0o700).create(self.path()).with_context(unusable)?;
        let lock = File::create(self.lock_file(name)).with_context(unusable)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "{name} is already served on this host, {}. Stop it with `swapmeet detach {name}`",
                swapmeet_host::name()
            ),
            locked => locked.map(|()| lock).with_context(unusable),
        }
    }

    /// Locks `name`, and listens on the name's socket.
    pub fn claim(&self, name: &Name) -> anyhow::Result<(Claim, UnixListener)> {
        let (lock, socket) = (self.lock(name)?, self.path().join(socket_name(name)));
        let claim = Claim { socket, lock_file: self.lock_file(name), lock };
        Ok((claim, self.listen(name)?))
    }

    /// Makes the socket of `name`, replacing any old one. The caller must hold the name's lock.
    pub(crate) fn listen(&self, name: &Name) -> anyhow::Result<UnixListener> {
        let _ = fs::remove_file(self.path().join(socket_name(name)));
        self.with_socket(name, UnixListener::bind).with_context(|| self.unusable())
    }

    /// Connects to the socket of `name`. The connect, and each later read and write, fails with
    /// `WouldBlock` after `timeout`.
    pub fn connect(&self, name: &Name, timeout: Duration) -> io::Result<UnixStream> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        self.with_socket(name, |path| socket.connect(&SockAddr::unix(path)?))?;
        Ok(socket.into())
    }

    /// Puts an empty file in place of a state file that has been removed, so that commands still
    /// list `name`. Returns true if the file was missing and the placeholder has been made.
    pub(crate) fn add_placeholder(&self, name: &Name) -> bool {
        File::options().write(true).create_new(true).mode(0o600).open(self.state_file(name)).is_ok()
    }

    pub(crate) fn has_placeholder(&self, name: &Name) -> bool {
        fs::metadata(self.state_file(name)).is_ok_and(|file| file.len() == 0)
    }

    /// Records where the NBD export of `name` listens, as a symbolic link, so that the socket can
    /// be removed if its daemon dies. The caller must hold the name's lock.
    pub(crate) fn link_export(&self, name: &Name, socket: &Path) {
        let (link, Ok(socket)) = (self.export_link(name), path::absolute(socket)) else { return };
        if !fs::read_link(&link).is_ok_and(|linked| linked == socket) {
            self.remove_export(name);
            let _ = symlink(socket, link);
        }
    }

    /// Removes the link that [`Self::link_export`] has made, and also the socket that it leads to,
    /// unless a process listens there. The caller must hold the name's lock.
    pub(crate) fn remove_export(&self, name: &Name) {
        let link = self.export_link(name);
        let Ok(socket) = fs::read_link(&link) else { return };
        if swapmeet_nbd_target::Socket::is_stale(&socket) {
            let _ = fs::remove_file(socket);
        }
        let _ = fs::remove_file(link);
    }

    fn export_link(&self, name: &Name) -> PathBuf {
        self.path().join(format!("{name}.nbd-link"))
    }

    fn unusable(&self) -> String {
        format!("change --run-dir, because {:?} cannot be used", self.path())
    }

    /// The sorted names of the volumes that have a state file in the run directory.
    pub fn names(&self) -> io::Result<Vec<Name>> {
        let entries = match fs::read_dir(self.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.flatten(),
        };
        let name =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".state")?.parse().ok();
        let mut names: Vec<_> = entries.filter_map(name).collect();
        names.sort();
        Ok(names)
    }

    /// Calls `open` with a short path to the socket of `name`. A Unix socket's path may have only
    /// 107 bytes, so the path goes through a descriptor of the directory in `/proc/self/fd`.
    fn with_socket<T>(
        &self,
        name: &Name,
        open: impl FnOnce(String) -> io::Result<T>,
    ) -> io::Result<T> {
        let dir = File::open(self.path())?;
        open(format!("/proc/self/fd/{}/{}", dir.as_raw_fd(), socket_name(name)))
    }
}

fn socket_name(name: &Name) -> String {
    format!("{name}.sock")
}

impl Claim {
    /// True if the locked file is still in the run directory. If it has been removed, another
    /// process could lock the same name.
    pub fn is_valid(&self) -> bool {
        let id = |file: fs::Metadata| (file.dev(), file.ino());
        let found = fs::metadata(&self.lock_file).map(id);
        found.is_ok_and(|found| self.lock.metadata().map(id).ok() == Some(found))
    }

    /// True if the socket is still in the run directory.
    pub fn has_socket(&self) -> bool {
        self.socket.exists()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.is_valid() {
            let _ = fs::remove_file(&self.socket);
        }
    }
}
