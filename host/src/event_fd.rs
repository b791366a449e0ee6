//! A way to wake a thread that waits for descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};

/// It is readable from when it is rung until it is silenced. Its clones are the same bell.
#[derive(Clone)]
pub struct EventFd(Arc<OwnedFd>);

impl EventFd {
    /// A silent one.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    /// Never blocks.
    pub fn notify(&self) {
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    /// Never blocks.
    pub fn clear(&self) {
        let _ = rustix::io::read(self, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
