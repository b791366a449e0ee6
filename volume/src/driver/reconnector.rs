//! Keeps one queue connected to one donor.
//!
//! Every connection starts with a ticket, and the donor fences the queue's old connection before it
//! issues one. So a write that is tried again on the new connection cannot be overtaken by itself.
//!
//! A connection that has fallen back to TCP goes on until an RDMA one has been made and has carried
//! a page. Making a queue pair can wait for swap, so swap must not be waiting for it. Writes then
//! wait for one request to the donor, which fences the TCP connection, and no copy goes stale.

use std::cell::{Cell, RefMut};
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use swapmeet_protocol::{DonorError, Identity, Request, Route, Session, Ticket};
use swapmeet_queue::{DonorIndex, Notice};
use swapmeet_transport::{Cancel, DeferredDrop, DialError, Dialed, FallbackReason, Fault, Hangup};
use tokio::sync::{MutexGuard, oneshot, watch};
use tokio::time::{sleep, sleep_until};

use super::fallback::{Backoff, FIRST_PAUSE};
use super::shared::{Network, TransportInUse};
use crate::clock::now;
use crate::platform::QueueHandle;

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LAST_BACKOFF: Duration = Duration::from_secs(1);

pub(super) struct Reconnector {
    pub(super) network: Rc<Network>,
    pub(super) donor: DonorIndex,
    pub(super) identity: Identity,
    pub(super) queue: u16,
}

/// A connection that is out with its queue.
pub(super) struct Installed {
    hangup: Hangup,
    halted: oneshot::Receiver<(Fault, DeferredDrop)>,
    route: Route,
    fallback: Option<Cancel>,
}

/// An RDMA connection that works, under the spare number.
struct Standby<'a> {
    dialed: Dialed,
    session: Session,
    _turn: MutexGuard<'a, ()>,
}

/// Adds one to a count until it is dropped.
struct Counted<'a>(&'a Cell<usize>);

impl Reconnector {
    /// Makes a connection and gives it to the queue.
    pub(super) async fn connect(&self, session: &mut Session) -> Result<Installed, DialError> {
        let route = session.route;
        let dialed = self.handle().dial(session, self.connect_request(self.number())).await?;
        Ok(self.install(dialed, route))
    }

    /// Replaces each connection that breaks, until the queue ends or `stop` loses its sender.
    pub(super) async fn run(self, mut installed: Option<Installed>, mut stop: watch::Receiver<()>) {
        let (name, queue, mut is_new) = (&self.identity.name, self.queue, installed.is_none());
        loop {
            if let Some(old) = installed.take() {
                let Some((fault, standby)) = self.take_back(old, &mut stop).await else { break };
                let cause = match standby {
                    None => fault.to_string(),
                    Some(standby) => match self.switch_to(standby).await {
                        Ok(new) => {
                            installed = Some(new);
                            continue;
                        }
                        Err(error) => error.to_string(),
                    },
                };
                log::warn!("queue {queue} lost its connection to donor {name}: {cause}");
            }
            installed = tokio::select! {
                biased;
                installed = self.reconnect() => Some(installed),
                _ = stop.changed() => break,
            };
            if !std::mem::take(&mut is_new) {
                log::info!("queue {queue} is connected to donor {name} again");
            }
        }
        self.network.transports.borrow_mut().remove(&(self.donor, queue));
        self.network.backoffs.borrow_mut().remove(&self.donor);
    }

    /// Gives the queue a connection, and logs it if that changes the donor's transport.
    fn install(&self, dialed: Dialed, route: Route) -> Installed {
        let (Dialed { connection, hangup, fallback_reason, fallback }, (reconnector, halted)) =
            (dialed, oneshot::channel());
        self.handle().send(Notice::Connected(self.donor, connection, reconnector));
        let (network, name) = (&self.network, &self.identity.name);
        let before = network.transport_to(self.donor);
        let transport = fallback_reason.map_or(TransportInUse::Rdma, TransportInUse::Tcp);
        network.transports.borrow_mut().insert((self.donor, self.queue), transport);
        match (before, network.transport_to(self.donor)) {
            (Some(TransportInUse::Tcp(_)), Some(TransportInUse::Rdma)) => {
                log::info!("donor {name} is reached by RDMA now")
            }
            (Some(TransportInUse::Rdma), Some(TransportInUse::Tcp(why))) => {
                log::warn!("fell back to TCP for donor {name}: {why}")
            }
            (None, Some(TransportInUse::Tcp(why)))
                if fallback.is_some() && self.handle().has_rdma_at(route.local) =>
            {
                log::info!("using TCP for donor {name}: {why}");
            }
            _ => {}
        }
        if fallback.is_some() {
            self.backoff().fell_back(now());
        }
        Installed { hangup, halted, route, fallback }
    }

