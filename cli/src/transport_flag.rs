//! Parses `--transport`, so that the `transport` crate needs no argument parser.

use swapmeet_transport::Transport;

/// The values of `--transport`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum TransportFlag {
    /// RDMA wherever it works, and TCP elsewhere
    #[default]
    Auto,
    /// Only RDMA
    Rdma,
    /// Only TCP
    Tcp,
}

impl From<TransportFlag> for Transport {
    fn from(flag: TransportFlag) -> Self {
        match flag {
            TransportFlag::Auto => Self::Auto,
            TransportFlag::Rdma => Self::Rdma,
            TransportFlag::Tcp => Self::Tcp,
        }
    }
}
