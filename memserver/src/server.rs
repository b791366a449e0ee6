//! Accepts control channels and serves their requests, until the donor may stop.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use swapmeet_host::StopSignals;
use swapmeet_protocol::limits::{MAX_STRANGERS, STRANGER_DEADLINE};
use swapmeet_protocol::{Channel, ChannelError, Key, Reply};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use crate::donor::Donor;
use crate::ledger::SessionId;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A borrower that vanishes before it commits gives no sign but silence.
const KEEPALIVE: Duration = Duration::from_secs(10);

pub(crate) async fn run(listener: TcpListener, key: Key, donor: Donor) -> anyhow::Result<()> {
    let donor = Rc::new(donor);
    let mut signals = StopSignals::catch()?;
    let _ = writeln!(io::stdout(), "{}", listener.local_addr()?);
    spawn_local(accept(listener, key, donor.clone()));

    signals.next().await;
    donor.stop();
    if !donor.volumes().is_empty() {
        log::warn!(
            "stopping now could lose pages of {}. Staying until they are detached; a second signal \
             stops at once",
            donor.volumes().join(", ")
        );
    }
    while !donor.volumes().is_empty() {
        tokio::select! {
            () = signals.next() => break,
            () = sleep(POLL_INTERVAL) => {}
        }
    }
    Ok(())
}

async fn accept(listener: TcpListener, key: Key, donor: Rc<Donor>) {
    let mut strangers = VecDeque::<JoinHandle<()>>::new();
    for session in (0..).map(SessionId) {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors or memory, most likely.
            sleep(POLL_INTERVAL).await;
            continue;
        };
        // The oldest makes way, so that idle connections cannot keep a borrower out.
        strangers.retain(|stranger| !stranger.is_finished());
        if strangers.len() >= MAX_STRANGERS
            && let Some(oldest) = strangers.pop_front()
        {
            oldest.abort();
        }
        strangers.push_back(spawn_local(admit(stream, peer, key.clone(), donor.clone(), session)));
    }
}

async fn admit(stream: TcpStream, peer: SocketAddr, key: Key, donor: Rc<Donor>, id: SessionId) {
    let _ = stream.set_nodelay(true);
    match timeout(STRANGER_DEADLINE, Channel::accept(stream, &key)).await {
        Ok(Ok(channel)) => {
            spawn_local(async move {
                let _ = serve(channel, &donor, id).await;
                donor.end_session(id).await;
            });
        }
        Ok(Err(error @ (ChannelError::WrongKey | ChannelError::Version(_)))) => {
            log::warn!("refused {peer}: {error}");
        }
        Ok(Err(_)) | Err(_) => {}
    }
}

async fn serve(
    mut channel: Channel<TcpStream>,
    donor: &Donor,
    session: SessionId,
) -> Result<(), ChannelError> {
    let keepalive = TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE);
    SockRef::from(channel.stream()).set_tcp_keepalive(&keepalive)?;
    let mut local = channel.stream().local_addr()?;
    local.set_ip(local.ip().to_canonical());
    loop {
        let request = channel.receive().await?;
        let reply = donor.answer(session, local, request).await.unwrap_or_else(Reply::Refused);
        channel.send(&reply).await?;
    }
}
