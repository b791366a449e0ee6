//! Opens sessions with donors.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use swapmeet_host::Resolver;
use swapmeet_protocol::{
    ChannelError, DonorError, Host, Identity, Key, Refusal, RpcChannel, Session,
};

/// The way to a pool.
#[derive(Clone)]
pub struct Access {
    /// Some of its members.
    pub join: Vec<Seed>,
    /// Its key.
    pub key: Key,
    /// This host's address, if the route is not to choose it.
    pub local: Option<IpAddr>,
    simulated: Option<(Host, Arc<Network>)>,
    resolver: Option<Resolver>,
}

/// A member as the user has named it. It listens on only one of its addresses.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seed {
    /// What was typed.
    pub name: String,
    /// It has none if it could not be looked up.
    pub addresses: Vec<SocketAddr>,
}

type Network = dyn Fn(SocketAddr) -> Box<dyn RpcChannel> + Send + Sync;

impl Access {
    /// By TCP.
    pub fn new(join: Vec<Seed>, key: Key, local: Option<IpAddr>) -> Self {
        Self { join, key, local, simulated: None, resolver: None }
    }

    /// Access for a simulated `host`, which opens its sessions through `network`.
    pub fn simulated(join: Vec<Seed>, host: Host, network: Arc<Network>) -> Self {
        Self { join, key: Key::NONE, local: None, simulated: Some((host, network)), resolver: None }
    }

    /// This boot of this host, as records name it.
    pub fn host(&self) -> Host {
        self.simulated.as_ref().map_or_else(swapmeet_host::identity, |(host, _)| host.clone())
    }

    /// Goes on looking up the seeds that have no address yet. A worker on the path to swap must not,
    /// since a lookup may wait for pages. It needs none, because it starts with donors to ask.
    pub fn keep_looking_up(&mut self) -> io::Result<()> {
        let unknown = self.join.iter().filter(|seed| seed.addresses.is_empty());
        let names = unknown.filter_map(|seed| seed.name.parse().ok()).collect();
        self.resolver = Some(Resolver::start(names, Vec::new())?);
        Ok(())
    }

    /// Those of all its seeds.
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let found_later = self.resolver.iter().flat_map(Resolver::addresses);
        self.join.iter().flat_map(|seed| &seed.addresses).copied().chain(found_later)
    }

    /// Greets one donor.
    pub async fn open(&self, donor: SocketAddr) -> Result<Session, DonorError> {
        if !self.allows(donor) {
            return Err(ChannelError::WrongKey.into());
        }
        let local = self.local.filter(|local| local.is_ipv4() == donor.is_ipv4());
        match &self.simulated {
            None => Session::open(local, donor, &self.key).await,
            Some((_, dial)) => Session::over(dial(donor), donor, donor).await,
        }
    }

    /// A new session with a known donor. If that has restarted, it no longer holds the volume.
    pub(crate) async fn reopen(&self, donor: &Identity) -> Result<Session, DonorError> {
        let session = self.open(donor.address).await?;
        if session.donor.identity.succeeds(donor) {
            Err(Refusal::NoSuchVolume.into())
        } else if session.donor.identity != *donor {
            Err(ChannelError::Io(io::Error::other("another donor has taken its address")).into())
        } else {
            Ok(session)
        }
    }

    pub(super) fn allows(&self, donor: SocketAddr) -> bool {
        donor.ip().is_loopback() || self.key != Key::NONE
    }
}

impl From<SocketAddr> for Seed {
    fn from(address: SocketAddr) -> Self {
        Self { name: address.to_string(), addresses: vec![address] }
    }
}
