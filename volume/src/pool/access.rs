//! Opens sessions with donors.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use swapmeet_protocol::{ChannelError, DonorError, Identity, Key, Line, Refusal, Route, Session};

/// The way to a pool.
#[derive(Clone)]
pub struct Access {
    /// Some of its members.
    pub join: Vec<SocketAddr>,
    /// Its key.
    pub key: Key,
    /// This host's address, if the route is not to choose it.
    pub local: Option<IpAddr>,
    simulated: Option<Arc<Network>>,
}

type Network = dyn Fn(SocketAddr) -> Box<dyn Line> + Send + Sync;

impl Access {
    /// By TCP.
    pub fn new(join: Vec<SocketAddr>, key: Key, local: Option<IpAddr>) -> Self {
        Self { join, key, local, simulated: None }
    }

    /// By the lines of a simulator. Not stable.
    pub fn simulated(join: Vec<SocketAddr>, network: Arc<Network>) -> Self {
        Self { join, key: Key::NONE, local: None, simulated: Some(network) }
    }

    /// Greets one donor.
    pub async fn open(&self, donor: SocketAddr) -> Result<Session, DonorError> {
        if !self.allows(donor) {
            return Err(ChannelError::WrongKey.into());
        }
        let local = self.local.filter(|local| local.is_ipv4() == donor.is_ipv4());
        match &self.simulated {
            None => Session::open(local, donor, &self.key).await,
            Some(dial) => Session::over(dial(donor), Route { local: donor, remote: donor }).await,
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
