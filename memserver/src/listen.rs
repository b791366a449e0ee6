//! Chooses the address to listen on. Other hosts are told to connect to that address, so it is
//! never a wildcard.

use std::io;
use std::net::{self, IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, ensure};
use swapmeet_host::{Address, Network, own_addresses, route_to};
use swapmeet_protocol::Keyring;
use swapmeet_protocol::limits::DEFAULT_PORT;
use swapmeet_transport::rdma;
use tokio::net::{TcpListener, UdpSocket};

/// How many ports to try when `--listen` has port 0. The kernel picks a free TCP port, which may be
/// taken for UDP.
const PORT_ATTEMPTS: u32 = 20;

/// Chooses the address to listen on, from `--listen`, `--network` or the route to `seeds`. Without
/// a key, only a loopback address is allowed.
pub(crate) fn choose(
    listen: Option<&Address>,
    network: Option<&Network>,
    seeds: &[SocketAddr],
    keys: &Keyring,
) -> anyhow::Result<SocketAddr> {
    let wildcard = SocketAddr::from((Ipv4Addr::UNSPECIFIED, DEFAULT_PORT));
    let mut address = listen.map_or(Ok(wildcard), resolve)?;
    if address.ip().is_unspecified() {
        address.set_ip(match network {
            Some(network) => network.own_address(seeds)?,
            None if keys.is_public() && listen.is_none() => Ipv4Addr::LOCALHOST.into(),
            None => address_toward(seeds).map_or_else(default_address, Ok)?,
        });
    }
    ensure!(
        address.ip().is_loopback() || !keys.is_public(),
        "without a key, anybody who can reach {address} could take this host's memory. Make one \
         with `swapmeet keygen /etc/swapmeet/key`, or name one with --key-file"
    );
    Ok(address)
}

/// Binds TCP, for control and data, and UDP, for gossip, to the same port.
pub(crate) fn bind(address: SocketAddr) -> anyhow::Result<(TcpListener, UdpSocket)> {
    let mut bound = bind_both(address);
    for _ in 1..PORT_ATTEMPTS {
        if address.port() == 0 && bound.is_err() {
            bound = bind_both(address);
        }
    }
    bound.with_context(|| format!("change --listen, because {address} cannot be used"))
}

fn bind_both(address: SocketAddr) -> io::Result<(TcpListener, UdpSocket)> {
    let listener = net::TcpListener::bind(address)?;
    let socket = net::UdpSocket::bind(listener.local_addr()?)?;
    listener.set_nonblocking(true)?;
    socket.set_nonblocking(true)?;
    Ok((TcpListener::from_std(listener)?, UdpSocket::from_std(socket)?))
}

/// Resolves `--listen`, preferring an address that is not loopback, and then IPv4. A host's own
/// name often resolves to a loopback address too, which other hosts cannot use.
fn resolve(wanted: &Address) -> anyhow::Result<SocketAddr> {
    let found = wanted.resolve().unwrap_or_default().into_iter();
    let best = found.min_by_key(|address| (address.ip().is_loopback(), address.is_ipv6()));
    best.with_context(|| format!("cannot look up {wanted}. Give --listen an address of this host"))
}

/// This host's address on the route to one of `seeds`, preferring one that is not loopback.
fn address_toward(seeds: &[SocketAddr]) -> Option<IpAddr> {
    let routes = seeds.iter().filter_map(|&seed| Some((seed, route_to(seed).ok()?)));
    // Debian gives a host's own name 127.0.1.1, and the route to that starts at 127.0.0.1.
    let routes = routes.filter(|(seed, own)| !own.is_loopback() || seed.ip() == *own);
    routes.map(|(_, own)| own).min_by_key(IpAddr::is_loopback)
}

/// Chooses an address when no seed gives a route: one with an RDMA device, or else any that other
/// hosts might reach, or else loopback.
fn default_address() -> anyhow::Result<IpAddr> {
    let lacks_rdma = |own: IpAddr| rdma::check_address((own, 0).into()).is_err();
    let addresses = own_addresses().context("cannot list this host's addresses")?.into_iter();
    let best = addresses.min_by_key(|&own| (own.is_loopback(), lacks_rdma(own)));
    best.context("this host has no address. Bring up a network interface")
}
