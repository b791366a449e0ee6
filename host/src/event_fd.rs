//! A Linux eventfd, with which one thread wakes another that is waiting on file descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};

/// An eventfd. It is readable from a call to [`notify`](Self::notify) until the next call to
/// [`clear`](Self::clear). Clones share one descriptor.
#[derive(Clone)]
pub struct EventFd(Arc<OwnedFd>);

impl EventFd {
    /// Creates an eventfd that is not yet readable.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    /// Makes the eventfd readable, which wakes a thread that waits on it. Never blocks.
    pub fn notify(&self) {
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    /// Makes the eventfd unreadable until the next notification. Never blocks.
    pub fn clear(&self) {
        let _ = rustix::io::read(self, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
