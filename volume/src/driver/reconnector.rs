//! The reconnector: a task that keeps one queue connected to one donor.
//!
//! ```text
//! Reconnecting ──a dial succeeds──▶ Installed ◀────────────────────┐
//!      ▲                             │     │ a standby is ready    │ the old connection
//!      ├───the connection breaks─────┘     ▼                       │ is idle
//!      └───the old connection breaks── Switching ──────────────────┘
//! ```
//!
//! - *Reconnecting* (`reconnect`): the queue has no connection. Dial, with a growing back-off.
//! - *Installed* (`watch`): the queue has the connection. If that has fallen back to TCP, or was
//!   asked for with a key that is no longer in use, try now and then to make a better one: a
//!   *standby*.
//! - *Switching* (`switch_to`): the queue lets the old connection's transfers end, and goes on with
//!   the standby. No transfer fails, and no copy goes stale.
//!
//! The task ends when its queue does, or when the controller disconnects the donor. Invariants:
//!
//! - After a connection has broken, the queue gets a new one only once the donor has fenced the old
//!   one, which the donor does before it issues the ticket that permits the new one. So a write
//!   from the old connection cannot land after its retry.
//! - A connection stays in use until its standby has been made and has carried a transfer. Making
//!   an RDMA queue pair can wait for swap, so swap must not be waiting for it.
//! - Only one of a volume's reconnectors has a standby at a time.

use std::cell::{Cell, RefMut};
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use swapmeet_protocol::{DonorError, Fingerprint, Identity, Request, Route, Session, Ticket};
use swapmeet_queue::{DonorIndex, Notice, ReturnChannel};
use swapmeet_transport::{
    Connection, DeferredDrop, DialError, Dialed, FallbackReason, Fault, Hangup,
};
use tokio::sync::{MutexGuard, oneshot, watch};
use tokio::time::{sleep, sleep_until, timeout};

use super::control_channel::REKEY_INTERVAL;
use super::fallback::{Backoff, FIRST_PAUSE};
use super::shared::{Network, TransportInUse};
use crate::clock::now;
use crate::platform::QueueHandle;

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LAST_BACKOFF: Duration = Duration::from_secs(1);
/// How long a new connection waits for the old one to be freed. Freeing can itself wait for swap,
/// and so for the new connection.
const TEARDOWN_PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Reconnector {
    pub(super) network: Rc<Network>,
    pub(super) donor: DonorIndex,
    pub(super) identity: Identity,
    pub(super) queue: u16,
}

/// The reconnector's end of a connection that its queue is using.
pub(super) struct Installed {
    hangup: Hangup,
    halted: Halted,
    route: Route,
    is_rdma: bool,
    is_fallback: bool,
    /// The pool's key with which the connection was asked for.
    key: Option<Fingerprint>,
}

/// Says why a connection has ended, once it no longer uses any buffer.
type Halted = oneshot::Receiver<(Fault, DeferredDrop)>;

/// A working connection that is ready to replace another. The donor knows it under the spare
/// number, and the lock guard keeps other reconnectors from using that number.
struct Standby<'a> {
    dialed: Dialed,
    session: Session,
    _guard: MutexGuard<'a, ()>,
}

/// Adds one to a count until it is dropped.
struct Counted<'a>(&'a Cell<usize>);

impl Reconnector {
    /// Makes the first connection of a volume that is starting, and gives it to the queue.
    pub(super) async fn connect(&self, session: &mut Session) -> Result<Installed, DialError> {
        let dialed = self.handle().dial(session, self.connect_request(self.number())).await?;
        Ok(self.install(dialed, session))
    }

    fn install(&self, dialed: Dialed, session: &Session) -> Installed {
        let (installed, fallback_reason) = self.hand_over(dialed, session, Notice::Connected);
        self.note_transport(fallback_reason, installed.is_fallback, installed.route);
        installed
    }

