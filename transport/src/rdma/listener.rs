//! Accepts one volume's RDMA connections on a donor, into a protection domain of its own.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use swapmeet_protocol::limits::{MAX_CONNECTIONS, PAGE_BYTES};
use swapmeet_protocol::{RdmaPort, Region, Remark};

use super::sys::{
    Access, CompletionQueue, Device, Event, Events, Id, IdKey, MemoryRegion, ProtectionDomain,
    QueuePair,
};
use super::{RdmaError, check_devices};
use crate::Mapping;
use crate::entrances::{Entrance, Entrances};
use crate::task::Task;

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

pub(crate) struct Listener {
    _id: Id,
    doorman: Task,
    port: u16,
    scratch: Registration,
}

/// The memory that a [`Listener`]'s connections can reach.
#[derive(Clone)]
pub(crate) struct Domain(Arc<ProtectionDomain>);

/// Memory that is in a [`Domain`] until this is dropped.
pub(crate) struct Registration(MemoryRegion);

/// The donor's end of a connection. Dropping it fences the connection.
pub(crate) struct Accepted(QueuePair);

impl Listener {
    /// Listens on the RDMA device that has `local`, at a port of its own.
    pub(crate) fn open(
        mut local: SocketAddr,
        entrances: Weak<Entrances>,
    ) -> Result<Self, RdmaError> {
        check_devices()?;
        local.set_port(0);
        let domain = Domain(ProtectionDomain::new(Device::at(local)?)?);
        let scratch = Mapping::new(PAGE_BYTES).map_err(|it| RdmaError::Call("lock memory", it))?;
        let scratch = domain.open(Arc::new(scratch))?;
        let events = Events::new()?;
        let mut id = events.create_id()?;
        let port = id.bind(local)?;
        id.listen(MAX_CONNECTIONS)?;
        let doorman = Task::spawn(domain.answer(id.key(), events, entrances));
        Ok(Self { _id: id, doorman, port, scratch })
    }

    pub(crate) fn domain(&self) -> Domain {
        Domain(self.scratch.0.domain.clone())
    }

    pub(crate) fn port(&self) -> Result<RdmaPort, Remark> {
        if self.doorman.has_ended() {
            return Err(Remark("the RDMA device was reset or removed".to_owned()));
        }
        let read_depth = self.scratch.0.domain.device.limits.reads_served;
        Ok(RdmaPort { port: self.port, read_depth, scratch: self.scratch.region() })
    }
}

impl Domain {
    pub(crate) fn open(&self, mapping: Arc<Mapping>) -> Result<Registration, RdmaError> {
        self.0.register(mapping, Access::Remote).map(Registration)
    }

    /// Goes on until the `listener` itself has ended.
    async fn answer(self, listener: IdKey, events: Events, entrances: Weak<Entrances>) {
        loop {
            let (event, Some(entrances)) = (events.next().await, entrances.upgrade()) else {
                return;
            };
            let handled = match event {
                Ok(Event::Ended { id, cause }) if id == listener => {
                    return log::warn!("a volume can no longer be reached by RDMA: {cause}");
                }
                event => event.and_then(|event| self.handle(event, &entrances)),
            };
            // The gate's owner counts on dropping the last of these.
            drop(entrances);
            if let Err(error) = handled {
                log::warn!("a data connection could not be accepted: {error}");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }

    fn handle(&self, event: Event, entrances: &Entrances) -> Result<(), RdmaError> {
        match event {
            Event::Request { id, token, read_depth } => {
                let stranger = entrances.redeem(token, id, |id| self.accept(id, read_depth))?;
                stranger.into_iter().for_each(Id::reject);
            }
            Event::Ended { id, .. } => {
                entrances.fence(|it| matches!(it, Entrance::Rdma(it) if it.0.key() == id));
            }
            Event::Advanced => {}
        }
        Ok(())
    }

    fn accept(&self, id: Id, read_depth: u8) -> Result<Entrance, RdmaError> {
        let mut queue_pair = QueuePair::new(id, CompletionQueue::new(self.0.clone(), 2)?, 1)?;
        queue_pair.accept(read_depth.min(self.0.device.limits.reads_served))?;
        Ok(Entrance::Rdma(Accepted(queue_pair)))
    }
}

impl Registration {
    /// How the volume's holder names it.
    pub(crate) fn region(&self) -> Region {
        self.0.remote()
    }
}
