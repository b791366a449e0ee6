//! The flags that tell a program how to reach its pool.

use std::net::SocketAddr;

use swapmeet_host::{Address, Network};

use crate::key_file::KeyFile;

/// `--join`, `--network` and `--key-file`.
#[derive(Clone, Debug, clap::Args)]
pub struct PoolFlags {
    /// Members of the pool. Any that lives leads to the rest
    #[arg(long, value_name = "ADDR", env = "SWAPMEET_JOIN", value_delimiter = ',')]
    pub join: Vec<Address>,

    /// Use this host's address in a range or on an interface [default: the route to --join]
    #[arg(long, value_name = "CIDR|INTERFACE")]
    pub network: Option<Network>,

    /// `--key-file`.
    #[command(flatten)]
    pub key_file: KeyFile,
}

impl PoolFlags {
    /// Looks up the `--join` names. Returns the addresses found, and a message for each name that
    /// failed. Blocks on DNS.
    pub fn resolve(&self) -> (Vec<SocketAddr>, Vec<String>) {
        let (mut found, mut unknown) = (Vec::new(), Vec::new());
        for address in &self.join {
            match address.resolve() {
                Ok(addresses) => found.extend(addresses),
                Err(error) => unknown.push(format!("{address}: {error}")),
            }
        }
        (found, unknown)
    }
}
