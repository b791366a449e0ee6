//! Makes a queue's data connections, choosing the transport anew for each.
//!
//! Dialing waits and allocates, so it runs on the control thread, never on the queue's own.

use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use swapmeet_protocol::{DonorError, Pass, PeerText, Route, Ticket, VolumeId};

use crate::buffers::Memory;
use crate::choice::{FallbackReason, Transport};
use crate::connection::Connection;
use crate::rdma::{self, RdmaError};
use crate::tcp::TcpConnection;

/// Connects one queue's buffers to donors.
pub struct Dialer {
    volume: VolumeId,
    transport: Transport,
    memory: Memory,
    rdma: Arc<rdma::Dialer>,
}

/// A connection that has been shown to work.
pub struct Dialed {
    /// The connection, to be handed to the queue's thread.
    pub connection: Box<dyn Connection>,
    /// Tells the control thread when the connection ends, so that it can reconnect.
    pub hangup: Hangup,
    /// Why the connection uses TCP. `None` if it uses RDMA.
    pub fallback_reason: Option<FallbackReason>,
    /// True if RDMA should replace the connection when it can: this is a TCP connection made under
    /// [`Transport::Auto`].
    pub is_fallback: bool,
}

/// Reports that the donor or the device has ended an RDMA connection, which its transfers might not
/// notice at once. A TCP connection's socket reports that itself.
#[derive(Default)]
pub struct Hangup(Option<rdma::Hangup>);

/// Why a data connection could not be made.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    /// The donor gave no ticket, the one-time permission to connect.
    #[error(transparent)]
    Ticket(#[from] DonorError),
    /// RDMA failed at this end or on the way.
    #[error(transparent)]
    Rdma(#[from] RdmaError),
    /// The donor offers no RDMA.
    #[error("the donor has no RDMA ({0}). Use --transport auto")]
    DonorLacksRdma(PeerText),
    /// The donor offers no TCP.
    #[error("the donor takes only RDMA, and {0}. Start its memserver with --transport auto")]
    DonorLacksTcp(FallbackReason),
    /// TCP failed.
    #[error("the TCP connection failed: {0}")]
    Tcp(io::Error),
}

impl Dialer {
    /// Makes a dialer for the queue that owns `memory`. Its RDMA packets carry `traffic_class`.
    pub fn new(
        volume: VolumeId,
        memory: Memory,
        transport: Transport,
        traffic_class: Option<u8>,
    ) -> Self {
        let rdma = Arc::new(rdma::Dialer::new(memory.clone(), traffic_class));
        Self { volume, transport, memory, rdma }
    }

    /// Connects along `route`, by RDMA if that is allowed and works, or else by TCP. Each attempt
    /// calls `ticket` for a new one-time permission to connect. The donor fences the previous
    /// attempt before it issues that.
    pub async fn dial(
        &self,
        route: Route,
        mut ticket: impl AsyncFnMut() -> Result<Ticket, DonorError>,
    ) -> Result<Dialed, DialError> {
        let fallback_reason = match self.transport {
            Transport::Tcp => FallbackReason::Requested,
            Transport::Rdma => return self.dial_rdma(route, ticket().await?).await,
            Transport::Auto => match self.dial_rdma(route, ticket().await?).await {
                Ok(dialed) => return Ok(dialed),
                Err(error) => error.fallback_reason().ok_or(error)?,
            },
        };
        self.dial_tcp(route, ticket().await?, fallback_reason).await
    }

    /// Like [`Self::dial`], for a connection that swap may be waiting for. On iWARP this takes TCP
    /// if it may, and RDMA then replaces that. The kernel's workers make iWARP's connections, and
    /// with no free memory they wait for swap.
    pub async fn redial(
        &self,
        route: Route,
        mut ticket: impl AsyncFnMut() -> Result<Ticket, DonorError>,
    ) -> Result<Dialed, DialError> {
        if self.transport == Transport::Auto
            && rdma::kernel_has_devices()
            && rdma::is_iwarp_at(route.local).unwrap_or(false)
            && let ticket @ Ticket { has_tcp: true, rdma: Ok(_), .. } = ticket().await?
        {
            return self.dial_tcp(route, ticket, FallbackReason::IwarpComesLater).await;
        }
        self.dial(route, ticket).await
    }

    async fn dial_tcp(
        &self,
        route: Route,
        ticket: Ticket,
        fallback_reason: FallbackReason,
    ) -> Result<Dialed, DialError> {
        let Ticket { token, has_tcp: true, .. } = ticket else {
            return Err(DialError::DonorLacksTcp(fallback_reason));
        };
        let pass = Pass { version: route.version, volume: self.volume, token };
        let connection = TcpConnection::dial(route, pass, &self.memory).await;
        let connection = Box::new(connection.map_err(DialError::Tcp)?);
        Ok(Dialed {
            connection,
            hangup: Hangup(None),
            fallback_reason: Some(fallback_reason),
            is_fallback: self.transport == Transport::Auto,
        })
    }

    /// Whether this host has an RDMA device at `local`. The check is cheap enough to repeat
    /// indefinitely.
    pub fn has_device_at(&self, local: SocketAddr) -> bool {
        rdma::kernel_has_devices() && self.rdma.check(local).is_ok()
    }

    /// Connects along `route` by RDMA alone.
    pub async fn dial_rdma(&self, route: Route, ticket: Ticket) -> Result<Dialed, DialError> {
        self.rdma.check(route.local)?;
        let port = ticket.rdma.map_err(DialError::DonorLacksRdma)?;
        let (connection, hangup) = self.rdma.dial(route, ticket.token, port).await?;
        Ok(Dialed {
            connection,
            hangup: Hangup(Some(hangup)),
            fallback_reason: None,
            is_fallback: false,
        })
    }
}

impl DialError {
    /// The reason to fall back to TCP. `None` unless this error is specific to RDMA.
    pub fn fallback_reason(&self) -> Option<FallbackReason> {
        match self {
            Self::Rdma(error) => Some(FallbackReason::RdmaFailed(error.cause())),
            Self::DonorLacksRdma(reason) => Some(FallbackReason::DonorLacksRdma(reason.clone())),
            Self::Ticket(_) | Self::DonorLacksTcp(_) | Self::Tcp(_) => None,
        }
    }
}

impl Hangup {
    /// Waits until the connection has ended. For a TCP connection, this never returns.
    pub async fn wait(&self) {
        match &self.0 {
            Some(hangup) => hangup.wait().await,
            None => pending().await,
        }
    }
}