    /// Sends a connection to the queue in a `notice`. Returns this task's end of it, and the reason
    /// why it is not RDMA, if any.
    fn hand_over(
        &self,
        Dialed { connection, hangup, fallback_reason, is_fallback }: Dialed,
        session: &Session,
        notice: fn(DonorIndex, Box<dyn Connection>, ReturnChannel) -> Notice,
    ) -> (Installed, Option<FallbackReason>) {
        let (channel, halted) = oneshot::channel();
        self.handle().send(notice(self.donor, connection, channel));
        let (route, is_rdma, key) = (session.route, fallback_reason.is_none(), key_of(session));
        (Installed { hangup, halted, route, is_rdma, is_fallback, key }, fallback_reason)
    }

    /// Replaces each connection that breaks, until the queue ends or `stop` loses its sender.
    pub(super) async fn run(self, mut installed: Option<Installed>, mut stop: watch::Receiver<()>) {
        let (name, queue, mut is_new) = (&self.identity.name, self.queue, installed.is_none());
        loop {
            if let Some(old) = installed.take() {
                match self.watch(old, &mut stop).await {
                    Some(Ok(new)) => {
                        installed = Some(new);
                        continue;
                    }
                    Some(Err(fault)) if stop.has_changed().is_ok() => {
                        log::warn!("queue {queue} lost its connection to donor {name}: {fault}");
                    }
                    _ => break,
                }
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

    /// Records the transport of a new connection, and logs any change of transport.
    fn note_transport(
        &self,
        fallback_reason: Option<FallbackReason>,
        is_fallback: bool,
        route: Route,
    ) {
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
                if is_fallback && self.handle().has_rdma_at(route.local) =>
            {
                log::info!("using TCP for donor {name}: {why}");
            }
            _ => {}
        }
        if is_fallback {
            self.backoff().fell_back(now());
        }
    }

    /// Waits until the queue has stopped using its connection, and then frees that. Returns the
    /// standby that has taken its place, or else why it has broken. Returns `None` if the queue has
    /// ended.
    async fn watch(
        &self,
        mut old: Installed,
        stop: &mut watch::Receiver<()>,
    ) -> Option<Result<Installed, Fault>> {
        let (route, is_fallback, key) = (old.route, old.is_fallback, old.key);
        let standby = tokio::select! {
            biased;
            halted = &mut old.halted => return self.free(halted, old.is_rdma).await.map(Err),
            () = old.hangup.wait() => None,
            _ = stop.changed() => None,
            standby = self.wait_for_rdma(route), if is_fallback => Some(standby),
            standby = self.wait_for_new_key(key) => Some(standby),
        };
        let Some(standby) = standby else {
            self.handle().send(Notice::HungUp(self.donor));
            return self.free(old.halted.await, old.is_rdma).await.map(Err);
        };
        self.switch_to(standby, old).await
    }

    /// Frees a connection that has been `halted`. Waits for that if it `is_rdma`, so that the next
    /// can reuse its kernel memory. Returns why it has ended, or `None` if its queue has.
    async fn free(&self, halted: <Halted as Future>::Output, is_rdma: bool) -> Option<Fault> {
        let (fault, rest) = halted.ok()?;
        let destroying = self.handle().destroy(rest);
        if is_rdma {
            // Meanwhile the queue has no connection, unless a standby has taken over.
            let _counted =
                (fault != Fault::REPLACED).then(|| Counted::among(&self.network.reconnecting));
            let _ = timeout(TEARDOWN_PATIENCE, destroying).await;
        }
        Some(fault)
    }

    /// Waits until this host uses another key than `old`, and the donor accepts that. Then makes a
    /// standby with it.
    async fn wait_for_new_key(&self, old: Option<Fingerprint>) -> Standby<'_> {
        let mut keys = self.network.access.keys.clone();
        loop {
            if old.is_none()
                || keys.wait_for(|it| Some(it.in_use().fingerprint()) != old).await.is_err()
            {
                return pending().await;
            }
            // The donor of a key that has been retired here may be about to retire it too.
            let is_retired = !keys.borrow().fingerprints().iter().any(|&it| Some(it) == old);
            if let Some(standby) = self.try_new_key(old).await {
                return standby;
            }
            sleep(if is_retired { LAST_BACKOFF } else { REKEY_INTERVAL }).await;
        }
    }

    /// Makes a standby, unless the donor accepts only the `old` key. Unlike an attempt at RDMA,
    /// this does not wait until every reconnector has a connection: a dead donor's never has, and
    /// the old key is about to stop working.
    async fn try_new_key(&self, old: Option<Fingerprint>) -> Option<Standby<'_>> {
        let mut session = self.network.access.reopen(&self.identity).await.ok()?;
        if key_of(&session) == old {
            return None;
        }
        let guard = self.network.replacing.lock().await;
        let spare =
            self.connect_request(self.network.numbers.borrow().spare(self.identity.incarnation));
        let dialed = self.handle().dial(&mut session, spare).await.ok()?;
        Some(Standby { dialed, session, _guard: guard })
    }

