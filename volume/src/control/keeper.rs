//! Keeps one queue connected to one donor.
//!
//! Every connection starts with a ticket, and the donor fences the queue's old connection before it
//! issues one. So a write that is tried again on the new connection cannot be overtaken by itself.

use std::rc::Rc;
use std::time::Duration;

use crossbeam_channel::Receiver;
use swapmeet_protocol::{Request, Session};
use swapmeet_transport::{DialError, Dialed, Dialer, Fault, Hangup, Remains};
use tokio::sync::oneshot;

use super::shared::{Donor, Link, Shared};
use crate::map::DonorIndex;
use crate::queue::{Broken, Line, Mailbox, Notice};

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LAST_BACKOFF: Duration = Duration::from_secs(1);

pub(super) struct Keeper {
    pub(super) shared: Rc<Shared>,
    pub(super) donor: DonorIndex,
    pub(super) queue: u16,
    pub(super) dialer: Rc<Dialer>,
    pub(super) mailbox: Mailbox,
}

/// A connection that is out with its queue.
pub(super) struct Lent {
    hangup: Hangup,
    halted: oneshot::Receiver<(Fault, Remains)>,
}

impl Keeper {
    /// Makes a connection and gives it to the queue.
    pub(super) async fn connect(&self, session: &mut Session) -> Result<Lent, DialError> {
        let (volume, queue, route) = (self.shared.id, self.queue, session.route);
        let generation = self.shared.record.borrow().generation;
        let ticket = async || session.ask(Request::Connect { volume, generation, queue }).await;
        let Dialed { connection, hangup, why_not_rdma } = self.dialer.dial(route, ticket).await?;
        let (keeper, halted) = oneshot::channel();
        self.mailbox.send(Notice::Connected(self.donor, Line { connection, keeper }));
        self.donor().links.borrow_mut()[usize::from(queue)] = Link { is_up: true, why_not_rdma };
        Ok(Lent { hangup, halted })
    }

    /// Replaces each connection that breaks, until the queue ends or the donor's copies are gone.
    pub(super) async fn run(self, mut lent: Option<Lent>) {
        let (name, queue) = (&self.donor().identity.name, self.queue);
        loop {
            if let Some(lent) = lent {
                let Some(fault) = self.take_back(lent).await else { return };
                log::warn!("queue {queue} lost its connection to donor {name}: {fault}");
            }
            let Some(next) = self.reconnect().await else { return };
            log::info!("queue {queue} is connected to donor {name} again");
            lent = Some(next);
        }
    }

    async fn take_back(&self, Lent { hangup, mut halted }: Lent) -> Option<Fault> {
        let halted = tokio::select! {
            halted = &mut halted => halted,
            () = hangup.wait() => {
                self.mailbox.send(Notice::HungUp(self.donor));
                halted.await
            }
        };
        let (fault, _remains) = halted.ok()?;
        self.donor().links.borrow_mut()[usize::from(self.queue)].is_up = false;
        Some(fault)
    }

    /// Gives up only on the donor's own word that it no longer holds the volume.
    async fn reconnect(&self) -> Option<Lent> {
        let (mut backoff, mut last_complaint) = (FIRST_BACKOFF, String::new());
        while !self.donor().is_gone() {
            tokio::time::sleep(backoff).await;
            backoff = LAST_BACKOFF.min(backoff * 2);
            let attempt = async { self.connect(&mut self.shared.reopen(self.donor).await?).await };
            let error = match attempt.await {
                Ok(lent) => return Some(lent),
                Err(error) => error,
            };
            if let DialError::Ticket(error) = &error {
                self.shared.heed(self.donor, error);
            }
            if self.queue == 0 && !self.donor().is_gone() && error.to_string() != last_complaint {
                last_complaint = error.to_string();
                log::warn!("still trying donor {}: {error}", self.donor().identity.name);
            }
        }
        None
    }

    fn donor(&self) -> &Donor {
        self.shared.donor(self.donor)
    }
}

/// Halts the connections that queues give up, so that their requests can go to other copies.
///
/// It has a thread of its own and needs no new memory. Connecting does, and may have to wait for
/// the very swap-out that a broken connection is holding up.
pub(super) fn halt_all(broken: Receiver<Broken>) {
    for Broken { line, fault, donor, mailbox } in broken {
        let remains = line.connection.halt();
        mailbox.send(Notice::Halted(donor));
        let _ = line.keeper.send((fault, remains));
    }
}
