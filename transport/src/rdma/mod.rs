//! The RDMA transport: one-sided READs and WRITEs on reliable connections.
//!
//! A borrower's [`Dialer`] connects to a donor's [`Gate`] through the connection manager, which
//! covers InfiniBand, RoCE and iWARP. From then on the donor's CPU has no part in a transfer.

mod connection;
mod dialer;
mod gate;
mod sys;

use std::io;
use std::net::IpAddr;

pub use dialer::{Dialer, Hangup};
pub use gate::{Gate, Registrar, Slab};
pub use sys::{check_address, check_devices};

use crate::Fault;

const ADD_A_DEVICE: &str = "Load the NIC's driver and install ibverbs-providers, or use Soft-RoCE: \
     `rdma link add rxe0 type rxe netdev eth0`";

/// Why RDMA could not be set up.
#[derive(Debug, thiserror::Error)]
pub enum RdmaError {
    /// The libraries that are loaded at run time are missing.
    #[error(
        "there is no RDMA device without libibverbs and librdmacm. Install them: \
         `apt install librdmacm1 ibverbs-providers`"
    )]
    NoLibrary,
    /// The host has no device at all.
    #[error("this host has no RDMA device. {ADD_A_DEVICE}")]
    NoDevice,
    /// The host has a device, but on another network.
    #[error("no RDMA device has the address {0}. Use an address on the RDMA network")]
    NoDeviceAt(IpAddr),
    /// A call into verbs or the connection manager failed.
    #[error("cannot {0}: {1}")]
    Call(&'static str, io::Error),
    /// The connection manager could not reach the donor.
    #[error("the RDMA connection failed with {0}. Check that both ends have an active RDMA link")]
    Unreachable(&'static str),
    /// The connection was made, but does not carry a whole page.
    #[error(
        "a full-size RDMA probe failed: {0}. Check that both ends and the network share an MTU"
    )]
    Probe(Fault),
}
