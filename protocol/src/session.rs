//! A conversation with one donor, over a control channel.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::time::Duration;

use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Account, Channel, ChannelError, DonorInfo, Inspection, Key, Listing, Member, Name, Record,
    Refusal, RemoteAddr, Reply, Request, Serial, Ticket, Version, VolumeId,
};

/// For a donor to show that it is there.
const PROMPT_DEADLINE: Duration = Duration::from_secs(4);
/// For it to carry out a request that may mean zeroing or freeing gigabytes.
const SLOW_DEADLINE: Duration = Duration::from_secs(60);
/// For another command to let go of a name or a volume, or for a dead writer to seem so.
const RIVAL_PATIENCE: Duration = Duration::from_secs(7);
const RIVAL_POLL: Duration = Duration::from_millis(20);

/// A control channel to a donor. After [`DonorError::Silent`] or [`DonorError::Channel`], it is
/// of no further use.
pub struct Session {
    line: Option<Box<dyn Line>>,
    /// The way that it took.
    pub route: Route,
    /// What the donor said of itself when it began.
    pub donor: DonorInfo,
}

/// Carries a session's requests: a [`Channel`], or a simulated network.
pub trait Line: Send + Sync {
    /// Sends `request`, and waits for its reply.
    fn exchange(&mut self, request: Request) -> Exchange<'_>;

    /// The newest version that both ends speak, once a reply has come.
    fn version(&self) -> Version {
        Version::NEWEST
    }
}

/// A reply that is on its way.
pub type Exchange<'a> = Pin<Box<dyn Future<Output = Result<Reply, ChannelError>> + Send + 'a>>;

/// The two ends of a control channel, which its data connections share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// This host's address.
    pub local: SocketAddr,
    /// The donor's.
    pub remote: SocketAddr,
    /// The newest version that both speak.
    pub version: Version,
}

/// Why a donor did not do as asked.
#[derive(Debug, thiserror::Error)]
pub enum DonorError {
    /// It is frozen, cut off or gone.
    #[error("it did not answer in time")]
    Silent,
    /// The channel could not be made, or broke.
    #[error(transparent)]
    Channel(#[from] ChannelError),
    /// It said no.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The request was not sent, because the donor could not have understood it.
    #[error(
        "this needs protocol version {needed}, and the memserver of {donor} is older. Upgrade it"
    )]
    TooOld {
        /// Which donor.
        donor: Name,
        /// The oldest version that would do.
        needed: Version,
    },
}

/// What a kind of [`Reply`] carries.
pub trait Answer: Sized {
    /// `None` for a reply of another kind.
    fn from_reply(reply: Reply) -> Option<Self>;
}

impl Session {
    /// Greets the donor at `remote`, from `local` or else from wherever the route to it starts.
    pub async fn open(
        local: Option<IpAddr>,
        remote: SocketAddr,
        key: &Key,
    ) -> Result<Self, DonorError> {
        let greet = async {
            let stream = dial(local.map(|ip| (ip, 0).into()), remote).await;
            let stream = stream.map_err(ChannelError::from)?;
            let local = stream.local_addr().map_err(ChannelError::from)?;
            Self::over(Box::new(Channel::connect(stream, key).await?), local, remote).await
        };
        timeout(PROMPT_DEADLINE, greet).await.map_err(|_| DonorError::Silent)?
    }

    /// Greets the donor at the other end of `line`.
    pub async fn over(
        mut line: Box<dyn Line>,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<Self, DonorError> {
        let reply = timeout(PROMPT_DEADLINE, line.exchange(Request::Describe)).await;
        let donor = DonorInfo::from_reply(reply.map_err(|_| DonorError::Silent)??);
        let route = Route { local, remote, version: line.version() };
        Ok(Self { line: Some(line), route, donor: donor.ok_or(ChannelError::Malformed)? })
    }

    /// Makes a request whose only answer is that it is done.
    pub async fn tell(&mut self, request: Request) -> Result<(), DonorError> {
        self.ask(request).await
    }

    /// Makes a request, and asks again for a while if another command is in the way.
    pub async fn ask_in_turn<T: Answer>(&mut self, request: Request) -> Result<T, DonorError> {
        let deadline = Instant::now() + RIVAL_PATIENCE;
        loop {
            match self.ask(request.clone()).await {
                Err(DonorError::Refused(Refusal::Busy)) if Instant::now() < deadline => {
                    sleep(RIVAL_POLL).await;
                }
                answer => return answer,
            }
        }
    }

    /// Makes a request.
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
            | Request::Reclaim(_) => SLOW_DEADLINE,
            Request::Deleted(ref news) if !news.is_empty() => SLOW_DEADLINE,
            Request::Meet(_)
            | Request::Deleted(_)
            | Request::List
            | Request::Inspect
            | Request::Connect { .. }
            | Request::Trade { .. }
            | Request::Renew { .. } => PROMPT_DEADLINE,
            _ => 3 * PROMPT_DEADLINE,
        };
        // If this ends early, the reply must not be taken for that of a later request.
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

impl Line for Channel<TcpStream> {
    fn exchange(&mut self, request: Request) -> Exchange<'_> {
        Box::pin(async move {
            self.send(&request).await?;
            self.receive().await
        })
    }

    fn version(&self) -> Version {
        Channel::version(self)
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
    ($($answer:ty: $reply:pat $(if $is_sound:expr)? => $value:expr,)+) => {$(
        impl Answer for $answer {
            fn from_reply(reply: Reply) -> Option<Self> {
                match reply {
                    $reply $(if $is_sound)? => Some($value),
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
    Record: Reply::Record(record) if record.is_sound() => record,
    Account: Reply::Account(it) if it.record.is_sound() && Serial::first(it.claim).is_sound() => it,
    Vec<VolumeId>: Reply::Deleted(volumes) => volumes,
    RemoteAddr: Reply::Granted(region) => region,
    Ticket: Reply::Ticket(ticket) => ticket,
    Vec<u8>: Reply::Checksums(table) => table,
}