    /// Waits until the queue has given up its connection, because it broke or has a successor.
    async fn take_back(
        &self,
        Installed { hangup, mut halted, route, fallback }: Installed,
        stop: &mut watch::Receiver<()>,
    ) -> Option<(Fault, Option<Standby<'_>>)> {
        let mut standby = None;
        let replace = async {
            if let Some(tcp) = fallback {
                standby = Some(self.wait_for_rdma(route).await);
                tcp.cancel();
            }
            pending().await
        };
        let ended = tokio::select! {
            biased;
            halted = &mut halted => Some(halted),
            () = hangup.wait() => None,
            _ = stop.changed() => None,
            never = replace => never,
        };
        let (fault, old) = match ended {
            Some(halted) => halted.ok()?,
            None => {
                self.handle().send(Notice::HungUp(self.donor));
                halted.await.ok()?
            }
        };
        // The next connection is made only after this, so that it can reuse the kernel memory.
        self.handle().destroy(old).await;
        stop.has_changed().is_ok().then_some((fault, standby))
    }

    async fn wait_for_rdma(&self, route: Route) -> Standby<'_> {
        loop {
            let due = self.backoff().due.max(now() + FIRST_PAUSE);
            sleep_until(due.into()).await;
            let turn = self.network.returning.lock().await;
            // Swap may be waiting for a keeper that is reconnecting, and so for this thread.
            if now() < self.backoff().due || self.network.reconnecting.get() > 0 {
                continue;
            }
            if self.handle().has_rdma_at(route.local) {
                match self.try_rdma().await {
                    Ok((dialed, session)) => return Standby { dialed, session, _turn: turn },
                    Err(error) => {
                        error.fallback_reason().iter().for_each(|why| self.explain_tcp(why))
                    }
                }
            }
            self.backoff().failed(now());
        }
    }

    async fn try_rdma(&self) -> Result<(Dialed, Session), DialError> {
        let mut session = self.network.access.reopen(&self.identity).await?;
        let spare = self.network.numbers.borrow().spare(self.identity.incarnation);
        let ticket = self.ticket(&mut session, spare).await?;
        Ok((self.handle().dial_rdma(session.route, ticket).await?, session))
    }

    /// Has the donor fence the halted TCP connection, and only then gives the queue the new one.
    async fn switch_to(&self, mut standby: Standby<'_>) -> Result<Installed, DonorError> {
        self.ticket(&mut standby.session, self.number()).await?;
        self.network.numbers.borrow_mut().take_spare(self.identity.incarnation, self.queue);
        self.backoff().returned(now());
        Ok(self.install(standby.dialed, standby.session.route))
    }

    /// Makes `why` the reason of each queue that reaches this donor by TCP.
    fn explain_tcp(&self, why: &FallbackReason) {
        let mut all = self.network.transports.borrow_mut();
        for (_, transport) in all.range_mut((self.donor, 0)..=(self.donor, u16::MAX)) {
            if let TransportInUse::Tcp(reason) = transport {
                reason.clone_from(why);
            }
        }
    }

    async fn reconnect(&self) -> Installed {
        let _counted = Counted::among(&self.network.reconnecting);
        let (mut backoff, mut last_complaint) = (FIRST_BACKOFF, String::new());
        loop {
            sleep(backoff).await;
            backoff = LAST_BACKOFF.min(backoff * 2);
            let attempt = async {
                self.connect(&mut self.network.access.reopen(&self.identity).await?).await
            };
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

    async fn ticket(&self, session: &mut Session, number: u16) -> Result<Ticket, DonorError> {
        session.ask(self.connect_request(number)).await
    }

    fn connect_request(&self, number: u16) -> Request {
        let (volume, generation) = self.network.writer;
        Request::Connect { volume, generation, queue: number }
    }

    fn number(&self) -> u16 {
        self.network.numbers.borrow().of(self.identity.incarnation, self.queue)
    }

    fn backoff(&self) -> RefMut<'_, Backoff> {
        RefMut::map(self.network.backoffs.borrow_mut(), |backoffs| {
            backoffs.entry(self.donor).or_insert_with(|| Backoff::new(now()))
        })
    }

    fn handle(&self) -> &dyn QueueHandle {
        &*self.network.queues[usize::from(self.queue)]
    }
}

impl<'a> Counted<'a> {
    fn among(count: &'a Cell<usize>) -> Self {
        count.update(|count| count + 1);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}
