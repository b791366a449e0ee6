//! The run directory, where each daemon on this host has a lock, a socket and a state file.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, bail};
use swapmeet_protocol::Name;

const SYSTEM_DIR: &str = "/run/swapmeet";

/// The `--run-dir` flag.
#[derive(Clone, clap::Args)]
pub(crate) struct RunDir {
    /// Where daemons keep their sockets and state [default: /run/swapmeet, or under XDG_RUNTIME_DIR]
    #[arg(long, value_name = "DIR", env = "SWAPMEET_RUN_DIR")]
    run_dir: Option<PathBuf>,
}

/// The right to serve one name on this host.
pub(crate) struct Claim {
    socket: PathBuf,
    _lock: File,
}

impl RunDir {
    pub(crate) fn path(&self) -> PathBuf {
        let user = rustix::process::geteuid();
        let default = match env::var_os("XDG_RUNTIME_DIR") {
            Some(dir) if !user.is_root() => Path::new(&dir).join("swapmeet"),
            _ => SYSTEM_DIR.into(),
        };
        self.run_dir.clone().unwrap_or(default)
    }

    /// For a user who has found nothing here.
    pub(crate) fn advice(&self) -> Option<&'static str> {
        let is_hidden = self.run_dir.is_none() && self.path() != Path::new(SYSTEM_DIR);
        (is_hidden && Path::new(SYSTEM_DIR).exists()).then_some("Use sudo to see root's")
    }

    pub(crate) fn state_file(&self, name: &Name) -> PathBuf {
        self.path().join(format!("{name}.state"))
    }

    /// Takes `name`, and listens on its socket.
    pub(crate) fn claim(&self, name: &Name) -> anyhow::Result<(Claim, UnixListener)> {
        let dir = self.path();
        let unusable = || format!("change --run-dir, because {dir:?} cannot be used");
        DirBuilder::new().recursive(true).mode(0o700).create(&dir).with_context(unusable)?;
        let lock = File::create(dir.join(format!("{name}.lock"))).with_context(unusable)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "{name} is already served on this host, {}. Stop it with `swapmeet detach {name}`",
                swapmeet_host::name()
            ),
            locked => locked.with_context(unusable)?,
        }
        let claim = Claim { socket: dir.join(socket_name(name)), _lock: lock };
        let _ = fs::remove_file(&claim.socket);
        let listener = self.with_socket(name, UnixListener::bind).with_context(unusable)?;
        Ok((claim, listener))
    }

    pub(crate) fn connect(&self, name: &Name) -> io::Result<UnixStream> {
        self.with_socket(name, UnixStream::connect)
    }

    /// The names that have a state file, in order.
    pub(crate) fn names(&self) -> io::Result<Vec<Name>> {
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

    /// A socket's path may have only 107 bytes, so the directory goes by its descriptor.
    fn with_socket<T>(&self, name: &Name, open: fn(String) -> io::Result<T>) -> io::Result<T> {
        let dir = File::open(self.path())?;
        open(format!("/proc/self/fd/{}/{}", dir.as_raw_fd(), socket_name(name)))
    }
}

fn socket_name(name: &Name) -> String {
    format!("{name}.sock")
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.socket);
    }
}
