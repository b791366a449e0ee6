//! The RDMA transport: one-sided READs and WRITEs on reliable connections.
//!
//! A borrower's dialer connects to a donor's listener through the connection manager, which
//! covers InfiniBand, RoCE and iWARP. From then on the donor's CPU has no part in a transfer.

mod accepted;
mod connection;
mod dial_thread;
mod dialer;
mod listener;
mod sys;

use std::io;
use std::net::IpAddr;

use swapmeet_protocol::Bytes;

pub(crate) use accepted::Accepted;
pub(crate) use dialer::{Dialer, Hangup};
pub(crate) use listener::{ConnTable, Domain, Listener, Registration};
pub use sys::{Limit, check_address, check_devices, check_host, is_iwarp_at, max_regions};

use crate::Fault;

const ADD_A_DEVICE: &str = "Load the NIC's driver and install rdma-core and ibverbs-providers, \
     or use Soft-RoCE: `rdma link add rxe0 type rxe netdev eth0`. Ubuntu keeps some drivers in \
     linux-modules-extra";

/// How many ports to try when listening or connecting. The connection manager picks a port that is
/// free among its own, but iWARP needs the TCP port of that number too, which may be taken.
const PORT_ATTEMPTS: u32 = 32;

/// Whether the kernel lists any RDMA device. Check this before a repeated search through the
/// libraries: on a host with no device, each such search makes the kernel run `modprobe`.
pub(crate) fn kernel_has_devices() -> bool {
    std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}

/// Why RDMA could not be set up.
#[derive(Debug, thiserror::Error)]
pub enum RdmaError {
    /// The libraries that are loaded at run time are missing.
    #[error(
        "there is no RDMA device without libibverbs and librdmacm. Install them: \
         `apt install rdma-core librdmacm1 ibverbs-providers`"
    )]
    NoLibrary,
    /// The host has no device at all.
    #[error("this host has no RDMA device. {ADD_A_DEVICE}")]
    NoDevice,
    /// The host has a device, but on another network.
    #[error(
        "no usable RDMA device has the address {0}. Use an address on the RDMA network, and a \
         cgroup whose rdma.max allows a handle"
    )]
    NoDeviceAt(IpAddr),
    /// A call into verbs or the connection manager failed.
    #[error("cannot {0}: {1}")]
    Call(&'static str, io::Error),
    /// The device had no room for another object, of the kind that this limit counts.
    #[error(
        "cannot {0}: {1}; the device's {name} is {count} for all programs together, and a cgroup's \
         rdma.max may be less. See what uses it with `rdma resource`, and raise the limit, or use \
         --transport tcp on this host. A lack of RAM or a low `ulimit -l` fails the same way",
        name = .2.name,
        count = .2.count
    )]
    Exhausted(&'static str, io::Error, Limit),
    /// The device had no room for the protection domain that librdmacm makes in order to open it.
    #[error(
        "cannot open the RDMA device: {0}; its max_pd or a cgroup's rdma.max may be used up. See \
         what uses it with `rdma resource`, and raise the limit, or use --transport tcp on this \
         host. A lack of RAM fails the same way"
    )]
    NoRoomToOpen(io::Error),
    /// The memory is larger than the device's largest region.
    #[error(
        "cannot register {0} with the RDMA device, whose max_mr_size is {1}. Use --transport tcp"
    )]
    TooLarge(Bytes, Bytes),
    /// The connection manager could not reach the donor.
    #[error("the RDMA connection failed with {0}. Check that both ends have an active RDMA link")]
    Unreachable(&'static str),
    /// An iWARP dial has blocked, as it does when its packets are dropped.
    #[error(
        "iWARP gets no answer from {0}, perhaps because of a firewall. That donor must admit TCP \
         to the ports of its net.ipv4.ip_local_port_range"
    )]
    IwarpUnanswered(IpAddr),
    /// The connection was made, but does not carry a whole page.
    #[error(
        "a full-size RDMA probe failed: {0}. Check that both ends and the network share an MTU"
    )]
    Probe(Fault),
}

impl RdmaError {
    fn is_port_taken(&self) -> bool {
        matches!(self, Self::Call(_, cause) if cause.kind() == io::ErrorKind::AddrInUse)
    }

    /// The error's message without its advice, for when the caller falls back to TCP instead.
    pub fn cause(&self) -> String {
        let message = self.to_string();
        message.split_once(". ").map_or(&*message, |(cause, _)| cause).to_owned()
    }
}
