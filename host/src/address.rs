//! Parses the `HOST[:PORT]` addresses that users type in flags and in the configuration file.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::{fmt, io};

use swapmeet_protocol::limits::DEFAULT_PORT;

/// A host name, an IPv4 address or an IPv6 address, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    host: String,
    port: u16,
}

/// Text that is not an [`Address`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("write a host and perhaps a port, as in node1, 192.0.2.1:7464 or [2001:db8::1]:7464")]
pub struct BadAddress;

impl Address {
    /// The host name or IP address, without the port.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// True if the host is an IP address, which needs no DNS lookup.
    pub(crate) fn is_numeric(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok()
    }

    /// Looks up the host's IP addresses. The lookup blocks, so a daemon that is serving uses a
    /// [`Resolver`](crate::Resolver) instead.
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        Ok((self.host.as_str(), self.port).to_socket_addrs()?.collect())
    }
}

impl FromStr for Address {
    type Err = BadAddress;

    fn from_str(text: &str) -> Result<Self, BadAddress> {
        let text = text.trim();
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
                (host, port.parse().map_err(|_| BadAddress)?)
            }
            _ => (text, DEFAULT_PORT),
        };
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        // A link-local IPv6 address names its interface after a percent sign.
        let (unscoped, scope) = host.split_once('%').unwrap_or((host, "any"));
        let is_ip = unscoped.parse::<IpAddr>().is_ok() && is_host_name(scope);
        if is_ip || is_host_name(host) {
            Ok(Self { host: host.to_owned(), port })
        } else {
            Err(BadAddress)
        }
    }
}

fn is_host_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gets_a_port() {
        for (typed, meant) in [
            ("node1", "node1:7464"),
            (" node1:9 ", "node1:9"),
            ("192.0.2.1", "192.0.2.1:7464"),
            ("192.0.2.1:0", "192.0.2.1:0"),
            ("::1", "[::1]:7464"),
            ("2001:db8::1", "[2001:db8::1]:7464"),
            ("[2001:db8::1]", "[2001:db8::1]:7464"),
            ("[2001:db8::1]:9", "[2001:db8::1]:9"),
            ("fe80::1%eth0", "[fe80::1%eth0]:7464"),
        ] {
            assert_eq!(typed.parse::<Address>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for typed in ["", ":", ":9", "a:", "a:65536", "a b", "[::1", "a:b:c", "http://a", "a\x1b"] {
            assert_eq!(typed.parse::<Address>(), Err(BadAddress), "{typed:?}");
        }
    }
}
