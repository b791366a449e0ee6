//! Opens control sessions with donors, over TCP or over the simulator's network.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use swapmeet_host::Resolver;
use swapmeet_protocol::{
    ChannelError, DonorError, Host, Identity, Keyring, Name, Refusal, RpcChannel, Session,
};
use tokio::sync::watch;

/// What a host needs in order to reach a pool: some donors' addresses, and the key.
#[derive(Clone)]
pub struct Access {
    /// The donors that `--join` names, through which the rest of the pool is found.
    pub join: Vec<Seed>,
    /// The pool's keys, which change while a daemon runs.
    pub keys: watch::Receiver<Keyring>,
    /// The host whose `--per-host` share new memory counts against, if that is not this host.
    pub(crate) owner: Option<Name>,
    /// The local address to connect from. With `None`, the kernel's routing chooses it.
    pub local: Option<IpAddr>,
    simulated: Option<(Host, Arc<Network>)>,
    resolver: Option<Resolver>,
}

/// One donor that `--join` names. The name may resolve to several addresses, of which the donor
/// listens on only one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seed {
    /// The name or address as the user gave it.
    pub name: String,
    /// The addresses that `name` resolved to. Empty if the lookup failed.
    pub addresses: Vec<SocketAddr>,
}

type Network = dyn Fn(SocketAddr) -> Box<dyn RpcChannel> + Send + Sync;

impl Access {
    /// Access to a real pool, whose sessions go over TCP.
    pub fn new(join: Vec<Seed>, keys: Keyring, local: Option<IpAddr>) -> Self {
        Self {
            join,
            keys: watch::channel(keys).1,
            owner: None,
            local,
            simulated: None,
            resolver: None,
        }
    }

    /// Access for a simulated `host`, which opens its sessions through `network`.
    pub fn simulated(join: Vec<Seed>, host: Host, network: Arc<Network>) -> Self {
        Self { simulated: Some((host, network)), ..Self::new(join, Keyring::none(), None) }
    }

    /// The identity of this host in its current boot, as a record names its writer's host.
    pub fn host(&self) -> Host {
        self.simulated.as_ref().map_or_else(swapmeet_host::identity, |(host, _)| host.clone())
    }

    /// The host whose `--per-host` share the volume at hand counts against.
    pub(crate) fn owner(&self) -> Name {
        self.owner.clone().unwrap_or_else(swapmeet_host::name)
    }

    /// Keeps looking up, in the background, the seeds that have no address yet.
    ///
    /// A worker that may serve swap must not call this, since a lookup can wait for swapped-out
    /// pages. Such a worker needs no lookup, because it starts with donors' addresses.
    pub fn keep_looking_up(&mut self) -> io::Result<()> {
        let unknown = self.join.iter().filter(|seed| seed.addresses.is_empty());
        let names = unknown.filter_map(|seed| seed.name.parse().ok()).collect();
        self.resolver = Some(Resolver::start(names, Vec::new())?);
        Ok(())
    }

    /// The addresses of all seeds, including any that [`Self::keep_looking_up`] has found since.
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let found_later = self.resolver.iter().flat_map(Resolver::addresses);
        self.join.iter().flat_map(|seed| &seed.addresses).copied().chain(found_later)
    }

    /// Opens a control session with the donor at the address `donor`.
    pub async fn open(&self, donor: SocketAddr) -> Result<Session, DonorError> {
        if !self.allows(donor) {
            return Err(ChannelError::WrongKey.into());
        }
        let local = self.local.filter(|local| local.is_ipv4() == donor.is_ipv4());
        match &self.simulated {
            None => {
                let keys = self.keys.borrow().clone();
                Session::open(local, donor, &swapmeet_host::name(), &keys).await
            }
            Some((_, dial)) => Session::over(dial(donor), donor, donor).await,
        }
    }

    /// Opens a new session with a known donor, and checks that the donor has not restarted since. A
    /// donor that has restarted holds nothing, which is reported as [`Refusal::NoSuchVolume`].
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

    /// True if this host may talk to `donor`. Without a key, only loopback addresses are allowed.
    pub(super) fn allows(&self, donor: SocketAddr) -> bool {
        donor.ip().is_loopback() || !self.keys.borrow().is_public()
    }
}

impl From<SocketAddr> for Seed {
    fn from(address: SocketAddr) -> Self {
        Self { name: address.to_string(), addresses: vec![address] }
    }
}
