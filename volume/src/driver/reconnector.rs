//! The reconnector: a task that keeps one queue connected to one donor.
//!
//! ```text
//! Reconnecting ──a dial succeeds──▶ Installed ◀────────────────────────────┐
//!      ▲                             │     │ on TCP, and RDMA works again  │ the donor has
//!      ├───the connection breaks─────┘     ▼                               │ fenced TCP
//!      └───the donor does not fence─── Switching ──────────────────────────┘
//! ```
//!
//! - *Reconnecting* (`reconnect`): the queue has no connection. Dial, with a growing back-off.
//! - *Installed* (`take_back`): the queue has the connection. If that has fallen back to TCP, try
//!   now and then to make a standby connection by RDMA.
//! - *Switching* (`switch_to`): the TCP connection is halted. Have the donor fence it, and then
//!   give the queue the standby. Writes wait for that one request, and no copy goes stale.
//!
//! The task ends when its queue does, or when the controller disconnects the donor. Invariants:
//!
//! - The queue gets a new connection only after the donor has fenced the old one, which the donor
//!   does before it issues the ticket that permits the new one. So a write from the old connection
//!   cannot land after its retry.
//! - A TCP connection stays in use until an RDMA one has been made and has carried a page. Making
//!   an RDMA queue pair can wait for swap, so swap must not be waiting for it.
//! - Only one of a volume's reconnectors tries to return to RDMA at a time.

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

/// The reconnector's end of a connection that its queue is using.
pub(super) struct Installed {
    hangup: Hangup,
    halted: oneshot::Receiver<(Fault, DeferredDrop)>,
    route: Route,
    fallback: Option<Cancel>,
}

/// A working RDMA connection that is ready to replace a TCP one. The donor knows it under the spare
/// number, and the lock guard keeps other reconnectors from using that number.
struct Standby<'a> {
    dialed: Dialed,
    session: Session,
    _guard: MutexGuard<'a, ()>,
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

    /// Gives the queue a connection, and logs any resulting change of the transport to the donor.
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

    /// Waits until the queue has stopped using its connection and had it halted, and then frees the
    /// connection. Returns why it ended, and the RDMA standby if one is ready to replace it.
    /// Returns `None` if the queue has ended or the reconnector has been told to stop.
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
        // Free the old connection first, so that the next can reuse its kernel memory.
        self.handle().destroy(old).await;
        stop.has_changed().is_ok().then_some((fault, standby))
    }

    /// Tries RDMA on the donor's back-off schedule, until a connection works.
    async fn wait_for_rdma(&self, route: Route) -> Standby<'_> {
        loop {
            let due = self.backoff().due.max(now() + FIRST_PAUSE);
            sleep_until(due.into()).await;
            let guard = self.network.returning.lock().await;
            // Start no attempt while another reconnector has no connection. Swap may be waiting for
            // that reconnector, and so for this thread, which an attempt can make wait for swap.
            if now() < self.backoff().due || self.network.reconnecting.get() > 0 {
                continue;
            }
            if self.handle().has_rdma_at(route.local) {
                match self.try_rdma().await {
                    Ok((dialed, session)) => return Standby { dialed, session, _guard: guard },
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

    /// Has the donor fence the TCP connection that the queue has stopped using, and only then gives
    /// the queue the RDMA connection in `standby`.
    async fn switch_to(&self, mut standby: Standby<'_>) -> Result<Installed, DonorError> {
        self.ticket(&mut standby.session, self.number()).await?;
        self.network.numbers.borrow_mut().take_spare(self.identity.incarnation, self.queue);
        self.backoff().returned(now());
        Ok(self.install(standby.dialed, standby.session.route))
    }

    /// Records `why` as the reason that status shows for each queue that reaches this donor by TCP.
    fn explain_tcp(&self, why: &FallbackReason) {
        let mut all = self.network.transports.borrow_mut();
        for (_, transport) in all.range_mut((self.donor, 0)..=(self.donor, u16::MAX)) {
            if let TransportInUse::Tcp(reason) = transport {
                reason.clone_from(why);
            }
        }
    }

    /// Dials the donor until a connection is made, and gives that to the queue. Only queue 0 logs
    /// failures, and only when the error changes.
    async fn reconnect(&self) -> Installed {
        let _counted = Counted::among(&self.network.reconnecting);
        let (mut backoff, mut last_error) = (FIRST_BACKOFF, String::new());
        loop {
            sleep(backoff).await;
            backoff = LAST_BACKOFF.min(backoff * 2);
            let attempt = async {
                self.connect(&mut self.network.access.reopen(&self.identity).await?).await
            };
            match attempt.await {
                Ok(installed) => return installed,
                Err(error) if self.queue == 0 && error.to_string() != last_error => {
                    last_error = error.to_string();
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
        let (volume, generation) = self.network.writer.get();
        Request::Connect { volume, generation, queue: number }
    }

    /// The number under which the donor knows this queue's connection.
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
