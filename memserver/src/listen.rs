//! Chooses the address to listen on.

use std::net::SocketAddr;

use anyhow::{Context, ensure};
use swapmeet_host::Address;
use swapmeet_protocol::Key;
use swapmeet_protocol::limits::DEFAULT_PORT;
use swapmeet_transport::rdma;
use tokio::net::TcpListener;

pub(crate) fn bind(wanted: Option<&Address>, key: &Key) -> anyhow::Result<TcpListener> {
    let address = wanted.map_or_else(first_with_rdma, resolve)?;
    ensure!(
        address.ip().is_loopback() || *key != Key::NONE,
        "without a key, anybody who can reach {address} could take this host's memory. Make one \
         with `swapmeet keygen /etc/swapmeet/key`, or name one with --key-file"
    );
    if !address.ip().is_unspecified() {
        rdma::check_address(address)?;
    }
    let listener = std::net::TcpListener::bind(address).and_then(|listener| {
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener)
    });
    listener.with_context(|| format!("change --listen, because {address} cannot be used"))
}

fn resolve(wanted: &Address) -> anyhow::Result<SocketAddr> {
    let found = wanted.resolve().ok().and_then(|addresses| addresses.first().copied());
    found.with_context(|| format!("cannot look up {wanted}. Give --listen an address of this host"))
}

fn first_with_rdma() -> anyhow::Result<SocketAddr> {
    let interfaces = if_addrs::get_if_addrs().context("cannot list this host's addresses")?;
    (interfaces.iter())
        .map(|interface| SocketAddr::new(interface.ip(), DEFAULT_PORT))
        .find(|&address| rdma::check_address(address).is_ok())
        .context("no RDMA device has an IP address. Give one to its network interface")
}
