//! The client's side of a control channel: sends requests to one donor, one at a time and each with
//! a deadline.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::time::Duration;

use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Accounts, Channel, ChannelError, DonorInfo, Fingerprint, Greeting, Inspection, Key, Keyring,
    Listing, Member, Name, Record, Refusal, RemoteAddr, Reply, Request, Serial, Ticket, Version,
    VolumeId, VolumeState,
};

/// How long a donor has to finish the handshake, or to answer a request that takes little work.
const SHORT_DEADLINE: Duration = Duration::from_secs(4);
/// How long a donor has for a request that may mean zeroing or freeing gigabytes.
const LONG_DEADLINE: Duration = Duration::from_secs(60);
/// How long to retry a request that is refused as busy: long enough for another command to release
/// a name or a volume, or for a dead writer to be presumed dead.
const BUSY_RETRY_DEADLINE: Duration = Duration::from_secs(7);
const BUSY_RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// A control channel to a donor. After [`DonorError::Silent`] or [`DonorError::Channel`], the
/// session is unusable and the caller must open another.
pub struct Session {
    /// `None` while a request is in flight, and for good once one has failed or been cancelled.
    line: Option<Box<dyn RpcChannel>>,
    /// The addresses and the protocol version of the channel.
    pub route: Route,
    /// The donor's report of itself when the session was opened.
    pub donor: DonorInfo,
    /// What the donor said about itself then. `None` if it is too old, or simulated.
    pub greeting: Option<Greeting>,
    /// The keys with which the session was opened. `None` if it is simulated.
    pub credentials: Option<Credentials>,
}

/// The keys with which a [`Session`] was opened. The data connections that it has asked for last
/// only as long as the donor accepts the same key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// The key that the donor has accepted.
    pub used: Fingerprint,
    /// All the keys that this host had, as its greeting has named them.
    pub offered: Vec<Fingerprint>,
}

/// Carries a session's requests: a [`Channel`], or a simulated network.
pub trait RpcChannel: Send + Sync {
    /// Sends `request`, and waits for its reply.
    fn exchange(&mut self, request: Request) -> Exchange<'_>;

    /// The newest version that both ends speak, once a reply has come.
    fn version(&self) -> Version {
        Version::NEWEST
    }

    /// What the donor has said about itself, once a reply has come.
    fn greeting(&self) -> Option<Greeting> {
        None
    }
}

/// The future that [`RpcChannel::exchange`] returns, which resolves to the donor's reply.
pub type Exchange<'a> = Pin<Box<dyn Future<Output = Result<Reply, ChannelError>> + Send + 'a>>;

/// The addresses and protocol version of a control channel. Data connections to the same donor use
/// the same IP addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// This host's address.
    pub local: SocketAddr,
    /// The donor's address.
    pub remote: SocketAddr,
    /// The newest protocol version that both ends speak.
    pub version: Version,
}

/// Why a request to a donor failed.
#[derive(Debug, thiserror::Error)]
pub enum DonorError {
    /// The donor did not answer in time. It may be frozen, cut off or dead.
    #[error("it did not answer in time")]
    Silent,
    /// The channel could not be made, or broke.
    #[error(transparent)]
    Channel(#[from] ChannelError),
    /// The donor refused the request.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The request was not sent, because the donor could not have understood it.
    #[error(
        "this needs protocol version {needed}, and the memserver of {donor} is older. Upgrade it"
    )]
    TooOld {
        /// The name of the donor that is too old.
        donor: Name,
        /// The oldest protocol version that supports the request.
        needed: Version,
    },
}

/// The payload of one variant of [`Reply`], so that [`Session::ask`] can return a typed answer.
pub trait Answer: Sized {
    /// Extracts the payload. `None` if `reply` is another variant, or fails validation.
    fn from_reply(reply: Reply) -> Option<Self>;
}

impl Session {
    /// Connects `host` to the donor at `remote`, with the first of `keys` that the donor accepts,
    /// and asks the donor to describe itself. The connection is made from `local`, or from an
    /// address that the kernel chooses.
    pub async fn open(
        local: Option<IpAddr>,
        remote: SocketAddr,
        host: &Name,
        keys: &Keyring,
    ) -> Result<Self, DonorError> {
        let handshake = async |key: &Key| {
            let stream = dial(local.map(|ip| (ip, 0).into()), remote).await;
            let stream = stream.map_err(ChannelError::from)?;
            let local = stream.local_addr().map_err(ChannelError::from)?;
            let mut channel = Channel::connect(stream, key).await?;
            channel.greeting = Some(Greeting::new(host.clone(), keys));
            let credentials =
                Some(Credentials { used: channel.key(), offered: keys.fingerprints() });
            Ok(Self { credentials, ..Self::over(Box::new(channel), local, remote).await? })
        };
        for key in Vec::from_iter(keys.iter()) {
            match timeout(SHORT_DEADLINE, handshake(key)).await.map_err(|_| DonorError::Silent)? {
                Err(DonorError::Channel(ChannelError::WrongKey)) => {}
                outcome => return outcome,
            }
        }
        Err(ChannelError::WrongKey.into())
    }

