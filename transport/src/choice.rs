//! Which transports the user allows, and why a connection uses TCP instead of RDMA.

use std::fmt;

use swapmeet_protocol::PeerText;

/// The transports that a borrower or a donor may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// RDMA wherever it works, and TCP elsewhere.
    Auto,
    /// Only RDMA.
    Rdma,
    /// Only TCP.
    Tcp,
}

/// Why a connection uses TCP. `status` shows its text as `why_not_rdma`.
#[derive(Clone, Debug)]
pub enum FallbackReason {
    /// The user gave `--transport tcp`.
    Requested,
    /// RDMA failed on this host or on the network, with this cause.
    RdmaFailed(String),
    /// The donor offers no RDMA, for the reason that it gave.
    DonorLacksRdma(PeerText),
    /// iWARP has not been tried yet, because swap may have been waiting for the connection.
    IwarpComesLater,
}

impl fmt::Display for FallbackReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Requested => f.write_str("--transport tcp was given"),
            Self::RdmaFailed(cause) => f.write_str(cause),
            Self::IwarpComesLater => f.write_str(
                "iWARP is tried later, since the worker is new or a connection has broken",
            ),
            Self::DonorLacksRdma(reason) => write!(f, "on the donor, {reason}"),
        }
    }
}
