//! Accepts connections and serves their requests.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use memserver::SessionId;
use socket2::{SockRef, TcpKeepalive};
use swapmeet_host::PendingHandshakes;
use swapmeet_protocol::limits::DEAD_HOST_SILENCE;
use swapmeet_protocol::{Caller, Channel, ChannelError, Key, Reply};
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

pub(crate) async fn accept(listener: TcpListener, key: Key, donor: Rc<Donor>) {
    let mut pending_handshakes = PendingHandshakes::default();
    for session in (0..).map(SessionId) {
        match listener.accept().await {
            Ok((stream, peer)) => {
                pending_handshakes
                    .hear(admit(stream, peer, key.clone(), donor.clone(), session))
                    .await;
            }
            // The process is most likely out of descriptors or memory, so wait before retrying.
            Err(_) => sleep(PAUSE_AFTER_ERROR).await,
        }
    }
}

/// Runs an incoming connection's handshake, and starts serving it as a control channel or as a data
/// connection.
async fn admit(stream: TcpStream, peer: SocketAddr, key: Key, donor: Rc<Donor>, id: SessionId) {
    let _ = stream.set_nodelay(true);
    let _ = SockRef::from(&stream).set_tcp_keepalive(&CONTROL_KEEPALIVE);
    let _ = SockRef::from(&stream).set_tcp_user_timeout(Some(DEAD_HOST_SILENCE));
    match Caller::accept(stream, &key).await {
        Ok(Caller::Control(channel)) => {
            spawn_local(async move {
                let _ = serve(channel, &donor, id).await;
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
    donor: &Donor,
    session: SessionId,
) -> Result<(), ChannelError> {
    loop {
        let request = channel.receive().await?;
        // The version is known once the first request has come.
        donor.ledger().note_version(session, channel.version());
        let reply = donor.answer(session, request).await.unwrap_or_else(Reply::Refused);
        channel.send(&reply.for_version(channel.version())).await?;
    }
}
