//! The donor's end of the transport: a [`Gate`] admits one volume's connections to its slabs.
//!
//! Each volume has its own tokens, its own table of slabs and its own RDMA protection domain, so a
//! connection can reach no other volume's slabs (G9 in `docs/guarantees.md`).
//!
//! A slab's RDMA key is valid only on the device that made it, and the borrower cannot be told a
//! new key. So when a new device takes the address, as after a NIC's reset, new slabs are
//! registered with that device, and TCP serves the volume until the last older slab has been freed.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use swapmeet_protocol::{Fingerprint, PeerText, RdmaPort, Ticket, Token};

use crate::choice::Transport;
use crate::inbound::{InboundConn, InboundConns};
use crate::rdma::{self, Listener, RdmaError};
use crate::slabs::{Registrar, Slabs};
use crate::tcp::Responder;

const OLD_SLABS: &str = "it lent memory before its RDMA device was added or reset, which only TCP \
     can reach until `swapmeet drain` has moved it";

/// Admits one volume's data connections. Dropping it fences them all.
pub struct Gate {
    inbound: Arc<InboundConns>,
    /// The address at which to listen for RDMA. `None` if RDMA is ruled out.
    local: Option<SocketAddr>,
    rdma: Mutex<Rdma>,
    has_tcp: bool,
    slabs: Arc<Slabs>,
    /// The pool's key with which each queue's latest ticket was asked for.
    keys: Mutex<BTreeMap<u16, Fingerprint>>,
}

/// The part of a [`Gate`] that changes when its RDMA device does.
struct Rdma {
    listener: Result<Listener, PeerText>,
    /// Registers new slabs with the listener's device, or for TCP alone if there is no listener.
    registrar: Registrar,
    /// A handle for each earlier registrar, alive while that registrar has a slab or may still lend
    /// one. The current device cannot reach such slabs, so RDMA is not offered while any is alive.
    earlier: Vec<Weak<()>>,
}

impl Gate {
    /// Opens the entry point for one volume's data connections, at the address `local`.
    /// [`Transport::Auto`] offers each transport that works there.
    pub fn open(local: SocketAddr, transport: Transport) -> Result<Self, RdmaError> {
        if transport == Transport::Tcp {
            return Ok(Self::without_rdma("it was started with --transport tcp"));
        }
        let inbound = Arc::<InboundConns>::default();
        let listener = match Listener::open(local, Arc::downgrade(&inbound)) {
            Err(error) if transport == Transport::Rdma => return Err(error),
            Err(error @ (RdmaError::Exhausted(..) | RdmaError::NoRoomToOpen(_))) => {
                log::warn!("a volume is served by TCP: {error}");
                Err(PeerText(error.cause()))
            }
            opened => opened.map_err(|error| PeerText(error.cause())),
        };
        Ok(Self::new(inbound, Some(local), listener, transport == Transport::Auto))
    }

    /// Opens a [`Gate`] that admits only TCP connections. Its [`Ticket`]s give `reason` for the
    /// lack of RDMA.
    pub fn without_rdma(reason: &str) -> Self {
        Self::new(Arc::default(), None, Err(PeerText(reason.to_owned())), true)
    }

    fn new(
        inbound: Arc<InboundConns>,
        local: Option<SocketAddr>,
        listener: Result<Listener, PeerText>,
        has_tcp: bool,
    ) -> Self {
        let slabs = Arc::<Slabs>::default();
        let registrar = Registrar::new(listener.as_ref().ok().map(Listener::domain), slabs.clone());
        let rdma = Mutex::new(Rdma { listener, registrar, earlier: Vec::new() });
        Self { inbound, local, rdma, has_tcp, slabs, keys: Mutex::default() }
    }

    /// Fences `queue`'s connection, voids the queue's last [`Ticket`] (its one-time permission to
    /// connect), and issues a new one.
    pub fn admit(&self, queue: u16) -> Ticket {
        let mut rdma = self.rdma.lock();
        self.follow_device(&mut rdma);
        Ticket { token: self.inbound.expect(queue), rdma: rdma.port(), has_tcp: self.has_tcp }
    }

    /// Notes that `queue`'s latest ticket was asked for with the pool's `key`.
    pub fn note_key(&self, queue: u16, key: Fingerprint) {
        self.keys.lock().insert(queue, key);
    }

    /// The pool's key with which each open connection was asked for.
    pub fn keys_in_use(&self) -> Vec<Fingerprint> {
        let keys = self.keys.lock();
        keys.iter().filter(|it| self.inbound.is_connected(*it.0)).map(|it| *it.1).collect()
    }

    /// Fences the connections, and voids the tickets, that were asked for with a retired key.
    pub fn fence_keys(&self, is_retired: impl Fn(Fingerprint) -> bool) {
        let mut keys = self.keys.lock();
        let retired = keys.extract_if(.., |_, key| is_retired(*key));
        retired.for_each(|(queue, _)| self.inbound.fence_queue(queue));
    }

    /// Serves `stream` if `token` is that of an unused [`Ticket`], and closes the stream otherwise.
    pub fn enter(&self, token: Token, stream: TcpStream) -> io::Result<()> {
        let accept = |stream| {
            Ok(InboundConn::Tcp { _responder: Responder::start(stream, self.slabs.clone())? })
        };
        self.inbound.redeem(self.has_tcp.then_some(token), stream, accept).map(drop)
    }

    /// Fences every connection, and voids every [`Ticket`] that has yet to be used.
    pub fn fence(&self) {
        self.inbound.fence(|_| true);
    }

    /// Returns a [`Registrar`], which adds slabs to this gate's volume.
    pub fn registrar(&self) -> Registrar {
        let mut rdma = self.rdma.lock();
        self.follow_device(&mut rdma);
        rdma.registrar.clone()
    }

    /// Moves the listener to whichever RDMA device has the address now. While no device has the
    /// address, the last device is kept, since that device's keys are valid again if the address
    /// comes back.
    fn follow_device(&self, rdma: &mut Rdma) {
        let Some(local) = self.local.filter(|_| rdma::kernel_has_devices()) else { return };
        let inbound = Arc::downgrade(&self.inbound);
        if let Ok(listener) = &mut rdma.listener
            && !listener.has_address_moved(local)
        {
            return listener.resume(local, inbound);
        }
        match Listener::open(local, inbound) {
            Ok(listener) => {
                self.inbound.fence(|it| matches!(it, InboundConn::Rdma(_)));
                rdma.earlier.push(rdma.registrar.users());
                rdma.registrar = Registrar::new(Some(listener.domain()), self.slabs.clone());
                rdma.listener = Ok(listener);
            }
            Err(error) if rdma.listener.is_err() => rdma.listener = Err(PeerText(error.cause())),
            Err(error) => log::warn!("a volume cannot use the new RDMA device: {error}"),
        }
    }
}

impl Rdma {
    fn port(&mut self) -> Result<RdmaPort, PeerText> {
        self.earlier.retain(|users| users.strong_count() > 0);
        let port = self.listener.as_ref().map_err(PeerText::clone)?.port()?;
        if self.earlier.is_empty() { Ok(port) } else { Err(PeerText(OLD_SLABS.to_owned())) }
    }
}
