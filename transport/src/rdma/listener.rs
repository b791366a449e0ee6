//! Accepts one volume's RDMA connections on a donor, into a protection domain that only this volume
//! uses.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use swapmeet_protocol::limits::{MAX_CONNECTIONS, PAGE_BYTES};
use swapmeet_protocol::{PeerText, RdmaPort, RemoteAddr, Token};

use super::accepted::Accepted;
use super::sys::{
    Access, CompletionQueue, Device, Event, Events, Id, IdKey, MemoryRegion, ProtectionDomain,
    QueuePair,
};
use super::{PORT_ATTEMPTS, RdmaError, check_devices};
use crate::Mapping;
use crate::task::Task;

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// Accepts one volume's RDMA connections on one device.
pub(crate) struct Listener {
    bound: Bound,
    scratch: Registration,
}

/// A listening connection manager id, and the task that handles its events.
struct Bound {
    _id: Id,
    accept_task: Task,
    port: u16,
}

/// A [`Listener`]'s protection domain. Its connections reach only the memory registered here.
#[derive(Clone)]
pub(crate) struct Domain(Arc<ProtectionDomain>);

/// Memory that is in a [`Domain`] until this is dropped.
pub(crate) struct Registration(MemoryRegion);

/// The table that holds a volume's tokens and owns the connections that a [`Listener`] accepts.
pub(crate) trait ConnTable: Send + Sync + 'static {
    /// If `token` is unused, passes `request` to `accept` and stores the connection. Otherwise
    /// returns `request`, for the listener to reject.
    fn redeem_rdma<R>(
        &self,
        token: Option<Token>,
        request: R,
        accept: impl FnOnce(R) -> Result<Accepted, RdmaError>,
    ) -> Result<Option<R>, RdmaError>;

    /// Drops, and so fences, each RDMA connection that `should_fence` selects.
    fn fence_rdma(&self, should_fence: impl Fn(&Accepted) -> bool);
}

impl Listener {
    /// Listens for one volume's connections on the RDMA device that has the IP address of `local`.
    /// The port in `local` is ignored: each listener gets a free port number from the RDMA
    /// connection manager, and [`Self::port`] reports it.
    pub(crate) fn open(
        local: SocketAddr,
        inbound: Weak<impl ConnTable>,
    ) -> Result<Self, RdmaError> {
        check_devices()?;
        let domain = Domain(ProtectionDomain::new(Device::at(local)?)?);
        let scratch = Mapping::new(PAGE_BYTES).map_err(|it| RdmaError::Call("lock memory", it))?;
        let scratch = domain.open(Arc::new(scratch))?;
        Ok(Self { bound: domain.listen(local, inbound)?, scratch })
    }

    /// Whether the address `local` now belongs to a device other than this listener's.
    pub(crate) fn has_address_moved(&self, local: SocketAddr) -> bool {
        self.scratch.0.domain.device.has_address(local) == Some(false)
    }

    /// Listens again if the connection manager has ended the listening id, as it does when a bonded
    /// interface fails over. The protection domain stays, so the slabs' keys remain valid.
    pub(crate) fn resume(&mut self, local: SocketAddr, inbound: Weak<impl ConnTable>) {
        if self.bound.accept_task.has_ended()
            && let Ok(bound) = self.domain().listen(local, inbound)
        {
            log::info!("a volume can be reached by RDMA again");
            self.bound = bound;
        }
    }

    pub(crate) fn domain(&self) -> Domain {
        Domain(self.scratch.0.domain.clone())
    }

    pub(crate) fn port(&self) -> Result<RdmaPort, PeerText> {
        if self.bound.accept_task.has_ended() {
            return Err(PeerText("the RDMA device was reset or removed".to_owned()));
        }
        let read_depth = self.scratch.0.domain.device.limits.reads_served;
        Ok(RdmaPort { port: self.bound.port, read_depth, scratch: self.scratch.region() })
    }
}

impl Domain {
    pub(crate) fn open(&self, mapping: Arc<Mapping>) -> Result<Registration, RdmaError> {
        self.0.register(mapping, Access::Remote).map(Registration)
    }

    fn listen(self, local: SocketAddr, inbound: Weak<impl ConnTable>) -> Result<Bound, RdmaError> {
        let events = Events::new()?;
        let mut listening = self.listen_on_any_port(local, &events);
        for _ in 1..PORT_ATTEMPTS {
            if listening.as_ref().is_err_and(RdmaError::is_port_taken) {
                listening = self.listen_on_any_port(local, &events);
            }
        }
        let (id, port) = listening?;
        let accept_task = Task::spawn(self.handle_events(id.key(), events, inbound));
        Ok(Bound { _id: id, accept_task, port })
    }

    fn listen_on_any_port(
        &self,
        mut local: SocketAddr,
        events: &Events,
    ) -> Result<(Id, u16), RdmaError> {
        local.set_port(0);
        let mut id = events.create_id()?;
        let port = id.bind(local)?;
        if !self.0.device.has(&id) {
            return Err(RdmaError::NoDeviceAt(local.ip()));
        }
        id.listen(MAX_CONNECTIONS)?;
        Ok((id, port))
    }

    /// Handles connection requests and disconnections, until the `listener` id itself has ended or
    /// the volume's [`Gate`](crate::Gate) is dropped.
    async fn handle_events(self, listener: IdKey, events: Events, inbound: Weak<impl ConnTable>) {
        loop {
            let (event, Some(inbound)) = (events.next().await, inbound.upgrade()) else {
                return;
            };
            let handled = match event {
                Ok(Event::Ended { id, cause }) if id == listener => {
                    return log::warn!("a volume can no longer be reached by RDMA: {cause}");
                }
                event => event.and_then(|event| self.handle(event, &*inbound)),
            };
            // Do not hold this reference across an await. Dropping the volume's `Gate` must drop
            // the last reference, because that is what fences the volume's connections.
            drop(inbound);
            if let Err(error) = handled {
                log::warn!("a data connection could not be accepted: {error}");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }

    fn handle(&self, event: Event, inbound: &impl ConnTable) -> Result<(), RdmaError> {
        match event {
            Event::Request { id, token, read_depth } => {
                let unauthorized =
                    inbound.redeem_rdma(token, id, |id| self.accept(id, read_depth))?;
                unauthorized.into_iter().for_each(Id::reject);
            }
            Event::Ended { id, .. } => {
                inbound.fence_rdma(|it| it.has(id));
            }
            Event::Advanced => {}
        }
        Ok(())
    }

    fn accept(&self, id: Id, read_depth: u8) -> Result<Accepted, RdmaError> {
        let mut queue_pair = QueuePair::new(id, CompletionQueue::new(self.0.clone(), 2)?, 1)?;
        // Every borrower reads, but irdma's iWARP reports a depth of 0 whatever was asked for.
        let most = self.0.device.limits.reads_served;
        queue_pair.accept(if read_depth == 0 { most } else { read_depth.min(most) })?;
        Accepted::new(queue_pair)
    }
}

impl Registration {
    /// The address by which the borrower reads and writes this memory.
    pub(crate) fn region(&self) -> RemoteAddr {
        self.0.remote()
    }
}
