//! Keeps one queue connected to one donor.
//!
//! Every connection starts with a ticket, and the donor fences the queue's old connection before it
//! issues one. So a write that is tried again on the new connection cannot be overtaken by itself.

use std::rc::Rc;
use std::time::Duration;

use swapmeet_protocol::{Identity, Request, Session};
use swapmeet_transport::{DialError, Dialed, Fault, Hangup, Remains};
use tokio::sync::{oneshot, watch};

use super::shared::Shared;
use crate::map::DonorIndex;
use crate::queue::{Mailbox, Notice};

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LAST_BACKOFF: Duration = Duration::from_secs(1);

pub(super) struct Keeper<S> {
    pub(super) shared: Rc<Shared<S>>,
    pub(super) donor: DonorIndex,
    pub(super) identity: Identity,
    pub(super) queue: u16,
}

/// A connection that is out with its queue.
pub(crate) struct Installed {
    hangup: Hangup,
    halted: oneshot::Receiver<(Fault, Remains)>,
}

impl<S> Keeper<S> {
    /// Makes a connection and gives it to the queue.
    pub(super) async fn connect(&self, session: &mut Session) -> Result<Installed, DialError> {
        let (shared, queue, route) = (&self.shared, self.queue, session.route);
        let (volume, generation) = shared.writer;
        let ticket = async || session.ask(Request::Connect { volume, generation, queue }).await;
        let dialed = shared.ports[usize::from(queue)].dialer.dial(route, ticket).await?;
        let (Dialed { connection, hangup, why_not_rdma }, (keeper, halted)) =
            (dialed, oneshot::channel());
        self.mailbox().send(Notice::Connected(self.donor, connection, keeper));
        shared.why_not_rdma.borrow_mut().insert((self.donor, queue), why_not_rdma);
        Ok(Installed { hangup, halted })
    }

    /// Replaces each connection that breaks, until the queue ends or `stop` loses its sender.
    pub(super) async fn run(self, mut installed: Option<Installed>, mut stop: watch::Receiver<()>) {
        let (name, queue, mut is_new) = (&self.identity.name, self.queue, installed.is_none());
        loop {
            if let Some(installed) = installed {
                let Some(fault) = self.take_back(installed, &mut stop).await else { break };
                log::warn!("queue {queue} lost its connection to donor {name}: {fault}");
            }
            installed = tokio::select! {
                installed = self.reconnect() => Some(installed),
                _ = stop.changed() => break,
            };
            if !std::mem::take(&mut is_new) {
                log::info!("queue {queue} is connected to donor {name} again");
            }
        }
        self.shared.why_not_rdma.borrow_mut().remove(&(self.donor, queue));
    }

    async fn take_back(
        &self,
        Installed { hangup, mut halted }: Installed,
        stop: &mut watch::Receiver<()>,
    ) -> Option<Fault> {
        let ended = tokio::select! {
            halted = &mut halted => Some(halted),
            () = hangup.wait() => None,
            _ = stop.changed() => None,
        };
        let (fault, _remains) = match ended {
            Some(halted) => halted.ok()?,
            None => {
                self.mailbox().send(Notice::HungUp(self.donor));
                halted.await.ok()?
            }
        };
        stop.has_changed().is_ok().then_some(fault)
    }

    async fn reconnect(&self) -> Installed {
        let (mut backoff, mut last_complaint) = (FIRST_BACKOFF, String::new());
        loop {
            tokio::time::sleep(backoff).await;
            backoff = LAST_BACKOFF.min(backoff * 2);
            let attempt =
                async { self.connect(&mut self.shared.access.reopen(&self.identity).await?).await };
            match attempt.await {
                Ok(installed) => return installed,
                Err(error) if self.queue == 0 && error.to_string() != last_complaint => {
                    last_complaint = error.to_string();
                    log::warn!("still trying donor {}: {error}", self.identity.name);
                }
                Err(_) => {}
            }
        }
    }

    fn mailbox(&self) -> &Mailbox {
        &self.shared.ports[usize::from(self.queue)].mailbox
    }
}
