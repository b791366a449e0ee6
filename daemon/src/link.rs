//! The messages between a parent and its worker, and from a parent to the program that replaces it.
//!
//! Each message is one packet of JSON on a Unix socket, and can carry file descriptors. The two
//! ends are different builds during a reload, so the names here are part of a format.

use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use swapmeet_cli::key_watch::HeldKeys;
use swapmeet_nbd_target::{Handover, Terms};
use swapmeet_protocol::Name;
use swapmeet_volume::Seed;
use tokio::io::Interest;
use tokio::net::UnixStream;

/// The room for the descriptors of one message: an NBD export's listener and all its clients.
const DESCRIPTOR_BYTES: usize = rustix::cmsg_space!(ScmRights(128));

/// One end of a link. The socket keeps packets apart, and tokio's type only waits for them.
pub(crate) struct Link(UnixStream);

/// A message, and the descriptors that have come with it.
pub(crate) type Received<T> = (T, Vec<OwnedFd>);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Versioned<T> {
    V1(T),
}

/// What a parent tells a worker.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ToWorker {
    /// Find out whether this program could take over from the running worker, and change nothing.
    /// `state_file` leads to that worker's. Answered by [`ToParent::Fit`] or [`ToParent::Unfit`].
    Check { pool: PoolConfig, state_file: PathBuf },
    /// Serve the volume. With `clients`, the descriptors are those of a [`Handover`].
    Start { config: WorkerConfig, clients: Option<Vec<Terms>> },
    /// Use these keys from now on.
    Keys(HeldKeys),
    /// Get ready to be killed. Answered by [`ToParent::Paused`] or [`ToParent::Busy`], with the
    /// same number.
    Pause(u64),
    /// Go on serving after all.
    Resume,
}

/// What a worker tells its parent.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ToParent {
    /// This release could take over.
    Fit(Name),
    /// This program could not take over, for this reason.
    Unfit(String),
    /// The worker is about to read from the clients that it was given, so no other may get them.
    Adopting,
    /// The worker serves the volume at this device or URI. Sent again for each new state file.
    Serving(String),
    /// A command asks for a reload. The descriptor is its connection.
    Reload,
    /// The worker may be killed. With `clients`, the descriptors are those of a [`Handover`].
    Paused { number: u64, clients: Option<Vec<Terms>> },
    /// The worker cannot pause now.
    Busy { number: u64, reason: String },
}

/// How to reach the pool, with nothing left to read or to look up.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PoolConfig {
    pub(crate) join: Vec<Seed>,
    pub(crate) keys: HeldKeys,
    pub(crate) local: Option<IpAddr>,
}

/// What a worker needs besides its command line.
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerConfig {
    pub(crate) pool: PoolConfig,
    /// True if this worker replaces an earlier worker of the same parent.
    pub(crate) is_replacement: bool,
    /// A path in `/proc` to the parent's descriptor of the state file. Set only if the file has
    /// been removed from the run directory and cannot be put back.
    pub(crate) removed_state: Option<PathBuf>,
    /// True if the parent has real-time scheduling, which the worker then needs too.
    pub(crate) is_real_time: bool,
}

/// What a parent tells the program that replaces it. The descriptors are the link to the worker,
/// the worker's standard error, the state file, the connection of the command that has asked for
/// the reload, and then any listener for metrics.
#[derive(Serialize, Deserialize)]
pub(crate) struct Inheritance {
    pub(crate) pool: PoolConfig,
    pub(crate) program: OsString,
    pub(crate) worker_pid: i32,
    pub(crate) location: Option<String>,
    pub(crate) has_passed_removed_state: bool,
    pub(crate) is_stop_pending: bool,
}