    /// Starts a session on a `line` that is already connected, by asking the donor to describe
    /// itself.
    pub async fn over(
        mut line: Box<dyn RpcChannel>,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<Self, DonorError> {
        let reply = timeout(SHORT_DEADLINE, line.exchange(Request::Describe)).await;
        let donor = DonorInfo::from_reply(reply.map_err(|_| DonorError::Silent)??);
        let route = Route { local, remote, version: line.version() };
        let (donor, greeting) = (donor.ok_or(ChannelError::Malformed)?, line.greeting());
        Ok(Self { line: Some(line), route, donor, greeting, credentials: None })
    }

    /// Sends a request whose reply is [`Reply::Done`], and waits for that reply.
    pub async fn tell(&mut self, request: Request) -> Result<(), DonorError> {
        self.ask(request).await
    }

    /// Sends a request and returns the answer, retrying for a few seconds while the donor refuses
    /// with [`Refusal::Busy`].
    pub async fn ask_retrying_busy<T: Answer>(
        &mut self,
        request: Request,
    ) -> Result<T, DonorError> {
        let deadline = Instant::now() + BUSY_RETRY_DEADLINE;
        loop {
            match self.ask(request.clone()).await {
                Err(DonorError::Refused(Refusal::Busy)) if Instant::now() < deadline => {
                    sleep(BUSY_RETRY_INTERVAL).await;
                }
                answer => return answer,
            }
        }
    }

    /// Sends a request and returns the answer. The deadline depends on how much work the request
    /// can cause the donor.
    pub async fn ask<T: Answer>(&mut self, request: Request) -> Result<T, DonorError> {
        if request.version() > self.route.version {
            let donor = self.donor.identity.name.clone();
            return Err(DonorError::TooOld { donor, needed: request.version() });
        }
        let deadline = match request {
            Request::Grant { .. }
            | Request::Store(_)
            | Request::Release(_)
            | Request::Delete(_)
            | Request::Reclaim(_) => LONG_DEADLINE,
            Request::Deleted(ref volumes) if !volumes.is_empty() => LONG_DEADLINE,
            Request::Meet(_)
            | Request::Deleted(_)
            | Request::List
            | Request::Inspect
            | Request::Accounts
            | Request::Report { .. }
            | Request::WriterVersion(_)
            | Request::Connect { .. }
            | Request::Trade { .. }
            | Request::Renew { .. } => SHORT_DEADLINE,
            _ => 3 * SHORT_DEADLINE,
        };
        // Take the line out until the reply has come. If this call times out or is cancelled, the
        // line is dropped, so the late reply cannot be mistaken for that of a later request.
        let mut line = self.line.take().ok_or(ChannelError::Closed)?;
        let reply = timeout(deadline, line.exchange(request)).await;
        let reply = reply.map_err(|_| DonorError::Silent)??;
        self.line = Some(line);
        match reply {
            Reply::Refused(refusal) => Err(refusal.into()),
            reply => Ok(T::from_reply(reply).ok_or(ChannelError::Malformed)?),
        }
    }
}

impl RpcChannel for Channel<TcpStream> {
    fn exchange(&mut self, request: Request) -> Exchange<'_> {
        Box::pin(async move {
            self.send(&request).await?;
            self.receive().await
        })
    }

    fn version(&self) -> Version {
        Channel::version(self)
    }

    fn greeting(&self) -> Option<Greeting> {
        self.peer_greeting().cloned()
    }
}

impl Route {
    /// Makes another TCP connection between the same two addresses.
    pub async fn connect(mut self) -> io::Result<TcpStream> {
        self.local.set_port(0);
        dial(Some(self.local), self.remote).await
    }
}

async fn dial(local: Option<SocketAddr>, remote: SocketAddr) -> io::Result<TcpStream> {
    let socket = if remote.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_nodelay(true)?;
    if let Some(local) = local {
        socket.bind(local)?;
    }
    socket.connect(remote).await
}

impl Answer for Reply {
    fn from_reply(reply: Reply) -> Option<Self> {
        Some(reply)
    }
}

macro_rules! answers {
    ($($answer:ty: $reply:pat $(if $is_valid:expr)? => $value:expr,)+) => {$(
        impl Answer for $answer {
            fn from_reply(reply: Reply) -> Option<Self> {
                match reply {
                    $reply $(if $is_valid)? => Some($value),
                    _ => None,
                }
            }
        }
    )+};
}

answers! {
    (): Reply::Done => (),
    DonorInfo: Reply::Donor(donor) => donor,
    Vec<Member>: Reply::Members(members) => members,
    Vec<Listing>: Reply::Volumes(volumes) => volumes,
    Vec<Inspection>: Reply::Inspections(inspections) => inspections,
    Record: Reply::Record(record) if record.is_valid() => record,
    VolumeState: Reply::VolumeState(it) if it.record.is_valid() && Serial::first(it.claim).is_valid() => it,
    Vec<VolumeId>: Reply::Deleted(volumes) => volumes,
    RemoteAddr: Reply::Granted(region) => region,
    Ticket: Reply::Ticket(ticket) => ticket,
    Vec<u8>: Reply::Checksums(table) => table,
    Accounts: Reply::Accounts(accounts) => accounts,
    Version: Reply::WriterVersion(version) => version,
}
