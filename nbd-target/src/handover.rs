//! Lets another process go on with an export's clients.
//!
//! A *paused* client finishes the requests that it has begun to read, and reads no byte of another.
//! It is then *quiet*: all that is left of it is its socket, and the terms of its handshake.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::Terms;

/// The sockets of a paused export.
pub struct Handover {
    /// The listening socket.
    pub listener: OwnedFd,
    /// The socket of each client.
    pub clients: Vec<(OwnedFd, Terms)>,
}

/// The number of the pause that an export is in, or 0 if it is in none. Pauses are numbered so
/// that a client which was quiet in one does not count as quiet in the next.
pub(crate) type Pause = Arc<AtomicU64>;

/// What the control thread can see of a client, for as long as a queue thread has that client.
pub(crate) struct ClientHandle {
    pub(crate) socket: OwnedFd,
    pub(crate) terms: Terms,
    quiet_in: AtomicU64,
}

impl ClientHandle {
    pub(crate) fn new(socket: impl AsFd, terms: Terms) -> io::Result<Arc<Self>> {
        let socket = socket.as_fd().try_clone_to_owned()?;
        Ok(Arc::new(Self { socket, terms, quiet_in: AtomicU64::new(0) }))
    }

    pub(crate) fn note_quiet(&self, pause: u64) {
        self.quiet_in.store(pause, SeqCst);
    }

    pub(crate) fn is_quiet(&self, pause: u64) -> bool {
        self.quiet_in.load(SeqCst) == pause
    }
}

/// True if the client at `socket` has closed its connection. Such a client must not be taken over:
/// the old process may have served later requests of others, which its writes must not follow.
pub(crate) fn is_closed(socket: &OwnedFd) -> bool {
    let mut events = [PollFd::new(socket, PollFlags::empty())];
    rustix::event::poll(&mut events, Some(&Timespec::default())) != Ok(0)
}
