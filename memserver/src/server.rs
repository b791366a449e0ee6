//! Accepts connections and serves their requests.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use memserver::{Peer, SessionId};
use socket2::{SockRef, TcpKeepalive};
use swapmeet_host::PendingHandshakes;
use swapmeet_protocol::limits::DEAD_HOST_SILENCE;
use swapmeet_protocol::{Caller, Channel, ChannelError, Greeting, Name, Reply};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::spawn_local;
use tokio::time::sleep;

use crate::donor::Donor;

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
/// Keepalive for TCP data connections, so that one whose borrower has vanished is closed.
const DATA_KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(10))
    .with_interval(Duration::from_secs(5))
    .with_retries(6);
/// Keepalive for control channels. A dead host's channel closes, while a frozen process's kernel
/// keeps answering. `attach` waits for the close to tell the two apart, so the timing is short.
const CONTROL_KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(4)).with_interval(Duration::from_secs(1));

pub(crate) async fn accept(listener: TcpListener, donor: Rc<Donor>) {
    let mut pending_handshakes = PendingHandshakes::default();
    for session in (0..).map(SessionId) {
        match listener.accept().await {
            Ok((stream, peer)) => {
                pending_handshakes.hear(admit(stream, peer, donor.clone(), session)).await;
            }
            // The process is most likely out of descriptors or memory, so wait before retrying.
            Err(_) => sleep(PAUSE_AFTER_ERROR).await,
        }
    }
}

/// Runs an incoming connection's handshake, and starts serving it as a control channel or as a data
/// connection.
async fn admit(stream: TcpStream, peer: SocketAddr, donor: Rc<Donor>, id: SessionId) {
    let _ = stream.set_nodelay(true);
    let _ = SockRef::from(&stream).set_tcp_keepalive(&CONTROL_KEEPALIVE);
    let _ = SockRef::from(&stream).set_tcp_user_timeout(Some(DEAD_HOST_SILENCE));
    match Caller::accept(stream, &donor.keys.now()).await {
        Ok(Caller::Control(channel)) => {
            spawn_local(async move {
                tokio::select! {
                    biased;
                    () = donor.keys.until_cut_off(channel.key()) => {}
                    _ = serve(*channel, peer, &donor, id) => {}
                }
                donor.end_session(id).await;
            });
        }
        Ok(Caller::Data(stream, pass)) => {
            let _ = SockRef::from(&stream).set_tcp_keepalive(&DATA_KEEPALIVE);
            let _ = SockRef::from(&stream).set_tcp_user_timeout(None);
            stream.into_std().into_iter().for_each(|stream| donor.enter(pass, stream));
        }
        Err(error @ (ChannelError::WrongKey | ChannelError::Version(_))) => {
            log::warn!("refused {peer}: {error}");
        }
        Err(_) => {}
    }
}

async fn serve(
    mut channel: Channel<TcpStream>,
    address: SocketAddr,
    donor: &Donor,
    session: SessionId,
) -> Result<(), ChannelError> {
    let own = Greeting::new(donor.gossip.identity().name, &donor.keys.now());
    channel.greeting = Some(Greeting { per_host_bytes: donor.ledger().per_host_bytes, ..own });
    // The peer's version and greeting come with its first request.
    let mut request = channel.receive().await?;
    let (greeting, ip) = (channel.peer_greeting().cloned(), address.ip());
    let asker = greeting.as_ref().map_or(ip.to_string(), |it| format!("{} at {ip}", it.host));
    let host = greeting.as_ref().map_or(Name::lossy(&asker), |it| it.host.clone());
    let (version, key) = (channel.version(), channel.key());
    donor.ledger().note_peer(session, Peer { host, version, key, greeting });
    loop {
        let event = donor.ledger().audit(&request, || donor.gossip.members());
        let reply = donor.answer(session, key, request).await;
        if let Some(event) = event.filter(|_| reply.is_ok()) {
            log::info!("audit: {event}, by {asker}");
        }
        channel.send(&reply.unwrap_or_else(Reply::Refused).for_version(version)).await?;
        request = channel.receive().await?;
    }
}
