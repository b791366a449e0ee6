//! The export's listening Unix socket. Its mode lets only the user who owns it connect.

use std::cell::RefCell;
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{self, Path, PathBuf};
use std::rc::Rc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use socket2::{Domain, SockAddr, Type};
use swapmeet_protocol::Name;
use tokio::net::UnixListener;

use crate::NbdError;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
const BACKLOG: i32 = 1024;

/// A listening socket. Its file is removed when this is dropped.
pub struct Socket {
    listener: RefCell<Rc<UnixListener>>,
    path: PathBuf,
}

impl Socket {
    /// Listens at `path`. Replaces a stale socket there, but fails if `path` is any other file or a
    /// socket that is in use.
    pub fn bind(path: &Path) -> Result<Self, NbdError> {
        let failed = |error| NbdError::Listen(path.into(), error);
        let path = path::absolute(path).map_err(failed)?;
        if Self::is_stale(&path) {
            fs::remove_file(&path).map_err(failed)?;
        } else if fs::symlink_metadata(&path).is_ok() {
            return Err(NbdError::PathTaken(path));
        }
        Ok(Self { listener: Rc::new(listen(&path).map_err(failed)?).into(), path })
    }

    /// Goes on with the `listener` that another process has had at `path`.
    pub fn inherit(listener: OwnedFd, path: &Path) -> Result<Self, NbdError> {
        let listener = Rc::new(UnixListener::from_std(listener.into())?).into();
        let socket = Self { listener, path: path::absolute(path)? };
        socket.restore();
        Ok(socket)
    }

    pub(crate) fn listener(&self) -> Rc<UnixListener> {
        self.listener.borrow().clone()
    }

    /// True if `path` is a socket on which no process listens.
    pub fn is_stale(path: &Path) -> bool {
        fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
            && UnixStream::connect(path)
                .is_err_and(|it| it.kind() == io::ErrorKind::ConnectionRefused)
    }

    /// Recreates the socket if somebody has removed its file. A failure, as when the directory is
    /// gone too, is ignored.
    pub(crate) fn restore(&self) {
        if !self.path.exists()
            && let Ok(listener) = listen(&self.path)
        {
            log::warn!("{:?} had been removed, and has been made again", self.path);
            self.listener.replace(listener.into());
        }
    }

    pub(crate) fn uri(&self, export: &Name) -> String {
        let path = percent_encode(self.path.as_os_str().as_bytes(), ESCAPED);
        format!("nbd+unix:///{export}?socket={path}")
    }
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    let socket = socket2::Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.bind(&SockAddr::unix(path)?)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    socket.listen(BACKLOG)?;
    UnixListener::from_std(socket.into())
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
