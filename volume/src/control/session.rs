//! A conversation with one donor, over a control channel.

use std::net::SocketAddr;
use std::time::Duration;

use swapmeet_protocol::{
    Channel, ChannelError, DonorInfo, Key, Refusal, Region, Reply, Request, Ticket, VolumeId,
};
use swapmeet_transport::rdma::RdmaError;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// For a donor to show that it is there.
const GREETING_DEADLINE: Duration = Duration::from_secs(4);
/// For it to carry out a request, which may mean zeroing or freeing gigabytes.
const REPLY_DEADLINE: Duration = Duration::from_secs(60);

pub(super) struct Session {
    channel: Channel<TcpStream>,
    pub(super) local: SocketAddr,
    pub(super) address: SocketAddr,
    pub(super) donor: DonorInfo,
}

/// Why a donor did not do as asked.
#[derive(Debug, thiserror::Error)]
pub enum DonorError {
    #[error("it did not answer in time")]
    Silent,
    #[error(transparent)]
    Channel(#[from] ChannelError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Rdma(#[from] RdmaError),
    #[error("another donor has taken its address")]
    Replaced,
}

impl Session {
    pub(super) async fn open(address: SocketAddr, key: &Key) -> Result<Self, DonorError> {
        let greet = async {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let local = stream.local_addr()?;
            let mut channel = Channel::connect(stream, key).await?;
            channel.send(&Request::Describe).await?;
            match channel.receive().await? {
                Reply::Donor(donor) => Ok(Self { channel, local, address, donor }),
                _ => Err(ChannelError::Malformed),
            }
        };
        Ok(timeout(GREETING_DEADLINE, greet).await.map_err(|_| DonorError::Silent)??)
    }

    /// Makes a request whose only answer is that it is done.
    pub(super) async fn tell(&mut self, request: Request) -> Result<(), DonorError> {
        match self.ask(request, REPLY_DEADLINE).await? {
            Reply::Done => Ok(()),
            _ => Err(ChannelError::Malformed.into()),
        }
    }

    pub(super) async fn grant(
        &mut self,
        volume: VolumeId,
        slab: u32,
        bytes: u64,
    ) -> Result<Region, DonorError> {
        match self.ask(Request::Grant { volume, slab, bytes }, REPLY_DEADLINE).await? {
            Reply::Granted(region) => Ok(region),
            _ => Err(ChannelError::Malformed.into()),
        }
    }

    pub(super) async fn ticket(
        &mut self,
        volume: VolumeId,
        queue: u16,
    ) -> Result<Ticket, DonorError> {
        match self.ask(Request::Connect { volume, queue }, GREETING_DEADLINE).await? {
            Reply::Ticket(ticket) => Ok(ticket),
            _ => Err(ChannelError::Malformed.into()),
        }
    }

    async fn ask(&mut self, request: Request, deadline: Duration) -> Result<Reply, DonorError> {
        let exchange = async {
            self.channel.send(&request).await?;
            self.channel.receive().await
        };
        match timeout(deadline, exchange).await.map_err(|_| DonorError::Silent)?? {
            Reply::Refused(refusal) => Err(refusal.into()),
            reply => Ok(reply),
        }
    }
}
