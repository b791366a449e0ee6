//! The donor's end: one volume's way into this host's memory.
//!
//! Each volume has its own tokens, its own table of slabs and its own RDMA protection domain, so a
//! connection can reach no other volume's slabs (G9).

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use swapmeet_host::Transport;
use swapmeet_protocol::{Remark, Ticket, Token};

use crate::Registrar;
use crate::entrances::{Entrance, Entrances};
use crate::rdma::{Listener, RdmaError};
use crate::tcp::Responder;

/// Admits one volume's data connections. Dropping it fences them all.
pub struct Gate {
    entrances: Arc<Entrances>,
    rdma: Result<Listener, Remark>,
    has_tcp: bool,
    registrar: Registrar,
}

impl Gate {
    /// Opens at the address `local`. [`Transport::Auto`] means each transport that works there.
    pub fn open(local: SocketAddr, transport: Transport) -> Result<Self, RdmaError> {
        if transport == Transport::Tcp {
            return Ok(Self::without_rdma("it was started with --transport tcp"));
        }
        let entrances = Arc::default();
        match Listener::open(local, Arc::downgrade(&entrances)) {
            Ok(listener) => Ok(Self {
                entrances,
                has_tcp: transport == Transport::Auto,
                registrar: Registrar::new(Some(listener.domain())),
                rdma: Ok(listener),
            }),
            Err(error) if transport == Transport::Auto => Ok(Self::without_rdma(&error.cause())),
            Err(error) => Err(error),
        }
    }

    /// Opens to TCP alone, and tells borrowers the `reason`.
    pub fn without_rdma(reason: &str) -> Self {
        let rdma = Err(Remark(reason.to_owned()));
        Self { entrances: Arc::default(), rdma, has_tcp: true, registrar: Registrar::new(None) }
    }

    /// Fences `queue`'s connection, voids its last ticket, and issues a new one.
    pub fn admit(&self, queue: u16) -> Ticket {
        let rdma = self.rdma.as_ref().map_err(Remark::clone).and_then(Listener::port);
        Ticket { token: self.entrances.expect(queue), rdma, has_tcp: self.has_tcp }
    }

    /// Serves `stream` if `token` is that of an unused ticket, and closes it otherwise.
    pub fn enter(&self, token: Token, stream: TcpStream) -> io::Result<()> {
        let accept = |stream| {
            Ok(Entrance::Tcp { _responder: Responder::start(stream, self.registrar.slabs())? })
        };
        self.entrances.redeem(self.has_tcp.then_some(token), stream, accept).map(drop)
    }

    /// Fences every connection, and voids every ticket.
    pub fn fence(&self) {
        self.entrances.fence(|_| true);
    }

    /// The way to add slabs.
    pub fn registrar(&self) -> Registrar {
        self.registrar.clone()
    }
}
