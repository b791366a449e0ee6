//! The donor's end: one volume's way into this host's memory.
//!
//! Each volume has its own protection domain and its own listener, so a connection can reach no
//! other volume's slabs (G9). A queue has at most one connection, and the old one is destroyed
//! before the next is admitted, so a late write lands nowhere (G7).

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use swapmeet_protocol::limits::{MAX_QUEUES, PAGE_BYTES};
use swapmeet_protocol::{Region, Ticket, Token};

use super::RdmaError;
use super::sys::{
    Access, CompletionQueue, Device, Event, Events, Id, MemoryRegion, ProtectionDomain, QueuePair,
};
use crate::Mapping;
use crate::task::Task;

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// Admits one volume's data connections. Dropping it fences them all.
pub struct Gate {
    entrances: Arc<Mutex<Entrances>>,
    _listener: Id,
    _doorman: Task,
    port: u16,
    scratch: Slab,
    registrar: Registrar,
}

/// Opens memory to a [`Gate`]'s connections. That is slow, so it can be done on another thread.
#[derive(Clone)]
pub struct Registrar(Arc<ProtectionDomain>);

/// Memory that its volume can reach until this is dropped.
pub struct Slab(MemoryRegion);

/// By the borrower's queue.
type Entrances = HashMap<u16, Entrance>;

enum Entrance {
    Expected(Token),
    Connected(QueuePair),
}

impl Gate {
    /// Listens on the RDMA device that has `local`, at a port of its own.
    pub fn open(mut local: SocketAddr) -> Result<Self, RdmaError> {
        local.set_port(0);
        let registrar = Registrar(ProtectionDomain::new(Device::at(local)?)?);
        let scratch = registrar.lend(PAGE_BYTES)?;
        let events = Events::new()?;
        let mut listener = events.create_id()?;
        let port = listener.bind(local)?;
        listener.listen(MAX_QUEUES)?;
        let entrances = Arc::default();
        let doorman = Task::spawn(answer(events, Arc::downgrade(&entrances), registrar.0.clone()));
        Ok(Self { entrances, _listener: listener, _doorman: doorman, port, scratch, registrar })
    }

    /// Fences `queue`'s connection, voids its last ticket, and issues a new one.
    pub fn admit(&self, queue: u16) -> Ticket {
        let token = Token::random();
        self.entrances.lock().insert(queue, Entrance::Expected(token));
        let read_depth = self.registrar.0.device.limits.reads_served;
        Ticket { token, port: self.port, read_depth, scratch: self.scratch.region() }
    }

    /// The way to add slabs.
    pub fn registrar(&self) -> Registrar {
        self.registrar.clone()
    }
}

impl Registrar {
    /// Takes `bytes` of fresh memory and opens it to the volume.
    pub fn lend(&self, bytes: usize) -> Result<Slab, RdmaError> {
        let mapping = Mapping::new(bytes).map_err(|error| RdmaError::Call("lock memory", error))?;
        self.0.register(Arc::new(mapping), Access::Remote).map(Slab)
    }
}

impl Slab {
    /// How its holder names it.
    pub fn region(&self) -> Region {
        self.0.remote()
    }
}

impl Entrance {
    fn expects(&self, shown: Option<Token>) -> bool {
        matches!(self, Self::Expected(token) if Some(*token) == shown)
    }
}

async fn answer(events: Events, entrances: Weak<Mutex<Entrances>>, domain: Arc<ProtectionDomain>) {
    loop {
        let event = events.next().await;
        let handled = match entrances.upgrade() {
            Some(entrances) => event.and_then(|it| handle(it, &mut entrances.lock(), &domain)),
            None => return,
        };
        if let Err(error) = handled {
            log::warn!("a data connection could not be accepted: {error}");
            tokio::time::sleep(PAUSE_AFTER_ERROR).await;
        }
    }
}

fn handle(
    event: Event,
    entrances: &mut Entrances,
    domain: &Arc<ProtectionDomain>,
) -> Result<(), RdmaError> {
    match event {
        Event::Request { id, token, read_depth } => {
            let Some(entrance) = entrances.values_mut().find(|it| it.expects(token)) else {
                id.reject();
                return Ok(());
            };
            let mut queue_pair = QueuePair::new(id, CompletionQueue::new(domain.clone(), 2)?, 1)?;
            queue_pair.accept(read_depth.min(domain.device.limits.reads_served))?;
            *entrance = Entrance::Connected(queue_pair);
        }
        Event::Ended { id, .. } => {
            entrances.retain(|_, it| !matches!(it, Entrance::Connected(pair) if pair.key() == id));
        }
        Event::Advanced => {}
    }
    Ok(())
}
