//! Finds this host's own IP addresses, and picks the one that `--network` selects.

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::str::FromStr;

use ipnet::IpNet;

/// The value of `--network`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Network {
    /// The addresses in a range.
    Range(IpNet),
    /// The addresses of an interface.
    Interface(String),
}

/// Why a [`Network`] could not be parsed, or gave no address.
#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    /// The text is neither an address range nor an interface name.
    #[error("write a range or an interface, as in 192.0.2.0/24 or eth1")]
    Syntax,
    /// This host has no address in the network.
    #[error("this host has no address in {0}. Give --network one that `ip address` shows")]
    Absent(Network),
    /// Listing this host's addresses failed.
    #[error("cannot list this host's addresses: {0}")]
    List(#[from] io::Error),
}

impl Network {
    /// This host's address in the network. If there are several, prefers one whose IP version
    /// matches one of `peers`.
    pub fn own_address(&self, peers: &[SocketAddr]) -> Result<IpAddr, NetworkError> {
        let own = interfaces()?.into_iter().filter(|(name, address)| match self {
            Self::Range(range) => range.contains(address),
            Self::Interface(wanted) => name == wanted,
        });
        let is_foreign = |own: &IpAddr| peers.iter().all(|peer| peer.is_ipv4() != own.is_ipv4());
        let best = own.map(|(_, address)| address).min_by_key(is_foreign);
        best.ok_or_else(|| NetworkError::Absent(self.clone()))
    }
}

/// All of this host's addresses except link-local ones, IPv4 first.
pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    Ok(interfaces()?.into_iter().map(|(_, address)| address).collect())
}

/// The source address that this host would use to reach `peer`. No packet is sent.
pub fn route_to(peer: SocketAddr) -> io::Result<IpAddr> {
    let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

/// The name of the interface that has `address`.
pub fn interface_with(address: IpAddr) -> Option<String> {
    interfaces().ok()?.into_iter().find(|it| it.1 == address).map(|it| it.0)
}

fn interfaces() -> io::Result<Vec<(String, IpAddr)>> {
    let all = if_addrs::get_if_addrs()?.into_iter().filter(|it| !it.is_link_local());
    let mut all: Vec<_> = all.map(|it| (it.name.clone(), it.ip())).collect();
    all.sort_by_key(|(_, address)| address.is_ipv6());
    Ok(all)
}

impl FromStr for Network {
    type Err = NetworkError;

    fn from_str(text: &str) -> Result<Self, NetworkError> {
        let text = text.trim();
        let is_name = |c: char| c.is_ascii_graphic() && c != '/';
        match text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            Ok(range) => Ok(Self::Range(range)),
            Err(_) if !text.is_empty() && text.chars().all(is_name) => {
                Ok(Self::Interface(text.to_owned()))
            }
            Err(_) => Err(NetworkError::Syntax),
        }
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(range) => range.fmt(f),
            Self::Interface(name) => name.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_an_address_and_an_interface_all_pick_an_address() {
        for text in ["127.0.0.0/8", "127.0.0.1", "lo"] {
            let address = text.parse::<Network>().unwrap().own_address(&[]).unwrap();
            assert_eq!(address.to_string(), "127.0.0.1", "{text}");
        }
    }

    #[test]
    fn nonsense_and_other_hosts_networks_are_refused() {
        for text in ["", "10.0.0.0/33", "a b", "a\x1b"] {
            assert!(matches!(text.parse::<Network>(), Err(NetworkError::Syntax)), "{text:?}");
        }
        for text in ["203.0.113.77/32", "no-such-nic"] {
            let address = text.parse::<Network>().unwrap().own_address(&[]);
            assert!(matches!(address, Err(NetworkError::Absent(_))), "{text}");
        }
    }
}
