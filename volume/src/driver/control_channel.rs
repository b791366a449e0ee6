//! A volume's lasting control session with one donor. It carries the controller's requests, keeps
//! the donor's accounts of the volume up to date, and is replaced when this host's keys change.

use std::rc::Rc;
use std::time::{Duration, Instant};

use swapmeet_protocol::{DonorError, Identity, Keyring, Request, Session, Usage};

use super::controller::RpcResult;
use super::shared::Network;
use crate::clock::now;

/// How often a connection is made again while its donor accepts only a key that is not in use here.
pub(super) const REKEY_INTERVAL: Duration = Duration::from_secs(3);

pub(super) struct ControlChannel {
    session: Session,
    opened_at: Instant,
    /// The stored bytes that the donor was last told on this session.
    reported_bytes: Option<u64>,
}

/// Sends `request`, on a new session if there is none. Returns the session too, unless the session
/// has broken. `stored_bytes` says how much data the volume has.
pub(super) async fn ask(
    network: Rc<Network>,
    old: Option<Box<ControlChannel>>,
    donor: Identity,
    request: Request,
    stored_bytes: impl FnOnce() -> u64,
) -> (Option<Box<ControlChannel>>, RpcResult) {
    let refusal =
        |error| if let DonorError::Refused(refusal) = error { Some(refusal) } else { None };
    // Only a heartbeat moves to a new session, and the old one stays open until it is answered. The
    // donor takes the end of the last heartbeat's session for the end of the writer.
    let is_heartbeat = matches!(request, Request::Renew { .. } | Request::Trade { .. });
    let is_outdated = |it: &ControlChannel| it.is_outdated(&network.access.keys.borrow());
    let (mut channel, _replaced) = match old {
        Some(old) if !(is_heartbeat && is_outdated(&old)) => (old, None),
        old => match (network.access.reopen(&donor).await, old) {
            (Ok(session), old) => {
                (Box::new(ControlChannel { session, opened_at: now(), reported_bytes: None }), old)
            }
            (Err(_), Some(old)) => (old, None),
            (Err(error), None) => return (None, Err(refusal(error))),
        },
    };
    let is_detach = matches!(&request, Request::Store(record) if record.host.is_none());
    let is_due = is_heartbeat || is_detach || channel.reported_bytes.is_none();
    if is_due && channel.session.greeting.is_some() {
        channel.report(&network, stored_bytes()).await;
    }
    let answer = channel.session.ask(request).await.map_err(refusal);
    ((answer != Err(None)).then_some(channel), answer)
}

impl ControlChannel {
    pub(super) fn is_with(&self, donor: &Identity) -> bool {
        self.session.donor.identity == *donor
    }

    /// True if a new session would be made with another key, or tell the donor of other `keys`.
    fn is_outdated(&self, keys: &Keyring) -> bool {
        self.session.credentials.as_ref().is_some_and(|it| {
            it.offered != keys.fingerprints()
                || it.used != keys.in_use().fingerprint()
                    && now() >= self.opened_at + REKEY_INTERVAL
        })
    }

    /// Tells the donor of `stored_bytes`, if that is news. If this breaks the session, the request
    /// after it fails at once.
    async fn report(&mut self, network: &Network, stored_bytes: u64) {
        let ((volume, generation), stored_bytes) = (network.writer.get(), Some(stored_bytes));
        if self.reported_bytes == stored_bytes {
            return;
        }
        let usage = Usage { owner: network.access.owner(), stored_bytes };
        if self.session.tell(Request::Report { volume, generation, usage }).await.is_ok() {
            self.reported_bytes = stored_bytes;
        }
    }
}