impl Link {
    /// A link, and the descriptor of its other end.
    pub(crate) fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self::new(ours)?, theirs))
    }

    pub(crate) fn new(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        UnixStream::from_std(socket.into()).map(Self)
    }

    /// The link that this process has as its standard input.
    pub(crate) fn of_stdin() -> io::Result<Self> {
        Self::new(io::stdin().as_fd().try_clone_to_owned()?)
    }

    /// Sends a message. This fails instead of waiting, since the other end may be frozen.
    pub(crate) fn send(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let bytes = serde_json::to_vec(&Versioned::V1(message))?;
        let mut space = [MaybeUninit::uninit(); DESCRIPTOR_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(io::ErrorKind::ArgumentListTooLong.into());
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        Ok(net::sendmsg(self, &[IoSlice::new(&bytes)], &mut control, flags).map(drop)?)
    }

    /// Waits for the next message. Fails once the other end is closed. This is safe to cancel.
    pub(crate) async fn receive<T: DeserializeOwned>(&self) -> io::Result<Received<T>> {
        self.0.async_io(Interest::READABLE, || self.try_receive()).await
    }

    /// Takes the next message, or fails with `WouldBlock` if none has come.
    pub(crate) fn try_receive<T: DeserializeOwned>(&self) -> io::Result<Received<T>> {
        let peek = || {
            net::recv(self, &mut [0; 0], RecvFlags::DONTWAIT | RecvFlags::PEEK | RecvFlags::TRUNC)
        };
        let (_, length @ 1..) = match peek() {
            // The other end has closed with messages unread. Those that it has sent are still here.
            Err(rustix::io::Errno::CONNRESET) => peek(),
            outcome => outcome,
        }?
        else {
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        let (mut bytes, mut space) = (vec![0; length], [MaybeUninit::uninit(); DESCRIPTOR_BYTES]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut take = || {
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            net::recvmsg(self, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)
        };
        take().or_else(|_| take())?;
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                descriptors.extend(received);
            }
        }
        let Versioned::V1(message) = serde_json::from_slice(&bytes)?;
        Ok((message, descriptors))
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Splits `handover` into what a message says of it, and the descriptors that go with that.
pub(crate) fn pack(handover: Option<&Handover>) -> (Option<Vec<Terms>>, Vec<BorrowedFd<'_>>) {
    let Some(Handover { listener, clients }) = handover else { return Default::default() };
    let sockets = [listener].into_iter().chain(clients.iter().map(|(socket, _)| socket));
    (Some(clients.iter().map(|&(_, terms)| terms).collect()), sockets.map(AsFd::as_fd).collect())
}

/// The opposite of [`pack`].
pub(crate) fn unpack(clients: Option<Vec<Terms>>, descriptors: Vec<OwnedFd>) -> Option<Handover> {
    let mut sockets = descriptors.into_iter();
    Some(Handover { listener: sockets.next()?, clients: sockets.zip(clients?).collect() })
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    /// The messages to a worker, those to a parent, and an inheritance.
    const VERSION_1: &str = include_str!("link-version-1.json");

    type All = (Vec<Versioned<ToWorker>>, Vec<Versioned<ToParent>>, Versioned<Inheritance>);

    #[test]
    fn every_message_stays_as_version_1_made_it() {
        let all: All = serde_json::from_str(VERSION_1).unwrap();
        assert_eq!((all.0.len(), all.1.len()), (5, 7));
        assert_eq!(serde_json::to_value(all).unwrap(), VERSION_1.parse::<Value>().unwrap());
    }

    #[test]
    fn the_last_message_of_a_process_that_has_died_with_messages_unread_still_arrives() {
        swapmeet_host::harden::runtime().unwrap().block_on(async {
            let (ours, theirs) = Link::pair().unwrap();
            let theirs = Link::new(theirs).unwrap();
            ours.send(&ToWorker::Resume, &[]).unwrap();
            theirs.send(&ToParent::Adopting, &[io::stdin().as_fd()]).unwrap();
            drop(theirs);
            assert!(matches!(ours.try_receive(), Ok((ToParent::Adopting, it)) if it.len() == 1));
            assert!(ours.receive::<ToParent>().await.is_err());
        });
    }
}