    /// Tries RDMA on the donor's back-off schedule, until a connection works.
    async fn wait_for_rdma(&self, route: Route) -> Standby<'_> {
        loop {
            let due = self.backoff().due.max(now() + FIRST_PAUSE);
            sleep_until(due.into()).await;
            let guard = self.network.replacing.lock().await;
            if now() < self.backoff().due || self.is_any_reconnecting() {
                continue;
            }
            if self.handle().has_rdma_at(route.local) {
                match self.try_rdma().await {
                    Ok(Some((dialed, session))) => {
                        return Standby { dialed, session, _guard: guard };
                    }
                    Ok(None) => continue,
                    Err(error) => {
                        error.fallback_reason().iter().for_each(|why| self.explain_tcp(why))
                    }
                }
            }
            self.backoff().failed(now());
        }
    }

    /// Dials RDMA under the spare number. Returns `None` if a connection has broken meanwhile.
    async fn try_rdma(&self) -> Result<Option<(Dialed, Session)>, DialError> {
        let mut session = self.network.access.reopen(&self.identity).await?;
        let spare = self.network.numbers.borrow().spare(self.identity.incarnation);
        let ticket = self.ticket(&mut session, spare).await?;
        if self.is_any_reconnecting() {
            return Ok(None);
        }
        Ok(Some((self.handle().dial_rdma(session.route, ticket).await?, session)))
    }

    /// True while some reconnector has no connection. No attempt at RDMA may start then: swap may
    /// be waiting for that reconnector, and so for this thread, which an attempt can make wait for
    /// swap.
    fn is_any_reconnecting(&self) -> bool {
        self.network.reconnecting.get() > 0
    }

    /// Has the queue replace the `old` connection by `standby`. Returns as [`Self::watch`] does.
    async fn switch_to(
        &self,
        mut standby: Standby<'_>,
        old: Installed,
    ) -> Option<Result<Installed, Fault>> {
        let (new, fallback_reason) =
            self.hand_over(standby.dialed, &standby.session, Notice::Standby);
        let fault = self.free(old.halted.await, old.is_rdma).await?;
        if fault != Fault::REPLACED {
            return self.free(new.halted.await, new.is_rdma).await.and(Some(Err(fault)));
        }
        let old_number = self.number();
        self.network.numbers.borrow_mut().take_spare(self.identity.incarnation, self.queue);
        // This only frees the donor's end of the old connection, which has nothing in flight.
        let _ = self.ticket(&mut standby.session, old_number).await;
        if old.is_fallback && new.is_rdma {
            self.backoff().returned(now());
        }
        self.note_transport(fallback_reason, new.is_fallback, new.route);
        Some(Ok(new))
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
                let mut session = self.network.access.reopen(&self.identity).await?;
                let connect = self.connect_request(self.number());
                let dialed = self.handle().redial(&mut session, connect).await?;
                Ok::<_, DialError>(self.install(dialed, &session))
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

fn key_of(session: &Session) -> Option<Fingerprint> {
    session.credentials.as_ref().map(|it| it.used)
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
