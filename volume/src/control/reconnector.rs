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
use std::time::{Duration, Instant};

use swapmeet_protocol::{DonorError, Identity, Request, Route, Session, Ticket};
use swapmeet_queue::{DonorIndex, Mailbox, Notice};
use swapmeet_transport::{
    Cancel, DeferredDrop, DialError, Dialed, Dialer, FallbackReason, Fault, Hangup,
};
use tokio::sync::{MutexGuard, oneshot, watch};
use tokio::time::{sleep, sleep_until};

use super::fallback::{Backoff, FIRST_PAUSE};
use super::shared::Shared;

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LAST_BACKOFF: Duration = Duration::from_secs(1);

pub(super) struct Reconnector<S> {
    pub(super) shared: Rc<Shared<S>>,
    pub(super) donor: DonorIndex,
    pub(super) identity: Identity,
    pub(super) queue: u16,
}

/// A connection that is out with its queue.
pub(crate) struct Installed {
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

impl<S> Reconnector<S> {
    /// Makes a connection and gives it to the queue.
    pub(super) async fn connect(&self, session: &mut Session) -> Result<Installed, DialError> {
        let (route, number) = (session.route, self.number());
        let dialed = self.dialer().dial(route, async || self.ticket(session, number).await).await?;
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
                installed = self.reconnect() => Some(installed),
                _ = stop.changed() => break,
            };
            if !std::mem::take(&mut is_new) {
                log::info!("queue {queue} is connected to donor {name} again");
            }
        }
        self.shared.why_not_rdma.borrow_mut().remove(&(self.donor, queue));
        self.shared.backoffs.borrow_mut().remove(&self.donor);
    }

    /// Gives the queue a connection, and logs it if that changes the donor's transport.
    fn install(&self, dialed: Dialed, route: Route) -> Installed {
        let (Dialed { connection, hangup, fallback_reason, fallback }, (reconnector, halted)) =
            (dialed, oneshot::channel());
        self.mailbox().send(Notice::Connected(self.donor, connection, reconnector));
        let (shared, name) = (&self.shared, &self.identity.name);
        let before = shared.why_not_rdma(self.donor);
        shared.why_not_rdma.borrow_mut().insert((self.donor, self.queue), fallback_reason);
        match (before, shared.why_not_rdma(self.donor).flatten()) {
            (Some(Some(_)), None) => log::info!("donor {name} is reached by RDMA now"),
            (Some(None), Some(why)) => log::warn!("fell back to TCP for donor {name}: {why}"),
            (None, Some(why)) if fallback.is_some() && self.dialer().has_device_at(route.local) => {
                log::info!("using TCP for donor {name}: {why}");
            }
            _ => {}
        }
        if fallback.is_some() {
            self.backoff().fell_back(Instant::now());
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
            halted = &mut halted => Some(halted),
            () = hangup.wait() => None,
            _ = stop.changed() => None,
            never = replace => never,
        };
        let (fault, _remains) = match ended {
            Some(halted) => halted.ok()?,
            None => {
                self.mailbox().send(Notice::HungUp(self.donor));
                halted.await.ok()?
            }
        };
        stop.has_changed().is_ok().then_some((fault, standby))
    }

    async fn wait_for_rdma(&self, route: Route) -> Standby<'_> {
        loop {
            let due = self.backoff().due.max(Instant::now() + FIRST_PAUSE);
            sleep_until(due.into()).await;
            let turn = self.shared.returning.lock().await;
            // Swap may be waiting for a keeper that is reconnecting, and so for this thread.
            if Instant::now() < self.backoff().due || self.shared.reconnecting.get() > 0 {
                continue;
            }
            if self.dialer().has_device_at(route.local) {
                match self.try_rdma().await {
                    Ok((dialed, session)) => return Standby { dialed, session, _turn: turn },
                    Err(error) => {
                        error.fallback_reason().iter().for_each(|why| self.explain_tcp(why))
                    }
                }
            }
            self.backoff().failed(Instant::now());
        }
    }

    async fn try_rdma(&self) -> Result<(Dialed, Session), DialError> {
        let mut session = self.shared.access.reopen(&self.identity).await?;
        let spare = self.shared.numbers.borrow().spare(self.identity.incarnation);
        let ticket = self.ticket(&mut session, spare).await?;
        Ok((self.dialer().dial_rdma(session.route, ticket).await?, session))
    }

    /// Has the donor fence the halted TCP connection, and only then gives the queue the new one.
    async fn switch_to(&self, mut standby: Standby<'_>) -> Result<Installed, DonorError> {
        self.ticket(&mut standby.session, self.number()).await?;
        self.shared.numbers.borrow_mut().take_spare(self.identity.incarnation, self.queue);
        self.backoff().returned(Instant::now());
        Ok(self.install(standby.dialed, standby.session.route))
    }

    /// Makes `why` the reason of each queue that reaches this donor by TCP.
    fn explain_tcp(&self, why: &FallbackReason) {
        let mut all = self.shared.why_not_rdma.borrow_mut();
        let reasons = all.range_mut((self.donor, 0)..=(self.donor, u16::MAX));
        reasons.filter_map(|(_, reason)| reason.as_mut()).for_each(|it| it.clone_from(why));
    }

    async fn reconnect(&self) -> Installed {
        let _counted = Counted::among(&self.shared.reconnecting);
        let (mut backoff, mut last_complaint) = (FIRST_BACKOFF, String::new());
        loop {
            sleep(backoff).await;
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

    async fn ticket(&self, session: &mut Session, number: u16) -> Result<Ticket, DonorError> {
        let (volume, generation) = self.shared.writer;
        session.ask(Request::Connect { volume, generation, queue: number }).await
    }

    fn number(&self) -> u16 {
        self.shared.numbers.borrow().of(self.identity.incarnation, self.queue)
    }

    fn backoff(&self) -> RefMut<'_, Backoff> {
        RefMut::map(self.shared.backoffs.borrow_mut(), |backoffs| {
            backoffs.entry(self.donor).or_insert_with(|| Backoff::new(Instant::now()))
        })
    }

    fn dialer(&self) -> &Dialer {
        &self.shared.ports[usize::from(self.queue)].dialer
    }

    fn mailbox(&self) -> &Mailbox {
        &self.shared.ports[usize::from(self.queue)].mailbox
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
